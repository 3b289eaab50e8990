"""Evaluation is one pass over the data, in order, and leaves no trace in the state.

Validating more often usually changes a run, since it draws random numbers or moves a buffer. And a
distributed sampler pads the data, so some examples count twice. Here each batch has a key of its
own, every output is scored once, and all is put back afterwards. Processes share the batches only
while none changes anything. State that is carried from batch to batch makes each compute them all.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import slices
from ..data.datasets import Data
from ..data.loader import collate
from ..data.to_device import to_device
from ..determinism import products
from ..determinism.digests import WeightsDigest
from ..determinism.flags import autocast
from ..determinism.sums import Meter, Reading
from ..errors import ReprotrainError
from ..findings import Findings
from ..losses.terms import has_nothing, terms_of, with_total
from ..losses.whole_batch import resolved
from ..processes.group import Group
from ..program import hooks
from ..program.code import LOADING, SETS_STATE
from ..program.user_calls import Counts, TrainerProtocol, as_number, overrides, scope_of
from ..progress_bars import counting
from ..state.state import State
from ..state.traces import Traces
from ..torch_private import lacks_a_graph, tree_map_only

_ROUND = 4  # batches that a process evaluates between two looks for a signal


class NamedLosses(dict[str, Any]):
    """Marks the dict of losses that the default `eval_step` returns. A subclass may add to it."""

    def __init__(self, terms: Mapping[str, Any]) -> None:
        super().__init__(terms)
        self.names = list(terms)


class _Evaluated(NamedTuple):
    number: int
    output: Any
    counts: Counts
    logged: list[Reading]


_Compute = Callable[[int], _Evaluated | None]  # evaluates the batch of a number


class _NotShareable(Exception):
    """A batch has changed something that the next may read, or has failed."""


def evaluate(
    state: State,
    data: Data,
    split: str,
    group: Group,
    task: int | None = None,
    found: list[Findings] | None = None,
) -> dict[str, float]:
    """Score a split of a task, by default of the state's own. A recipe adds to `found`."""
    one_pass = functools.partial(_one_pass, state, data, split, group, task, found)
    names = state.functions.names([*LOADING, "loss", "eval_step"])
    if group.size > 1 and SETS_STATE not in names:
        with contextlib.suppress(_NotShareable):
            return one_pass(is_shared=True)
    try:
        return one_pass()
    except RuntimeError as error:
        if not lacks_a_graph(error):
            raise
    return one_pass(takes_derivatives=True)


def _one_pass(
    state: State,
    data: Data,
    split: str,
    group: Group,
    task: int | None,
    found: list[Findings] | None,
    is_shared: bool = False,
    takes_derivatives: bool = False,
) -> dict[str, float]:
    examples = data.get(state.progress.task if task is None else task, split)
    with (
        state.evaluating(),
        state.in_eval_mode() as declared,
        torch.set_grad_enabled(takes_derivatives),
        gradients_put_aside(parameters := state.parameters()),
    ):
        weights = WeightsDigest(p for p in parameters if not slices.is_sliced(p))
        traces, metrics = Traces(state), None
        before = weights() if is_shared else None
        size = products.typical_size(state.model)

        def compute(number: int) -> _Evaluated | None:
            count(number)
            with products.in_pieces(size, len(batches[number])):
                return _evaluate_batch(state, examples, batches[number], number, task)

        def has_changed() -> bool:
            has_gradient = any(parameter.grad is not None for parameter in parameters)
            has_left_some = traces.look() or bool(declared.rewind()) or has_gradient
            return has_left_some or weights() != before or has_other_hooks()

        try:
            with state.calling("eval/batches", task=task) as logged:
                batches = list(state.trainer.eval_batches(examples))[: data.most_eval_batches]
            with counting(f"scoring the {split} data", len(batches), "batches") as count:
                if is_shared:
                    with _keeping_hooks(hooks.Hooks(traces.before)) as has_other_hooks:
                        done = _shared(compute, len(batches), group, state, has_changed)
                else:
                    done = _in_order(compute, len(batches), group)
                    traces.look()
            logged += [reading for each in done for reading in each.logged]
            metrics = _score(state, done, logged, len(batches[-1]) if batches else 1, task)
            if found is not None and (look := getattr(state.trainer, "_reprotrain_findings", None)):
                with (
                    state.calling("eval/findings", task=task),
                    autocast(state.config.trainer, state.device)(),
                ):
                    scored = [examples[index] for each in done for index in batches[each.number]]
                    found.append(look(state.model, [each.output for each in done], scored))
        finally:
            traces.put_back(keeps_results=metrics is not None)
    return with_derived(state, metrics, task)


@contextlib.contextmanager
def _keeping_hooks(watched: hooks.Hooks) -> Iterator[Callable[[], bool]]:
    """Yield a test for changed hooks. Take new ones off again, and refuse if an old one is gone."""
    before = watched.present()
    try:
        yield lambda: watched.present() != before
    finally:
        watched.remove_since(before)
        if gone := watched.changed_since(before):
            raise ReprotrainError(
                f"An evaluation removes one of {gone[0]}, and each process has had its own. "
                f"{hooks.CURE} Or go on with run.procs=1."
            )


