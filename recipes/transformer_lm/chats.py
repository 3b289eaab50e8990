"""Chat and instruction records, in a pretrained model's own template. Only answers are targets."""

import datetime
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reprotrain import ReprotrainError

from ..pretrained.hub import library
from ..pretrained.tokens import Tokens
from ..text import overflow
from ..text.accounting import Skipped
from ..text.cache import Notes
from ..text.corpus import Corpus, Rows, Tokenised
from ..text.fields import Field
from ..text.tables import is_table, read_table
from ..text.vocabulary import normalized
from .config import TextConfig

Messages = list[dict[str, Any]]
NO_TARGET = -100  # a label that the model's loss passes over
_FIELDS = [
    Field(f"data.{names[0]}", None, names, is_optional=True)
    for names in (
        ["text"],
        ["id"],
        ["system"],
        ["messages", "conversations", "conversation"],
        ["instruction", "prompt", "question"],
        ["input", "context"],
        ["output", "response", "completion", "answer"],
    )
]
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT has them
_TODAY = datetime.date(2025, 1, 1)  # a template may write the date, which must not move a run


class Chat(NamedTuple):
    line: int
    name: str
    messages: Messages


class Targets(NamedTuple):
    ids: Any
    labels: Any  # each id again, or NO_TARGET


def holds_chats(path: Path, config: TextConfig, needs_answers: bool = True) -> bool:
    """A column called `text` is read as that, as is any that `data.text` names."""
    if config.text is not None or not is_table(path):
        return False
    notes: Notes = {}
    next(read_table(path, _FIELDS, config, notes), None)
    found = {key.removeprefix("data.") for key in notes.get("columns", {})}
    has_both = found & {"instruction", "input"} and ("output" in found or not needs_answers)
    return "text" not in found and bool("messages" in found or has_both)


def chats_in(path: Path, config: TextConfig, notes: Notes) -> Iterator[Chat]:
    for line, (_, name, system, earlier, *asked, answer) in read_table(
        path, _FIELDS, config, notes
    ):
        try:
            if all(isinstance(part, str) for part in asked):
                asked = ["\n\n".join(filter(None, asked))]
            parts = [("system", system), ("", earlier), ("user", asked[0]), ("assistant", answer)]
            yield Chat(line, name, [m for role, part in parts for m in _messages(role, part)])
        except (AttributeError, TypeError):
            raise ReprotrainError(
                f'{path}, line {line}: expected messages such as {{"role": "user", '
                '"content": "Hello"}, in a list.'
            ) from None


def _messages(role: str, part: Any) -> Iterator[dict[str, Any]]:
    """A part is a text in this role, or a list of messages."""
    messages: Any = [{"role": role, "content": part}] if role and isinstance(part, str) else part
    for message in messages if part else ():
        who = (message.get("role") or message.get("from")).lower()
        said = message.get("content") or message.get("value") or ""
        yield message | {"role": _ROLES.get(who, who), "content": normalized(said)}


def rendered(tokens: Tokens, messages: Messages, awaits_answer: bool = False) -> str:
    if not tokens.tokenizer.chat_template:
        raise ReprotrainError(
            "These are chats, and the model has no chat template. Take one that has, such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct, or read columns as plain text, as with "
            "data.text=instruction+input+output."
        )
    options = {"add_generation_prompt": awaits_answer, "strftime_now": _TODAY.strftime}
    try:
        return str(tokens.own.apply_chat_template(messages, tokenize=False, **options))
    except library("jinja2").TemplateError as error:
        roles = [message["role"] for message in messages]
        raise ReprotrainError(f"The model's template refuses a chat of {roles}: {error}") from None


def _texts_with_answers(tokens: Tokens, messages: Messages) -> dict[str, list[range]]:
    """Return the chat as text, and where its answers are.

    Some templates rewrite earlier turns. An answer then gets a text of its own, which ends with it.
    """
    texts: dict[str, list[range]] = {}
    for turn in reversed(range(1, len(messages))):
        if messages[turn]["role"] == "assistant" and messages[turn]["content"].strip():
            text = rendered(tokens, messages[: turn + 1]).rstrip()
            prompt = os.path.commonprefix([rendered(tokens, messages[:turn], True), text])
            whole = next((longer for longer in texts if longer.startswith(text)), text)
            texts.setdefault(whole, []).append(range(len(prompt), len(text)))
    return texts


def _tokenised(corpus: Corpus[TextConfig], notes: Notes, tokens: Tokens) -> Rows:
    config, limit = corpus.settings, tokens.max_len

    def answered(notes: Notes) -> Iterator[Chat]:
        skipped = Skipped("chats without an answer", "An answer is the assistant's turn.")
        for chat in (chat for path in corpus.files for chat in chats_in(path, config, notes)):
            answers = (m for m in chat.messages[1:] if m["role"] == "assistant")
            if skipped.keeps(chat.line, any(message["content"].strip() for message in answers)):
                yield chat
        skipped.report(corpus.source, config, notes)

    def question(chat: Chat) -> str:
        return next((m["content"] for m in chat.messages if m["role"] == "user"), "")

    for chat in corpus.select(answered, question, notes):
        for text, answers in _texts_with_answers(tokens, chat.messages).items():
            found = tokens.plain(text, return_offsets_mapping=True)
            ids, ends = (
                found.input_ids,
                (max(start, end - 1) for start, end in found.offset_mapping),
            )
            labels = [
                token if any(end in answer for answer in answers) else NO_TARGET
                for token, end in zip(ids, ends, strict=True)
            ]
            if len(ids) > limit and config.overflow == "error":
                raise overflow.too_long(
                    f"{corpus.source.path}, line {chat.line},", len(ids), limit, 0
                )
            size, is_cut = [len(ids)], config.overflow == "truncate" and corpus.source.is_trained_on
            for at in range(0, 1 if is_cut else len(ids) - 1, limit - 1):  # one token overlaps
                if max(own := [NO_TARGET, *labels[at + 1 : at + limit]]) >= 0:
                    yield ids[at : at + limit], own, size
                    size = []
            if size:
                raise ReprotrainError(
                    f"{corpus.source.path}, line {chat.line}: no answer begins within "
                    f"model.max_len={limit}. Raise it, or set data.overflow=window."
                )


class Chats(Tokenised):
    noun = "chats"

    def __init__(self, corpus: Corpus[TextConfig], tokens: Tokens) -> None:
        arrays = corpus.arrays({"ids": "i", "labels": "i", "size": "i"}, _tokenised, tokens)
        super().__init__(corpus, arrays, lack="no chats")
        self.words, self.lengths = tokens, arrays.columns[0].lengths
        is_cut = self.policy == "truncate" and self.source.is_trained_on
        room = tokens.max_len if is_cut else overflow.NO_LIMIT
        self.report_cut(arrays.columns[2].values, room, tokens.max_len, can_window=True)

    def __getitem__(self, index: int) -> Targets:
        return Targets(*(column[index] for column in self.arrays.columns[:2]))

    def show(self, example: Targets) -> str:
        return shown(self.words, example)


def shown(tokens: Tokens, example: Targets) -> str:
    """The end of what is given, and the answers."""
    is_target = example.labels != NO_TARGET
    given, answer = (tokens.own.decode(example.ids[m].tolist()) for m in (~is_target, is_target))
    return f"{given[-150:]} -> {answer}"
