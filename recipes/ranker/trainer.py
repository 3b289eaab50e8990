"""Training, scoring and using the re-ranker."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from reprotrain import ReprotrainError, Trainer, to_device
from reprotrain.findings import Findings, Mistake
from reprotrain.log import log
from reprotrain.pipes import is_open_pipe

from ..text import objects
from ..text.cache import publishing
from ..text.derived import from_assets
from ..text.output import note_synthetic, suggest_next
from ..text.rows import Lines
from . import first_stage
from .batches import Batch, IndexedCollection, Query
from .collection import Analyser, Collection, library
from .config import CollectionConfig, RankerConfig
from .data import JudgedQueries, Pairs, Rankings
from .lsa import start_new_words
from .model import Knrm, ranking_loss
from .records import named, queries_in, read_queries
from .scores import run_lines
from .sources import located

Ranked = list[tuple[Query, dict[str, float]]]
_MEASURES = {"map": "AP", "ndcg": "nDCG@10", "mrr": "RR"}


class _Asked(tuple[str, str]):
    """A pipe's query. It brings the collection along, which is then indexed only once."""

    indexed: IndexedCollection

    def __new__(cls, query: tuple[str, str], indexed: IndexedCollection) -> "_Asked":
        asked = super().__new__(cls, query)
        asked.indexed = indexed
        return asked


class Ranker(Trainer):
    config: RankerConfig
    name = "ranker"
    unit = "pairs"

    def prepare(self) -> Mapping[str, Any]:
        check_settings(self.config.data)
        words = dict.fromkeys(self.assets.get("words", []))
        for task in self.config.trainer.tasks:
            words |= dict.fromkeys(sorted(self._collection(task).terms))
        return {"words": list(words)}

    @property
    def _analyser(self) -> Analyser:
        return Analyser(self.config.data.language, self.config.data.character_pairs)

    def _collection(self, task: str) -> Collection:
        return Collection.read(
            located(self.config.data, task), self._analyser, self.config.model.max_len
        )

    def _indexed(self, collection: Collection) -> IndexedCollection:
        return IndexedCollection(
            collection, self.assets["words"], self._analyser, self.config.model
        )

    @from_assets
    def _words(self) -> frozenset[str]:
        return frozenset(self.assets["words"])

    @from_assets
    def _loaded(self) -> dict[str, JudgedQueries]:
        return {}

    def _judged(self) -> JudgedQueries:
        if self.task not in self._loaded:
            indexed = self._indexed(self._collection(self.task))
            self._loaded[self.task] = JudgedQueries(indexed, located(self.config.data, self.task))
        return self._loaded[self.task]

    def build_model(self) -> Knrm:
        return Knrm(len(self.assets["words"]), self.config.model)

    def build_optimizer(self, model: Knrm) -> Optimizer:
        optimizer = super().build_optimizer(model.linear)
        assert isinstance(optimizer, Optimizer)
        rate = self.config.optimizer.lr * self.config.model.embedding_rate
        optimizer.add_param_group({"params": [model.embedding.weight], "lr": rate})
        return optimizer

    def on_epoch_start(self, model: Knrm) -> None:
        if self.config.model.embeddings == "lsa":
            start_new_words(model, self._judged().indexed)

    def train_data(self) -> Pairs:
        return Pairs(self._judged())

    def eval_data(self, split: str) -> Rankings | None:
        return Rankings(self._judged(), split) or None

    def collate(self, examples: list[Query]) -> Batch:
        return self._judged().indexed.batch(examples)

    def loss(self, model: Knrm, batch: Batch) -> Tensor:
        scores = self._scores_of_pairs(model, batch).view(-1, 2)
        return ranking_loss(self.config.model.loss, scores, batch.grades.view(-1, 2))

    def _scores_of_pairs(self, model: Knrm, batch: Batch) -> Tensor:
        scores: Tensor = model(batch)
        return scores

    def eval_step(self, model: Knrm, batch: Batch) -> Ranked:
        scores = iter(self._scores_of_pairs(model, batch).tolist() if len(batch.grades) else [])
        return [
            (query, {name: next(scores) for name in query.candidates}) for query in batch.queries
        ]

    def score(self, outputs: list[Ranked]) -> dict[str, float]:
        ranked = [pair for output in outputs for pair in output]
        runs = {"": ranked, "first_stage_": [(query, query.candidates) for query, _ in ranked]}
        return {
            prefix + name: math.fsum(_by_query(name, run)) / len(run)
            for prefix, run in runs.items()
            for name in _MEASURES
        }

    def _reprotrain_findings(self, model: Any, outputs: list[Ranked], examples: Any) -> Findings:
        ranked, metric = [pair for o in outputs for pair in o], self.config.validation.metric
        metric, mistakes = metric if metric in _MEASURES else "map", []
        values = _by_query(metric, ranked)
        for value, (query, scores) in zip(values, ranked, strict=True):
            due = " ".join(name for name, grade in query.grades.items() if grade >= 1)
            given = " ".join(sorted(scores, key=lambda name: -scores[name])[:10])
            texts = {"text": f"{query.name}: {query.text}", "due": due, "given": given}
            mistakes += [Mistake(-value, texts)] if value < 1 else []
        return Findings(metric, [(v, 1) for v in values], lambda t: t[0] / t[1], mistakes)

    def read_inputs(self, path: Path) -> Iterable[Any]:
        """Queries, to be run on the collection; or JSON lines that bring their own documents."""
        data = self.config.data
        lines = Lines(path, data.encoding)
        if any(line.lstrip().startswith("{") and '"documents"' in line for line in lines.sample(1)):
            items = (_own_documents(path, *item) for item in objects.on_lines(path, lines))
            return items if is_open_pipe(path) else list(items)
        queries = queries_in(lines, data)
        if is_open_pipe(path):
            indexed = self._indexed(self._collection(self.task))
            return (_Asked(query, indexed) for query in named(path, queries, data.number_queries))
        entries = list(queries)
        texts = dict(named(path, entries, False))
        own, judged = self._own_queries(by_position=False), self._own_queries()
        if texts.items() <= own.items():  # they get the ids that the judgements know them by
            ids = dict(zip(own, judged, strict=True))
            return [(ids[name], text) for name, text in texts.items()]
        return list(named(path, entries, data.number_queries))

    def _own_queries(self, by_position: bool = True) -> dict[str, str]:
        """The collection's queries, if their file is still there."""
        data = located(self.config.data, self.task)
        with contextlib.suppress(ReprotrainError):
            return read_queries(data.queries or Path(), data, by_position and data.number_queries)
        return {}

    def predict(self, model: Knrm, inputs: list[Any]) -> list[Any]:
        """Return scores for {"query", "documents"}, and run lines for (id, text) or text."""
        if all(isinstance(item, Mapping) for item in inputs):
            return [
                self._score_documents(model, item["query"], item["documents"]) for item in inputs
            ]
        texts = dict(
            (str(n), item) if isinstance(item, str) else item for n, item in enumerate(inputs, 1)
        )
        live = getattr(inputs[0], "indexed", None)
        indexed = live or self._indexed(self._collection(self.task))
        data = located(self.config.data, self.task)
        indexed.check_queries("input", texts, data.overflow)
        found = first_stage.for_inputs(indexed, data, texts, self._own_queries())
        if empty := [name for name in texts if not found[name]]:
            log.warning(f"No document matches these queries: {', '.join(empty)}.")
        queries = [Query(name, texts[name], found[name], {}) for name in texts]
        ending = [""] if live else []  # or whoever waits at the pipe could not tell when to stop
        return self._run(model, indexed, queries) + ending

    def _run(self, model: Knrm, indexed: IndexedCollection, queries: list[Query]) -> list[str]:
        ranked = ((query.name, self._rank(model, indexed, query)) for query in queries)
        return [line for name, scores in ranked for line in run_lines(name, scores)]

    def _rank(self, model: Knrm, indexed: IndexedCollection, query: Query) -> dict[str, float]:
        [(_, scores)] = self.eval_step(model, to_device(indexed.batch([query]), self.device))
        return scores

    def _score_documents(self, model: Knrm, text: str, documents: list[str]) -> dict[str, Any]:
        analyser = self._analyser
        known = [term for term in analyser(text) if term in self._words]
        indexed = self._indexed(Collection.of_texts(documents, analyser, known))
        indexed.check_queries("input", {f"'{text[:40]}'": text}, self.config.data.overflow)
        names, bm25 = indexed.collection.names, indexed.collection.bm25(indexed.terms(text))
        first = first_stage.standardised(dict(zip(names, bm25.tolist(), strict=True)))
        scores = list(self._rank(model, indexed, Query("", text, first, {})).values())
        return {
            "scores": scores,
            "ranking": sorted(range(len(scores)), key=lambda place: -scores[place]),
        }

    def on_finish(self, model: Knrm, result: Mapping[str, Any]) -> None:
        judged, example = self._judged(), None
        for split in ("valid", "test"):
            if queries := judged.queries(split):
                qrels = [
                    f"{q.name} 0 {name} {int(grade)}"
                    for q in queries
                    for name, grade in q.grades.items()
                ]
                for suffix, lines in (
                    ("run", self._run(model, judged.indexed, queries)),
                    ("qrels", qrels),
                ):
                    with publishing(result["run_dir"] / f"{split}.{suffix}") as partial:
                        partial.write_text("".join(f"{line}\n" for line in lines), "utf-8")
                log.info(f"Wrote {split}.run and {split}.qrels in the run folder, for trec_eval.")
                example = queries[0].text[:200]
        suggest_next(result, example)


