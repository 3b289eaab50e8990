"""One training step: a pure function of the state, the batch and the step's number.

A step is `gradients()`, then `update()`; with several optimizers, once for each of its phases. All
that it reports, and each decision in it, comes from values that every process has alike.
"""

import contextlib
import math
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from ..data.loader import Shard
from ..determinism.digests import WeightsDigest
from ..determinism.sums import Meter, Reading, added
from ..errors import ReprotrainError
from ..losses.terms import as_readings, check_weights, has_nothing, with_total, work_in
from ..optim.clipping import clip, gradient_values
from ..optim.optimization import ONLY
from ..optim.optimizers import giving_closure, is_plain
from ..processes.group import Group
from ..program.user_calls import overrides, scope_of
from ..state.state import State
from ..storage.journal import Record
from .gradients import Backward, ShardReport, SharedBatch, some_of
from .phases import Phase, Phases


@dataclass(slots=True)
class StepResult:
    record: Record  # for the journal
    meter: Meter
    work: float  # in the trainer's unit


@dataclass(slots=True)
class _Passed:
    """What a phase has found."""

    name: str
    values: dict[str, float]  # "loss", its terms, and the penalties
    terms: Meter  # with what each is a mean over
    norm: float
    names: set[str]  # of the terms, those that are means over nothing included


