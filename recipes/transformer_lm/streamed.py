"""`data=stream`: the language model on a corpus that is never read whole."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reprotrain import order
from reprotrain.lines import read_lines

from ..text import overflow, streamed, streamed_records
from ..text.batching import in_batches_of_like_length
from ..text.blocks import is_plain
from ..text.fields import Field, text_field
from ..text.sources import unless_empty
from ..text.streamed_records import Record, Records, corpus_files
from ..text.tables import is_table
from ..text.vocabulary import END, START, empty_vocabulary, extended
from .chats import refuse_chats
from .config import StreamedLanguageModelConfig, StreamedTextConfig
from .corpus import find, whole_text, with_listed
from .data import Piece, Pieces, shown
from .spelling import END_FORM, START_FORM, Form
from .trainer import LanguageModel, check_fisher

_LINES_IN_A_RECORD = 256  # of a file that can only be read from its start


class StreamedLanguageModel(LanguageModel):
    config: StreamedLanguageModelConfig

    def prepare(self) -> Mapping[str, Any]:
        check_fisher(self.config)
        config, assets = self.config.vocabulary, self.assets
        words = assets.get("vocabulary") or empty_vocabulary(config)
        for task in self.config.trainer.tasks:
            records = self._records(task)
            sample = streamed.Sample.of(records, self.config.data)
            assets = streamed.with_stream(assets, task, records, sample, self.config.data)
            texts = functools.partial(itertools.chain.from_iterable, sample.rest)
            words = with_listed(words, config) if config.file else extended(words, texts, config)
        return {**assets, "vocabulary": words}

    def train_data(self) -> Any:
        return streamed.Pools(
            self._records(self.task),
            self._pool,
            functools.partial(shown, self._words),
            streamed.held_out(self.assets, self.task),
            self.config.data,
            self.config.seed,
        )

    def eval_data(self, split: str) -> Pieces | None:
        data = dataclasses.replace(self.config.data, valid_share=0.0, train=Path())
        if split == "valid" and data.valid is None:
            held = streamed.Sample.of(self._records(self.task), self.config.data).held
            rows = ({"text": text} for record in held for text in record)
            path = streamed.held_out_file(rows, self.config.data)
            data = dataclasses.replace(data, valid=path, text=None, encoding="utf-8")
        corpus = find(data, split, self.task)
        model = self.config.model
        return unless_empty(lambda: Pieces(corpus, self._words, model)) if corpus else None

    def _records(self, task: str) -> Records:
        data = self.config.data
        field = text_field(data.text)
        return streamed_records.locate(
            data, task, [field], lambda root: [_piece(p, field, data) for p in corpus_files(root)]
        )

    def _pool(self, records: list[Record], key: int, given: int) -> Sequence[Piece]:
        config = self.config
        if config.data.document == "stream":
            pieces = list(self._windows(itertools.chain.from_iterable(records), []))
            return [pieces[i] for i in order.permutation(len(pieces), "pool", config.seed, key)]
        texts = (text for record in records for text in record if text.strip())
        pieces = [piece for text in texts for piece in self._windows([text], [START])]
        lengths, size = [len(piece.ids) for piece in pieces], config.trainer.batch_size
        return [
            pieces[i] for i in in_batches_of_like_length(lengths, size, given, config.seed, key)
        ]

    def _windows(self, texts: Iterable[str], start: list[int]) -> Iterator[Piece]:
        """Texts end to end, in pieces that overlap by one token: each token is a target once."""
        max_len, spells = self.config.model.max_len, self.config.model.kind == "elmo"
        ids = start or [END]  # what a stream's first line follows
        forms: list[Form] = [START_FORM if start else END_FORM] if spells else []
        for text in texts:
            tokens = self._words.split(text)
            if start and self.config.data.overflow == "error" and len(tokens) > max_len - 2:
                raise overflow.too_long(f"The text {text[:40]!r}...", len(tokens), max_len)
            ids += [*self._words.number(tokens), END]
            forms += [*tokens, END_FORM] if spells else []
        numbers = np.array(ids, np.int32)
        for at in range(0, len(ids) - 1, max_len - 1):
            yield Piece(numbers[at : at + max_len], forms[at : at + max_len])


def _piece(path: Path, field: Field, data: StreamedTextConfig) -> streamed_records.Piece:
    def runs_of_lines() -> Iterator[Record]:
        lines = read_lines(path, data.encoding)
        while record := tuple(itertools.islice(lines, _LINES_IN_A_RECORD)):
            yield record

    if is_table(path) or data.text is not None:
        refuse_chats(path, data)
        return streamed_records.table(path, [field], data)
    if data.document == "file":
        return streamed_records.sequential([path], lambda: [(whole_text(path, data.encoding),)])
    if is_plain(path, data.encoding):
        return streamed_records.in_blocks(path, lambda lines: [tuple(lines)])
    return streamed_records.sequential([path], runs_of_lines)
