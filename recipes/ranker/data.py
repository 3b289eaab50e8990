"""Queries with their candidates: whole for evaluation, and as pairs for training."""

import functools
import random
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reprotrain import ReprotrainError, order
from reprotrain.log import log

from ..text import overflow
from ..text.batching import padded
from ..text.cache import remembered
from . import trec
from .collection import Collection, terms_of
from .config import CollectionConfig, KnrmConfig


class Query(NamedTuple):
    name: str
    text: str
    candidates: dict[str, float]  # first-stage scores, standardised within the query
    grades: dict[str, float]


class Batch(NamedTuple):
    """N pairs of a query and a document. 0 is padding."""

    query: Tensor  # [N, Q], rows of the embedding
    document: Tensor  # [N, D]
    query_terms: Tensor  # [N, Q], the collection's numbers, which unknown words have too
    document_terms: Tensor  # [N, D]
    query_weights: Tensor  # [N, Q], adding up to 1
    first_stage: Tensor  # [N]
    grades: Tensor  # [N]
    queries: list[Query]


def standardised(scores: Mapping[str, float]) -> dict[str, float]:
    """So that a weight learned on one collection, or one first stage, suits another."""
    if not scores:
        return {}
    mean, spread = statistics.fmean(scores.values()), statistics.pstdev(scores.values())
    return {name: (score - mean) / (spread or 1.0) for name, score in scores.items()}


class Shelf:
    """A collection as the model sees it."""

    def __init__(
        self, collection: Collection, words: Sequence[str], language: str | None, model: KnrmConfig
    ) -> None:
        self.collection, self.language, self.model = collection, language, model
        rows = {word: row for row, word in enumerate(words, 1)}
        self.rows = torch.tensor([0, *(rows.get(term, 0) for term in collection.terms)])

    def terms(self, text: str) -> list[int]:
        return self.collection.number(terms_of(text, self.language))[: self.model.max_len - 2]

    def batch(self, queries: list[Query]) -> Batch:
        collection, room = self.collection, self.model.max_len - 2
        pairs = [
            (q, terms, name)
            for q in queries
            for terms in [self.terms(q.text)]
            for name in q.candidates
        ]
        if not pairs:
            return Batch(*[torch.empty(0)] * 7, queries)  # type: ignore[call-arg, arg-type]
        query, _ = padded([terms for _, terms, _ in pairs])
        document, _ = padded(
            [collection.documents[collection.places[name]][:room] for *_, name in pairs]
        )
        weights = (query > 0) * (
            torch.from_numpy(collection.rarity)[query] if self.model.idf else 1.0
        )
        weights = (weights / weights.sum(1, keepdim=True).clamp(min=1e-6)).float()
        first_stage = torch.tensor([q.candidates[name] for q, _, name in pairs])
        grades = torch.tensor([max(0.0, q.grades.get(name, 0.0)) for q, _, name in pairs])
        return Batch(
            self.rows[query],
            self.rows[document],
            query,
            document,
            weights,
            first_stage,
            grades,
            queries,
        )


def read_queries(config: CollectionConfig) -> dict[str, str]:
    assert config.queries is not None
    texts: dict[str, str] = {}
    for position, (line, name, text) in enumerate(trec.read_queries(config.queries, config), 1):
        name = str(position) if config.number_queries else name
        if name in texts:
            raise ReprotrainError(
                f"{config.queries}, line {line}: a second query is called '{name}'."
            )
        texts[name] = " ".join(text.split())
    return texts


def find_candidates(
    shelf: Shelf, config: CollectionConfig, texts: Mapping[str, str]
) -> trec.Scores:
    collection = shelf.collection

    def search() -> trec.Scores:
        return {
            name: collection.search(shelf.terms(text), config.depth) for name, text in texts.items()
        }

    if config.first_stage is None:
        how = [
            collection.digest,
            collection.names,
            config.language,
            shelf.model.max_len,
            config.depth,
            texts,
        ]
        found: trec.Scores = remembered(collection.files, how, search)
    else:
        run = trec.read_run(config.first_stage, config.encoding)
        missing = [d for scores in run.values() for d in scores if d not in collection.places]
        _report(
            config.first_stage, "results name no document", missing, sum(map(len, run.values()))
        )
        _report(
            config.first_stage,
            "queries have no results",
            [q for q in texts if q not in run],
            len(texts),
        )
        found = {}
        for name in texts:
            known = [item for item in run.get(name, {}).items() if item[0] in collection.places]
            found[name] = dict(sorted(known, key=lambda item: (-item[1], item[0]))[: config.depth])
    return {name: standardised(scores) for name, scores in found.items()}


