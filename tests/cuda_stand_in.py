"""A stand-in for GPUs, so that the code for CUDA runs wherever the tests do. It is not a GPU.

Tensors stay on the CPU, and a label on their storage says "cuda:N". Torch's Python functions then
keep CUDA's rules: they refuse to mix devices, or to read a copy that is still under way on another
stream. It counts the memory that is labelled, and each time that the host would wait.

It has none of CUDA's kernels, nor NCCL, autocast or a GPU's generator. It does not see into a
backward pass or another thread. `install` cannot be undone, so call it in a `Child`.
"""

import collections
import contextlib
import re
import sys
import types
import weakref

import huggingface_hub.constants
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _functorch
from torch.distributed import fsdp
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group, _fsdp_state
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._pytree import tree_leaves

from reprotrain import torch_private
from reprotrain.processes import local
from reprotrain.slices import mesh as sliced_mesh
from reprotrain.slices import passes

# The host needs these results, or their sizes.
_WAITING = {
    *"item tolist __int__ __float__ __bool__ __index__ __format__ equal allclose".split(),
    *"nonzero argwhere unique unique_consecutive masked_select bincount".split(),
}
_MAY_MIX = {"_has_compatible_shallow_copy_type", "__deepcopy__", "backward", "grad", "_parse_to"}
_PACKING = {"_pack_padded_sequence", "_pad_packed_sequence", "lstm"}  # lengths stay on the host
_ASKS_ONLY = {"__len__", "size", "dim", "numel", "stride", "data_ptr", "is_inference", "__hash__"}
_PLUMBING = re.compile(r"/(site-packages|transfers\.py|to_device\.py|cuda_stand_in\.py)")


class Gpu:
    """What has been seen."""

    def __init__(self):
        self.waits = collections.Counter()  # by the file, the line and the kind
        self.bytes = self.peak = 0
        self.current = 0
        self.stream = None  # None is the one that computes
        self.uploads = 0  # tensors that were copied on another

    def wait(self, kind):
        frame = sys._getframe()
        while frame.f_back and _PLUMBING.search(frame.f_code.co_filename):
            frame = frame.f_back
        self.waits[frame.f_code.co_filename, frame.f_lineno, kind] += 1

    def label(self, tensor, number):
        if not hasattr(storage := _storage(tensor), "gpu"):
            storage.gpu = number
            self._count(size := storage.nbytes())
            weakref.finalize(storage, self._count, -size)
            if self.stream is not None:
                storage.under_way, self.uploads = True, self.uploads + 1
                self.stream.queued.append(storage)

    def _count(self, size):
        self.bytes += size
        self.peak = max(self.peak, self.bytes)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        storage = _storage_of(getattr(tensor, "_local_tensor", tensor))
        rows = storage.slice.rows if hasattr(storage, "slice") else None
        return storage if rows is None else _storage_of(rows)  # a slice is where its rows are


