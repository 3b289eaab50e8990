import errno
import itertools
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from processes import Child, steps_made, wait_for
from safetensors.torch import load_file
from torch import nn
from toys import Toy, contents, fit_until, outcome, result_of

import reprotrain
from reprotrain import ReprotrainError
from reprotrain.determinism.digests import WeightsDigest
from reprotrain.storage import saver


def names(run="run"):
    return sorted(path.name for path in Path(run, "checkpoints").iterdir())


def _die_at_operation(count, settings):
    """Be killed just before the count-th sync, rename or deletion of the second epoch's save."""
    epochs = iter(Toy(**settings))
    next(epochs)
    calls = itertools.count(1)

    def counted(function):
        def call(*args, **kwargs):
            if next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))
    next(epochs)


def test_a_kill_at_any_point_of_a_save_or_deletion_loses_nothing():
    settings = {"epochs": 2, "keep_checkpoints": 1, "validation": {"every_epochs": 0}}
    Toy("reference", **settings).fit()
    for count in itertools.count(1):
        shutil.rmtree("run", ignore_errors=True)
        if not Child(_die_at_operation, count, settings).wait().code:
            break
        assert any(name.startswith("step") for name in names())
        Toy(**settings).fit()
        assert outcome("run") == outcome("reference")
        assert not any(name.startswith(".") for name in names())
    assert count > 15


def test_a_full_disk_in_a_background_save_leaves_the_older_checkpoints(monkeypatch):
    def half(path, chunks):
        if "step-00000006" in str(path) and path.name == "optimizer.safetensors":
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, chunks)

    write = saver.write_synced
    with monkeypatch.context() as patch, pytest.raises(ReprotrainError, match="No space left"):
        patch.setattr(saver, "write_synced", half)
        Toy(checkpoint_every=3).fit()
    assert names() == ["step-00000004"]
    Toy().fit()
    Toy("reference").fit()
    assert outcome("run") == outcome("reference")


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip, lambda path: os.truncate(path, 10), Path.unlink])
@pytest.mark.parametrize("file", ["model.safetensors", "state.json", "checksums.json"])
def test_a_damaged_checkpoint_is_named_set_aside_and_made_again(harm, file, capsys):
    Toy(epochs=2).fit()
    expected = outcome("run")
    harm(Path("run/checkpoints/step-00000008", file))
    Toy(epochs=2).fit()
    assert "step-00000008 is damaged" in capsys.readouterr().err
    assert "damaged-step-00000008" in names() and outcome("run") == expected


def test_with_no_whole_checkpoint_it_never_starts_afresh():
    Toy().fit()
    for path in Path("run/checkpoints").glob("*/optimizer.safetensors"):
        flip(path)
    before = contents("run")
    with pytest.raises(ReprotrainError, match="no whole checkpoint"):
        Toy().fit()
    assert contents("run") == before


def test_keeping_one_keeps_the_best_and_the_newest():
    class BestFirst(Toy):
        def score(self, outputs):
            return {"loss": self.step}

    first, _, last = BestFirst(keep_checkpoints=1, checkpoint_every=1)
    assert names() == ["step-00000004", "step-00000012"]
    assert not torch.equal(first.model()[0].weight, last.model()[0].weight)


def test_saving_by_the_clock():
    Child(lambda: fit_until(Toy(checkpoint={"every_minutes": 1e-9}), 3)).wait()
    assert names()[-1] == "step-00000002"


def test_other_peoples_files_are_left_alone():
    Path("run/notes").mkdir(parents=True)
    Path("theirs/checkpoints").mkdir(parents=True)
    Path("run/notes/a.txt").write_text("mine")
    Path("theirs/checkpoints/step-00000001").write_text("mine")
    Toy(keep_checkpoints=1).fit()
    assert Path("run/notes/a.txt").read_text() == "mine"
    with pytest.raises(ReprotrainError, match="not a run"):
        Toy("theirs").fit()
    assert contents("theirs") == {"theirs/checkpoints/step-00000001": b"mine"}


def test_a_second_run_on_one_folder_is_refused():
    for _ in Toy(epochs=1):
        assert "is in use" in Child(lambda: Toy(epochs=1).fit()).wait().err


