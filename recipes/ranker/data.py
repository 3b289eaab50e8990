"""Judged queries with their candidates: whole for evaluation, and as pairs for training."""

import functools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from reprotrain import ReprotrainError, order
from reprotrain.log import log

from ..text.sources import content_key
from ..text.summary import columns, overlap, size_of
from . import first_stage
from .batches import IndexedCollection, Query
from .config import CollectionConfig
from .first_stage import report
from .records import read_queries
from .scores import Scores, read_judgements


class JudgedQueries:
    """One task's queries by split. A file of judgements is read when its split is asked for."""

    def __init__(self, indexed: IndexedCollection, config: CollectionConfig) -> None:
        assert config.queries is not None and config.train is not None
        self.indexed, self.config, self.train = indexed, config, config.train
        self.texts = read_queries(config.queries, config, config.number_queries)
        self.unmatched: dict[Path, int] = {}
        self._files: dict[Path, Scores] = {}
        self._splits: dict[str, list[Query]] = {}
        indexed.check_queries(str(config.queries), self.texts, config.overflow)
        cut = indexed.report_cut(str(config.documents), self.texts.values(), config.overflow)
        self.truncated, self.tokens_cut = cut

    def queries(self, split: str) -> list[Query]:
        if split not in self._splits:
            self._splits[split] = self._queries(split)
        return self._splits[split]

    def _queries(self, split: str) -> list[Query]:
        grades = self._grades(split)
        texts = {name: self.texts[name] for name in grades}
        if self.config.first_stage is None:
            found = first_stage.searched(self.indexed, self.config, texts)
        else:
            found = {name: self._listed.get(name, {}) for name in texts}
        source = self.config.first_stage or self.config.queries
        lacking = [name for name in texts if not found[name]]
        if lacking and split == "train":
            report(source, "training queries have no candidates", lacking, len(texts))
        elif lacking:
            log.warning(
                f"{source}: {len(lacking):,} of {len(texts):,} {split} queries have no candidates, "
                f"such as {lacking[0]}. They score 0, as with `trec_eval -c`."
            )
        return [Query(name, texts[name], found[name], grades[name]) for name in grades]

    @functools.cached_property
    def _listed(self) -> Scores:
        return first_stage.listed(self.indexed, self.config)

    def _grades(self, split: str) -> Scores:
        if split != "train" and (path := getattr(self.config, split)) is not None:
            grades = self._judgements(path)
            self._report_overlap(path, split, grades)
            return grades
        grades = self._judgements(self.train)
        held, rest = {}, _hashed(grades)
        for name, share in (("test", self.config.test_share), ("valid", self.config.valid_share)):
            count = round(share * len(grades)) if getattr(self.config, name) is None else 0
            held[name], rest = rest[:count], rest[count:]
            if self.config.valid_by == "content":  # a query may come again, under another id
                keys = {content_key(self.texts[query]) for query in held[name]}
                held[name] += [query for query in rest if content_key(self.texts[query]) in keys]
                rest = [query for query in rest if content_key(self.texts[query]) not in keys]
        return {name: grades[name] for name in (sorted(rest) if split == "train" else held[split])}

    def _report_overlap(self, path: Path, split: str, grades: Scores) -> None:
        """`evaluate` may name a file in place of a share that training held out."""
        try:
            judged = read_judgements(self.train, self.config.encoding, warns=False)
        except ReprotrainError:  # evaluation needs no training data
            return
        names = _hashed(name for name in judged if name in self.texts)
        held = round(self.config.test_share * len(names))
        if split == "valid":
            held += round(self.config.valid_share * len(names))
        if shared := [name for name in names[held:] if name in grades]:
            log.warning(
                f"{path}: {len(shared):,} of {len(grades):,} queries have ids that {self.train} "
                f"trains or validates on, such as {shared[0]}. If they are the same queries, the "
                f"{split} scores are too high."
            )

    def _judgements(self, path: Path) -> Scores:
        if path not in self._files:
            self._files[path] = self._read(path)
        return self._files[path]

    def _read(self, path: Path) -> Scores:
        grades = read_judgements(path, self.config.encoding)
        # TREC's topics 51 to 99 are numbered 051 and so on, but not in their judgements.
        padded = {name.lstrip("0"): text for name, text in self.texts.items() if name.isdigit()}
        self.texts = {name: padded[name] for name in grades if name in padded} | self.texts
        rows = [(query, document) for query, documents in grades.items() for document in documents]
        no_query = [query for query, _ in rows if query not in self.texts]
        no_document = [
            d for q, d in rows if q in self.texts and d not in self.indexed.collection.places
        ]
        fault = "judgements match no query (see data.number_queries)"
        report(path, fault, no_query, len(rows), self.config.max_skipped)
        report(path, "judgements match no document", no_document, len(rows))
        self.unmatched[path] = len(no_query) + len(no_document)
        return {
            query: dict(sorted(grades[query].items()))
            for query in sorted(grades)
            if query in self.texts
        }

    def stats(self) -> dict[str, int]:
        for split in ("valid", "test"):
            self.queries(split)
        unmatched = sum(self.unmatched.values())
        return {"truncated": self.truncated, "tokens_cut": self.tokens_cut, "unmatched": unmatched}


