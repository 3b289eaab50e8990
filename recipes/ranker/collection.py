"""A tokenised collection, and the first stage that finds each query's candidates."""

import functools
import importlib
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex

from reprotrain import ReprotrainError
from reprotrain.errors import suggestion

from ..text import overflow
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows, files_in
from ..text.scripts import in_pairs
from ..text.sources import Source
from ..text.vocabulary import normalized
from . import records
from .config import CollectionConfig

_WORD = regex.compile(r"[\p{L}\p{N}_][\p{L}\p{N}\p{M}_]*")  # `re` would split at vowel signs


def library(name: str) -> Any:
    """Import without JAX. bm25s would start it, and it takes most of a GPU's memory for itself."""
    hides_jax = sys.modules.setdefault("jax.lax", None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ReprotrainError(
            "The ranker needs three packages: pip install bm25s ir-measures PyStemmer"
        ) from None
    finally:
        if hides_jax:
            del sys.modules["jax.lax"]


@functools.cache
def _language(name: str) -> tuple[Any, frozenset[str]]:
    if name not in (known := library("Stemmer").algorithms()):
        raise ReprotrainError(
            f"There is no stemmer for '{name}'. {suggestion(name, known)} null stems nothing."
        )
    stop = library("bm25s.stopwords").STOPWORDS_EN_PLUS if name == "english" else ()
    return library("Stemmer").Stemmer(name), frozenset(stop)


class Analyser(NamedTuple):
    """Turns a text into terms."""

    language: str | None
    character_pairs: bool = True  # without them, a whole Chinese clause is one term

    def __call__(self, text: str) -> list[str]:
        words = _WORD.findall(normalized(text).lower())
        if self.character_pairs and not text.isascii():
            words = [term for word in words for term in in_pairs(word)]
        if self.language is None:
            return words
        stemmer, stop = _language(self.language)
        return list(stemmer.stemWords([word for word in words if word not in stop]))


class Collection:
    """Documents as arrays of the collection's own term numbers, which start at 1."""

    def __init__(self, names: list[str], documents: Any, terms: Iterable[str]) -> None:
        self.names, self.documents = names, documents
        self.places = {name: place for place, name in enumerate(names)}
        self.terms = {term: number for number, term in enumerate(terms, 1)}
        self.corpus: Corpus[CollectionConfig] | None = None  # if it was read from files
        self.texts: Sequence[str] = ()  # if it was not
        self.digest, self.columns = "", dict[str, str]()

    @classmethod
    def of_texts(
        cls, texts: Sequence[str], analyser: Analyser, further: Iterable[str] = ()
    ) -> "Collection":
        """`further` terms get a number even if no text has them."""
        terms: dict[str, int] = {}
        rows = [[terms.setdefault(t, len(terms) + 1) for t in analyser(text)] for text in texts]
        arrays = [np.array(row, np.int64) for row in rows]
        collection = cls([*map(str, range(len(rows)))], arrays, terms | dict.fromkeys(further))
        collection.texts = texts
        return collection

    @classmethod
    def read(cls, config: CollectionConfig, analyser: Analyser, max_len: int) -> "Collection":
        root = config.documents or Path()
        corpus = Corpus.of(Source(root), config, files_in(root))
        arrays = corpus.arrays(
            {"terms": "i"}, _numbered, analyser, max_len if config.overflow == "error" else None
        )
        collection = cls(arrays.notes["names"], arrays.columns[0], arrays.notes["terms"])
        collection.corpus, collection.digest = corpus, arrays.digest
        collection.columns = arrays.notes.get("columns", {})
        return collection

    def rows(self) -> Iterator[Any]:
        return (self.documents[place] for place in range(len(self.names)))

    @functools.cached_property
    def rarity(self) -> Any:
        """Each term's IDF, rounded so that a logarithm's last bit cannot matter."""
        counts = np.zeros(len(self.terms) + 1, np.int64)
        for row in self.rows():
            counts[row] += 1  # once for a document, however often it has the term
        size = len(self.names)
        return np.array(
            [round(1024 * math.log((size + 1) / (n + 0.5))) / 1024 for n in counts.tolist()]
        )

    def number(self, terms: Iterable[str]) -> list[int]:
        return [self.terms[term] for term in terms if term in self.terms]

    @functools.cached_property
    def _bm25(self) -> Any:
        index = library("bm25s").BM25()
        index.index([[*map(str, row.tolist())] for row in self.rows()], show_progress=False)
        return index

    def bm25(self, query: Sequence[int]) -> Any:
        """Each document's score, rounded as `rarity` is."""
        if not query or not any(map(len, self.rows())):
            return np.zeros(len(self.names))
        return (self._bm25.get_scores([*map(str, query)]).astype(np.float64) * 4096).round() / 4096

    def search(self, query: Sequence[int], depth: int) -> dict[str, float]:
        scores = self.bm25(query)
        best = np.argsort(-scores, kind="stable")[:depth]
        return {self.names[place]: float(scores[place]) for place in best if scores[place] > 0}


def _numbered(
    corpus: Corpus[CollectionConfig], notes: Notes, analyser: Analyser, limit: int | None
) -> Rows:
    config = corpus.settings
    terms: dict[str, int] = {}
    names: dict[str, Path] = {}
    for path, (line, name, text) in records.read_documents(list(corpus.files), config, notes):
        if name in names:
            raise ReprotrainError(
                f"{path}, line {line}: a second document is called '{name}'. "
                f"The first is in {names[name]}."
            )
        names[name] = path
        row = [terms.setdefault(t, len(terms) + 1) for t in analyser(text)]
        if limit and len(row) > limit - 2:
            raise overflow.too_long(f"{path}, line {line},", len(row), limit)
        yield [row]
    if not terms:
        raise ReprotrainError(f"{corpus.source.path} has no documents.")
    notes.update(names=list(names), terms=list(terms))
