"""Chat and instruction records, in a pretrained model's own template. Only answers are targets."""

import datetime
import os
from collections.abc import Iterator, Mapping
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
from ..text.rows import Lines
from ..text.tables import is_table, read_table
from ..text.vocabulary import normalized
from .config import TextConfig

Messages = list[dict[str, Any]]
NO_TARGET = -100  # a label that the model's loss passes over
_ASKING = "instruction", "prompt", "context", "question", "input"  # joined in this order
_NAMES = {
    "text": ["text"],
    "id": ["id"],
    "tools": ["tools"],
    "system": ["system", "system_prompt"],
    "messages": ["messages", "conversations", "conversation"],
    "answer": ["output", "response", "completion", "answer"],
    **{name: [name] for name in _ASKING},
}
_FIELDS = [Field(f"data.{key}", None, names, is_optional=True) for key, names in _NAMES.items()]
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT has them
_ROLES |= {role: role for role in ("system", "user", "assistant")}
_TODAY = datetime.date(2025, 1, 1)  # a template may write the date, which must not move a run


class Chat(NamedTuple):
    line: int
    name: str
    messages: Messages


class Targets(NamedTuple):
    ids: Any
    labels: Any  # each id again, or NO_TARGET


def holds_chats(path: Path, config: TextConfig) -> bool:
    """A column called `text` is read as that, as is any that `data.text` names."""
    if config.text is not None or not is_table(path):
        return False
    notes: Notes = {}
    next(read_table(path, _FIELDS, config, notes), None)
    found = {key.removeprefix("data.") for key in notes.get("columns", {})}
    has_both = "answer" in found and found.intersection(_ASKING)
    return "text" not in found and bool("messages" in found or has_both)


def refuse_chats(path: Path, config: TextConfig) -> None:
    if holds_chats(path, config):
        raise ReprotrainError(
            f"{path} holds chats or instructions, which need model=pretrained. To read its columns "
            "as plain text, name them, as in data.text=instruction+input+output."
        )


def chats_in(file: Path | Lines, config: TextConfig, notes: Notes) -> Iterator[Chat]:
    for line, values in read_table(file, _FIELDS, config, notes):
        row = dict(zip(_NAMES, values, strict=True))
        try:
            yield Chat(line, row["id"], messages_of(row))
        except ReprotrainError as error:
            raise ReprotrainError(f"{getattr(file, 'path', file)}, line {line}: {error}") from None


def messages_of(row: Mapping[str, Any]) -> Messages:
    """Where a record has messages, its other fields only repeat them."""
    asked = [part for name in _ASKING if (part := row.get(name))] or [row.get("text")]
    if all(isinstance(part, str) for part in asked):
        asked = ["\n\n".join(asked)]
    parts = [*(("user", part) for part in asked), ("assistant", row.get("answer"))]
    parts = [("", row["messages"])] if row.get("messages") else parts
    parts.insert(0, ("system", row.get("system")))
    try:
        messages = [message for role, part in parts if part for message in _messages(role, part)]
    except (AttributeError, LookupError, TypeError):
        raise ReprotrainError(
            'A chat is a list of messages such as {"role": "user", "content": "Hello"}, each with '
            "a text, and from the system, the user or the assistant."
        ) from None
    if row.get("tools") or any(message.get("tool_calls") for message in messages):
        raise ReprotrainError("Chats with tools are not read. Write a call into the content.")
    return messages


def _messages(role: str, part: Any) -> Iterator[dict[str, Any]]:
    """A part is a text in this role, or a list of messages."""
    messages: Any = [{"role": role, "content": part}] if role and isinstance(part, str) else part
    for message in messages:
        who = _ROLES[(message.get("role") or message["from"]).lower()]
        said = message["content" if "content" in message else "value"] or ""
        said = said if isinstance(said, str) else "".join(piece["text"] for piece in said)
        yield message | {"role": who, "content": normalized(said)}


def _answers_in(messages: Messages) -> list[int]:
    """The turns to learn. A weight of 0 marks one that is only context."""
    return [
        turn
        for turn, each in enumerate(messages)
        if turn and each["role"] == "assistant" and each["content"].strip()
        if str(each.get("weight")) not in ("0", "0.0")
    ]


def closing_token(tokens: Tokens) -> list[int]:
    """The special token with which the template ends an answer, if it has one."""
    last = tokens.of(rendered(tokens, messages_of({"prompt": "a", "answer": "b"})).rstrip())[-1]
    return [last] * (last in tokens.tokenizer.added_tokens_decoder)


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
    for turn in reversed(_answers_in(messages)):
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
            if skipped.keeps(chat.line, _answers_in(chat.messages)):
                yield chat
        skipped.report(corpus.source, config, notes)

    def question(chat: Chat) -> str:
        return " ".join(each["content"] for each in chat.messages if each["role"] == "user")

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
            size, last = [len(ids)], 1 if corpus.cuts_training else len(ids) - 1
            for at in range(0, last, limit - 1):  # one token overlaps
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
        room = tokens.max_len if corpus.cuts_training else overflow.NO_LIMIT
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
