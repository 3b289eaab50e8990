"""What a recipe's trainer needs in order to fine-tune: the base model, rates and a schedule."""

import contextlib
import dataclasses
import math
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from reprotrain import Config, ReprotrainError, Trainer
from reprotrain.config import OptimizerConfig, ScheduleConfig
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
_WARMUP_SHARE = 0.06


class FineTuning(Trainer):
    config: FineTuningConfig
    _weights: Found | None = None  # a trainer that is only loaded has none, and needs none

    @property
    def tokenizer(self) -> Any:
        return self._base.tokens.tokenizer

    @from_assets
    def _base(self) -> Base:
        return Base(self.assets["pretrained"], self.config.model)

    def _base_assets(self) -> dict[str, Any]:
        """For `prepare`."""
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
        return {"pretrained": asset, "_provenance_": provenance}

    def _build(self, head: str, labels: list[str] | None = None, **options: Any) -> nn.Module:
        if labels is not None:
            options["id2label"] = dict(enumerate(labels))
            options["label2id"] = {label: number for number, label in enumerate(labels)}
        model = self._base.build(head, self._weights, **options)
        self._make_sparse(model)
        return model

    def _forward(self, model: nn.Module, inputs: Inputs) -> Tensor:
        is_quick = not self.config.trainer.compile and prefers_onednn(inputs["input_ids"])
        with QuickProducts() if is_quick else contextlib.nullcontext():
            logits: Tensor = model(**inputs).logits
        return widened(logits)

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
        head = set() if config.lora_rank else head_parameters(model) - self._pretrained_head(model)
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

    def build_scheduler(self, optimizer: Optimizer, steps: int) -> Any:
        settings = dataclasses.asdict(self.config.schedule)
        if settings["warmup_steps"] is None:
            is_plateau = settings["name"] == "plateau"
            settings["warmup_steps"] = 0 if is_plateau else math.ceil(_WARMUP_SHARE * steps)
        config = Config(schedule=ScheduleConfig(**settings), validation=self.config.validation)
        return Trainer(config).build_scheduler(optimizer, steps)

    def _pretrained_head(self, model: Any) -> set[nn.Parameter]:
        """A language model's or a cross-encoder's is not new."""
        came_whole = type(model).__name__ in (self._base.architecture.architectures or ())
        same_labels = model.config.id2label == self._base.architecture.id2label
        return set(model.parameters()) if came_whole and same_labels else set()

    def _make_sparse(self, model: Any) -> None:
        """A batch has few of the table's words, so our Adam updates only their rows."""
        table, config = model.get_input_embeddings(), self.config
        is_plain = type(table) is nn.Embedding and model.get_output_embeddings() is None
        if is_plain and config.optimizer.name != "sgd" and not config.trainer.compile:
            table.sparse = table.weight.requires_grad
