"""The decoder's pass over a training batch, with its backward pass written by hand.

Autograd records some 40 small operations for each target position, and at each one it fills and
adds a gradient as large as the encoded source. Here the backward loop does only what depends on the
position after it. All else is done once, for all N tokens together.

Shapes are as in `model.py`, with L layers. A tensor of N rows has the tokens step by step.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import pad_sequence


class Decoding(torch.autograd.Function):
    """Computes what `Stepper` does at each position in turn, and returns the outputs [N, H]."""

    @staticmethod
    def forward(
        ctx: Any,
        alive: list[int],
        kept: Tensor,  # [L, N, H], the dropout after each layer; the last is after the attention
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        first_h: Tensor,  # [L, B, H]
        first_c: Tensor,
        word_gates: Tensor,  # [N, 4H]
        biases: Tensor,  # [L, 4H]
        out_weight: Tensor,  # [H, 2H]
        *weights: Tensor,  # each [4H, 2H]
    ) -> Tensor:
        layers, tokens, width = kept.shape
        inputs = kept.new_empty(layers, tokens, 2 * width)  # from below, beside the last h
        gates = biases[:, None].repeat(1, tokens, 1)
        gates[0] += word_gates
        old_c, new_c = torch.empty_like(kept), torch.empty_like(kept)
        attention = kept.new_empty(tokens, 1, keys.shape[1])
        joined = kept.new_empty(tokens, 2 * width)  # the context, beside the top layer's h
        outputs = kept.new_empty(tokens, width)

        x, hs, cs = torch.zeros_like(first_h[0]), list(first_h), list(first_c)
        for now, rows in _steps(alive):
            for depth, weight in enumerate(weights):
                x = x * kept[depth - 1, now] if depth else x[rows]
                both = torch.cat([x, hs[depth][rows]], 1, out=inputs[depth, now])
                gate = gates[depth, now].add_(both @ weight.T)
                enter, forget, candidate, leave = gate.chunk(4, 1)
                old = old_c[depth, now].copy_(cs[depth][rows])
                c = cs[depth] = torch.mul(forget.sigmoid_(), old, out=new_c[depth, now])
                c.addcmul_(enter.sigmoid_(), candidate.tanh_())
                x = hs[depth] = c.tanh().mul_(leave.sigmoid_())
            attention[now] = torch.baddbmm(mask[rows], x[:, None], keys[rows].mT).softmax(-1)
            context = torch.bmm(attention[now], values[rows])[:, 0]
            both = torch.cat([context, x], 1, out=joined[now])
            x = outputs[now].copy_(both @ out_weight.T).tanh_() * kept[-1, now]

        ctx.alive = alive
        found = inputs, gates, old_c, new_c, attention, joined, outputs
        ctx.save_for_backward(*found, kept, keys, values, out_weight, *weights)
        return outputs * kept[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gates, old_c, new_c, attention, joined, outputs, *given = ctx.saved_tensors
        kept, keys, values, out_weight, *weights = given
        layers, _, width = kept.shape

        # Each of these starts as a slope. The loop multiplies it by the gradient that arrives.
        d_out = (1 - outputs * outputs).mul_(kept[-1])
        d_gates, h_by_c = _slopes(gates, old_c, new_c)
        d_scores, d_context = attention.clone(), torch.empty_like(outputs)
        forget = gates[..., width : 2 * width]

        # What the next position passes back. It is 0 for a sentence that ends before that one.
        d_feed = kept.new_zeros(len(keys), width)
        d_h, d_c = kept.new_zeros(2, layers, len(keys), width)
        for now, rows in reversed(_steps(ctx.alive)):
            d_joined = d_out[now].mul_(d_outputs[now] + d_feed[rows]) @ out_weight
            d_context[now], d_x = d_joined.chunk(2, 1)
            d_attention = torch.bmm(d_context[now, None], values[rows].mT)
            d_attention -= (d_attention * attention[now]).sum(-1, keepdim=True)
            d_x = d_x + torch.bmm(d_scores[now].mul_(d_attention), keys[rows])[:, 0]
            for depth in reversed(range(layers)):
                d_x, d_gate = d_x + d_h[depth, rows], d_gates[depth, now]
                d_cell = d_c[depth, rows].addcmul_(d_x, h_by_c[depth, now])
                d_gate[:, :3].mul_(d_cell[:, None])
                d_gate[:, 3].mul_(d_x)
                d_cell.mul_(forget[depth, now])
                d_x, d_h[depth, rows] = (d_gate.flatten(1) @ weights[depth]).chunk(2, 1)
                d_x = d_x * kept[depth - 1, now] if depth else d_x
            d_feed[rows] = d_x

        def by_sentence(tokens: Tensor) -> Tensor:
            """[N, D] -> [B, T, D], with 0 after a sentence's end."""
            return pad_sequence(list(tokens.split(ctx.alive)))

        d_keys = by_sentence(d_scores[:, 0]).mT @ by_sentence(joined[:, width:])
        d_values = by_sentence(attention[:, 0]).mT @ by_sentence(d_context)
        d_gates = d_gates.flatten(2)
        uses = zip([d_out, *d_gates], [joined, *inputs], strict=True)
        d_weights = [gradient.T @ used_on for gradient, used_on in uses]
        return None, None, d_keys, d_values, None, d_h, d_c, d_gates[0], d_gates.sum(1), *d_weights


def _steps(alive: list[int]) -> list[tuple[slice, slice]]:
    """For each position, its rows among the N tokens, and among the B sentences."""
    ends = itertools.accumulate(alive)
    return [(slice(end - count, end), slice(count)) for end, count in zip(ends, alive, strict=True)]


def _slopes(gates: Tensor, old_c: Tensor, new_c: Tensor) -> tuple[Tensor, Tensor]:
    """Of c by the first three gates and of h by the fourth, [L, N, 4, H]; and of h by c."""
    gates, squashed = gates.unflatten(2, (4, -1)), new_c.tanh()
    enter, _, candidate, leave = gates.unbind(2)
    slopes = torch.addcmul(gates, gates, gates, value=-1)  # a sigmoid's
    slopes[:, :, 0].mul_(candidate)
    slopes[:, :, 1].mul_(old_c)
    torch.addcmul(enter, enter * candidate, candidate, value=-1, out=slopes[:, :, 2])
    slopes[:, :, 3].mul_(squashed)
    return slopes, torch.addcmul(leave, leave * squashed, squashed, value=-1)
