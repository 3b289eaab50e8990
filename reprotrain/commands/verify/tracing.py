"""This module records each operation of a step, and finds the first that differs in two runs."""

import contextlib
import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ... import torch_private
from ...determinism.digests import digest
from ...program.code import is_users
from ...program.user_calls import scope_of
from ...state.state import State
from ...torch_private import TorchDispatchMode, tree_leaves
from ...training.loop_events import Event, StepBegins, Stepped

_PASSES = {"compute": "forward", "update": "update"}  # by the purpose of the call under way
_NO_SHARD = -1
_FROM_PYTHON = "a tensor made from Python or NumPy values"
_OUTSIDE = "Take it from self.step or from registered state, never from the clock or the process."


class Place(NamedTuple):
    module: str = ""  # the innermost
    line: str = ""  # the innermost of the user's


class Operation(NamedTuple):
    name: str
    output: str  # a digest
    numbers: str  # the arguments that are not tensors
    own_generator: bool
    which_pass: str
    shard: int
    place: Place


def source_line(frame: FrameType) -> str:
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


def trace_step(events: Iterable[Event], state: State, step: int) -> list[Operation]:
    """Run a loop until it has made a step, and return that step's operations."""
    tracer = None
    with contextlib.ExitStack() as stack:
        for event in events:
            if isinstance(event, StepBegins) and state.progress.step + 1 == step:
                tracer = _Tracer(state)
                stack.push(register_module_forward_pre_hook(tracer.module_begins))
                stack.push(register_module_forward_hook(tracer.module_ends, always_call=True))
                stack.enter_context(tracer)
            elif isinstance(event, Stepped) and state.progress.step == step:
                break
    return tracer.operations if tracer else []


class _Tracer(TorchDispatchMode):
    """Sees every operation below autograd, so those of the backward pass too."""

    def __init__(self, state: State) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scope, self.shards = scope_of(state.trainer), state.config.trainer.shards
        self.names: dict[int, str] = {}
        for path, module in state.model.named_modules():
            name = f"module {path!r}" if path else "the model"
            self.names[id(module)] = f"{name} ({type(module).__name__})"
        self.running = [""]  # the modules whose forward is under way, the innermost last
        self.origins: dict[int, Place] = {}  # of the forward operations, by their autograd nodes
        self.operations: list[Operation] = []

    def module_begins(self, module: nn.Module, inputs: Any) -> None:
        self.running.append(self.names.get(id(module), self.running[-1]))

    def module_ends(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        call = self.scope.call
        if call.purpose not in _PASSES:
            return result
        which_pass, place = self._whereabouts(_PASSES[call.purpose])
        name, arguments = func.overloadpacket.__name__, tree_leaves([args, kwargs])
        # A view computes nothing, and `empty` holds whatever was in memory.
        if "empty" not in name and (not func.is_view or name == "lift_fresh"):
            operation = Operation(
                name,
                output=digest(_outputs(name, result) or _outputs(name, args[:1])),
                numbers=", ".join(repr(x) for x in arguments if isinstance(x, int | float)),
                own_generator=any(isinstance(x, torch.Generator) for x in arguments),
                which_pass=which_pass,
                shard=call.counter % self.shards if call.purpose == "compute" else _NO_SHARD,
                place=place,
            )
            self.operations.append(operation)
        return result

    def _whereabouts(self, which_pass: str) -> tuple[str, Place]:
        place = Place(self.running[-1], _users_line())
        node = torch_private.running_autograd_node()
        if node is None:
            self.origins.setdefault(torch_private.newest_autograd_node(), place)
            return which_pass, place
        origin = self.origins.get(node, Place())
        return "backward", Place(place.module or origin.module, place.line or origin.line)


def _outputs(name: str, result: Any) -> list[Tensor]:
    """Leave out what a kernel keeps for its backward pass and does not write in full.

    That is a workspace of bytes, and all but the first result of a GPU's attention.
    """
    tensors = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.dtype != torch.uint8]
    return tensors[:1] if "attention" in name and "backward" not in name else tensors


def _users_line() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((source_line(frame) for frame in frames if is_users(frame.f_code.co_filename)), "")


def first_difference(ours: list[Operation], theirs: list[Operation], step: int) -> list[str]:
    """Describe the first operation whose output differs, if any. Its inputs were still equal."""
    shared = {op.shard for op in ours} & {op.shard for op in theirs}
    ours, theirs = ([op for op in trace if op.shard in shared] for trace in (ours, theirs))
    for a, b in zip(ours, theirs, strict=False):
        if (a.name, a.output) != (b.name, b.output):
            where = f"Step {step}, {a.which_pass} pass{a.place.module and ' of '}{a.place.module}"
            what = _FROM_PYTHON if a.name == "lift_fresh" else f"the operation {a.name}"
            lines = [f"{where}: {what} differs on equal input.", a.place.line, _cure(a, b)]
            return ["\n  ".join(filter(None, lines))]
    return []


def _cure(a: Operation, b: Operation) -> str:
    if a.name != b.name:
        path = f"The code takes another path here ({b.name} in the other run)"
        return f"{path}, on a value from outside. {_OUTSIDE}"
    if a.own_generator:
        return "It draws from its own torch.Generator. Use the global one, or self.register it."
    if a.numbers != b.numbers:
        return f"It is given a number that differs ({a.numbers} against {b.numbers}). {_OUTSIDE}"
    if a.name in ("lift_fresh", "scalar_tensor"):
        return (
            "Its values come from outside torch. "
            "Draw with torch, random or np.random.<function>, which are keyed."
        )
    return "It is not deterministic, or reads undeclared state. Replace it, or register that state."
