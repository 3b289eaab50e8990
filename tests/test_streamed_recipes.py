"""`data=stream`: the recipes on corpora that they do not read first."""

import collections
import gzip
import itertools
import json
import signal
from pathlib import Path

import pytest
from processes import Child, cli
from reprotrain.recipes.nmt_brnn import streamed_files
from reprotrain.recipes.text import blocks
from reprotrain.recipes.text.batching import in_batches_of_like_length
from toys import fit_until, outcome

from reprotrain import ReprotrainError
from reprotrain.cli.compose import compose
from reprotrain.data.datasets import Data

SMALL = "data=stream run.procs=1 run.device=cpu data.pool=3000 data.sample=6000 model.width=8"
LM = f"+recipe=transformer_lm {SMALL} model.heads=2 model.layers=1 model.max_len=8"
NMT = f"+recipe=nmt_brnn {SMALL} search.beam=1 search.max_ratio=0 search.max_extra=2"
STEPS = "trainer.max_steps=12 trainer.steps_per_epoch=6 trainer.batch_size=100"
LINES = [f"línea {n} of w{n % 7} " + "x " * (n % 4) + "end" for n in range(900)]


def write(path, lines, end="\n"):
    Path(path).parent.mkdir(exist_ok=True)
    data = "".join(line + end for line in lines).encode()
    Path(path).write_bytes(gzip.compress(data) if path.endswith(".gz") else data)


def texts_folder():
    write("corpus/a.txt", ["\ufeff" + LINES[0], *LINES[1:300]], "\r\n")
    write("corpus/b.txt.gz", LINES[300:600])
    write("corpus/c.jsonl", (json.dumps({"text": line}) for line in LINES[600:]))
    return "data.train=corpus"


def parallel_folder():
    for name, lines in (("a", LINES[:450]), ("b", LINES[450:])):
        write(f"corpus/{name}.en", lines)
        write(f"corpus/{name}.de.gz", map(str.upper, lines))
    return "data.train=corpus data.source=en data.target=de"


def plain_pair():
    write("pair.en", ["\ufeff" + LINES[0], *LINES[1:], ""], "\r\n")
    write("pair.de", map(str.upper, LINES))
    return "data.train=pair data.source=en data.target=de"


def json_lines():
    write("pairs.jsonl", (json.dumps({"source": x, "target": x.upper()}) for x in LINES))
    return "data.train=pairs.jsonl"


def table():
    write("pairs.tsv", ["source\ttarget", *(f"{line}\t{line.upper()}" for line in LINES)])
    return "data.train=pairs.tsv"


def dataset():
    for part in range(3):
        rows = ({"text": x, "translation": None, "output": x.upper()} for x in LINES[part::3])
        write(f"set/train-{part}.jsonl", map(json.dumps, rows))
    return "data.dataset=set"


def trainer_of(command):
    return compose(command.split()).trainer()


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HOME", str(Path("hf").absolute()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize(
    ("recipe", "corpus"),
    [(LM, texts_folder), (LM, dataset), (NMT, parallel_folder)],
    ids=["lm", "lm-dataset", "nmt"],
)
def test_a_streamed_recipe_keeps_its_bits_across_a_kill(recipe, corpus):
    command = f"{recipe} {corpus()} {STEPS} checkpoint.every_steps=1"
    cli(*command.split(), "run.dir=reference").ok()
    killed = Child(lambda: fit_until(trainer_of(f"{command} run.dir=run"), 9)).wait()
    assert killed.code == -signal.SIGKILL, killed.err
    resumed = cli(*command.split(), "run.dir=run").ok()
    assert "Resuming from step 8" in resumed.err and "replayed" not in resumed.err
    assert outcome("run") == outcome("reference")
    assert cli("predict", "run", "-", stdin="línea 3\n").ok().out


def one_pass(command, epoch=1):
    trainer = trainer_of(command)
    data = Data(trainer)
    data.prepare({})
    [[stream]] = data.get(0, "train").open(epoch)
    return trainer, stream, data.get(0, "valid")


@pytest.mark.parametrize("corpus", [parallel_folder, plain_pair, json_lines, table])
def test_each_pair_is_trained_on_once_or_held_out(corpus):
    command = f"{NMT} {corpus()}"
    _, stream, valid = one_pass(command)
    trained, held = [pair[2:] for pair in stream], [valid[n][2:] for n in range(len(valid))]
    assert held and sorted(trained + held) == sorted((line, line.upper()) for line in LINES)
    assert trained != [pair[2:] for pair in one_pass(command, 2)[1]]


