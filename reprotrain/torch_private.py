"""Every name of torch's that we use and that torch does not promise to keep.

Scattered over the code, one of them would break some rarely used path after an upgrade. Here they
can be read in a minute, and a test calls each. `make torch-floor` runs it on the oldest torch.
"""

import contextlib
import ctypes
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

COMPILED_CHILD = "_orig_mod"  # what `torch.compile` calls the module that it wraps
COMPILER_MODULE = "torch._dynamo"  # which every optimizer imports, slowly
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
MODULE_INTERNALS = {*vars(nn.Module()), "_compiled_call_impl"} - {"training"}
_HOLLOW = torch._C._dispatch_key_parse("Fake")  # a key below autograd's, kept for other libraries
_MKL_BRANCH = 1  # asks MKL which family of kernels it uses
_INDUCTOR_BY_RULE: dict[str, Any] = {
    "fallback_random": True,  # torch's own generators, which are keyed
    "compile_threads": 1,  # no pool of processes, since we fork
    # Each of these would choose by timing.
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "benchmark_kernel": False,
    "benchmark_fusion": False,
    "shape_padding": False,
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
}


# Many tensors at once


def multiply_all(tensors: Sequence[Tensor], factor: float) -> None:
    torch._foreach_mul_(list(tensors), factor)


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors))


def fused_adam_on_cpu(
    parameters: Sequence[Tensor], states: Sequence[dict[str, Tensor]], group: dict[str, Any]
) -> None:
    """Call Adam's fused kernel directly. Torch's way there costs a small model 5% of its step."""
    steps, one = [state["step"] for state in states], torch.ones((), device="cpu")
    for step in steps:
        step.add_(one)
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        parameters,
        [parameter.grad for parameter in parameters],
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
        steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def hook_tables(owner: Any) -> list[dict[int, Any]]:
    """List where the hooks of a tensor, or of a layer and its parameters, are kept by handle."""
    if issubclass(type(owner), Tensor):
        return [*filter(None, (owner._backward_hooks, owner._post_accumulate_grad_hooks))]
    if not issubclass(type(owner), nn.Module):
        return []
    tables = [vars(owner).get(name, {}) for name in MODULE_HOOKS]
    return tables + [t for each in owner.parameters(recurse=False) for t in hook_tables(each)]


def hooks_before_a_call(layer: nn.Module) -> Iterable[Any]:
    return layer._forward_pre_hooks.values()


def global_hook_tables() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]


def times_written(tensor: Tensor) -> int:
    """Return autograd's count of the operations in place. It misses those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse tensor's indices and values, whether it is coalesced or not."""
    return tensor._indices(), tensor._values()


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Take the softmax over the last dimension. A row that is all -inf gives zeros."""
    weights: Tensor = torch.ops.aten._safe_softmax(scores, -1)
    return weights


# Standing in for torch's operations


class _Forwarding(TorchDispatchMode):
    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares each operation a wrapper

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handle(func, args, kwargs or {})


@contextlib.contextmanager
def dispatching_to(handle: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Have each operation go to a function, with its arguments and keywords.

    For this thread alone: a mode's own `with` sets flags for the whole process too.
    """
    mode = _Forwarding(handle)  # named, or torch 2.9 would free it and then return it
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


@contextlib.contextmanager
def composites_replaced(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace some composites: operations that torch writes in terms of others, above autograd."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            for name, function in functions.items():
                library.impl(name, function, "CompositeImplicitAutograd")
        yield
    finally:
        library._destroy()


def formulas_of_a_cpu() -> Iterator[tuple[Any, str, Any]]:
    """Yield what to replace, and by what, so that torch's Python treats a GPU as it does a CPU.

    For a GPU it updates whole lists of tensors by default, by other formulas. And in deterministic
    mode, some layers of `nn.functional` are put together from other operations there.
    """
    for name in ("optimizer", "swa_utils"):
        module = importlib.import_module(f"torch.optim.{name}")
        yield module, "_get_foreach_kernels_supported_devices", list
    is_enabled = torch.are_deterministic_algorithms_enabled

    def unless_a_layer_asks() -> bool:
        return is_enabled() and sys._getframe(1).f_globals is not vars(nn.functional)

    yield torch, "are_deterministic_algorithms_enabled", unless_a_layer_asks


def composite_of(operation: Any) -> Callable[..., Any] | None:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_one = torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)
    return functools.partial(operation._op_dk, key) if is_one else None


