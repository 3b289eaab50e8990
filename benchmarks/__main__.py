"""Run each contender in a fresh process, in turn, and print the ratios. bench.json gets all."""

import itertools
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from reprotrain.recipes.text.sources import fetch

from reprotrain.tables import format_table

from . import work
from .measuring import (
    OUR_MALLOC,
    TAKEN,
    Rows,
    compared,
    contender,
    in_turn,
    measure,
    ratio,
    timed,
)

NMT = "+experiment=opennmt_multi30k"
WAYS = "run.procs=2", "trainer.shards=1 trainer.threads=2"  # of using two cores
SHORT_TURNS = 15  # for work of a few seconds, which a host's moods hit hardest
PEER_EPOCHS = 3  # in which OpenNMT-py reaches BLEU 35
NMT_STEPS = 3, 18  # the warm-up, and all
# Each weight of a matrix costs 6 operations a token: 3.0M of them in the encoder, which reads
# 1.05 source tokens for each target token, and 15.1M in the decoder and its softmax.
NMT_OPERATIONS = 6 * (1.05 * 3.0e6 + 15.1e6)


def _multi30k(split: str = "train") -> Path:
    english, _ = (fetch("multi30k", f"{split}.lc.norm.tok.{side}") for side in ("en", "de"))
    return Path(english).with_suffix("")


def nmt() -> Rows:
    """Training OpenNMT-py's brnn model on Multi30k."""
    peer, one, two = "OpenNMT-py, 2 threads", "reprotrain, 1 process", "reprotrain, 2 processes"
    large = "a large product"
    rates = in_turn(
        {
            peer: contender("opennmt", "train", _multi30k(), *NMT_STEPS, **OUR_MALLOC),
            one: contender("ours", "recipe", *NMT_STEPS, NMT, "run.procs=1"),
            two: contender("ours", "recipe", *NMT_STEPS, NMT, "run.procs=2"),
            large: contender("ours", "product_rate"),
        }
    )
    products = [rate / 1e9 for rate in rates.pop(large)]
    yield from compared(rates, "{:.0f}", "tokens/s", peer)
    yield "2 processes over 1", "", ratio(rates[two], rates[one])
    ours = [rate * NMT_OPERATIONS / 1e9 for rate in rates[two]]
    yield from compared({large: products, two: ours}, "{:.0f}", "GFLOP/s", large)


def bleu() -> Rows:
    """The wall time on Multi30k until a validation has BLEU 35. Each contender has one turn."""
    data = _multi30k(), _multi30k("val")
    theirs = measure("opennmt", "scores", *data, PEER_EPOCHS, **OUR_MALLOC)
    ours, test = measure("ours", "scores", "+recipe=nmt_brnn", "data=multi30k")
    ends = {}  # the first score of 35, or else the last
    for name, curve in (("OpenNMT-py", theirs), ("reprotrain", ours)):
        ends[name] = score, seconds = next((each for each in curve if each[0] >= 35), curve[-1])
        times = f"{ends['OpenNMT-py'][1] / seconds:.2f} x" if score >= 35 else "not reached"
        yield name, f"BLEU {score:.1f} in {seconds:.0f} s", times
        yield "by epoch", " ".join(f"{score:.1f}" for score, _ in curve), ""
    yield "to its end", f"test BLEU {test:.1f} in {ours[-1][1]:.0f} s", ""


def step() -> Rows:
    """A step of a 40K-parameter model, with fused AdamW."""
    names = "a bare loop", "Ignite", "Hugging Face", "Lightning"
    contenders = {name: contender("peers", "step", name) for name in names}
    seconds = in_turn(contenders | {"reprotrain": contender("ours", "step")}, SHORT_TURNS)
    micros = {name: [1e6 * each for each in turns] for name, turns in seconds.items()}
    yield from compared(micros, "{:.0f}", "us", names[0])


def whole_run() -> Rows:
    """2,000 steps of that model with plain AdamW, with a run's start and end."""
    for kind in work.DATA_SETS:
        sides = {f"a whole bare run on a {kind}": "peers", "the same in reprotrain": "ours"}
        runs = {name: contender(side, "whole_run", kind) for name, side in sides.items()}
        yield from compared(in_turn(runs, SHORT_TURNS), "{:.2f}", "s", next(iter(sides)))