def _hashed(names: Iterable[str]) -> list[str]:
    """The order in which queries are held out: by a hash, so that no seed or line moves one."""
    return sorted(names, key=lambda name: int(order.draws(1, "query", name)[0]))


class Rankings:
    """An example is a query with all its candidates."""

    def __init__(self, judged: JudgedQueries, split: str) -> None:
        self.judged, self.queries = judged, judged.queries(split)
        content = json.dumps([judged.indexed.digest, self.queries])
        self._digest = xxhash.xxh3_64_hexdigest(content.encode())

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> Query:
        return self.queries[index]

    def show(self, query: Query) -> str:
        return f"query {query.name} ({query.text}): documents {', '.join(query.candidates)}"

    def digest(self) -> str:
        return self._digest

    def stats(self) -> dict[str, int]:
        return {"queries": len(self.queries)}

    def _reprotrain_summary(self, train: Any) -> Iterator[str]:
        grades = [grade for query in self.queries for grade in query.grades.values()]
        relevant = sum(grade > 0 for grade in grades)
        yield f"{len(self.queries):,} queries, {len(grades):,} judgements, {relevant:,} relevant"
        if train is None:
            yield from _of_the_collection(self.judged, self.queries[0])
        elif isinstance(train, Rankings):
            texts = {query.text for query in train.queries}
            shared = sum(query.text in texts for query in self.queries)
            yield overlap(str(self.judged.config.queries), shared, len(self.queries))


def _of_the_collection(judged: JudgedQueries, first: Query) -> Iterator[str]:
    collection, config = judged.indexed.collection, judged.config
    tokens, terms = sum(map(len, collection.rows())), list(collection.terms)
    size = size_of(len(collection.names), "documents", tokens, judged.tokens_cut)
    yield f"{size}, from {config.documents}"
    if collection.columns:
        yield columns(collection.columns)
    yield f"first query, {first.name}: {first.text}"
    start = (terms[term - 1] for term in collection.documents[0][:20])
    yield f"first document's terms, {collection.names[0]}: {' '.join(start)}"
    if config.language == "english" and 2 * sum(map(str.isascii, terms)) < len(terms):
        yield "only English words are stemmed; data.language can name another language"


class Pairs(Rankings):
    """An example is a relevant candidate, and a less relevant one that is drawn each time."""

    def __init__(self, judged: JudgedQueries) -> None:
        super().__init__(judged, "train")
        self.better = [
            (query, name)
            for query in self.queries
            for lowest in [min((query.grades.get(name, 0) for name in query.candidates), default=0)]
            for name in query.candidates
            if query.grades.get(name, 0) > max(0, lowest)
        ]
        if not self.better:
            raise ReprotrainError(
                f"{judged.config.train}: "
                "no training query has both a relevant candidate and another. "
                "Check that the ids agree, or raise data.depth."
            )

    def __len__(self) -> int:
        return len(self.better)

    def __getitem__(self, index: int) -> Query:
        query, good = self.better[index]
        worse = [
            name for name in query.candidates if query.grades.get(name, 0) < query.grades[good]
        ]
        pair = good, worse[int(random.random() * len(worse))]  # keyed by the step and the shard
        return Query(query.name, query.text, *({n: d.get(n, 0.0) for n in pair} for d in query[2:]))

    def stats(self) -> dict[str, int]:
        return super().stats() | self.judged.stats()
