"""Each recipe on a GPU: undisturbed, killed and resumed, and read on a CPU. See `make gpu`.

The data sets are the public ones, downloaded or found under REPROTRAIN_DATA.
"""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from processes import start_cli, wait_for
from toys import outcome, result_of

from reprotrain.tables import format_table

RECIPES = {
    "nmt_brnn": "+recipe=nmt_brnn data=multi30k",
    "transformer_lm": "+recipe=transformer_lm data=tinyshakespeare trainer.max_steps=null",
    "elmo": "+recipe=transformer_lm data=wikitext2 model=elmo_small",
    "textcat": "+recipe=textcat data=banking77",
    "ranker": "+recipe=ranker data=cranfield",
    "tagger": "+recipe=tagger data=ud_ewt",
}
MODES = {"fp32": "", "preset": "+preset=gpu", "fp16": "trainer.precision=fp16"}
STEPS = 20  # in each of two epochs
KILLED_AFTER = 5  # the step of the first checkpoint


def finished(*arguments):
    child = start_cli(*arguments).wait(1800)
    assert child.code == 0, child.out + child.err
    return child


def killed_and_resumed(command, run):
    """Kill the run once it has a checkpoint, and finish it with another number of workers."""
    command = [*command, f"run.dir={run}", f"checkpoint.every_steps={KILLED_AFTER}"]
    child = start_cli(*command, "run.workers=0")
    wait_for(lambda: child.code is not None or any(Path(run).glob("checkpoints/step-*")), 1800)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    assert child.wait().code == -signal.SIGKILL, child.err
    assert "Resuming from step" in finished(*command, "run.workers=1").err
    return outcome(run)


def check(recipe, mode, device):
    """Return the table's row, and whether the promise held."""
    run = f"{recipe}-{mode}"
    sizes = f"trainer.epochs=2 trainer.steps_per_epoch={STEPS} run.procs=1 run.device={device}"
    command = f"{RECIPES[recipe]} {MODES[mode]} {sizes}".split()
    try:
        finished(*command, f"run.dir={run}")
        same = killed_and_resumed(command, f"{run}-killed") == outcome(run)
        verified = start_cli("verify", run, "--steps=2").wait(1800).code == 0
        on_cpu = finished(
            "evaluate", run, "--split=valid", "run.device=cpu", "trainer.precision=fp32"
        )
    except AssertionError as error:
        print(f"{run} failed:\n{error}", file=sys.stderr, flush=True)
        return [recipe, mode, "FAILED"], False
    result = result_of(run)
    metric, score = next(iter(result["metrics"]["valid"].items()))
    row = [
        recipe,
        mode,
        result["fingerprint"],
        "same" if same else "DIFFERENT",
        "held" if verified else "FAILED",
        metric,
        f"{score:.6g}",
        f"{json.loads(on_cpu.out)[metric]:.6g}",
    ]
    print(*row, file=sys.stderr, flush=True)
    return row, same and verified


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="runs that share the GPU at a time")
    parser.add_argument("--device", default="cuda", help="cpu tries this script without a GPU")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU.")
    cases = [(recipe, mode) for mode in options.modes for recipe in options.recipes]
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        ThreadPoolExecutor(options.jobs) as pool,
    ):
        checked = list(pool.map(lambda case: check(*case, options.device), cases))
    if options.device != "cpu":
        name, cudnn = torch.cuda.get_device_name(options.device), torch.backends.cudnn.version()
        print(f"{name}, torch {torch.__version__}, cuDNN {cudnn}")
    header = ["recipe", "mode", "fingerprint", "after a kill", "verify", "valid", "GPU", "CPU"]
    print(format_table([header, *(row for row, _ in checked)]))
    return int(not all(held for _, held in checked))


if __name__ == "__main__":
    sys.exit(main())
