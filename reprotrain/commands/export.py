"""`export` writes only what prediction needs: for `load`, or for `transformers`."""

import collections
import copy
import importlib.util
import json
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from .. import slices
from ..determinism.digests import digest
from ..errors import ReprotrainError
from ..log import log
from ..program.registered import HELD
from ..rebuild.blueprint import BRIEF
from ..rebuild.source_copy import copies_for, copy_of
from ..rebuild.trainers import Factory
from ..state.attributes import Attributes
from ..state.averaging import Average, final_weights
from ..state.core_parts import ReplayBuffers
from ..storage.checkpoint import Checkpoint
from ..storage.folder import PathLike, best_checkpoint
from ..storage.manifest import Blueprint
from ..storage.rows import is_ignored
from ..storage.saver import committing, safetensors, write_folder
from ..torch_private import COMPILED_CHILD, tree_leaves
from ..training.parts import PARTS
from .load import load, recorded_scores


@slices.using(None)  # a sliced run may call this, from one process
def export(
    run: PathLike,
    out: PathLike | None = None,
    *,
    format: Literal["reprotrain", "huggingface"] = "reprotrain",
    factory: Factory | None = None,
    trust_code: bool = False,
) -> Path:
    """Write the best weights, config and assets to a new folder, and return its path.

    The format "huggingface" builds the model. It takes `factory` and `trust_code` as `load` does.
    """
    if format not in ("reprotrain", "huggingface"):
        raise ReprotrainError(f"format must be 'reprotrain' or 'huggingface', not {format!r}.")
    checkpoint, _ = best_checkpoint(run)
    path = Path(out or f"{Path(run).resolve().name}-export")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ReprotrainError(f"{path} exists. Nothing was changed. Choose a new folder.")
    if format == "huggingface":
        _export_for_transformers(run, path, factory, trust_code)
    else:
        _export_parts(checkpoint, path)
    return path


def _export_parts(checkpoint: Checkpoint, path: Path) -> None:
    kept = [part.name for part in PARTS if part.for_prediction and checkpoint.has(part.name)]
    blueprint = checkpoint.state["trainer"]
    if ReplayBuffers.name in kept and not _needs_a_buffer(checkpoint, blueprint):
        kept.remove(ReplayBuffers.name)
    trees = {part: checkpoint.tree(part) for part in kept}
    trees[Attributes.name] = _without_data(trees[Attributes.name], blueprint)
    tensors: dict[str, dict[str, Tensor]] = {}
    for part in kept:
        held = final_weights(checkpoint, part)
        if part == Attributes.name:
            named = {*tree_leaves(trees[part]["changed"])}
            held = {name: each for name, each in held.items() if name in named}
            trees[part]["on_device"] = [name for name in trees[part]["on_device"] if name in named]
        tensors.setdefault(checkpoint.file_of(part), {}).update(held)
    state = checkpoint.state | {"files": sorted(tensors), "frozen_files": {}, "parts": trees}
    state.pop("slices", None)
    state["test_scores"] = recorded_scores(checkpoint)["test"]
    if checkpoint.has(Average.name):  # other weights, so another parent for `trainer.init_from`
        state["fingerprint"] = digest([checkpoint.fingerprint, Average.name])
    files: dict[str, Any] = {name: safetensors(held) for name, held in tensors.items()}
    files["config.json"] = [json.dumps(state["config"], indent=2).encode() + b"\n"]
    if blueprint["class"]["file"] and "sources" in blueprint:
        for name, (file, copied) in copies_for(checkpoint).copies.items():
            files[str(copy_of(Path("source"), name, file))] = [copied.read_bytes()]
    write_folder(path.absolute(), files, state)


def _needs_a_buffer(checkpoint: Checkpoint, blueprint: Blueprint) -> bool:
    """Tell whether the user has registered one, or code that predicts or scores names one."""
    program = blueprint.get("program")
    needed = {HELD + name for name in program["needed"]} if program else set()
    return any(n in needed or not n.startswith(HELD) for n in checkpoint.tree(ReplayBuffers.name))


def _without_data(tree: dict[str, Any], blueprint: Blueprint) -> dict[str, Any]:
    """Drop the large rows that only training needs, such as a list of examples that it shuffles."""
    if not (program := blueprint.get("program")):
        return dict(tree)
    needed = ["model", *program["needed"]]
    needed += (home for home, path in program["shared"].items() if is_ignored(path, needed))
    large = (entry["path"] for entry in tree["changed"] if entry.get("size", 0) > BRIEF)
    dropped = [path for path in large if not is_ignored(path, needed)]
    entries = [entry for entry in tree["changed"] if entry["path"] not in dropped]
    rows, lost = tree["rows"] | dict.fromkeys(dropped), tree["worth_telling"] + dropped
    return tree | {"changed": entries, "rows": rows, "worth_telling": lost}


def _export_for_transformers(
    run: PathLike, path: Path, factory: Factory | None, trust_code: bool
) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ReprotrainError("The format huggingface needs a package: pip install transformers")
    trained = load(run, factory=factory, trust_code=trust_code, **{"run.device": "cpu"})
    model = _merged(getattr(trained.model, COMPILED_CHILD, trained.model))
    tokenizer = _tokenizer_of(trained.trainer, model)
    with committing(path.absolute()) as partial:
        model.save_pretrained(partial)
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)


def _merged(model: Any) -> Any:
    """Return a `transformers` model, with any adapters added into its weights."""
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
    """Copy each tied matrix that has an adapter, which would else act in both of its places."""
    uses = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        weight = getattr(getattr(layer, "base_layer", None), "weight", None)
        if weight is not None and uses[weight] > 1:
            layer.base_layer.weight = copy.deepcopy(weight)
            model.config.tie_word_embeddings = False


def _tokenizer_of(trainer: Any, model: Any) -> Any:
    """Return the trainer's tokenizer or, if it shows none, that of the model's origin."""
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
