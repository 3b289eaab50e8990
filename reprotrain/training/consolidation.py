"""The end of a task: its Fisher information, and the scores of all tasks so far."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import order
from ..errors import ReprotrainError
from ..parts import fisher, weights
from ..parts.ewc import Term
from ..parts.moving import to_device
from ..parts.team import Team
from ..parts.tree import Gradients, TreeSum
from . import losses
from .context import overrides
from .data import Data
from .evaluation import evaluate, untouched
from .loader import collate
from .state import State

_CHUNK = 32  # examples in one leaf of the sum; fixed, so that no setting changes its bits
_ROUND = 16  # leaves between two looks for a signal


def consolidate(state: State, data: Any, team: Team) -> Term:
    """Return the mean of the squared per-example gradients, and the weights it was taken at."""
    config, trainer, task = state.config.trainer, state.trainer, state.progress.task
    named = {name: p for name, p in weights.parameters(state.model).items() if p.requires_grad}
    parameters = list(named.values())
    sample = order.permutation(len(data), "fisher", state.config.seed, task)[: config.ewc_examples]
    true_fisher = config.ewc_fisher != "empirical" and overrides(trainer, "distribution")
    if config.ewc_fisher == "model" and not true_fisher:
        raise ReprotrainError(
            "trainer.ewc_fisher=model needs a trainer with distribution(model, batch)."
        )

    def scores(model: nn.Module, batch: Any) -> list[Tensor]:
        if true_fisher and (distribution := trainer.distribution(model, batch)) is not None:
            return fisher.true_scores(distribution)
        terms = losses.terms_of(trainer.loss(model, batch))
        weighted = [config.loss_weights.get(k, 1.0) * v for k, v in terms.items() if k not in empty]
        return [torch.stack([term.reshape(()) for term in weighted]).sum()]

    def leaf(number: int) -> Gradients:
        state.randomness.key(f"fisher/{task}", first + number)
        indices = sample[(first + number) * _CHUNK :][:_CHUNK].tolist()
        loaded = [collate(trainer, data, [index]) for index in indices]
        loaded = [(to_device(b, state.device), n) for b, n in loaded if not losses.has_nothing(n)]
        empty.clear()
        total = None
        if loaded and all(not isinstance(n, dict) or all(n.values()) for _, n in loaded):
            total = fisher.batched_squares(state.model, scores, [batch for batch, _ in loaded])
            forward_state.rewind()
        if total is None:
            total = Gradients()
            for batch, counts in loaded:
                empty[:] = (
                    [k for k, n in counts.items() if not n] if isinstance(counts, dict) else []
                )
                fisher.squares(scores(state.model, batch), parameters, total)
                forward_state.rewind()
        return total

    empty: list[str] = []  # the loss terms that the example at hand has nothing for
    sums, chunks = Gradients(), -(-len(sample) // _CHUNK)
    wide = [p.detach().to(torch.promote_types(p.dtype, torch.float32)) for p in parameters]
    with untouched(state) as forward_state:
        torch.backends.cudnn.enabled = False  # its RNNs have no backward pass in eval mode
        try:
            for first in range(0, chunks, _ROUND):
                tree = TreeSum(team, min(_ROUND, chunks - first), wide)
                tree.compute(leaf, None)
                sums.add(tree.finish())
                team.check_signal()
        finally:
            torch.backends.cudnn.enabled = True
            state.context.readings.clear()

    term = Term({}, {})
    for index, (name, parameter) in enumerate(named.items()):
        total = sums.dense.get(index, torch.zeros_like(wide[index]))
        if not total.isfinite().all():
            raise ReprotrainError(
                f"The Fisher information of '{name}' is not finite in task {trainer.task}."
            )
        term.fisher[name] = (total / len(sample)).cpu().contiguous()
        term.optimal[name] = parameter.detach().to("cpu", copy=True)
    return term


def score_tasks(state: State, data: Data, team: Team) -> dict[str, dict[str, dict[str, float]]]:
    """Evaluate each task so far. Return the metrics by split and task."""
    row: dict[str, dict[str, dict[str, float]]] = {}
    for split in ("valid", "test"):
        for task, name in enumerate(state.config.trainer.tasks[: state.progress.task + 1]):
            if (examples := data.get(task, split)) is not None:
                with state.context.on_task(task):
                    row.setdefault(split, {})[name] = evaluate(state, examples, team)
    return row
