"""Damaged files for the readers: `python tests/fuzz_readers.py SECONDS [FIRST_SEED]`.

Each seed takes a sound sample, changes it at a few places, and gives it to every reader. A reader
may read it or refuse it. It may not raise anything else, nor take long.
"""

import faulthandler
import gzip
import io
import itertools
import json
import logging
import random
import re
import sys
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path

import openpyxl
import pyarrow.parquet
from reprotrain.recipes.nmt_brnn import data as parallel
from reprotrain.recipes.nmt_brnn.config import ParallelConfig
from reprotrain.recipes.ranker import records, scores
from reprotrain.recipes.ranker.config import CollectionConfig
from reprotrain.recipes.tagger import conll
from reprotrain.recipes.tagger.config import ColumnsConfig
from reprotrain.recipes.text.corpus import Corpus
from reprotrain.recipes.text.rows import Lines
from reprotrain.recipes.text.sources import Source
from reprotrain.recipes.textcat import corpus as labelled
from reprotrain.recipes.textcat.config import LabelledConfig
from reprotrain.recipes.transformer_lm import chats
from reprotrain.recipes.transformer_lm import corpus as documents
from reprotrain.recipes.transformer_lm.config import TextConfig

from reprotrain import ReprotrainError

_ROWS = [{"id": n, "text": f"thé {n} 很好", "label": ["a", "b"][: n % 3]} for n in range(4)]
_TAGGED = [{"tokens": ["Ann", "runs"], "ner_tags": ["B-PER", "O"]}] * 2


def _spreadsheet():
    book = openpyxl.Workbook()
    for row in ["text", "label"], ["thé 很好", 1], ["two", None]:
        book.active.append(row)
    book.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as dated, zipfile.ZipFile(timeless := io.BytesIO(), "w") as copy:
        for name in dated.namelist():
            copy.writestr(
                zipfile.ZipInfo(name),
                re.sub(rb"20\d\d-[\d:T-]+", b"2020-01-01T00:00:00", dated.read(name)),
            )
    return timeless.getvalue()


def _parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


SAMPLES = [
    (".csv", 'text,label\n"a, ""b""\nc",x\ncafé is shut,y\n很好,x\n'),
    (".csv", "sep=;\nTitle;\n\nid;text;title\n1;one two;t\n2;three;u\n"),
    (".csv", "Sentence #,Word,Tag\n1,Ann,B-PER\n,runs,O\n2,Go,O\n"),
    (".tsv", 'source\ttarget\nhe said "hi"\ter sagte "hi"\nyes\tja\n'),
    (".tsv", "query-id\tcorpus-id\tscore\nq1\td1\t1\nq2\td2\t0.5\n"),
    (".txt", "__label__a __label__b one two\nthree __label__a\n"),
    (".txt", "LOC where is it\nNUM how many\nLOC which town\nNUM how old\n"),
    (".txt", "1: first query\n2: second one\n3: third\n"),
    (".txt", "# judged\nq1 0 d1 1\nq1 0 d2 0\nq2 0 d1 2\n"),
    (".run", "q1 Q0 d1 1 2.5e0 x\nq1 Q0 d2 2 -1 x\n"),
    (".trec", "<DOC>\n<DOCNO> d1 </DOCNO>\n<TEXT>a &amp; b</TEXT><bib>c</bib>\n</DOC>\n" * 2),
    (".txt", '<top>\n<num> Number: 1\n<title> a b\n<desc> c\n</top>\n<topic number="2">d</topic>'),
    (".conll", "-DOCSTART- O\n\n# id = 1\nAnn NNP B-PER\n# SYM O\n\nGo VB O\n"),
    (".conllu", "# text = a\n1-2\tab\t_\t_\t_\t_\t_\t_\t_\t_\n1\ta\ta\tDET\tDT\t_\t0\tr\t_\t_\n\n"),
    (".jsonl", "\n".join(map(json.dumps, _ROWS))),
    (".jsonl", "\n".join(map(json.dumps, _TAGGED))),
    (".jsonl", '{"translation": {"source": "a", "target": "b"}}\n{"text": 1, "cats": {"a": 0.5}}'),
    (".json", json.dumps(_ROWS, indent=1, ensure_ascii=False)),
    (".parquet", _parquet(_ROWS)),
    (".parquet", _parquet(_TAGGED)),
    (".xlsx", _spreadsheet()),
    (".json", '{"text": {"0": "a", "1": "b"}, "label": {"0": "x", "1": null}}'),
    (".jsonl", '{"messages": [{"role": "user", "content": "a"}, {"from": "gpt", "value": "b"}]}'),
    (".jsonl", '{"instruction": "a", "input": "", "output": "b", "meta": {"label": [{"a": 1}]}}'),
    (".csv", "tokens,tags\n\"['a', 'b']\",O B-X\nc d,O O\n"),
]
_PIECES = [
    *"\n\r\t ,;|\"'#{}[]<>:\\\0\ufeff\u2028\x85²٣é很-.",
    *("\r\n", "\n\n", '""', "null", "true", "NaN", "1e999", "9" * 5000, "\\ud800", "[" * 2000),
    *("text", "label", "word", "tag", "sep=", "__label__", "</DOC>", "<DOC>", "-DOCSTART-"),
]
_ENCODINGS = "utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252", "gbk"


