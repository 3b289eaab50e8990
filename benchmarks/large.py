"""Data and models that strain the memory."""

import itertools
import resource
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from reprotrain import Trainer
from reprotrain.cli.compose import compose
from reprotrain.run.session import driving
from reprotrain.training.loop_events import Stepped

from . import work


def _peak() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _first_steps(trainer: Trainer, count: int) -> list[float]:
    """Seconds from the process's start to the end of step 1, and its peak after `count` steps."""
    with driving(trainer) as driver:
        steps = (event for event in driver.all_events() if isinstance(event, Stepped))
        ends = [time.time() for _ in itertools.islice(steps, count)]
    return [ends[0] - psutil.Process().create_time(), _peak()]


def streamed(recipe: str, folder: str) -> list[float]:
    job = compose([f"+recipe={recipe}", "data=stream", f"data.train={folder}", "run.procs=1"])
    return _first_steps(job.trainer(), 20)


class Numbers:
    """An endless stream that saves its place."""

    def __init__(self) -> None:
        self.place = 0

    def state_dict(self) -> dict[str, int]:
        return {"place": self.place}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.place = state["place"]

    def __iter__(self) -> Iterator[Tensor]:
        while True:
            self.place += 1
            yield torch.tensor([self.place % 97 / 97])


class Billion:
    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor([index % 97 / 97])


class Line(Trainer):
    def build_model(self) -> nn.Module:
        return nn.Linear(1, 1)

    def train_data(self) -> Any:
        return Numbers() if self.config.trainer.steps_per_epoch else Billion()

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return nn.functional.mse_loss(model(batch), batch)


def billion() -> list[float]:
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    return _first_steps(Line(), 20)


def resume() -> list[float]:
    """Seconds to open a run at step 100 and at step 100,000, and make the next step."""
    times: dict[int, list[float]] = {100: [], 100_000: []}
    for turn, last in enumerate([*times] * 8):
        start = time.perf_counter()
        with driving(Line(run_dir=str(last), steps_per_epoch=10**6, batch_size=4)) as driver:
            for event in driver.events():
                if isinstance(event, Stepped) and driver.state.progress.step >= last:
                    break
            if turn < len(times):
                assert driver.checkpointer is not None
                driver.checkpointer.save_and_wait()
            else:
                times[last].append(time.perf_counter() - start)
    return [statistics.median(each) for each in times.values()]


class Gigabyte(Trainer):
    """Its first validation is the best, so the final test loads a checkpoint."""

    def build_model(self) -> nn.Module:
        return nn.Sequential(*(nn.Linear(4000, 4000, bias=False) for _ in range(16)))

    def train_data(self) -> Tensor:
        return torch.randn(3, 4000)

    def eval_data(self, split: str) -> Tensor:
        return torch.randn(1, 4000)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return nn.functional.mse_loss(model(batch), batch)

    def score(self, outputs: list[Any]) -> dict[str, float]:
        return {"loss": self.step}


def gigabyte(folder: str, stage: str) -> float:
    """The peak over that of the imports, as a multiple of the weights and their two moments."""
    torch.optim.AdamW([torch.zeros(1)])  # which imports more
    before = _peak()
    trainer = Gigabyte(run_dir=folder, epochs=2, batch_size=1, checkpoint_every=2)
    if stage == "save":
        next(iter(trainer))
    else:
        trainer.fit()
    return (_peak() - before) / (3 * 16 * 4000 * 4000 * 4)


if __name__ == "__main__":
    work.answer(globals())
