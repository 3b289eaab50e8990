"""A copy that `build_model` makes of the model follows it to the weights that training starts from.

A reference for DPO is copied before `trainer.init_from` has been loaded. Left so, it is another
model than the policy, and nothing fails. Nobody tells us of a copy, so it is known by its values.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .. import slices
from ..state.shard_merge import same
from ..torch_private import tree_leaves


@contextlib.contextmanager
def copies_following(model: nn.Module, others: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield, by name, the copies of the model or of a part. Then give them its new weights."""
    seen = set(model.modules() if others else ())
    originals = [each for part in model.modules() if others for each in _views_of(part)]
    copies, pairs, waiting = {}, [], list(others.items())
    for name, other in waiting:
        tensors, candidates = _tensors(other), originals
        if isinstance(other, dict):  # it may have only some of the names
            own = model.state_dict(keep_vars=True)
            candidates = [*originals, _tensors([own.get(key) for key in other])]
        if found := next((each for each in candidates if _is_a_copy(tensors, each)), None):
            copies[name] = other
            pairs += [(t, of, t.dtype == of.dtype) for t, of in zip(tensors, found, strict=True)]
        else:  # it may wrap a copy, or hold one
            inner = tree_leaves([other, getattr(other, "__dict__", None)])
            for number, each in enumerate(inner):
                if isinstance(each, nn.Module) and each is not other and each not in seen:
                    seen.add(each)
                    waiting.append((f"{name}/{number}", each))
    yield copies
    for tensor, original, has_its_type in pairs:
        dtype = original.dtype if has_its_type else tensor.dtype
        tensor.data = slices.whole(original).detach().to(tensor.device, dtype, copy=True)


def _views_of(module: nn.Module) -> list[Sequence[Tensor]]:
    return [_tensors(module), list(module.parameters())]


def _tensors(value: Any) -> list[Tensor]:
    value = [*value.state_dict(keep_vars=True).values()] if isinstance(value, nn.Module) else value
    return [t for t in tree_leaves(value) if isinstance(t, Tensor) and not t.is_sparse]


def _is_an_alias(a: Tensor, b: Tensor) -> bool:
    return a is b if slices.is_sliced(a) or slices.is_sliced(b) else a.data_ptr() == b.data_ptr()


def _is_a_copy(tensors: Sequence[Tensor], originals: Sequence[Tensor]) -> bool:
    """Compare two lists by their values, in any type. Constants are alike without being copies."""
    return (
        [t.shape for t in tensors] == [t.shape for t in originals]
        and all(
            not _is_an_alias(t, of) and same(t.cpu(), of.to("cpu", t.dtype))
            for t, of in zip(tensors, originals, strict=True)
        )
        and any(bool((t.flatten() != t.flatten()[:1]).any()) for t in tensors)
    )