def cores() -> Rows:
    """A step of an MLP that is 1,024 wide, on batches of 256, with fused AdamW."""
    for count in (2, 1):
        sides = {f"a plain loop, cores: {count}": "peers", "a default subclass": "ours"}
        steps = {name: contender(side, "wide_step", count) for name, side in sides.items()}
        seconds = in_turn(steps, 9)
        millis = {name: [1e3 * each for each in turns] for name, turns in seconds.items()}
        yield from compared(millis, "{:.1f}", "ms", next(iter(sides)))


def save() -> Rows:
    """How long a save of 400 MB holds the loop."""
    names = "torch.save", "Lightning", "dcp.async_save", "Hugging Face"
    seconds = in_turn(
        {name: contender("peers", "save", name, **OUR_MALLOC) for name in names}
        | {"reprotrain": contender("ours", "save", **OUR_MALLOC)}
        | {"reprotrain, with the default malloc": contender("ours", "save")}
    )
    yield from compared(seconds, "{:.2f}", "s", names[0])


def resume() -> Rows:
    """Resuming in an epoch of a million examples and steps."""
    early, late = measure("ours", "resume")
    yield from compared({"early": early, "late": late}, "{:.3f}", "s", "early")


def inventory() -> Rows:
    """The inventory's share of each default recipe's run, and of one on a million Python rows."""
    for name in ("nmt_brnn", "transformer_lm", "textcat", "ranker", "tagger", "rows"):
        whole, spent, count = measure("ours", "inventory", name)
        yield name, f"{count} walks in {whole:.0f} s", f"{spent / whole:.2%}"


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
    plain, steps = "a plain loop, 2 threads", (20, 220)
    job = "ours", "recipe", *steps, "+recipe=transformer_lm", "data=tinyshakespeare"
    rates = in_turn(
        {plain: contender("ours", "plain_language_model", *steps)}
        | {way: contender(*job, *way.split()) for way in WAYS}
    )
    yield from compared(rates, "{:.0f}", "tokens/s", plain)


def fine_tune() -> Rows:
    """MiniLM on Banking77."""
    name, steps, peer = "sentence-transformers/all-MiniLM-L6-v2", (5, 45), "Hugging Face, 2 threads"
    job = "+recipe=textcat", "model=pretrained", f"model.name={name}", "data=banking77"
    with tempfile.NamedTemporaryFile() as file:
        measure("ours", "batches", file.name, steps[1], *job, HF_HUB_OFFLINE="0")
        rates = in_turn(
            {peer: contender("fine_tuning", "classifier", name, file.name, steps[0], **OUR_MALLOC)}
            | {way: contender("ours", "recipe", *steps, *job, *way.split()) for way in WAYS}
        )
    yield from compared(rates, "{:.0f}", "examples/s", peer)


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
    seconds = in_turn(
        {
            "OpenNMT-py": contender("opennmt", "translate", _multi30k(), source, **OUR_MALLOC),
            "reprotrain": contender("ours", "translate", source),
        }
    )
    yield from compared(seconds, "{:.1f}", "s", "reprotrain")


def start() -> Rows:
    """Commands that must not wait for torch."""
    codes = {
        "--help": 0,
        "inspect tests/released/stored/format-1-63c0f65/toy/killed": 0,
        "+recipe=nmt_brnn trainer.epoch=3": 2,
    }
    ours = partial(timed, "-m", "reprotrain")
    seconds = in_turn(
        {"import torch": partial(timed, "-c", "import torch")}
        | {line: partial(ours, *line.split(), exit_code=code) for line, code in codes.items()}
    )
    yield from compared(seconds, "{:.2f}", "s", "import torch")


