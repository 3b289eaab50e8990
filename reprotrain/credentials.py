"""A secret reaches nothing that we write, and is no part of a run's identity.

A run folder is sent to colleagues, and its settings go to dashboards. A token that is renewed each
week must not make another run either. So text is passed through `Secrets.hide` on its way out.

Only a name can say what a value is for. Some always mean a secret. Any other "token" or "key" may
be a tokenizer's or a column's, and is one only if its value looks the part.
"""

import ast
import codecs
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<secret>"
_ALWAYS = re.compile(
    r"(password|passwd|passphrase|secret|credential|authorization|webhook(_url)?"
    r"|(api|access|auth|secret|private)_?key|(api|access|auth|refresh|hf|hub)_?token)s?$"
)
_PERHAPS = re.compile(r"(?:^|_)(token|key|auth|pass|pat|pwd|sig|signature)$")
_OF_A_TOKENIZER = re.compile(r"(?:^|_)(bos|eos|sos|start|end|pad|unk|mask|sep|cls)_token$")
_TEMPLATE = re.compile(r"\$?\{.*\}|%(\(\w+\))?s")
_OF_A_SERVICE = re.compile(r"\b(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA)[\w-]{16,}")
_IN_A_URL = re.compile(r"(?<=://)([^\s/@:]*:)?([^\s/@]+)(?=@)")
# A name and a long value in any text, such as a comment or an f-string.
_NAMED = re.compile(
    r"""(?i)(?<![\w-])([\w-]*(?:key|token|password|secret|authorization))"""
    r"""(["']?\s*[ =:]\s*(?:f?["'])?(?:Bearer )?)(?=[\w-]*\d)([\w+/~-]{16,})"""
)
_PAIR = re.compile(r"(?<![\w.-])([\w.-]+)=([^\s&]+)")  # as in a URL's query, or a command


def is_secret(name: str, value: Any) -> bool:
    if not (isinstance(value, str) and value and (kind := _kind_of(name))):
        return False
    is_a_path = value.startswith(("/", "~", ".")) and os.path.exists(os.path.expanduser(value))
    if is_a_path or _TEMPLATE.fullmatch(value):  # these say where the secret is
        return False
    is_token = kind == "token" and re.fullmatch(r"(?![a-z_]+$|[A-Z_]+$)\w[\w.:/+=~-]{15,}", value)
    return kind == "always" or bool(is_token) or _is_random(value)


def is_doubtful(name: str) -> bool:
    """Tell whether a name, such as "cache_key", may be that of an ordinary value too."""
    return _kind_of(name) not in (None, "always", "token")


class Secrets:
    """Knows the secrets in the environment, in the command line and in the given mappings."""

    def __init__(self, *trees: Mapping[str, Any]) -> None:
        found = (pair for tree in (os.environ, sys.argv, *trees) for pair in _named_in(tree))
        self.by_name = {name: value for name, value in found if is_secret(name, value)}
        # These are hidden under any name. A word such as "postgres" could be something else too.
        self._anywhere = sorted(filter(_is_no_word, self.by_name.values()), key=len, reverse=True)

    def hide(self, value: Any, name: str = "", within: tuple[int, ...] = ()) -> Any:
        """Return text, or a tree of lists and dicts, with `HIDDEN` in the place of each secret."""
        if id(value) in within:  # a cycle
            return None
        within = (*within, id(value))
        if type(value) is dict:
            return {key: self.hide(item, str(key), within) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self.hide(item, k, within) for k, item in _items_of(value, name))
        if type(value) is bytes:
            return self.hide(value.decode("latin-1"), name).encode("latin-1")
        if type(value) is not str:
            return value
        if is_secret(name, value):
            return HIDDEN
        text = self._hide_by_value(value)
        return _PAIR.sub(lambda m: f"{m[1]}={self.hide(m[2], m[1])}", text) if "=" in text else text

    def are_in(self, value: Any, name: str = "") -> bool:
        """Tell whether `hide` would change a value."""
        return any(self.hide(text, key) != text for key, text in _named_in(value, name))

    def hide_in_source(self, source: bytes) -> bytes:
        """Hide them in Python's strings, each under the name that it is given, and in comments."""
        source = source.removeprefix(codecs.BOM_UTF8)  # which the columns do not count
        lines = source.splitlines(keepends=True)
        for node, name in _strings_in(source):
            if (hidden := self.hide(node.value, name)) != node.value:
                first, last = node.lineno - 1, (node.end_lineno or 0) - 1
                before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
                lines[first : last + 1] = [before + ascii(hidden).encode() + after]
        return self._hide_by_value(b"".join(lines).decode("latin-1")).encode("latin-1")

    def _hide_by_value(self, text: str) -> str:
        for secret in self._anywhere:
            text = text.replace(secret, HIDDEN)
        text = _OF_A_SERVICE.sub(lambda m: HIDDEN if re.search(r"[^\W_]{12}", m[0]) else m[0], text)
        text = _NAMED.sub(_without_value, text)
        return _IN_A_URL.sub(_without_password, text)


