"""Each query's candidates: from BM25, or from the user's run file."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from reprotrain import ReprotrainError
from reprotrain.log import log

from ..text.accounting import is_few
from ..text.corpus import Corpus
from .batches import IndexedCollection
from .collection import Collection
from .config import CollectionConfig
from .scores import Scores, read_run


def standardised(scores: Mapping[str, float]) -> dict[str, float]:
    """So that a weight learned on one collection, or one first stage, suits another."""
    if not scores:
        return {}
    mean, spread = statistics.fmean(scores.values()), statistics.pstdev(scores.values())
    return {name: (score - mean) / (spread or 1.0) for name, score in scores.items()}


def searched(
    indexed: IndexedCollection, config: CollectionConfig, texts: Mapping[str, str]
) -> Scores:
    collection = indexed.collection
    assert collection.corpus is not None
    queries = {name: indexed.terms(text) for name, text in texts.items()}
    found = collection.corpus.value(_search, collection, queries, config.depth) if texts else {}
    return {name: standardised(scores) for name, scores in found.items()}


def _search(
    corpus: Corpus[CollectionConfig],
    collection: Collection,
    queries: dict[str, list[int]],
    depth: int,
) -> Scores:
    return {name: collection.search(terms, depth) for name, terms in queries.items()}


def listed(indexed: IndexedCollection, config: CollectionConfig) -> Scores:
    """The candidates of every query in the run file."""
    assert config.first_stage is not None
    run, places = read_run(config.first_stage, config.encoding), indexed.collection.places
    missing = [name for scores in run.values() for name in scores if name not in places]
    total = sum(map(len, run.values()))
    report(config.first_stage, "results name no document", missing, total, config.max_skipped)

    def best(scores: Mapping[str, float]) -> dict[str, float]:
        known = (item for item in scores.items() if item[0] in places)
        return dict(sorted(known, key=lambda item: (-item[1], item[0]))[: config.depth])

    return {query: standardised(best(scores)) for query, scores in run.items()}


def for_inputs(
    indexed: IndexedCollection,
    config: CollectionConfig,
    texts: Mapping[str, str],
    own: Mapping[str, str],
) -> Scores:
    """Candidates for `predict`. `own` are the collection's queries, which a run file may be of."""

    def afresh(texts: Mapping[str, str]) -> Scores:
        """Not through the cache, which would get an entry for every input."""
        search = indexed.collection.search
        return {q: standardised(search(indexed.terms(t), config.depth)) for q, t in texts.items()}

    if config.first_stage is None:
        return afresh(texts)
    run = listed(indexed, config)
    clashes = [name for name, text in texts.items() if name in run and own.get(name, text) != text]
    if run.keys() - texts.keys():  # so it is not a run of these inputs, whatever ids they share
        run = {name: scores for name, scores in run.items() if name not in clashes}
    elif clashes:
        log.warning(
            f"Query {clashes[0]} has another text in {config.queries}. If {config.first_stage} is "
            "a run of those queries, give data.first_stage=FILE, or null for BM25."
        )
    if rest := {name: text for name, text in texts.items() if name not in run}:
        log.warning(
            f"{config.first_stage} lacks {len(rest):,} of these queries, so BM25 finds their "
            "candidates. data.first_stage=FILE names another run."
        )
    return run | afresh(rest)


def report(path: Any, fault: str, names: Iterable[str], total: int, most: float = 1.0) -> None:
    """Warn of ids that match nothing. Refuse if all do, or a larger share than `most`."""
    if names := list(names):
        some = ", ".join(list(dict.fromkeys(names))[:5])
        found = f"{path}: {len(names):,} of {total:,} {fault}, such as {some}."
        if len(names) == total:
            raise ReprotrainError(
                f"{path}: all {total:,} {fault}, such as {some}. Do the ids agree?"
            )
        if not is_few(len(names), total, most):
            raise ReprotrainError(f"{found} To go on without them, set data.max_skipped=1.")
        log.warning(found)
