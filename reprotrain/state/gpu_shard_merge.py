"""The state that a forward pass changes, on a GPU.

To find what a shard has changed, the host would wait for a comparison of each buffer. Here the
state is copied and put back whether it has changed or not, and the copies are compared on the host,
when it has to wait anyway.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..gpu.transfers import Later, ask_for, is_dense, on_host
from .shard_merge import Changes, ForwardState, Trial, changes_between, copied, equal, same

_MOST_FETCHED = 32 << 20  # bytes in a step. A larger state is compared on the GPU, after each shard


class GpuForwardState(ForwardState):
    def begin(self) -> None:
        super().begin()
        # Held, so that no other tensor can come to lie at the address of one of them.
        self.live = {name: _on_gpu(entry.read()) for name, entry in self.entries.items()}
        self.copies = {name: _on_gpu(start) for name, start in self.start.items()}
        self.size = sum(copy.nbytes for copies in self.copies.values() for copy in copies)

    def rewind(self) -> Changes:
        """Rewind with one wait: a first comparison asks for the answers that a second uses."""
        now, answers = self._read(), dict[int, Tensor]()

        def ask(a: Tensor, start: Tensor) -> bool:
            if _is_put_off(a):
                answers[id(start)] = ((a == start) | (a.isnan() & start.isnan())).all()
            return _may_be_equal(a, start)

        def answer(a: Tensor, start: Tensor) -> bool:
            return bool(on_host(answers[id(start)])) if id(start) in answers else equal(a, start)

        changes_between(self.start, now, ask)
        ask_for(answers.values())
        return self._undone(changes_between(self.start, now, answer))

    def put_aside(self, shards: int) -> Later[Changes]:
        if self.size * (shards + 1) > _MOST_FETCHED:
            return super().put_aside(shards)
        now = self._read()
        kept = copied(now)
        ask_for(_on_gpu([kept, self.start]))
        certain = changes_between(self.start, now, _may_be_equal)
        for name, start in self.start.items():
            tensors = _on_gpu(now[name])
            if name in certain or _places(tensors) != _places(self.live[name]):
                self.entries[name].write(copied(start))
            else:  # in place: `write` would replace the tensors in a container
                for tensor, copy in zip(tensors, self.copies[name], strict=True):
                    _first_of_repeats(tensor).copy_(_first_of_repeats(copy, like=tensor))
        return Later(functools.partial(changes_between, self.start, kept, _equal_on_host))

    def merge(self, shards: Sequence[tuple[int, Changes]], is_average: Trial) -> None:
        buffers = [x for _, changes in shards for x in changes.values() if isinstance(x, Tensor)]
        ask_for(buffers if len(shards) > 1 else ())
        super().merge(shards, is_average)

    def _agree(self, buffers: list[Tensor | None]) -> bool:
        return all(same(buffers[0], other, _equal_on_host) for other in buffers[1:])


def _may_be_equal(a: Tensor, b: Tensor) -> bool:
    return _is_put_off(a) or equal(a, b)


def _equal_on_host(a: Tensor, b: Tensor) -> bool:
    return equal(on_host(a), on_host(b))


def _on_gpu(state: Any) -> list[Tensor]:
    """List the dense GPU tensors that `same` compares, in its order."""
    if isinstance(state, dict | Sequence) and not isinstance(state, str | bytes):
        items = state.values() if isinstance(state, dict) else state
        return [tensor for item in items for tensor in _on_gpu(item)]
    return [state] if _is_put_off(state) else []


def _is_put_off(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda and is_dense(value)


def _places(tensors: list[Tensor]) -> list[tuple[int, tuple[int, ...]]]:
    return [(tensor.data_ptr(), tensor.stride()) for tensor in tensors]


def _first_of_repeats(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Return a view without the repeats of an expanded tensor, which cannot be written to."""
    strides = (tensor if like is None else like).stride()
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in strides)]
