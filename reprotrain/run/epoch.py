"""The trainer's iterator yields an `Epoch` for each epoch.

A loop that yields its live model lets the caller's code change the run, and every epoch that the
caller keeps turns out to hold the last weights. An `Epoch` is a record, and builds its own model.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from .. import slices
from ..rebuild.blueprint import header_of
from ..state.progress import EpochRecord
from ..storage.saver import write_checkpoint
from .history import History
from .open_run import Run


class Metrics(dict[str, float]):
    """A dict that cannot be changed."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An epoch's metrics are read-only. Copy them with dict(...).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Metrics, (dict(self),)


@dataclass(frozen=True)
class Epoch:
    """An immutable record of one epoch. It stays true however far training moves on."""

    index: int  # from 1, through all tasks; 0 is the untrained state
    step: int
    task: str
    metrics: Metrics  # means over the epoch; validation's are named "valid/..."
    fingerprint: str
    checkpoint: Path  # gone if retention has pruned it
    cached: bool  # read from the run folder, not trained just now
    is_main: bool  # true on one process of a parallel run: guard side effects with it
    _history: History = field(repr=False, compare=False)

    def model(self, *, replay: bool = False) -> nn.Module:
        """Build a separate model with this epoch's weights, in eval mode.

        If the checkpoint was pruned this raises, unless `replay` lets it train again
        from the nearest earlier one.
        """
        return self._history.model_at(self.step, replay)

    def optimizer(self, model: nn.Module, *, replay: bool = False) -> Any:
        """Build the optimizer, or the dict of them, with this epoch's state, for `model()`'s."""
        return self._history.optimizer_at(self.step, model, replay)


def epoch_of(run: Run, record: EpochRecord, is_main: bool, cached: bool) -> Epoch:
    return Epoch(
        index=record["index"],
        step=record["step"],
        task=record["task"],
        metrics=Metrics(record["metrics"]),
        fingerprint=record["fingerprint"],
        checkpoint=run.home.checkpoint_path(record["step"]),
        cached=cached,
        is_main=is_main,
        _history=run.history(run.home),
    )


def epoch_zero(run: Run, is_main: bool, writes: bool) -> Epoch:
    """Return the untrained state's record. It gets a checkpoint only once it is asked for."""
    path = run.folder.checkpoint_path(0)
    if writes and not path.exists():
        with slices.using(None), run.history().state_at(0) as untrained:  # this process is alone
            snapshot = untrained.complete(untrained.capture())
            snapshot.notes |= header_of(run.state.trainer)
            write_checkpoint(path, snapshot)
    task, fingerprint = run.state.config.trainer.tasks[0], run.manifest.initial_fingerprint
    record = EpochRecord(index=0, step=0, task=task, metrics={}, fingerprint=fingerprint)
    return epoch_of(run, record, is_main, cached=run.newest is not None)
