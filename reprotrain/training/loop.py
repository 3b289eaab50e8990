"""The loop over one epoch. It computes, and yields events.

A replay that had a loop of its own would sooner or later compute something else than training did.
This one writes and prints nothing, so training, `replay` and `verify` all run it. Training hands
each event to its listeners. A replay stops iterating when it has come far enough.
"""

from collections.abc import Generator, Iterator

from ..program.user_calls import STOP_EPOCH
from ..storage import journal
from .loop_events import BetweenSteps, EpochBegan, Event, StepBegins, Stepped
from .stages import Stages
from .step import Step


def run_epoch(stages: Stages) -> Generator[Event, None, None]:
    """Take the state to the end of an epoch, from whichever phase a checkpoint left it in."""
    state, progress = stages.state, stages.state.progress
    state.reopen()
    if progress.phase == "closed":
        stages.begin_epoch()
    if progress.phase == "open":
        yield from _steps(stages)
        yield from stages.end_epoch()
    if progress.task_over(state.config):
        yield from stages.end_task()
    yield (closed := stages.close_epoch())
    closed.snapshot.parts.clear()  # or whoever keeps the event would keep this task's tensors


def _steps(stages: Stages) -> Iterator[Event]:
    """Train the steps that the open epoch has left, and validate where that is due."""
    state, progress, source = stages.state, stages.state.progress, stages.source()
    group, shards = stages.group_of_a_step, stages.shards
    steps = progress.steps_left(source.epoch_length(progress.data_pass), state.config)
    yield EpochBegan(None if steps is None else progress.epoch_steps + steps)
    if stages.validation_is_due():  # a kill may have come between a step and its validation
        yield from stages.validate()

    def is_stopped() -> bool:
        return stages.stopped_early or progress.was_stopped(by=STOP_EPOCH)

    step = Step(state, group, shards)
    with source.reading(steps, group, stages.workers, stages.watch_loading) as upcoming:
        for take in upcoming:  # a stream is read only at `take`, after a checkpoint may be made
            if is_stopped():
                break
            yield BetweenSteps()
            batch = take()
            yield StepBegins(batch.indices, batch.streamed)
            with state.sharing():
                loaded = batch.load()
            result = step(loaded)
            line = journal.line_of(result.record)
            progress.count_step(batch.after, line, result.meter)
            stages.call_hook("on_step_end", progress.step, result.meter.means)
            if "on_step_end" in stages.hooks and step.is_outdated():
                step = Step(state, group, shards)
            stages.stopped_early |= progress.was_stopped()
            yield Stepped(result, line)
            if stages.validation_is_due():
                yield from stages.validate()
    progress.cut = source.epoch_goes_on() and not is_stopped()
