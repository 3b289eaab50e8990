"""EWC as a part of the state: an anchor for each finished task, and the penalty that they make.

The Fisher information is a sum over many examples, so it too would follow the number of processes.
It is cut into fixed chunks, each with its own key, and added in the tree that gradients use.
The mathematics is in `ewc.py` and `fisher.py`.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from .. import slices
from ..config import Config
from ..data.datasets import Data
from ..data.loader import collate
from ..data.rounds import training_examples
from ..data.stream import Stream
from ..data.stream_batches import first_examples
from ..data.to_device import to_device
from ..determinism.flags import HALVES, autocast
from ..determinism.tree_sum import Gradients, TreeSum
from ..errors import ReprotrainError
from ..log import log
from ..losses.terms import has_nothing, terms_of
from ..losses.whole_batch import resolved
from ..model import weights
from ..optim.optimization import ONLY
from ..optim.optimizers import sparse_parameters
from ..processes.group import Group
from ..program.user_calls import overrides
from ..state.shard_merge import ForwardState
from ..state.state import Extension, State
from ..state.traces import Traces
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Encoded, Layout
from ..torch_private import is_out_of_memory
from . import ewc, fisher
from .rehearsal import sample_of

_CHUNK = 32  # examples in one leaf of the sum; fixed, so that no setting changes its bits
_ROUND = 16  # leaves between two looks for a signal


class Consolidation(Extension):
    name = "ewc"
    layout = Layout(own_file=True, immutable=True)
    title = "EWC terms"
    made_from_the_best = True

    def __init__(self) -> None:
        self.anchors: dict[str, ewc.Anchor] = {}  # by task

    def read(self, state: State) -> Encoded:
        return Encoded.named(ewc.to_tensors(self.anchors), list(self.anchors))

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        self.anchors = self._stored(checkpoint)

    def inherit(self, state: State, parent: Checkpoint) -> None:
        stored = self._stored(parent)
        for task, anchor in stored.items():
            taken = task in state.config.trainer.tasks
            self.anchors[f"{task}@{parent.fingerprint[:8]}" if taken else task] = anchor
        learned = parent.state["config"]["trainer"]["tasks"][: parent.progress()["task"] + 1]
        lost = [task for task in learned if task not in stored]
        if lost and state.config.trainer.ewc_lambda:
            log.warning(
                f"The parent holds no EWC terms for {', '.join(lost)}, so that is not protected. "
                "A run's folder has them for each task that it finished with an ewc_lambda "
                "above 0; an export or an earlier checkpoint does not."
            )

    def check(self, state: State) -> None:
        config = state.config.trainer
        named = weights.parameters(state.model).items()
        complex_ones = [name for name, p in named if p.is_complex() and p.requires_grad]
        if config.ewc_lambda and complex_ones:
            raise ReprotrainError(
                f"EWC needs real parameters, and '{complex_ones[0]}' is complex. Keep it as "
                "torch.view_as_real of itself, and call torch.view_as_complex in the forward pass."
            )
        if config.ewc_lambda and ONLY not in state.optimizations:
            raise ReprotrainError(
                "EWC needs one loss to take its Fisher information from, and several optimizers "
                "have one each. Set trainer.ewc_lambda=0, or use one optimizer."
            )
        wanted = config.ewc_lambda and config.ewc_fisher == "model"
        if wanted and not overrides(state.trainer, "distribution"):
            raise ReprotrainError(
                "trainer.ewc_fisher=model needs a trainer with distribution(model, batch)."
            )

    def penalty(self, state: State) -> Callable[[], SupportsFloat] | None:
        config = state.config.trainer
        if not config.ewc_lambda or not self.anchors:
            return None
        return ewc.Penalty(
            list(self.anchors.values()),
            weights.parameters(state.model),
            config.ewc_lambda,
            config.ewc_decay,
            sparse_parameters(state.model),
        ).apply

    def work_at_task_end(self, config: Config) -> str | None:
        return "Consolidating" if config.trainer.ewc_lambda else None

    def end_task(self, best: State, data: Data, group: Group) -> None:
        examples, count = training_examples(best, data), best.config.trainer.ewc_examples
        if isinstance(examples, Stream):
            assert count is not None
            examples = first_examples(examples, data, count)
        self.anchors[best.task_name] = _anchor(best, examples, group)

    def reopen_task(self, state: State) -> None:
        self.anchors.pop(state.task_name, None)

    def _stored(self, checkpoint: Checkpoint) -> dict[str, ewc.Anchor]:
        if not checkpoint.has(self.name):  # an export
            return {}
        return ewc.from_tensors(checkpoint.tree(self.name), checkpoint.tensors(self.name))


def _anchor(state: State, data: Any, group: Group) -> ewc.Anchor:
    """Return the mean of the squared per-example gradients, and the weights it was taken at."""
    named = {name: p for name, p in weights.parameters(state.model).items() if p.requires_grad}
    seed, task = state.config.seed, state.progress.task
    sample = sample_of(data, state.config.trainer.ewc_examples, "fisher", seed, task)
    sums = _summed_squares(state, [*named.values()], data, sample, group)
    anchor = ewc.Anchor({}, {})
    for (name, parameter), total in zip(named.items(), sums, strict=True):
        if not total.isfinite().all():
            raise ReprotrainError(
                f"The Fisher information of '{name}' is not finite in task {state.task_name}."
            )
        anchor.fisher[name] = (total / len(sample)).cpu().contiguous()
        anchor.optimal[name] = parameter.detach().to("cpu", copy=True)
    if not any(values.any() for values in anchor.fisher.values()):
        raise ReprotrainError(
            f"The Fisher information of task {state.task_name} is 0, so nothing is protected. "
            "It is taken on one example at a time, where a loss that compares examples is flat. "
            "Define distribution(model, batch), or set trainer.ewc_lambda=0."
        )
    return anchor


def _summed_squares(
    state: State, parameters: list[Any], data: Any, sample: list[int], group: Group
) -> list[Tensor]:
    chunks = [sample[at : at + _CHUNK] for at in range(0, len(sample), _CHUNK)]
    wide = [p.detach().to(torch.promote_types(p.dtype, torch.float32)) for p in parameters]

    def leaf(first: int, offset: int) -> Gradients:
        indices = chunks[first + offset]
        try:
            # Nothing is logged: under `vmap`, a value is no single number.
            with state.calling(f"fisher/{state.progress.task}", first + offset, logs=False):
                return _squares(state, forward_state, parameters, data, indices)
        except Exception as error:
            error.add_note(f"While consolidating task {state.task_name}: examples {indices}")
            raise
        finally:
            if traces is not None:
                traces.put_back()

    sums = Gradients()
    with state.in_eval_mode(with_weights=True) as forward_state, contextlib.ExitStack() as stack:
        traces = Traces(state) if state.functions else None
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False  # its RNNs have no backward pass in eval mode
        for first in range(0, len(chunks), _ROUND):
            # Slices of a square cannot be added elsewhere, so with those each process sees all.
            tree = TreeSum(
                Group() if slices.current() else group, min(_ROUND, len(chunks) - first), wide
            )
            tree.compute(functools.partial(leaf, first), None)
            sums.add(tree.finish())
            group.check_signal()
    return [sums.dense.get(index, torch.zeros_like(like)) for index, like in enumerate(wide)]


def _squares(
    state: State, forward_state: ForwardState, parameters: list[Any], data: Any, indices: list[int]
) -> Gradients:
    """Sum some examples' squared gradients: in one batch if possible, else in a loop."""
    loaded, empty = [], []  # for each example, its batch, and the losses that it has nothing for
    for index in indices:
        batch, counts = collate(state.trainer, data, [index])
        if not has_nothing(counts):
            loaded.append(to_device(batch, state.device))
            by_name = counts if isinstance(counts, dict) else {}
            empty.append([name for name, count in by_name.items() if not count])
    if loaded and not any(empty):
        scores = functools.partial(_scores, state, [])
        with slices.computing(holds_all=True):
            total = fisher.batched_squares(state.model, scores, loaded)
        forward_state.rewind()
        if total is not None:
            return total
    total = Gradients()
    for batch, skipped in zip(loaded, empty, strict=True):
        with slices.computing():
            fisher.squares(_scores(state, skipped, state.model, batch), parameters, total)
        forward_state.rewind()
    return total


def _scores(state: State, empty: list[str], model: nn.Module, batch: Any) -> list[Tensor]:
    """Return the scalars whose gradients are squared, leaving out the losses named in `empty`."""
    config, trainer = state.config.trainer, state.trainer

    def compute() -> list[Tensor]:
        is_empirical = config.ewc_fisher == "empirical"
        if not is_empirical and (distribution := trainer.distribution(model, batch)) is not None:
            return fisher.true_scores(distribution)
        terms = terms_of(resolved(trainer.loss(model, batch)))
        weighted = [config.loss_weights.get(k, 1.0) * v for k, v in terms.items() if k not in empty]
        return [torch.stack([term.reshape(()).to(state.device) for term in weighted]).sum()]

    try:
        return compute()  # in full precision, where small gradients survive
    except RuntimeError as error:
        if config.precision not in HALVES or is_out_of_memory(error):
            raise
    with autocast(config, state.device)():  # the loss mixes types, and relies on it
        return compute()
