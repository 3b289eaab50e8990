"""Beam search over a batch of sentences."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from reprotrain.kernels import product

from ..layers.precision import widened
from ..text.vocabulary import END, PAD, START, UNKNOWN
from .config import SearchConfig
from .model import Brnn, Memory, Stepper


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]
    attended: list[int]  # for each token, the source position with the most attention


@torch.no_grad()
def beam_search(
    model: Brnn, source: Tensor, lengths: Tensor, config: SearchConfig, max_len: int
) -> list[Hypothesis]:
    """Return the best translation of each row. No row's result depends on another row.

    A sentence leaves the batch when its likeliest continuation is the end token.
    """
    device = source.device
    memory, state = model.encode(source, lengths)
    step, generator = Stepper(model.decoder), model.decoder.generator
    limits = (lengths * config.max_ratio + config.max_extra).long().clamp(max=max_len - 2)
    best = [Hypothesis(-torch.inf, [], [])] * len(source)
    sentence = torch.arange(len(source), device=device)  # [B], those still being searched
    scores = torch.zeros(len(source), 1, device=device)  # [B, K]; K is 1 at the first step
    tokens = torch.full((len(source),), START, device=device)
    history = source.new_zeros(len(source), 0, 2)  # [B * K, steps, (token, attended)]
    banned = [PAD, START] if config.copy_unknown else [PAD, START, UNKNOWN]

    while len(sentence):
        length, (rows, beams) = history.shape[1], scores.shape
        distinct, position = tokens.unique(return_inverse=True)  # beams share many words
        state, attention = step(model.decoder.embed(distinct)[position], state, memory)
        logits = widened(product(state.feed, generator.weight.T)).add_(generator.bias)
        logp = logits.log_softmax(-1)  # [B * K, V]
        ending = scores + logp[:, END].view(rows, beams)
        logp[:, [*banned, END]] = -torch.inf
        word_scores, words = _top(logp, min(config.beam, logp.shape[1]))
        options = (scores.view(-1, 1) + word_scores).view(rows, -1)
        scores, choice = options.topk(min(config.beam, options.shape[1]))

        out_of_room = limits[sentence] <= length
        finishes = (ending >= scores[:, -1:]) | out_of_room[:, None]
        for row, beam in finishes.nonzero().tolist():
            score = ending[row, beam].item() / math.pow(length + 1, config.length_penalty)
            if score > best[index := int(sentence[row])].score:
                best[index] = Hypothesis(score, *history[row * beams + beam].T.tolist())

        going = ((ending.amax(1) < scores[:, 0]) & ~out_of_room).nonzero()[:, 0]
        parents = (going[:, None] * beams + choice[going] // words.shape[1]).flatten()
        tokens = words.view(rows, -1).gather(1, choice)[going].flatten()
        latest = torch.stack([tokens, attention.flatten(0, 1).argmax(1)[parents]], 1)
        history = torch.cat([history[parents], latest[:, None]], 1)
        state, scores, sentence = state.select(parents), scores[going], sentence[going]
        if len(going) < rows:
            memory = Memory(*(part[going] for part in memory))
    return best


def _top(values: Tensor, k: int, block: int = 64) -> tuple[Tensor, Tensor]:
    """`values.topk(k)` for wide rows: only the k blocks with the largest maxima can hold it."""
    rows, width = values.shape
    whole = width // block * block
    if whole < 4 * k * block:
        top = values.topk(k)
        return top.values, top.indices
    blocks = values[:, :whole].unflatten(1, (-1, block)).amax(2).topk(k).indices
    inside = (blocks[:, :, None] * block + torch.arange(block, device=values.device)).flatten(1)
    tail = torch.arange(whole, width, device=values.device).expand(rows, -1)
    columns = torch.cat([inside, tail], 1)
    top = values.gather(1, columns).topk(k)
    return top.values, columns.gather(1, top.indices)
