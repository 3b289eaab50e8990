"""The mesh knows which process has which rows, and puts a tensor together when it must be whole.

A write to a view of a gathered copy would be lost. So the copy stands for the tensor for as long
as anything views it, and each process then takes its own rows back. They let go of it together:
one that had done so sooner, as its garbage was collected, would ask alone for the next.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_private as private
from ..determinism.digests import sampled_places
from ..gpu.transfers import ask_for, sent
from ..processes.group import Group
from . import is_sliced, slice_of
from .cutting import slice_model
from .host_memory import Trimmer, spilling
from .passes import Passes
from .tensor import Slice, Sliced, SlicedParameter, dispatch, refusal


class _Whole(NamedTuple):
    values: Tensor
    number: int  # by which all processes know it
    is_foreign: bool = False  # NumPy or a file has its memory, and torch cannot count their users


class Mesh:
    spilling, slice_model = staticmethod(spilling), slice_model

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device
        with group.shown() as process_group:
            self.device_mesh = DeviceMesh.from_group(process_group, device.type)
        self.passes, self.trim = Passes(self), Trimmer()
        self.shapes: set[torch.Size] = set()  # of the parameters that have been sliced
        self._keeping = [True]  # a stack, for `keeps_slices`
        self._wholes = WeakIdKeyDictionary()  # a `_Whole`, by this process's rows of it
        self._numbers = itertools.count()
        group.errands["wholes"] = self._drop_unwanted
        private.dispatch_hollow_to(dispatch)
        private.allow_foreach(Sliced, SlicedParameter)  # or a GPU's optimizers take other formulas

    def rows(self, count: int, rank: int | None = None) -> slice:
        """Return a process's rows, out of `count`. FSDP cuts them as `torch.chunk` does."""
        rank, most = self.group.rank if rank is None else rank, math.ceil(count / self.group.size)
        return slice(min(rank * most, count), min((rank + 1) * most, count))

    def start_of(self, tensor: Tensor) -> int:
        """Count the elements before this process's."""
        return int(self.rows(len(tensor)).start) * math.prod(tensor.shape[1:])

    def sliced(self, rows: Tensor, shape: torch.Size, origin: str) -> Tensor:
        """Return a hollow tensor that stands for this process's rows."""
        tensor = private.hollow(Sliced, shape, rows)
        vars(tensor.untyped_storage())["slice"] = Slice(self, rows, origin)
        return tensor

    def cut(self, tensor: Tensor, origin: str) -> Tensor:
        return self.sliced(self.own_rows(tensor), tensor.shape, origin)

    def own_rows(self, tensor: Tensor) -> Tensor:
        """Return a sliced tensor's rows, or a copy of those of a whole one."""
        if not is_sliced(tensor):
            rows = tensor.detach()[self.rows(len(tensor))]
            return rows.clone(memory_format=torch.contiguous_format)
        own: Tensor = slice_of(tensor).rows
        if own in self._wholes:
            self._take_back(own)
        return own

    def alias(self, tensor: Tensor, origin: str) -> Slice:
        """Return a slice that shares all writes with a tensor, as after `.data = tensor`."""
        if is_sliced(tensor):
            return Slice(self, self.own_rows(tensor), origin)
        wholes = ((own, w.values) for own, w in self._wholes.items())
        same = [own for own, w in wholes if w.device == tensor.device and w.is_set_to(tensor)]
        with torch.inference_mode(False):
            own = same[0] if same else self.own_rows(tensor)
        is_foreign = (
            self._wholes[own].is_foreign if same else not tensor.untyped_storage().resizable()
        )
        number = next(self._numbers)  # also for a known one, which another process may have freed
        self._wholes[own] = _Whole(tensor.detach(), number, is_foreign)
        return Slice(self, own, origin)

    def whole_of(self, tensor: Tensor) -> Tensor:
        """Return the whole of a sliced tensor, to be read or written."""
        own, group = slice_of(tensor).rows, self.group
        if own not in self._wholes:
            self.drop_unviewed(slice_of(tensor).origin, tensor.dtype)
            self.trim()
            with torch.inference_mode(False):  # since views of it count as the tensor's
                whole = torch.empty(tensor.shape, dtype=own.dtype, device=self.device)
            pieces = [whole[self.rows(len(whole), rank)] for rank in range(group.size)]
            mine = pieces[group.rank].copy_(own)
            group.transfer([(mine, p) for p in group.peers], [(pieces[p], p) for p in group.peers])
            self._wholes[own] = _Whole(whole.to(own.device), next(self._numbers))
        values: Tensor = self._wholes[own].values
        return values.detach()

    def has_whole(self, tensor: Tensor) -> bool:
        return slice_of(tensor).rows in self._wholes

    def drop_unviewed(self, origin: str = "a weight", dtype: torch.dtype | None = None) -> None:
        """Let go of the wholes that no process views, and check that all read the same tensor."""
        wholes = [*self._wholes.values()]
        ours = collections.Counter(each.values.untyped_storage() for each in wholes)
        wanted = [
            number
            for values, number, is_foreign in wholes
            if is_foreign or private.users_of(values) > ours[values.untyped_storage()]
        ]
        self.group.ask("wholes", ((origin, dtype), wanted))

    def _drop_unwanted(self, asked: dict[int, Any]) -> None:
        read, wanted = zip(*asked.values(), strict=True)
        if len(asked) < self.group.size or len({*read}) > 1:
            raise refusal(
                f"only some processes read {read[0][0]} at a time",
                "Read weights in a hook and in a fixed order, which a set has not; or from "
                "epoch.model()",
            )
        kept = {*itertools.chain(*wanted)}
        for own in [own for own, whole in self._wholes.items() if whole.number not in kept]:
            self._take_back(own)
            del self._wholes[own]

    def _take_back(self, own: Tensor) -> None:
        values = self._wholes[own].values
        own.copy_(values[self.rows(len(values))])

    def samples(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Replace each sliced tensor by those of its elements that the journal's digest reads."""
        pieces = {}
        for number, tensor in enumerate(tensors):
            if is_sliced(tensor):
                own = self.own_rows(tensor).view(-1)
                places = sampled_places(tensor.numel()) - self.start_of(tensor)
                pieces[number] = own[sent(places[(places >= 0) & (places < len(own))], own.device)]
        ask_for(pieces.values())
        every = self.group.gather(pieces)
        return [
            torch.cat([e[n] for e in every]) if n in pieces else t for n, t in enumerate(tensors)
        ]

    @property
    def keeps_slices(self) -> bool:
        """Tell whether what is computed from slices is sliced too, and not whole."""
        return self._keeping[-1]

    @contextlib.contextmanager
    def whole_results(self) -> Iterator[None]:
        before, self._keeping = self._keeping, [False]
        try:
            yield
        finally:
            self._keeping = before

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Give whole results to the user's code, which all processes run."""
        with self.whole_results():
            yield
        self.drop_unviewed()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep an optimizer's moments in slices, also if the user's own code calls its `step`."""

        def end(*_: Any) -> None:
            self._keeping.pop()

        with (
            optimizer.register_optimizer_step_pre_hook(lambda *_: self._keeping.append(True)),
            optimizer.register_optimizer_step_post_hook(end),
        ):
            try:
                yield
            except RuntimeError as error:
                if not private.reads_hollow_memory(error):
                    raise
                fault = "a live weight's memory is read directly, as TorchScript's save does"
                raise refusal(fault, "Use a state_dict or a copy.deepcopy") from error
