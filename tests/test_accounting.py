"""Files whose true content is known are read as that, or refused with the cause."""

import json
import re
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reprotrain.recipes.nmt_brnn import data as parallel
from reprotrain.recipes.nmt_brnn.config import ParallelConfig
from reprotrain.recipes.ranker import records as collection
from reprotrain.recipes.ranker.config import CollectionConfig
from reprotrain.recipes.tagger import data as tagged
from reprotrain.recipes.tagger.config import ColumnsConfig
from reprotrain.recipes.text.corpus import Corpus
from reprotrain.recipes.text.sources import Source
from reprotrain.recipes.textcat import corpus as labelled
from reprotrain.recipes.textcat.config import LabelledConfig
from reprotrain.recipes.transformer_lm import corpus as documents
from reprotrain.recipes.transformer_lm.config import TextConfig
from saving import WORDS, texts, ways
from test_formats import parquet
from test_text_files import records
from test_what_was_read import rows, shown

from reprotrain import ReprotrainError

LABELS = st.sampled_from(["good", "very bad", "NA", "01", "1.10"])


def some(*columns):
    return st.lists(st.tuples(*columns), min_size=12, max_size=30)


def corpus(path, config):
    return Corpus.of(Source(path), config)


def read_or_settled(read, is_unusual=False):
    """A refusal must name a setting that has two values here, and the true one must cure it."""
    settings = {}
    for _ in range(3):
        try:
            return read(**settings)
        except ReprotrainError as refusal:
            if "data.encoding" in str(refusal) and "encoding" not in settings:
                settings["encoding"] = "cp1252"
            elif is_unusual and "data.header=true" in str(refusal):
                settings["header"] = True
            else:
                raise


def spaced(text):
    return " ".join(text.split())


@given(some(texts(), LABELS), ways(), st.booleans())
def test_the_classifier_has_every_text_with_its_label(truth, save, is_reversed):
    order = slice(None, None, -1 if is_reversed else 1)
    path = save(["text", "label"][order], [row[order] for row in truth])

    def read(**settings):
        return [*labelled.records(corpus(path, LabelledConfig(**settings)), {})]

    assert [(*r.texts, *r.labels) for r in read_or_settled(read)] == truth


@given(some(texts(), st.sampled_from("ab")), ways())
def test_a_header_of_unusual_names_never_becomes_an_example(truth, save):
    path = save(["What they wrote", "Verdict"], truth := truth * 2)

    def read(**settings):
        return [*labelled.records(corpus(path, LabelledConfig(**settings)), {})]

    assert [(*r.texts, *r.labels) for r in read_or_settled(read, is_unusual=True)] == truth


@given(some(texts(), LABELS), ways(), st.integers(0, 12))
def test_rows_without_a_label_are_counted_or_refused(truth, save, lacking):
    path = save(["text", "label"], [*truth, *((text, "") for text, _ in truth[:lacking])])

    def read(**settings):
        found = [*labelled.records(corpus(path, LabelledConfig(**settings)), notes := {})]
        return len(found), notes.get("skipped", 0)

    if lacking > 3:
        with pytest.raises(ReprotrainError, match=f"{lacking} of {len(truth) + lacking} are rows"):
            read_or_settled(read)
    allowed = {"max_skipped": 1} if lacking > 3 else {}
    assert read_or_settled(lambda **more: read(**allowed, **more)) == (len(truth), lacking)


@given(some(texts(), texts()), ways(), st.sampled_from([("source", "target"), ("en", "de")]))
def test_translation_has_every_pair(truth, save, header):
    path = save(header, truth)

    def read(**settings):
        return [pair[1:] for pair in parallel.pairs(corpus(path, ParallelConfig(**settings)), {})]

    assert read_or_settled(read) == [(spaced(a), spaced(b)) for a, b in truth]


@given(some(texts()), ways())
def test_the_language_model_has_every_text(truth, save):
    path = save(["text", "stars"], [(text, 3) for (text,) in truth])

    def read(**settings):
        return [each[2:] for each in documents.texts(corpus(path, TextConfig(**settings)), {})]

    assert read_or_settled(read) == truth