@pytest.mark.parametrize("document", ["stream", "line"])
def test_each_token_is_a_target_once(document, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK", 100)
    settings = "data.valid_share=0 data.sample=99999 vocabulary.min_count=1"
    trainer, stream, _ = one_pass(f"{LM} {texts_folder()} {settings} data.document={document}")
    targets = collections.Counter(int(n) for piece in stream for n in piece.ids[1:])
    wanted = collections.Counter(n for line in LINES for n in [*trainer._words.encode(line), 3])
    assert targets == wanted


@pytest.mark.parametrize("corpus", [parallel_folder, plain_pair, json_lines])
def test_a_saved_place_gives_the_rest_of_the_pass(corpus):
    command = f"{NMT} {corpus()}"
    whole = [pair[2:] for pair in one_pass(command)[1]]
    for taken in (1, 52, 53, 400, len(whole)):
        first, second = one_pass(command)[1], one_pass(command)[1]
        list(itertools.islice(first, taken))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert [pair[2:] for pair in second] == whole[taken:]


def test_plain_parallel_files_are_entered_at_the_saved_place():
    command = f"{NMT} {plain_pair()}"
    first, second = one_pass(command)[1], one_pass(command)[1]
    examples = iter(first)
    list(itertools.islice(examples, 400))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    rest = [pair[2:] for pair in examples]
    with open("pair.de", "r+b") as file:
        file.write(b"\xff\n\n")
    assert [pair[2:] for pair in second] == rest


@pytest.mark.parametrize("line", [0, 300])
def test_a_line_that_a_large_file_lacks_is_noticed_soon(line, monkeypatch, capfd):
    monkeypatch.setattr(streamed_files, "_COUNTED", 0)
    monkeypatch.setattr(streamed_files, "_WATCHED", 100)
    command = f"{NMT} {plain_pair()}"
    list(one_pass(command)[1])
    assert "matching" not in capfd.readouterr().err
    write("pair.de", map(str.upper, LINES[:line] + LINES[line + 1 :]))
    with pytest.raises(ReprotrainError, match=r"pair\.de has no line 900"):
        list(one_pass(command)[1])
    assert capfd.readouterr().err.count(f"Before line {line + 100}, the lines of") == 1


def test_batches_cut_from_pools_have_like_lengths():
    lengths = [n % 50 for n in range(1003)]
    order = in_batches_of_like_length(lengths, 10, given=4, seed=0, key=0)
    assert sorted(order) == [*range(1003)]
    batches = ([lengths[i] for i in order[at : at + 10]] for at in range(6, 996, 10))
    assert max(max(batch) - min(batch) for batch in batches) <= 1


@pytest.mark.parametrize(
    ("corpus", "file"), [(texts_folder, "corpus/c.jsonl"), (dataset, "set/train-2.jsonl")]
)
def test_other_text_of_the_same_size_makes_another_run(corpus, file):
    settings = "data.sample=300 trainer.max_steps=1 generation.tokens=1"
    command = f"{LM} {corpus()} {settings}"

    def before_and_after():
        trainer_of(command).fit()
        Path(file).write_text(Path(file).read_text().replace("899 of", "898 of"))
        trainer_of(command).fit()

    Child(before_and_after).ok()
    assert len([*Path("runs").iterdir()]) == 2


def test_a_large_corpus_is_known_by_blocks_from_all_over_it(monkeypatch):
    for name, value in {"READ_AT_ONCE": 0, "_BLOCK": 1, "_PROBES": 10}.items():
        monkeypatch.setattr(blocks, name, value)

    def digest(changed):
        data = bytes(place == changed for place in range(100))
        for name, part in {"a": data[:33], "b": data[33:36], "c": data[36:]}.items():
            Path(name).write_bytes(part)
        return blocks.digest_of([*map(Path, "abc")])

    assert [place for place in range(100) if digest(place) != digest(None)] == [*range(0, 100, 10)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (LM, "needs either data.train"),
        (f"{LM} data.train=absent", "no file or folder .*absent"),
        (f"{LM} data.train=latin.txt", "line 1: this cannot be decoded"),
        (f"{NMT} data.train=odd data.source=en data.target=de", "odd.de has 1"),
        (f"{LM} data.train=torn.jsonl", "line 2001: not valid JSON"),
        ("+recipe=textcat data=stream", "is for the recipes nmt_brnn and transformer_lm"),
        ("+recipe=transformer_lm data=stream model=pretrained", "cannot be used with"),
    ],
)
def test_bad_input_is_named(command, message):
    Path("latin.txt").write_bytes("línea\n".encode("latin-1"))
    write("torn.jsonl", ['{"text": "' + "a " * 20 + '"}'] * 2000 + ['{"text": "a'])
    write("odd.en", ["a", "b"]), write("odd.de", ["a"])
    with pytest.raises(ReprotrainError, match=message):
        trainer_of(command).fit()
