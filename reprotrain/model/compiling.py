"""`trainer.compile`: compiled forward and backward passes whose bits owe nothing to the past.

Left alone, `torch.compile` makes a general kernel once it has seen a second shape, gives up after
eight, and times kernels to choose among them. A resumed run has seen other shapes, and so gets
other bits. Here each shape has kernels of its own, chosen by rule, however many shapes there are.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ..errors import ReprotrainError
from ..log import log
from ..torch_private import (
    compile_for_each_shape,
    compiler_pinned,
    graphs_compiled,
    lacks_a_compiler,
    set_compiled_call,
)

_MANY_GRAPHS = 24


class Compiled:
    """Compiles a model only while it trains. Evaluation's shapes are seldom worth it.

    `loss` may call the model, or only its layers. Whichever it calls is compiled, as one piece.
    """

    def __init__(self, model: nn.Module) -> None:
        self.calls = {layer: self._outermost(layer) for layer in model.modules()}
        self.graphs_before = graphs_compiled()

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Use the compiled model. The backward pass belongs inside, as it compiles on first use."""
        self._switch(on=True)
        try:
            with compiler_pinned():
                yield
        except RuntimeError as error:
            if not lacks_a_compiler(error):
                raise
            raise ReprotrainError(
                "trainer.compile needs a C++ compiler. Install g++, or name one in $CXX."
            ) from None
        finally:
            self._switch(on=False)
        if graphs_compiled() - self.graphs_before > _MANY_GRAPHS:
            _warn_of_shapes()

    def _outermost(self, layer: nn.Module) -> Callable[..., Any]:
        compiled = functools.cache(lambda: compile_for_each_shape(layer))

        def call(*args: Any, **kwargs: Any) -> Any:
            self._switch(on=False)  # the compiler is to see plain layers within this one
            try:
                return compiled()(*args, **kwargs)
            finally:
                self._switch(on=True)

        return call

    def _switch(self, on: bool) -> None:
        for layer, call in self.calls.items():
            set_compiled_call(layer, call if on else None)


@functools.cache
def _warn_of_shapes() -> None:
    log.warning(
        f"trainer.compile has compiled more than {_MANY_GRAPHS} graphs in one epoch. It compiles "
        "for each shape, and for each value of a number that the model reads. Pad batches to a few "
        "lengths, and keep a number that changes in a tensor."
    )
