import functools
import gzip
import hashlib
import http.server
import json
import threading
from pathlib import Path

import pytest
import torch
from reprotrain.recipes.text import sources
from reprotrain.recipes.text.corpus import Corpus
from reprotrain.recipes.textcat import corpus as labelled
from reprotrain.recipes.textcat.config import LabelledConfig
from reprotrain.recipes.textcat.scores import scores

import reprotrain
from reprotrain import ReprotrainError, lines
from reprotrain.cli.compose import compose

CLEAN = (
    "text,label\nmy café is shut today,shop\nwhere is the train now,travel\nbuy a hat for me,shop\n"
)
SAVED = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.csv": CLEAN.replace("\n", "\r\n").encode(),
    "mac.csv": CLEAN.replace("\n", "\r").encode(),
    "unicode.txt": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "ansi.csv": CLEAN.encode("cp1252"),
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
    "semicolons.csv": CLEAN.replace(",", ";").encode(),
    "gaps.csv": CLEAN.replace("\n", "\n,\n\n").encode(),
    "title.csv": f"Exported intents,\n\n{CLEAN}".encode(),
    "header.csv": CLEAN.replace("text,label", " TEXT , Category ").encode(),
    "bare.tsv": CLEAN.partition("\n")[2].replace(",", "\t").encode(),
    "rows.jsonl": "\n".join(
        json.dumps(dict(zip(("text", "label"), row.split(","), strict=True)))
        for row in CLEAN.splitlines()[1:]
    ).encode(),
}


