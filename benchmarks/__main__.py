"""Run each contender in a fresh process, in turn, and print the ratios."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reprotrain.recipes.text.sources import fetch

from reprotrain.tables import format_table

ROOT = Path(__file__).parents[1]
Rows = Iterator[tuple[str, str, str]]  # contender, measurement, ratio
NMT = "+experiment=opennmt_multi30k"
NMT_STEPS = 3, 18  # the warm-up, and all
# Each weight of a matrix costs 6 operations a token: 3.0M of them in the encoder, which reads
# 1.05 source tokens for each target token, and 15.1M in the decoder and its softmax.
NMT_OPERATIONS = 6 * (1.05 * 3.0e6 + 15.1e6)
# What our command line sets for itself.
OUR_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 28), "MALLOC_TRIM_THRESHOLD_": str((1 << 31) - 1)}


def measure(module: str, *arguments: object, **environment: str) -> Any:
    python = sys.executable if module in ("ours", "large") else ROOT / ".venv-peers/bin/python"
    command = [str(python), "-m", f"benchmarks.{module}", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"} | environment
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def _multi30k() -> Path:
    english, _ = (fetch("multi30k", f"train.lc.norm.tok.{side}") for side in ("en", "de"))
    return Path(english).with_suffix("")


def nmt() -> Rows:
    """Training OpenNMT-py's brnn model on Multi30k."""
    peer = measure("opennmt", "train", _multi30k(), *NMT_STEPS)
    two, one = (measure("ours", "recipe", *NMT_STEPS, NMT, f"run.procs={n}") for n in (2, 1))
    rate = measure("ours", "product_rate")
    yield "OpenNMT-py, 2 threads", f"{peer:.0f} tokens/s", ""
    yield "reprotrain, 1 process", f"{one:.0f} tokens/s", ""
    yield (
        "reprotrain, 2 processes",
        f"{two:.0f} tokens/s",
        f"{two / peer:.2f} x OpenNMT-py, {two / one:.2f} x 1 process",
    )
    yield (
        "a large matrix product",
        f"{rate / 1e9:.0f} GFLOP/s",
        f"we reach {two * NMT_OPERATIONS / rate:.0%} of it",
    )


def step() -> Rows:
    """A step of a 40K-parameter model; the median of three turns for the close ones."""
    turns = [(measure("peers", "step", "bare"), measure("ours", "step")) for _ in range(3)]
    bare, ours = map(statistics.median, zip(*turns, strict=True))
    peers = {
        name: measure("peers", "step", name) for name in ("Ignite", "Hugging Face", "Lightning")
    }
    for name, seconds in {"a bare loop": bare, "reprotrain": ours, **peers}.items():
        yield name, f"{seconds * 1e6:.0f} us", f"{seconds / bare:.2f} x the bare loop"


def save() -> Rows:
    """How long a save of 400 MB holds the loop."""
    names = "torch.save", "Lightning", "dcp.async_save", "Hugging Face"
    times = {name: measure("peers", "save", name) for name in names} | {
        "reprotrain": measure("ours", "save")
    }
    for name, seconds in times.items():
        yield name, f"{seconds * 1e3:.0f} ms", f"{seconds / times['torch.save']:.2f} x torch.save"


def resume() -> Rows:
    """Resuming in an epoch of a million examples and steps."""
    early, late = measure("ours", "resume")
    yield "early", f"{early * 1e3:.0f} ms", ""
    yield "late", f"{late * 1e3:.0f} ms", f"{late / early:.2f} x early"


def witness() -> Rows:
    """What the witnesses add to each default recipe, and the time to load and recheck its run."""
    for name in ("nmt_brnn", "transformer_lm", "textcat", "ranker", "tagger"):
        whole, witnesses, opening = measure("ours", "witness", name)
        yield name, f"{whole:.0f} s, opened in {opening:.2f} s", f"{witnesses / whole:.1%} witness"


def epochs() -> Rows:
    """Epochs of one step, each with a validation and a checkpoint that is kept."""
    for count in (1_000, 10_000):
        seconds, size, opening = measure("ours", "epochs", count)
        yield (
            f"{count:,} epochs",
            f"{seconds:.1f} s, {size / 1e6:.1f} MB, opened in {opening:.2f} s",
            f"{seconds / count * 1e3:.1f} ms and {size / count / 1e3:.1f} kB an epoch",
        )