@given(some(texts(), texts()), ways())
def test_the_ranker_has_every_document_with_its_title(truth, save):
    path = save(["docno", "title", "text"], [(f"d{n}", *row) for n, row in enumerate(truth)])

    def read(**settings):
        config = CollectionConfig(id="docno", **settings)
        return [entry[1:] for _, entry in collection.read_documents([path], config, {})]

    wanted = [(f"d{n}", "\n".join(dict.fromkeys(row))) for n, row in enumerate(truth)]
    assert read_or_settled(read) == wanted


TAGS = st.sampled_from(["O", "O", "B-PER", "I-PER"])
SENTENCES = st.lists(st.tuples(st.sampled_from([*WORDS, ",", "#"]), TAGS), min_size=2, max_size=6)


@given(
    st.lists(SENTENCES, min_size=4, max_size=9), ways(), st.sampled_from(["word", "row", "list"])
)
def test_the_tagger_has_every_word_with_its_tag(truth, save, layout):
    wanted = [[*map(list, zip(*sentence, strict=True))] for sentence in truth]
    if layout == "word":
        words = [(n, *pair) for n, sentence in enumerate(truth) for pair in sentence]
        path = save(["sentence_id", "word", "tag"], words)
    else:
        spell = " ".join if layout == "row" else str
        path = save(["tokens", "tags"], [[*map(spell, each)] for each in wanted])

    def read(**settings):
        return [[*s[1:]] for s in tagged.sentences_of(corpus(path, ColumnsConfig(**settings)), {})]

    assert read_or_settled(read) == wanted


@given(st.lists(texts(), min_size=20, max_size=200), st.randoms(), st.sampled_from(["auto", 0.3]))
def test_the_held_out_share_has_no_input_of_the_rest_in_any_order(inputs, rng, share):
    inputs += [f"{text.upper()}!" for text in inputs[:10] if "ß" not in text]

    def part(name):
        chosen = np.array(inputs)[Source(Path(), name, share).chosen(inputs)]
        return sorted(" ".join(re.findall(r"\w+", text.lower())) for text in chosen)

    held, rest = part("held"), part("rest")
    assert len(held) + len(rest) == len(inputs) and not {*held} & {*rest}
    rng.shuffle(inputs)
    assert part("held") == held


@pytest.mark.parametrize(("count", "held"), [(50, 10), (1000, 200), (3000, 200), (10_000, 500)])
def test_a_small_file_holds_out_enough_to_rank_epochs(count, held):
    assert Source(Path(), "held", "auto").chosen(map(str, range(count))).sum() == held


def lines_of(objects):
    return "\n".join(map(json.dumps, objects))


SENTENCE = "we met {n} of them"
READ = {
    "stars": ("textcat", "text\tstars\n" + rows(SENTENCE + "\t{half}"), "", "2 labels"),
    "ids": ("textcat", rows("{n}\t" + SENTENCE + "\tc{half}"), "", "data.text is column 2"),
    "one case": (
        "textcat",
        rows(SENTENCE + "\tc{half}") + "a b\tC1",
        "data.ignore_case=true",
        "2 labels",
    ),
    "numpy's list": ("textcat", "text\tlabels\n" + rows("a {n}\t['x' 'c{half}']"), "", "3 labels"),
    "a pair": (
        "textcat",
        "a\tb\tlabel\n" + rows("x{n}\ty\tc{half}"),
        "data.text=a data.text_pair=b",
        "\u2016 y",
    ),
    "a date": (
        "textcat",
        "tweet\tat\tlabel\n" + rows(SENTENCE + "\tMon Apr 06 22:19 PDT 2009\tc{half}"),
        "",
        "2 labels",
    ),
    "class ids": ("textcat", "id\ttext\tclass_id\n" + rows("x{n}\ta b\t{half}"), "", "2 labels"),
    "pandas' names": ("textcat", "0\t1\n" + rows(SENTENCE + "\tc{half}"), "", "40 texts"),
    "a short pair": ("nmt_brnn", "Hi.\tHallo!\n" + rows("go {n}\tgeh {n}"), "", "41 pairs"),
    "sentences": ("tagger", "nr\tword\ttag\n" + rows("{n}\ta\tO\n{n}\tb\tO"), "", "40 sentences"),
    "an index": ("nmt_brnn", "\ten\tde\n" + rows("{n}\tone {n}\teins"), "", "data.target is 'de'"),
    "Tatoeba": (
        "nmt_brnn",
        rows("Go {n}.\tGeh.\tCC-BY 2.0 (France) Attribution: #{n}"),
        "",
        "-> Geh.",
    ),
    "a long pair": ("nmt_brnn", rows("a {n}\tb") + "a b c\td", "model.max_len=4", "40 pairs"),
    "named tags": ("tagger", rows("w{n} {half}\nv 0\n"), "data.tag_names=[O,B-X]", "B-X 20"),
    "any words": (
        "tagger",
        "sentence_id\tWort\ttag\n" + rows("{n}\tw{n}\tO"),
        "data.header=true",
        "w0/O",
    ),
    "joined": ("transformer_lm", "q\ta\n" + rows("x y\tz w"), "data.text=q+a", "x y z w"),
}


