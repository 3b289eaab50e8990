"""Store runs of a commit, with what that commit answers for them.

    python tests/released/record.py COMMIT [PROGRAM ...] [--killed-only]

writes `stored/format-N-COMMIT/PROGRAM/`, which holds:

    finished/, killed/    the run folders; the second was killed right after a checkpoint
    journal.jsonl         the undisturbed run's
    expected.json         what COMMIT predicts and scores for each of the two

The programs are those of programs.py, by default `USUAL`. `PROGRAM.key=value,...` adds settings. A
run that is stored already stays as it is, and only its answers are recorded again. Paths of the
recording machine become `/project`.
"""

import argparse
import importlib
import io
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import traceback
from pathlib import Path

import xxhash

HERE = Path(__file__).absolute().parent
STORED = HERE / "stored"
PORTABLE = {"MKL_CBWR": "COMPATIBLE", "ATEN_CPU_CAPABILITY": "avx2"}  # in force before any import
USUAL = (
    "nmt_brnn transformer_lm textcat ranker tagger pretrained_textcat pretrained_lora streamed_lm "
    "stream fork two_tasks"
).split()


def in_child(folder, function, *arguments, code=0):
    """Call a function in a fork that works in `folder`, and has imported none of this folder."""
    shutil.copytree(HERE / "data", folder / "data")
    for module in ("programs.py", "own_recipe.py", "answers.py"):
        shutil.copy(HERE / module, folder)
    sys.stdout.flush()
    if not (pid := os.fork()):
        status = 1
        try:
            os.chdir(folder)
            sys.path[0] = str(folder)
            sys.modules.pop("__mp_main__", None)
            said = os.open("said", os.O_WRONLY | os.O_CREAT)
            os.dup2(said, 1)
            os.dup2(said, 2)
            function(*arguments)
            status = 0
        except SystemExit as end:
            status = 1 if end.code else 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            os._exit(status)
    if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != code:
        sys.exit(f"{arguments} failed:\n{(folder / 'said').read_text()}")


def run_script(*arguments):
    sys.argv = [os.path.abspath("programs.py"), *arguments]
    sys.orig_argv = ["python", "programs.py", *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


def train(folder, program, *arguments):
    """Train a program in a new folder, with portable kernels. Return the run's folder."""
    name, _, setting = program.partition(".")
    settings = [
        "trainer.portable=true",
        "run.dir=run",
        *filter(None, setting.split(",")),
        *arguments,
    ]
    code = -signal.SIGKILL if "--killed" in arguments else 0
    in_child(folder, run_script, name, *settings, code=code)
    return folder / "run"


def store(run, out):
    """Copy a run folder without this machine's paths, and bring the checksums up to date."""
    shutil.copytree(run, out, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    places = {sys.executable: "python", run.parent: "/project", sys.prefix: "/project/.venv"}
    for path in out.rglob("*.json"):
        text = path.read_text()
        for place, neutral in places.items():
            text = text.replace(str(place), neutral)
        path.write_text(text)
    for path in out.rglob("checksums.json"):
        text, state = path.read_text(), path.with_name("state.json").read_bytes()
        path.write_text(
            text.replace(json.loads(text)["state.json"], xxhash.xxh3_128_hexdigest(state))
        )


def write_answers(folder):
    answers = importlib.import_module("answers")
    name, found = answers.program_of(folder), {}
    for run in sorted(path for path in folder.iterdir() if path.is_dir()):
        found[run.name] = answers.answers(name, shutil.copytree(run, run.name))
    text = json.dumps(found, indent=1, ensure_ascii=False)
    (folder / "expected.json").write_text(f"{text}\n", "utf-8")


def record(commit, program, killed_only, scratch):
    """Store what is missing of a program's runs, and then their answers."""
    out = next(STORED.glob(f"format-*-{commit}/{program}"), None)
    if out is None or not (killed_only or (out / "finished").exists()):
        finished = train(scratch / "finished", program)
        number = json.loads((finished / "manifest.json").read_text())["format"]
        out = STORED / f"format-{number}-{commit}" / program
        out.mkdir(parents=True, exist_ok=True)
        shutil.copy(finished / "journal.jsonl", out)
        if not killed_only:
            store(finished, out / "finished")
    if not (out / "killed").exists():
        store(train(scratch / "killed", program, "--killed"), out / "killed")
    in_child(scratch / "answers", write_answers, out)
    print(out.relative_to(HERE))


def import_from(source, scratch):
    """Import the reprotrain in a folder, and what is slow to import, once for all children."""
    sys.path.insert(1, str(source))
    os.environ.update(PORTABLE, PYTHONPATH=str(source), REPROTRAIN_CACHE=str(scratch / "cache"))
    for module in ("torch._dynamo", "reprotrain.trainer"):
        importlib.import_module(module)
    assert Path(sys.modules["reprotrain"].__file__).is_relative_to(source)


def git(*arguments):
    return subprocess.run(
        ["git", *arguments], cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True
    ).stdout


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("commit")
    parser.add_argument("programs", nargs="*", default=USUAL)
    parser.add_argument("--killed-only", action="store_true", help="store no finished run")
    arguments = parser.parse_intermixed_args()
    commit = git("rev-parse", "--short=7", arguments.commit).decode().strip()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
            archive.extractall(scratch / "source", filter="data")
        import_from(scratch / "source", scratch)
        for number, program in enumerate(arguments.programs):
            record(commit, program, arguments.killed_only, scratch / str(number))


if __name__ == "__main__":
    main()
