"""A run warns, before its first step, of a setup that repeats exactly but is hardly what was meant.

Our own rules can make an ordinary program go wrong in silence: keyed generators turn two calls of
`random_split` into two different splits. Each function here looks for one such thing.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..data.datasets import Data
from ..determinism.digests import digest
from ..program.registered import tensors_of
from ..program.user_calls import overrides
from ..state.best import usual_mode
from ..state.state import State

_COMPARED = 20_000  # examples of a split that are looked at, for an overlap


def setup_warnings(state: State, data: Data, callers_dtype: torch.dtype) -> Iterator[str]:
    if callers_dtype != torch.float32:
        yield (
            f"Torch's default dtype, {callers_dtype}, is set aside: in a run it is always float32. "
            f"For that type, convert the model and the data yourself, with .to({callers_dtype})."
        )
    yield from _untrained_parameters(state)
    yield from _unknown_direction(state, data)
    yield from _all_warm_up(state)
    for task in range(len(state.config.trainer.tasks)):
        for split in ("valid", "test"):
            yield from _leak(data, task, split)


def _untrained_parameters(state: State) -> Iterator[str]:
    if overrides(state.trainer, "build_optimizer"):
        return  # leaving some out is then the user's own choice
    trained = set(state.optimized())
    for name, entry in state.registry.items():
        if any(t.requires_grad and t not in trained for t in tensors_of(entry.target)):
            yield (
                f"The registered '{name}' has parameters, but the default optimizer trains only "
                "the model's. Put it in the model, add it in build_optimizer, or freeze it."
            )


def _unknown_direction(state: State, data: Data) -> Iterator[str]:
    rule = state.config.validation
    validates = data.get(state.progress.task, "valid") is not None
    if not validates or rule.mode != "auto":
        return
    if usual_mode(rule.metric) is None:
        yield (
            f"Taking a higher '{rule.metric}' for a better one. "
            "Set validation.mode to max or min, to say which it is."
        )


def _all_warm_up(state: State) -> Iterator[str]:
    """Warn of a new run that ends within its warm-up, unless `max_steps` makes it a trial."""
    steps, warm_up = state.progress.horizon, state.config.schedule.warmup_steps
    is_trial = steps == state.config.trainer.max_steps
    is_ours = not overrides(state.trainer, "build_scheduler")
    if is_ours and 0 < steps < warm_up and not (is_trial or state.progress.step):
        yield (
            f"All {steps:,} steps lie within the warm-up of {warm_up:,}, so the rate never reaches "
            "its height. Lower schedule.warmup_steps, or raise trainer.epochs."
        )


def _leak(data: Data, task: int, split: str) -> Iterator[str]:
    """Warn of splits that were each drawn at random, under their own keys, and share examples."""
    if not (data.was_drawn(task, "train") and data.was_drawn(task, split)):
        return
    train, held_out = (_members(data.get(task, name)) for name in ("train", split))
    if shared := len(train & held_out):
        yield (
            f"At least {shared:,} examples of the {split} data seem to be "
            "in the training data too. train_data and eval_data have different keys, so a random "
            "split comes out differently in each. "
            "Give it a generator with a fixed seed, or make it once, in prepare."
        )


def _members(examples: Any) -> set[Any]:
    """Return what tells examples apart, where that can be had without running the user's code."""
    if isinstance(examples, Subset):
        whole: Any = examples.dataset
        is_tensors = type(whole) is TensorDataset
        source = digest(whole.tensors) if is_tensors else (type(whole), len(whole))
        return {(source, int(index)) for index in examples.indices}
    if type(examples) in (TensorDataset, Tensor, list):
        return {digest(examples[index]) for index in range(min(len(examples), _COMPARED))}
    return set()
