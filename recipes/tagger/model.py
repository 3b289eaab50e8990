"""A BiLSTM-CRF over words, contextual character vectors, and their pools.

Shapes: B sentences, T words, C characters, H the character encoder's width.
"""

import torch
from torch import Tensor, nn

from ..layers.bilstm import BiLSTM
from ..layers.precision import widened
from .config import CrfConfig
from .crf import Crf
from .data import FIRST, UNKNOWN, Batch
from .memory import Memory

_CHARACTER_EMBEDDING = 32


class BiLstmCrf(nn.Module):
    def __init__(
        self, forms: int, words: int, characters: int, tags: int, config: CrfConfig
    ) -> None:
        super().__init__()
        self.config, width = config, config.character_width
        self.characters = nn.Embedding(FIRST + characters, _CHARACTER_EMBEDDING)
        self.character_lstm = BiLSTM(_CHARACTER_EMBEDDING, width, 1, 0.0)
        self.memory = (
            None if config.pooling == "none" else Memory(FIRST + forms, width, config.pooling)
        )
        self.words = nn.Embedding(FIRST + words, config.word_width)
        nn.init.normal_(self.words.weight, std=0.1)
        inputs = config.word_width + width * (1 if self.memory is None else 2)
        self.lstm = BiLSTM(inputs, config.width, config.layers, config.dropout)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(config.width, tags)
        self.crf = Crf(tags)

    def forward(self, batch: Batch) -> Tensor:
        """Each word's score for each tag, [B, T, L]."""
        states = self.character_lstm.outputs(
            self.characters(batch.characters), batch.character_counts
        )
        # As in Flair: each direction's state at the space that it reaches after the word.
        rows = torch.arange(len(states), device=states.device)[:, None] * states.shape[1]
        rightward, leftward = nn.functional.embedding(
            rows + batch.spaces, states.flatten(0, 1)
        ).chunk(2, 2)
        contextual = torch.cat([rightward[:, 1:], leftward[:, :-1]], 2)  # [B, T, H]

        words = batch.words
        if self.training:  # which also trains the vector for unknown words
            dropped = torch.rand(words.shape, device=words.device) < self.config.word_dropout
            words = words.masked_fill(dropped, UNKNOWN)
        parts = [self.words(words), contextual]
        if self.memory is not None:
            # A word that is hidden must not be known by its pool either.
            parts.append(self.memory(batch.forms, contextual, words == UNKNOWN))
        hidden = self.lstm.outputs(self.dropout(torch.cat(parts, 2)), batch.lengths)
        emissions: Tensor = widened(self.output(self.dropout(hidden)))
        return emissions
