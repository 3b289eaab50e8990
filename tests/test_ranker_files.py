from pathlib import Path

import pytest
from reprotrain.recipes.ranker import records
from reprotrain.recipes.ranker.collection import Analyser, Collection
from reprotrain.recipes.ranker.config import CollectionConfig
from reprotrain.recipes.ranker.scores import read_judgements, read_run
from reprotrain.recipes.text.corpus import files_in

from reprotrain import ReprotrainError


def saved(text, name="file"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def documents(root, **settings):
    found = records.read_documents(files_in(root), CollectionConfig(**settings), {})
    return {name: " ".join(text.split()) for _, (_, name, text) in found}


def test_trec_documents():
    text = "<DOC>\n<DOCNO> a-1 </DOCNO>\n<!-- PJG 47 --><TEXT>x &amp; y&hyph;w</TEXT>\n</DOC>"
    assert documents(saved(f"{text}<doc><docno>2</docno>z</doc>")) == {"a-1": "x & y w", "2": "z"}
    with pytest.raises(ReprotrainError, match="line 3"):
        documents(saved("<DOC>\n<DOCNO>1</DOCNO>\n<DOC>"))
    with pytest.raises(ReprotrainError, match="no markup"):
        documents(saved(".I 1\n.W\nwings\n"))


def test_a_title_is_read_unless_another_column_is_named(capsys):
    path = saved('{"_id": "d1", "title": "Aspirin", "text": "it helps"}')
    assert documents(path, text="title+text") == {"d1": "Aspirin it helps"}
    assert not capsys.readouterr().err
    assert documents(path) == {"d1": "Aspirin it helps"}
    assert documents(path, text="text") == {"d1": "it helps"}
    assert documents(saved("d1\turl\tA\tb\n", "d.tsv"), id=1, text="3+4") == {"d1": "A b"}


def test_a_folder_of_documents(capsys):
    for name in ("a.txt", "b.txt", ".ipynb_checkpoints/a.txt"):
        saved(f"about\n{name}", f"plain/{name}")
    assert documents(Path("plain")) == {"a": "about a.txt", "b": "about b.txt"}
    saved("<DOC><DOCNO>1</DOCNO>x</DOC>", "marked/part")
    saved("Some notes.", "marked/README")
    assert documents(Path("marked")) == {"1": "x"} and "README" in capsys.readouterr().err


def test_a_stray_tab_is_found():
    with pytest.raises(ReprotrainError, match="line 2"):
        documents(saved("d1\tone two\nd2\tthree\tfour\nd3\tfive\n", "d.tsv"))


def test_the_cache_tells_equal_bytes_under_two_suffixes_apart():
    paths = (saved("id,text\nd1,wing\n", name) for name in ("d.txt", "d.csv"))
    names = [
        Collection.read(CollectionConfig(documents=path), Analyser(None), 9).names for path in paths
    ]
    assert names == [["1", "2"], ["d1"]]


def test_vowel_signs_stay_in_their_words():
    assert Analyser(None)("हिन्दी भाषा, x_1 m²") == ["हिन्दी", "भाषा", "x_1", "m²"]


@pytest.mark.parametrize(
    "form",
    [
        "<top>\n<num> Number: {}\n<title> {}\n<desc> Description:\nmore\n</top>",
        '<topic number="{}" type="faceted">\n<query>{}</query></topic>',
        '{{"qid": "{}", "query": "{}"}}',
        "{}\t{}",
        "{}:{}",
        "{} {}",
    ],
)
def test_queries(form):
    wanted = {"301": "oil spills", "302": "polio", "310": "radio waves"}
    text = "\n".join(form.format(*item) for item in wanted.items())
    text = "id\ttext\n" * ("\t" in form) + text
    assert records.read_queries(saved(text), CollectionConfig(), False) == wanted


@pytest.mark.parametrize(
    "text",
    [
        "7 0 a 2\n7 0 b 0",
        "query-id\tcorpus-id\tscore\r\n7\ta\t2\r\n\r\n7\tb\t0",
        ",qid,docno,label\n0,7,a,2\n1,7,b,0",
        "query_id doc_id relevance iteration\n7 a 2 0\n7 b 0 0",
        'sep=;\nJudged in 2020\n"Grade";"Topic";"Doc ID";\n2;7;"a";\n0;7;"b";',
        "7, a, 2\n7, b, 0",
        "7,a,2,\n7,b,0,",
    ],
)
def test_judgements(text):
    assert read_judgements(saved(text), None) == {"7": {"a": 2, "b": 0}}


def test_doubtful_judgements(capsys):
    assert read_judgements(saved("7 0 a 2\n7 0 a 0.8"), None) == {"7": {"a": 0.8}}
    said = capsys.readouterr().err
    assert "another number, the first on line 2" in said and "fractions" in said
    with pytest.raises(ReprotrainError, match="line 2"):
        read_judgements(saved("7 0 28 1\n7 0 29"), None)


@pytest.mark.parametrize(
    "text",
    [
        "7 Q0 a 1 9 x\n7 Q0 b 2 8 x",
        "7\ta\t1\n7\tb\t2",
        "7 b 0.5\n7 a 0.7",
        "qid,pid,rank\n7,b,5\n7,a,3",
    ],
)
def test_runs(text):
    scores = read_run(saved(text), None)["7"]
    assert scores["a"] > scores["b"]


def test_comments_among_the_judgements():
    text = "# round 1\nq1 0 d1 1\n# judged in round 2\n#by hand, 3 times\n#7 0 d2 2\n# a 1\n"
    assert read_judgements(saved(text), None) == {"q1": {"d1": 1}, "#7": {"d2": 2}}


def test_an_id_between_spaces_may_end_in_a_comma():
    assert read_judgements(saved("q1 0 Wham!,1, 1\n"), None) == {"q1": {"Wham!,1,": 1}}
