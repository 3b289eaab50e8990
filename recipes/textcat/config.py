"""The recipe's settings. The defaults suit some thousands of short texts."""

from dataclasses import dataclass
from typing import Annotated, Literal

from reprotrain.config import (
    CheckpointConfig,
    Config,
    OptimizerConfig,
    RunConfig,
    ScheduleConfig,
    TrainerConfig,
    ValidationConfig,
)
from reprotrain.settings import Bounds, Count, Fraction, Positive

from ..pretrained.config import FineTuningConfig, PretrainedConfig
from ..text.config import Column, MaxLen, TableConfig, not_for_readers


@dataclass(frozen=True)
class EnsembleConfig:
    max_len: MaxLen = 512
    width: Count = 96
    rows: Count = 20_000  # of the hashed embedding table
    layers: Annotated[int, Bounds(0)] = 2
    pieces: Count = 2  # of each maxout
    dropout: Fraction = 0.2
    word_dropout: Fraction = 0.1
    ngrams: Count = 100_000  # the bag keeps this many for each task, the most frequent
    ngram_dropout: Fraction = 0.3
    bag_scale: Positive = 10.0  # on the bag's logits, so that one rate suits both members
    bag_share: Annotated[float, Bounds(0, 1)] = 0.5  # of the ensemble's logits
    label_smoothing: Fraction = 0.1
    threshold: Fraction = 0.3  # multi-label: the score from which a label is given


@dataclass(frozen=True)
class LabelledConfig(TableConfig):
    text: Column = None
    text_pair: Column = None  # a second text
    label: Column = None
    ignore_case: bool | None = None  # of labels. None refuses two that differ only in that
    multilabel: bool | None = None  # None: true if JSON lists or scores show it
    separator: str = ","  # between the labels in one cell, if multilabel is true
    task_known: bool = not_for_readers(False)  # choose only among the labels of its own task
    overflow: Literal["auto", "truncate", "error"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.separator:
            raise ValueError("separator must not be empty")


@dataclass(frozen=True)
class GrowthConfig:
    start: Count | None = None  # the first batch's size; None is trainer.batch_size throughout
    epochs: Positive = 2.0  # until trainer.batch_size is reached


@dataclass(frozen=True)
class ClassifierConfig(Config):
    data: LabelledConfig = LabelledConfig(min_batches=20)
    model: EnsembleConfig = EnsembleConfig()
    batch_growth: GrowthConfig = GrowthConfig()
    trainer: TrainerConfig = TrainerConfig(epochs=10, batch_size=64, eval_batch_size=256, shards=2)
    optimizer: OptimizerConfig = OptimizerConfig(lr=5e-3)
    schedule: ScheduleConfig = ScheduleConfig("linear", warmup_steps=None)
    validation: ValidationConfig = ValidationConfig(metric="f1")
    run: RunConfig = RunConfig(procs="auto")
    checkpoint: CheckpointConfig = CheckpointConfig(keep=2)


@dataclass(frozen=True)
class EncoderConfig(PretrainedConfig):
    label_smoothing: Fraction = 0.1
    threshold: Fraction = 0.3


@dataclass(frozen=True)
class PretrainedClassifierConfig(FineTuningConfig):
    data: LabelledConfig = LabelledConfig(min_batches=10)
    model: EncoderConfig = EncoderConfig()
    trainer: TrainerConfig = TrainerConfig(epochs=5, eval_batch_size=64, shards=2, clip_norm=1.0)
    validation: ValidationConfig = ValidationConfig(metric="f1")
