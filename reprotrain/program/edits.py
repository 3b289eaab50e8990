"""Whether an edit to a function can change what it computes.

To add a `print` to a run that has gone wrong is the first thing that anyone does. Both versions are
parsed by this Python, and what only tells is taken out: comments, annotations, and statements that
print or log, with the variables and branches that serve only them. If the rest is equal, the edit
is harmless, provided that what those statements call has no effect. Only a recheck can show that.
"""

import ast
import collections
import difflib
import enum
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

_TELLS = re.compile(
    r"(.*\.)?(p?print|warn|set_postfix|set_description|add_(scalars?|histogram|image|text))"
    r"|(.*log.*)\.(debug|info|warning|error|critical|exception|log)"
    r"|(tqdm\.)?tqdm\.write|sys\.std(out|err)\.(write|flush)|wandb\.log|mlflow\.log_metrics?",
    re.IGNORECASE,
)
_PURE = frozenset(
    """abs all any argmax bool cpu detach dict dim float format get getLogger int item items join
    keys len list max mean min no_grad norm numel numpy perf_counter range repr round shape size
    sorted std str sum time tolist tuple type values""".split()
)


class Edit(enum.IntEnum):
    NONE = 0
    HARMLESS = 1
    DOUBTFUL = 2  # it only tells, but calls something that we do not know
    REAL = 3


def judge(before: Sequence[str], now: Sequence[str], may_be_empty: bool = False) -> Edit:
    """Each side has the source of the functions under one name, or none if there is no such name.

    A function that only calls `super()` is as good as none. With `may_be_empty`, so is one that
    does nothing.
    """
    old, new = _Essence(before, may_be_empty), _Essence(now, may_be_empty)
    if old.whole == new.whole:
        return Edit.NONE
    # A metric may be added. One that was there may have chosen the best epoch, or steered a hook.
    if old.rest != new.rest or old.metrics - new.metrics:
        return Edit.REAL
    return Edit.HARMLESS if old.unknown_calls == new.unknown_calls else Edit.DOUBTFUL


def difference(before: Sequence[str], now: Sequence[str]) -> list[str]:
    old, new = ("".join(map(textwrap.dedent, side)).splitlines() for side in (before, now))
    return [line for line in [*difflib.unified_diff(old, new, n=1)][2:] if line[:2] != "@@"]


def parsed(source: str) -> ast.FunctionDef | None:
    """A method is indented. `dedent` would also change the text of its long strings."""
    is_indented = source.startswith((" ", "\t"))
    try:
        tree: Any = ast.parse(f"if 1:\n{source}" if is_indented else source)
        node = tree.body[0].body[0] if is_indented else tree.body[0]
    except (SyntaxError, IndexError):
        return None
    return node if isinstance(node, ast.FunctionDef) else None


class _Essence:
    def __init__(self, sources: Iterable[str], may_be_empty: bool) -> None:
        self.whole: list[str] = []
        self.rest: list[str] = []
        self.metrics = collections.Counter[str]()  # each `self.log`, with all that leads to it
        self.unknown_calls = collections.Counter[str]()
        for source in sources:
            if (function := parsed(source)) is None:
                self.whole.append(source)
                self.rest.append(source)
                continue
            function = _Unannotated().visit(function)
            self.whole.append(ast.dump(function))
            self._strip(function)
            if not (_only_delegates(function) or (may_be_empty and not function.body)):
                self.rest.append(ast.dump(function))

    def _strip(self, function: ast.FunctionDef) -> None:
        self._sources = _assignments(function)
        self._sums = _sums(function)
        self._told: set[str] = set()  # the variables that removed statements have read
        self._kept_alive = {
            name
            for node in ast.walk(function)
            if isinstance(node, ast.Global | ast.Nonlocal)
            for name in node.names
        }
        before = None
        while before != (before := ast.dump(function)):
            self._needed = _variables_read(function, self._sums) | self._kept_alive
            function.body = self._without_telling(function.body, ())

    def _without_telling(self, body: list[ast.stmt], within: tuple[ast.AST, ...]) -> list[ast.stmt]:
        kept = []
        for statement in body:
            heads = tuple(_heads(statement))
            for field in ("body", "orelse", "finalbody"):
                if isinstance(inner := getattr(statement, field, None), list):
                    place = (*within, *heads, ast.Constant(field))
                    setattr(statement, field, self._without_telling(inner, place))
            if self._only_tells(statement):
                self._note(statement, within)
            else:
                kept.append(statement)
        return kept

    def _only_tells(self, statement: ast.stmt) -> bool:
        written = _variables_written(statement)
        match statement:
            case ast.Expr(ast.Call(func)):
                is_telling = ast.unparse(func) == "self.log" or _TELLS.fullmatch(ast.unparse(func))
                return bool(is_telling) and not written
            case ast.If() | ast.For() | ast.With():
                is_empty = not statement.body and not getattr(statement, "orelse", None)
                return is_empty and not written & self._needed
            case ast.Assign(targets) if all(map(_is_variables, targets)):
                return not written.isdisjoint(self._told) and not written & self._needed
            case ast.AugAssign(ast.Name(name)) if name in self._sums:
                return written <= self._told and not written & self._needed
            case ast.Import(names) | ast.ImportFrom(_, names):
                bound = {(alias.asname or alias.name).partition(".")[0] for alias in names}
                return bound <= self._told and not bound & self._needed
        return False

    def _note(self, statement: ast.stmt, within: tuple[ast.AST, ...]) -> None:
        self._told |= _variables_read(statement)
        for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
            name = ast.unparse(call.func)
            if name == "self.log":
                self.metrics[self._with_its_sources([call, *within])] += 1
            elif name.rpartition(".")[2] not in _PURE and not _TELLS.fullmatch(name):
                self.unknown_calls[ast.dump(call)] += 1

    def _with_its_sources(self, nodes: list[ast.AST]) -> str:
        followed: set[str] = set()
        for node in nodes:  # which grows
            for name in sorted(_variables_read(node) - followed):
                followed.add(name)
                nodes += self._sources.get(name, [])
        return "\n".join(map(ast.dump, nodes))


