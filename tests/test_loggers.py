"""Each step reaches each logger once. These are the real libraries, with stores on the disk."""

import functools
import importlib
import itertools
import json
import multiprocessing
import os
import re
import shutil
import signal
import socket
import struct
import sys
import threading
import types
from pathlib import Path

import processes
import pytest
from processes import Child
from toys import Toy, contents, fit_until, journal_of, outcome

from reprotrain import ReprotrainError, events, verify
from reprotrain.reporting import forecast
from reprotrain.reporting.dashboards import DASHBOARDS, feed

LOGGERS = list(DASHBOARDS)


@pytest.fixture(autouse=True)
def local_store(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/mlflow.db")


def importing_once(*modules):
    """Run a test in a child that has imported the modules, and fork its children from that."""

    def in_the_child(name):
        for module in modules:
            importlib.import_module(module)
        processes._context = multiprocessing.get_context("fork")
        getattr(importlib.import_module(__name__), name).__wrapped__()

    def decorate(test):
        @functools.wraps(test)
        def run():
            Child(in_the_child, test.__name__).ok()

        return run

    return decorate


MLFLOW = "mlflow", "mlflow.store.tracking.sqlalchemy_store"
TENSORBOARD = "tensorboard.backend.event_processing.event_accumulator"


def in_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    read = EventAccumulator("run/tensorboard", purge_orphaned_data=False).Reload()
    return {tag: [(e.step, e.value) for e in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def in_mlflow():
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert run.info.status == "FINISHED" and run.data.params["optimizer.lr"] == "0.02"
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return {key: sorted((m.step, m.value) for m in each) for key, each in histories.items()}


def _records(data):
    """W&B's files are LevelDB logs after a header of 7 bytes: blocks of 32 KiB, with fragments."""
    at, whole = 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield whole
            whole = b""


def in_wandb():
    from wandb.proto.wandb_internal_pb2 import Record

    found, files = {}, sorted(Path("run/wandb").glob("start-*/wandb/offline-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    for record in (Record.FromString(r) for file in files for r in _records(file.read_bytes())):
        for item in record.history.item:
            pair = record.history.step.num, json.loads(item.value_json)
            found.setdefault(item.key or item.nested_key[0], []).append(pair)
    return found


def read(logger):
    """In a child, since these libraries start threads."""
    reader = globals()[f"in_{logger}"]
    Child(lambda: Path("read.json").write_text(json.dumps(reader())) and 0).ok()
    return json.loads(Path("read.json").read_text())


def check_each_step_once(logger):
    curves = read(logger)
    steps, losses = zip(*curves["train/loss"], strict=True)
    assert steps == tuple(range(1, 13)), logger
    assert losses == pytest.approx([record["loss"] for record in journal_of("run")])
    assert [step for step, _ in curves["valid/loss"]] == [4, 8, 12]
    assert logger == "wandb" or len(curves["test/loss"]) == 1


def start(step=None, number=signal.SIGKILL, dies_in=None, **settings):
    feed.SEND_SECONDS = 0
    if dies_in is not None:  # after a call, and before the mark has moved
        send = DASHBOARDS[dies_in].send

        def send_and_die(self, rows):
            send(self, rows)
            if rows[-1][0] >= step - 1:
                os.kill(os.getpid(), signal.SIGKILL)

        DASHBOARDS[dies_in].send = send_and_die
    trainer = Toy(**{"loggers": LOGGERS} | settings)
    fit_until(trainer, step, number) if step else trainer.fit()


@importing_once(*MLFLOW, TENSORBOARD, "wandb")
def test_each_step_arrives_once_however_the_run_is_killed():
    Child(start, 3).wait()
    Child(start, 5, signal.SIGTERM).wait()
    early = {name: data for name, data in contents("run/tensorboard").items() if "events" in name}
    for step, logger in (7, "tensorboard"), (11, "mlflow"):
        assert Child(start, step, signal.SIGKILL, logger).wait().code == -signal.SIGKILL
    assert "warning" not in Child(start).ok().err
    Child(start).ok()
    for logger in LOGGERS:
        check_each_step_once(logger)
    assert early and early.items() <= contents("run/tensorboard").items()
    Toy("alone").fit()
    assert outcome("run") == outcome("alone")


@importing_once(*MLFLOW)
def test_a_logger_that_fails_warns_and_catches_up_later():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
        assert "The logger mlflow has failed" in Child(lambda: start(loggers=["mlflow"])).ok().err
    Child(lambda: start(loggers=["mlflow"])).ok()
    check_each_step_once("mlflow")


@importing_once(*MLFLOW)
def test_training_does_not_wait_for_a_server_that_never_answers():
    def train(port):
        os.environ.update(MLFLOW_TRACKING_URI=f"http://127.0.0.1:{port}", no_proxy="127.0.0.1")
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "9999"  # so it would hang
        feed.PATIENCE = feed.LAST_PATIENCE = 0.2
        start(loggers=["mlflow"])

    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "does not answer" in Child(train, server.getsockname()[1]).ok().err
    Child(lambda: start(loggers=["mlflow"])).ok()
    check_each_step_once("mlflow")


@importing_once(TENSORBOARD)
def test_a_logger_that_answers_late_gets_each_step_once():
    def train():
        has_finished, send = threading.Event(), DASHBOARDS["tensorboard"].send
        DASHBOARDS["tensorboard"].send = lambda *call: has_finished.wait() and send(*call)
        feed.SEND_SECONDS, feed.PATIENCE = 0, 0.05
        trainer = Toy(loggers=["tensorboard"])
        trainer.listen(lambda event: isinstance(event, events.Finished) and has_finished.set())
        trainer.fit()

    Child(train).ok()
    check_each_step_once("tensorboard")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ReprotrainError, match="pip install wandb"):
        Toy(loggers=["wandb"]).fit()


class Timed(Toy):
    def loss(self, model, batch):
        self.log("P@10 <b>", len(Path("note").read_text()) / 3)
        return super().loss(model, batch)


@importing_once(*MLFLOW, TENSORBOARD)
def test_a_logged_value_may_differ_between_starts_and_have_any_name():
    def timed(step):
        feed.SEND_SECONDS = 0
        trainer = Timed(loggers=["mlflow", "tensorboard"])
        fit_until(trainer, step) if step else trainer.fit()

    for note, step in ("abc", 3), ("a", None):
        Path("note").write_text(note)
        assert "warning" not in Child(timed, step).wait().err
    check_each_step_once("tensorboard")
    assert len(read("mlflow")["train/P_at_10 _3c_b_3e_"]) == 12


class Scaled(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) * (float(os.environ["SCALE"]) if self.step > 4 else 1)


def test_steps_that_come_out_otherwise_are_sent_anew(monkeypatch):
    monkeypatch.setattr(feed, "SEND_SECONDS", 0)
    monkeypatch.setenv("SCALE", "1")
    Child(lambda: setattr(feed, "SEND_SECONDS", 0) or fit_until(Scaled(tensorboard=True), 8)).wait()
    monkeypatch.setenv("SCALE", "-1")
    Scaled(tensorboard=True, allow_drift=True).fit()
    check_each_step_once("tensorboard")


def test_events_that_are_lost_or_have_no_mark_are_written_again():
    for damage in ("mark.json", "events*"):
        Toy(tensorboard=True).fit()
        for path in Path("run/tensorboard").glob(damage):
            path.unlink()
        Toy(tensorboard=True).fit()
        check_each_step_once("tensorboard")
        shutil.rmtree("run")


class Listening(Toy):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.heard = []
        self.listen(self.hear)

    def hear(self, event):
        self.heard.append(event)
        with open("heard", "a") as file:
            print(type(event).__name__, file=file)


def test_a_listener_hears_each_event_once_and_changes_no_bit(caplog):
    trainer = Listening(shards=2, procs=2)
    trainer.listen(lambda event: 1 / 0)
    result = trainer.fit()
    kinds = ["Started", *3 * (4 * ["Stepped"] + ["Validated", "EpochEnded"]), "Finished"]
    assert Path("heard").read_text().split() == kinds and caplog.text.count("has failed") == 1
    assert trainer.heard[0] == events.Started(Path("run").absolute(), 0)
    assert trainer.heard[1].metrics["loss"] == journal_of("run")[0]["loss"]
    assert trainer.heard[-2].fingerprint == result["fingerprint"]
    assert trainer.heard[-1] == events.Finished(12, result)
    Toy("alone", shards=2).fit()
    assert outcome("run") == outcome("alone")
    assert verify("run").ok and verify(Listening).ok
    Listening(shards=2).fit()
    assert Path("heard").read_text().split() == [*kinds, "Started", "Finished"]


@pytest.mark.parametrize(
    ("limits", "said"),
    [
        ({"epochs": 5}, [("12", "the run", "02:00")]),
        ({"epochs": 5, "max_steps": 15}, [("7", "the run", "01:10")]),
        ({"epochs": 4, "tasks": ["a", "b"]}, [("8", "this task", "01:20")] * 2),
        ({"epochs": 3}, []),
    ],
)
def test_a_long_run_says_once_how_long_it_will_take(limits, said, monkeypatch, caplog):
    clock = types.SimpleNamespace(perf_counter=itertools.count(0, 10).__next__)
    monkeypatch.setattr(forecast, "time", clock)
    caplog.set_level("INFO")
    Toy(**limits).fit()
    assert (
        re.findall(r"up to (\d+) more steps in (.*)\. At this pace they take (.*),", caplog.text)
        == said
    )
