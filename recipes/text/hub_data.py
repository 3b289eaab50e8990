"""A data set of the `datasets` library, by name or as a folder. It is then read as Parquet."""

from pathlib import Path
from typing import Any

import xxhash

from reprotrain import ReprotrainError
from reprotrain.log import warn_once

from .cache import cache_folder, file_digest, publishing

_VALID = ["validation", "valid", "dev", "val", "eval"]
_SPLITS = {"train": ["train"], "valid": _VALID, "test": ["test"]}


def library() -> Any:
    try:
        import datasets
    except ImportError:
        raise ReprotrainError(
            "data.dataset needs a package: pip install 'reprotrain[datasets]'"
        ) from None
    return datasets


def builder_of(name: str, subset: str | None) -> Any:
    """The library would take a CSV file's 1.10 for the number 1.1, and its None for no value."""
    datasets = library()
    builder = datasets.load_dataset_builder(name, subset)
    if builder.name != "csv" or builder.info.features:
        return builder
    first: Any = next(iter(next(iter(builder.as_streaming_dataset().values()))), {})
    features = datasets.Features(dict.fromkeys(first, datasets.Value("string")))
    return datasets.load_dataset_builder(name, subset, features=features, na_filter=False)


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    own = ("dataset_dict.json",), ("dataset_info.json", "state.json")
    return any(all((folder / file).is_file() for file in files) for files in own)


def split_of(name: str, subset: str | None, split: str, is_any: bool = False) -> Path | None:
    """With `is_any`, a data set that has no splits stands for this one."""
    datasets = library()
    try:
        if is_saved(Path(name)):  # in files, whose digests then tell whether it has changed
            found = datasets.load_from_disk(name, keep_in_memory=False)
        else:
            builder = builder_of(name, subset)
            builder.download_and_prepare()
            found = builder.as_dataset(in_memory=False)
    except Exception as error:  # it has many kinds of its own, and those of its readers
        raise ReprotrainError(f"Cannot open the data set {name}: {error}") from None
    splits = found if isinstance(found, dict) else {split if is_any else "train": found}
    if (rows := next((splits[key] for key in _SPLITS[split] if key in splits), None)) is None:
        if split == "train" or is_any:
            raise ReprotrainError(f"{name} has no {split} split. It has: {', '.join(splits)}.")
        if others := [key for key in splits if key not in (*_SPLITS, *_VALID)]:
            warn_once(f"{name}: these splits are not used: {', '.join(others)}.")
        return None
    classes = [key for key, kind in rows.features.items() if isinstance(kind, datasets.ClassLabel)]
    if split == "test" and not is_any and any(rows.unique(key) == [-1] for key in classes):
        warn_once(f"{name} keeps its test labels secret, so there is no test.")
        return None
    content = [str(rows.features), *(file_digest(file["filename"]) for file in rows.cache_files)]
    key = xxhash.xxh3_64_hexdigest(ascii(content).encode())
    file = f"{key}-{Path(name).name[:40]}-{split}.parquet"
    if not (path := cache_folder() / "datasets" / file).exists():
        with publishing(path) as partial:
            _write_unpacked(rows, partial)
    return path


def _write_unpacked(rows: Any, path: Path) -> None:
    """Packed, a data set that repeats itself might exceed the limit on packing."""
    from pyarrow.parquet import ParquetWriter

    schema = rows.features.arrow_schema  # with the names of classes
    with ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for table in rows.with_format("arrow").iter(1000):
            writer.write_table(table)