def lm() -> Rows:
    """transformer_lm at nanoGPT's CPU size."""
    plain = measure("ours", "plain_language_model", 10, 110)
    yield "a plain loop, 2 threads", f"{plain:.0f} tokens/s", ""
    job = "recipe", 10, 110, "+recipe=transformer_lm", "data=tinyshakespeare"
    for settings in ("run.procs=2", "trainer.shards=1 trainer.threads=2"):
        ours = measure("ours", *job, *settings.split())
        yield settings, f"{ours:.0f} tokens/s", f"{ours / plain:.2f} x the plain loop"


def fine_tune() -> Rows:
    """MiniLM on Banking77; the median of five turns."""
    name, steps = "sentence-transformers/all-MiniLM-L6-v2", (5, 45)
    job = "+recipe=textcat", "model=pretrained", f"model.name={name}", "data=banking77"
    ways = "run.procs=2", "trainer.shards=1 trainer.threads=2"
    with tempfile.NamedTemporaryFile() as file:
        measure("ours", "batches", file.name, steps[1], *job, HF_HUB_OFFLINE="0")
        turns = [
            (
                measure("fine_tuning", "classifier", name, file.name, steps[0], **OUR_MALLOC),
                *(measure("ours", "recipe", *steps, *job, *way.split()) for way in ways),
            )
            for _ in range(5)
        ]
    peer = statistics.median(turn[0] for turn in turns)
    for who, *rates in zip(("Hugging Face, 2 threads", *ways), *turns, strict=True):
        middle = statistics.median(rates)
        speed = f"{middle:.0f} examples/s ({min(rates):.0f} to {max(rates):.0f})"
        yield who, speed, f"{middle / peer:.2f} x Hugging Face"


def lora() -> Rows:
    """distilgpt2 with adapters of rank 8, after 40 steps of 4 x 256 tokens of WikiText-2."""
    name, steps = "distilbert/distilgpt2", 40
    job = (
        *("+recipe=transformer_lm", "model=pretrained", f"model.name={name}", "data=wikitext2"),
        *("model.lora_rank=8", "model.max_len=256", "data.max_tokens=1024"),
        f"trainer.steps_per_epoch={steps}",
    )
    with tempfile.NamedTemporaryFile() as file:
        measure("ours", "batches", file.name, steps, *job, HF_HUB_OFFLINE="0")
        before, peer = measure("fine_tuning", "lora", name, file.name, **OUR_MALLOC)
    ours, size, needed = measure("ours", "lora", *job)
    yield "untrained", f"perplexity {before:.2f}", ""
    yield "Hugging Face", f"perplexity {peer:.2f}", ""
    yield "reprotrain", f"perplexity {ours:.2f}", f"{ours / peer:.3f} x Hugging Face"
    yield "its checkpoint", f"{size / 2**20:.2f} MiB", f"{size / needed:.2f} x adapters and moments"


def search() -> Rows:
    """Translating 1,000 sentences with a beam of 5."""
    source = fetch("multi30k", "test_2016_flickr.lc.norm.tok.en")
    peer, ours = (
        measure("opennmt", "translate", _multi30k(), source),
        measure("ours", "translate", source),
    )
    yield "OpenNMT-py", f"{peer:.1f} s", ""
    yield "reprotrain", f"{ours:.1f} s", f"{peer / ours:.2f} x as fast"


def start() -> Rows:
    """Commands that must not wait for torch; the median of three."""

    def once(arguments: list[str]) -> float:
        begun = time.perf_counter()
        subprocess.run([sys.executable, *arguments], capture_output=True, cwd=ROOT)
        return time.perf_counter() - begun

    torch = statistics.median(once(["-c", "import torch"]) for _ in range(3))
    yield "import torch", f"{torch:.2f} s", ""
    for command in (
        "--help",
        "inspect tests/released/format-1",
        "+recipe=nmt_brnn trainer.epoch=3",
    ):
        seconds = statistics.median(once(["-m", "reprotrain", *command.split()]) for _ in range(3))
        yield command, f"{seconds:.2f} s", f"{seconds / torch:.2f} x importing torch"


