"""The recipe's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from reprotrain.config import (
    CheckpointConfig,
    Config,
    OptimizerConfig,
    RunConfig,
    ScheduleConfig,
    TrainerConfig,
)
from reprotrain.settings import Count, Fraction, NonNegative

from ..pretrained.config import FineTuningConfig
from ..text.config import (
    Column,
    MaxLen,
    StreamConfig,
    TableConfig,
    VocabularyConfig,
    not_for_readers,
)


@dataclass(frozen=True)
class TransformerConfig:
    kind: Literal["causal", "elmo"] = "causal"
    max_len: MaxLen = 256  # start and end tokens included
    width: Count = 128
    layers: Count = 4
    heads: Count = 4
    feedforward: Count | None = None  # None: four times the width
    dropout: Fraction = 0.1
    # For elmo alone:
    byte_width: Count = 16
    filters: tuple[Count, ...] = (32, 32, 64, 128, 256, 512, 1024)  # for widths 1, 2, ...
    highway_layers: Count = 2
    samples: Count = 8192

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise ValueError(f"width={self.width} must be a multiple of twice heads={self.heads}")
        if not 0 < len(self.filters) <= 50:
            raise ValueError("filters must list from 1 to 50 numbers")


@dataclass(frozen=True)
class TextConfig(TableConfig):
    text: Column = None
    document: Literal["auto", "line", "file", "stream"] = "auto"  # auto: lines, or a folder's files
    overflow: Literal["window", "truncate", "error", "auto"] = "window"
    max_tokens: Count = not_for_readers(4096)  # in a batch, padding included

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overflow == "auto":  # another name for the default
            object.__setattr__(self, "overflow", "window")


@dataclass(frozen=True)
class WordsConfig(VocabularyConfig):
    min_count: Count = 2  # so that the unknown token is trained
    file: Path | None = None  # a token on each line, the most frequent first


@dataclass(frozen=True)
class GenerationConfig:
    tokens: Count = 200  # at most this many are added to a prompt
    temperature: NonNegative = 0.8  # 0 takes the likeliest token
    top_k: Count | None = None


@dataclass(frozen=True)
class LanguageModelConfig(Config):
    data: TextConfig = TextConfig(min_batches=20)
    vocabulary: WordsConfig = WordsConfig()
    model: TransformerConfig = TransformerConfig()
    generation: GenerationConfig = GenerationConfig()
    trainer: TrainerConfig = TrainerConfig(epochs=5, shards=2, clip_norm=1.0)
    optimizer: OptimizerConfig = OptimizerConfig(lr=3e-3, betas=(0.9, 0.99), weight_decay=0.1)
    schedule: ScheduleConfig = ScheduleConfig("linear", warmup_steps=None)
    run: RunConfig = RunConfig(procs="auto")
    checkpoint: CheckpointConfig = CheckpointConfig(keep=3)


@dataclass(frozen=True)
class PretrainedLanguageModelConfig(FineTuningConfig):
    data: TextConfig = TextConfig(max_tokens=2048)
    generation: GenerationConfig = GenerationConfig()
    trainer: TrainerConfig = TrainerConfig(epochs=1, shards=2, clip_norm=1.0)


@dataclass(frozen=True)
class StreamedTextConfig(StreamConfig, TextConfig):
    document: Literal["line", "file", "stream"] = "stream"
    overflow: Literal["window", "error"] = "window"


@dataclass(frozen=True)
class StreamedLanguageModelConfig(LanguageModelConfig):
    data: StreamedTextConfig = StreamedTextConfig()
    trainer: TrainerConfig = TrainerConfig(
        max_steps=10_000, steps_per_epoch=1_000, batch_size=16, shards=2, clip_norm=1.0
    )