@contextlib.contextmanager
def gradients_put_aside(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """Hide the last step's gradient from the user's code, since a resumed run has none."""
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None
            with contextlib.suppress(RuntimeError):  # if a hook has given `.data` another shape
                parameter.grad = gradient


def _in_order(compute: _Compute, count: int, group: Group) -> list[_Evaluated]:
    done: list[_Evaluated] = []
    for first in range(0, count, _ROUND):
        done += filter(None, map(compute, range(count)[first : first + _ROUND]))
        group.wait_for_all()  # which is when a signal is heard of
        group.check_signal()
    return done


def _shared(
    compute: _Compute, count: int, group: Group, state: State, has_changed: Callable[[], bool]
) -> list[_Evaluated]:
    """Share the batches out. Each process looks for changes after its first, and after its last."""
    done, inputs = list[_Evaluated](), scope_of(state.trainer).inputs
    starts = [0, *range(group.size, count, _ROUND * group.size)]
    for first, end in zip(starts, [*starts[1:], count], strict=True):
        mine: list[_Evaluated | None] | None = None
        with contextlib.suppress(Exception):  # if it is no fault of the sharing, it comes again
            mine = [*map(compute, range(first + group.rank, end, group.size))]
        if (first == 0 or end == count) and has_changed():
            mine = None
        for theirs, read in group.gather((mine, inputs.unsent())):
            inputs.add(read)
            if theirs is None:
                raise _NotShareable
            done += filter(None, theirs)
        group.check_signal()
    return sorted(done, key=lambda each: each.number)


def _evaluate_batch(
    state: State, examples: Any, indices: Sequence[int], number: int, task: int | None
) -> _Evaluated | None:
    trainer = state.trainer
    try:
        with state.calling("eval", number, task=task, examples=len(indices)) as logged:
            batch, counts = collate(trainer, examples, indices)
            if has_nothing(counts) and not overrides(trainer, "eval_step"):
                return None  # its loss would be a mean over nothing
            with slices.computing(), autocast(state.config.trainer, state.device)():
                output = resolved(trainer.eval_step(state.model, to_device(batch, state.device)))
                output = _copied(output)  # in case it views state that the next batch changes
    except Exception as error:
        error.add_note(f"While evaluating batch {number} at step {state.progress.step}")
        raise
    return _Evaluated(number, output, counts, logged)


def _copied(output: Any) -> Any:
    if isinstance(output, NamedLosses):  # which torch would take for a leaf
        output.update(_copied(dict(output)))
        return output
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), output)


def _score(
    state: State, done: list[_Evaluated], earlier: list[Reading], examples: int, task: int | None
) -> dict[str, float]:
    scope_of(state.trainer).batch_counts = [each.counts for each in done]
    with (
        state.calling("eval/score", task=task, examples=examples) as logged,
        slices.whole_results(),
    ):
        scores = state.trainer.score([each.output for each in done])
    if not isinstance(scores, Mapping):
        raise ReprotrainError(
            f"score() must return a dict of numbers, not a {type(scores).__name__}."
        )
    meter = Meter()
    meter.add([*earlier, *logged])
    return meter.means() | {name: as_number(value, name) for name, value in scores.items()}


def with_derived(
    state: State, metrics: dict[str, float], task: int | None = None
) -> dict[str, float]:
    """Add the trainer's derived metrics, and put the loss first."""
    with state.calling("derived_metrics", task=task, keys="none"):  # it follows what made them
        derived = state.trainer.derived_metrics(metrics)
    metrics = metrics | {name: as_number(value, name) for name, value in derived.items()}
    return dict(sorted(metrics.items(), key=lambda item: item[0] != "loss"))


def losses_of(trainer: TrainerProtocol, model: Any, batch: Any) -> Any:
    """Return the loss or, with several optimizers, each one's. It is the default `eval_step`."""
    if not (names := scope_of(trainer).optimizer_names):
        loss = resolved(trainer.loss(model, batch))
        return NamedLosses(loss) if type(loss) is dict else loss
    weights, totals = trainer.config.trainer.loss_weights, {}
    for name in names:
        terms = terms_of(resolved(trainer.loss(model, batch, name)))
        totals[name] = sum(weights.get(key, 1.0) * term for key, term in terms.items())
    return {"loss": sum(totals.values())} | totals


def mean_of(trainer: TrainerProtocol, outputs: list[Any]) -> dict[str, float]:
    """Return each named output's mean, weighted by the counts. It is the default `score`."""
    meter = Meter()
    for output, counts in zip(outputs, scope_of(trainer).batch_counts, strict=True):
        if isinstance(output, list | tuple):
            raise ReprotrainError(
                "eval_step() returns more than means, so define score(outputs) too."
            )
        named = output if isinstance(output, Mapping) else {"loss": output}
        meter.add((name, as_number(v, name), _weight(counts, name)) for name, v in named.items())
    means = meter.means()
    if scope_of(trainer).optimizer_names:
        return means
    if not overrides(trainer, "eval_step"):
        return with_total(means, trainer.config.trainer)
    # An `eval_step` of the user's may return anything. What came from the default is the losses.
    names = {name for output in outputs if isinstance(output, NamedLosses) for name in output.names}
    if names and names <= means.keys() and "loss" not in means:
        terms = {name: mean for name, mean in means.items() if name in names}
        return with_total(terms, trainer.config.trainer) | means
    return means


def _weight(counts: Counts, name: str) -> float:
    """Return an output's count. One that has none, such as an accuracy, goes by the first."""
    return counts.get(name, next(iter(counts.values()))) if isinstance(counts, dict) else counts
