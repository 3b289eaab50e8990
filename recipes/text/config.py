"""Data settings that all recipes share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from reprotrain.settings import Bounds, Count

Column = str | int | None  # a name in the header, or a position from 1; None finds it
Tokens = Literal["characters", "spaces", "words", "subwords"]
MaxLen = Annotated[int, Bounds(3)]


@dataclass(frozen=True)
class DataConfig:
    name: str = "synthetic"  # used when `train` is not set
    train: Path | None = None  # "{task}" in a path stands for the task's name
    valid: Path | None = None
    test: Path | None = None
    valid_share: Annotated[float, Bounds(0, 0.5)] = 0.05  # held out if there is no valid file
    encoding: str | None = None


@dataclass(frozen=True)
class TableConfig(DataConfig):
    header: bool | None = None
    delimiter: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter not in (None, "tab") and len(self.delimiter or "") != 1:
            raise ValueError("delimiter must be one character, or 'tab'")


@dataclass(frozen=True)
class VocabularyConfig:
    tokens: Tokens = "words"
    lowercase: bool = False
    size: Count = 50_000
    min_count: Count = 1
