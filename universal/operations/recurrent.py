"""These composites compute LSTM, GRU and plain recurrent layers.

Each is computed on packed sequences: the rows of all positions end to end, with fewer rows at the
later positions. A padded batch is the case in which all have as many.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .table import composite

State = list[Tensor]  # h, and for an LSTM c too
Cell = Callable[[Tensor, Tensor, State], State]  # from the input's share of the gates, and h's


def _lstm(from_x: Tensor, from_h: Tensor, state: State) -> State:
    gates = from_x + from_h
    input_gate, forget_gate, _, output_gate = gates.sigmoid().chunk(4, -1)
    c = forget_gate * state[1] + input_gate * gates.chunk(4, -1)[2].tanh()
    return [output_gate * c.tanh(), c]


def _gru(from_x: Tensor, from_h: Tensor, state: State) -> State:
    width = state[0].shape[-1]
    (x_gates, x_new), (h_gates, h_new) = (each.split(2 * width, -1) for each in (from_x, from_h))
    reset, keep = (x_gates + h_gates).sigmoid().chunk(2, -1)
    new = (x_new + reset * h_new).tanh()
    return [new + keep * (state[0] - new)]


def _one_way(
    cell: Cell,
    rows: Tensor,
    sizes: list[int],
    state: State,
    weights: Sequence[Tensor],
    is_backward: bool,
) -> tuple[Tensor, State]:
    of_x, of_h, *others = weights
    projection = others.pop() if len(others) % 2 else None
    x_bias, h_bias = others or (None, None)
    order, outputs = -1 if is_backward else 1, []
    for from_x in F.linear(rows, of_x, x_bias).split(sizes)[::order]:
        is_all = len(from_x) == len(state[0])
        alive = state if is_all else [each[: len(from_x)] for each in state]
        new = cell(from_x, F.linear(alive[0], of_h, h_bias), alive)
        if projection is not None:
            new[0] = F.linear(new[0], projection)
        outputs.append(new[0])
        if not is_all:
            new = [torch.cat([a, b[len(a) :]]) for a, b in zip(new, state, strict=True)]
        state = new
    return torch.cat(outputs[::order]), state


def _packed(
    cell: Cell,
    rows: Tensor,
    sizes: Tensor,
    first: Tensor | State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    both_ways: bool,
) -> tuple[Tensor, ...]:
    first, ways = [first] if isinstance(first, Tensor) else first, 1 + both_ways
    each, finals = len(weights) // (layers * ways), []
    for layer in range(layers):
        rows, outputs = F.dropout(rows, dropout, training and layer > 0), []
        for way in range(ways):
            n = layer * ways + way
            state, own = [part[n] for part in first], weights[n * each : (n + 1) * each]
            output, final = _one_way(cell, rows, sizes.tolist(), state, own, way > 0)
            outputs.append(output)
            finals.append(final)
        rows = torch.cat(outputs, 1)
    return rows, *map(torch.stack, zip(*finals, strict=True))


def _padded(cell: Cell, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *settings, batch_first = arguments
    x = x.transpose(0, 1) if batch_first else x
    sizes = torch.full((len(x),), x.shape[1], device="cpu")
    rows, *finals = _packed(cell, x.flatten(0, 1), sizes, *settings)
    y = rows.unflatten(0, x.shape[:2])
    return y.transpose(0, 1) if batch_first else y, *finals


def _one_step(
    cell: Cell,
    x: Tensor,
    state: Tensor | State,
    of_x: Tensor,
    of_h: Tensor,
    x_bias: Tensor | None = None,
    h_bias: Tensor | None = None,
) -> Any:
    state = [state] if isinstance(state, Tensor) else state
    new = cell(F.linear(x, of_x, x_bias), F.linear(state[0], of_h, h_bias), state)
    return new[0] if len(new) == 1 else tuple(new)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_x, from_h, _: [(from_x + from_h).tanh()],
    "rnn_relu": lambda from_x, from_h, _: [(from_x + from_h).relu()],
}
for _name, _cell in _CELLS.items():
    for _form, _function in ((".input", _padded), (".data", _packed), ("_cell", _one_step)):
        composite(_name + _form)(functools.partial(_function, _cell))
