"""The end of a task: its Fisher information, and the scores of all tasks so far."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import order
from ..errors import ReprotrainError
from ..log import log
from ..parts import fisher, weights
from ..parts.determinism import autocast
from ..parts.ewc import Term
from ..parts.forward_state import ForwardState
from ..parts.moving import to_device
from ..parts.team import Team
from ..parts.tree import Gradients, TreeSum
from . import losses
from .data import Data
from .evaluation import evaluate, untouched
from .loader import collate
from .state import State

_CHUNK = 32  # examples in one leaf of the sum; fixed, so that no setting changes its bits
_ROUND = 16  # leaves between two looks for a signal


def consolidate(state: State, data: Any, team: Team) -> Term:
    """Return the mean of the squared per-example gradients, and the weights it was taken at."""
    config, task = state.config.trainer, state.progress.task
    named = {name: p for name, p in weights.parameters(state.model).items() if p.requires_grad}
    sample = order.permutation(len(data), "fisher", state.config.seed, task)[: config.ewc_examples]

    def leaf(number: int) -> Gradients:
        state.randomness.key(f"fisher/{task}", first + number)
        indices = sample[(first + number) * _CHUNK :][:_CHUNK].tolist()
        try:
            return _squares(state, forward_state, list(named.values()), data, indices)
        except Exception as error:
            error.add_note(f"While consolidating task {state.trainer.task}: examples {indices}")
            raise

    sums, chunks = Gradients(), -(-len(sample) // _CHUNK)
    wide = [p.detach().to(torch.promote_types(p.dtype, torch.float32)) for p in named.values()]
    with untouched(state) as forward_state:
        torch.backends.cudnn.enabled = False  # its RNNs have no backward pass in eval mode
        state.context.muted = True
        try:
            for first in range(0, chunks, _ROUND):
                tree = TreeSum(team, min(_ROUND, chunks - first), wide)
                tree.compute(leaf, None)
                sums.add(tree.finish())
                team.check_signal()
        finally:
            torch.backends.cudnn.enabled, state.context.muted = True, False

    term = Term({}, {})
    for index, (name, parameter) in enumerate(named.items()):
        total = sums.dense.get(index, torch.zeros_like(wide[index]))
        if not total.isfinite().all():
            raise ReprotrainError(
                f"The Fisher information of '{name}' is not finite in task {state.trainer.task}."
            )
        term.fisher[name] = (total / len(sample)).cpu().contiguous()
        term.optimal[name] = parameter.detach().to("cpu", copy=True)
    if not any(values.any() for values in term.fisher.values()):
        log.warning(
            f"The Fisher information of task {state.trainer.task} is 0, so nothing is protected. "
            "It is taken on one example at a time, where a loss that compares examples is flat."
        )
    return term


def _squares(
    state: State, forward_state: ForwardState, parameters: list[Any], data: Any, indices: list[int]
) -> Gradients:
    """The sum of some examples' squared gradients: in one batch if possible, else in a loop."""
    loaded = [collate(state.trainer, data, [index]) for index in indices]
    loaded = [(to_device(b, state.device), n) for b, n in loaded if not losses.has_nothing(n)]
    empty = [[k for k, n in c.items() if not n] if isinstance(c, dict) else [] for _, c in loaded]
    if loaded and not any(empty):
        scores = functools.partial(_scores, state, [])
        total = fisher.batched_squares(state.model, scores, [batch for batch, _ in loaded])
        forward_state.rewind()
        if total is not None:
            return total
    total = Gradients()
    for (batch, _), skipped in zip(loaded, empty, strict=True):
        fisher.squares(_scores(state, skipped, state.model, batch), parameters, total)
        forward_state.rewind()
    return total


def _scores(state: State, empty: list[str], model: nn.Module, batch: Any) -> list[Tensor]:
    """The scalars whose gradients are squared. The example has nothing for the losses `empty`."""
    config, trainer = state.config.trainer, state.trainer

    def compute() -> list[Tensor]:
        distribution = (
            None if config.ewc_fisher == "empirical" else trainer.distribution(model, batch)
        )
        if distribution is not None:
            return fisher.true_scores(distribution)
        terms = losses.terms_of(trainer.loss(model, batch))
        weighted = [config.loss_weights.get(k, 1.0) * v for k, v in terms.items() if k not in empty]
        return [torch.stack([term.reshape(()) for term in weighted]).sum()]

    try:
        return compute()  # in full precision, where small gradients survive
    except RuntimeError as error:
        if config.precision == "fp32" or fisher.is_out_of_memory(error):
            raise
    with autocast(config, state.device)():  # the loss mixes types, and relies on it
        return compute()


def score_tasks(state: State, data: Data, team: Team) -> dict[str, dict[str, dict[str, float]]]:
    """Evaluate each task so far. Return the metrics by split and task."""
    row: dict[str, dict[str, dict[str, float]]] = {}
    for split in ("valid", "test"):
        for task, name in enumerate(state.config.trainer.tasks[: state.progress.task + 1]):
            if (examples := data.get(task, split)) is not None:
                with state.context.on_task(task):
                    row.setdefault(split, {})[name] = evaluate(state, examples, team)
    return row
