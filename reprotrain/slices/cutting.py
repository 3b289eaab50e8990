"""A model that has been built is cut into units, and each unit's parameters into slices.

A new object takes each parameter's place. Whatever else holds the old one would go on reading
the untrained values, so such a parameter stays whole on each process.
"""

import collections
import functools
import gc
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from .. import torch_private as private
from .tensor import Sliced, refusal
from .units import Table, Unit


class _Root(nn.Sequential):
    """Is FSDP's root, whose first call sets up the streams that the units share."""

    def forward(self, input: None = None) -> None: ...


def slice_model(
    mesh: Any, model: nn.Module, layers: Iterable[Any], whole: set[int], made: Iterable[Any]
) -> None:
    """Slice a model and move it to the device, less the parameters whose ids are in `whole`.

    `made` has the attributes that were made with it.
    """
    if any(isinstance(parameter, Sliced) for parameter in model.parameters()):
        raise refusal("two models share a layer", "Build it anew in each build_model")
    layers, own = [*dict.fromkeys(layers)], set(model.modules())
    if not own.issuperset(layers):
        raise refusal("fsdp_units returns what is no layer of the model", "Mend that")
    if any(map(private.is_compiled, own)):
        raise refusal("the model is compiled", "Do without torch.compile")
    slots = _slots(model, whole | _held_elsewhere(model, made))
    # A weight belongs to the smallest unit that has all of its layers, and else to the model.
    candidates = sorted([(set(each.modules()), each) for each in layers], key=lambda c: len(c[0]))
    members: dict[nn.Module, dict[str, Any]] = collections.defaultdict(dict)
    for name, parameter in model.named_parameters():
        if holders := {layer for layer, _ in slots.get(id(parameter), ())}:
            owner = next((layer for within, layer in candidates if holders <= within), model)
            members[owner][name] = parameter
    places = {name: slots[id(p)] for named in members.values() for name, p in named.items()}
    for layer, key in (slot for each in places.values() for slot in each):
        private.set_parameter_table(layer, Table(private.parameter_table(layer) | {key: None}))
    model.to(mesh.device)
    units = {layer: Unit(mesh.passes, members.pop(layer)) for layer in [*members]}
    with mesh.group.shown():
        fully_shard(root := _Root(*units.values()), mesh=mesh.device_mesh)
    root()
    for layer, unit in units.items():
        unit.start()
        if layer is not model:  # whose own weights are gathered as they are first read
            private.set_compiled_call(layer, functools.partial(unit.call, layer))
        for name, weight in zip(unit.names, unit.weights, strict=True):
            mesh.shapes.add(weight.shape)
            for holder, key in places[name]:
                table: Any = private.parameter_table(holder)
                table[key], table.units = weight, root


def _slots(model: nn.Module, whole: Collection[int]) -> dict[int, list[tuple[nn.Module, str]]]:
    """Find the layers and names of each parameter that can be sliced, by its id."""
    slots, unfit = collections.defaultdict(list), set(whole)
    for layer in model.modules():
        # A look-up's gradient may be sparse, and it may change the rows that it reads.
        is_special = getattr(layer, "sparse", None) is True or getattr(layer, "max_norm", None)
        for key, p in (table := private.parameter_table(layer)).items():
            slots[id(p)].append((layer, key))
            is_plain = type(p) is nn.Parameter and type(table) is dict and not private.hooks_of(p)
            if is_special or not (is_plain and _has_rows(p)):
                unfit.add(id(p))
    return {key: each for key, each in slots.items() if key not in unfit}


def _has_rows(tensor: Tensor) -> bool:
    """`is_contiguous` would pass a kernel of one channel that is `channels_last`."""
    is_dense = tensor.is_floating_point() and not tensor.is_sparse and tensor.numel() > 0
    usual = torch.empty(tensor.shape, device="meta").stride()
    return is_dense and tensor.dim() > 0 and tensor.stride() == usual


def _held_elsewhere(model: nn.Module, attributes: Iterable[Any]) -> set[int]:
    """Find what something else knows: by itself as an RNN does, by its memory, or by its id."""
    gc.collect()
    parameters = tuple(model.parameters())
    ours = {id(parameters), *(id(private.parameter_table(layer)) for layer in model.modules())}
    holders = [each for each in gc.get_referrers(*parameters) if id(each) not in ours]
    held = {*map(id, gc.get_referents(*holders))}
    alone = private.users_of(torch.empty(1))
    for p in filter(_has_rows, parameters):
        is_aliased = p.nbytes == p.untyped_storage().nbytes() and private.users_of(p) > alone
        held |= {id(p)} if is_aliased or weakref.getweakrefcount(p) else set()
    values = [*attributes, *map(vars, model.modules())]
    for _ in range(3):  # levels of containers
        values = gc.get_referents(*(v for v in values if isinstance(v, dict | set | list | tuple)))
        held.update(value for value in values if type(value) is int)
    return held
