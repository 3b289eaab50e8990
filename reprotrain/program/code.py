"""This module tells the user's code from a library's, and summarizes one of their functions.

A digest of a file changes with each comment, and a digest of bytecode with each version of Python.
So a function is known by its syntax tree, less what `left_out.py` lists.
"""

import ast
import collections
import contextlib
import copy
import dis
import functools
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..determinism.digests import digest
from ..installation import PACKAGE, RECIPES, UNIVERSAL
from .left_out import is_sink, only_reports

CACHED = type(functools.cache(id))  # which has no public name
_PYTHONS = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (*_PYTHONS, PACKAGE, RECIPES, UNIVERSAL))
HOOKS = ("on_epoch_start", "on_step_end", "on_epoch_end")
# The names by which the user's code is entered as a batch is loaded, and the model as it is run.
LOADING = (
    *"collate collate_fn counts __getitem__ __getitems__ __getattr__ __len__".split(),
    *"__call__ forward".split(),
)
EVALUATING = (*LOADING, "loss", "eval_batches", "eval_step", "score", "derived_metrics")
SETS_STATE = "an assignment that outlasts the call"  # stands among the names of code that has one
WRITES_DATA = "a write through .data"  # likewise. Torch does not count it
LOOKED_UP = "a computed key of "  # likewise, before the name of a table
_DATA = re.compile(r"(?<!\bself)\.data\b")
_ADDING = ("append", "extend", "add")  # as a statement, such a call tells its caller nothing
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "globals", "eval"}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Summary(NamedTuple):
    """What the inventory knows of a function."""

    digest: str
    names: frozenset[str]  # the attributes, variables and strings that it mentions
    reads: frozenset[str]  # those of them that it does more with than to set them or add to them
    dotted: frozenset[tuple[str, str]] = frozenset()  # as ("sys", "argv")
    imports: frozenset[str] = frozenset()
    logs: Mapping[str, list[ast.stmt]] = {}  # its `self.log` statements, by the metric's name
    is_empty: bool = False


class Functions(dict[str, list[Summary]]):
    """The user's functions, by the names that other code would call them by.

    Python cannot tell what a function will call or read. But to do either, code has to name it.
    """

    def reads(self) -> set[str]:
        """Find all that any of them reads, strings included."""
        return {name for each in self.values() for summary in each for name in summary.reads}

    def names(self, roots: Iterable[str], *, only_reads: bool = False) -> set[str]:
        """Find all that the functions called `roots` name, and those that they name, and so on."""
        called = (each for name in self.names_through((), roots) for each in self.get(name, ()))
        return {name for each in called for name in (each.reads if only_reads else each.names)}

    def names_through(self, classes: Collection[type], roots: Iterable[str]) -> set[str]:
        """Follow names from `roots`, which are among the result, and also through these classes.

        That is for a recipe's methods, which the inventory lacks.
        """
        waiting, found = list(roots), set[str]()
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += (each for summary in self.get(name, ()) for each in summary.names)
                for member in (vars(cls).get(name) for cls in classes):
                    function = getattr(member, "fget", None) or getattr(member, "func", member)
                    if getattr(function, "__module__", "") != "reprotrain.trainer":
                        compiled = getattr(function, "__code__", None)
                        waiting += names_in(compiled) if compiled else ()
        return found


def reflects(names: Collection[str]) -> bool:
    """Tell whether code that mentions these names may reach an attribute without naming it."""
    return not _REFLECTION.isdisjoint(names)


@functools.cache
def is_users(file: str | None) -> bool:
    """Tell whether a file is neither ours, nor Python's, nor one that pip has installed."""
    if file is None or file.startswith("<"):
        return False
    if os.path.abspath(file).startswith(_LIBRARIES):
        return False
    path = Path(os.path.abspath(file))
    return not any(
        folder.name in ("site-packages", "dist-packages")
        or path.relative_to(folder).as_posix() in _installed_in(folder)
        for folder in path.parents
    )


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package == "__main__":
        return True
    files = (getattr(sys.modules.get(n), "__dict__", {}).get("__file__") for n in (name, package))
    file = next(filter(None, files), None)
    return is_users(file) if file else package not in sys.stdlib_module_names


