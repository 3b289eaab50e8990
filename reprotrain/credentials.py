"""A secret reaches nothing that we write, and is no part of a run's identity.

A run folder is sent to colleagues, and its settings go to dashboards. A token that is renewed each
week must not make another run either. So text is passed through `Secrets.hide` on its way out.

Only a name can say what a value is for. Some always mean a secret. Any other "token" or "key" may
be a tokenizer's or a column's, and is one only if its value looks the part.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<secret>"
_ALWAYS = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|authorization|webhook(_url)?"
    r"|(api|access|auth|secret|private)_?key|(api|access|auth|refresh|hf|hub)_?token)$"
)
_PERHAPS = re.compile(r"(?:^|_)(token|key|auth|pass|pat|pwd|sig|signature)$")
_OF_A_SERVICE = re.compile(r"\b(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA)[\w-]{16,}")
_IN_A_URL = re.compile(r"(?<=://)([^\s/@:]*:)?([^\s/@]+)(?=@)")
_PAIR = re.compile(r"(?<![\w.-])([\w.-]+)=([^\s&]+)")  # as in a URL's query, or a command
# A name and a string in Python: an assignment, a keyword, an item, or a function's default.
_LITERAL = re.compile(
    r"""(?<![\w-])([\w-]+)["'\]]*\s*([:=,])\s*(?:str\s*=\s*|default=)?["'](?=([^"'\s]+)["'])"""
)


def is_secret(name: str, value: Any) -> bool:
    words = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if not (isinstance(value, str) and value) or not (kind := _kind_of(words)):
        return False
    if value.startswith(("/", "~", ".")) and os.path.exists(os.path.expanduser(value)):
        return False  # it says where the secret is
    is_token = kind == "token" and re.fullmatch(r"[^\W_][\w.:/+=~-]{15,}", value)
    return kind == "always" or bool(is_token) or _is_random(value)


class Secrets:
    """Knows the secrets in the environment, in the command line and in the given mappings."""

    def __init__(self, *trees: Mapping[str, Any]) -> None:
        found = (pair for tree in (os.environ, sys.argv, *trees) for pair in _named_in(tree))
        self.by_name = {name: value for name, value in found if is_secret(name, value)}
        # These are hidden under any name. A word such as "postgres" could be something else too.
        self._anywhere = sorted(filter(_is_no_word, self.by_name.values()), key=len, reverse=True)

    def hide(self, value: Any, name: str = "") -> Any:
        """Return text, or a tree of lists and dicts, with `HIDDEN` in the place of each secret."""
        if type(value) is dict:
            return {key: self.hide(item, str(key)) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self.hide(item, key) for key, item in _items_of(value, name))
        if type(value) is not str:
            return value
        if is_secret(name, value):
            return HIDDEN
        text = self._hide_by_value(value)
        return _PAIR.sub(lambda m: f"{m[1]}={self.hide(m[2], m[1])}", text) if "=" in text else text

    def are_in(self, value: Any, name: str = "") -> bool:
        """Tell whether `hide` would change a value."""
        return any(self.hide(text, key) != text for key, text in _named_in(value, name))

    def hide_in_source(self, source: str) -> str:
        for name, sign, text in _LITERAL.findall(source):
            if is_secret(name, text) and (_is_random(text) if sign == "," else _is_no_word(text)):
                source = source.replace(f'"{text}"', f'"{HIDDEN}"')
                source = source.replace(f"'{text}'", f"'{HIDDEN}'")
        return self._hide_by_value(source)

    def _hide_by_value(self, text: str) -> str:
        for secret in self._anywhere:
            text = text.replace(secret, HIDDEN)
        text = _OF_A_SERVICE.sub(lambda m: HIDDEN if _is_random(m[0]) else m[0], text)
        return _IN_A_URL.sub(_without_password, text)


def without_secrets(tree: Any) -> Any:
    """Hide the secrets in settings, in a command or in text."""
    return Secrets(tree).hide(tree)


def _without_password(login: re.Match[str]) -> str:
    user, secret = login.groups("")
    is_there = "{" not in secret and (user or _is_random(secret))  # "{" begins a format's field
    return user + HIDDEN if is_there else login[0]


def _kind_of(words: str) -> str | None:
    return "always" if _ALWAYS.search(words) else (found := _PERHAPS.search(words)) and found[1]


def _is_random(text: str) -> bool:
    """Tell whether text has a stretch of letters and digits that nobody would have made up."""
    stretches = re.findall("[A-Za-z0-9]{12,}", text)
    return any(len(each) >= 20 or not (each.isalpha() or each.isdigit()) for each in stretches)


def _is_no_word(text: str) -> bool:
    return len(text) >= (20 if text.isalpha() else 8) and text != HIDDEN


def _named_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text in a tree, with the name that it goes by."""
    if isinstance(value, str):
        yield name, value
    elif type(value) in (dict, list, tuple) or value is os.environ:
        items = value.items() if isinstance(value, Mapping) else _items_of(value, name)
        for key, item in items:
            yield from _named_in(item, str(key))


def _items_of(items: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Name a list's items: by the list or, as in a command, by the option that comes before."""
    option = None
    for item in items:
        is_option = isinstance(item, str) and item.startswith("--")
        yield "" if is_option else option or name, item
        option = item if is_option and "=" not in item else None