class _Unannotated(ast.NodeTransformer):
    """Takes out annotations, docstrings, `pass` and `...`."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and self.generic_visit(ast.Assign([node.target], node.value, lineno=0))

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return None


def _heads(statement: ast.stmt) -> Iterator[ast.AST]:
    """What decides whether, and how often, a statement's body runs."""
    if isinstance(statement, ast.If | ast.While):
        yield statement.test
    elif isinstance(statement, ast.For):
        yield from (statement.target, statement.iter)
    elif isinstance(statement, ast.With):
        yield from statement.items


def _assignments(function: ast.FunctionDef) -> dict[str, list[ast.AST]]:
    """For each variable, the assignments to it, with the heads of the blocks that they are in."""
    found = collections.defaultdict[str, list[ast.AST]](list)
    for node in ast.walk(function):
        if isinstance(node, ast.stmt) and node is not function:
            parts = [node] if isinstance(node, ast.Assign | ast.AugAssign) else [*_heads(node)]
            for name in _variables_written(node):
                found[name] += parts
    return found


def _only_delegates(function: ast.FunctionDef) -> bool:
    arguments = ", ".join(argument.arg for argument in function.args.args[1:])
    call = f"super().{function.name}({arguments})"
    forms = [f"return {call}"] + ([call] if function.name.startswith("on_") else [])
    is_plain = not function.decorator_list and not function.args.defaults
    return is_plain and len(function.body) == 1 and ast.unparse(function.body[0]) in forms


def _is_variables(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return all(map(_is_variables, target.elts))
    return isinstance(target, ast.Name)


def _sums(function: ast.FunctionDef) -> set[str]:
    """Variables that only ever start as a number. So `+=` on them changes no other object."""
    nodes = list(ast.walk(function))
    starts = [n for n in nodes if isinstance(n, ast.Assign) and isinstance(n.value, ast.Constant)]
    allowed = [target for node in starts for target in node.targets]
    allowed += [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    stored = (n for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
    others = {n.id for n in stored if n not in allowed}
    others |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return {name for node in starts for name in _variables_written(node)} - others


def _variables_read(tree: ast.AST, sums: Collection[str] = ()) -> set[str]:
    """To add to one of `sums` does not count as reading it."""
    read = {
        n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is not ast.Store
    }
    updated = (node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign))
    return read | {t.id for t in updated if isinstance(t, ast.Name) and t.id not in sums}


def _variables_written(tree: ast.AST) -> set[str]:
    """A comprehension's are its own."""
    loops = (node.target for node in ast.walk(tree) if isinstance(node, ast.comprehension))
    own = {node for target in loops for node in ast.walk(target)}
    names = (n for n in ast.walk(tree) if isinstance(n, ast.Name) and n not in own)
    return {name.id for name in names if type(name.ctx) is ast.Store}
