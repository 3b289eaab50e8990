"""One training step: a pure function of the state, the batch and the step's number.

Data-parallel training gives other bits on each number of processes: each has its own dropout
masks, takes its own mean, and the gradients are added in another order. Here a batch is always cut
into the same shards. Each has its own key and its share of the whole batch's count, and their
gradients are added in one fixed tree. A process is only a place where some of them are computed.

A step is `gradients()`, then `update()`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor

from ..determinism.digests import WeightsDigest
from ..determinism.flags import autocast
from ..determinism.keys import generator_states, set_generator_states
from ..determinism.sums import added
from ..errors import ReprotrainError
from ..optim.gradients import clip, gradient_values
from ..parallel.group import Group
from ..parallel.tree_sum import Gradients, TreeSum
from ..state.forward_state import Changes
from ..storage.journal import Record
from . import losses
from .loader import Shard, to_device
from .meter import Meter, Reading
from .protocol import overrides
from .scope import Counts
from .state import State

_LONE_EXAMPLE = (
    "trainer.shards has left this shard with one example, on which a layer such as BatchNorm "
    "cannot train. If that is the cause, use fewer shards, or drop the last batch in batches()."
)


@dataclass(slots=True)
class SharedBatch:
    """This process's shards of a batch, and what all processes know of the whole."""

    shards: list[Shard]
    counts: list[Counts]  # of every shard that has examples, in order
    last: int | None  # the number of the last shard that has anything to compute
    digest: str


@dataclass(slots=True)
class ShardReport:
    """What the other processes learn of a shard, its gradient aside."""

    number: int
    indices: Sequence[int]
    terms: list[Reading]
    logged: list[Reading]
    changes: Changes
    generators: dict[str, Any] | None  # as the last shard left them


@dataclass(slots=True)
class StepResult:
    record: Record  # for the journal
    meter: Meter
    work: float  # in the trainer's unit


