"""`model=pretrained`: the tagger as a fine-tuned transformer.

Its tokenizer cuts words into pieces. A word's tag is read off its first piece, and `model.max_len`
counts pieces.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributions import Categorical
from torch.nn import functional as F

from reprotrain import to_device

from ..pretrained.tokens import Inputs, Tokens
from ..pretrained.trainer import FineTuning
from ..text import overflow
from ..text.batching import padded, token_places
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows
from ..text.derived import from_assets
from ..text.labels import grown_labels
from ..text.output import note_synthetic
from ..text.sources import unless_empty
from ..text.vocabulary import split_words
from .config import ColumnsConfig, PretrainedTaggerConfig
from .data import SHARED_COLUMNS, Sentences, contents, find, in_windows, windows
from .running_text import Splitter
from .trainer import Scored, Tagger

_COLUMNS = {"ids": "i", "types": "i", "firsts": "i", **SHARED_COLUMNS}


class Example(NamedTuple):
    words: list[str]
    tags: list[str]
    place: Sequence[int]
    ids: Any
    types: Any
    firsts: Any  # where each word begins among the ids


class Batch(NamedTuple):
    inputs: Inputs
    firsts: Tensor  # [B, T]
    lengths: Tensor  # [B], in words
    tags: Tensor  # [B, T]; -1 for a tag that training has not seen
    gold: list[Example]


def _encoded(tokens: Tokens, pieces: Sequence[list[int]]) -> tuple[Any, ...]:
    """A window's ids, their types, and its words' first pieces."""
    firsts = itertools.accumulate(map(len, pieces[:-1]), initial=len(tokens.before))
    return *tokens.marked([token for word in pieces for token in word]), list(firsts)


def _aligned(
    corpus: Corpus[ColumnsConfig], notes: Notes, tokens: Tokens, labels: list[str]
) -> Rows:
    found = in_windows(corpus, notes, labels, tokens.by_word, tokens.max_len, tokens.marks)
    return ([*_encoded(tokens, pieces), *row] for pieces, row in found)


class AlignedSentences(Sentences):
    def __init__(self, corpus: Corpus[ColumnsConfig], tokens: Tokens, labels: list[str]) -> None:
        arrays = corpus.arrays(_COLUMNS, _aligned, tokens, labels)
        self._take(corpus, arrays, tokens.max_len, tokens.marks)
        self.lengths = arrays.columns[0].lengths

    def __getitem__(self, index: int) -> Any:
        encoded = (column[index] for column in self.arrays.columns[:3])
        return Example(*super().__getitem__(index), *encoded)


class PretrainedTagger(FineTuning, Tagger):
    config: PretrainedTaggerConfig  # type: ignore[assignment]

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "wnut17")
        corpora = {
            task: find(self.config.data, "train", task) for task in self.config.trainer.tasks
        }
        found = {task: corpus.value(contents) for task, corpus in corpora.items() if corpus}
        tags = {task: each["tags"] for task, each in found.items()}
        assets = self._base_assets("TOKEN_CLS", {tag for each in tags.values() for tag in each})
        # Of the words, `predict` needs only those with punctuation in them.
        forms = {form for each in found.values() for form in each["forms"] if split_words(form)[1:]}
        assets["_derived_"]["forms"] = sorted(forms)
        return assets | grown_labels(assets, tags)

    @from_assets
    def _splitter(self) -> Splitter:
        return Splitter(self._base.asset.get("forms", []))

    def build_model(self) -> Any:
        return self._build("TOKEN_CLS", self.assets["labels"][: self.assets["outputs"][self.task]])

    def on_epoch_start(self, model: Any) -> None:
        """It has no memory to empty."""

    def eval_data(self, split: str) -> AlignedSentences | None:
        corpus, labels = find(self.config.data, split, self.task), self.assets["labels"]
        if corpus is None:
            return None
        return unless_empty(lambda: AlignedSentences(corpus, self._base.tokens, labels))

    def collate(self, examples: list[Any]) -> Any:
        ids = {tag: number for number, tag in enumerate(self.assets["labels"])}
        inputs = self._base.tokens.inputs([(each.ids, each.types) for each in examples])
        firsts, lengths = padded([example.firsts for example in examples])
        firsts += inputs["attention_mask"].argmax(1, keepdim=True)  # any padding on the left
        tags, _ = padded([[ids.get(tag, -1) for tag in example.tags] for example in examples])
        return Batch(inputs, firsts, lengths, tags, examples)

    def loss(self, model: Any, batch: Any) -> Tensor:
        return F.cross_entropy(self._logits(model, batch), _of_words(batch.tags, batch))

    def distribution(self, model: Any, batch: Batch) -> Categorical:
        return Categorical(logits=self._logits(model, batch))

    def eval_step(self, model: Any, batch: Any) -> Scored:
        logits, tags = self._logits(model, batch), _of_words(batch.tags, batch)
        # A tag that the model lacks counts as an error, and stands as tag 0 in the loss.
        tags = tags.masked_fill((tags < 0) | (tags >= logits.shape[1]), 0)
        loss = F.cross_entropy(logits, tags, reduction="sum").item()
        return loss, list(zip(self._likeliest(logits, batch), batch.gold, strict=True))

    def _tag_all(self, model: Any, sentences: list[list[str]]) -> Iterator[list[str]]:
        tokens = self._base.tokens
        pieces = [*map(tokens.by_word, sentences)]
        if self.config.data.overflow == "error":
            sizes = [sum(map(len, each)) for each in pieces]
            overflow.check_inputs(sizes, tokens.max_len, "error", tokens.marks)
        for each in pieces:
            parts = (
                _encoded(tokens, each[p]) for p in windows(each, tokens.max_len - tokens.marks)
            )
            batches = (
                to_device(self.collate([Example([], [], (), *p)]), self.device) for p in parts
            )
            yield [tag for b in batches for tag in self._likeliest(self._logits(model, b), b)[0]]

    def _logits(self, model: Any, batch: Batch) -> Tensor:
        """[words in the batch, tags]"""
        logits = self._forward(model, batch.inputs)
        firsts = batch.firsts[:, :, None].expand(-1, -1, logits.shape[2])
        return _of_words(logits.gather(1, firsts), batch)

    def _likeliest(self, logits: Tensor, batch: Batch) -> list[list[str]]:
        rows = logits.argmax(1).split(batch.lengths.tolist())
        return [[self.assets["labels"][tag] for tag in row.tolist()] for row in rows]


def _of_words(values: Tensor, batch: Batch) -> Tensor:
    return values[token_places(batch.lengths, values.shape[1])]