def damaged(rng):
    suffix, content = rng.choice(SAMPLES)
    if isinstance(content, str):
        for _ in range(rng.randrange(6)):
            content = _changed(rng, content, rng.choice(_PIECES))
        content = content.encode(rng.choice(_ENCODINGS), "replace")
    if rng.random() < 0.1:
        suffix = rng.choice(SAMPLES)[0]
    if rng.random() < 0.1:
        suffix, content = f"{suffix}.gz", gzip.compress(content, mtime=0)
    while rng.random() < (0.6 if suffix == ".parquet" else 0.2):
        content = _changed(rng, content, rng.randbytes(1))
    return suffix, content


def _changed(rng, content, piece):
    start = rng.randrange(len(content) + 1)
    end = start + rng.choice([0, 1, 1, 1, 5, 30, 10_000])
    middle = rng.choice([piece, piece, piece[:0], content[start:end] * 2, piece * 40])
    return content[:start] + middle + content[end:]


def readers(path, rng):
    def column():
        return rng.choice([None] * 6 + [1, 2, 9, "text"])

    def corpus(config):
        return Corpus.of(Source(path), config)

    table = {
        "header": rng.choice([None] * 4 + [True, False]),
        "delimiter": rng.choice([None] * 8 + ["tab", "space", ",", '"']),
        "encoding": rng.choice([None] * 8 + ["utf-8", "utf-16", "latin-1"]),
    }
    labels = {"text": column(), "label": column(), "multilabel": rng.choice([None, True, False])}
    pairs = ParallelConfig(**table, source=column(), target=column())
    collection = CollectionConfig(**table, text=rng.choice([None, None, "title+text", "1+2"]))
    tags = ColumnsConfig(word=rng.choice([None, None, 2]), tag=rng.choice([None, None, 1, "xpos"]))
    return {
        "textcat": lambda: labelled.records(corpus(LabelledConfig(**table, **labels)), {}),
        "pairs": lambda: parallel.pairs(corpus(pairs), {}),
        "texts": lambda: documents.texts(corpus(TextConfig(**table)), {}),
        "chats": lambda: chats.chats_in(path, TextConfig(**table), {}),
        "labels": lambda: labelled._census(corpus(LabelledConfig(**table, **labels))),
        "tagged": lambda: conll.read_sentences(Lines(path, None), tags, {}),
        "untagged": lambda: conll.read_untagged(path, tags, ["O", "B-PER"]),
        "documents": lambda: records.read_documents([path], collection, {}),
        "queries": lambda: records.read_queries(path, collection, False),
        "judgements": lambda: scores.read_judgements(path, None),
        "run": lambda: scores.read_run(path, None),
    }


def try_seed(seed, folder):
    """Yield what each reader did."""
    suffix, content = damaged(rng := random.Random(seed))
    (path := Path(folder, f"file{suffix}")).write_bytes(content)
    for name, read in readers(path, rng).items():
        try:
            list(read())
        except ReprotrainError:
            yield "refused"
        except Exception as error:
            error.add_note(f"Seed {seed}, reader '{name}', {suffix}: {content[:300]!r}")
            raise
        else:
            yield "read"


def main(seconds, first=0):
    logging.disable(logging.WARNING)
    outcomes, slowest, end = Counter(), 0.0, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.count(first):
            if (start := time.monotonic()) > end:
                break
            faulthandler.dump_traceback_later(20, exit=True)  # also from within a regex
            outcomes.update(try_seed(seed, folder))
            slowest = max(slowest, time.monotonic() - start)
    faulthandler.cancel_dump_traceback_later()
    print(f"Seeds {first:,} to {seed - 1:,}: {dict(outcomes)}. The slowest took {slowest:.2f} s.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
