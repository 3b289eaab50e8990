"""This module stores state as JSON plus tensors, without pickle and without changing a type.

Plain JSON turns integer keys into strings and tuples into lists; after that round trip
`MultiStepLR` never decays. Here whatever JSON lacks is written as `{"$kind": ...}`.
"""

import array
import base64
import collections
import datetime
import json
import math
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ReprotrainError

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "Size": torch.Size,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, collections.Counter)}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "datetime": datetime.datetime.fromisoformat,
    "path": Path,
    "dtype": lambda name: getattr(torch, name),
}
DTYPES = {  # with their names in safetensors
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return a JSON tree for the value. Its tensors go into `tensors`, uncopied."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, Tensor):
        return _encode_tensor(value, name, tensors)
    if kind is list or _SEQUENCES.get(kind.__name__) is kind or kind is collections.deque:
        if isinstance(value, set | frozenset):
            value = sorted(value, key=lambda item: json.dumps(encode(item, name, {})))
        items = [encode(item, f"{name}/{i}", tensors) for i, item in enumerate(value)]
        if kind is collections.deque:
            return {"$deque": [items, value.maxlen]}
        return items if kind is list else {f"${kind.__name__}": items}
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: encode(item, f"{name}/{key}", tensors) for key, item in value.items()}
    if _MAPPINGS.get(kind.__name__) is kind:
        return {f"${kind.__name__}": _encode_pairs(value, name, tensors)}
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        pairs = _encode_pairs(value, name, tensors)
        return {"$defaultdict": [value.default_factory.__name__, pairs]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: [value.dtype.str, list(value.shape), _encode_tensor(data, name, tensors)]}
    if kind in (bytes, bytearray):
        return {f"${kind.__name__}": base64.b64encode(value).decode()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"$namedtuple": encode([kind.__name__, [*value._fields], [*value]], name, tensors)}
    if kind is array.array:
        return {"$numbers": encode([value.typecode, value.tobytes()], name, tensors)}
    if kind in GENERATORS:
        device = str(getattr(value, "device", ""))
        parts = [GENERATORS.index(kind), device, generator_state(value)]
        return {"$generator": encode(parts, name, tensors)}
    if kind is datetime.datetime:
        return {"$datetime": value.isoformat()}
    if kind is datetime.timedelta:
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if kind is complex:
        return {"$complex": repr(value)}
    if kind is torch.dtype:
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, Path):
        return {"$path": str(value)}
    raise ReprotrainError(
        f"'{name}' is a {kind.__name__}, which a checkpoint cannot hold. Turn it into tensors, "
        "arrays, numbers, text, or lists, tuples, sets and dicts of these."
    )


def decode(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(tree, list):
        return [decode(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tag = next(iter(tree), "")
    if not tag.startswith("$"):
        return {key: decode(item, tensors) for key, item in tree.items()}
    kind = tag[1:]
    if kind == "tensor":
        return tensors[tree[tag]]
    content = decode(tree[tag], tensors)
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](content)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(content))
    if kind in _FROM_PARTS:
        return _FROM_PARTS[kind](*content)
    if kind == "defaultdict":
        return collections.defaultdict(_FACTORIES[content[0]], content[1])
    if kind == "sparse":
        return torch.sparse_coo_tensor(*content, check_invariants=True).coalesce()
    dtype, shape, data = content
    numbers = np.ndarray(shape, dtype, data.numpy(force=True).tobytes()).copy()
    return numbers if kind == "array" else numbers[()]  # a NumPy scalar


def is_storable_kind(value: Any) -> bool:
    """Tell whether `encode` takes values of this type, whatever they hold."""
    if isinstance(value, list | tuple | dict | set | frozenset | collections.deque | np.ndarray):
        return True
    try:
        encode(value, "", {})
    except ReprotrainError:
        return False
    return True


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if isinstance(state, Tensor) else state)


def _generator(number: int, device: str, state: Any) -> Any:
    kind: Any = GENERATORS[number]
    if isinstance(state, dict):  # NumPy's names its algorithm
        algorithms = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
        generator = kind(algorithms[state["bit_generator"]](0))
    else:
        generator = kind(device) if device else kind()
    set_generator_state(generator, state)
    return generator


def _named_tuple(name: str, fields: list[str], items: list[Any]) -> Any:
    """Use the newest class of that name and those fields which the program has defined."""
    direct = tuple.__subclasses__()
    classes: list[Any] = [*direct, *(each for cls in direct for each in cls.__subclasses__())]
    fitting = [c for c in classes if c.__name__ == name and [*getattr(c, "_fields", ())] == fields]
    chosen: Any = fitting[-1] if fitting else collections.namedtuple(name, fields)
    return chosen._make(items)


_FROM_PARTS: dict[str, Callable[..., Any]] = {
    "deque": collections.deque,
    "numbers": array.array,
    "timedelta": datetime.timedelta,
    "generator": _generator,
    "namedtuple": _named_tuple,
}


def _encode_pairs(value: Mapping[Any, Any], name: str, tensors: dict[str, Tensor]) -> list[Any]:
    if any(isinstance(key, Tensor) for key in value):  # a copy of one is another key
        raise ReprotrainError(f"'{name}' has tensors for keys. Key it by their names.")
    return [[encode(k, name, tensors), encode(v, f"{name}/{k}", tensors)] for k, v in value.items()]


def _encode_tensor(tensor: Tensor, name: str, tensors: dict[str, Tensor]) -> Any:
    if tensor.is_sparse:
        tensor = tensor.detach().coalesce()
        pieces = [tensor.indices(), tensor.values(), list(tensor.shape)]
        return {"$sparse": encode(pieces, name, tensors)}
    if tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
        raise ReprotrainError(
            f"'{name}' is a {tensor.dtype} tensor ({tensor.layout}), "
            "which a checkpoint cannot hold."
        )
    name = name.encode(errors="backslashreplace").decode()
    while name in tensors:  # the keys 1 and "1" spell the same path
        name += "'"
    tensors[name] = tensor.detach()
    return {"$tensor": name}
