"""Windows, macOS and Arm, as far as Linux can pretend to be them."""

import os
import subprocess
import sys

import pytest
from processes import Child
from toys import Toy, outcome

from reprotrain.commands.verify.fresh import Interpreter
from reprotrain.rebuild import provenance
from reprotrain.storage import files

AS_ON_WINDOWS = """
import enum, signal, sys
import argparse, asyncio, logging, multiprocessing, shutil, subprocess  # which ask for the system
signal.Signals = enum.IntEnum("Signals", {"SIGINT": 2, "SIGTERM": 15})
del signal.SIGUSR1, signal.SIGPIPE, signal.SIGKILL
sys.modules["fcntl"], sys.platform = None, "win32"
from reprotrain.cli.main import main
sys.exit(main())
"""


@pytest.mark.parametrize(("argument", "code"), [("--help", 0), ("+recipe=textcat", 2)])
def test_windows_is_told_what_is_supported(argument, code):
    command = [sys.executable, "-c", AS_ON_WINDOWS, argument]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code and "On Windows it needs WSL" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_on_macos_workers_are_not_forked_and_files_are_synced_to_the_drive():
    def train():
        import fcntl

        calls = []
        sys.platform, os.fork = "darwin", None
        fcntl.F_FULLFSYNC, fcntl.fcntl = 51, lambda descriptor, call: calls.append(call)
        Toy(workers=2).fit()
        calls.clear()
        files.write_synced("file", [b""])
        assert calls == [51]

    assert "run.workers needs Linux" in Child(train).ok().err
    Toy("reference").fit()
    assert outcome("run") == outcome("reference")


def test_on_macos_verify_starts_each_job_afresh(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    interpreter = Interpreter(0)
    try:
        assert [interpreter.call(os.getppid) for _ in range(2)] == [os.getpid()] * 2
    finally:
        interpreter.close()


def test_arm_cores_are_told_apart(monkeypatch):
    names = set()
    for part in ("0xd0c", "0xd40"):
        fields = [("CPU implementer", "0x41"), ("CPU part", part)]
        monkeypatch.setattr(provenance, "_cpu_info", fields.copy)
        names.add(provenance._cpu_name())
    assert len(names) == 2
