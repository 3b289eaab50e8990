"""Elastic weight consolidation: the penalty (lambda / 2) * sum(F * (theta - theta*)^2)."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ReprotrainError
from .weights import fits_in, grown


class Term(NamedTuple):
    """What one task consolidated, by parameter name, on the CPU."""

    fisher: dict[str, Tensor]
    optimal: dict[str, Tensor]


def to_tensors(terms: Mapping[str, Term]) -> dict[str, Tensor]:
    return {
        f"{kind}/{task}/{name}": tensor
        for task, term in terms.items()
        for kind, tensors in term._asdict().items()
        for name, tensor in tensors.items()
    }


def from_tensors(tasks: list[str], tensors: Mapping[str, Tensor]) -> dict[str, Term]:
    terms = {task: Term({}, {}) for task in tasks}
    for key in sorted(tensors):
        kind, task, name = key.split("/", 2)
        getattr(terms[task], kind)[name] = tensors[key]
    return terms


class Penalty:
    """The terms of any number of tasks as one quadratic, so that a step costs the same.

    sum_t F_t (x - x_t)^2 = A (x - m)^2 + c, where A = sum_t F_t and m = sum_t F_t x_t / A.
    With `decay` (online EWC), A = sum_t decay^age F_t, and m is the latest optimum.
    """

    def __init__(
        self,
        terms: list[Term],
        parameters: Mapping[str, Tensor],
        strength: float,
        decay: float | None,
    ) -> None:
        self.constant = 0.0
        self.pulls: list[tuple[Tensor, Tensor, Tensor]] = []  # parameter, lambda * A, m
        for name, parameter in parameters.items():
            if not any(name in term.fisher for term in terms):
                continue
            zero = torch.zeros(parameter.shape, dtype=torch.float64)
            total, centre, spread = zero, zero, zero
            for term in terms:
                total = total if decay is None else total * decay
                if name not in term.fisher:
                    continue
                if not fits_in(term.fisher[name], zero):
                    raise ReprotrainError(f"'{name}' is smaller than when it was consolidated.")
                # Rows that a later task added have no Fisher here, and so are free.
                fisher, optimal = grown(term.fisher[name], zero), grown(term.optimal[name], zero)
                if decay is None:  # a weighted mean and variance, one term at a time
                    share = torch.where(fisher > 0, fisher / (total + fisher), 0.0)
                    spread = spread + total * share * (optimal - centre) ** 2
                    centre = centre + share * (optimal - centre)
                else:
                    centre = grown(term.optimal[name], centre)
                total = total + fisher
            self.constant += strength / 2 * float(spread.sum())
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            stiffness, anchor = (t.to(parameter.device, dtype) for t in (strength * total, centre))
            self.pulls.append((parameter, stiffness, anchor))

    @torch.no_grad()
    def apply(self, sparse: set[Tensor]) -> float:
        """Add the penalty's gradient to each parameter's, and return its value."""
        values = []
        for parameter, stiffness, anchor in self.pulls:
            distance = parameter - anchor
            pull = stiffness * distance
            values.append(torch.dot(pull.reshape(-1), distance.reshape(-1)).double())
            if not parameter.requires_grad:
                continue
            gradient, pull = parameter.grad, pull.to(parameter.dtype)
            if parameter in sparse if gradient is None else gradient.is_sparse:
                rows = pull.flatten(1).abs().amax(1).nonzero().T
                pull = torch.sparse_coo_tensor(
                    rows, pull[rows[0]], pull.shape, is_coalesced=True, check_invariants=False
                )
                parameter.grad = pull if gradient is None else (gradient + pull).coalesce()
            else:
                parameter.grad = pull if gradient is None else gradient.add_(pull)
        return self.constant + (sum(torch.stack(values).tolist()) / 2 if values else 0.0)
