"""The recipe's settings."""

from dataclasses import dataclass
from typing import Literal

from reprotrain.config import (
    CheckpointConfig,
    Config,
    OptimizerConfig,
    RunConfig,
    ScheduleConfig,
    TrainerConfig,
    ValidationConfig,
)
from reprotrain.settings import Count, Fraction

from ..pretrained.config import FineTuningConfig
from ..text.config import MaxLen, TableConfig

Pooling = Literal["min", "max", "mean", "fade", "none"]


@dataclass(frozen=True)
class ColumnsConfig(TableConfig):
    word: Count | str | None = None  # a column, from 1 or by name; None finds it
    tag: Count | str | None = None  # or a column's name. None: the last, or CoNLL-U's upos
    tag_names: tuple[str, ...] | None = None  # of tags that are numbers. With none, they stay so
    overflow: Literal["truncate", "window", "error"] = "window"


@dataclass(frozen=True)
class CrfConfig:
    max_len: MaxLen = 512
    character_width: Count = 160  # of the contextual vectors, half from each direction
    word_width: Count = 64
    width: Count = 192
    layers: Count = 1
    pooling: Pooling = "min"
    dropout: Fraction = 0.3
    word_dropout: Fraction = 0.25

    def __post_init__(self) -> None:
        if self.width % 2 or self.character_width % 2:
            raise ValueError("width and character_width must be even, half for each direction")


@dataclass(frozen=True)
class TaggerConfig(Config):
    data: ColumnsConfig = ColumnsConfig(min_batches=20)
    model: CrfConfig = CrfConfig()
    trainer: TrainerConfig = TrainerConfig(epochs=15, batch_size=32, shards=2, clip_norm=5.0)
    optimizer: OptimizerConfig = OptimizerConfig(lr=1e-2)
    schedule: ScheduleConfig = ScheduleConfig("linear", warmup_steps=None)
    validation: ValidationConfig = ValidationConfig(metric="f1")
    run: RunConfig = RunConfig(procs="auto")
    checkpoint: CheckpointConfig = CheckpointConfig(keep=3)


@dataclass(frozen=True)
class PretrainedTaggerConfig(FineTuningConfig):
    data: ColumnsConfig = ColumnsConfig(min_batches=10)
    trainer: TrainerConfig = TrainerConfig(epochs=5, batch_size=16, shards=2, clip_norm=1.0)
    validation: ValidationConfig = ValidationConfig(metric="f1")
