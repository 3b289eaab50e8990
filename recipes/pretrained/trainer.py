"""What a recipe's trainer needs in order to fine-tune: the base model, rates and a schedule."""

import contextlib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from reprotrain import Config, ReprotrainError, Trainer
from reprotrain.config import OptimizerConfig
from reprotrain.log import log

from ..layers.precision import widened
from ..layers.products import QuickProducts, prefers_onednn
from ..text.derived import from_assets
from .base import Base, head_parameters
from .config import FineTuningConfig
from .hub import Found, as_recorded, find, library
from .tokens import Inputs

_RATE_TIMES_WIDTH = 0.04  # which gives BERT its usual 5e-5, and a narrower model more
_LORA_RATE = 1e-3


class FineTuning(Trainer):
    config: FineTuningConfig
    _weights: Found | None = None  # a trainer that is only loaded has none, and needs none

    @property
    def tokenizer(self) -> Any:
        return self._base.tokens.tokenizer

    @from_assets
    def _base(self) -> Base:
        return Base(self.assets["pretrained"] | self.assets.get("_derived_", {}), self.config.model)

    def _base_assets(self, head: str, labels: Collection[str] = ()) -> dict[str, Any]:
        """For `prepare`. If the base has a head for these labels, they keep its order."""
        config = as_recorded(self.config.model, self.config.run.dir)
        library("peft" if config.lora_rank else "transformers")
        self._weights = found = find(config)
        asset, parents = found.asset(config), self.assets.get("pretrained")
        asset["adapters"] = [config.lora_rank, config.alpha]
        if self.assets and any((parents or {}).get(k) != asset[k] for k in ("weights", "adapters")):
            raise ReprotrainError(
                f"The run that trainer.init_from names did not start from {config.name} with this "
                "model.lora_rank and model.lora_alpha. Set the same, or give model.name that run's "
                "export with --format huggingface."
            )
        provenance = {"model": config.name}
        if found.revision is not None:
            provenance["model revision"] = found.revision
            log.info(f"{config.name} is at the revision {found.revision}.")
        base = Base(asset, config)
        examined = base.examine(head, found)
        known = self.assets.get("labels", [])
        if self.assets:  # the parent's layers, under the names that they have there
            examined["new"] = self.assets.get("_derived_", {}).get("new", [])
        if examined["head"] and labels:
            own = _in_the_order_of(base.architecture.id2label, labels)
            examined["head"], known = bool(own), known or own
        elif head == "SEQ_CLS":  # a ranker's has one output
            examined["head"] &= base.architecture.num_labels == 1
        assets = {"pretrained": asset, "_derived_": examined, "_provenance_": provenance}
        return assets | ({"labels": known} if labels else {})

    def _build(self, head: str, labels: list[str] | None = None, **options: Any) -> nn.Module:
        if labels is not None:
            options["id2label"] = dict(enumerate(labels))
            options["label2id"] = {label: number for number, label in enumerate(labels)}
        model = self._base.build(head, self._weights, **options)
        self._make_sparse(model)
        return model

    def _forward(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return widened(self._outputs(model, inputs).logits)

    def _outputs(self, model: Any, inputs: Inputs) -> Any:
        inner = model.get_base_model() if self.config.model.lora_rank else model
        is_padded_left = self._base.tokens.own.padding_side == "left" and "labels" not in inputs
        counts_by_itself = self._base.first_position > 0  # as RoBERTa does, past any padding
        if (
            is_padded_left
            and not counts_by_itself
            and "position_ids" in inspect.signature(inner.forward).parameters
        ):
            positions = inputs["attention_mask"].cumsum(1) - 1  # as `generate` counts them
            inputs = inputs | {"position_ids": positions.clamp(min=0)}
        is_quick = not self.config.trainer.compile and prefers_onednn(inputs["input_ids"])
        with QuickProducts() if is_quick else contextlib.nullcontext():
            return model(**inputs)

    def build_optimizer(self, model: Any) -> Optimizer:
        rate = self.config.optimizer.lr
        if rate is None:
            rate = (
                _LORA_RATE if self.config.model.lora_rank else _RATE_TIMES_WIDTH / self._base.width
            )
        first, *others = self._groups(model, rate)
        # The optimizer that any trainer would have at that rate, and then the other groups.
        given: dict[str, Any] = vars(self.config.optimizer) | {"lr": rate}
        plain = Trainer(Config(optimizer=OptimizerConfig(**given)))
        optimizer = plain.build_optimizer(nn.ParameterList(first["params"]))
        assert isinstance(optimizer, Optimizer)
        optimizer.param_groups[0].update(first)
        for group in others:
            optimizer.add_param_group(group)
        return optimizer

    def _groups(self, model: Any, rate: float) -> list[dict[str, Any]]:
        """A new head learns faster. As is usual, biases and norms have no weight decay."""
        config, groups = self.config.model, []
        is_new = not (config.lora_rank or self._base.asset.get("head"))
        head = head_parameters(model) if is_new else set()
        trained = [p for p in model.parameters() if p.requires_grad]
        for in_head, own_rate in (False, rate), (True, rate * config.head_rate):
            members = [p for p in trained if (p in head) == in_head]
            matrices, rest = (
                [p for p in members if p.dim() > 1],
                [p for p in members if p.dim() < 2],
            )
            groups.append({"params": matrices, "lr": own_rate})
            groups.append({"params": rest, "lr": own_rate, "weight_decay": 0.0})
        return [group for group in groups if group["params"]]

    def _make_sparse(self, model: Any) -> None:
        """A batch has few of the table's words, so our Adam updates only their rows."""
        table, config = model.get_input_embeddings(), self.config
        is_plain = type(table) is nn.Embedding and model.get_output_embeddings() is None
        if is_plain and config.optimizer.name != "sgd" and not config.trainer.compile:
            table.sparse = table.weight.requires_grad


def _in_the_order_of(rows: Mapping[int, str], labels: Collection[str]) -> list[str]:
    """Name each row of a trained head as the data does. Return none if it has other labels."""
    spelled = {label.lower(): label for label in labels}
    by_name = [spelled.get(name.lower(), name) for _, name in sorted(rows.items())]
    numbers = [*map(str, sorted(rows))]
    if {*labels} <= {*by_name}:
        return by_name
    return numbers if {*labels} == {*numbers} else []
