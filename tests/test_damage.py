"""A damaged file gives a message or is passed over, and a full disk can be freed."""

import collections
import contextlib
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from toys import Toy, outcome

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.commands.inspect import Overview
from reprotrain.commands.listing import format_runs
from reprotrain.storage import files, saver

FILES = "manifest.json result.json journal.jsonl epoch-records.jsonl inputs.jsonl".split()
FILES += ["checkpoints/step-00000012/checksums.json", "tensorboard/mark.json"]
OTHERS = [None, "text", -1, 1e308, float("nan"), [], [[]], {}, {"a": None}]


def places(tree):
    if isinstance(tree, dict | list):
        for key in [*tree][:12] if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


def damaged(content, is_lines, draw):
    """Replace a value or drop a key, or flip a bit, or nest without end."""
    if (kind := draw.random()) < 0.03 or not content.strip():
        return b"[" * draw.choice([500, 100_000]) + b"]" * 500 + b"\n"
    if kind < 0.2:
        at = draw.randrange(len(content))
        return content[:at] + bytes([content[at] ^ 1 << draw.randrange(8)]) + content[at + 1 :]
    trees = [*map(json.loads, content.strip().splitlines() if is_lines else [content])]
    owner, key = draw.choice([place for tree in trees for place in places(tree)])
    if kind < 0.4:
        del owner[key]
    else:
        owner[key] = draw.choice(OTHERS)
    return "".join(f"{json.dumps(tree)}\n" for tree in trees).encode()


class Reading(Toy):
    def on_epoch_end(self, model, metrics):
        Path("note").read_text()


def commands():
    yield lambda: Overview("runs/a").describe()
    yield lambda: reprotrain.report("runs/a", "runs/b")
    yield lambda: str(reprotrain.diff("runs/a", "runs/b"))
    yield lambda: reprotrain.load("runs/a").evaluate()
    yield lambda: reprotrain.replay("runs/a", 6)
    yield lambda: Reading("runs/a", epochs=4, tensorboard=True, quiet=True).fit()


def check_damage(name, seeds):
    Path("note").write_text("")
    Reading("whole", tensorboard=True).fit()
    Reading("runs/b", seed=1).fit()  # so that the two are summed up
    for seed in seeds:
        shutil.rmtree("runs/a", ignore_errors=True)
        path = shutil.copytree("whole", Path("runs/a")) / name
        path.write_bytes(damaged(path.read_bytes(), name.endswith("l"), random.Random(seed)))
        assert "runs/b" in format_runs(reprotrain.list_runs())
        for command in commands():
            with contextlib.suppress(ReprotrainError):
                command()


@pytest.mark.parametrize("name", FILES)
def test_no_damage_ends_in_a_traceback_or_hides_another_run(name):
    check_damage(name, range(12))


def with_room_for(checkpoints, monkeypatch):
    Toy("measured", epochs=1).fit()
    size = sum(file.stat().st_blocks * 512 for file in Path("measured").glob("checkpoints/*/*"))
    usage = collections.namedtuple("usage", "total free")(1 << 40, checkpoints * size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_a_disk_that_the_run_would_fill_is_found_at_its_first_save(monkeypatch, caplog):
    with_room_for(6, monkeypatch)
    with pytest.raises(ReprotrainError, match=r"19 more checkpoints.*checkpoint\.keep=5 or less"):
        Toy(epochs=20).fit()
    Toy(epochs=20, keep_checkpoints=5).fit()
    Toy("alone", epochs=20, keep_checkpoints=1).fit()
    assert outcome("run") == outcome("alone")
    assert Toy("stops", epochs=999, validation={"patience": 1}).fit()["stopped_early"]
    assert "may stop early" in caplog.text


def test_so_is_one_that_a_growing_buffer_would_fill(monkeypatch):
    class Collecting(Toy):
        def prepare(self):
            self.buffer = reprotrain.ReplayBuffer(100)

        def on_epoch_start(self, model):
            self.buffer.extend(torch.zeros(self.epoch - 1, 50_000))

    with_room_for(30, monkeypatch)
    with pytest.raises(ReprotrainError, match="18 more checkpoints"):
        Collecting(epochs=20).fit()


def test_keep_frees_the_disk_before_anything_is_written(monkeypatch):
    Toy(epochs=9, lr=0.9).fit()
    write = files.write_synced

    def write_if_there_is_room(path, chunks):
        if len([*Path("run/checkpoints").glob("step-*")]) > 5:
            raise OSError(28, "No space left on device")
        return write(path, chunks)

    for module in (files, saver):
        monkeypatch.setattr(module, "write_synced", write_if_there_is_room)
    with pytest.raises(ReprotrainError, match=r"No space.*checkpoint\.keep"):
        Toy(epochs=10, lr=0.9).fit()
    Toy(epochs=10, lr=0.9, keep_checkpoints=2).fit()
    monkeypatch.setattr(files, "write_synced", write)
    monkeypatch.setattr(saver, "write_synced", write)
    Toy("alone", epochs=10, lr=0.9).fit()
    assert outcome("run") == outcome("alone")
