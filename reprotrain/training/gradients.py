"""A batch's gradient, the same on any number of processes.

Data-parallel training gives other bits on each number of processes: each has its own dropout
masks, takes its own mean, and the gradients are added in another order. Here a batch is always cut
into the same shards. Each has its own key and its share of the whole batch's count, and their
gradients are added in one fixed tree. A process is only a place where some of them are computed.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import slices
from ..data.loader import Shard
from ..data.to_device import Upload, copied
from ..determinism import products
from ..determinism.digests import WeightsDigest
from ..determinism.flags import autocast
from ..determinism.keys import generator_states, generators_restored, set_generator_states
from ..determinism.sums import Reading, added
from ..determinism.tree_sum import Gradients, TreeSum
from ..errors import ReprotrainError
from ..gpu.transfers import Later, ask_for, number_in
from ..losses import whole_batch
from ..losses.terms import count_of, terms_of, total_counts
from ..losses.whole_batch import Function, Rows, WholeBatch
from ..model import compiling, pruning
from ..processes.group import Group
from ..program.user_calls import Counts
from ..state.shard_merge import Changes, no_merge
from ..state.state import State
from ..state.traces import Traces
from .phases import Phase

_NO_CHANGES = Later[Changes](dict)
_LONE_EXAMPLE = (
    "trainer.shards has left this shard with one example, on which a layer such as BatchNorm "
    "cannot train. If that is the cause, use fewer shards, or drop the last batch in batches()."
)


@dataclass(slots=True)
class SharedBatch:
    """Holds this process's shards of a batch, and what all processes know of the whole."""

    mine: dict[int, Shard]  # by number, those that have anything to compute
    counts: list[Counts]  # of every shard that has examples, in order
    last: int | None  # the number of the last shard that has anything to compute
    digest: str


@dataclass(slots=True)
class ShardReport:
    """Holds what the other processes learn of a shard, its gradient aside."""

    number: int
    indices: Sequence[int]
    changes: Later[Changes]  # to buffers and registered state
    generators: dict[str, Any] | None  # as the last shard left them
    terms: Sequence[Reading] = ()
    logged: Sequence[Reading] = ()
    rows: Rows | None = None  # if the loss is a `WholeBatch`
    checks: Sequence[Later[None]] = ()  # each may refuse the step, so call them before an update


