"""`model=pretrained`: the tagger as a fine-tuned transformer.

Its tokenizer cuts words into pieces. A word's tag is read off its first piece, and `model.max_len`
counts pieces.
"""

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
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.labels import grown_labels, report_unseen
from ..text.output import note_synthetic
from ..text.sources import unless_empty
from ..text.vocabulary import normalized
from .config import ColumnsConfig, PretrainedTaggerConfig
from .data import Sentences, contents, find, sentences_of
from .trainer import Scored, Tagger, tagged, words_in

_COLUMNS = {"ids": "i", "firsts": "i", "words": "B", "tags": "B"}


class Example(NamedTuple):
    words: list[str]
    tags: list[str]
    ids: Any
    firsts: Any  # where each word begins among the ids


class Batch(NamedTuple):
    inputs: Inputs
    firsts: Tensor  # [B, T]
    lengths: Tensor  # [B], in words
    tags: Tensor  # [B, T]; -1 for a tag that training has not seen
    gold: list[list[str]]


def windows(tokens: Tokens, pieces: Sequence[list[int]]) -> Iterator[tuple[slice, Any, list[int]]]:
    """Runs of whole words that fit the model: which words, their ids, and their first pieces."""
    start = 0
    while start < len(pieces):
        ids, firsts, stop = list[int](), list[int](), start
        while stop < len(pieces) and (stop == start or len(ids) + len(pieces[stop]) <= tokens.room):
            firsts.append(len(tokens.before) + len(ids))
            ids += pieces[stop]
            stop += 1
        yield slice(start, stop), tokens.marked(ids), firsts
        start = stop


def _aligned(
    corpus: Corpus[ColumnsConfig], notes: Notes, tokens: Tokens, labels: list[str]
) -> Rows:
    policy, known, unseen = corpus.settings.overflow, set(labels), dict[str, int]()
    notes.update(tokens=0, truncated=0, tokens_cut=0)
    for line, words, tags in sentences_of(corpus, notes):
        unseen = {tag: line for tag in tags if tag not in known} | unseen
        pieces = tokens.by_word(words)
        if (size := sum(map(len, pieces))) > tokens.room and policy == "error":
            where = f"{corpus.source.path}, line {line},"
            raise overflow.too_long(where, size, tokens.max_len, tokens.marks)
        kept = list(windows(tokens, pieces))[: None if policy == "window" else 1]
        cut = len(words) - kept[-1][0].stop
        notes["tokens"] += len(words)
        notes["truncated"] += bool(cut)
        notes["tokens_cut"] += cut
        for part, ids, firsts in kept:
            yield ids, firsts, *("\t".join(column[part]).encode() for column in (words, tags))
    report_unseen(notes, "tags", unseen)


class AlignedSentences(Sentences):
    def __init__(self, corpus: Corpus[ColumnsConfig], tokens: Tokens, labels: list[str]) -> None:
        arrays = corpus.arrays(_COLUMNS, _aligned, tokens, labels)
        Tokenised.__init__(self, corpus, arrays, lack="no sentences")
        self.report_cut(arrays.notes["tokens"], tokens.max_len, can_window=True)
        self.lengths = arrays.columns[0].lengths

    def __getitem__(self, index: int) -> Any:
        ids, firsts, *texts = (column[index] for column in self.arrays.columns)
        words, tags = (text.tobytes().decode().split("\t") for text in texts)
        return Example(words, tags, ids, firsts)


class PretrainedTagger(FineTuning, Tagger):
    config: PretrainedTaggerConfig  # type: ignore[assignment]

    def prepare(self) -> Mapping[str, Any]:
        note_synthetic(self.config.data, "wnut17")
        corpora = {
            task: find(self.config.data, "train", task) for task in self.config.trainer.tasks
        }
        tags = {task: corpus.value(contents)["tags"] for task, corpus in corpora.items() if corpus}
        return self._base_assets() | grown_labels(self.assets, tags)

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
        return Batch(
            self._base.tokens.inputs([example.ids for example in examples]),
            *padded([example.firsts for example in examples]),
            padded([[ids.get(tag, -1) for tag in example.tags] for example in examples])[0],
            [example.tags for example in examples],
        )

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

    def predict(self, model: Any, inputs: list[str | list[str]]) -> list[dict[str, Any]]:
        tokens, sentences = self._base.tokens, words_in(inputs)
        pieces = [tokens.by_word([*map(normalized, words)]) for words in sentences]
        if self.config.data.overflow == "error":
            sizes = [sum(map(len, each)) for each in pieces]
            overflow.check_inputs(sizes, tokens.max_len, "error", tokens.marks)
        outputs = []
        for words, each in zip(sentences, pieces, strict=True):
            tags = []
            for _, ids, firsts in windows(tokens, each):
                batch = to_device(self.collate([Example([], [], ids, firsts)]), self.device)
                tags += self._likeliest(self._logits(model, batch), batch)[0]
            outputs.append(tagged(words, tags, self.assets["labels"]))
        return outputs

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
