"""The witness: what the program computes from a state, in a few digests.

No list of settings, sources and packages is ever complete, and neither is the saved state. So each
checkpoint also holds a little of what *follows* from it: a shard of the next batch, its loss and
gradient, and a batch of validation. A program that finds the same from the loaded checkpoint has
lost nothing, and changed nothing, that these depend on.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import TensorDataset

from ..determinism.contents import content_digest
from ..determinism.digests import WeightsDigest, digest
from ..optim.gradients import gradient_values
from ..parallel.group import Group
from ..program import code
from ..program.memory import Memory
from ..torch_private import is_out_of_memory
from . import carrying, evaluation
from .attributes import Attributes
from .data import Data
from .loader import Loader
from .sources import source_of
from .state import State
from .step import Step
from .surroundings import around_state, iterators_in_use, without_trace

Witness = dict[str, str]  # by what was digested, in words for a message
OF_VALIDATION = "validation's "  # begins the names of those that may hold a time
_FAILED = "next step"


class Witnessed(NamedTuple):
    witness: Witness  # empty if it cannot be made without changing the run
    may_have_hidden_state: bool  # computing the shard has changed something undeclared


def witness_of(state: State, data: Data) -> Witnessed:
    memory, found = around_state(state, data), Witness()
    if iterators_in_use(memory):
        return Witnessed(found, True)
    with without_trace(state, memory, state.part(Attributes).written()):
        caller = carrying.Caller(state.trainer)
        with _noting_errors(found, _FAILED):
            found |= _next_shard(state, data, memory, caller)
        has_changed = any(memory.changed())
        if has_changed and caller.calls > 1 and state.config.trainer.shards > 1:
            _refuse_carrying(state, data, memory, found)
        with _noting_errors(found, f"{OF_VALIDATION}outputs"):
            found |= _validation_batch(state, data, memory)
    return Witnessed(found, has_changed)


def hidden_state(state: State, data: Data) -> tuple[list[str], bool]:
    """Undeclared state that feeds back within a step, and whether it does so in the loading.

    Each process or worker would have its own copy of that. It shows if one shard is computed twice.
    """
    memory, first, second = around_state(state, data), Witness(), Witness()
    if iterators := iterators_in_use(memory):
        return iterators, True
    with without_trace(state, memory, state.part(Attributes).written()):
        with _noting_errors(first, _FAILED):
            first |= _next_shard(state, data, memory)
        if not (paths := _changed_in(memory)):
            return [], False
        with _noting_errors(second, _FAILED):
            second |= _next_shard(state, data, memory)
    if _FAILED in first:  # perhaps as no hook has run yet, so we cannot tell
        return paths, True
    return paths if first != second else [], first.get("next batch") != second.get("next batch")


def _refuse_carrying(state: State, data: Data, memory: Memory, usual: Witness) -> None:
    paths, forgetful = _changed_in(memory), Witness()
    memory.put_back()
    with _noting_errors(forgetful, _FAILED):
        forgetful |= _next_shard(state, data, memory, carrying.Caller(state.trainer, memory))
    if forgetful and _FAILED not in usual and forgetful != usual:
        raise carrying.refusal(paths)


def _changed_in(memory: Memory) -> list[str]:
    return [path for holder in memory.changed() for path in holder.paths_changed()]


def _next_shard(
    state: State, data: Data, memory: Memory, caller: carrying.Caller | None = None
) -> Witness:
    progress = state.progress
    examples, indices = source_of(state, data, for_a_check=True).trial()
    loader = Loader(state.trainer, progress.counters(), _Guarded.of(examples, memory), range(1))
    shards = loader.load(progress.step, indices)
    step = Step(state, Group(), repeatable=True)
    step.backward.trainer = caller or state.trainer
    batch, terms, gradients = step.share(shards), [], ""
    for phase in {phase.name: phase for phase in step.phases.of_this_step()}.values():
        reports = step.gradients(batch, phase)
        terms += [[(name, float(mean), n) for name, mean, n in r.terms] for r in reports]
        gradients += WeightsDigest(gradient_values(step.parameters))()
    return {
        "next batch": digest([indices, [shard.digest for shard in shards]]),
        "next loss": digest(terms),
        "next gradient": gradients,
    }


def _validation_batch(state: State, data: Data, memory: Memory) -> Witness:
    sets = (data.get(state.progress.task, split) for split in ("valid", "test"))
    examples = next((each for each in sets if each is not None), None)
    # A method that writes its predictions to a file must not overwrite them with one batch's.
    if examples is None or code.may_write_files(memory.functions, ["eval_step"]):
        return {}
    with evaluation.first_batch(state, examples, _Guarded.of(examples, memory)) as (output, score):
        found = {f"{OF_VALIDATION}outputs": content_digest(output)}
        if not code.may_write_files(memory.functions, ["score", "derived_metrics"]):
            with _noting_errors(found, f"{OF_VALIDATION}score"):
                found |= {OF_VALIDATION + name: digest(value) for name, value in score().items()}
    return found


@contextlib.contextmanager
def _noting_errors(found: Witness, name: str) -> Iterator[None]:
    """A score may need more than one batch, and a table by epoch may have no next row."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):  # which says nothing of the program
            found[name] = type(error).__name__


class _Guarded:
    """A data set whose examples join a memory, since `collate` may change them in place."""

    def __init__(self, examples: Any, memory: Memory) -> None:
        self.examples, self.memory = examples, memory

    @classmethod
    def of(cls, examples: Any, memory: Memory) -> Any:
        is_safe = type(examples) is TensorDataset or not memory.functions  # so it is a recipe
        return examples if is_safe else cls(examples, memory)

    def __getitem__(self, index: Any) -> Any:
        example = self.examples[index]
        self.memory.add({"an example": example})
        return example
