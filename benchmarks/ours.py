"""Reprotrain's side of each benchmark."""

import contextlib
import functools
import itertools
import resource
import statistics
import time
import timeit
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from torch import Tensor, nn

import reprotrain
from reprotrain import Trainer, kernels
from reprotrain.cli.compose import compose
from reprotrain.cli.main import keep_freed_memory
from reprotrain.program.inventory import Inventory
from reprotrain.run.session import driving
from reprotrain.storage.journal import line_of
from reprotrain.training.loop_events import Stepped

from . import work


class Enough(Exception):
    pass


class Small(Trainer):
    def build_model(self) -> nn.Module:
        return work.small_model()

    def train_data(self) -> Any:
        return work.examples()

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return work.loss(model, batch)


def step() -> float:
    Small(batch_size=work.BATCH).fit()
    return work.seconds_a_step()


def whole_run(kind: str) -> float:
    class PlainAdamW(Small):
        def train_data(self) -> Any:
            return work.examples(kind=kind)

        def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
            return torch.optim.AdamW(model.parameters())

    return work.seconds_for(lambda: PlainAdamW(batch_size=work.BATCH).fit())


class Wide(Small):
    def build_model(self) -> nn.Module:
        return work.wide_model()

    def train_data(self) -> Any:
        return work.wide_examples()


def wide_step(cores: str) -> float:
    torch.set_num_threads(int(cores))
    Wide(batch_size=work.WIDE_BATCH).fit()
    return work.seconds_a_step(work.WIDE_WARM_UP)


class Large(Small):
    def build_model(self) -> nn.Module:
        return work.large_model()

    def on_step_end(self, model: nn.Module, metrics: Mapping[str, float]) -> None:
        time.sleep(1.5)  # saves come minutes apart, so none waits for the one before
        self.ended = time.perf_counter()

    def collate(self, examples: list[Any]) -> Any:
        if self.step and self.step % 2 == 0:
            self.held = [*getattr(self, "held", []), time.perf_counter() - self.ended]
        return super().collate(examples)


def save() -> float:
    """The median time from the end of a step that is saved to the start of the next."""
    trainer = Large(max_steps=7, checkpoint_every=2, keep_checkpoints=1)
    trainer.fit()
    return statistics.median(trainer.held)


class Million(Small):
    def train_data(self) -> Any:
        return torch.utils.data.TensorDataset(torch.zeros(10**6, 1), torch.zeros(10**6))

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if self.step:
            raise Enough
        return next(model.parameters()).sum()


def resume() -> list[list[float]]:
    """Seconds until the next step begins, from step 10 and from step 999,990, in seven turns.

    After step 1 the counters and the journal are written, not trained.
    """
    times: dict[int, list[float]] = {10: [], 999_990: []}
    for last in times:
        with driving(Million(run_dir=str(last), batch_size=1)) as driver:
            progress, checkpointer = driver.state.progress, driver.checkpointer
            assert checkpointer is not None
            next(event for event in driver.events() if isinstance(event, Stepped))
            record = {
                "epoch": 1,
                "batch": "0" * 16,
                "loss": 0.1**0.5,
                "grad_norm": 0.2**0.5,
                "lr": 0.001,
            }
            checkpointer.journal.append(
                b"".join(line_of({"step": n + 1, **record}) for n in range(1, last))
            )
            progress.step = progress.epoch_steps = progress.cursor = last
            progress.epoch = progress.task_epochs = progress.data_pass = 1
            progress.phase = "open"
            checkpointer.save_and_wait()
    for last in [*times] * 7:
        start = time.perf_counter()
        with contextlib.suppress(Enough):
            Million(run_dir=str(last), batch_size=1).fit()
        times[last].append(time.perf_counter() - start)
    return list(times.values())


class ManyRows(Small):
    def train_data(self) -> Any:
        return [{"text": f"row {n}", "label": n % 7} for n in range(10**6)]

    def collate(self, examples: list[Any]) -> Any:
        return torch.randn(len(examples), 64), torch.tensor([row["label"] for row in examples])


def inventory(recipe: str) -> list[float]:
    """Return the seconds of a default run and of its inventories, and the number of those."""
    spent, walk = [], Inventory.__init__

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        walk(*arguments)
        spent.append(time.perf_counter() - start)

    keep_freed_memory()
    start = time.perf_counter()
    with mock.patch.object(Inventory, "__init__", timed):
        if recipe == "rows":
            ManyRows(max_steps=2000, checkpoint_every=20).fit()
        else:
            compose([f"+recipe={recipe}"]).trainer().fit()
    return [time.perf_counter() - start, sum(spent), len(spent)]


class Tiny(Trainer):
    def build_model(self) -> nn.Module:
        return nn.Linear(4, 1)

    def train_data(self) -> Any:
        return torch.utils.data.TensorDataset(torch.randn(32, 4), torch.randn(32, 1))

    def eval_data(self, split: str) -> Any:
        return self.train_data()

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return nn.functional.mse_loss(model(batch[0]), batch[1])


def epochs(count: str) -> list[float]:
    """Seconds to train, bytes stored, and seconds to open again, for epochs of one step."""
    Tiny(run_dir="warm-up", quiet=True).fit()
    times = []
    for _ in range(2):
        start = time.perf_counter()
        Tiny(run_dir="run", epochs=int(count), quiet=True).fit()
        times.append(time.perf_counter() - start)
    size = sum(path.stat().st_size for path in Path("run").rglob("*") if path.is_file())
    return [times[0], size, times[1]]


