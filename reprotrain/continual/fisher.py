"""The diagonal Fisher information is the mean of the squared per-example gradients.

The common shortcut squares a batch's mean gradient. That follows the batch size, and is 0 where
the examples' gradients cancel, as they do at an optimum. Here each example's is squared first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution

from .. import slices
from ..determinism.tree_sum import Gradients
from ..torch_private import (
    buffer_table,
    is_out_of_memory,
    parameter_table,
    tree_flatten,
    tree_unflatten,
)

Scores = Callable[[nn.Module, Any], list[Tensor]]  # the scalars whose gradients are squared
_EXACT_OUTCOMES = 8
_VMAP_ELEMENTS = 1 << 24  # beyond this, writing out the gradients costs more than a loop


def true_scores(distribution: Distribution) -> list[Tensor]:
    """Return scalars whose squared gradients sum to E[(d log p(y))^2], y from the model.

    For one choice among few outcomes this is the expectation itself. For more, the terms
    sqrt(p) log p are added with random signs: the cross terms vanish in the mean, one
    backward pass does, and unlike a sampled label it misses no rare outcome.
    """
    if isinstance(distribution, Categorical):
        logp = distribution.logits.float()
    elif isinstance(distribution, Bernoulli):
        logits = distribution.logits.float()
        logp = nn.functional.logsigmoid(torch.stack([logits, -logits], -1))
    else:
        return [distribution.log_prob(distribution.sample()).sum()]
    terms = (logp.detach() / 2).exp() * logp.clamp(min=-1e4)
    if terms.numel() <= _EXACT_OUTCOMES:
        return list(terms.flatten())
    return [(terms * (torch.randint_like(terms, 2) * 2 - 1)).sum()]


def squares(scores: list[Tensor], parameters: Sequence[Tensor], total: Gradients) -> None:
    """Add one example's squared gradients to `total`."""

    def add(index: int, gradient: Tensor) -> None:
        gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        gradient = gradient if gradient.is_sparse else gradient.contiguous()
        if index not in total.dense:
            total.dense[index] = torch.zeros_like(gradient, layout=torch.strided)
        if gradient.is_sparse:
            total.dense[index].add_(gradient.coalesce() ** 2)
        else:
            total.dense[index].addcmul_(gradient, gradient)

    scores = [score for score in scores if score.requires_grad]
    for number, score in enumerate(scores, 1):
        if mesh := slices.current():
            mesh.passes.differentiate(score, parameters, number < len(scores), add)
            continue
        gradients = torch.autograd.grad(
            score, parameters, retain_graph=number < len(scores), allow_unused=True
        )
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                add(index, gradient)


class _Bound(nn.Module):
    def __init__(self, model: nn.Module, scores: Scores) -> None:
        super().__init__()
        self.model, self.scores = model, scores

    def forward(self, batch: Any) -> Tensor:
        return torch.stack(self.scores(self.model, batch))


def batched_squares(model: nn.Module, scores: Scores, batches: list[Any]) -> Gradients | None:
    """Sum the squares of one-example batches in one `vmap`, or return None if it cannot."""
    bound = _Bound(model, scores)
    learned = {name: p for name, p in bound.named_parameters() if p.requires_grad}
    if len(batches) * sum(p.numel() for p in learned.values()) > _VMAP_ELEMENTS:
        return None
    layout = tree_flatten(batches[0])[1]

    def example(parameters: dict[str, Tensor], leaves: list[Tensor]) -> Any:
        return torch.func.functional_call(bound, parameters, (tree_unflatten(leaves, layout),))

    tables = [*map(parameter_table, model.modules()), *map(buffer_table, model.modules())]
    slots = [(table, dict(table.items())) for table in tables]
    try:
        columns = zip(*(tree_flatten(batch)[0] for batch in batches), strict=True)
        stacked = [torch.stack(column) for column in columns]
        each = torch.func.vmap(torch.func.jacrev(example), (None, 0), randomness="different")
        gradients = each({name: p.detach() for name, p in learned.items()}, stacked).values()
    except (RuntimeError, TypeError, ValueError) as error:  # ragged batches, .item(), kernels
        # The loop rounds differently. Falling back on it here would make the bits depend on how
        # much memory happened to be free.
        if is_out_of_memory(error):
            raise
        return None
    finally:  # stand-ins stay in a module that the model holds twice, and in a rebound buffer
        for slot, parameters in slots:
            for name, parameter in parameters.items():
                slot[name] = parameter
    # Each is [examples, scores, ...].
    wide = (g.to(torch.promote_types(g.dtype, torch.float32)) for g in gradients)
    return Gradients.of([g.square().sum((0, 1)) for g in wide])