def out_arguments(operation: Any) -> list[str]:
    return [argument.name for argument in operation._schema.arguments if argument.is_out]


# Modules and optimizers


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return a module's own buffers, to read or set. `named_buffers` lacks those that are None."""
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return a module's own parameters, as a dict that takes any tensor. `setattr` does not."""
    return module._parameters


def wrapped_only_for_hooks(step: Callable[..., Any]) -> Any:
    """Decorate an optimizer's `step`, to spare it torch's wrapper while there is no hook to run.

    That wrapper also opens a record for the profiler, which costs a small model 7% of its time.
    """
    wrapped = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        has_hooks = own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        return (wrapped if has_hooks else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]
    return choose


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep a schedule from warning that it has moved before the optimizer's first step."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# The compiler


def compile_for_each_shape(module: nn.Module) -> Callable[..., Any]:
    """Compile a module's call, hooks included, as each new shape comes."""

    def call(*args: Any, **kwargs: Any) -> Any:  # the compiler never begins in torch's own code
        return module._call_impl(*args, **kwargs)

    return torch.compile(call, dynamic=False, options=_INDUCTOR_BY_RULE)


def lacks_a_compiler(error: BaseException) -> bool:
    from torch._inductor.exc import InvalidCxxCompiler

    return isinstance(getattr(error, "inner_exception", error), InvalidCxxCompiler)


def set_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Do what `module.compile` does, or undo it with None. No name in the module changes."""
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call


def compiler_pinned() -> AbstractContextManager[Any]:
    """Keep the compiler from falling back to eager or general kernels, whatever it has seen."""
    pinned: AbstractContextManager[Any] = torch._dynamo.config.patch(
        recompile_limit=1 << 30,
        accumulated_recompile_limit=1 << 30,
        automatic_dynamic_shapes=False,
        specialize_float=True,
        suppress_errors=False,
    )
    return pinned


def graphs_compiled() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


# Autograd's numbers for its nodes, which tie a backward operation to its forward one


def newest_autograd_node() -> int:
    return int(torch._C._autograd._get_sequence_nr()) - 1


def is_newest_output(tensor: Tensor) -> bool:
    node: Any = tensor.grad_fn
    return node is not None and node._sequence_nr() == newest_autograd_node()


def running_autograd_node() -> int | None:
    """Return the number of the node whose backward pass is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


# The order in which attention's kernels are tried


def attention_order() -> list[int]:
    return list(torch._C._get_sdp_priority_order())


def set_attention_order(order: list[int]) -> None:
    torch._C._set_sdp_priority_order(order)


# The CPU and its libraries