def recipe(warm_up: str, steps: str, *overrides: str) -> float:
    """A recipe's tokens a second after the warm-up, as the command line runs it."""
    marks: list[tuple[float, float]] = []
    keep_freed_memory()
    with driving(compose(overrides).trainer()) as driver:
        stepped = (event for event in driver.all_events() if isinstance(event, Stepped))
        for event in itertools.islice(stepped, int(steps)):
            marks.append((time.perf_counter(), event.result.work))
    timed = marks[int(warm_up) - 1 :]
    return sum(tokens for _, tokens in timed[1:]) / (timed[-1][0] - timed[0][0])


def arithmetics(*job: str) -> list[list[float]]:
    """The rates in native and in universal arithmetic, on the same batches, in five turns."""
    kinds = [f"trainer.arithmetic={kind}" for kind in ("native", "universal")]
    turns = [[recipe(*job, kind) for kind in kinds] for _ in range(5)]
    return [list(rates) for rates in zip(*turns, strict=True)]


def batches(path: str, steps: str, *overrides: str) -> None:
    """Store a fine-tune's first batches, and its validation's, as `transformers` takes them."""

    def theirs(examples: list[Any]) -> dict[str, Tensor]:
        batch = trainer.collate(examples)
        if "labels" in batch.inputs:  # a language model's
            return dict(batch.inputs)
        return {**batch.inputs, "labels": batch.targets.argmax(1)}

    with driving(compose([*overrides, "run.procs=1"]).trainer()) as driver:
        trainer: Any = driver.state.trainer
        train, valid = trainer.train_data(), trainer.eval_data("valid")
        splits = {
            "train": (train, itertools.islice(trainer.batches(train, 1), int(steps))),
            "valid": (valid, trainer.eval_batches(valid)),
        }
        stored = {
            name: [theirs([data[index] for index in batch]) for batch in order]
            for name, (data, order) in splits.items()
        }
    torch.save(stored, path)


def lora(*overrides: str) -> list[float]:
    """The validation's perplexity, a checkpoint's bytes, and its adapters' with their moments."""
    keep_freed_memory()
    epoch = next(iter(compose(overrides).trainer()))
    size = sum(path.stat().st_size for path in epoch.checkpoint.iterdir())
    adapters = sum(p.nbytes for name, p in epoch.model().named_parameters() if "lora_" in name)
    return [epoch.metrics["valid/perplexity"], size, 3 * adapters]


def plain_language_model(warm_up: str, steps: str) -> float:
    """Tokens a second of the same model in a plain loop on two threads."""
    from reprotrain.recipes.transformer_lm.causal import CausalModel

    keep_freed_memory()
    torch.set_num_threads(2)
    config: Any = compose(["+recipe=transformer_lm", "data=tinyshakespeare"]).config
    model, stamps = CausalModel(68, config.model), []
    optimizer = work.optimizer(model.parameters())
    for tokens in torch.randint(68, (int(steps), 12, 64)):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(
            model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        )
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        stamps.append(time.perf_counter())
    return 12 * 63 * (int(steps) - int(warm_up)) / (stamps[-1] - stamps[int(warm_up) - 1])


def product_rate() -> float:
    """Operations a second in a large matrix product on two threads, by the quicker library."""
    torch.set_num_threads(2)
    a = torch.randn(2048, 2048)
    ways = functools.partial(torch.matmul, a, a), functools.partial(kernels.product, a, a)
    return 2 * 2048**3 / min(min(timeit.repeat(way, number=1)) for way in ways)


def scores(*overrides: str) -> tuple[list[tuple[float, float]], float]:
    """Each epoch's BLEU in validation, with the seconds since the start; and the test's BLEU."""
    keep_freed_memory()
    trainer, start = compose(overrides).trainer(), psutil.Process().create_time()
    found = [(epoch.metrics["valid/bleu"], time.time() - start) for epoch in trainer]
    return found, trainer.fit()["metrics"]["test"]["bleu"]


def translate(source: str) -> float:
    """Seconds for the file, with the untrained model, which never ends a sentence early."""
    keep_freed_memory()
    limits = ["search.max_ratio=0", f"search.max_extra={work.OUTPUT_TOKENS}", "run.procs=1"]
    trainer = compose(["+experiment=opennmt_multi30k", *limits]).trainer()
    trained = reprotrain.load(next(trainer.iter_train(initial=True)).checkpoint)
    start = time.perf_counter()
    outputs = trained.predict(Path(source).read_text().splitlines())
    seconds = time.perf_counter() - start
    assert statistics.fmean(len(line.split()) for line in outputs) > 0.99 * work.OUTPUT_TOKENS
    return seconds


def prepare(path: str) -> list[float]:
    """CPU seconds until a file's first batches are ready, and the peak of memory in bytes."""
    trainer: Any = compose(["+recipe=transformer_lm", f"data.train={path}"]).trainer()
    start = time.process_time()
    list(trainer.iter_train(only_cached=True))
    return [time.process_time() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]


if __name__ == "__main__":
    work.answer(globals())
