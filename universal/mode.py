"""A dispatch mode puts our operations in torch's place, and refuses those that we lack.

It sees each of torch's operations below autograd, so backward passes go through it as
forward ones do. Our kernels run outside it: what they call is torch's own.
"""

import contextlib
import functools
import importlib
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reprotrain import torch_private
from reprotrain.errors import ReprotrainError
from reprotrain.installation import PACKAGE, UNIVERSAL

from . import products, scalars
from .operations import COMPOSITES, EXACT_OPERATIONS, KERNELS
from .operations.table import Kernel, Unsupported, is_basic

Handler = Callable[..., Any]


class _Replacements:
    """Applies the process-wide patches for as long as any thread is in a run."""

    def __init__(self) -> None:
        self.users, self.lock, self.undoing = 0, threading.Lock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self._replace(self.undoing)
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.undoing.close()

    def _replace(self, stack: contextlib.ExitStack) -> None:
        importlib.import_module(torch_private.COMPILER_MODULE)  # which notes `math`'s functions
        starting = threading.Thread, "start", _starting_within(threading.Thread.start)
        functions = scalars.replacements(lambda: self.users > 0)
        for owner, name, value in [starting, *functions, *torch_private.formulas_of_a_cpu()]:
            stack.enter_context(_set(owner, name, value))
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        stack.enter_context(torch_private.composites_replaced(COMPOSITES))
        stack.callback(products.clear_cache)


_replacements = _Replacements()
_this_thread = threading.local()


@contextlib.contextmanager
def universal_arithmetic() -> Iterator[None]:
    """Use universal arithmetic in this thread, and in those that it starts."""
    with (
        _replacements,
        # With these libraries, torch would take a layer past the operations that we know.
        _set(torch.backends.mkldnn, "enabled", False),
        _set(torch.backends.cudnn, "enabled", False),
        contextlib.nullcontext() if vars(_this_thread) else _in_this_thread(),
    ):
        yield


@contextlib.contextmanager
def _in_this_thread() -> Iterator[None]:
    _this_thread.is_within = True
    try:
        with torch_private.dispatching_to(_dispatch):
            yield
    finally:
        del _this_thread.is_within


@contextlib.contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _starting_within(start: Callable[..., None]) -> Callable[..., None]:
    def start_within(thread: threading.Thread) -> None:
        if vars(_this_thread):
            vars(thread)["run"] = _in_this_thread()(thread.run)
        start(thread)

    return start_within


def _dispatch(operation: Any, args: Any, kwargs: Any) -> Any:
    # A thread may outlive the run that started it.
    handler = _handler_for(operation) if _replacements.users else operation
    try:
        return handler(*args, **kwargs)
    except Unsupported as error:
        raise _refusal(operation, str(error)) from None


@functools.cache
def _handler_for(operation: Any) -> Handler:
    library, name, _ = str(operation).split(".")
    functional = name if name.endswith("__") else name.removesuffix("_")
    full = functional if library == "aten" else f"{library}.{functional}"
    if full in EXACT_OPERATIONS:
        return operation  # type: ignore[no-any-return]
    if full.startswith("_foreach_"):
        return _within(functools.partial(_one_by_one, name.removeprefix("_foreach_")))
    if library == "aten" and (kernel := KERNELS.get(name) or KERNELS.get(functional)):
        return _by_kernel(operation, kernel, in_place=name not in KERNELS)
    if composite := torch_private.composite_of(operation):  # these come whole in inference mode
        return _within(composite)
    return functools.partial(_on_integers_only, operation)


def _within(function: Handler) -> Handler:
    return torch_private.dispatching_to(_dispatch)(function)


def _one_by_one(name: str, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    count = len(next(each for each in args if isinstance(each, list)))
    results = []
    for place in range(count):
        own = [each[place] if isinstance(each, list) else each for each in args]
        if name.startswith("addc") and len(own) > 3:
            kwargs = {"value": own.pop()}
        if name.startswith(("maximum", "minimum")):  # which take no plain number
            name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
        owner = Tensor if isinstance(own[0], Tensor) else torch
        results.append(getattr(owner, name)(*own, **kwargs))
    return None if name.endswith("_") else results


def _by_kernel(operation: Any, kernel: Kernel, in_place: bool) -> Handler:
    outs = torch_private.out_arguments(operation)

    def handle(*args: Any, **kwargs: Any) -> Any:
        if kernel.is_exact is not None and kernel.is_exact(*args, **kwargs):
            return operation(*args, **kwargs)
        tensors = _tensors_in(*args, *kwargs.values())
        if any(tensor.is_meta for tensor in tensors):
            return operation(*args, **kwargs)
        if not kernel.for_integers and not any(map(_is_float, tensors)):
            result = operation(*args, **kwargs)
            if not any(map(_is_float, _tensors_in(result))):
                return result
        for tensor in tensors:
            if not (is_basic(tensor) or kernel.takes(tensor)):
                kind = tensor.dtype if tensor.layout is torch.strided else tensor.layout
                raise Unsupported(f"for {kind}")
        targets = [kwargs.pop(name) for name in outs] or args[:in_place]
        if outs and not _tensors_in(*args):  # it makes a tensor, of the type of `out`
            kwargs["dtype"] = targets[0].dtype
        result = kernel.compute(*args, **kwargs)
        return _stored(result, targets, may_resize=not in_place) if targets else result

    return handle


def _stored(result: Any, targets: Any, may_resize: bool) -> Any:
    for value, target in zip(_tensors_in(result), targets, strict=True):
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(f"A result of {value.dtype} cannot be stored as {target.dtype}.")
        if may_resize and target.shape != value.shape:
            target.resize_(value.shape)
        target.copy_(value)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _on_integers_only(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own operation if it has only integers, on which it is exact."""
    is_doubtful = (
        operation.namespace != "aten" or torch.Tag.nondeterministic_seeded in operation.tags
    )
    if is_doubtful or any(map(_is_float, _tensors_in(*args, *kwargs.values()))):
        raise Unsupported
    result = operation(*args, **kwargs)
    if any(map(_is_float, _tensors_in(result))):
        raise Unsupported
    return result


def _tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def _is_float(tensor: Tensor) -> bool:
    return (tensor.dtype.is_floating_point or tensor.dtype.is_complex) and not tensor.is_meta


def _refusal(operation: Any, case: str) -> ReprotrainError:
    """Build the error, naming the innermost line that is neither torch's nor ours."""
    folders = Path(torch.__file__).parent, PACKAGE, UNIVERSAL
    lines = [each for each in traceback.extract_stack() if each.filename != contextlib.__file__]
    others = [each for each in lines if not any(map(Path(each.filename).is_relative_to, folders))]
    line = (others or lines)[-1]
    where = f"{line.filename}, line {line.lineno}:\n    {line.line}"
    if torch_private.running_autograd_node() is not None:
        where = f"a backward pass, under {where}"
    name = f"{operation.overloadpacket} {case}".strip()
    return ReprotrainError(
        f"trainer.arithmetic=universal has no {name}, and torch's own may give other bits on "
        f"another machine. It was called in {where}\n"
        "Write it with the operations that docs/universal.md lists, or use native arithmetic."
    )