class Backward:
    """Computes a batch's gradient, shard by shard.

    With `repeatable`, `gradients` never changes the state, so a closure may call it again.
    Otherwise a step's only shard changes buffers in place, which spares a copy of them.
    """

    def __init__(self, state: State, group: Group, shards: int, repeatable: bool) -> None:
        self.state, self.group, self.parameters = state, group, state.parameters()
        self.config = config = state.config.trainer
        self.shards = shards  # of a step. Rehearsal may cut each of `trainer.shards` further
        self.size = products.typical_size(state.model)
        self.autocast = autocast(config, state.device)
        self.compiled: Callable[[], contextlib.AbstractContextManager[None]] = (
            compiling.Compiled(state.model).training if config.compile else contextlib.nullcontext
        )
        self.on_gpu = state.device.type != "cpu"
        self.forward_state = state.forward_state(with_weights=shards > 1)
        # Any other parameter that a forward pass changes shows in the digest. A GPU waits for that.
        self.digest = WeightsDigest(itertools.filterfalse(slices.is_sliced, self.parameters))
        self.mesh = slices.current()
        if self.mesh:
            self.mesh.passes.is_wary = True  # in an epoch's first step, as above
        self.is_watching = state.may_write_in_place if self.on_gpu else bool(state.functions)
        self.averages: dict[str, bool] = {}  # by buffer, what all processes have heard of its trial
        has_merges = any(callable(entry.merge) for entry in state.registry.values())
        is_put_aside = shards > 1 or has_merges or repeatable  # what a shard changes
        self.rewinds = bool(self.forward_state.entries) and is_put_aside

    def gradients(self, batch: SharedBatch, phase: Phase) -> list[ShardReport]:
        """Leave the whole batch's gradient on the parameters. Return every shard's report."""
        functions: list[Function] = []  # of this process's `WholeBatch`es
        self._clear_gradients()
        if self.rewinds:
            self.forward_state.begin()
        with phase.others_frozen() if phase.others else contextlib.nullcontext():
            if self.shards == 1:  # nothing to add, so the gradient may stay where it is
                return [self._shard(s, batch, phase, functions) for s in batch.mine.values()]
            before = self.digest() if self.is_watching else None
            self.is_watching &= not self.on_gpu
            with self._masks_applied_alike():
                reports = self._summed(batch, lambda s: self._shard(s, batch, phase, functions))
                if any(report.rows is not None for report in reports):
                    self.state.calls_loss_twice = True
                    self._second_pass(functions, reports, batch, phase)
            if before is not None and self.digest() != before:
                raise no_merge("parameter of some layer, model.LAYER.*")
            # Go on from the last shard's draws, as an optimizer's hook would in a plain loop.
            if reports and reports[-1].generators is not None:
                set_generator_states(reports[-1].generators, self.state.device)
            return reports

    def _masks_applied_alike(self) -> contextlib.AbstractContextManager[None]:
        if self.group.size == 1:
            return contextlib.nullcontext()
        return pruning.applied_alike(self.state.model, self.group.gather)

    def journal_digest(self) -> str:
        return (WeightsDigest(self.mesh.samples(self.parameters)) if self.mesh else self.digest)()

    def merge(self, batch: SharedBatch, phase: Phase, reports: list[ShardReport]) -> list[Reading]:
        """Take over the changes that the shards made to the state."""
        if not reports or not self.rewinds:
            self.forward_state.end()
            return []
        last, trial = reports[-1], functools.partial(self._is_average, batch, phase, reports)
        with self.state.calling("merge", examples=len(last.indices), keys="none") as logged:
            shards = [(len(report.indices), report.changes()) for report in reports]
            self.forward_state.merge(shards, trial)
        self.forward_state.end()
        return logged

    def _is_average(
        self, batch: SharedBatch, phase: Phase, reports: list[ShardReport], name: str
    ) -> bool:
        """Try a buffer out, on the first shard that has written to it. A no ends the run."""
        state = self.state
        shard = batch.mine.get(next(each.number for each in reports if name in each.changes()))

        def compute() -> None:
            assert shard is not None
            traces, fresh = Traces(state), shard._replace(batch=copied(shard.batch))
            with generators_restored(state.device), self._computing(fresh, phase):
                traces.put_back()

        if name not in self.averages:
            is_new = shard is not None and name not in state.moving_averages
            if is_new and self.forward_state.forgets(name, compute):
                state.moving_averages.add(name)
            self.averages[name] = any(self.group.gather(name in state.moving_averages))
        return self.averages[name]

    def _summed(
        self, batch: SharedBatch, compute: Callable[[Shard], ShardReport]
    ) -> list[ShardReport]:
        """Compute this process's shards, and add all processes' gradients in the fixed tree."""
        reports: list[ShardReport] = []

        def leaf(number: int) -> Gradients | None:
            if number not in batch.mine:
                return None
            reports.append(compute(batch.mine[number]))
            gradients = Gradients.of([parameter.grad for parameter in self.parameters])
            self._clear_gradients()
            return gradients

        tree = TreeSum(self.group, self.shards, self.parameters)
        by_process = tree.compute(leaf, reports)
        total = tree.finish()
        for index, parameter in enumerate(self.parameters):
            parameter.grad = total.get(index)
        if self.mesh:
            self.mesh.passes.finish_gradient(self.shards)
        return sorted(itertools.chain(*by_process), key=lambda report: report.number)

    def _shard(
        self, shard: Shard, batch: SharedBatch, phase: Phase, functions: list[Function]
    ) -> ShardReport:
        """Run one shard forward and backward. Of several, a `WholeBatch` only gives its rows."""
        rows, terms = None, []
        with self._computing(shard, phase) as (loss, logged):
            if not isinstance(loss, WholeBatch):
                terms = self._backward(loss, shard.counts, batch, phase)
            elif self.shards == 1:
                terms, own = self._apply(loss.function, loss.tensors, batch, phase)
                logged += own
            else:
                rows = whole_batch.rows_of(loss, len(shard.indices))
                functions.append(loss.function)
        return self._report(shard, batch, terms=terms, logged=logged, rows=rows)

    @contextlib.contextmanager
    def _computing(self, shard: Shard, phase: Phase) -> Iterator[tuple[Any, list[Reading]]]:
        """Call `loss`. The backward pass belongs inside, under the same key."""
        state, examples = self.state, len(shard.indices)
        key = state.progress.step * self.shards + shard.number
        named = [phase.name] if phase.name else []  # with several optimizers
        try:
            if self.on_gpu:
                ahead = shard.upload if shard.upload and not shard.upload.is_used else None
                inputs = (ahead or Upload(shard.batch, state.device)).arrived()
            else:  # `loss` may change its batch in place, and another call may need it
                inputs = copied(shard.batch) if named or phase.has_closure else shard.batch
            with (
                state.calling(
                    "compute", key, task=shard.task, examples=examples, variant=phase.key
                ) as logged,
                self.compiled(),
                products.in_pieces(self.size, examples),
                slices.computing(),
            ):
                with self.autocast():
                    loss = state.trainer.loss(state.model, inputs, *named)
                if self.mesh:
                    place = shard.number, self.shards, self.group.size > 1
                    passes = self.mesh.passes
                    passes.hand_gradients_to(functools.partial(passes.sums.add, *place))
                yield loss, logged
        except Exception as error:
            where = f"step {state.progress.step + 1}, {phase.name and phase.name + ', '}"
            error.add_note(f"In {where}shard {shard.number}: examples {some_of(shard.indices)}")
            if examples == 1 and self.shards > 1:
                error.add_note(_LONE_EXAMPLE)
            raise

    def _backward(self, loss: Any, own: Counts, batch: SharedBatch, phase: Phase) -> list[Reading]:
        """Differentiate a part of the batch's loss: each mean, by its share of the count."""
        terms, scale = terms_of(loss), phase.optimization.loss_scale
        objective: Tensor | None = None
        for name, term in terms.items():
            count = count_of(own, name)
            if not count:  # a mean over nothing is NaN
                continue
            share = count / added([count_of(counts, name) for counts in batch.counts])
            factor = share * self.config.loss_weights.get(name, 1.0)
            factor *= scale.scale if scale else 1.0
            if factor != 1:
                term = term.to(torch.promote_types(term.dtype, torch.float32)) * factor
            objective = term if objective is None else objective + term
        if objective is not None and objective.requires_grad:
            objective.backward()
        return [(name, number_in(t), count_of(own, name)) for name, t in terms.items()]

    def _report(self, shard: Shard, batch: SharedBatch, **found: Any) -> ShardReport:
        """Put a shard's changes to the state aside, and describe it for the other processes."""
        changes = self._put_aside()
        hands_over = self.group.size > 1 and shard.number == batch.last
        generators = generator_states(self.state.device) if hands_over else None
        return ShardReport(shard.number, shard.indices, changes, generators, **found)

    def _put_aside(self) -> Later[Changes]:
        """Undo what a shard has changed in the state, and return those changes."""
        return self.forward_state.put_aside(self.shards) if self.rewinds else _NO_CHANGES

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    # The rest is for a loss over the whole batch, which `losses/whole_batch.py` explains.

    def _second_pass(
        self, applied: list[Function], reports: list[ShardReport], batch: SharedBatch, phase: Phase
    ) -> None:
        """Differentiate the function on all rows, and pass each shard's rows' gradient back.

        The process with the first shard applies it, and its parameters count to that shard.
        """
        rows = {report.number: report.rows for report in reports if report.rows is not None}
        if len(rows) < len(reports):
            raise ReprotrainError(
                "loss() must return a WholeBatch for all of a step's shards, or none."
            )
        found: Any = None
        if reports[0].number in batch.mine:
            leaves = {number: whole_batch.as_leaves(each) for number, each in rows.items()}
            arguments = whole_batch.joined([*rows.values()], [*leaves.values()], self.state.device)
            terms, logged = self._apply(applied[0], arguments, batch, phase)
            checks = self._check(whole_batch.check_function, self._put_aside())
            gradients = {n: [leaf.grad for leaf in each] for n, each in leaves.items()}
            if self.group.size > 1:
                ask_for(g for each in gradients.values() for g in each if g is not None)
            found = terms, logged, checks, gradients
        [(reports[0].terms, logged, checks, wanted)] = filter(None, self.group.gather(found))
        reports[0].logged = [*reports[0].logged, *logged]

        def again(shard: Shard) -> ShardReport:
            with self._computing(shard, phase) as (loss, _):
                second = whole_batch.rows_of(loss, len(shard.indices))
                check = self._check(whole_batch.check_passes, rows[shard.number], second)
                whole_batch.pass_back(loss, wanted[shard.number])
            return self._report(shard, batch, checks=check)

        second = self._summed(batch, again)
        reports[0].checks = [*checks, *(check for report in second for check in report.checks)]
        reports[-1].generators = second[-1].generators

    def _check(self, check: Callable[..., None], *arguments: Any) -> list[Later[None]]:
        """Run a check now or, on a GPU, once the host has to wait anyway."""
        return [Later(functools.partial(check, *arguments), at_once=not self.on_gpu)]

    def _apply(
        self, function: Function, arguments: Sequence[Tensor], batch: SharedBatch, phase: Phase
    ) -> tuple[list[Reading], list[Reading]]:
        """Run a `WholeBatch`'s function both ways. Return its terms, and what it has logged."""
        key, variant = self.state.progress.step * self.shards, f"{phase.key}/whole"
        examples = max(len(argument) if argument.dim() else 1 for argument in arguments)
        with (
            self.state.calling("compute", key, examples=examples, variant=variant) as logged,
            slices.computing(),
        ):
            with self.autocast():
                loss = function(*arguments)
            return self._backward(loss, total_counts(batch.counts), batch, phase), logged


def some_of(indices: Sequence[int], most: int = 64) -> str:
    shown = ", ".join(map(str, indices[:most]))
    return f"{shown}, ..." if len(indices) > most else shown
