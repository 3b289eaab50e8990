"""The loop over one epoch. It computes, and yields events.

A replay that had a loop of its own would sooner or later compute something else than training did.
This one writes and prints nothing, so training, `replay` and `verify` all run it. Training hands
each event to its listeners. A replay stops iterating when it has come far enough.
"""

from collections.abc import Generator, Iterator

from ..storage import journal
from .events import BetweenSteps, EpochBegan, Event, StepBegins, Stepped
from .loader import Loader
from .stages import Stages
from .step import Step
from .surroundings import watch_loading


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
    yield stages.close_epoch()


def _steps(stages: Stages) -> Iterator[Event]:
    state, progress, group = stages.state, stages.state.progress, stages.group
    length = stages.source.epoch_length(progress.data_pass)
    steps = progress.steps_left(length, state.config)
    yield EpochBegan(progress.epoch_steps + steps)
    if stages.validation_is_due():  # a kill may have come between a step and its validation
        yield from stages.validate()

    data = stages.data.get(progress.task, "train")
    own_shards = group.share(state.config.trainer.shards)
    loader = Loader(state.trainer, progress.counters(), data, own_shards)
    step = Step(state, group)
    batches = stages.source.batches(progress.position, steps)
    is_stale = watch_loading(state.trainer, stages.data) if stages.workers else bool
    with loader.reading(batches, stages.workers, is_stale) as upcoming:
        for batch, load_shards in upcoming:
            if stages.stopped_early:
                break
            yield BetweenSteps()
            yield StepBegins(batch.indices)
            stages.begin_step()
            result = step(load_shards())
            line = journal.line_of(result.record)
            progress.count_step(batch.after, line, result.meter)
            stages.end_step(result)
            if stages.may_change_layers and step.is_outdated():
                step = Step(state, group)
            yield Stepped(result, line)
            if stages.validation_is_due():
                yield from stages.validate()
    progress.cut = progress.epoch_steps < length and not stages.stopped_early
