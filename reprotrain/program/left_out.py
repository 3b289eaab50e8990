"""This is the closed list of what the inventory leaves out. docs/promise.md has the same.

If adding a `print` made another program, nobody could touch a script while it trains. But each
entry here is a way to miss a real change, so the list is closed: what is not on it counts.
Besides these, the inventory has no comments, docstrings, annotations or names of locals, no methods
that training never names, no secret that no step reads, no seed that the system has given to an
unused generator, and nothing passed to `self.ignore`.
"""

import ast
import datetime
import io
import json
import time
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

# Packages, modules and classes whose objects are only written to.
_SINKS = (
    *"logging. loguru. tqdm. rich. matplotlib. wandb. mlflow. tensorboardX.".split(),
    *"torch.utils.tensorboard. _csv.writer. csv.DictWriter. _thread.lock. _thread.RLock.".split(),
)
# What a `print` or a log call may apply to what it shows.
_READING_FUNCTIONS = set("abs float format int len max min repr round str sum type".split())
_READING_METHODS = {
    *"abs argmax cpu detach exp float format get item max mean min norm numel size".split(),
    *"sqrt std sum tolist monotonic now perf_counter time".split(),
}
# Methods that training does not call, unless the user's own code names them.
NEVER_CALLED = {*"predict read_inputs on_finish fsdp_units __repr__ __str__ extra_repr".split()}
# A library's variables that describe the process. What is read of the first is an input.
OF_THE_PROCESS = {"os.environ", "sys.modules", "sys.path"}
# How the attributes end in which `transformers` notes what it has loaded. The second holds a
# `hash`, which differs in each process.
WHERE_FROM = "name_or_path", "_original_object_hash"
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_names: dict[type, list[str]] = {}
_BEGAN = [max(1, clock() - 60) for clock in _CLOCKS]  # a script may read one before it imports us


def is_sink(value: Any) -> bool:
    """Tell whether a value is a logger, a progress bar, a dashboard or a file open for writing."""
    if isinstance(value, io.IOBase):
        is_log = str(getattr(value, "mode", "")).startswith(("a", "w"))
        return value.closed or is_log or not value.readable()
    if isinstance(value, ModuleType):
        return f"{value.__name__}.".startswith(_SINKS)
    return not stand_in(value) and any(name.startswith(_SINKS) for name in _class_names(value))


def settings_in(sink: Any) -> str | None:
    """Name the attribute in which a dashboard hands out settings, and so is read after all."""
    return "config" if "wandb.sdk.wandb_run.Run." in _class_names(sink) else None


def is_clock_reading(value: Any) -> bool:
    """Tell whether a clock has shown this value since the program began."""
    if type(value) is datetime.datetime:
        return 1970 < value.year < 3000 and _BEGAN[0] <= value.timestamp() <= time.time()
    if type(value) is int:
        return any(_BEGAN[0] * unit <= value <= time.time() * unit for unit in (1, 10**9))
    return (
        type(value) is float
        and value != float(f"{value:.8g}")  # which a person has typed
        and any(began <= value <= clock() for began, clock in zip(_BEGAN, _CLOCKS, strict=True))
    )


def only_reports(statement: ast.stmt, sinks: Collection[str]) -> bool:
    """Tell whether a statement prints or logs plain reads, or calls `self.ignore`."""
    match statement:
        case ast.Expr(ast.Call(function, arguments, keywords)):
            name = ast.unparse(function)
            is_sinks = name.startswith(tuple(f"{each}." for each in (*sinks, "tqdm")))
            is_report = name in ("print", "self.log", "self.ignore") or is_sinks
            return is_report and all(map(_is_plain_read, [*arguments, *keywords]))
        case ast.If(test, body, otherwise):
            return _is_plain_read(test) and all(
                only_reports(each, sinks) for each in body + otherwise
            )
    return False


def stand_in(value: Any) -> Callable[[Any], Any] | None:
    """Find what takes the place of a library's object whose pickle has too much, or too little."""
    return next((_STAND_INS[n] for n in _class_names(value) if n in _STAND_INS), None)


def _is_plain_read(expression: ast.AST) -> bool:
    for node in ast.walk(expression):
        match node:
            case ast.Call(ast.Name(name)) if name in _READING_FUNCTIONS:
                continue
            case ast.Call(ast.Attribute(_, name)) if name in _READING_METHODS:
                continue
            case ast.Call() | ast.NamedExpr() | ast.Yield() | ast.Starred() | ast.comprehension():
                return False
    return True


def _class_names(value: object) -> list[str]:
    """Name a value's class and its bases, so that no library need be imported to recognise it."""
    if (cls := type(value)) not in _names:
        _names[cls] = [f"{base.__module__}.{base.__qualname__}." for base in cls.__mro__]
    return _names[cls]


def _tokenizer(tokenizer: Any) -> Any:
    """Leave out the padding and truncation of the last call, which each call sets anew."""
    attributes = _without(tokenizer, "_tokenizer", "deprecation_warnings", "init_kwargs")
    attributes = {k: v for k, v in attributes.items() if not k.endswith((*WHERE_FROM, "_file"))}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        attributes["rules"] = json.loads(backend.to_str()) | {"padding": 0, "truncation": 0}
    return attributes


def _table_stream(stream: Any) -> Any:
    """Leave out the place of the last reader, which a checkpoint holds as the stream's."""
    caches = "_state_dict", "_original_state_dict", "_interleaved", "_IterableDataset__hffs_cache"
    return _without(stream, *caches, "_token_per_repo_id")


def _without(value: Any, *names: str) -> dict[str, Any]:
    return {name: each for name, each in vars(value).items() if name not in names}


_STAND_INS: dict[str, Callable[[Any], Any]] = {
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase.": _tokenizer,
    "datasets.iterable_dataset.IterableDataset.": _table_stream,
    "datasets.iterable_dataset._BaseExamplesIterable.": _table_stream,
    "datasets.builder.DatasetBuilder.": lambda builder: builder.config_id,
    "numpy.lib.npyio.NpzFile.": lambda file: {i.filename: i.CRC for i in file.zip.infolist()},
    "wandb.sdk.wandb_config.Config.": lambda config: config.as_dict(),
    **dict.fromkeys(["builtins.dict_keys.", "builtins.dict_values.", "builtins.dict_items."], list),
    **dict.fromkeys(["torch.finfo.", "torch.iinfo."], repr),
    "torch.jit.torch.jit.ScriptFunction.": lambda function: function.code,
    "gymnasium.utils.ezpickle.EzPickle.": vars,  # its pickle has only its constructor's arguments
}
