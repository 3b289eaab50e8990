"""Each recipe at a size that trains in a second or two, on files of its generated corpus."""

import itertools
from pathlib import Path

from reprotrain.recipes.nmt_brnn.grammar import sentence_pairs
from reprotrain.recipes.tagger.data import _synthetic as tagged_lines
from reprotrain.recipes.textcat.corpus import _topics
from reprotrain.recipes.transformer_lm.corpus import _stories

_LM = "+recipe=transformer_lm model.width=8 model.heads=2 model.layers=1 model.max_len=24 data.overflow=window generation.tokens=8"  # noqa: E501
_MODELS = {
    "nmt_brnn": "+recipe=nmt_brnn model.width=8 search.beam=2 search.max_ratio=0.5 search.max_extra=2",  # noqa: E501
    "transformer_lm": _LM,
    "elmo": f"{_LM} model=elmo_small model.filters=[4,4] model.feedforward=8 model.samples=16",
    "textcat": "+recipe=textcat model.width=8 model.rows=64 model.ngrams=300",
    "ranker": "+recipe=ranker model.width=8 data.depth=8",
    "tagger": "+recipe=tagger model.width=8 model.character_width=8 model.word_width=4",
}
RECIPES = list(_MODELS)


def _write(path, lines, count=None):
    Path(path).write_text("".join(f"{line}\n" for line in itertools.islice(lines, count)))
    return Path(path).absolute()


def tiny(recipe):
    """Write the data into the working directory, and return the overrides."""
    if recipe == "nmt_brnn":
        data = [f"data.train={_write('pairs.tsv', sentence_pairs('test', 'main'), 41)}"]
    elif recipe == "textcat":
        rows = (f"{text},{label}" for text, label in _topics("test", "main"))
        data = [f"data.train={_write('topics.csv', ['text,label', *rows], 41)}"]
    elif recipe == "tagger":
        data = [f"data.train={_write('tags.conll', tagged_lines('test', 'main'), 340)}"]
    elif recipe == "ranker":
        documents = (
            f"d{n}\tcommon topic{n % 5} word{n % 7} word{n % 3} more{n}" for n in range(30)
        )
        data = [
            f"data.documents={_write('documents.tsv', documents)}",
            f"data.queries={_write('queries.tsv', (f'q{n}{chr(9)}common word{n % 7} topic{n % 5}' for n in range(10)))}",  # noqa: E501
            f"data.train={_write('qrels.txt', (f'q{q} 0 d{n} 1' for q in range(10) for n in range(q % 5, 30, 5)))}",  # noqa: E501
        ]
    else:
        data = [f"data.train={_write('tales.txt', _stories('test', 'main'), 40)}"]
    sizes = "trainer.epochs=2 trainer.steps_per_epoch=3 trainer.batch_size=7 trainer.shards=4"
    return [*f"{_MODELS[recipe]} {sizes} run.procs=1 run.device=cpu".split(), *data]
