"""The settings of `model=pretrained`."""

import os
from dataclasses import dataclass

from reprotrain import ReprotrainError
from reprotrain.config import CheckpointConfig, Config, OptimizerConfig, RunConfig, ScheduleConfig
from reprotrain.settings import Count, Fraction, Location, NonNegative, Positive

from ..text.config import MaxLen


@dataclass(frozen=True)
class PretrainedConfig:
    name: Location | None = None  # on the hub, or a folder
    revision: Location | None = None  # None: the one in the cache, or else the newest
    max_len: MaxLen | None = None  # None: 512, or the model's limit if that is lower
    head_rate: Positive = 10.0  # the new output layers' multiple of optimizer.lr, without LoRA
    lora_rank: Count | None = None  # None trains all weights
    lora_alpha: Positive | None = None  # None: twice the rank
    lora_dropout: Fraction = 0.0
    lora_targets: tuple[str, ...] | None = None  # None: peft's choice for the architecture
    trust_remote_code: bool = False
    allow_pickle: bool = False

    @property
    def alpha(self) -> float:
        return float(self.lora_alpha or 2 * (self.lora_rank or 0))

    def __post_init__(self) -> None:
        if not self.lora_rank and (self.lora_alpha or self.lora_dropout or self.lora_targets):
            raise ReprotrainError("The settings of adapters need model.lora_rank, as in =8.")
        if self.name and os.path.isdir(folder := os.path.expanduser(self.name)):
            object.__setattr__(self, "name", os.path.abspath(folder))


@dataclass(frozen=True)
class FineTuningOptimizer(OptimizerConfig):
    lr: NonNegative | None = None  # type: ignore[assignment]  # None: by the model's width


@dataclass(frozen=True)
class FineTuningConfig(Config):
    model: PretrainedConfig = PretrainedConfig()
    optimizer: FineTuningOptimizer = FineTuningOptimizer()
    schedule: ScheduleConfig = ScheduleConfig("linear", warmup_steps=None)
    run: RunConfig = RunConfig(procs="auto")
    checkpoint: CheckpointConfig = CheckpointConfig(keep=2, frozen="once")
