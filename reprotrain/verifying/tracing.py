"""Recording each operation of a step, and finding the first that differs between two records."""

import linecache
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..parts.digests import digest
from ..storage.provenance import is_users
from ..training.step import Step

_SHARD = Step._compute_shard.__code__
_UPDATE = Step._update.__code__


class Operation(NamedTuple):
    name: str
    output: str  # a digest
    numbers: str  # the arguments that are not tensors
    own_generator: bool
    phase: str
    shard: int
    module: str
    line: str


def source_line(frame: FrameType) -> str:
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


class Tracer(TorchDispatchMode):
    """Sees every operation below autograd, so those of the backward pass too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names = {
            id(module): f"{f'module {path!r}' if path else 'the model'} ({type(module).__name__})"
            for path, module in model.named_modules()
        }
        self.operations: list[Operation] = []
        self.origins: dict[int, tuple[str, str]] = {}  # by autograd's number for the node
        self.shard = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        phase, module, line = self._place()
        name, arguments = func.overloadpacket.__name__, tree_leaves([args, kwargs])
        if phase == "forward":
            self.origins.setdefault(torch._C._autograd._get_sequence_nr() - 1, (module, line))
        # A view computes nothing, and `empty` holds whatever was in memory, as a workspace may.
        if phase and "empty" not in name and (not func.is_view or name == "lift_fresh"):
            outputs = [
                x for x in tree_leaves(result) if isinstance(x, Tensor) and x.dtype != torch.uint8
            ]
            outputs = outputs or [x for x in tree_leaves(args[:1]) if isinstance(x, Tensor)]
            numbers = ", ".join(repr(x) for x in arguments if isinstance(x, int | float))
            private = any(isinstance(x, torch.Generator) for x in arguments)
            self.operations.append(
                Operation(name, digest(outputs), numbers, private, phase, self.shard, module, line)
            )
        return result

    def _place(self) -> tuple[str, str, str]:
        """The phase, the innermost module, and the innermost line of the user's."""
        phase = module = line = ""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not phase:
            code = frame.f_code
            if code is _SHARD:
                phase, self.shard = "forward", frame.f_locals["shard"].number
            elif code is _UPDATE:
                phase, self.shard = "update", -1
            if not module and code.co_varnames[:1] == ("self",):
                module = self.names.get(id(frame.f_locals.get("self")), "")
            if not line and is_users(code.co_filename):
                line = source_line(frame)
            frame = frame.f_back
        if (node := torch._C._current_autograd_node()) is not None:
            origin = self.origins.get(node._sequence_nr(), ("", ""))
            return "backward", module or origin[0], line or origin[1]
        return phase, module, line


def first_difference(
    ours: Sequence[Operation], theirs: Sequence[Operation], step: int
) -> str | None:
    """Describe the first operation whose output differs. All before it, its inputs, were equal."""
    shared = {op.shard for op in ours} & {op.shard for op in theirs}
    ours, theirs = ([op for op in trace if op.shard in shared] for trace in (ours, theirs))
    pair = next(((a, b) for a, b in zip(ours, theirs, strict=False) if a[:2] != b[:2]), None)
    if pair is None:
        return None
    a, b = pair
    outside = (
        "Take it from self.step or from registered state, never from the clock or the process."
    )
    if a.name != b.name:
        cure = (
            f"The code takes another path here ({b.name} in the other run), "
            f"on a value from outside. {outside}"
        )
    elif a.own_generator:
        cure = (
            "It draws from a torch.Generator of its own. Use the global one, or self.register it."
        )
    elif a.numbers != b.numbers:
        cure = f"It is given a number that differs ({a.numbers} against {b.numbers}). {outside}"
    elif a.name in ("lift_fresh", "scalar_tensor"):
        cure = (
            "Its values come from outside torch. Draw with torch, "
            "random or np.random.<function>, which are keyed."
        )
    else:
        cure = (
            "It is not deterministic, or reads state that is not declared. Replace it, "
            "or register that state."
        )
    where = f" of {a.module}" * bool(a.module)
    what = (
        "a tensor made from Python or NumPy values"
        if a.name == "lift_fresh"
        else f"the operation {a.name}"
    )
    lines = [f"Step {step}, {a.phase} pass{where}: {what} differs on equal input.", a.line, cure]
    return "\n  ".join(filter(None, lines))
