"""Python's own arithmetic is replaced here, where it differs between machines.

`math` calls the system's C library, and schedules and scores call `math`. The functions here are
computed to 128 bits in whole numbers, and then rounded.
"""

import builtins
import functools
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mpmath

precise = mpmath.mp.clone()
precise.prec = 128

_SAME_NAME = """
    exp expm1 log log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf
    erfc gamma
""".split()
PRECISE: dict[str, Callable[..., Any]] = {name: getattr(precise, name) for name in _SAME_NAME} | {
    "pow": precise.power,
    "exp2": lambda x: precise.power(2, x),
    "log2": lambda x: precise.log(x, 2),
    "lgamma": lambda x: precise.loggamma(x).real,
    "hypot": lambda *sides: precise.sqrt(precise.fsum(sides, squared=True)),
}
_inside = threading.local()  # mpmath calls `math` itself, to choose how many bits it needs


def replacements(is_active: Callable[[], bool]) -> Iterator[tuple[Any, str, Any]]:
    """Yield each replacement with its module and name.

    One that is imported by name outlives the run, so each asks `is_active` first.
    """
    for name, function in PRECISE.items():
        yield math, name, _rounded_once(getattr(math, name), function, is_active)
    if sys.version_info >= (3, 12):  # from which `sum` makes up for its rounding
        own_sum = builtins.sum

        @functools.wraps(own_sum)
        def plain_sum(values: Iterable[Any], /, start: Any = 0) -> Any:
            return functools.reduce(operator.add, values, own_sum((), start))

        yield builtins, "sum", plain_sum


def _rounded_once(
    usual: Callable[..., float], function: Callable[..., Any], is_active: Callable[[], bool]
) -> Callable[..., float]:
    remembered = functools.lru_cache(maxsize=4096)(lambda *numbers: float(function(*numbers)))

    @functools.wraps(usual)
    def replacement(*arguments: Any) -> float:
        result = usual(*arguments)  # its errors, zeros and infinities are the same everywhere
        if not (result and math.isfinite(result) and is_active()) or vars(_inside):
            return result
        numbers = [each if isinstance(each, int) else float(each) for each in arguments]
        is_special = any(each in (0, math.inf, -math.inf) or each != each for each in numbers)
        if is_special and usual.__name__ != "hypot":  # C's standard fixes these
            return result
        _inside.is_so = True
        try:
            return remembered(*numbers)
        finally:
            del _inside.is_so

    return replacement
