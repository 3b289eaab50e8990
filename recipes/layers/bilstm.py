"""A stacked bidirectional LSTM that repeats under one seed on every device."""

import torch
from torch import Tensor, nn

from reprotrain import on_host

from .precision import widened


def reverse(sequences: Tensor, lengths: Tensor) -> Tensor:
    """Reverse the real tokens of each row of [B, T, D], leaving the padding at the end."""
    rows, steps = sequences.shape[:2]
    place = torch.arange(steps, device=sequences.device)
    mirror = torch.where(place < lengths[:, None], lengths[:, None] - 1 - place, place)
    mirror = mirror + steps * torch.arange(rows, device=sequences.device)[:, None]
    return sequences.flatten(0, 1).index_select(0, mirror.flatten()).view_as(sequences)


class BiLSTM(nn.Module):
    """One-layer, one-way LSTMs with ordinary dropout between the layers.

    cuDNN's multi-layer LSTM keeps dropout state that no generator holds, the known
    cause of runs that differ under one seed. Here there is none.
    """

    def __init__(self, inputs: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        sizes = [inputs] + [width] * (layers - 1)
        self.rightward = nn.ModuleList(nn.LSTM(n, width // 2, batch_first=True) for n in sizes)
        self.leftward = nn.ModuleList(nn.LSTM(n, width // 2, batch_first=True) for n in sizes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Return outputs [B, T, width] and each layer's final (h, c), both [B, width]."""
        finals = []
        for depth, (right, left) in enumerate(zip(self.rightward, self.leftward, strict=True)):
            if depth:
                x = self.dropout(x)
            forth, h_right, c_right = _run(right, x, lengths)
            back, h_left, c_left = _run(left, reverse(x, lengths), lengths)
            x = torch.cat([forth, reverse(back, lengths)], -1)
            finals.append((torch.cat([h_right, h_left], -1), torch.cat([c_right, c_left], -1)))
        return x, finals

    def outputs(self, x: Tensor, lengths: Tensor) -> Tensor:
        """The first result of `forward` alone, which takes one call of each LSTM."""
        with torch.autocast(x.device.type, enabled=False):
            for depth, (right, left) in enumerate(zip(self.rightward, self.leftward, strict=True)):
                x = self.dropout(x) if depth else widened(x)
                x = torch.cat([right(x)[0], reverse(left(reverse(x, lengths))[0], lengths)], -1)
        return x


def _run(lstm: nn.Module, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Run one LSTM over padded rows; return outputs and the state at each row's end.

    A packed sequence would do, but on a CPU it leaves the fused kernel for a loop that
    is about half as fast. So the kernel runs from each distinct length to the next.
    """
    outputs, state, start = [], None, 0
    h_end = c_end = x.new_zeros(())
    for stop in sorted(set(on_host(lengths).tolist())):
        with torch.autocast(x.device.type, enabled=False):  # not every CPU has a half LSTM
            output, state = lstm(widened(x[:, start:stop]), state)
        ends_here = (lengths == stop)[:, None]
        h_end = torch.where(ends_here, state[0][0], h_end)
        c_end = torch.where(ends_here, state[1][0], c_end)
        outputs.append(output)
        start = stop
    padding = (0, 0, 0, x.shape[1] - start)
    return nn.functional.pad(torch.cat(outputs, 1), padding), h_end, c_end
