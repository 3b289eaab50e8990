"""Tables that are not text: Parquet as JSON Lines would give it, and Excel's as CSV would."""

import json
import math
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reprotrain import ReprotrainError
from reprotrain.lines import check_packing


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ReprotrainError(f"{path} needs a package: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            meta, size, unpacked = file.metadata, path.stat().st_size, 0
            stated = sum(meta.row_group(n).total_byte_size for n in range(meta.num_row_groups))
            check_packing(path, size, max(stated, 64 * meta.num_rows))
            # The `datasets` library stores a class as its number, and lists the names here.
            own = json.loads((meta.metadata or {}).get(b"huggingface", "{}"))
            kinds = own.get("info", {}).get("features", {})
            for batch in file.iter_batches(8):
                check_packing(path, size, unpacked := unpacked + batch.nbytes)
                for row in batch.to_pylist():
                    yield {key: _spelled(value, kinds.get(key)) for key, value in row.items()}
    except (OSError, ValueError, OverflowError, AttributeError, pyarrow.ArrowException) as error:
        raise ReprotrainError(f"Cannot read {path} as Parquet: {error}") from None


def _spelled(value: Any, kind: Any) -> Any:
    kind = kind if isinstance(kind, dict) else {}
    if isinstance(value, list):
        return [_spelled(item, kind.get("feature")) for item in value]
    if isinstance(value, int) and (names := kind.get("names")):
        return names[value] if 0 <= value < len(names) else None
    if isinstance(value, float) and math.isnan(value):  # how pandas writes a missing number
        return None
    return value if isinstance(value, str | bytes | bool | dict | None) else str(value)


def sheet_lines(path: Path, name: str | None) -> Iterator[list[str]]:
    """Yield each row as a line of CSV. A formula gives the value that was saved with it."""
    import openpyxl
    from openpyxl.utils.escape import unescape

    try:
        with zipfile.ZipFile(path) as parts:
            check_packing(path, path.stat().st_size, sum(i.file_size for i in parts.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles that it does not know
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        for sheet in book:
            sheet.reset_dimensions()  # some programs state them wrongly
        filled = [sheet.title for sheet in book if any(map(any, sheet.values))]
        if name not in filled and (name or len(filled) != 1):
            raise ReprotrainError(f"{path} has the sheets {filled}. Set data.sheet to one of them.")
        for row in book[name or filled[0]].rows:  # an error such as #N/A is no value
            cells = ("" if c.value is None or c.data_type == "e" else str(c.value) for c in row)
            texts = (unescape(cell).replace("\r\n", "\n").replace('"', '""') for cell in cells)
            yield [",".join(f'"{text}"' for text in texts)]
    except ReprotrainError:
        raise
    except Exception as error:  # of the archive, its XML or its content, each with its own kinds
        raise ReprotrainError(f"Cannot read {path} as a spreadsheet: {error}") from None
