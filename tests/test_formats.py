"""Formats besides delimited tables, the limits on a file, and damaged files."""

import gzip
import json
import tracemalloc
from pathlib import Path

import datasets
import fuzz_readers
import pyarrow.parquet
import pytest
from reprotrain.recipes.tagger.config import ColumnsConfig
from reprotrain.recipes.tagger.conll import read_sentences
from reprotrain.recipes.text.rows import Lines
from test_text_files import CLEAN, records, train

from reprotrain import ReprotrainError, lines
from reprotrain.cli.compose import compose
from reprotrain.commands.data import describe

TEXTS, LABELS = zip(*(row.split(",") for row in CLEAN.splitlines()[1:]), strict=True)
EXPECTED = [(text, {label: 1.0}) for text, label in zip(TEXTS, LABELS, strict=True)]


def written(form):
    return "".join(form.format(text=t, label=x) for t, x in zip(TEXTS, LABELS, strict=True))


def parquet(columns, **options):
    pyarrow.parquet.write_table(pyarrow.table(columns), "made.parquet", **options)
    return Path("made.parquet").read_bytes()


def with_classes():
    kinds = {
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["travel", "shop"]),
    }
    columns = {"text": TEXTS, "label": [1, 0, 1]}
    return datasets.Dataset.from_dict(columns, datasets.Features(kinds))


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("__label__{label} {text}\n", {}),
        ("{text} __label__{label}\r\n", {}),
        ("{label} {text}\n", {"delimiter": "space"}),
    ],
)
def test_lines_with_a_label_are_read_as_the_table_is(form, settings):
    assert records("a.txt", written(form), **settings) == EXPECTED


def test_first_words_that_recur_are_labels_unless_the_last_ones_may_be():
    assert records("a.txt", written("{label} {text}\n") * 2) == EXPECTED * 2
    with pytest.raises(ReprotrainError, match="Put a tab between them"):
        records("a.txt", "What town is it PLACE\nWhich year was it TIME\n" * 4)


def test_a_fasttext_line_may_have_several_labels_and_commas():
    found = records("a.txt", "__label__a __label__b one, two\n__label__b three, four\n")
    assert found == [("one, two", {"a": 1, "b": 1}), ("three, four", {"b": 1})]


def test_a_table_whose_labels_have_fasttexts_prefix_is_still_a_table():
    found = records("a.tsv", written("__label__{label}\t{text}\n"))
    assert found == [(text, {f"__label__{label}": 1}) for text, (label,) in EXPECTED]


def test_a_header_wins_over_lines_that_could_begin_with_labels():
    text = "text,label\n" + '"so it\nis so\nis it",a\nso it goes,b\n' * 9
    assert records("a.txt", text) == records("a.csv", text)
    marked = "id\tlabel\ttext\n1\t__label__a\tone\n2\t__label__a __label__b\ttwo\n"
    both = {"__label__a": 1, "__label__b": 1}
    assert records("a.tsv", marked) == [("one", {"__label__a": 1}), ("two", both)]


def test_lines_whose_first_words_do_not_recur_are_refused_with_the_setting():
    with pytest.raises(ReprotrainError, match="or to `space`"):
        records("a.txt", "a one two\nb three four\nc five six\n")


def test_a_read_may_end_within_the_first_character_that_is_not_ascii():
    text = "a" * (lines._BLOCK - 1) + "é"
    Path("a.txt").write_text(f"{text}\nb\n", "utf-8")
    assert list(lines.read_lines(Path("a.txt"))) == [text, "b"]


def test_a_missing_number_in_parquet_is_no_label():
    content = parquet({"text": ["a", "b"], "label": [1.0, float("nan")]})
    assert records("a.parquet", content) == [("a", {"1.0": 1})]


def test_a_test_split_without_labels_is_left_out_and_that_is_said(capsys):
    secret = with_classes().map(lambda row: {"label": -1})
    datasets.DatasetDict(train=with_classes(), eval=with_classes(), test=secret).save_to_disk("d")
    said = describe(compose(["+recipe=textcat", "data.dataset=d"]).trainer())
    assert "valid: 3 texts" in said and "test: " not in said
    assert "keeps its test labels secret" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"tokens": ["Go"], "ner": ["O"], "mine": ["V"]}'),
        ("a.tsv", "word mine ner\nGo V O"),
    ],
)
def test_the_taggers_column_may_be_named(name, text):
    Path(name).write_text(text)
    (sentence,) = read_sentences(Lines(Path(name), None), ColumnsConfig(tag="mine"), {})
    assert sentence.tags == ["V"]


def test_parquet_gives_the_csv_files_weights():
    content = parquet({"id": [1, 2, 3], "label": LABELS, "text": TEXTS})
    assert train("a.parquet", content)["fingerprint"] == train("a.csv", CLEAN)["fingerprint"]