def is_generated(function: FunctionType) -> bool:
    """Tell whether `dataclass` or `namedtuple` has written a function."""
    is_dataclass_method = "__create_fn__" in function.__code__.co_qualname
    return is_dataclass_method or str(function.__globals__.get("__name__")).startswith(
        "namedtuple_"
    )


def summary_of(function: FunctionType, sinks: frozenset[str] = frozenset()) -> Summary:
    """Summarize a function. `sinks` names the attributes of its `self` that are only written to."""
    key = function.__code__, function.__code__.co_filename, sinks
    if key not in _summaries:
        _summaries[key] = _summarize(function.__code__, function.__globals__, sinks)
    return _summaries[key]


def names_in(code: CodeType) -> frozenset[str]:
    """Find what compiled code mentions, for a function whose source is not at hand."""
    each = (
        (*inner.co_names, *inner.co_freevars, *(c for c in inner.co_consts if type(c) is str))
        for inner in _nested(code)
    )
    return frozenset().union(*each)


def variables_in(code: CodeType) -> set[str]:
    """Find the arguments and local variables that compiled code uses."""
    used = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    pairs = (each if isinstance(each, tuple) else (each,) for each in used)
    return {*code.co_cellvars}.union(*pairs)


@functools.cache
def globals_in(code: CodeType) -> tuple[str, ...]:
    steps = (step for inner in _nested(code) for step in dis.get_instructions(inner))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL")))


@functools.cache
def users_module(name: str) -> ModuleType | None:
    """Import a module that a function would import when it is called, if it is the user's."""
    with contextlib.suppress(Exception):  # it may be no module, or fail where it is never needed
        spec = importlib.util.find_spec(name.partition(".")[0])
        places = [spec.origin] if spec and spec.has_location else []
        if spec and any(map(is_users, places or spec.submodule_search_locations or ())):
            return importlib.import_module(name)
    return None


_summaries: dict[tuple[CodeType, str, frozenset[str]], Summary] = {}


def _summarize(code: CodeType, variables: dict[str, Any], sinks: frozenset[str]) -> Summary:
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, variables))
    if not (trees := _definitions(source).get(_shape(code))):  # it is gone, or has been edited
        names = names_in(code)
        may_write = {WRITES_DATA} if "data" in names else set()
        return Summary(digest(_shape(code)), names | may_write, names)
    arguments = {node.arg for t in trees for node in ast.walk(t) if isinstance(node, ast.arg)}
    outer = {*globals_in(code), *code.co_freevars}
    own = {name for inner in _nested(code) for name in inner.co_varnames + inner.co_cellvars}
    sinks |= {name for name in outer if is_sink(variables.get(name))}
    normalizer = _Normalizer(sinks, own - arguments - outer)
    tree = ast.Module([normalizer.visit(copy.deepcopy(each)) for each in trees], [])
    names, reads, dotted = _names_in_tree(tree)
    tables = {LOOKED_UP + name for name in map(_looked_up_in, ast.walk(tree)) if name}
    marks = {SETS_STATE: _sets_state, WRITES_DATA: _writes_data}
    return Summary(
        digest(ast.unparse(tree)),
        names | tables | {mark for mark, has in marks.items() if any(map(has, ast.walk(tree)))},
        reads,
        dotted,
        _imports(tree, variables.get("__package__")),
        normalizer.logs,
        is_empty=all(getattr(each, "body", None) == [] for each in tree.body),
    )


def _looked_up_in(node: ast.AST) -> str | None:
    match node:
        case (
            ast.Subscript(table, key)
            | ast.Call(ast.Attribute(table, "get"), [key, *_])
            | ast.Call(ast.Name("getattr"), [table, key, *_])
        ) if not isinstance(key, ast.Constant):
            return getattr(table, "id", None) or getattr(table, "attr", None)
    return None


def _sets_state(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ast.Attribute(), ctx=ast.Store()):
            return True
    return isinstance(node, ast.Global | ast.Nonlocal)


