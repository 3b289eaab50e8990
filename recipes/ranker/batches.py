"""Queries and their candidates as tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..text import overflow
from ..text.batching import padded
from .collection import Analyser, Collection
from .config import KnrmConfig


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


class IndexedCollection:
    """A collection as the model sees it."""

    def __init__(
        self, collection: Collection, words: Sequence[str], analyser: Analyser, model: KnrmConfig
    ) -> None:
        self.collection, self.analyser, self.model = collection, analyser, model
        rows = {word: row for row, word in enumerate(words, 1)}
        self.rows = torch.tensor([0, *(rows.get(term, 0) for term in collection.terms)])

    @property
    def digest(self) -> str:
        return self.collection.digest

    def report_cut(self, where: str, queries: Iterable[str], policy: str) -> overflow.Cut:
        """Account for the documents that are too long."""
        sizes, max_len = [*map(len, self.collection.rows())], self.model.max_len
        return overflow.report_cut(where, sizes, max_len - 2, max_len, policy)

    def check_queries(self, where: str, texts: Mapping[str, str], policy: str) -> None:
        """Refuse, or report, those that are too long. Words that no document has do not count."""
        max_len, number = self.model.max_len, self.collection.number
        sizes = {name: len(number(self.analyser(text))) for name, text in texts.items()}
        for name, size in sizes.items() if policy == "error" else ():
            if size > max_len - 2:
                raise overflow.too_long(f"{where}: query {name}", size, max_len)
        overflow.report_cut(where, [*sizes.values()], max_len - 2, max_len, "truncate")

    def terms(self, text: str) -> list[int]:
        return self.collection.number(self.analyser(text))[: self.model.max_len - 2]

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
        rows = self.rows[query], self.rows[document]
        return Batch(*rows, query, document, weights, *judged_pairs(queries), queries)


def judged_pairs(queries: list[Query]) -> tuple[Tensor, Tensor]:
    """The first stage's score and the grade of each candidate."""
    pairs = [(query, name) for query in queries for name in query.candidates]
    return (
        torch.tensor([query.candidates[name] for query, name in pairs]),
        torch.tensor([max(0.0, query.grades.get(name, 0.0)) for query, name in pairs]),
    )