def without_secrets(tree: Any) -> Any:
    """Hide the secrets in settings, in a command or in text."""
    return Secrets(tree).hide(tree)


def _without_value(pair: re.Match[str]) -> str:
    name, between, value = pair.groups()
    return name + between + HIDDEN if is_secret(name, value) and _is_random(value) else pair[0]


def _without_password(login: re.Match[str]) -> str:
    user, secret = login.groups("")
    is_there = not _TEMPLATE.search(secret) and (user or _is_random(secret))
    return user + HIDDEN if is_there else login[0]


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> str | None:
    words = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _OF_A_TOKENIZER.search(words):
        return None
    return "always" if _ALWAYS.search(words) else (found := _PERHAPS.search(words)) and found[1]


def _is_random(text: str) -> bool:
    """Tell whether text has a stretch of letters and digits that nobody would have made up."""
    stretches = re.findall("[A-Za-z0-9]{16,}", text)
    is_mixed = any(len(each) >= 24 or len(re.findall(r"\d+", each)) >= 3 for each in stretches)
    return is_mixed or bool(re.search("[0-9a-f]{16}", text.replace("-", "")))


def _is_no_word(text: str) -> bool:
    return len(text) >= (20 if text.isalpha() or text.isdigit() else 8) and text != HIDDEN


@functools.lru_cache(maxsize=1024)
def _strings_in(source: bytes) -> list[tuple[ast.Constant, str]]:
    """List a file's strings from the last to the first, each with the name that it is given."""
    try:
        nodes = [*ast.walk(ast.parse(source))]
    except (SyntaxError, ValueError):  # it has been edited since its import
        return []
    names: dict[ast.AST | None, str] = {}
    for node in nodes:  # a node comes before its parts
        names |= ((value, name) for name, value in _given_in(node, names.get(node, "")) if name)
    formats = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in ast.walk(node)}
    strings = (n for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str | bytes))
    found = [(node, names.get(node, "")) for node in strings if node not in formats]
    return sorted(found, key=lambda each: (each[0].lineno, each[0].col_offset), reverse=True)


def _given_in(node: ast.AST, name: str) -> list[tuple[str, Any]]:
    """Pair the values that a piece of Python sets with their names. `name` is its own."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return [*zip(map(ast.unparse, targets), values, strict=False)]
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, value=value):
            return [(ast.unparse(target).rstrip("']"), value)]
        case ast.keyword(str(key), value) if key != "default":
            return [(key, value)]
        case ast.Dict(keys, values):
            return [(str(getattr(k, "value", "")), v) for k, v in zip(keys, values, strict=True)]
        case ast.arguments(args=plain, defaults=defaults, kwonlyargs=only, kw_defaults=theirs):
            pairs = zip([*plain, *only][::-1], [*defaults, *theirs][::-1], strict=False)
            return [(argument.arg, value) for argument, value in pairs]
        case ast.BoolOp(values=values) | ast.List(values) | ast.Tuple(values):
            return [(name, value) for value in values]
        case ast.IfExp(_, body, otherwise):
            return [(name, body), (name, otherwise)]
        case ast.Call(
            ast.Attribute(_, "get" | "getenv" | "setdefault"), [ast.Constant(key), value]
        ):
            return [(str(key), value)]
        case ast.Call(_, options, keywords):  # as `add_argument` is called
            names = (each.value for each in options if isinstance(each, ast.Constant))
            longest = max(map(str, names), key=len, default="")
            return [(longest, each.value) for each in keywords if each.arg == "default"]
    return []


def _named_in(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each text in a tree, with the name that it goes by."""
    waiting, seen = [(name, value)], set[int]()
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, str | bytes):
            yield name, value
        elif (type(value) in (dict, list, tuple) or value is os.environ) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, Mapping) else _items_of(value, name)
            waiting += ((str(key), item) for key, item in items)


def _items_of(items: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Name a list's items: by the list or, as in a command, by the option that comes before."""
    option = None
    for item in items:
        is_option = isinstance(item, str) and item.startswith("--")
        yield "" if is_option else option or name, item
        option = item if is_option and "=" not in item else None
