"""`data` shows a run's data as it would be read. It makes no run folder."""

from collections.abc import Iterator

from ..data.datasets import Data
from ..data.summary import STREAMED, Described, shortened, splits_of, what_was_read
from ..determinism.flags import deterministic_mode
from ..program.user_calls import TrainerProtocol
from ..progress_bars import showing_progress
from ..run.identity import prepare_data


def describe(trainer: TrainerProtocol) -> str:
    data = Data(trainer)
    with deterministic_mode(trainer.config.trainer, trainer.device), showing_progress():
        _, described = prepare_data(trainer, data)
        return "\n".join([*what_was_read(data)] or _of_any_trainer(data, described))


def _of_any_trainer(data: Data, described: Described) -> Iterator[str]:
    tasks = range(len(data.trainer.config.trainer.tasks))
    sets = (examples for task in tasks for examples in splits_of(data, task).values())
    for (name, counts), examples in zip(described.items(), sets, strict=True):
        if counts.get(STREAMED):
            yield f"{name}: a stream"
        else:
            yield f"{name}: {counts['examples']:,} examples"
            yield f"  first example: {shortened(str(getattr(examples, 'show', str)(examples[0])))}"
