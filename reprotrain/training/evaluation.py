"""Evaluation, shared out between the processes, and leaving no trace in the state."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..errors import ReprotrainError
from ..parts.determinism import autocast
from ..parts.forward_state import ForwardState
from ..parts.meter import Meter
from ..parts.moving import to_device
from ..parts.team import Team
from . import losses
from .context import as_number, overrides
from .loader import collate
from .state import State

if TYPE_CHECKING:
    from ..trainer import Trainer

_ROUND = 4  # batches that a process evaluates between two looks for a signal


@contextlib.contextmanager
def untouched(state: State) -> Iterator[ForwardState]:
    """Put the model in eval mode, and afterwards all declared state back as it was."""
    forward_state = state.forward_state()
    forward_state.begin()
    training = state.model.training
    state.model.eval()
    try:
        yield forward_state
    finally:
        forward_state.rewind()
        state.model.train(training)


def evaluate(state: State, data: Any, team: Team) -> dict[str, float]:
    """Score a data set. Each batch sees the state as the evaluation began."""
    trainer, context = state.trainer, state.context
    precision = autocast(state.config.trainer, state.device)
    only_loss = not overrides(trainer, "eval_step")
    done: list[Any] = []
    with untouched(state) as forward_state, torch.no_grad():
        state.randomness.key("eval/batches")
        batches = list(trainer.eval_batches(data))
        for first in range(0, len(batches), _ROUND * team.size):
            mine = []
            for number in range(first, min(first + _ROUND * team.size, len(batches)))[
                team.rank :: team.size
            ]:
                state.randomness.key("eval", number)
                try:
                    batch, counts = collate(trainer, data, batches[number])
                    if only_loss and losses.has_nothing(counts):
                        continue
                    with precision():
                        output = trainer.eval_step(state.model, to_device(batch, state.device))
                except Exception as error:
                    error.add_note(f"While evaluating batch {number} at step {state.progress.step}")
                    raise
                # Copied, in case it is a view of state that is about to be put back.
                mine.append((number, _detached(output), counts, context.take_readings()))
                forward_state.rewind()
            done += sorted(
                (item for part in team.gather(mine) for item in part), key=lambda item: item[0]
            )
            team.check_signal()
        logged = Meter()
        for *_, readings in done:
            logged.add(readings)
        context.eval_counts = [counts for _, _, counts, _ in done]
        state.randomness.key("eval/score")
        scores = trainer.score([output for _, output, _, _ in done])
        logged.add(context.take_readings())
    if not isinstance(scores, Mapping):
        raise ReprotrainError(
            f"score() must return a dict of numbers, not a {type(scores).__name__}."
        )
    metrics = logged.means() | {name: as_number(value, name) for name, value in scores.items()}
    return with_derived(state, metrics)


def with_derived(state: State, metrics: dict[str, float]) -> dict[str, float]:
    derived = state.trainer.derived_metrics(metrics)
    metrics = metrics | {name: as_number(value, name) for name, value in derived.items()}
    return dict(sorted(metrics.items(), key=lambda item: item[0] != "loss"))


def mean_of(trainer: "Trainer", outputs: list[Any]) -> dict[str, float]:
    """The default score: the mean of each named output, weighted by the batches' counts."""
    meter = Meter()
    for output, count in zip(outputs, trainer._context.eval_counts, strict=True):
        if isinstance(output, list | tuple):
            raise ReprotrainError(
                "eval_step() returns more than means, so define score(outputs) too."
            )
        named = output if isinstance(output, Mapping) else {"loss": output}
        for name, value in named.items():
            own = not isinstance(count, dict) or name in count
            weight = losses.count_of(count, name) if own else next(iter(count.values()))
            meter.add([(name, as_number(value, name), weight)])
    if overrides(trainer, "eval_step"):
        return meter.means()
    return losses.with_total(meter.means(), trainer.config.trainer)


def _detached(output: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, output)
