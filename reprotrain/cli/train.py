"""The default command: train one job, or a sweep of them."""

import argparse
import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from ..errors import ReprotrainError
from ..log import log
from ..settings import to_plain
from .compose import Job, compose, sweep


def train(options: argparse.Namespace) -> int:
    folders = [Path(folder).absolute() for folder in options.config_dir]
    lines = sweep(options.overrides, options.multirun)
    jobs = [compose(overrides, folders, options.config_name) for overrides in lines]
    if options.cfg:
        plain = [{"_target_": job.target, **to_plain(job.config)} for job in jobs]
        print(yaml.safe_dump_all(plain, sort_keys=False, allow_unicode=True), end="")
    elif len(jobs) > 1:
        flags = [f"--config-dir={folder}" for folder in folders]
        flags += [f"--config-name={options.config_name}"] if options.config_name else []
        return _run_sweep(jobs, lines, flags)
    else:
        _fit(jobs[0])
    return 0


def _fit(job: Job) -> None:
    from ..torch_private import is_out_of_memory

    keep_freed_memory()
    try:
        job.trainer().fit()
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or is_out_of_memory(error)):
            raise
        lines = [
            "There is not enough memory. Check the model's sizes, or raise trainer.shards, which "
            "makes each forward pass smaller.",
            f"Torch says: {error}",
            *getattr(error, "__notes__", []),
        ]
        raise ReprotrainError("\n".join(lines)) from None


def _run_sweep(jobs: Sequence[Job], lines: list[list[str]], flags: list[str]) -> int:
    """Run each job in a process and a folder of its own, exactly as if it were typed alone."""
    folders = [job.config.run.dir for job in jobs]
    limits = {(job.config.trainer.epochs, job.config.trainer.max_steps) for job in jobs}
    worst = 0
    for number, (job, overrides) in enumerate(zip(jobs, lines, strict=True)):
        own = [line for line in overrides if any(line not in other for other in lines)]
        name = re.sub(r"[^\w.,]+", "-", ",".join(own)).strip("-.")[:120] or str(number)
        if (folder := job.config.run.dir) is not None and folders.count(folder) > 1:
            overrides = [*overrides, f"run.dir='{folder / name}'"]
        elif folder is None and len(limits) > 1:  # by default, a longer job would extend a shorter
            overrides = [*overrides, f"run.dir='runs/sweep-{_digest(lines)}/{name}'"]
        log.info(f"Job {number + 1} of {len(jobs)}: {' '.join(own)}")
        code = _run_job([*flags, *overrides])
        if code >= 128:
            return code
        worst = max(worst, code)
    return worst


def _digest(lines: list[list[str]]) -> str:
    import xxhash

    return xxhash.xxh32_hexdigest(repr(lines).encode())


def _run_job(arguments: list[str]) -> int:
    environment = os.environ | {"REPROTRAIN_SWEEP_PID": str(os.getpid())}
    with subprocess.Popen(
        [sys.executable, "-m", "reprotrain", *arguments], env=environment
    ) as child:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, lambda number, _: child.send_signal(number))
        code = child.wait()
    return 128 - code if code < 0 else code


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default each is unmapped, and faulted in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(mmap_threshold, 1 << 28)
        mallopt(trim_threshold, (1 << 31) - 1)