def _writes_data(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(target, method) if method.endswith("_"):  # torch's sign of "in place"
            return bool(_DATA.search(ast.unparse(target)))
        case ast.Subscript(target, _, ast.Store()) | ast.AugAssign(target):
            return bool(_DATA.search(ast.unparse(target)))
    return False


def _shape(code: CodeType) -> str:
    """Describe compiled code without its line numbers, which a comment above it would move."""
    parts = []
    for inner in _nested(code):
        values = (each for each in inner.co_consts if type(each) is not CodeType)
        constants = [sorted(map(repr, c)) if type(c) is frozenset else c for c in values]
        parts.append((inner.co_qualname, inner.co_code, inner.co_names, constants))
    return repr(parts)


@functools.lru_cache(maxsize=64)
def _definitions(source: str) -> dict[str, list[ast.AST]]:
    """Find the syntax trees of a file's functions, by their shapes. Lambdas may share a line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            compiled = [*_nested(compile(tree, "", "exec", dont_inherit=True))][1:]
    except (SyntaxError, ValueError):
        return {}
    trees = collections.defaultdict[tuple[str, int], list[ast.AST]](list)
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            trees[getattr(node, "name", "<lambda>"), first].append(node)
    found = ((code, trees[code.co_name, code.co_firstlineno]) for code in compiled)
    return {_shape(code): each for code, each in found if each}


class _Normalizer(ast.NodeTransformer):
    """Takes out of a tree what cannot change a result, and numbers its local variables."""

    def __init__(self, sinks: Collection[str], local_names: Collection[str]) -> None:
        self.sinks, self.local_names = sinks, local_names
        self.numbers: dict[str, int] = {}
        self.logs: dict[str, list[ast.stmt]] = {}

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                return None
            case ast.stmt() if only_reports(node, self.sinks) and self._note_logs(node):
                return None
            case ast.AnnAssign(target, _, ast.expr() as value):
                node = ast.Assign([target], value, lineno=node.lineno)
            case ast.arg():
                node.annotation = None
            case ast.FunctionDef():
                node.returns = None
            case ast.Name(name) if name in self.local_names:
                node.id = f"_{self.numbers.setdefault(name, len(self.numbers))}"
        return self.generic_visit(node)

    def _note_logs(self, statement: ast.stmt) -> bool:
        """Note the metrics that a statement logs. Return False if their names are computed."""
        for node in ast.walk(statement := copy.deepcopy(statement)):
            match node:
                case ast.Call(
                    ast.Attribute(ast.Name("self"), "log"), [ast.Constant(str(name)), *_]
                ):
                    self.logs.setdefault(name, []).append(statement)
                case ast.Name(name) if name in self.numbers:
                    node.id = f"_{self.numbers[name]}"
                case ast.Call(ast.Attribute(ast.Name("self"), "log")):
                    return False
        return True


def _names_in_tree(
    tree: ast.AST,
) -> tuple[frozenset[str], frozenset[str], frozenset[tuple[str, str]]]:
    """Find a summary's `names`, `reads` and `dotted`."""
    names, reads, dotted, only_added_to = set(), set(), set(), set()
    for node in ast.walk(tree):  # which comes to a statement before its parts
        match node:
            case ast.Expr(ast.Call(ast.Attribute(container, method))) if method in _ADDING:
                only_added_to.add(container)
            case ast.Name(name, context) | ast.Attribute(_, name, context):
                names.add(name)
                if isinstance(context, ast.Load) and node not in only_added_to:
                    reads.add(name)
                match node:
                    case ast.Attribute(ast.Name(owner) | ast.Attribute(_, owner)):
                        dotted.add((owner, name))
            case ast.Constant(str(text)) | ast.alias(text):
                names.add(text)
                reads.add(text)
    return frozenset(names), frozenset(reads), frozenset(dotted)


def _imports(tree: ast.AST, package: str | None) -> frozenset[str]:
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found |= {name, *(f"{name}.{alias.name}" for alias in node.names)}
    return frozenset(found)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """List the files that pip has put into a folder, as it does with `--target`."""
    lines = []
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD") if str(folder) in sys.path else ():
            lines += record.read_text().splitlines()
    return frozenset(line.partition(",")[0] for line in lines)
