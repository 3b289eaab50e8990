"""`model=pretrained`: a cross-encoder, which reads a query and a document as one text."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..pretrained.tokens import Inputs, Tokens
from ..pretrained.trainer import FineTuning
from ..text import overflow
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows
from ..text.vocabulary import normalized
from . import records
from .batches import IndexedCollection, Query, judged_pairs
from .collection import Analyser, Collection
from .config import CollectionConfig, KnrmConfig, PretrainedRankerConfig
from .sources import located
from .trainer import Ranker, check_settings

_GROUP = 16  # pairs of like length that are padded together
_ALL_TERMS = overflow.NO_LIMIT  # BM25 reads a whole text, however little the model does


class Batch(NamedTuple):
    groups: list[Inputs]
    places: Tensor  # [N], of each pair among the groups' rows
    first_stage: Tensor  # [N]
    grades: Tensor  # [N]
    queries: list[Query]


class Texts(IndexedCollection):
    """A collection with its documents as they were written."""

    def __init__(
        self, collection: Collection, analyser: Analyser, config: CollectionConfig, tokens: Tokens
    ) -> None:
        super().__init__(collection, [], analyser, KnrmConfig(max_len=_ALL_TERMS))
        self.config, self.tokens = config, tokens
        self.marks = tokens.pair_marks

    @functools.cached_property
    def _arrays(self) -> Any:
        assert self.collection.corpus is not None
        return self.collection.corpus.arrays({"text": "B", "size": "i"}, _sized, self.tokens)

    @property
    def digest(self) -> str:
        return f"{self.collection.digest} {self._arrays.digest}"

    def text(self, name: str) -> str:
        place = self.collection.places[name]
        if self.collection.corpus is None:
            return self.collection.texts[place]
        return str(self._arrays.columns[0][place].tobytes().decode())

    def report_cut(self, where: str, queries: Iterable[str], policy: str) -> overflow.Cut:
        """Beside the longest query."""
        taken = self.marks + max((len(self.tokens.of(text)) for text in queries), default=0)
        sizes, max_len = self._arrays.columns[1].values, self.tokens.max_len
        cuts = (sizes + taken - max_len).clip(min=0)
        if self.config.overflow == "error" and cuts.any():
            place = int(cuts.nonzero()[0][0])
            pair = f"{where}: document {self.collection.names[place]}, with the longest query,"
            raise overflow.too_long(
                pair, int(sizes[place]) + taken - self.marks, max_len, self.marks
            )
        return overflow.report_cut(where, sizes, max(0, max_len - taken), max_len, policy)

    def check(self, queries: Sequence[Query]) -> None:
        """The pairs of a prediction."""
        pairs = [(query.text, self.text(name)) for query in queries for name in query.candidates]
        sizes = [*map(self.tokens.size_of, pairs)]
        overflow.check_inputs(sizes, self.tokens.max_len, self.config.overflow, self.marks)

    def batch(self, queries: list[Query]) -> Any:
        pairs = [self.tokens.cut(q.text, self.text(name)) for q in queries for name in q.candidates]
        by_length = np.argsort([len(ids) for ids, _ in pairs], kind="stable")
        groups = [
            self.tokens.inputs([pairs[place] for place in by_length[at : at + _GROUP]])
            for at in range(0, len(pairs), _GROUP)
        ]
        return Batch(groups, torch.from_numpy(by_length.argsort()), *judged_pairs(queries), queries)


def _sized(corpus: Corpus[CollectionConfig], notes: Notes, tokens: Tokens) -> Rows:
    for _, (_, _, text) in records.read_documents(list(corpus.files), corpus.settings, {}):
        text = " ".join(normalized(text).split())
        yield text.encode(), [len(tokens.of(text))]


class PretrainedRanker(FineTuning, Ranker):
    config: PretrainedRankerConfig  # type: ignore[assignment]

    def prepare(self) -> Mapping[str, Any]:
        check_settings(self.config.data)
        return self._base_assets("SEQ_CLS") | {"words": []}

    def _collection(self, task: str) -> Collection:
        return Collection.read(located(self.config.data, task), self._analyser, _ALL_TERMS)

    def _indexed(self, collection: Collection) -> Texts:
        return Texts(collection, self._analyser, self.config.data, self._base.tokens)

    def build_model(self) -> Any:
        own = self._base.architecture.id2label  # a cross-encoder's, if it has one output
        return self._build("SEQ_CLS", [own[0] if len(own) == 1 else "relevance"])

    def on_epoch_start(self, model: Any) -> None:
        """It has no new words to start."""

    def _scores_of_pairs(self, model: Any, batch: Any) -> Tensor:
        logits = torch.cat([self._forward(model, inputs)[:, 0] for inputs in batch.groups])
        scores: Tensor = logits[batch.places]
        return scores.add(batch.first_stage, alpha=self.config.model.first_stage_weight)

    def _rank(self, model: Any, indexed: Any, query: Query) -> dict[str, float]:
        if not query.grades:  # so it is an input, and not of the run's own data
            indexed.check([query])
        return super()._rank(model, indexed, query)