def listing() -> Rows:
    """`list` on 1,000 copies of a recipe's run, less their checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        once = partial(timed, "-m", "reprotrain", cwd=Path(folder))
        once("+recipe=textcat", "trainer.max_steps=2", "run.dir=runs/0")
        for number in range(1, 1000):
            light = shutil.ignore_patterns("checkpoints")
            shutil.copytree(f"{folder}/runs/0", f"{folder}/runs/{number}", ignore=light)
        seconds = in_turn({"1,000 runs": partial(once, "list")})
        yield from compared(seconds, "{:.2f}", "s", "1,000 runs")


def portable() -> Rows:
    """The time of a step with trainer.portable, over that without."""
    jobs = {
        "nmt_brnn": (2, 12, "+recipe=nmt_brnn", "data=multi30k"),
        "transformer_lm": (5, 55, "+recipe=transformer_lm", "data=tinyshakespeare"),
    }
    for name, job in jobs.items():
        sides = "trainer.portable=false", "trainer.portable=true"
        rates = in_turn({side: contender("ours", "recipe", *job, side) for side in sides})
        yield name, "", ratio(*rates.values())


def universal() -> Rows:
    """The time of a step in universal arithmetic, over that in native."""
    shakespeare = "+recipe=transformer_lm", "data=tinyshakespeare"
    wide = "model.width=512 model.layers=2 model.max_len=128 trainer.batch_size=8".split()
    jobs = {
        "the reference NMT model": (1, 4, NMT),
        "transformer_lm, 512 wide": (2, 8, *shakespeare, *wide),
        "nmt_brnn": (1, 6, "+recipe=nmt_brnn", "data=multi30k"),
        "transformer_lm": (3, 28, *shakespeare),
        "textcat": (3, 33, "+recipe=textcat", "data=banking77"),
    }
    for name, job in jobs.items():
        yield name, "", ratio(*measure("ours", "arithmetics", *job))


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


def fsdp() -> Rows:
    """A transformer of 44M parameters on 4 shards. Memory is the peak above an idle process's."""

    def ours(width: int, procs: int) -> list[float]:
        """The second start resumes the first."""
        with tempfile.TemporaryDirectory() as folder:
            first, second = (measure("sliced", "ours", width, procs, folder, n) for n in (1, 2))
        return [max(first[0], second[0]), *first[1:]]

    def megabytes(*sizes: float) -> str:
        return ", ".join(f"{size / 1e6:.0f}" for size in sizes) + " MB"

    plain = 0.0
    for procs in (1, 2, 3, 4):
        (idle, *_), (peak, seconds, sent, in_steps) = ours(4, procs), ours(384, procs)
        plain = plain or peak - idle
        found = f"{megabytes(peak - idle)}, {seconds:.2f} s a step"
        yield f"run.procs={procs}", found, f"{(peak - idle) / plain:.2f} x one process"
        if procs > 1:
            said = megabytes(*measure("sliced", "formulas", procs))
            yield (
                "steps, test, sent",
                megabytes(in_steps - idle, peak - idle, sent),
                f"by formula {said}",
            )
            for name, malloc in ("", {}), (", unmapping", {"MALLOC_MMAP_THRESHOLD_": "65536"}):
                each = (measure("sliced", "stock", width, procs, **malloc) for width in (4, 384))
                (idle, _), (peak, seconds) = each
                yield f"stock FSDP2{name}", f"{megabytes(peak - idle)}, {seconds:.2f} s a step", ""


def rollouts() -> Rows:
    """An epoch of PPO on CartPole that is nearly all playing."""
    seconds = in_turn({f"run.procs={n}": contender("playing", "rounds", n) for n in (1, 2)}, 9)
    yield from compared(seconds, "{:.2f}", "s", "run.procs=2")


def buffer() -> Rows:
    """A step that samples from a replay buffer and adds to it; and a save of 68 MB in one."""
    sizes = {f"a step with {n:,}": contender("playing", "step", n) for n in (1_000, 1_000_000)}
    micros = {name: [1e6 * each for each in turns] for name, turns in in_turn(sizes).items()}
    yield from compared(micros, "{:.0f}", "us", "a step with 1,000")
    kinds = {
        f"a save of {kind}": contender("playing", "save", kind) for kind in ("tensors", "buffer")
    }
    yield from compared(in_turn(kinds), "{:.3f}", "s", "a save of tensors")


def main(names: list[str]) -> None:
    every = (
        *(nmt, bleu, step, whole_run, cores, save, resume, inventory, epochs, lm, fine_tune),
        *(lora, search, start, listing, portable, universal, prepare, stream, memory, fsdp),
        *(rollouts, buffer),
    )
    known = {benchmark.__name__: benchmark for benchmark in every}
    if unknown := set(names) - known.keys():
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {' '.join(known)}.")
    report = {}
    for name in names or known:
        print(f"\n{name}: {known[name].__doc__}", flush=True)
        TAKEN.clear()
        print(format_table(rows := list(known[name]())), flush=True)
        report[name] = {"rows": rows, "measurements": list(TAKEN)}
        Path("bench.json").write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
