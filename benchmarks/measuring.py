"""Taking measurements so that a machine's moods hit all contenders alike."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
Rows = Iterator[tuple[str, str, str]]  # contender, measurement, ratio
# What our command line sets for itself.
OUR_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 28), "MALLOC_TRIM_THRESHOLD_": str((1 << 31) - 1)}
TAKEN: list[dict[str, Any]] = []  # every measurement, in order


def measure(module: str, *arguments: object, **environment: str) -> Any:
    is_ours = module in ("ours", "large", "playing", "sliced")
    python = sys.executable if is_ours else ROOT / ".venv-peers/bin/python"
    command = [str(python), "-m", f"benchmarks.{module}", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"} | environment
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    TAKEN.append({"command": command[2:], "result": json.loads(done.stdout.splitlines()[-1])})
    return TAKEN[-1]["result"]


def timed(*arguments: str, cwd: Path = ROOT, exit_code: int = 0) -> float:
    """Seconds from Python's start with these arguments to its end."""
    begun = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, cwd=cwd, text=True)
    seconds = time.perf_counter() - begun
    if done.returncode != exit_code:
        sys.exit(f"{' '.join(arguments)} ended with {done.returncode}:\n{done.stderr}")
    TAKEN.append({"command": arguments, "result": seconds})
    return seconds


def contender(module: str, *arguments: object, **environment: str) -> Callable[[], float]:
    return functools.partial(measure, module, *arguments, **environment)


def in_turn(
    contenders: Mapping[str, Callable[[], float]], count: int = 5
) -> dict[str, list[float]]:
    turns = [{name: run() for name, run in contenders.items()} for _ in range(count)]
    return {name: [turn[name] for turn in turns] for name in contenders}


def compared(results: Mapping[str, Sequence[float]], form: str, unit: str, base: str) -> Rows:
    for name, turns in results.items():
        yield name, _spread(turns, form, unit), "" if name == base else ratio(turns, results[base])


def ratio(turns: Sequence[float], bases: Sequence[float]) -> str:
    """Taken within each turn."""
    return _spread([a / b for a, b in zip(turns, bases, strict=True)], "{:.2f}", "x")


def _spread(values: Sequence[float], form: str, unit: str) -> str:
    middle, low, high = (form.format(f(values)) for f in (statistics.median, min, max))
    return f"{middle} {unit} ({low} to {high})"
