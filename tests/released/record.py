"""Record what a commit computes for each program of programs.py, and compare this tree with it.

    python tests/released/record.py COMMIT FOLDER trainer.portable=true

stores the records in FOLDER, as `edition-1` beside this file was made. With `--check` in place of
FOLDER (`make released`), they are made for this machine's own kernels, in each precision, and this
tree must give the same: both from the seed, and from the runs that COMMIT was killed in.
"""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from programs import CORRECTED, NAMES, TUNED

HERE = Path(__file__).absolute().parent
ROOT = HERE.parents[1]
FOLDER = "the default folder's name"  # a run that asks for an edition has its own
VARIANTS = ["trainer.precision=fp32", "trainer.precision=bf16", "trainer.precision=fp16"]


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def train(source, folder, *arguments, code=0):
    """Run a program in `folder`, on the reprotrain in `source`. Return its one run folder."""
    shutil.copytree(HERE / "data", folder / "data", dirs_exist_ok=True)
    shutil.copy(HERE / "programs.py", folder)
    done = subprocess.run(
        [sys.executable, "programs.py", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(source)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == code, f"{arguments}: {done.stderr}"
    (run,) = (folder / "runs").iterdir()
    return run


def record(source, name, settings, out):
    """Store a program's finished journal and result, and a run folder that was killed half-way."""
    with tempfile.TemporaryDirectory() as scratch:
        whole = train(source, Path(scratch, "whole"), name, *settings)
        killed = train(
            source, Path(scratch, "killed"), name, *settings, "--killed", code=-signal.SIGKILL
        )
        shutil.copytree(killed, out / "runs" / killed.name, ignore=shutil.ignore_patterns(".*"))
        for file in ("journal.jsonl", "result.json"):
            shutil.copy(whole / file, out)


def differences(run, recorded):
    """Name what differs between a finished run and its record. Later fields are no difference."""
    found = []
    result, wanted = (json.loads((where / "result.json").read_text()) for where in (run, recorded))
    found += [f"result.json: {key}" for key in wanted if result.get(key) != wanted[key]]
    if (run / "journal.jsonl").read_bytes() != (recorded / "journal.jsonl").read_bytes():
        found.append("journal.jsonl")
    if not (recorded / "runs" / run.name).exists():
        found.append(FOLDER)
    return found


def check(source, name, settings):
    with tempfile.TemporaryDirectory() as scratch:
        recorded, fresh, resumed = (Path(scratch, part) for part in ("record", "fresh", "resumed"))
        record(source, name, settings, recorded)
        shutil.copytree(recorded / "runs", resumed / "runs")
        first = ["trainer.edition=1"] if name in CORRECTED + TUNED else []
        found = [
            f"{folder.name}, {difference}"
            for folder, edition in ((fresh, first), (resumed, []))
            for difference in differences(train(ROOT, folder, name, *settings, *edition), recorded)
            if not (edition and difference == FOLDER)
        ]
    print(name, *settings, "; ".join(found) or "the same", flush=True)
    return found


def main(commit, out, *settings):
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        source = Path(commit) if Path(commit).is_dir() else unpack(commit, Path(scratch))
        if out != "--check":
            list(pool.map(lambda name: record(source, name, settings, Path(out, name)), NAMES))
            return 0
        cases = [(name, [variant, *settings]) for variant in VARIANTS for name in NAMES]
        return int(any(list(pool.map(lambda case: check(source, *case), cases))))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