def test_a_class_in_parquet_has_its_name_and_not_its_number():
    with_classes().to_parquet("made.parquet")
    assert records("a.parquet", Path("made.parquet").read_bytes()) == EXPECTED


@pytest.mark.parametrize(
    "setting", ["data.dataset=saved", "data.train=saved", "data.dataset=files"]
)
def test_a_data_set_of_the_library_gives_the_csv_files_weights(setting, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "library")
    datasets.DatasetDict(train=with_classes()).save_to_disk("saved")
    Path("files").mkdir()
    Path("files/train.csv").write_text(CLEAN, "utf-8")
    small = "+recipe=textcat model.width=4 model.rows=16 trainer.max_steps=1 data.valid_share=0"
    result = compose([*small.split(), setting]).trainer().fit()
    assert result["fingerprint"] == train("a.csv", CLEAN)["fingerprint"]


def test_a_data_set_that_is_saved_again_is_read_again():
    def first_example(texts):
        datasets.Dataset.from_dict({"text": texts, "label": LABELS}).save_to_disk("saved")
        job = compose(["+recipe=textcat", "data.dataset=saved", "data.valid_share=0"])
        return describe(job.trainer())

    assert "first example: my café" in first_example(TEXTS)
    assert "first example: buy a hat" in first_example(TEXTS[::-1])


def test_the_tagger_reads_records_and_numbered_rows_as_it_does_columns():
    rows = [
        {"tokens": ["Ann", ","], "ner_tags": ["B-PER", "O"]},
        {"tokens": ["Go"], "ner_tags": ["O"]},
    ]
    files = {
        "a.conll": b"Ann B-PER\n, O\n\nGo O\n",
        "first.bio": b"B-PER\tAnn\nO\t,\n\nO\tGo\n",
        "a.csv": b'Sentence #,Word,Tag\n1,Ann,B-PER\n,,\n,",",O\n2,Go,O\n',
        "a.jsonl": "\n".join(map(json.dumps, rows)).encode(),
        "a.parquet": parquet(pyarrow.Table.from_pylist(rows)),
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
        found = read_sentences(Lines(Path(name), None), ColumnsConfig(), {})
        assert [{"tokens": s.words, "ner_tags": s.tags} for s in found] == rows, name


def test_a_file_is_opened_once(monkeypatch):
    opened, blocks = [], lines._blocks
    monkeypatch.setattr(lines, "_blocks", lambda path: opened.append(path) or blocks(path))
    assert records("a.tsv", "A title\n" + CLEAN.replace(",", "\t")) == EXPECTED
    assert opened == [Path("a.tsv")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("mám rád čaj a příliš mnoho kávy", "cp1250"),
        ("жизнь", "cp1251"),
        ("今天的天气很好", "gbk"),
        ("今日はいい天気です", "shift_jis"),
        ("오늘 날씨가 좋다", "euc-kr"),
    ],
)
def test_a_code_page_is_read_and_named(text, encoding, capsys):
    assert records(f"{encoding}.csv", f"text,label\n{text},a\n".encode(encoding)) == [
        (text, {"a": 1})
    ]
    assert "is not UTF-8. Reading it as " in capsys.readouterr().err


def test_an_encoding_that_is_named_is_held_to():
    with pytest.raises(ReprotrainError, match="line 3: this cannot be decoded"):
        records("a.csv", "text,label\né,a\n".encode() + b"\xe9,b\n", encoding="utf-8")


BEYOND = {
    "line.csv": (lambda: b"text,label\n" + b"a" * 40_000_000, "line 2: one record is longer"),
    "quote.csv": (lambda: b'text,label\n"' + (b"a" * 999 + b"\n") * 20_000, "line 2: one record"),
    "wide.csv": (lambda: b"a," * 200_000, "100,000 columns"),
    "deep.jsonl": (lambda: b'{"text": ' + b"[" * 1_000_000, "nested too deeply"),
    "bomb.csv.gz": (lambda: gzip.compress(b"a,b\n" * 2**20) * 500, "unpacks to over 100 times"),
    "bomb.parquet": (
        lambda: parquet({"text": ["a" * 10**6] * 40}, compression="zstd", use_dictionary=False),
        "unpacks to over 100 times",
    ),
}


@pytest.mark.parametrize("name", BEYOND)
def test_a_file_beyond_a_limit_is_refused_in_little_memory(name):
    make, message = BEYOND[name]
    content = make()
    tracemalloc.start()
    try:
        with pytest.raises(ReprotrainError, match=message):
            records(name, content)
        assert tracemalloc.get_traced_memory()[1] < 400e6
    finally:
        tracemalloc.stop()


def test_damaged_files_are_read_or_refused(tmp_path):
    seeds = [*range(300), 1217]
    outcomes = {outcome for seed in seeds for outcome in fuzz_readers.try_seed(seed, tmp_path)}
    assert outcomes == {"read", "refused"}
