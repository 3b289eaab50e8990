"""`data=stream`: translation on a corpus that is never read whole."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reprotrain import ReprotrainError
from reprotrain.log import log

from ..text import overflow, streamed, streamed_records
from ..text.batching import in_batches_of_like_length
from ..text.sources import unless_empty
from ..text.streamed_records import Record, Records
from ..text.vocabulary import Vocabulary, normalized
from .config import StreamedTranslatorConfig
from .data import Pair, Pairs, fields_of, find, length_key, shown
from .scores import with_signatures
from .streamed_files import check_small_pairs, pieces_in
from .trainer import Translator
from .vocabularies import vocabularies_of


class StreamedTranslator(Translator):
    config: StreamedTranslatorConfig

    def prepare(self) -> Mapping[str, Any]:
        assets, max_len = self.assets, self.config.model.max_len
        for task in self.config.trainer.tasks:
            records = self._records(task)
            check_small_pairs(records, self.config.data.encoding)
            sample = streamed.Sample.of(records, self.config.data)
            if not (pairs := list(_whole_pairs(sample.rest))):
                raise ReprotrainError("The corpus begins with no pair that has both its sides.")
            if lacking := len(sample.rest) - len(pairs):
                log.warning(
                    f"Pairs with a blank side are skipped: {lacking:,} of the first "
                    f"{len(sample.rest):,}."
                )
            assets = streamed.with_stream(assets, task, records, sample)
            assets |= vocabularies_of(
                pairs.__iter__, assets, self.config.vocabulary, self.config.search.copy_unknown
            )
            if self.config.data.overflow == "truncate":
                self._report_cut(pairs, assets, max_len)
        return with_signatures(self, assets)

    def train_data(self) -> Any:
        held, data = streamed.held_out(self.assets, self.task), self.config.data
        records = self._records(self.task)
        return streamed.Pools(records, self._pool, shown, held, data.pool, self.config.seed)

    def eval_data(self, split: str) -> Pairs | None:
        data = dataclasses.replace(self.config.data, valid_share=0.0, train=Path())
        if split == "valid" and data.valid is None:
            held = streamed.Sample.of(self._records(self.task), self.config.data).held
            rows = ({"source": source, "target": target} for source, target in held)
            path = streamed.held_out_file(rows, self.config.data)
            data = dataclasses.replace(data, valid=path, source=None, target=None, encoding="utf-8")
        corpus, max_len = find(data, split, self.task), self.config.model.max_len
        return unless_empty(lambda: Pairs(corpus, self._words, max_len)) if corpus else None

    def _records(self, task: str) -> Records:
        data = self.config.data
        return streamed_records.locate(data, task, fields_of(data), lambda p: pieces_in(p, data))

    def _pool(self, records: list[Record], key: int, given: int) -> Sequence[Pair]:
        config, pairs = self.config, []
        for texts in _whole_pairs(records):
            ids = [words.encode(text) for words, text in zip(self._words, texts, strict=True)]
            max_len, longest = config.model.max_len, max(map(len, ids))
            if config.data.overflow == "error" and longest > max_len - 2:
                raise overflow.too_long(f"The pair {texts[0][:40]!r}...", longest, max_len)
            source, target = (np.array(side[: max_len - 2], np.int32) for side in ids)
            pairs.append(Pair(source, target, *texts))
        sizes = np.array([(len(pair.source), len(pair.target)) for pair in pairs]).reshape(-1, 2)
        lengths = length_key(sizes[:, 0], sizes[:, 1], config.model.loss_per).tolist()
        size = config.trainer.batch_size
        return [pairs[i] for i in in_batches_of_like_length(lengths, size, given, config.seed, key)]

    def _report_cut(self, pairs: list[tuple[str, str]], assets: Any, max_len: int) -> None:
        sides = Vocabulary(assets["source"]), Vocabulary(assets["target"])
        some = pairs[:: max(1, len(pairs) // 2_000)]
        sizes = np.array([[len(w.split(t)) for w, t in zip(sides, p, strict=True)] for p in some])
        cuts = (sizes - (max_len - 2)).clip(min=0).sum(1)
        where = f"In a sample of {len(some):,} pairs"
        overflow.report_cut(
            where, int((cuts > 0).sum()), int(cuts.sum()), int(sizes.sum()), max_len
        )


def _whole_pairs(records: Iterable[Record]) -> Iterator[tuple[str, str]]:
    for record in records:
        source, target = (normalized(" ".join(side.split())) for side in record)
        if source and target:
            yield source, target
