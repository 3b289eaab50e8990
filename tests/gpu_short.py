"""The GPU's main paths in a few minutes, with nothing to download. See `make gpu-short`.

Each is trained on one process. Then it is trained on two, stopped by a signal, and resumed.
"""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from processes import Child
from tiny_models import pretrained, save_model
from tiny_recipes import tiny
from toys import fit_until, sliced_outcome
from two_gpus import spread

from reprotrain.cli.compose import compose
from reprotrain.tables import format_table

SECONDS = 450  # after which whatever still runs is ended, and has failed
SLICED = ["run.fsdp=true"]


def cases():
    """Each one's settings, and those that only its two processes have."""
    model = pretrained("transformer_lm", save_model(Path("base").absolute(), "gpt2"))
    language = tiny("transformer_lm")
    return {
        "trainer.compile": ([*language, "trainer.compile=true", "trainer.epochs=1"], []),
        "nmt_brnn": ([*tiny("nmt_brnn"), "trainer.precision=bf16"], ["run.workers=1"]),
        "model=pretrained": (model, []),
        "run.fsdp": ([*language, "trainer.precision=bf16", "trainer.ema_decay=0.5"], SLICED),
        "run.fsdp with LoRA": ([*model, "model.lora_rank=2"], SLICED),
    }


def check(name, settings, more, deadline):
    def train(overrides, code=0):
        def work():
            trainer = compose([*settings, *overrides]).trainer()
            return fit_until(trainer, 2, signal.SIGTERM) if code else trainer.fit()

        child = Child(spread, work).wait(max(0, deadline - time.monotonic()))
        assert child.code == code, child.err

    began, run = time.monotonic(), "".join(filter(str.isalpha, name))
    two = [*more, "run.procs=2", f"run.dir={run}-two"]
    try:
        train([f"run.dir={run}"])
        train(two, 128 + signal.SIGTERM)
        train(two)
        verdict = "same" if sliced_outcome(f"{run}-two") == sliced_outcome(run) else "DIFFERENT"
    except AssertionError as error:
        print(f"{name} failed:\n{error}", file=sys.stderr, flush=True)
        verdict = "FAILED"
    return [name, verdict, f"{time.monotonic() - began:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries this script without a GPU")
    device, deadline = parser.parse_args().device, time.monotonic() + SECONDS
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU.")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["REPROTRAIN_CACHE"] = f"{scratch}/cache"
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            checks = [
                pool.submit(check, name, [*settings, f"run.device={device}"], more, deadline)
                for name, (settings, more) in cases().items()
            ]
    rows = [each.result() for each in checks]
    print(format_table([["", "on two processes, across a signal", "seconds"], *rows]))
    return int(any(verdict != "same" for _, verdict, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
