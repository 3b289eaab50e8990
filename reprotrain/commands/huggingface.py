"""`export --format huggingface`: a folder for `from_pretrained` and `pipeline`."""

import collections
import copy
import importlib.util
import os
import shutil
from pathlib import Path
from typing import Any

from ..errors import ReprotrainError
from ..log import log
from ..rebuild.trainers import Factory
from ..storage.files import writing
from ..storage.folder import PathLike
from ..torch_private import COMPILED_CHILD
from .load import load


def export_for_transformers(run: PathLike, path: Path, factory: Factory | None) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ReprotrainError("The format huggingface needs a package: pip install transformers")
    trained = load(run, factory=factory, **{"run.device": "cpu"})
    model = _merged(getattr(trained.model, COMPILED_CHILD, trained.model))
    tokenizer = _tokenizer_of(trained.trainer, model)
    partial = path.absolute().with_name(f".partial-{path.absolute().name}")
    with writing(path):
        try:
            shutil.rmtree(partial, ignore_errors=True)
            model.save_pretrained(partial)
            if tokenizer is not None:
                tokenizer.save_pretrained(partial)
            os.rename(partial, path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _merged(model: Any) -> Any:
    """A `transformers` model, with any adapters added into its weights."""
    from transformers import PreTrainedModel

    if hasattr(model, "merge_and_unload"):
        _untie_adapted_layers(model)
        model = model.merge_and_unload(safe_merge=True)
    if not isinstance(model, PreTrainedModel):
        raise ReprotrainError(
            f"The format huggingface needs a transformers model, or a peft model whose adapters "
            f"can be merged, and build_model() returns a {type(model).__name__}. "
            "Export it without --format, or train with model=pretrained."
        )
    if getattr(model, "peft_config", None):
        raise ReprotrainError(
            "Adapters from add_adapter() cannot be merged. In build_model(), use "
            "peft.get_peft_model() instead."
        )
    return model


def _untie_adapted_layers(model: Any) -> None:
    """An adapter that is merged into a tied matrix would act in both of its places."""
    uses = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        weight = getattr(getattr(layer, "base_layer", None), "weight", None)
        if weight is not None and uses[weight] > 1:
            layer.base_layer.weight = copy.deepcopy(weight)
            model.config.tie_word_embeddings = False


def _tokenizer_of(trainer: Any, model: Any) -> Any:
    """The trainer's own or, if it shows none, that of the model's origin."""
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    for value in (getattr(trainer, "tokenizer", None), *vars(trainer).values()):
        if isinstance(value, PreTrainedTokenizerBase):
            return value
    advice = "To export another, set self.tokenizer in __init__ or build_model."
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):
        tokenizer = None
    # For a folder without one, `transformers` makes one up that has only the special tokens.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        log.warning(f"Found no tokenizer, so the export has none. {advice}")
        return None
    log.info(f"The export has the tokenizer of {model.name_or_path}. {advice}")
    return tokenizer