class Step:
    """Built for each epoch, since a hook may have changed what is trained.

    With `repeatable`, `gradients` never changes the state, so it may be called again, as a closure
    would. Otherwise a step's only shard changes buffers in place, which spares a copy of them.
    """

    def __init__(self, state: State, group: Group, repeatable: bool = False) -> None:
        self.state, self.group, self.trainer = state, group, state.trainer
        self.config = config = state.config.trainer
        self.optimization = state.optimization
        self.parameters = state.parameters()
        self.weights_digest = WeightsDigest(self.parameters)
        self.autocast = autocast(config, state.device)
        self.on_gpu = state.device.type != "cpu"
        self.forward_state = state.forward_state()
        # Whether the shards' changes to the state need a rule, and whether they are put aside.
        self.merges = config.shards > 1 or self.forward_state.has_merges
        self.rewinds = bool(self.forward_state.entries) and (self.merges or repeatable)
        penalties = {part.name: part.penalty(state) for part in state.extensions}
        self.penalties = {name: add for name, add in penalties.items() if add is not None}
        # An update of the user's own has a key. Torch's optimizers and ours draw nothing.
        package = type(self.optimization.optimizer).__module__.partition(".")[0]
        self.keys_update = overrides(self.trainer, "update") or package not in (
            "torch",
            "reprotrain",
        )

    def __call__(self, shards: list[Shard]) -> StepResult:
        """Make the step on this process's shards. The counters are the loop's to move."""
        batch = self.share(shards)
        reports = self.gradients(batch)
        terms, meter = Meter(), Meter()
        for report in reports:
            terms.add(report.terms)
            meter.add(report.logged)
        values = self._checked_losses(terms, reports)
        if self.rewinds or self.group.size > 1:
            meter.add(self._merge(reports))
        rate = self.optimization.rate
        norm, penalties, logged = self.update(reports)
        meter.add(logged)
        for name, penalty in penalties.items():
            values[name] = penalty
            values["loss"] += penalty
        record = self._record(batch, values, meter, norm, rate)
        meter.add(losses.as_readings(values, terms))
        return StepResult(record, meter, losses.work_in(batch.counts, self.trainer.unit))

    def is_outdated(self) -> bool:
        """Whether a hook has added or replaced a parameter."""
        return [*map(id, self.state.parameters())] != [*map(id, self.parameters)]

    def share(self, shards: list[Shard]) -> SharedBatch:
        """Exchange the counts, since a shard's weight is its share of the whole batch."""
        outline = [(shard.number, shard.counts, shard.digest) for shard in shards]
        messages = self.group.gather((self.state.progress.journal_digest, outline))
        if self.group.size > 1:
            self._check_agreement([journal for journal, _ in messages])
        every, last, digests = [], None, ""
        for _, theirs in messages:
            for number, counts, digest in theirs:
                every.append(counts)
                last = last if losses.has_nothing(counts) else number
                digests += digest
        return SharedBatch(shards, every, last, xxhash.xxh3_64_hexdigest(digests.encode()))

    def gradients(self, batch: SharedBatch) -> list[ShardReport]:
        """Leave the whole batch's gradient on the parameters. Return every shard's report."""
        mine = {s.number: s for s in batch.shards if not losses.has_nothing(s.counts)}
        self._clear_gradients()
        if self.rewinds:
            self.forward_state.begin()
        if self.config.shards == 1:  # nothing to add, so the gradient may stay where it is
            return [self._backward(shard, batch) for shard in mine.values()]
        reports: list[ShardReport] = []

        def leaf(number: int) -> Gradients | None:
            if number not in mine:
                return None
            reports.append(self._backward(mine[number], batch))
            gradients = Gradients.of([parameter.grad for parameter in self.parameters])
            self._clear_gradients()
            return gradients

        tree = TreeSum(self.group, self.config.shards, self.parameters)
        by_process = tree.compute(leaf, reports)
        total = tree.finish()
        for index, parameter in enumerate(self.parameters):
            parameter.grad = total.get(index)
        return [report for each in by_process for report in each]

    def update(self, reports: list[ShardReport]) -> tuple[float, dict[str, float], list[Reading]]:
        """Unscale, add the penalties, clip, and change the weights.

        Return the gradient's norm, the penalties' values, and what was logged.
        """
        state, scale = self.state, self.optimization.loss_scale
        gradients = gradient_values(self.parameters)
        if reports and not gradients and not state.progress.step:
            raise ReprotrainError(
                "The loss does not depend on any trainable parameter. Is it detached?"
            )
        penalties = {}
        keys = "all" if self.keys_update or not reports else "none"
        with state.calling("update", state.progress.step, keys=keys) as logged:
            if scale is not None:
                scale.unscale(gradients)
            if self.penalties:
                penalties = {name: add() for name, add in self.penalties.items()}
                gradients = gradient_values(self.parameters)  # more may have one now
            norm = clip(gradients, self.config.clip_norm, self.config.clip_value)
            if math.isfinite(norm):
                self.trainer.update(state.model, self.optimization.optimizer)
                for extension in state.extensions:
                    extension.after_update(state)
            elif scale is None or not scale.can_back_off:
                raise self._not_finite(f"The gradient's norm is {norm}", reports)
            self.optimization.end_step(overflowed=not math.isfinite(norm))
        return norm, penalties, logged

    def _backward(self, shard: Shard, batch: SharedBatch) -> ShardReport:
        state = self.state
        key = state.progress.step * self.config.shards + shard.number
        try:
            inputs = to_device(shard.batch, state.device) if self.on_gpu else shard.batch
            with state.calling("compute", key, examples=len(shard.indices)) as logged:
                with self.autocast():
                    terms = losses.terms_of(self.trainer.loss(state.model, inputs))
                objective = self._objective(terms, shard.counts, batch.counts)
                if objective is not None and objective.requires_grad:
                    objective.backward()
        except Exception as error:
            where = f"step {state.progress.step + 1}, shard {shard.number}"
            error.add_note(f"In {where}: examples {_some(shard.indices)}")
            if len(shard.indices) == 1 and self.config.shards > 1:
                error.add_note(_LONE_EXAMPLE)
            raise
        values = [(k, term.item(), losses.count_of(shard.counts, k)) for k, term in terms.items()]
        changes = self.forward_state.rewind() if self.rewinds else {}
        hands_over = self.group.size > 1 and shard.number == batch.last
        generators = generator_states(state.device) if hands_over else None
        return ShardReport(shard.number, shard.indices, values, logged, changes, generators)

    def _objective(self, terms: losses.Terms, own: Counts, every: list[Counts]) -> Tensor | None:
        """A shard's part of the batch's loss: each of its means, by its share of the count."""
        scale = self.optimization.loss_scale
        objective: Tensor | None = None
        for name, term in terms.items():
            count = losses.count_of(own, name)
            if not count:  # a mean over nothing is NaN
                continue
            share = count / added([losses.count_of(counts, name) for counts in every])
            factor = share * self.config.loss_weights.get(name, 1.0)
            factor *= scale.scale if scale else 1.0
            if factor != 1:
                term = term.to(torch.promote_types(term.dtype, torch.float32)) * factor
            objective = term if objective is None else objective + term
        return objective

    def _merge(self, reports: list[ShardReport]) -> list[Reading]:
        """Take over what the shards left behind: the state that they changed, and the generators.

        A merge, an optimizer's hook or a schedule goes on from the last shard's draws, as it would
        in a plain loop. So the process that computed that shard has sent its generators along.
        """
        if not reports:
            return []
        last = reports[-1]
        if last.generators is not None:
            set_generator_states(last.generators, self.state.device)
        if not self.rewinds:
            return []
        with self.state.calling("merge", examples=len(last.indices), keys="none") as logged:
            if self.merges:
                self.forward_state.merge([(len(r.indices), r.changes) for r in reports])
            else:
                self.forward_state.apply(last.changes)
        return logged

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _checked_losses(self, terms: Meter, reports: list[ShardReport]) -> dict[str, float]:
        """Return the terms' means over the batch, with their total."""
        if reports and not self.state.progress.step:
            losses.check_weights(self.config, {n for report in reports for n, _, _ in report.terms})
        values = losses.with_total(terms.means(), self.config)
        if not math.isfinite(values["loss"]):
            bad = [r for r in reports if not all(math.isfinite(v) for _, v, n in r.terms if n)]
            raise self._not_finite(f"The loss is {values['loss']}", bad or reports)
        return values

    def _record(
        self, batch: SharedBatch, values: dict[str, float], logged: Meter, norm: float, rate: float
    ) -> Record:
        record = {
            "step": self.state.progress.step + 1,
            "epoch": self.state.progress.epoch,
            "batch": batch.digest,
            "loss": values["loss"],
            "grad_norm": norm,
            "lr": rate,
            "weights": self.weights_digest(),
        }
        if len(values) > 1 or logged:
            record["metrics"] = {k: v for k, v in values.items() if k != "loss"} | logged.means()
        if self.optimization.loss_scale is not None:
            record["loss_scale"] = self.optimization.loss_scale.scale
        return record

    def _check_agreement(self, journals: list[str]) -> None:
        if strays := [rank for rank, journal in enumerate(journals) if journal != journals[0]]:
            raise ReprotrainError(
                f"After step {self.state.progress.step}, the weights on process {strays[0]} differ "
                "from those on process 0. A hook or update() must do the same on every process."
            )

    def _not_finite(self, fault: str, reports: list[ShardReport]) -> ReprotrainError:
        step = self.state.progress.step + 1
        where = "; ".join(f"shard {r.number}, examples {_some(r.indices)}" for r in reports)
        return ReprotrainError(
            f"{fault} at step {step} ({where}). The checkpoints from before it are kept. "
            f"`python -m reprotrain replay RUN --step {step} --examples` shows the examples; "
            "a lower optimizer.lr or trainer.clip_norm often helps."
        )


def _some(indices: Sequence[int], most: int = 64) -> str:
    shown = ", ".join(map(str, indices[:most]))
    return f"{shown}, ..." if len(indices) > most else shown