def _storage_of(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _place(value):
    """The number of a tensor's GPU, or None."""
    return getattr(_storage(value), "gpu", None) if isinstance(value, Tensor) else None


def _tensors(value):
    leaves = tree_leaves(tuple(value) if isinstance(value, tuple) else value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value[:3] in "cpu cuda")


class _Rules(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("__set__", "_parse_to", "device", *_ASKS_ONLY):
            return function(*args, **kwargs)
        if any(getattr(_storage(t), "under_way", False) for t in _tensors([args, kwargs])):
            raise RuntimeError(f"{name} reads a tensor that another stream is still copying")
        is_pinned = kwargs.pop("pin_memory", False)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, args, kwargs)
        if kwargs.get("device") is not None:
            result = self._create(name, function, args, kwargs)
        else:
            result = self._compute(name, function, args, kwargs)
        if is_pinned:
            _storage(result).is_pinned_here = True
        return result

    def _attribute(self, getter, tensor):
        name, number = getattr(getter.__self__, "__name__", ""), _place(tensor)
        if number is not None and name in ("device", "is_cuda", "is_cpu"):
            return torch.device("cuda", number) if name == "device" else name == "is_cuda"
        value = getter(tensor)
        if number is not None and isinstance(value, Tensor):  # a gradient, above all
            self.gpu.label(value, number)
        return value

    def _number(self, device):
        device = torch.device(device)
        if device.type == "cuda":
            return self.gpu.current if device.index is None else device.index
        return None

    def _move(self, name, args, kwargs):
        tensor, *rest = args
        source = target = _place(tensor)
        named = [kwargs.pop("device", None), *rest] if name == "to" else [name]
        for value in named:
            if _is_device(value) or isinstance(value, Tensor):
                target = self._number(value) if _is_device(value) else _place(value)
        rest = ["cpu" if _is_device(value) else value for value in rest]
        result = tensor.to(*rest, **kwargs) if name == "to" and (rest or kwargs) else tensor
        if target != source:
            is_queued = kwargs.get("non_blocking") and hasattr(_storage(tensor), "is_pinned_here")
            if not is_queued and None in (source, target):
                self.gpu.wait("a copy to the host" if target is None else "a copy to the GPU")
            result = result.clone() if result is tensor else result
        if target is not None:
            self.gpu.label(result, target)
        return result

    def _create(self, name, function, args, kwargs):
        if (number := self._number(kwargs["device"])) is None:
            return function(*args, **kwargs)
        result = function(*args, **kwargs | {"device": "cpu"})
        if name in ("tensor", "as_tensor") and _place(args[0]) is None:
            self.gpu.wait("a copy to the GPU")
            result = result.clone()
        self.gpu.label(result, number)
        return result

    def _compute(self, name, function, args, kwargs):
        inputs = _tensors([args, kwargs])
        numbers = {_place(tensor) for tensor in inputs} - {None}
        if not numbers:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda device type tensor to numpy")
            self.gpu.wait("a copy to the host")
            return function(*args, **kwargs).copy()
        on_host = [t for t in inputs if _place(t) is None and (t.dim() or name == "stack")]
        if name in _PACKING:
            on_host = [tensor for tensor in on_host if tensor.is_floating_point()]
        elif name in _WAITING:
            self.gpu.wait(name)
        elif name == "coalesce" and not args[0].is_coalesced():
            self.gpu.wait("a sparse gradient")
        elif name == "copy_" and any(_place(tensor) is None for tensor in inputs):
            self.gpu.wait("a copy")
        elif name in ("__getitem__", "__setitem__", "index_put") and _place(args[0]) is not None:
            self._index(args[1])
            on_host = [t for t in _tensors(args[2:]) if _place(t) is None and t.dim()]
        if (on_host or len(numbers) > 1) and name not in ("copy_", *_MAY_MIX):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        result, given = function(*args, **kwargs), {id(_storage(tensor)) for tensor in inputs}
        results = _tensors(result)
        if name.startswith("_foreach_"):  # each is where its own operand is
            results = [r for r, t in zip(results, args[0], strict=False) if _place(t) is not None]
        for tensor in results:
            is_length = name in _PACKING and not tensor.is_floating_point()
            if id(_storage(tensor)) not in given and not is_length:
                self.gpu.label(tensor, min(numbers))
        return result

    def _index(self, indices):
        for index in indices if isinstance(indices, tuple) else [indices]:
            if isinstance(index, list) or (isinstance(index, Tensor) and _place(index) is None):
                self.gpu.wait("an index from the host")
            elif isinstance(index, Tensor) and index.dtype == torch.bool:
                self.gpu.wait("a mask")


class _Stream:
    def __init__(self, device=None):
        self.queued = []

    def record_event(self):
        event, self.queued = self.queued, []
        return event

    def wait_event(self, event):
        for storage in event:
            storage.under_way = False


def _follow_fsdp(gpu):
    """Keep the rules where a sliced run allocates within an operation or a backward pass.

    FSDP's own streams are the CPU's, which do nothing.
    """

    def under_the_rules(owner, name):
        function = getattr(owner, name)

        def call(*args, **kwargs):
            with contextlib.nullcontext() if _get_current_function_mode() else _Rules(gpu):
                return function(*args, **kwargs)

        setattr(owner, name, call)

    under_the_rules(_fsdp_state.FSDPState, "_pre_backward")
    under_the_rules(passes, "_unpack")
    under_the_rules(fsdp.FSDPModule, "unshard")
    under_the_rules(sliced_mesh.Mesh, "whole_of")

    def hollow(*given, make=torch_private.hollow):
        with torch._C.DisableTorchFunction():  # or it would really be of the label's device
            return make(*given)

    torch_private.hollow = hollow
    for module in (_fsdp_state, _fsdp_param_group, _fsdp_collectives):
        module._get_device_handle = lambda kind: torch.cpu


def install(count=1):
    """Give this process, and those that reprotrain starts from it, so many GPUs."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # where a model on a GPU may look for kernels
    gpu, generator = Gpu(), torch.Generator()

    @contextlib.contextmanager
    def using(name, value):
        before = getattr(gpu, name)
        setattr(gpu, name, value)
        try:
            yield
        finally:
            setattr(gpu, name, before)

    vars(torch.cuda).update(
        init=lambda: None,
        current_device=lambda: gpu.current,
        device_count=lambda: count,
        device=lambda device: using("current", device.index),
        set_device=lambda device: setattr(gpu, "current", device.index),
        get_device_name=lambda device: "a stand-in",
        get_device_properties=lambda _: types.SimpleNamespace(uuid="stand-in", major=9, minor=0),
        default_generators=(generator,) * count,
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: None,
        Stream=_Stream,
        current_stream=_Stream,
        stream=lambda stream: using("stream", stream),
    )
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # a build for CUDA has cuDNN
    Tensor.record_stream = lambda tensor, stream: None
    new_group, init = dist.new_group, dist.init_process_group
    dist.init_process_group = lambda backend, *rest, **options: init("gloo", *rest, **options)
    dist.new_group = lambda **options: new_group(**options | {"backend": "gloo"})
    local._BOOTSTRAP = f"import cuda_stand_in; cuda_stand_in.install({count}){local._BOOTSTRAP}"
    _follow_fsdp(gpu)
    _Rules(gpu).__enter__()
    return gpu
