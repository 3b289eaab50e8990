"""Where a task's documents, queries and judgements are."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from reprotrain import ReprotrainError

from ..text import sources
from ..text.synthetic import StableRandom
from .config import CollectionConfig

_FILES = {
    "cranfield": ("cran.all.1400.xml", "cran.qry.xml", "cranqrel.trec.txt"),
    "vaswani": ("doc-text.trec", "query-text.trec", "qrels"),
}
_PATHS = ("documents", "queries", "train", "valid", "test", "first_stage")


def located(config: CollectionConfig, task: str) -> CollectionConfig:
    """Return the config with one task's paths filled in. A task may name a data set."""
    own = {k: Path(str(v).replace("{task}", task)) for k in _PATHS if (v := getattr(config, k))}
    name = task if task in _FILES else config.name
    if config.train is not None or config.name == "files":
        if missing := [f"data.{key}" for key in _PATHS[:3] if key not in own]:
            raise ReprotrainError(
                f"The ranker needs {' and '.join(missing)} too: files of documents, "
                "of queries and, as data.train, of judgements."
            )
        return dataclasses.replace(config, **own)  # type: ignore[arg-type]
    if name == "synthetic":
        parts = zip(("documents.tsv", "queries.tsv", "qrels.txt"), _synthetic(task), strict=True)
        paths = [sources.generated(file, lines) for file, lines in parts]
    elif name in _FILES:
        paths = [sources.fetch(name, file) for file in _FILES[name]]
    else:
        raise sources.unknown_dataset(name, ["synthetic", *_FILES])
    # Cranfield's judgements number the queries by position, not by <num>.
    by_position = config.number_queries or (name == "cranfield" and "queries" not in own)
    named = dict(zip(_PATHS, paths, strict=False))
    return dataclasses.replace(config, **named | own, number_queries=by_position)  # type: ignore[arg-type]


def _synthetic(task: str) -> Iterator[list[str]]:
    """Documents on topics. A query has few of its topic's words, so exact matches miss much."""
    draws = StableRandom("collection", task)
    words = draws.words(40 * 12 + 100, 3)
    topics, common = [words[at * 12 : at * 12 + 12] for at in range(40)], words[-100:]

    def word(topic: int) -> str:
        return draws.pick(
            topics[topic] if draws.chance(0.25) else words if draws.chance(0.5) else common
        )

    documents = [" ".join(word(n % 40) for _ in range(15 + draws.below(20))) for n in range(600)]
    queries = [
        " ".join([*(draws.pick(topics[n % 40]) for _ in "ab"), draws.pick(common)])
        for n in range(120)
    ]
    yield ["id\ttext", *(f"d{n}\t{text}" for n, text in enumerate(documents))]
    yield ["id\ttext", *(f"q{n}\t{text}" for n, text in enumerate(queries))]
    yield [f"q{query} 0 d{n} 1" for query in range(120) for n in range(query % 40, 600, 40)]