class Step:
    """Built for each epoch, since a hook may have changed what is trained."""

    def __init__(self, state: State, group: Group) -> None:
        self.state, self.group, self.trainer = state, group, state.trainer
        self.config = state.config.trainer
        self.parameters = state.parameters()
        self.phases = Phases(state, self.parameters)
        self.backward = Backward(state, group, bool(self.phases.with_closure))
        self.weights_digest = WeightsDigest(self.parameters)
        penalties = {part.name: part.penalty(state) for part in state.extensions}
        self.penalties = {name: add for name, add in penalties.items() if add is not None}
        # An update of the user's own has a key.
        are_plain = all(is_plain(each.optimizer) for each in state.optimizations.values())
        self.keys_update = overrides(self.trainer, "update") or not are_plain
        self.has_updated = False  # in the step under way

    def __call__(self, shards: list[Shard]) -> StepResult:
        """Make the step on this process's shards. The counters are the loop's to move."""
        batch, logged, rate = self.share(shards), list[Reading](), self.state.optimization.rate
        phases, self.has_updated = self.phases.of_this_step(), False
        passed = [self._pass(batch, phase, logged, phase is phases[-1]) for phase in phases]
        self.state.calls_loss_twice |= len(phases) > 1 and self.config.shards > 1
        whole = passed[0] if passed[0].name == ONLY else _combined(passed)
        if not self.state.progress.step and batch.last is not None:
            self._check_weights(passed)
        weights, meter = self.weights_digest(), Meter()  # the wait for one brings the other
        meter.add(logged)
        record = self._record(batch, whole, meter, weights, rate)
        meter.add(as_readings(whole.values, whole.terms))
        return StepResult(record, meter, work_in(batch.counts, self.trainer.unit))

    def is_outdated(self) -> bool:
        """Whether a hook has added or replaced a parameter."""
        return [*map(id, self.state.parameters())] != [*map(id, self.parameters)]

    def share(self, shards: list[Shard]) -> SharedBatch:
        """Exchange the counts, since a shard's weight is its share of the whole batch."""
        outline = [(shard.number, shard.counts, shard.digest) for shard in shards]
        inputs = scope_of(self.trainer).inputs
        messages = self.group.gather((self.state.progress.journal_digest, outline, inputs.unsent()))
        if self.group.size > 1:
            self._check_agreement([journal for journal, _, _ in messages])
            inputs.add(each for _, _, read in messages for each in read)
        every, last, digests = [], None, ""
        for _, theirs, _ in messages:
            for number, counts, digest in theirs:
                every.append(counts)
                last = last if has_nothing(counts) else number
                digests += digest
        return SharedBatch(shards, every, last, xxhash.xxh3_64_hexdigest(digests.encode()))

    def update(
        self, batch: SharedBatch, phase: Phase, reports: list[ShardReport], ends_step: bool
    ) -> tuple[_Passed, list[Reading]]:
        """Unscale, add the penalties, clip, and change the weights. Return what was logged too."""
        state, scale = self.state, phase.optimization.loss_scale
        keys = "all" if self.keys_update or not reports else "none"
        with state.calling("update", state.progress.step, keys=keys, variant=phase.key) as logged:
            passed = self._measure(phase, reports, must_have_some=bool(reports))
            self._check_loss(passed, reports)
            if math.isfinite(passed.norm):
                with self._closure_for(batch, phase):
                    self.trainer.update(state.model, phase.optimization.optimizer)
                self.has_updated = True
            elif scale is None or not scale.can_back_off:
                raise self._not_finite(f"The gradient's norm is {passed.norm}", reports)
            if scale is not None:
                scale.update(overflowed=not math.isfinite(passed.norm))
            if ends_step:
                self._end_step()
        return passed, logged

    def _end_step(self) -> None:
        """Under the last update's key, since a user's schedule may draw."""
        for extension in self.state.extensions if self.has_updated else ():
            extension.after_update(self.state)
        for optimization in self.state.optimizations.values():
            optimization.end_step()

    def _pass(
        self, batch: SharedBatch, phase: Phase, logged: list[Reading], ends_step: bool
    ) -> _Passed:
        """A closure's calls must all see the buffers alike, so they are changed afterwards."""
        with self.state.sharing():
            reports = self.backward.gradients(batch, phase)
        logged += [reading for report in reports for reading in report.logged]
        if not phase.has_closure:
            logged += self.backward.merge(reports)
        passed, in_update = self.update(batch, phase, reports, ends_step)
        logged += in_update
        if phase.has_closure:
            logged += self.backward.merge(reports)
        return passed

    def _measure(self, phase: Phase, reports: list[ShardReport], must_have_some: bool) -> _Passed:
        """Finish the gradient. Its norm is read first, since that wait brings the losses along."""
        gradients = gradient_values(phase.parameters)
        if must_have_some and not gradients and not self.state.progress.step:
            whose = f" of '{phase.name}'" if phase.name else ""
            raise ReprotrainError(
                f"The loss does not depend on any trainable parameter{whose}. Is it detached?"
            )
        if phase.optimization.loss_scale is not None:
            phase.optimization.loss_scale.unscale(gradients)
        if penalties := {name: add() for name, add in self.penalties.items()}:
            gradients = gradient_values(phase.parameters)  # more may have one now
        norm, terms = clip(gradients, self.config.clip_norm, self.config.clip_value), Meter()
        for report in reports:
            terms.add(report.terms)
            for check in report.checks:
                check()
        values = with_total(terms.means(), self.config)
        for name, penalty in penalties.items():
            values[name] = float(penalty)
            values["loss"] += values[name]
        return _Passed(phase.name, values, terms, norm, {n for r in reports for n, _, _ in r.terms})

    def _closure_for(
        self, batch: SharedBatch, phase: Phase
    ) -> contextlib.AbstractContextManager[None]:
        """Each call has the same keys, so a line search sees one function, dropout and all."""
        if not phase.has_closure:
            return _NOTHING

        @torch.enable_grad()
        def closure() -> Tensor:
            passed = self._measure(phase, self.backward.gradients(batch, phase), False)
            return torch.tensor(passed.values["loss"], dtype=torch.float64)

        return giving_closure(phase.optimization.optimizer, closure)

    def _check_weights(self, passed: list[_Passed]) -> None:
        """A name may belong to a phase that the first step does not have."""
        if {each.name for each in passed} == self.state.optimizations.keys():
            check_weights(self.config, {name for each in passed for name in each.names})

    def _check_loss(self, passed: _Passed, reports: list[ShardReport]) -> None:
        """Without the penalties, which only the gradient's norm judges."""
        loss = passed.values["loss"]
        if self.penalties:
            loss = with_total(passed.terms.means(), self.config)["loss"]
        if not math.isfinite(loss):
            finite = [all(math.isfinite(v) for _, v, n in r.terms if n) for r in reports]
            bad = [report for report, is_so in zip(reports, finite, strict=True) if not is_so]
            raise self._not_finite(f"The loss is {loss}", bad or reports)

    def _record(
        self, batch: SharedBatch, passed: _Passed, logged: Meter, weights: str, rate: float
    ) -> Record:
        values = passed.values
        record = {
            "step": self.state.progress.step + 1,
            "epoch": self.state.progress.epoch,
            "batch": batch.digest,
            "loss": values["loss"],
            "grad_norm": passed.norm,
            "lr": rate,
            "weights": weights,
        }
        if len(values) > 1 or logged:
            record["metrics"] = {k: v for k, v in values.items() if k != "loss"} | logged.means()
        if (scale := self.state.optimization.loss_scale) is not None:
            record["loss_scale"] = scale.scale
        return record

    def _check_agreement(self, journals: list[str]) -> None:
        if strays := [rank for rank, journal in enumerate(journals) if journal != journals[0]]:
            raise ReprotrainError(
                f"After step {self.state.progress.step}, the weights on process {strays[0]} differ "
                "from those on process 0. A hook or update() must do the same on every process."
            )

    def _not_finite(self, fault: str, reports: list[ShardReport]) -> ReprotrainError:
        step = self.state.progress.step + 1
        where = "; ".join(f"shard {r.number}, examples {some_of(r.indices)}" for r in reports)
        return ReprotrainError(
            f"{fault} at step {step} ({where}). The checkpoints from before it are kept. "
            f"`python -m reprotrain replay RUN --step {step} --examples` shows the examples; "
            "a lower optimizer.lr or trainer.clip_norm often helps."
        )


_NOTHING = contextlib.nullcontext()


def _combined(passed: list[_Passed]) -> _Passed:
    """Each optimizer's mean over its phases, as "critic" and "critic/term", and their sum."""
    means = Meter()
    for each in passed:
        for name, value in each.values.items():
            means.add([(each.name if name == "loss" else f"{each.name}/{name}", value, 1)])
    values, norms = means.means(), {each.name: each.norm for each in passed}
    total = added(values[name] for name in norms)
    # In an epoch's means, all of these weigh as much as the first phase's first term.
    first = Meter({"": next(iter(passed[0].terms.values()), (0.0, 0.0))})
    return _Passed(
        ONLY,
        {"loss": total} | values,
        first,
        math.sqrt(added(n * n for n in norms.values())),
        set(),
    )
