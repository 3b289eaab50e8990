"""One training step: a pure function of the state and the step's number."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from ..errors import ReprotrainError
from ..parts import optimizers, weights
from ..parts.determinism import autocast
from ..parts.digests import Sketch
from ..parts.ewc import Penalty
from ..parts.forward_state import Changes
from ..parts.meter import Meter, Reading
from ..parts.moving import to_device
from ..parts.team import Team
from ..parts.tree import Gradients, TreeSum
from ..storage.journal import Record
from . import losses
from .context import overrides
from .loader import Counts, Shard
from .state import State


class _Report(NamedTuple):
    """What the other processes learn of a shard, its gradient aside."""

    number: int
    indices: Sequence[int]
    terms: list[Reading]
    logged: list[Reading]
    changes: Changes


class Outcome(NamedTuple):
    record: Record  # the journal's line
    meter: Meter
    work: float  # in the trainer's unit


class Step:
    """Built for each epoch, since a hook may have changed what is trained."""

    def __init__(self, state: State, team: Team) -> None:
        self.state, self.team, self.trainer = state, team, state.trainer
        self.config = config = state.config.trainer
        self.parameters = state.parameters()
        self.sketch = Sketch(self.parameters)
        self.forward_state = state.forward_state()
        self.merges = bool(self.forward_state.entries) and (
            config.shards > 1 or self.forward_state.has_merges
        )
        self.autocast = autocast(config, state.device)
        self.moves = state.device.type != "cpu"
        stock = type(state.optimizer).__module__.startswith(("torch.", "reprotrain."))
        self.update_may_draw = overrides(self.trainer, "update") or not stock
        self.penalty = None
        if config.ewc_lambda and state.terms:
            self.penalty = Penalty(
                list(state.terms.values()),
                weights.parameters(state.model),
                config.ewc_lambda,
                config.ewc_decay,
                optimizers.sparse_parameters(state.model),
            )

    def __call__(self, shards: list[Shard]) -> Outcome:
        state, progress = self.state, self.state.progress
        # A shard's weight is its share of the whole batch, so the counts come first.
        messages = self.team.gather(
            (progress.journal_digest, [(s.counts, s.digest) for s in shards])
        )
        self._check_agreement([digest for digest, _ in messages])
        loaded = [pair for _, pairs in messages for pair in pairs]
        counts = [count for count, _ in loaded]

        reports = self._compute_gradients(shards, counts)
        terms, meter = Meter(), Meter()
        for report in reports:
            terms.add(report.terms)
            meter.add(report.logged)
        if reports and not progress.step:
            losses.check_weights(self.config, {n for report in reports for n, _, _ in report.terms})
        values = losses.with_total(terms.means(), self.config)
        if not math.isfinite(values["loss"]):
            bad = [r for r in reports if not all(math.isfinite(v) for _, v, n in r.terms if n)]
            raise self._not_finite(f"The loss is {values['loss']}", bad or reports)
        if self.merges:
            self.forward_state.merge([(len(report.indices), report.changes) for report in reports])

        rate = float(state.optimizer.param_groups[0]["lr"])
        norm = self._update(values, reports)
        whole = next(iter(terms.values()))[1] if terms else 0.0
        meter.add(state.context.take_readings())
        record = {
            "step": progress.step + 1,
            "epoch": progress.epoch,
            "batch": xxhash.xxh3_64_hexdigest("".join([digest for _, digest in loaded]).encode()),
            "loss": values["loss"],
            "grad_norm": norm,
            "lr": rate,
            "weights": self.sketch(),
        }
        if len(values) > 1 or meter:
            record["metrics"] = {k: v for k, v in values.items() if k != "loss"} | meter.means()
        if state.scale is not None:
            record["loss_scale"] = state.scale.scale
        meter.add((k, v, terms[k][1] if k in terms else whole) for k, v in values.items())
        unit = self.trainer.unit
        work = sum(c.get(unit, max(c.values())) if isinstance(c, dict) else c for c in counts)
        return Outcome(record, meter, work)

    def _compute_gradients(self, shards: list[Shard], counts: list[Counts]) -> list[_Report]:
        """Leave the whole batch's gradient on the parameters."""
        mine = {shard.number: shard for shard in shards if not losses.has_nothing(shard.counts)}
        reports: list[_Report] = []
        for parameter in self.parameters:
            parameter.grad = None
        if self.merges:
            self.forward_state.begin()

        def leaf(number: int) -> Gradients | None:
            if number not in mine:
                return None
            try:
                reports.append(self._compute_shard(mine[number], counts))
            except Exception as error:
                where = f"step {self.state.progress.step + 1}, shard {number}"
                error.add_note(f"In {where}: examples {_some(mine[number].indices)}")
                raise
            gradients = Gradients.of([parameter.grad for parameter in self.parameters])
            for parameter in self.parameters:
                parameter.grad = None
            return gradients

        tree = TreeSum(self.team, self.config.shards, self.parameters)
        gathered = tree.compute(leaf, reports)
        total = tree.finish()
        for index, parameter in enumerate(self.parameters):
            parameter.grad = total.get(index)
        return [report for part in gathered for report in part]

    def _compute_shard(self, shard: Shard, counts: list[Counts]) -> _Report:
        state, config = self.state, self.config
        batch = to_device(shard.batch, state.device) if self.moves else shard.batch
        state.context.examples = len(shard.indices)
        state.randomness.key("compute", state.progress.step * config.shards + shard.number)
        with self.autocast():
            terms = losses.terms_of(self.trainer.loss(state.model, batch))
        objective: Tensor | None = None
        for name, term in terms.items():
            if count := losses.count_of(shard.counts, name):  # a mean over nothing is NaN
                share = count / sum([losses.count_of(other, name) for other in counts])
                factor = share * config.loss_weights.get(name, 1.0)
                factor *= state.scale.scale if state.scale else 1.0
                if factor != 1:
                    term = term.to(torch.promote_types(term.dtype, torch.float32)) * factor
                objective = term if objective is None else objective + term
        if objective is not None and objective.requires_grad:
            objective.backward()
        readings = [(k, term.item(), losses.count_of(shard.counts, k)) for k, term in terms.items()]
        changes = self.forward_state.rewind() if self.merges else {}
        return _Report(
            shard.number, shard.indices, readings, state.context.take_readings(), changes
        )

    def _update(self, values: dict[str, float], reports: list[_Report]) -> float:
        """Unscale, add the EWC penalty to `values` and the gradients, clip, and step."""
        state, config = self.state, self.config
        gradients = optimizers.gradient_values(self.parameters)
        if reports and not gradients and not state.progress.step:
            raise ReprotrainError(
                "The loss does not depend on any trainable parameter. Is it detached?"
            )
        if state.scale is not None and gradients:
            torch._foreach_mul_(gradients, 1 / state.scale.scale)
        if self.penalty is not None:
            values["ewc"] = self.penalty.apply()
            values["loss"] += values["ewc"]
            gradients = optimizers.gradient_values(self.parameters)
        norm = optimizers.clip(gradients, config.clip_norm, config.clip_value)
        if math.isfinite(norm):
            if self.update_may_draw:
                state.randomness.key("update", state.progress.step)
            state.context.examples = 1
            optimizer = state.optimizer
            if type(optimizer) is optimizers.Adam and not (
                self.update_may_draw or optimizer.has_hooks()
            ):
                optimizer.update()
            else:
                self.trainer.update(state.model, optimizer)
        elif state.scale is None or state.scale.scale < 2**-14:
            raise self._not_finite(f"The gradient's norm is {norm}", reports)
        if state.scale is not None:
            state.scale.update(overflowed=not math.isfinite(norm))
        if state.interval == "step":  # after a skipped update too: the rate follows the step
            state.optimizer._opt_called = True  # type: ignore[attr-defined]
            state.scheduler.step()
        return norm

    def _check_agreement(self, digests: list[str]) -> None:
        if strays := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise ReprotrainError(
                f"After step {self.state.progress.step}, "
                f"the weights on process {strays[0]} differ from "
                "those on process 0. A hook or update() must do the same on every process."
            )

    def _not_finite(self, fault: str, reports: list[_Report]) -> ReprotrainError:
        step = self.state.progress.step + 1
        where = "; ".join(f"shard {r.number}, examples {_some(r.indices)}" for r in reports)
        return ReprotrainError(
            f"{fault} at step {step} ({where}). The checkpoints from before it are kept. "
            f"`python -m reprotrain replay RUN --step {step} --examples` shows the examples; "
            "a lower optimizer.lr or trainer.clip_norm often helps."
        )


def _some(indices: Sequence[int], most: int = 64) -> str:
    return ", ".join(map(str, indices[:most])) + ", ..." * (len(indices) > most)
