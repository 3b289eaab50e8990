"""The model that a run starts from, as its assets describe it.

They hold the config and the tokenizer, and a checkpoint holds all weights. So `predict` and
`export` need neither the hub nor its cache.
"""

import contextlib
import copy
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from reprotrain import ReprotrainError

from .config import PretrainedConfig
from .hub import Found, find, library
from .tokens import Tokens

_USUAL_LENGTH = 512
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "CAUSAL_LM": "AutoModelForCausalLM",
}
# These number their positions from 2, as RoBERTa does, and so have two fewer.
_FROM_TWO = "roberta camembert mpnet longformer data2vec-text xmod luke ibert".split()


class Base:
    def __init__(self, asset: Mapping[str, Any], config: PretrainedConfig) -> None:
        self.asset = asset
        self.config, self.trust = config, {"trust_remote_code": config.trust_remote_code}
        transformers = library("transformers")
        with self._unpacked(asset) as folder, self.explaining():
            self.architecture = transformers.AutoConfig.from_pretrained(folder, **self.trust)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **self.trust)
            self.generation = None  # such as a chat model's end tokens, which an export needs
            if (folder / "generation_config.json").exists():
                self.generation = transformers.GenerationConfig.from_pretrained(folder)
        if len(tokenizer) <= len(tokenizer.all_special_ids) or not tokenizer.is_fast:
            raise ReprotrainError(
                f"{config.name} has no tokenizer that the `tokenizers` library can read. Save one "
                "beside the model, with tokenizer.save_pretrained(folder)."
            )
        self.tokens = Tokens(tokenizer, self._max_len(tokenizer.model_max_length), asset["files"])

    @property
    def width(self) -> int:
        return int(self.architecture.get_text_config().hidden_size)

    @property
    def first_position(self) -> int:
        return 2 * any(kind in self.architecture.get_text_config().model_type for kind in _FROM_TWO)

    def examine(self, head: str, weights: Found) -> dict[str, Any]:
        """Load the model as it comes. Return what a later build needs and the config cannot say."""
        model, lacking = self._loaded(head, copy.deepcopy(self.architecture), weights)
        body = sorted(name for name in lacking if name.startswith(f"{model.base_model_prefix}."))
        if head == "CAUSAL_LM":
            self._check_causal(model)
        needed = sorted(lacking) if head == "CAUSAL_LM" else [n for n in body if "pooler" not in n]
        if needed:
            raise ReprotrainError(
                f"{self.config.name} lacks {len(needed)} of its model's tensors, or has them in "
                f"another shape, such as {needed[0]}. Its weights do not fit its config.json."
            )
        found: dict[str, Any] = {"head": not lacking}
        found["new"] = sorted({name.rpartition(".")[0] for name in body})
        if head == "CAUSAL_LM":
            tables = model.get_input_embeddings(), model.get_output_embeddings()
            found["untied"] = tables[0].weight is not tables[1].weight
        return found

    def build(self, head: str, weights: Found | None, **options: Any) -> nn.Module:
        """With one of `_HEADS`. Without `weights` it is blank, for a checkpoint to fill."""
        architecture = copy.deepcopy(self.architecture)
        architecture.update(options)
        if self.asset.get("untied"):  # as `from_pretrained` leaves two matrices that differ
            architecture.tie_word_embeddings = False
            architecture.get_text_config().tie_word_embeddings = False
        if weights is None:
            maker = getattr(library("transformers"), _HEADS[head])
            with self.explaining():
                model = maker.from_config(architecture, dtype=torch.float32, **self.trust)
        else:
            model, lacking = self._loaded(head, architecture, weights)
            if not (lacking or self.asset.get("head")):  # its rows stand for other labels
                *_, output = (each for each in model.modules() if isinstance(each, nn.Linear))
                output.reset_parameters()
        if head == "CAUSAL_LM":
            model.loss_type = model.loss_type or "ForCausalLM"  # its default, less the warning
            model.generation_config = copy.deepcopy(self.generation or model.generation_config)
        else:  # only now, or a pad token that also ends texts would get no gradient
            self.tokens.tokenizer.pad_token = self.tokens.own.pad_token
            for each in model.config, model.config.get_text_config():
                each.pad_token_id = self.tokens.padding
        return self._with_adapters(model, head) if self.config.lora_rank else model

    def _loaded(self, head: str, architecture: Any, weights: Found) -> tuple[Any, set[str]]:
        """Return the model, and the names of the tensors that start from random values."""
        with self.explaining():
            model, report = getattr(library("transformers"), _HEADS[head]).from_pretrained(
                weights.folder,
                config=architecture,
                dtype=torch.float32,
                use_safetensors=not weights.is_pickled,
                ignore_mismatched_sizes=True,  # as a head for other labels is
                output_loading_info=True,
                use_kernels=False,  # on a GPU it would download code, which no run records
                **self.trust,
            )
        for parameter in model.parameters():  # out of the file's mapping, where it is unaligned
            parameter.data = parameter.data.clone()
        return model, {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}

    def _check_causal(self, model: Any) -> None:
        """Try it out. An encoder would load too, and see each token that it is to predict."""
        ids = torch.tensor([[1, 2, 3], [1, 2, 4]])
        with self.explaining(), torch.no_grad():
            output = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
        before = output.logits[:, :-1]
        loss = nn.functional.cross_entropy(before.flatten(0, 1), ids[:, 1:].flatten())
        has_that_loss = output.get("aux_loss") is not None or loss.isclose(output.loss, 1e-3)
        if not (has_that_loss and (before[0] - before[1]).abs().max() <= 1e-5 * before.abs().max()):
            raise ReprotrainError(
                "transformer_lm needs a causal model, such as distilbert/distilgpt2. "
                f"{self.config.name} does not predict each token from those before it."
            )

    def _with_adapters(self, model: Any, head: str) -> nn.Module:
        peft, config = library("peft"), self.config
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        adapters = peft.LoraConfig(
            task_type=head,
            r=config.lora_rank,
            lora_alpha=config.alpha,
            lora_dropout=config.lora_dropout,
            target_modules=list(config.lora_targets or usual.get(model.config.model_type, ()))
            or "all-linear",
            fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.modules()),
            # A layer that the base lacks would stay at its random values.
            modules_to_save=None
            if head == "CAUSAL_LM"
            else _head_layers(model) + self.asset.get("new", []),
        )
        try:
            wrapped: nn.Module = peft.get_peft_model(model, adapters)
        except ValueError as error:
            raise ReprotrainError(f"See model.lora_targets. peft says: {error}") from None
        return wrapped

    def _max_len(self, tokenizers_limit: int) -> int:
        text = self.architecture.get_text_config()
        positions = getattr(text, "max_position_embeddings", None) or tokenizers_limit
        # The tokenizer's limit is only advice, so `model.max_len` may go above it.
        limit = positions - self.first_position if positions > 0 else tokenizers_limit
        wanted = self.config.max_len or min(limit, tokenizers_limit, _USUAL_LENGTH)
        if wanted > limit:
            raise ReprotrainError(
                f"model.max_len={wanted} is more than the {limit} tokens that {self.config.name} "
                "can read. Lower it. data.overflow says what becomes of longer texts."
            )
        return int(wanted)

    @contextlib.contextmanager
    def _unpacked(self, asset: Mapping[str, Any]) -> Iterator[Path]:
        if self.config.trust_remote_code:  # no checkpoint holds code
            yield find(self.config).folder
            return
        with tempfile.TemporaryDirectory() as folder:
            for name, content in asset["files"].items():
                content.tofile(Path(folder, Path(name).name))
            yield Path(folder)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """`transformers` would also print a bar and a table for each model that is built."""
        logging = library("transformers").logging
        level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except (OSError, ValueError, library("safetensors").SafetensorError) as error:
            needs_code = not self.config.trust_remote_code and "trust_remote_code" in str(error)
            raise ReprotrainError(
                f"{self.config.name} needs to run code of its own. If you trust it, set "
                "model.trust_remote_code=true."
                if needs_code
                else f"Cannot use {self.config.name} for this recipe. transformers says: "
                + str(error).strip().partition("\n")[0]
            ) from None
        finally:
            logging.set_verbosity(level)
            if has_bars:
                logging.enable_progress_bar()


def _head_layers(model: Any) -> list[str]:
    children = ((name, layer) for name, layer in model.named_children())
    return [
        name for name, layer in children if layer is not model.base_model and [*layer.parameters()]
    ]


def head_parameters(model: Any) -> set[nn.Parameter]:
    """Those outside the pretrained body."""
    return set(model.parameters()) - set(model.base_model.parameters())
