"""The recipe's settings. The defaults suit some tens of thousands of sentence pairs."""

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
from reprotrain.settings import Count, Fraction, NonNegative, Positive

from ..text.config import (
    Column,
    MaxLen,
    StreamConfig,
    TableConfig,
    VocabularyConfig,
    not_for_readers,
)


@dataclass(frozen=True)
class BrnnConfig:
    width: Count = 256  # of embeddings and states; the encoder has half in each direction
    layers: Count = 2
    dropout: Fraction = 0.25
    embedding_dropout: Fraction = 0.15
    tie_embeddings: bool = True  # the target's, with the output layer
    sparse_embeddings: bool = False
    init_range: Positive = 0.1
    embedding_scale: Positive = 8.0  # on the initial source embeddings
    max_len: MaxLen = 200
    label_smoothing: Fraction = 0.1
    loss_per: Literal["token", "sentence"] = "token"

    def __post_init__(self) -> None:
        if self.width % 2:
            raise ValueError(f"width must be even, half for each direction, not {self.width}")


@dataclass(frozen=True)
class SearchConfig:
    beam: Count = 5
    length_penalty: NonNegative = 1.0  # scores are divided by length to this power
    max_ratio: NonNegative = 2.0  # at most max_ratio * source length + max_extra tokens
    max_extra: Count = 10
    copy_unknown: bool = True  # put the most attended source word in place of an unknown one


@dataclass(frozen=True)
class ParallelConfig(TableConfig):
    source: Column = None  # a file suffix, or a column
    target: Column = None
    overflow: Literal["auto", "truncate", "error"] = "auto"  # auto skips a few long pairs
    tokenized: bool = not_for_readers(False)  # BLEU then splits at spaces only
    max_held_out: Count | None = not_for_readers(2_000)  # pairs of valid_share that are scored


@dataclass(frozen=True)
class TranslatorConfig(Config):
    data: ParallelConfig = ParallelConfig(min_batches=100)
    vocabulary: VocabularyConfig = VocabularyConfig()
    model: BrnnConfig = BrnnConfig()
    search: SearchConfig = SearchConfig()
    trainer: TrainerConfig = TrainerConfig(
        epochs=10, batch_size=64, shards=2, clip_norm=1.0, ema_decay="growing"
    )
    optimizer: OptimizerConfig = OptimizerConfig(lr=4e-3, betas=(0.9, 0.98), weight_decay=0.05)
    schedule: ScheduleConfig = ScheduleConfig("linear", warmup_steps=None)
    validation: ValidationConfig = ValidationConfig(metric="bleu")
    run: RunConfig = RunConfig(procs="auto")
    checkpoint: CheckpointConfig = CheckpointConfig(keep=3)


@dataclass(frozen=True)
class StreamedParallelConfig(StreamConfig, ParallelConfig):
    def input_of(self, record: tuple[str, ...]) -> str:
        return record[0]


@dataclass(frozen=True)
class StreamedTranslatorConfig(TranslatorConfig):
    data: StreamedParallelConfig = StreamedParallelConfig()
    trainer: TrainerConfig = TrainerConfig(
        max_steps=10_000,
        steps_per_epoch=1_000,
        batch_size=64,
        shards=2,
        clip_norm=1.0,
        ema_decay="growing",
    )