def _report(path: Any, fault: str, names: Iterable[str], total: int) -> None:
    if names := list(names):
        listed = ", ".join(list(dict.fromkeys(names))[:5])
        if len(names) == total:
            raise ReprotrainError(
                f"{path}: all {total:,} {fault}, such as {listed}. Do the ids agree?"
            )
        log.warning(f"{path}: {len(names):,} of {total:,} {fault}, such as {listed}.")


class Judged:
    """One task's queries by split."""

    def __init__(self, shelf: Shelf, config: CollectionConfig) -> None:
        self.shelf, self.config = shelf, config
        self.texts = read_queries(config)
        self.unmatched = 0
        paths = {split: getattr(config, split) for split in ("train", "valid", "test")}
        self.grades = {split: self._read(path) for split, path in paths.items() if path is not None}
        # Held out by a hash of the id, so that no seed or order of lines moves a query.
        names = sorted(self.grades["train"], key=lambda name: int(order.draws(1, "query", name)[0]))
        for split, share in (("test", config.test_share), ("valid", config.valid_share)):
            if split not in self.grades and (count := round(share * len(names))):
                held = [name for name in names if name in self.grades["train"]][:count]
                self.grades[split] = {name: self.grades["train"].pop(name) for name in held}
        sizes = np.array([len(row) for row in shelf.collection.rows()])
        cuts = (sizes - (shelf.model.max_len - 2)).clip(min=0)
        self.truncated, self.tokens_cut = int((cuts > 0).sum()), int(cuts.sum())
        overflow.report_cut(
            str(config.documents),
            self.truncated,
            self.tokens_cut,
            int(sizes.sum()),
            shelf.model.max_len,
        )

    def _read(self, path: Any) -> trec.Scores:
        grades = trec.read_judgements(path, self.config.encoding)
        rows = [(query, document) for query, documents in grades.items() for document in documents]
        no_query = [query for query, _ in rows if query not in self.texts]
        no_document = [
            d for q, d in rows if q in self.texts and d not in self.shelf.collection.places
        ]
        _report(path, "judgements match no query (see data.number_queries)", no_query, len(rows))
        _report(path, "judgements match no document", no_document, len(rows))
        self.unmatched += len(no_query) + len(no_document)
        return {
            query: dict(sorted(grades[query].items()))
            for query in sorted(grades)
            if query in self.texts
        }

    @functools.cached_property
    def _candidates(self) -> trec.Scores:
        judged = {name: self.texts[name] for grades in self.grades.values() for name in grades}
        return find_candidates(self.shelf, self.config, judged)

    def queries(self, split: str) -> list[Query]:
        grades = self.grades.get(split, {})
        return [
            Query(name, self.texts[name], self._candidates[name], grades[name]) for name in grades
        ]


class Rankings:
    """An example is a query with all its candidates."""

    def __init__(self, judged: Judged, split: str) -> None:
        self.judged, self.queries = judged, judged.queries(split)

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> Query:
        return self.queries[index]

    def show(self, query: Query) -> str:
        return f"query {query.name} ({query.text}): documents {', '.join(query.candidates)}"

    def digest(self) -> list[Any]:
        return [self.judged.shelf.collection.digest, self.queries]

    def stats(self) -> dict[str, int]:
        return {"queries": len(self.queries)}


class Pairs(Rankings):
    """An example is a relevant candidate, and a less relevant one that is drawn each time."""

    def __init__(self, judged: Judged) -> None:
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
        counts = {
            key: getattr(self.judged, key) for key in ("truncated", "tokens_cut", "unmatched")
        }
        return super().stats() | counts
