"""Data settings that all recipes share."""

from dataclasses import Field, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from reprotrain.settings import Bounds, Count

Column = str | int | None  # a name in the header, or a position from 1; None finds it
Tokens = Literal["characters", "spaces", "words", "subwords"]
MaxLen = Annotated[int, Bounds(3)]
Share = Annotated[float, Bounds(0, 0.5)]
FEW = 0.02
T = TypeVar("T")


def not_for_readers(default: T) -> T:
    """Mark a setting that readers do not see, so that changing it tokenises nothing again."""
    return field(default=default, metadata={"read": False})


def read_by_readers(setting: Field[Any]) -> bool:
    return bool(setting.metadata.get("read", True))


@dataclass(frozen=True)
class DataConfig:
    name: str = not_for_readers("synthetic")  # used when `train` is not set
    train: Path | None = not_for_readers(None)  # "{task}" in a path stands for the task's name
    valid: Path | None = not_for_readers(None)
    test: Path | None = not_for_readers(None)
    # Held out if there is no valid file. auto: 5%, or up to a fifth of a small file.
    valid_share: Share | Literal["auto"] = not_for_readers("auto")
    valid_by: Literal["content", "row"] = not_for_readers("content")  # equal inputs stay together
    max_skipped: Annotated[float, Bounds(0, 1)] = FEW  # of a file's rows
    min_batches: Count = not_for_readers(1)  # in an epoch, which passes over a small file again
    encoding: str | None = None
    # In place of files: a name or folder for `datasets.load_dataset`.
    dataset: str | None = not_for_readers(None)
    subset: str | None = not_for_readers(None)


@dataclass(frozen=True)
class TableConfig(DataConfig):
    header: bool | None = None
    delimiter: str | None = None
    sheet: str | None = None  # of a spreadsheet that has several

    def __post_init__(self) -> None:
        if self.delimiter not in (None, "tab", "space") and len(self.delimiter or "") != 1:
            raise ValueError("delimiter must be one character, 'tab' or 'space'")


@dataclass(frozen=True)
class StreamConfig(TableConfig):
    """What `data=stream` adds to a recipe's own."""

    encoding: str | None = "utf-8"  # finding it out would read each file whole
    valid_share: Share = not_for_readers(0.05)
    split: str = not_for_readers("train")
    sample: Count = not_for_readers(4_000_000)  # characters, for the vocabulary and validation
    pool: Count = not_for_readers(1_000_000)  # characters that are shuffled together

    def input_of(self, record: tuple[str, ...]) -> str:
        """What makes two records equal, to hold them out together."""
        return "\0".join(record)


@dataclass(frozen=True)
class VocabularyConfig:
    tokens: Tokens = "words"
    lowercase: bool = False
    size: Count = 50_000
    min_count: Count = 1
