"""One training step: a pure function of the state, the batch and the step's number.

If processes decided by what each has seen, one would skip an overflowed step that another makes.
Here all that a step reports, and each decision in it, comes from values that all have alike.

A step computes the gradient (`gradients.py`), clips it and updates the weights. With several
optimizers it does so once for each of its phases (`phases.py`).
"""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from .. import slices
from ..data.loader import Shard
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
from .held import Untrained
from .phases import Phase, gets_closure, phases_of


@dataclass(slots=True)
class StepResult:
    record: Record  # for the journal
    meter: Meter
    work: float  # in the trainer's unit


@dataclass(slots=True)
class _Losses:
    """Holds the losses and the gradient's norm of one phase."""

    name: str
    values: dict[str, float]  # "loss", its terms, and the penalties
    terms: Meter  # with what each is a mean over
    norm: float
    names: set[str]  # of the terms, those that are means over nothing included


class Step:
    """Makes training steps. One is built for each epoch, as a hook may change what is trained."""

    def __init__(self, state: State, group: Group, shards: int) -> None:
        self.state, self.group, self.trainer = state, group, state.trainer
        self.config = state.config.trainer
        self.parameters = state.parameters()
        self.outline = _outline(self.parameters)
        optimizers = {name: each.optimizer for name, each in state.optimizations.items()}
        self.with_closure = {name for name, o in optimizers.items() if gets_closure(state, o)}
        self.backward = Backward(state, group, shards, repeatable=bool(self.with_closure))
        self.untrained = Untrained(state)
        penalties = {part.name: part.penalty(state) for part in state.extensions}
        self.penalties = {name: add for name, add in penalties.items() if add is not None}
        # The user's own `update` or optimizer may draw random numbers, so it needs a key.
        are_plain = all(map(is_plain, optimizers.values()))
        self.keys_update = overrides(self.trainer, "update") or not are_plain
        self.has_updated = False  # in the step under way

    def __call__(self, shards: list[Shard]) -> StepResult:
        """Make the step on this process's shards. The counters are the loop's to move."""
        batch, logged, lr = self._share(shards), list[Reading](), self.state.optimization.rate
        phases = phases_of(self.state, self.parameters, self.with_closure)
        self.has_updated = False
        found = [self._run_phase(batch, phase, logged, phase is phases[-1]) for phase in phases]
        self.state.calls_loss_twice |= len(phases) > 1 and self.backward.shards > 1
        # A loss's name may belong to a phase that the first step does not have.
        is_first = not self.state.progress.step and batch.last is not None
        if is_first and {phase.name for phase in phases} == self.state.optimizations.keys():
            check_weights(self.config, {name for each in found for name in each.names})

        whole = found[0] if found[0].name == ONLY else _combined(found)
        weights = self.backward.journal_digest()  # a GPU's wait for it brings `logged` too
        meter = Meter()
        meter.add(logged)
        record = self._record(batch, whole, meter, weights, lr)
        meter.add(as_readings(whole.values, whole.terms))
        return StepResult(record, meter, work_in(batch.counts, self.trainer.unit))

    def is_outdated(self) -> bool:
        """Tell whether a hook has added, replaced or resized a parameter."""
        return _outline(self.state.parameters()) != self.outline

    def _share(self, shards: list[Shard]) -> SharedBatch:
        """Exchange the counts, since a shard's weight is its share of the whole batch."""
        progress, inputs = self.state.progress, scope_of(self.trainer).inputs
        outline = [(shard.number, shard.counts, shard.digest) for shard in shards]
        messages = self.group.gather((progress.journal_digest, outline, inputs.unsent()))
        every, last, digests = [], None, ""
        for rank, (journal, _, read) in enumerate(messages):
            if journal != messages[0][0]:
                raise ReprotrainError(
                    f"After step {progress.step}, the weights on process {rank} differ from those "
                    "on process 0. A hook or update() must do the same on every process."
                )
            if self.group.size > 1:
                inputs.add(read)
        for number, counts, digest in sorted(each for _, theirs, _ in messages for each in theirs):
            every.append(counts)
            last = last if has_nothing(counts) else number
            digests += digest
        mine = {shard.number: shard for shard in shards if not has_nothing(shard.counts)}
        return SharedBatch(mine, every, last, xxhash.xxh3_64_hexdigest(digests.encode()))

    def _run_phase(
        self, batch: SharedBatch, phase: Phase, logged: list[Reading], is_last: bool
    ) -> _Losses:
        """Compute the gradient for one optimizer, and update. Add what is logged to `logged`."""
        state = self.state
        with state.sharing():
            reports = self.backward.gradients(batch, phase)
        self.untrained.check()
        logged += [reading for report in reports for reading in report.logged]
        if not phase.has_closure:
            logged += self.backward.merge(batch, phase, reports)
        keys = "all" if self.keys_update or not reports else "none"
        with state.calling("update", state.progress.step, keys=keys, variant=phase.key) as own:
            found = self._update(batch, phase, reports)
            if is_last:  # under the update's key, since a user's schedule may draw
                for extension in state.extensions if self.has_updated else ():
                    extension.after_update(state)
                for optimization in state.optimizations.values():
                    optimization.end_step()
        logged += own
        if phase.has_closure:  # only now, since all of its calls must see the same buffers
            logged += self.backward.merge(batch, phase, reports)
        return found

    def _update(self, batch: SharedBatch, phase: Phase, reports: list[ShardReport]) -> _Losses:
        """Change the weights, unless an fp16 gradient has overflowed."""
        optimizer, scale = phase.optimization.optimizer, phase.optimization.loss_scale

        def closure() -> Tensor:
            """Compute again under the same keys, so that a line search sees one function."""
            with torch.enable_grad():
                again = self._measure(phase, self.backward.gradients(batch, phase), False)
            return torch.tensor(again.values["loss"], dtype=torch.float64)

        found = self._measure(phase, reports, must_have_some=bool(reports))
        self._check_loss(found, reports)
        if math.isfinite(found.norm):
            given = giving_closure(optimizer, closure) if phase.has_closure else nullcontext()
            with given, slices.whole_results():
                self.trainer.update(self.state.model, optimizer)
            self.has_updated = True
        elif scale is None or not scale.can_back_off:
            raise self._not_finite(f"The gradient's norm is {found.norm}", reports)
        if scale is not None:
            scale.update(overflowed=not math.isfinite(found.norm))
        return found

    def _measure(self, phase: Phase, reports: list[ShardReport], must_have_some: bool) -> _Losses:
        """Unscale the gradient, add the penalties and clip. Return the losses and the norm."""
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
        # The norm is read first, since on a GPU that wait brings the losses along.
        norm, terms = clip(gradients, self.config.clip_norm, self.config.clip_value), Meter()
        for report in reports:
            terms.add(report.terms)
            for check in report.checks:
                check()
        values = with_total(terms.means(), self.config)
        for name, penalty in penalties.items():
            values[name] = float(penalty)
            values["loss"] += values[name]
        names = {name for report in reports for name, _, _ in report.terms}
        return _Losses(phase.name, values, terms, norm, names)

    def _check_loss(self, found: _Losses, reports: list[ShardReport]) -> None:
        """Refuse a loss that is not finite. Penalties are judged by the gradient's norm alone."""
        loss = found.values["loss"]
        if self.penalties:
            loss = with_total(found.terms.means(), self.config)["loss"]
        if not math.isfinite(loss):
            finite = [all(math.isfinite(v) for _, v, n in r.terms if n) for r in reports]
            bad = [report for report, is_so in zip(reports, finite, strict=True) if not is_so]
            raise self._not_finite(f"The loss is {loss}", bad or reports)

    def _record(
        self, batch: SharedBatch, found: _Losses, logged: Meter, weights: str, lr: float
    ) -> Record:
        """Return the step's line of the journal."""
        values = found.values
        record = {
            "step": self.state.progress.step + 1,
            "epoch": self.state.progress.epoch,
            "batch": batch.digest,
            "loss": values["loss"],
            "grad_norm": found.norm,
            "lr": lr,
            "weights": weights,
        }
        if len(values) > 1 or logged:
            record["metrics"] = {k: v for k, v in values.items() if k != "loss"} | logged.means()
        if (scale := self.state.optimization.loss_scale) is not None:
            record["loss_scale"] = scale.scale
        return record

    def _not_finite(self, fault: str, reports: list[ShardReport]) -> ReprotrainError:
        step = self.state.progress.step + 1
        where = "; ".join(f"shard {r.number}, examples {some_of(r.indices)}" for r in reports)
        return ReprotrainError(
            f"{fault} at step {step} ({where}). The checkpoints from before it are kept. "
            f"`python -m reprotrain replay RUN --step {step} --examples` shows the examples; "
            "a lower optimizer.lr or trainer.clip_norm often helps."
        )


def _outline(parameters: Iterable[Tensor]) -> list[tuple[int, torch.Size]]:
    return [(id(parameter), parameter.shape) for parameter in parameters]


def _combined(found: list[_Losses]) -> _Losses:
    """Join the phases' losses: each optimizer's mean, as "critic" and "critic/term", and a sum."""
    means = Meter()
    for each in found:
        for name, value in each.values.items():
            means.add([(each.name if name == "loss" else f"{each.name}/{name}", value, 1)])
    values, norms = means.means(), {each.name: each.norm for each in found}
    total = added(values[name] for name in norms)
    # In an epoch's means, all of these weigh as much as the first phase's first term.
    first = Meter({"": next(iter(found[0].terms.values()), (0.0, 0.0))})
    norm = math.sqrt(added(n * n for n in norms.values()))
    return _Losses(ONLY, {"loss": total} | values, first, norm, set())
