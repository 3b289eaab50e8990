"""A pretrained model's tokenizer, as the recipes use it. It cuts and pads on its own sides."""

import bisect
import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash
from torch import Tensor

from ..text.vocabulary import normalized
from .hub import library

Inputs = dict[str, Tensor]  # the keywords of a model's forward pass


class Tokens:
    """`tokenizer` is for people and exports. A call changes its settings, so we call a copy."""

    def __init__(self, tokenizer: Any, max_len: int, files: Mapping[str, Any]) -> None:
        tokenizer.model_max_length = max_len
        self.tokenizer, self.own, self.max_len = tokenizer, copy.deepcopy(tokenizer), max_len
        self.own.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        self.padding: int = self.own.pad_token_id or 0
        probe = self.own("a", return_special_tokens_mask=True, return_token_type_ids=True)
        inner = [at for at, is_special in enumerate(probe.special_tokens_mask) if not is_special]
        self.before, self.after = probe.input_ids[: inner[0]], probe.input_ids[inner[-1] + 1 :]
        self._types = probe.token_type_ids
        self.marks = len(self.before) + len(self.after)  # the special tokens around one text
        self.pair_marks: int = self.own.num_special_tokens_to_add(pair=True)
        versions = [library(name).__version__ for name in ("tokenizers", "transformers")]
        contents = [xxhash.xxh3_64_hexdigest(content.tobytes()) for content in files.values()]
        self.digest = " ".join([*contents, *versions, str(max_len)])  # for the cache's keys

    def plain(self, text: str, **options: Any) -> Any:
        """Encode a text whole, and without special tokens."""
        return self.own(text, add_special_tokens=False, verbose=False, **options)

    def of(self, text: str) -> list[int]:
        return list(self.plain(normalized(text)).input_ids)

    def size_of(self, texts: Sequence[str]) -> int:
        return sum(len(self.of(text)) for text in texts)

    def cut(self, *texts: str) -> tuple[list[int], list[int]]:
        """Return the ids and types of a text or a pair, cut to size. An empty one needs an id."""
        one_each = ([normalized(text)] for text in texts)  # so that an empty second text counts
        found = self.own(*one_each, truncation=True, return_token_type_ids=True)
        return found.input_ids[0] or [self.padding], found.token_type_ids[0] or [0]

    def marked(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the same for a text that is tokenised already."""
        ids, start = ids[: self.max_len - self.marks], len(self.before)
        last = self._types[len(self._types) - len(self.after) :]
        types = [*self._types[:start], *[self._types[start]] * len(ids), *last]
        return [*self.before, *ids, *self.after], types

    def by_word(self, words: Sequence[str]) -> list[list[int]]:
        """The pieces of the words as one text, and at least one for each."""
        ends = [end - 1 for end in itertools.accumulate(len(word) + 1 for word in words)]
        encoded = self.plain(" ".join(words), return_offsets_mapping=True)
        pieces: list[list[int]] = [[] for _ in words]
        for token, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
            pieces[min(bisect.bisect_left(ends, max(start, end)), len(words) - 1)].append(token)
        unknown = self.own.unk_token_id
        return [each or [self.padding if unknown is None else unknown] for each in pieces]

    def inputs(self, rows: Sequence[Sequence[Any]], side: str | None = None) -> Inputs:
        """Pad rows of ids and, where given, their types."""
        names = ["input_ids", *{"token_type_ids"}.intersection(self.own.model_input_names)]
        columns = zip(names, zip(*rows, strict=True), strict=False)
        lists = {name: [[*map(int, row)] for row in column] for name, column in columns}
        padded = self.own.pad(
            lists, padding_side=side, return_attention_mask=True, return_tensors="pt", verbose=False
        )
        return dict(padded)