def train(name, content, *settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    small = "model.width=4 model.rows=16 trainer.max_steps=1 data.valid_share=0"
    return (
        compose(
            [
                "+recipe=textcat",
                f"data.train={name}",
                *small.split(),
                f"run.dir=run-{name}",
                *settings,
            ]
        )
        .trainer()
        .fit()
    )


def records(name, content, **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    corpus = Corpus.of(sources.Source(Path(name)), LabelledConfig(**settings))
    return [(*record.texts, record.labels) for record in labelled.records(corpus, {})]


def test_a_file_as_people_save_it_gives_the_clean_files_weights():
    expected = train("clean.csv", CLEAN)["fingerprint"]
    assert {name for name in SAVED if train(name, SAVED[name])["fingerprint"] != expected} == set()
    assert train("other.csv", CLEAN.replace("é", "e"))["fingerprint"] != expected


def test_every_row_is_kept():
    assert [
        text for text, _ in records("a.tsv", 'text\tlabel\n"opens\ta\nnext\tb\nends"\tc\n')
    ] == ['"opens', "next", 'ends"']
    assert [text for text, _ in records("a.csv", f'text,label\n"a\nb",x\n{"c" * 200_000},y\n')] == [
        "a\nb",
        "c" * 200_000,
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nyes, please,a\n", "line 2: 3 fields"),
        ('text,label\n"never closed,a\nb,c\n', "line 2: a quote opens"),
        ("id,words,kind\n1,a,b\n", "Set data.text"),
        (b"PK\x03\x04\0\0", "spreadsheet"),
        ("", "is empty"),
        ('{"text": "a", "label": "b"}\n{"text": ', "line 2: not valid JSON"),
        ('{"text": "a", "label": {"b": 7}}', "scores from 0 to 1"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(ReprotrainError, match=message):
        records("a.csv", content)


def test_a_record_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(lines, "MAX_RECORD", 30)
    with pytest.raises(ReprotrainError, match="line 2: one record is longer"):
        records("a.csv", f"text,label\n{'a' * 31},b\n")


def test_labels_are_text_and_an_empty_one_is_reported(capsys):
    result = train("a.csv", "text,label\na,NA\nb,None\nc,null\nd,\ne,01\nf,1\n")
    assert reprotrain.load("run-a.csv").trainer.assets["labels"] == [
        "01",
        "1",
        "NA",
        "None",
        "null",
    ]
    assert (
        "empty label: line 5" in capsys.readouterr().err and result["data"]["train"]["skipped"] == 1
    )


@pytest.mark.parametrize(
    ("labels", "multilabel"),
    [([["a", "b"], []], True), ([{"a": 0.7, "b": 0.3}, {"a": 0, "b": 1}], False)],
)
def test_lists_and_scores_as_labels(labels, multilabel):
    train(
        "a.jsonl",
        "\n".join(json.dumps({"text": f"t{n}", "label": x}) for n, x in enumerate(labels)),
    )
    (output,) = reprotrain.load("run-a.jsonl").predict(["t0"])
    assert isinstance(output["label"], list) == multilabel and list(output["scores"]) == ["a", "b"]
    assert multilabel or sum(output["scores"].values()) == pytest.approx(1)


def test_empty_texts_are_reported(capsys):
    train("a.csv", "text,label\nx,a\n,b\ny,b\nz,a\n")
    assert "skipped 1 rows with an empty text: line 3" in capsys.readouterr().err
    with pytest.raises(ReprotrainError, match="2 of 2 are rows with an empty text"):
        train("b.csv", "text,label\n,a\n,b\n")


def test_joined_labels_are_not_taken_for_one_in_silence():
    content = "text,label\nx,a\ny,b\nz,a|b\n"
    with pytest.raises(ReprotrainError, match="one label or several"):
        train("a.csv", content)
    assert records("a.csv", content, multilabel=True, separator="|")[2][1] == {"a": 1, "b": 1}


def test_scores_by_label():
    chosen, gold = (torch.eye(3, dtype=torch.bool)[rows] for rows in ([0, 0, 1, 1], [0, 1, 1, 1]))
    found = scores(chosen, gold, ["a", "b"])
    assert (found["accuracy"], found["precision:a"], found["recall:b"]) == (0.75, 0.5, 2 / 3)
    assert found["f1"] == pytest.approx((2 / 3 + 4 / 5) / 2)


def test_the_batch_size_can_grow():
    trainer = compose(
        ["+recipe=textcat", "batch_growth.start=2", "trainer.batch_size=32"]
    ).trainer()
    first, third = (trainer.batches(range(200), epoch) for epoch in (1, 3))
    assert len(first[0]) == 2 < len(first[-2]) and len(third[0]) == 32
    assert sorted(index for batch in first for index in batch) == list(range(200))


READINGS = []


def two_rows(corpus, notes, *arguments):
    READINGS.append(corpus.settings)
    return [[[1, 2]], [[3]]]


def tokenise(*arguments, **settings):
    corpus = Corpus.of(sources.Source(Path("a")), LabelledConfig(**settings))
    return corpus.arrays({"ids": "i"}, two_rows, *arguments)


def test_text_is_tokenised_once_and_a_damaged_entry_again():
    READINGS.clear()
    Path("a").write_text("unique to this test")
    file = tokenise().columns[0].values.base.filename
    assert tokenise().columns[0][0].tolist() == [1, 2] and len(READINGS) == 1
    Path(file).write_bytes(bytes(12))
    assert tokenise().columns[0][1].tolist() == [3] and len(READINGS) == 2
    Path("a").write_text("changed in this test")
    assert tokenise().digest and len(READINGS) == 3


def test_whatever_a_reader_can_see_is_in_the_caches_key():
    READINGS.clear()
    Path("a").write_text("unique to this other test")
    seen = {"text": "x", "label": 2, "multilabel": True, "separator": ";", "overflow": "error"}
    seen |= {"encoding": "cp1251", "header": False, "delimiter": "|", "sheet": "x"}
    seen |= {"text_pair": "y", "ignore_case": True, "max_skipped": 0.5}
    unseen = {"name": "x", "train": Path("b"), "valid": Path("c"), "test": Path("d")}
    unseen |= {"valid_share": 0.3, "task_known": True, "dataset": "e", "subset": "f"}
    unseen |= {"valid_by": "row", "min_batches": 3}
    assert seen.keys() | unseen.keys() == vars(LabelledConfig()).keys()
    tokenise(**unseen)
    tokenise()
    assert [LabelledConfig()] == READINGS
    for name, value in seen.items():
        tokenise(**{name: value})
    tokenise(1)
    tokenise([1])
    assert len(READINGS) == 1 + len(seen) + 2
    corpus = Corpus.of(sources.Source(Path("a")), LabelledConfig())
    with pytest.raises(TypeError, match="not in the cache's key"):
        corpus.value(lambda corpus: seen)


def test_a_download_is_checked_and_kept(monkeypatch, tmp_path):
    Path("served.txt").write_text("content")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, right = (
            f"http://127.0.0.1:{server.server_port}/served.txt",
            hashlib.sha256(b"content").hexdigest(),
        )
        files = {"good": (url, right), "bad": (url, "0"), "gone": (url + "x", right)}
        monkeypatch.setitem(
            sources.DATASETS, "set", {k: {"url": u, "sha256": s} for k, (u, s) in files.items()}
        )
        path = sources.fetch("set", "good")
        for name, message in (("bad", "not the published file"), ("gone", "REPROTRAIN_DATA")):
            with pytest.raises(ReprotrainError, match=message):
                sources.fetch("set", name)
        server.shutdown()
    assert sources.fetch("set", "good").read_text() == "content" and list(
        path.parent.iterdir()
    ) == [path]


def test_a_list_of_numbers_in_a_cell_is_several_labels():
    content = b'text,labels\nfirst,"[1, 5]"\nsecond,[2]\nthird,[]\n'
    assert [[*labels] for _, labels in records("a.csv", content)] == [["1", "5"], ["2"], []]
    assert [*records("a.csv", content, multilabel=False)[0][1]] == ["[1, 5]"]
