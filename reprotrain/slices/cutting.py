"""A model that has been built is cut into units, and each unit's parameters into slices."""

import collections
import functools
import gc
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from .. import torch_private as private
from .tensor import Sliced, lies_in_order, refusal
from .units import Unit


class _Root(nn.Sequential):
    """Is FSDP's root, whose first call sets up the streams that the units share."""

    def forward(self, input: None) -> None: ...


def slice_model(mesh: Any, model: nn.Module, layers: Iterable[Any], whole: Collection[int]) -> None:
    """Slice a model in place, less the parameters whose ids are in `whole`."""
    if any(isinstance(parameter, Sliced) for parameter in model.parameters()):
        raise refusal("two models share a layer", "Build it anew in each build_model")
    layers, own = [*dict.fromkeys(layers)], set(model.modules())
    if not own.issuperset(layers):
        raise refusal("fsdp_units returns what is no layer of the model", "Mend that")
    if any(map(private.is_compiled, own)):
        raise refusal("the model is compiled", "Do without torch.compile")
    gc.collect()  # which may hold views of weights
    holders = collections.defaultdict(set)
    for layer in own:
        for parameter in layer.parameters(recurse=False):
            holders[id(parameter)].add(layer)
    # A weight belongs to the smallest unit that has all of its layers, and else to the model.
    candidates = sorted([(set(each.modules()), each) for each in layers], key=lambda c: len(c[0]))
    members: dict[nn.Module, dict[str, Any]] = collections.defaultdict(dict)
    for name, p in model.named_parameters():
        if id(p) not in whole and _is_ordinary(p) and not any(map(_needs_all, holders[id(p)])):
            owner = next((layer for within, layer in candidates if holders[id(p)] <= within), model)
            members[owner][name] = p
    units = {layer: Unit(mesh.passes, named) for layer, named in members.items()}
    with mesh.group.shown():
        fully_shard(root := _Root(*units.values()), mesh=mesh.device_mesh)
    root(None)  # on a GPU, torch 2.11 takes no call without arguments
    for layer, unit in units.items():
        unit.start()
        mesh.shapes.update(weight.shape for weight in unit.weights)
        private.set_compiled_call(layer, functools.partial(unit.call, layer))


def _needs_all(layer: nn.Module) -> bool:
    """Tell whether a layer reaches its weights' memory past any operation.

    A look-up may have a sparse gradient, or change its rows. cuDNN joins an RNN's weights, and
    TorchScript saves them.
    """
    is_special = getattr(layer, "sparse", None) is True or getattr(layer, "max_norm", None)
    return bool(is_special) or isinstance(layer, nn.RNNBase | torch.jit.ScriptModule)


def _is_ordinary(p: Tensor) -> bool:
    """Tell whether a parameter has rows of floats that lie in order, and that nothing views."""
    if type(p) is not nn.Parameter or p.is_sparse or not (p.is_floating_point() and p.dim()):
        return False
    is_part_of_a_file = p.nbytes < p.untyped_storage().nbytes()
    return p.numel() > 0 and lies_in_order(p) and (is_part_of_a_file or private.users_of(p) == 1)