class Held(Toy):
    """Waits in step 6 for as long as the file `hold` exists."""

    def on_step_end(self, model, metrics):
        while self.step == 6 and Path("hold").exists():
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("number", "procs"), [(signal.SIGTERM, 1), (signal.SIGINT, 2), (signal.SIGUSR1, 1)]
)
def test_a_signal_to_the_group_saves_and_leaves_no_orphan(number, procs):
    Path("hold").touch()
    child = Child(lambda: Held(workers=2, shards=2, procs=procs).fit())
    wait_for(lambda: steps_made("run") == 5)
    os.killpg(child.pid, number)
    Path("hold").unlink()
    assert child.wait().code == 128 + number, child.err
    wait_for(lambda: not child.group())
    assert (
        result_of("run")["status"] == "interrupted"
        and result_of("run")["step"] == steps_made("run") < 9
    )
    Held(shards=2).fit()
    Held("reference", shards=2).fit()
    assert outcome("run") == outcome("reference")


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.module.weight
        self.compiled = torch.compile(Doubling(4, 4), backend="aot_eager")
        self.strided = nn.Parameter(torch.randn(3, 4).T)
        self.half_size = nn.Parameter(torch.randn(3, dtype=torch.bfloat16), requires_grad=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        x = self.compiled(self.tied(self.module(x)))
        return (x @ self.strided * self.half_size).sum(1, keepdim=True) / self.calls.clone()


def test_awkward_tensors_keep_plain_keys_ties_and_values():
    class Mine(Toy):
        def build_model(self):
            return Awkward()

    compiled_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    Mine(epochs=1).fit()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > compiled_before
    last = list(Mine())[-1]
    Mine("reference").fit()
    assert outcome("run") == outcome("reference")
    stored, model = load_file(last.checkpoint / "model.safetensors"), last.model()
    assert {"module.weight", "tied.weight", "compiled.weight"} < set(stored)
    assert model.tied.weight is model.module.weight and model.calls == 12
    assert (
        torch.equal(stored["strided"], model.strided)
        and stored["half_size"].dtype == torch.bfloat16
    )


def test_registered_state_resumes_and_enters_the_fingerprint():
    class Registering(Toy):
        def __init__(self, *args, **settings):
            super().__init__(*args, **settings)
            self.seen = self.register("seen", {1: 0})
            self.generator = self.register("generator", torch.Generator())

        def on_step_end(self, model, metrics):
            self.seen[1] += torch.rand((), generator=self.generator).item()

    Registering(epochs=1).fit()
    Registering().fit()
    Registering("reference").fit()
    assert outcome("run") == outcome("reference")
    assert result_of("run")["fingerprint"] != Toy("plain").fit()["fingerprint"]


def test_state_that_cannot_be_stored_is_refused_by_name():
    trainer = Toy()
    trainer.register("cache", {"handle": object()})
    with pytest.raises(ReprotrainError, match="registered/cache/handle"):
        trainer.fit()


def test_a_checkpoint_holds_no_pickle_and_a_newer_format_is_refused():
    last = list(Toy())[-1]
    assert {path.suffix for path in last.checkpoint.iterdir()} == {".json", ".safetensors"}
    manifest = Path("run/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(ReprotrainError, match="newer reprotrain"):
        reprotrain.load("run")


def test_a_state_that_is_too_large_to_copy_is_saved_from_where_it_lies(monkeypatch):
    Toy("reference").fit()
    monkeypatch.setattr("reprotrain.storage.saver._MOST_COPIED", 100)
    monkeypatch.delattr("reprotrain.storage.snapshot.Snapshot.detach")
    Toy(checkpoint_every=1).fit()
    assert outcome("run") == outcome("reference")


def test_a_buffer_may_grow_in_place_after_a_checkpoint_has_read_it():
    class Growing(Toy):
        def build_model(self):
            model = super().build_model()
            model.register_buffer("steps", torch.zeros(1))
            return model

        def on_step_end(self, model, metrics):
            model.steps.resize_(len(model.steps) + 1)[-1] = len(model.steps)

    last = Growing(checkpoint_every=1).fit()["checkpoint"]
    assert torch.equal(
        load_file(Path("run", last, "model.safetensors"))["steps"], torch.arange(13.0)
    )


def test_the_journals_digest_does_not_follow_where_new_values_come_to_lie():
    for _ in range(200):
        digest = WeightsDigest([weight := nn.Parameter(torch.rand(38, 38))])
        digest()
        weight.data = weight.data * 0.99
        weight.data = torch.linalg.qr(weight.data).Q  # by columns, often in the first one's memory
        assert digest() == WeightsDigest([weight.detach().contiguous()])()
