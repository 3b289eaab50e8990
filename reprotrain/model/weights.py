"""Reading and writing a model's tensors under plain names.

`state_dict` leaves out non-persistent buffers, and changes its names when a model is compiled.
`load_state_dict` casts a tensor of another dtype in silence. Here all of a model's state is read,
and what does not fit exactly is refused.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import slices
from ..errors import ReprotrainError
from ..torch_private import COMPILED_CHILD, buffer_table

STATISTICS = ("running_mean", "running_var")  # of torch's norms


def plain(name: str) -> str:
    """Drop the level that `torch.compile` adds. A child called `module` keeps its name."""
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return each parameter once, tied ones under their first name."""
    return {plain(name): parameter for name, parameter in model.named_parameters()}


def buffer_slots(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Say where each buffer lives, the non-persistent and the still empty included."""
    return {
        plain(f"{path}.{name}" if path else name): (module, name)
        for path, module in model.named_modules()
        for name, _ in buffer_table(module).items()  # a scripted module's has no __iter__
    }


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def read(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the dense tensors of `state_dict`, and the rest of the model's state."""
    state = {plain(name): value for name, value in model.state_dict().items()}
    weights = {k: v for k, v in state.items() if isinstance(v, Tensor) and not v.is_sparse}
    buffers = {k: buffer_table(module)[name] for k, (module, name) in buffer_slots(model).items()}
    return weights, {k: v for k, v in (state | buffers).items() if k not in weights}


def write(model: nn.Module, stored: Mapping[str, Any], device: torch.device) -> None:
    """Load both results of `read`, strictly. A weight is in half or in float32 as it was stored."""
    for name, parameter in parameters(model).items():
        if name in stored and _is_half(stored[name]) != _is_half(parameter):
            parameter.data = parameter.data.to(stored[name].dtype)
    for key, (module, name) in buffer_slots(model).items():
        if key in stored:
            set_buffer(module, name, stored[key], device)
    state = model.state_dict()
    _check_ties({plain(k): p for k, p in model.named_parameters(remove_duplicate=False)}, stored)
    if (wanted := {*map(plain, state), *buffer_slots(model)}) != (given := set(stored)):
        raise ReprotrainError(
            "The checkpoint does not fit the model. "
            f"Only in the model: {', '.join(sorted(wanted - given)) or 'nothing'}. "
            f"Only in the checkpoint: {', '.join(sorted(given - wanted)) or 'nothing'}."
        )
    for name, value in state.items():
        new = stored[plain(name)]
        if isinstance(value, Tensor) and (value.shape, value.dtype) != (new.shape, new.dtype):
            raise _misfit(plain(name), new, value)
        state[name] = new
    model.load_state_dict(state)


def widen(model: nn.Module, dtype: torch.dtype) -> None:
    """Convert a model to `dtype` if it trains narrower weights, in which small steps round away."""

    def is_narrower(tensor: Tensor) -> bool:
        return _is_half(tensor) or (tensor.dtype, dtype) == (torch.float32, torch.float64)

    if dtype == torch.float64 or any(_is_half(p) and p.requires_grad for p in model.parameters()):
        for tensor in filter(is_narrower, [*model.parameters(), *model.buffers()]):
            tensor.data = tensor.data.to(dtype)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    named = model.named_buffers()
    return {plain(name): each for name, each in named if name.endswith(STATISTICS)}


def set_buffer(module: nn.Module, name: str, value: Tensor | None, device: torch.device) -> None:
    """Set a buffer: in place, so that aliases hold, unless it has changed its form."""
    old, value = buffer_table(module)[name], slices.whole(value)
    if (
        old is not None
        and value is not None
        and (old.shape, old.dtype) == (value.shape, value.dtype)
        and old.grad_fn is None
        and (old.is_sparse or 0 not in old.stride())  # an expanded tensor cannot be written to
    ):
        old.detach().copy_(value)
        return
    buffer_table(module)[name] = None if value is None else value.to(device, copy=True)


def inherit(model: nn.Module, stored: Mapping[str, Any], device: torch.device) -> list[str]:
    """Start a model from an earlier one, which may have been smaller. Return what is new.

    An old tensor fills the leading corner of its successor, so old ids keep their rows.
    """
    weights, rest = read(model)
    state = weights | rest
    if not parameters(model).keys() & stored.keys():
        raise ReprotrainError("The model shares no parameter name with the one it starts from.")
    learned = {plain(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    _check_ties(learned, stored)
    for name in sorted(state.keys() & stored.keys()):  # all processes gather in one order
        old, new = stored[name], state[name]
        fits = isinstance(old, Tensor) and isinstance(new, Tensor) and fits_in(old, new)
        if name in learned and not fits:
            raise _misfit(name, old, new)
        state[name] = grown(old, new.cpu()) if fits and not old.is_sparse else old
    # A tied name that the earlier model lacks must not write its fresh values over the other's.
    inherited = {learned[name]: state[name] for name in learned if name in stored}
    state |= {name: inherited[p] for name, p in learned.items() if p in inherited}
    write(model, state, device)
    return [name for name, p in parameters(model).items() if p not in inherited]


def fits_in(old: Tensor, new: Tensor) -> bool:
    return old.dim() == new.dim() and all(a <= b for a, b in zip(old.shape, new.shape, strict=True))


def grown(old: Tensor, new: Tensor) -> Tensor:
    """Return a copy of `new` with `old` in its leading corner."""
    result = new.detach().clone()
    result[tuple(map(slice, old.shape))] = old.to(new.device)
    return result


def _check_ties(parameters: Mapping[str, Tensor], stored: Mapping[str, Any]) -> None:
    """Refuse tied parameters whose stored values differ, since they can take only one."""
    first_names: dict[Tensor, str] = {}
    for name, parameter in parameters.items():
        first = first_names.setdefault(parameter, name) if name in stored else name
        if first != name and not _are_equal(stored[first], stored[name]):
            raise ReprotrainError(
                f"'{first}' and '{name}' are tied in this model, but differ in the one that it "
                "starts from, so one of them would be lost. Untie them here, or tie them there."
            )


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.cpu(), b.cpu(), 0, 0, equal_nan=True)


def _misfit(name: str, stored: Tensor, wanted: Tensor) -> ReprotrainError:
    return ReprotrainError(
        f"'{name}' is {list(stored.shape)} {stored.dtype} in the checkpoint, but "
        f"{list(wanted.shape)} {wanted.dtype} in the model. Build the model with the stored sizes."
    )
