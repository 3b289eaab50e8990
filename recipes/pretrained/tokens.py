"""A pretrained model's tokenizer, as the recipes use it."""

import bisect
import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from ..text.batching import length_mask, padded
from ..text.vocabulary import normalized
from .hub import library

Inputs = dict[str, Tensor]  # the keywords of a model's forward pass


class Tokens:
    """`tokenizer` is for people and exports. We use a copy of its core, which nothing else sets."""

    def __init__(self, tokenizer: Any, max_len: int, files: Mapping[str, Any]) -> None:
        self.tokenizer, self.max_len = tokenizer, max_len
        tokenizer.model_max_length, tokenizer.padding_side = max_len, "right"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        self.padding: int = tokenizer.pad_token_id or 0
        self.core = copy.deepcopy(tokenizer.backend_tokenizer)
        self.core.no_padding()
        self.core.no_truncation()
        self.cutting = copy.deepcopy(self.core)
        self.cutting.enable_truncation(max_len)
        self.before, self.after = self._marks()
        versions = [library(name).__version__ for name in ("tokenizers", "transformers")]
        contents = [xxhash.xxh3_64_hexdigest(content.tobytes()) for content in files.values()]
        self.digest = " ".join([*contents, *versions, str(max_len)])  # for the cache's keys

    @property
    def marks(self) -> int:
        """The special tokens around one text."""
        return len(self.before) + len(self.after)

    @property
    def room(self) -> int:
        return self.max_len - self.marks

    def of(self, text: str) -> list[int]:
        """Without special tokens."""
        return list(self.core.encode(normalized(text), add_special_tokens=False).ids)

    def marked(self, ids: Sequence[int]) -> list[int]:
        """Cut to size, and with the special tokens. An empty text still needs one."""
        return [*self.before, *ids[: self.room], *self.after] or [self.padding]

    def by_word(self, words: Sequence[str]) -> list[list[int]]:
        """The pieces of the words as one text, and at least one for each."""
        ends = [end - 1 for end in itertools.accumulate(len(word) + 1 for word in words)]
        encoded = self.core.encode(" ".join(words), add_special_tokens=False)
        pieces: list[list[int]] = [[] for _ in words]
        for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            pieces[min(bisect.bisect_left(ends, max(start, end)), len(words) - 1)].append(token)
        unknown = self.tokenizer.unk_token_id
        return [each or [self.padding if unknown is None else unknown] for each in pieces]

    def pair(self, first: str, second: str) -> Any:
        """Cut to size, the longer text first."""
        return self.cutting.encode(normalized(first), normalized(second))

    def inputs(self, rows: Sequence[Any], types: Sequence[Any] | None = None) -> Inputs:
        ids, lengths = padded(rows)
        mask = length_mask(lengths, ids.shape[1])
        inputs = {"input_ids": ids.masked_fill(~mask, self.padding), "attention_mask": mask.long()}
        if types is not None and "token_type_ids" in self.tokenizer.model_input_names:
            inputs["token_type_ids"] = padded(types)[0]
        return inputs

    def _marks(self) -> tuple[list[int], list[int]]:
        probe = self.core.encode("a")
        inner = torch.tensor(probe.special_tokens_mask).eq(0).nonzero()
        return probe.ids[: int(inner[0])], probe.ids[int(inner[-1]) + 1 :]