def _by_query(measure: str, ranked: Ranked) -> list[float]:
    """One without candidates scores 0."""
    qrels = {q.name: {name: int(grade) for name, grade in q.grades.items()} for q, _ in ranked}
    run, measures = {q.name: scores for q, scores in ranked if scores}, library("ir_measures")
    found = measures.iter_calc([measures.parse_measure(_MEASURES[measure])], qrels, run)
    values = {each.query_id: each.value for each in found}
    return [values.get(query.name, 0.0) for query, _ in ranked]


def check_settings(data: CollectionConfig) -> None:
    if data.dataset:
        raise ReprotrainError(
            "The ranker needs three tables, so it has no data.dataset. Give data.documents, "
            "data.queries and data.train, which may be Parquet files."
        )
    if data.name == "synthetic" and data.train is None and data.documents and data.queries:
        raise ReprotrainError("The ranker needs data.train too: a file of judgements.")
    note_synthetic(data, "cranfield")
    library("ir_measures")  # a missing package is reported now, not at the first validation


def _own_documents(path: Path, line: int, item: Any) -> dict[str, Any]:
    match item:
        case {"query": str(), "documents": [*texts]} if all(isinstance(x, str) for x in texts):
            return dict(item)
    raise ReprotrainError(
        f'{path}, line {line}: expected {{"query": "...", "documents": ["...", ...]}}.'
    )
