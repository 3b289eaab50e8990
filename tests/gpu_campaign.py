"""Each recipe on a GPU: undisturbed, killed, on all GPUs, read on a CPU, and timed. See `make gpu`.

The data sets are the public ones, downloaded or found under REPROTRAIN_DATA.
"""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from processes import Child, start_cli, wait_for
from toys import outcome, result_of
from two_gpus import spread

from reprotrain import to_device
from reprotrain.cli.compose import compose
from reprotrain.cli.main import main as run_cli
from reprotrain.determinism.flags import autocast
from reprotrain.losses.terms import terms_of
from reprotrain.run.session import driving
from reprotrain.tables import format_table
from reprotrain.training.loop_events import StepBegins, Stepped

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
    child = Child(spread, run_cli, list(arguments)).wait(1800)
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


def rates(command, warm_up=5):
    """Steps a second: ours, and a plain loop's over the same model, batches and optimizer."""
    trainer = compose([*command, "run.dir=timed", "run.quiet=true"]).trainer()
    with driving(trainer) as driver:
        state, ours, batches = driver.state, [], []
        data, optimizer = driver.run.data.get(0, "train"), state.optimization.optimizer
        for event in driver.events():
            if isinstance(event, StepBegins):
                batches.append(event.indices)
            elif isinstance(event, Stepped):
                ours.append(time.perf_counter())
                if len(ours) == STEPS:
                    break
    scaler = torch.amp.GradScaler(
        state.device.type, enabled=trainer.config.trainer.precision == "fp16"
    )
    torch.set_float32_matmul_precision("high" if trainer.config.trainer.tf32 else "highest")
    plain = []
    for indices in batches:
        batch = to_device(trainer.collate([data[index] for index in indices]), state.device)
        with autocast(trainer.config.trainer, state.device)():
            loss = sum(terms_of(trainer.loss(state.model, batch)).values())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
        plain.append(time.perf_counter())
    print(*((len(ends) - 1 - warm_up) / (ends[-1] - ends[warm_up]) for ends in (ours, plain)))


def timed(command):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        child = Child(rates, command).wait(1800)
    if child.code:
        print(child.err, file=sys.stderr)
        return ["FAILED", ""]
    ours, plain = map(float, child.out.split())
    return [f"{ours:.3g}", f"{ours / plain:.2f}"]


def command_of(recipe, mode, device, procs):
    sizes = f"trainer.epochs=2 trainer.steps_per_epoch={STEPS} trainer.shards={procs}"
    return f"{RECIPES[recipe]} {MODES[mode]} {sizes} run.procs=1 run.device={device}".split()


def check(recipe, mode, device, procs):
    """Return the table's row, and whether the promise held."""
    run, command = f"{recipe}-{mode}", command_of(recipe, mode, device, procs)
    try:
        finished(*command, f"run.dir={run}")
        same = killed_and_resumed(command, f"{run}-killed") == outcome(run)
        finished(*command, f"run.dir={run}-all", f"run.procs={procs}")
        same_on_all = outcome(f"{run}-all") == outcome(run)
        verified = start_cli("verify", run, "--steps=2").wait(1800).code == 0
        on_cpu = finished(
            "evaluate", run, "--split=valid", "run.device=cpu", "trainer.precision=fp32"
        )
    except AssertionError as error:
        print(f"{run} failed:\n{error}", file=sys.stderr, flush=True)
        return [recipe, mode, "FAILED", *[""] * 6], False
    result = result_of(run)
    metric, score = next(iter(result["metrics"]["valid"].items()))
    row = [
        recipe,
        mode,
        result["fingerprint"],
        "same" if same else "DIFFERENT",
        "same" if same_on_all else "DIFFERENT",
        "held" if verified else "FAILED",
        metric,
        f"{score:.6g}",
        f"{json.loads(on_cpu.out)[metric]:.6g}",
    ]
    print(*row, file=sys.stderr, flush=True)
    return row, same and same_on_all and verified


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="runs that share the GPU at a time")
    parser.add_argument("--device", default="cuda", help="cpu tries this script without a GPU")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU.")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    procs = max(2, gpus)  # two share a lone GPU
    cases = [(recipe, mode) for mode in options.modes for recipe in options.recipes]
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        ThreadPoolExecutor(options.jobs) as pool,
    ):
        checked = list(pool.map(lambda case: check(*case, options.device, procs), cases))
    # Alone on the device, and with one shard, as the plain loop has.
    rows = [
        [*row, *timed(command_of(*case, options.device, 1))]
        for case, (row, _) in zip(cases, checked, strict=True)
    ]
    if options.device != "cpu":
        name, cudnn = torch.cuda.get_device_name(options.device), torch.backends.cudnn.version()
        print(f"{gpus} x {name}, torch {torch.__version__}, cuDNN {cudnn}")
    checks = ["after a kill", f"on {procs} processes", "verify", "valid", "GPU", "CPU"]
    print(format_table([["recipe", "mode", "fingerprint", *checks, "steps/s", "x plain"], *rows]))
    return int(not all(held for _, held in checked))


if __name__ == "__main__":
    sys.exit(main())