@pytest.mark.parametrize("name", READ)
def test_what_has_one_reading_is_read(name):
    recipe, text, settings, said = READ[name]
    assert said in shown(recipe, text, "data.valid_share=0", *settings.split())


REFUSED = {
    "a total": (
        "textcat",
        rows(SENTENCE + "\tc{half}") + "Total\t40",
        "the last rows, from line 41",
    ),
    "two cases": ("textcat", rows(SENTENCE + "\tc{half}") + "a b\tC1", "data.ignore_case"),
    "a full stop": ("textcat", rows(SENTENCE + "\tc{half}") + "a b\tc1.", "data.ignore_case"),
    "totals": ("textcat", rows(SENTENCE + "\tc{half}") + "Sum\t1,300\nMean\t2.5", "from line 41"),
    "floats": ("textcat", rows(SENTENCE + "\t{half}") + "a b\t1.0", "data.ignore_case"),
    "answers": (
        "transformer_lm",
        "prompt\tcompletion\n" + rows(SENTENCE + "\tok"),
        "model=pretrained",
    ),
    "file names": (
        "textcat",
        "document\treview\tlabel\n" + rows("{n}.txt\t" + SENTENCE + "\tc{half}"),
        "or in both",
    ),
    "a second part": (
        "textcat",
        "review\treview2\tlabel\n" + rows(f"{SENTENCE}\t{SENTENCE}\tc{{half}}"),
        "or in both",
    ),
    "short texts": (
        "textcat",
        "document\tremark\tlabel\n" + rows("{n}.txt\tso so\tc{half}"),
        "or in both",
    ),
    "ids as labels": ("textcat", "text\tlabel\n" + rows("say it now\tid{n}"), "with data.label"),
    "one-hot": ("textcat", "text\tlabel\n" + rows("say {n}\t[{half}, 1, 0]"), "a 0 or 1 for each"),
    "two of them": ("textcat", "text\tlabel\n" + rows("say {n}\t[0, 1]"), "a 0 or 1 for each"),
    "no label yet": (
        "textcat",
        "text\tlabel\n" + rows("say {n}\t['c{half}']") + "x\t[]",
        "data.multilabel",
    ),
    "long texts": ("textcat", rows("so " * 600 + "{n}\tc{half}"), "to 603 for all"),
    "words as tags": ("tagger", rows("w{n}\tt{n}\nv{n}\tu{n}\n"), "data.word and data.tag"),
    "no words": ("tagger", "sentence_id\ttag\n" + rows("{n}\tO"), "data.word", "data.header=true"),
    "a header": ("tagger", "Wort\tKlasse\n" + rows("w{n}\tA\nv{n}\tB\n"), "data.header=true"),
    "two of tags": (
        "tagger",
        "word\ttag\tner\n" + rows("w{n}\tN\tB-X\nv\tV\tO\n"),
        "'tag' or in 'ner'",
    ),
    "numbers": ("tagger", rows("w{n} {half}\nv 0\n"), "data.tag_names"),
    "copies": ("nmt_brnn", "source\ttarget\n" + rows("a {n}\ta {n}"), "the same texts"),
    "its header": (
        "nmt_brnn",
        "中文\t日文\n" + rows("我们喝茶{n}\t私はお茶を飲む"),
        "data.header=true",
    ),
    "ids as sources": ("nmt_brnn", rows("{n}\tein Satz"), "all numbers"),
    "long pairs": ("nmt_brnn", rows("a {n} " * 200 + "\tb"), "model.max_len=200"),
    "empty texts": ("transformer_lm", "text\tn\n" + rows("\t{n}") + "a\t1", "40 of 41"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_two_readings_or_cannot_be_meant_is_refused(name):
    recipe, text, cause, *settings = REFUSED[name]
    with pytest.raises(ReprotrainError, match=cause):
        shown(recipe, text, *settings)


@pytest.mark.parametrize("name", [{}, {"id": "x"}])
def test_pairs_as_the_datasets_library_has_them(name):
    pairs = [name | {"translation": {"en": f"one {n}", "de": "eins"}} for n in range(9)]
    assert " -> eins" in shown("nmt_brnn", lines_of(pairs), name="a.jsonl")
    assert "eins -> " in shown("nmt_brnn", lines_of(pairs), "data.source=de", name="a.jsonl")


def test_a_collection_of_empty_texts_is_refused():
    Path("a.tsv").write_text("id\ttext\nq\tone\n" + rows("q{n}\t"))
    with pytest.raises(ReprotrainError, match="40 of 41 texts are empty"):
        collection.read_queries(Path("a.tsv"), CollectionConfig(), False)


def test_nested_fields_are_named_with_dots():
    choice = {"result": [{"value": {"choices": ["yes"]}}]}
    content = json.dumps([{"id": 7, "data": {"text": "a b"}, "annotations": [choice]}] * 2)
    label = "annotations.0.result.0.value.choices"
    assert records("a.jsonl", content, label=label) == [("a b", {"yes": 1})] * 2
    with pytest.raises(ReprotrainError, match=label):
        records("a.json", content.replace('"id": 7, ', ""))


@pytest.mark.parametrize("other", [{"prediction": {"label": "x"}}, {"all": [{"label": "x"}]}])
def test_a_nested_label_is_not_taken_for_the_rows_own(other):
    with pytest.raises(ReprotrainError, match=r"data\.label"):
        records("a.jsonl", lines_of([{"text": "a", "queue": "y", **other}] * 2))


def test_records_with_two_kinds_of_tags_need_a_name():
    record = {"tokens": ["Ann", "runs"], "tags": ["N", "V"], "ner_tags": ["B-PER", "O"]}
    with pytest.raises(ReprotrainError, match=r"data\.tag"):
        shown("tagger", lines_of([record] * 9), name="a.jsonl")


def test_bytes_are_not_taken_for_text():
    with pytest.raises(ReprotrainError, match="must name text"):
        records("a.parquet", parquet({"text": [b"a"], "label": ["x"]}))


def test_a_chat_is_not_read_as_its_first_message():
    chat = {"id": "c1", "messages": [{"role": "user", "content": "how are you"}, {"content": "ok"}]}
    with pytest.raises(ReprotrainError, match=r"data\.text"):
        shown("transformer_lm", lines_of([chat] * 9), name="a.jsonl")


def test_a_spreadsheet_with_two_sheets_needs_a_name():
    book = openpyxl.Workbook()
    for sheet, label in (book.active, 1), (book.create_sheet("more"), 2.5):
        sheet.append(["text", "label"])
        sheet.append(['say "hi",\nnow', label])
    book.save("made.xlsx")
    content = Path("made.xlsx").read_bytes()
    with pytest.raises(ReprotrainError, match=r"data\.sheet"):
        records("a.xlsx", content)
    assert records("a.xlsx", content, sheet="more") == [('say "hi",\nnow', {"2.5": 1})]


@pytest.mark.parametrize("text", ["größer als die Straße", "привет, как дела", "it costs £5"])
def test_one_stray_byte_in_utf8_is_refused_with_its_line(text):
    content = f"text,label\n{rows(chr(34) + text + chr(34) + ',a')}".encode() + b"caf\xe9,b\n"
    with pytest.raises(ReprotrainError, match=r"line 42: .*data\.encoding"):
        records("a.csv", content)
