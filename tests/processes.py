"""Real child processes, forked from a server that has imported torch and computed nothing."""

import contextlib
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle
import pytest

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preloaded"])
# The server ignores sys.path.
_paths = [str(Path(__file__).absolute().parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


class Child:
    """Calls a function in a process group of its own. What it returns is the exit code."""

    def __init__(self, function, *args, stdin=""):
        self._files = tempfile.TemporaryDirectory()
        self.folder = Path(self._files.name)
        for number, text in enumerate((stdin, "", "")):
            (self.folder / str(number)).write_text(text)
        job = cloudpickle.dumps((function, args))
        self.process = _context.Process(
            target=_run, args=(job, self.folder, os.getcwd(), dict(os.environ))
        )
        self.process.start()
        self.pid = self.process.pid

    def wait(self, seconds=180):
        self.process.join(seconds)
        if self.process.is_alive():
            os.killpg(self.pid, signal.SIGKILL)
            raise AssertionError(f"The child hangs:\n{self.err}")
        return self

    @property
    def code(self):
        return self.process.exitcode

    @property
    def out(self):
        """Less what the Gloo of torch 2.9 prints as it connects."""
        return re.sub(r"\[Gloo\] Rank .*\n", "", (self.folder / "1").read_text())

    @property
    def err(self):
        return (self.folder / "2").read_text()

    def ok(self):
        assert self.wait().code == 0, self.err
        return self

    def group(self):
        """The living processes that it started, and itself."""
        found = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, group = path.read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.pid and state != "Z":
                    found.append(int(path.parent.name))
        return found


def _run(job, folder, directory, environment):
    os.setpgrp()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    for number in (0, 1, 2):
        os.dup2(os.open(folder / str(number), os.O_RDWR | os.O_APPEND), number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    function, args = pickle.loads(job)
    code = function(*args)
    sys.exit(code if isinstance(code, int) else 0)


def _main(arguments):
    from reprotrain.cli.main import main

    return main(arguments)


def start_cli(*arguments, stdin=""):
    return Child(_main, [str(argument) for argument in arguments], stdin=stdin)


def cli(*arguments, stdin=""):
    return start_cli(*arguments, stdin=stdin).wait()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


def steps_made(run):
    journal = Path(run, "journal.jsonl")
    return journal.read_bytes().count(b"\n") if journal.exists() else 0
