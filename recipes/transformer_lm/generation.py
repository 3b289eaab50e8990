"""Sampling a continuation, within `model.max_len`."""

import collections
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from reprotrain import order, to_device

from ..text.vocabulary import END, PAD, START, UNKNOWN, Vocabulary
from .causal import CausalModel
from .config import GenerationConfig, LanguageModelConfig
from .data import Piece, batch_of
from .elmo import Elmo
from .spelling import END_FORM, START_FORM, Form
from .stack import Cache


class Prompt(str):
    repeat: int  # how many equal ones came before, so that each gets draws of its own


def numbered(texts: Iterable[str]) -> Iterator[Prompt]:
    """A pipe's prompts are numbered as they are read, since `predict` gets one at a time."""
    seen = collections.Counter[str]()
    for text in texts:
        prompt = Prompt(text)
        prompt.repeat = max(seen[text], getattr(text, "repeat", 0))
        seen[text] = prompt.repeat + 1
        yield prompt


def continuation(
    model: CausalModel | Elmo,
    words: Vocabulary,
    prompt: Prompt,
    config: LanguageModelConfig,
) -> str:
    """Return the prompt and what follows it. The draws depend on the seed and the prompt alone.

    The model sees the end of a text that is too long.
    """
    stream, max_len = config.data.document == "stream", config.model.max_len
    device = next(model.parameters()).device
    given = list(words.split(prompt))
    ids = [END if stream else START, *words.number(given)]
    forms: list[Form] = [END_FORM if stream else START_FORM, *given]
    cache: Cache = {}
    fresh = held = min(len(ids), max_len - 1)  # tokens still to be read, and those in the context
    for draw in order.draws(
        config.generation.tokens, "sample", config.seed, ascii(prompt), prompt.repeat
    ):
        batch = batch_of([Piece(ids[-fresh:], forms[-fresh:] if isinstance(model, Elmo) else ())])
        logits = model.next_logits(to_device(batch, device), cache)
        logits[[PAD, UNKNOWN, START]] = -torch.inf
        token = choose(logits, int(draw) / 2**64, config.generation)
        if token == END and not stream:
            break
        ids.append(token)
        forms.append(token != END and words.token(token))
        fresh, held = 1, held + 1
        if held >= max_len:  # start again from the later half
            cache.clear()
            fresh = held = max_len // 2
    lines: list[list[str]] = [[]]
    for form in forms[1:]:
        lines[-1].append(form) if isinstance(form, str) else lines.append([])
    whole, start = "\n".join(map(words.join, lines)), words.join(given)
    if not (given and whole.startswith(start)):
        return whole
    added = whole.removeprefix(start)  # the prompt's own case and spacing are kept
    return prompt + (
        added.lstrip(" ") if prompt[-1].isspace() and words.kind != "characters" else added
    )


def choose(logits: Tensor, draw: float, config: GenerationConfig) -> int:
    """The token at `draw`, from 0 to 1, of the cumulative distribution."""
    logits = logits.double().cpu()
    if not config.temperature:
        return int(logits.argmax())
    if config.top_k is not None and config.top_k < len(logits):
        logits[logits < logits.topk(config.top_k).values[-1]] = -torch.inf
    mass = (logits / config.temperature).softmax(0).numpy().cumsum()
    return int(np.searchsorted(mass, min(draw, 1 - 1e-12) * mass[-1], side="right"))
