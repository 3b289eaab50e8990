"""The ways in which people save a table. Each is written by the library that they would use."""

import csv
import gzip
import io
import json
from pathlib import Path

import pandas
from hypothesis import strategies as st

WORDS = "the a my card train café größe late lost where is why NA null 01 it's".split()
MARKS = [",", ";", '"', "|", "?", "\n", "<pad>", "#"]


def texts(marks=MARKS):
    """Sentences of three words or more, with a mark in the middle of some."""
    words = st.lists(st.sampled_from(WORDS), min_size=3, max_size=7)
    between = st.sampled_from([""] * 6 + marks)
    return st.builds(lambda w, mark: f"{w[0]}{mark} {' '.join(w[1:])}", words, between)


@st.composite
def ways(draw):
    """Return a function that saves rows under a header, and gives the file's path."""
    kind = draw(st.sampled_from(["csv"] * 5 + "xlsx jsonl json pandas parquet nested".split()))
    has_ids, is_upper = draw(st.booleans()), draw(st.booleans())
    delimiter, end = draw(st.sampled_from(",;\t")), draw(st.sampled_from(["\n", "\r\n"]))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    title, gap, is_packed = (draw(st.sampled_from([False, False, True])) for _ in range(3))

    def save(header, rows):
        header = [name.upper() if is_upper else name for name in header]
        frame = pandas.DataFrame(rows, columns=header)
        if has_ids:
            frame.insert(0, "id", range(1, len(rows) + 1))
        if kind == "csv":
            writer = csv.writer(
                text := io.StringIO(), quoting=quoting, delimiter=delimiter, lineterminator=end
            )
            writer.writerows([["Exported on Monday"], []] * title + [frame.columns])
            for number, row in enumerate(frame.values):
                writer.writerows([row, *[[""] * len(row)] * (gap and number == 2)])
            content = text.getvalue().encode(encoding)
            path = Path("a.csv" + ".gz" * is_packed)
            path.write_bytes(gzip.compress(content) if is_packed else content)
            return path
        path = Path(f"a.{kind}".replace("pandas", "json").replace("nested", "jsonl"))
        if kind == "xlsx":
            frame.to_excel(path, index=False, startrow=2 * title)
        elif kind == "parquet":
            frame.to_parquet(path)
        elif kind == "nested":
            path.write_text("\n".join(json.dumps({"data": r}) for r in frame.to_dict("records")))
        else:
            options = {"json": {"orient": "records", "indent": 2 * gap}, "pandas": {}}
            frame.to_json(path, **options.get(kind, {"orient": "records", "lines": True}))
        return path

    save.__qualname__ = repr((kind, has_ids, is_upper, delimiter, encoding, quoting, title, gap))
    return save