def has_avx2() -> bool:
    return bool(torch.cpu._is_avx2_supported())


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` by oneDNN, outside autograd."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return result


def remove_kernels(library: torch.library.Library) -> None:
    """Give back the kernels that a library has replaced, without waiting for its collection."""
    library._destroy()


def mkl_mode() -> int | None:
    """Return MKL's reproducibility mode as it is in force, or None without MKL."""
    path = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    try:
        return int(ctypes.CDLL(str(path)).mkl_serv_cbwr_get(_MKL_BRANCH))
    except (OSError, AttributeError):
        return None


# Errors that have no type of their own, and can be told only by torch's words


def lacks_deterministic_kernel(error: RuntimeError) -> bool:
    return "does not have a deterministic implementation" in str(error)


def misses_cublas_workspace(error: RuntimeError) -> bool:
    """Tell whether torch asks for cuBLAS's workspace variable, as 2.9 does."""
    return "CUBLAS_WORKSPACE_CONFIG" in str(error)


def mixes_half_and_float(error: RuntimeError) -> bool:
    return "float" in str(error).lower() and any(h in str(error) for h in ("BFloat16", "Half"))


def reads_hollow_memory(error: RuntimeError) -> bool:
    return "Cannot access data pointer of Tensor (" in str(error) or 'device "meta"' in str(error)


def lacks_a_graph(error: BaseException) -> bool:
    """Tell whether a derivative was asked of something that was computed under `no_grad`."""
    return isinstance(error, RuntimeError) and "does not require grad" in str(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether memory ran out. Only a GPU's allocator has an exception type for this."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


# Slices


class _Wrapper(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> bool:
        return True  # to `set_data`, which asks whether it may


def hollow(kind: type[Tensor], shape: torch.Size, like: Tensor) -> Tensor:
    """Make a tensor without memory, whose operations go to `dispatch_hollow_to`'s function.

    A subclass's `__torch_dispatch__` would do that too. But `.data` does not hand that on, and
    torch takes other routines for a tensor that has it.
    """
    keys, tensor = torch._C.DispatchKeySet(_HOLLOW), Tensor._make_subclass(kind, like.new_empty(0))
    form: Any = {"dtype": like.dtype, "device": like.device, "_extra_dispatch_keys": keys}
    set_data(tensor, Tensor._make_wrapper_subclass(_Wrapper, shape, storage_size=0, **form))
    # This moves its storage to the meta device. TorchScript would save a null pointer as zeros.
    tensor.untyped_storage().resize_(tensor.nbytes)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_hollow(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(_HOLLOW)


@functools.cache  # which keeps the libraries, and with them what is registered
def dispatch_hollow_to(call: Callable[..., Any]) -> Any:
    every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(call, "Fake")
    aten.impl("_has_compatible_shallow_copy_type", torch.library.fallthrough_kernel, "Fake")
    return every, aten  # `set_data` asks the second


def set_data(tensor: Tensor, values: Tensor) -> None:
    """Set `.data`, past a subclass's property."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, values)


def new_dtensor(rows: Tensor, mesh: Any, shape: torch.Size) -> Tensor:
    """Wrap a process's rows where they lie. `from_local` would move them to the mesh's device."""
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    form = TensorMeta(shape, torch._prims_common.make_contiguous_strides_for(shape), rows.dtype)
    return DTensor(rows, DTensorSpec(mesh, (Shard(0),), form), requires_grad=False)


def read_only_these(reader: Any, files: Sequence[Path]) -> None:
    """Give a reader of checkpoints its files. It would take all that lie in a folder."""
    reader.fs.ls = lambda _: [*map(str, files)]


def allow_foreach(*kinds: type) -> None:
    known: list[Any] = importlib.import_module("torch.optim.optimizer")._foreach_supported_types
    known += [kind for kind in kinds if kind not in known]


def users_of(tensor: Tensor) -> int:
    """Count the tensors that share a tensor's memory, itself too."""
    storage = tensor.untyped_storage()  # which is one more
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def gather_on_the_current_stream(unit: Any) -> None:
    unit._set_unshard_async_op(True)


def unpin_buffers(unit: Any, aliases: Sequence[Tensor]) -> None:
    """Give FSDP new memory in the place of any that NumPy has seen, which it could not free."""
    parameters = unit._get_fsdp_state()._fsdp_param_group.fsdp_params
    for each, alias in zip(parameters, aliases, strict=True):
        if not (buffer := each.all_gather_outputs[0]).untyped_storage().resizable():
            buffer.data = torch.empty_like(buffer)
            alias.data = each.unsharded_param.data = buffer[: alias.numel()].view_as(alias)


def has_memory(tensor: Tensor) -> bool:
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def outside_transforms() -> Any:
    """Keep `torch.func` from wrapping the results of operations."""
    return torch._C._DisableFuncTorch()


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def writes(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def call_layer(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module with its hooks, past what `set_compiled_call` has set."""
    return module._call_impl(*args, **kwargs)


def is_tracing() -> bool:
    return torch._C._is_tracing() or torch.compiler.is_exporting()


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or COMPILED_CHILD in module._modules


# Processes


def count_process_groups_anew() -> None:
    """Reset the count that names process groups, which a failed one has raised here alone."""
    torch.distributed.distributed_c10d._world.group_count = 0


def set_default_process_group(group: Any) -> None:
    """Set what `is_initialized` asks about. A group that is passed by name works without it."""
    torch.distributed.distributed_c10d._world.default_pg = group
