"""`data=stream`: translation on a corpus that is never read whole."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reprotrain import ReprotrainError
from reprotrain.log import log

from ..text import overflow, streamed, streamed_records
from ..text.accounting import is_few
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
        assets = self.assets
        for task in self.config.trainer.tasks:
            records = self._records(task)
            check_small_pairs(records, self.config.data.encoding)
            sample = streamed.Sample.of(records, self.config.data)
            if not (pairs := list(_whole_pairs(sample.rest))):
                raise ReprotrainError("The corpus begins with no pair that has both its sides.")
            assets = streamed.with_stream(assets, task, records, sample, self.config.data)
            assets |= vocabularies_of(
                pairs.__iter__, assets, self.config.vocabulary, self.config.search.copy_unknown
            )
            self._account_for(sample.rest, assets)
        return with_signatures(self, assets)

    def train_data(self) -> Any:
        held, data = streamed.held_out(self.assets, self.task), self.config.data
        records = self._records(self.task)
        return streamed.Pools(records, self._pool, shown, held, data, self.config.seed)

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
            if config.data.overflow == "auto" and longest > max_len - 2:
                continue
            source, target = (np.array(side[: max_len - 2], np.int32) for side in ids)
            pairs.append(Pair(source, target, *texts))
        sizes = np.array([(len(pair.source), len(pair.target)) for pair in pairs]).reshape(-1, 2)
        lengths = length_key(sizes[:, 0], sizes[:, 1], config.model.loss_per).tolist()
        size = config.trainer.batch_size
        return [pairs[i] for i in in_batches_of_like_length(lengths, size, given, config.seed, key)]

    def _account_for(self, sample: list[Record], assets: Any) -> None:
        """Say what a sample loses, which stands for the corpus."""
        data, max_len = self.config.data, self.config.model.max_len
        some = [pair for pair in sample[:: max(1, len(sample) // 2_000)] if "".join(pair).strip()]
        sides = Vocabulary(assets["source"]), Vocabulary(assets["target"])
        sizes = np.array([[len(w.split(t)) for w, t in zip(sides, p, strict=True)] for p in some])
        where = f"In a sample of {len(some):,} pairs"
        if data.overflow == "truncate":
            overflow.report_cut(where, sizes.flatten(), max_len - 2, max_len, "truncate")
        long = int((sizes.max(1) > max_len - 2).sum()) if data.overflow == "auto" else 0
        blank = int((sizes.min(1) == 0).sum())
        said = f"{where}, {blank:,} have a blank side and {long:,} exceed model.max_len={max_len}."
        if not is_few(blank + long, len(some), data.max_skipped):
            raise ReprotrainError(f"{said} To go on without such pairs, set data.max_skipped=1.")
        if blank or long:
            log.warning(f"{said} Such pairs are skipped.")


def _whole_pairs(records: Iterable[Record]) -> Iterator[tuple[str, str]]:
    for record in records:
        source, target = (normalized(" ".join(side.split())) for side in record)
        if source and target:
            yield source, target
