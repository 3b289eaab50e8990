"""Masks from `torch.nn.utils.prune`.

Pruning replaces a layer's `weight` by `weight_orig`, `weight_mask` and a hook. A model that is
built anew has none of them, so it is given them before the stored values are loaded.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from .. import slices
from ..torch_private import hooks_before_a_call, parameter_table
from .weights import plain


def masked(model: nn.Module) -> list[list[str]]:
    """List each pruned parameter's layer and name, in the order in which the layer has them."""
    return [
        [plain(path), name.removesuffix("_orig")]
        for path, layer in model.named_modules()
        for name, _ in parameter_table(layer).items()
        if name.endswith("_orig") and hasattr(layer, name.removesuffix("_orig") + "_mask")
    ]


def add_masks(model: nn.Module, wanted: Sequence[Sequence[str]]) -> None:
    layers = {plain(path): layer for path, layer in model.named_modules()} if wanted else {}
    for path, name in wanted:
        if path in layers and name in parameter_table(layers[path]):
            with slices.whole_results():
                prune.identity(layers[path], name)


@contextlib.contextmanager
def applied_alike(model: nn.Module, gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """Apply, on each process, the masks of the layers that any has called.

    A call leaves the masked `weight` on its layer, and the next pruning ranks by that.
    """
    masks = [
        (layer, hook, dict(vars(layer)))
        for layer in model.modules()
        for hook in hooks_before_a_call(layer)
        if isinstance(hook, prune.BasePruningMethod)
    ]
    yield
    called = {
        number
        for number, (layer, _, before) in enumerate(masks)
        if any(vars(layer).get(name) is not value for name, value in before.items())
    }
    every = gather(called) if masks else [called]
    for number in sorted(set.union(*every) - set.intersection(*every)):
        layer, hook, _ = masks[number]
        with slices.whole_results(), torch.no_grad():
            hook(layer, ())


def unmasked(names: Iterable[str]) -> list[str]:
    """List a layer's parameters, buffers and children, as far as loading cannot change them."""
    members = [name.removesuffix("_orig") for name in names]
    return sorted({*members} - {f"{name}_mask" for name in members})


def without_masks(hooks: Iterable[Any]) -> list[Any]:
    return [hook for hook in hooks if not isinstance(hook, prune.BasePruningMethod)]