def listing() -> Rows:
    """`list` on 1,000 copies of a recipe's run, less their checkpoints; the median of three."""
    with tempfile.TemporaryDirectory() as folder:

        def once(*arguments: str) -> float:
            begun, command = time.perf_counter(), [sys.executable, "-m", "reprotrain", *arguments]
            subprocess.run(command, capture_output=True, cwd=folder, check=True)
            return time.perf_counter() - begun

        once("+recipe=textcat", "trainer.max_steps=2", "run.dir=runs/0")
        for number in range(1, 1000):
            light = shutil.ignore_patterns("checkpoints")
            shutil.copytree(f"{folder}/runs/0", f"{folder}/runs/{number}", ignore=light)
        yield "1,000 runs", f"{statistics.median(once('list') for _ in range(3)):.2f} s", ""


def portable() -> Rows:
    """The cost of trainer.portable."""
    jobs = {
        "nmt_brnn": (2, 12, "+recipe=nmt_brnn", "data=multi30k"),
        "transformer_lm": (5, 55, "+recipe=transformer_lm", "data=tinyshakespeare"),
    }
    for name, job in jobs.items():
        usual, same = (
            measure("ours", "recipe", *job, f"trainer.portable={on}") for on in ("false", "true")
        )
        yield name, f"{same:.0f} against {usual:.0f} tokens/s", f"{usual / same:.2f} x the time"


def prepare() -> Rows:
    """Tokenising WikiText-2's test file, repeated to 50 MB and to 500 MB."""
    text, first = fetch("wikitext2", "test.txt").read_bytes(), 0.0
    for megabytes in (50, 500):
        with tempfile.TemporaryDirectory() as folder:
            with open(path := Path(folder, "corpus.txt"), "wb") as file:
                file.writelines([text] * round(megabytes * 1e6 / len(text)))
            seconds, memory = measure("ours", "prepare", path, REPROTRAIN_CACHE=folder)
        first = first or seconds
        yield (
            f"{megabytes} MB",
            f"{seconds:.0f} CPU s in {memory / 1e6:.0f} MB",
            f"{seconds / first:.1f} x 50 MB",
        )


def stream() -> Rows:
    """The first step on large data, from the process's start; and a resume on a stream."""
    english, german = (
        fetch("multi30k", f"train.lc.norm.tok.{side}").read_bytes().splitlines()
        for side in ("en", "de")
    )
    texts = {
        "transformer_lm": ("txt", fetch("wikitext2", "test.txt").read_bytes()),
        "nmt_brnn": ("tsv", b"".join(b"%s\t%s\n" % p for p in zip(english, german, strict=True))),
    }
    for (recipe, (suffix, text)), files in itertools.product(texts.items(), (1, 100)):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
            (first := Path(folder, f"0.{suffix}")).write_bytes(text * round(50e6 / len(text)))
            for number in range(1, files):
                first.with_stem(str(number)).hardlink_to(first)
            seconds, peak = measure("large", "streamed", recipe, folder, REPROTRAIN_CACHE=cache)
        yield f"{recipe}, {50 * files:,} MB", f"{seconds:.1f} s in {peak / 1e6:.0f} MB", ""
    seconds, peak = measure("large", "billion")
    yield "10^9 examples by index", f"{seconds:.1f} s in {peak / 1e6:.0f} MB", ""
    early, late = measure("large", "resume")
    yield "a resume at step 100,000", f"{late * 1e3:.0f} ms", f"{late / early:.2f} x at step 100"


def memory() -> Rows:
    """The host's peak with 1 GB of weights and AdamW."""
    with tempfile.TemporaryDirectory() as folder:
        for stage in ("save", "resume and test"):
            yield stage, "", f"{measure('large', 'gigabyte', folder, stage):.2f} x the state"


def main(names: list[str]) -> None:
    every = (
        *(nmt, step, save, resume, witness, epochs, lm, fine_tune, lora),
        *(search, start, listing, portable, prepare, stream, memory),
    )
    known = {benchmark.__name__: benchmark for benchmark in every}
    if unknown := set(names) - known.keys():
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {' '.join(known)}.")
    for name in names or known:
        print(f"\n{name}: {known[name].__doc__}", flush=True)
        print(format_table(known[name]()), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
