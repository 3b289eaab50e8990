"""OpenNMT-py's `brnn`: a BiLSTM encoder and an input-feeding decoder with attention.

Shapes: B sentences, S source and T target tokens, K hypotheses a sentence, H width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reprotrain.kernels import product

from ..layers.bilstm import BiLSTM
from .config import BrnnConfig
from .decoding import Decoding


class Memory(NamedTuple):
    """The encoded source."""

    keys: Tensor  # [B, S, H], already through the attention's matrix
    values: Tensor  # [B, S, H]
    mask: Tensor  # [B, 1, S], 0 at tokens and -inf at padding


class State(NamedTuple):
    """What the decoder carries from token to token; each tensor is [B * K, H]."""

    feed: Tensor  # the attention's last output
    h: list[Tensor]
    c: list[Tensor]

    def select(self, rows: Tensor | slice) -> "State":
        return State(self.feed[rows], [h[rows] for h in self.h], [c[rows] for c in self.c])


class Encoder(nn.Module):
    def __init__(self, words: int, config: BrnnConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, config.width, sparse=config.sparse_embeddings)
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.lstm = BiLSTM(config.width, config.width, config.layers, config.dropout)

    def forward(self, source: Tensor, lengths: Tensor) -> tuple[Tensor, State]:
        values, finals = self.lstm(self.dropout(self.embedding(source)), lengths)
        h, c = map(list, zip(*finals, strict=True))
        return values, State(torch.zeros_like(h[0]), h, c)


class Cell(nn.Module):
    """The parameters of an LSTM cell, with the input and hidden matrices side by side."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4 * width, 2 * width))
        self.input_bias = nn.Parameter(torch.empty(4 * width))
        self.hidden_bias = nn.Parameter(torch.empty(4 * width))


class Decoder(nn.Module):
    def __init__(self, words: int, config: BrnnConfig) -> None:
        super().__init__()
        width = config.width
        sparse = config.sparse_embeddings and not config.tie_embeddings
        self.embedding = nn.Embedding(words, width, sparse=sparse)
        self.embedding_dropout = nn.Dropout(config.embedding_dropout)
        # The first cell's matrix for the word, kept apart: it is applied to all steps at once.
        self.word_gates = nn.Linear(width, 4 * width, bias=False)
        self.cells = [Cell(width) for _ in range(config.layers)]
        self.layers = nn.ModuleList(self.cells)
        self.attention_in = nn.Linear(width, width, bias=False)
        self.attention_out = nn.Linear(2 * width, width, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.generator = nn.Linear(width, words)
        if config.tie_embeddings:
            self.generator.weight = self.embedding.weight

    def embed(self, tokens: Tensor) -> Tensor:
        """The tokens' share of the first cell's gates: [N] -> [N, 4H]."""
        gates: Tensor = self.word_gates(self.embedding_dropout(self.embedding(tokens)))
        return gates


class Stepper:
    """The decoder's step, set up for one pass over a batch."""

    def __init__(self, decoder: Decoder) -> None:
        self.dropout = decoder.dropout
        self.weights = [cell.weight for cell in decoder.cells]
        self.biases = [cell.input_bias + cell.hidden_bias for cell in decoder.cells]
        self.out_weight = decoder.attention_out.weight

    def __call__(self, word_gates: Tensor, state: State, memory: Memory) -> tuple[State, Tensor]:
        """Return the next state, whose `feed` is the output, and the attention [B, K, S]."""
        x, hs, cs = state.feed, [], []
        for depth, weight in enumerate(self.weights):
            x = self.dropout(x) if depth else x
            both = torch.cat([x, state.h[depth]], 1)
            gates = _linear(both, weight) + self.biases[depth]  # [B * K, 4H]
            enter, forget, candidate, leave = (gates if depth else gates + word_gates).chunk(4, 1)
            c = torch.addcmul(forget.sigmoid() * state.c[depth], enter.sigmoid(), candidate.tanh())
            x = leave.sigmoid() * c.tanh()
            hs.append(x)
            cs.append(c)
        query = x.view(len(memory.keys), -1, x.shape[1])  # [B, K, H]
        attention = (query @ memory.keys.mT + memory.mask).softmax(-1)
        context = (attention @ memory.values).flatten(0, 1)  # [B * K, H]
        output = _linear(torch.cat([context, x], 1), self.out_weight).tanh()
        return State(self.dropout(output), hs, cs), attention


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`. A search needs no gradient, so it can take the quicker product."""
    is_plain = torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type)
    return F.linear(x, weight) if is_plain else product(x, weight.T)


class Brnn(nn.Module):
    def __init__(self, source_words: int, target_words: int, config: BrnnConfig) -> None:
        super().__init__()
        self.encoder = Encoder(source_words, config)
        self.decoder = Decoder(target_words, config)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -config.init_range, config.init_range)
        self.encoder.embedding.weight.detach().mul_(config.embedding_scale)

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Memory, State]:
        values, state = self.encoder(source, lengths)
        padding = torch.arange(source.shape[1], device=source.device) >= lengths[:, None]
        mask = values.new_zeros(padding.shape).masked_fill(padding, -torch.inf)[:, None]
        # (W h) . v = h . (v W): the source goes through W once, not each query in turn.
        keys = values @ self.decoder.attention_in.weight
        return Memory(keys, values, mask), state

    def forward(self, source: Tensor, lengths: Tensor, inputs: Tensor, alive: list[int]) -> Tensor:
        """Return the decoder's output for each real target token, [N, H].

        Sentences come longest target first. `inputs` holds their tokens step by step,
        `alive[t]` of them at step t, so the batch shrinks as sentences end.
        """
        memory, state = self.encode(source, lengths)
        word_gates = self.decoder.embed(inputs)
        # The hand-written pass is for training in full precision. In eval mode autograd sees every
        # operation, so that all of torch works on a loaded model. A compiler needs that too.
        is_mixed = torch.is_autocast_enabled(source.device.type)
        if self.training and not is_mixed and not torch.compiler.is_compiling():
            return self._decode_by_hand(word_gates, state, memory, alive)
        return self._decode(word_gates, state, memory, alive)

    def _decode(self, word_gates: Tensor, state: State, memory: Memory, alive: list[int]) -> Tensor:
        step = Stepper(self.decoder)
        outputs = []
        for gates in word_gates.split(alive):
            if len(gates) < len(state.feed):
                state = state.select(slice(len(gates)))
                memory = Memory(*(part[: len(gates)] for part in memory))
            state, _ = step(gates, state, memory)
            outputs.append(state.feed)
        return torch.cat(outputs)

    def _decode_by_hand(
        self, word_gates: Tensor, state: State, memory: Memory, alive: list[int]
    ) -> Tensor:
        decoder = self.decoder
        ones = state.feed.new_ones(len(decoder.cells), len(word_gates), state.feed.shape[1])
        outputs: Tensor = Decoding.apply(  # type: ignore[no-untyped-call]
            alive,
            decoder.dropout(ones),
            *memory,
            torch.stack(state.h),
            torch.stack(state.c),
            word_gates,
            torch.stack([cell.input_bias + cell.hidden_bias for cell in decoder.cells]),
            decoder.attention_out.weight,
            *(cell.weight for cell in decoder.cells),
        )
        return outputs
