"""The recipe's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from reprotrain.config import (
    CheckpointConfig,
    Config,
    OptimizerConfig,
    RunConfig,
    TrainerConfig,
    ValidationConfig,
)
from reprotrain.settings import Bounds, Count, NonNegative

from ..pretrained.config import FineTuningConfig, PretrainedConfig
from ..text.config import Column, MaxLen, TableConfig, not_for_readers


@dataclass(frozen=True)
class CollectionConfig(TableConfig):
    """`train`, `valid` and `test` name files of judgements (qrels)."""

    documents: Path | None = not_for_readers(None)  # a file, or a folder of files
    queries: Path | None = not_for_readers(None)
    id: Column = None  # if the documents are a table
    text: Column = None
    titles: bool = True  # a column `title` goes before a text that is not named
    query_id: Column = None  # if the queries are
    query_text: Column = None
    first_stage: Path | None = not_for_readers(None)  # a TREC run file; None is BM25
    valid_share: Annotated[float, Bounds(0, 0.5)] = not_for_readers(0.2)  # of the queries
    test_share: Annotated[float, Bounds(0, 0.4)] = not_for_readers(0.3)
    depth: Annotated[int, Bounds(2)] = not_for_readers(100)  # documents re-ranked for a query
    language: str | None = "english"  # of the stemmer; English also loses its stop words
    character_pairs: bool = True  # are the terms of Chinese, Japanese, Thai and Korean
    number_queries: bool = False  # by position, whatever ids the file gives them
    overflow: Literal["auto", "truncate", "error"] = "auto"


@dataclass(frozen=True)
class KnrmConfig:
    max_len: MaxLen = 512
    width: Count = 64
    embeddings: Literal["lsa", "random"] = "lsa"
    embedding_rate: NonNegative = 0.1  # the embeddings' share of optimizer.lr
    idf: bool = True  # weigh the query's words by their rarity
    loss: Literal["softmax", "cross_entropy", "hinge", "mse"] = "cross_entropy"


@dataclass(frozen=True)
class RankerConfig(Config):
    data: CollectionConfig = CollectionConfig()
    model: KnrmConfig = KnrmConfig()
    trainer: TrainerConfig = TrainerConfig(
        epochs=20, steps_per_epoch=32, eval_batch_size=1, shards=2
    )
    optimizer: OptimizerConfig = OptimizerConfig("adam", lr=1e-2)
    validation: ValidationConfig = ValidationConfig(metric="map", patience=6)
    run: RunConfig = RunConfig(procs="auto")
    checkpoint: CheckpointConfig = CheckpointConfig(keep=2)


@dataclass(frozen=True)
class CrossEncoderConfig(PretrainedConfig):
    loss: Literal["softmax", "cross_entropy", "hinge", "mse"] = "cross_entropy"
    first_stage_weight: NonNegative = 0.0  # of its standardised score, added to the model's


@dataclass(frozen=True)
class PretrainedRankerConfig(FineTuningConfig):
    data: CollectionConfig = CollectionConfig()
    model: CrossEncoderConfig = CrossEncoderConfig()
    trainer: TrainerConfig = TrainerConfig(
        epochs=4, steps_per_epoch=32, batch_size=16, eval_batch_size=1, shards=2, clip_norm=1.0
    )
    validation: ValidationConfig = ValidationConfig(metric="map")
