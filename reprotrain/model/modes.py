"""Train and eval modes are the user's, but for those that nobody means to train in.

`model.train()` before each epoch would undo a frozen backbone's `eval()`, and its BatchNorm would
learn. Never calling it would train without dropout after `from_pretrained`, or after a hook that
samples text. So only a model that is in eval mode as a whole is put back.
"""

import contextlib
from collections.abc import Collection, Iterator

from torch import nn


def start_training(model: nn.Module) -> None:
    """Put a new model in train mode, except for the layers that the user has put in eval mode."""
    _train_except(model, _in_eval_mode(model) - _as_loaded(model, is_root=True))


def _as_loaded(part: nn.Module, is_root: bool = False, is_within: bool = False) -> set[nn.Module]:
    """Find the trainable layers of a whole model in eval mode, or of pretrained parts that are."""
    is_model = hasattr(part, "from_pretrained")
    is_cut_from_one = not is_within and type(part).__module__.startswith("transformers.")
    if (is_root or is_model or is_cut_from_one) and not part.training:
        return set(part.modules()) - _frozen_layers(part)
    return set().union(*(_as_loaded(c, False, is_within or is_model) for c in part.children()))


@contextlib.contextmanager
def lent_to_a_hook(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Keep the modes that a hook sets, unless it has switched the whole model to look at it."""
    before, by_the_model = _in_eval_mode(model), set[nn.Module]()
    # What a model's own `train` keeps in eval mode is asked of it anew after the hook.
    has_own_train = any(type(layer).train is not nn.Module.train for layer in model.modules())
    if before and has_own_train:
        with modes_restored(model):
            by_the_model = _in_eval_mode(model.train())
    yield
    left = _in_eval_mode(model)
    if model in left - before and left == _in_eval_mode(model.eval()):
        left = before
    elif "eval" in names and left < before and left <= by_the_model:
        left = before & _frozen_layers(model)
    elif left == before and not has_own_train:
        return
    _train_except(model, left - by_the_model)


def after_thawing(model: nn.Module, thawed: set[nn.Parameter]) -> None:
    """Put those pretrained layers in train mode that were kept out of it for being frozen."""
    layers = _in_eval_mode(model)
    concerned = (layer for layer in layers if not thawed.isdisjoint(layer.parameters()))
    _set_modes(model, layers.difference(*map(_as_loaded, concerned)))


@contextlib.contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    before = _in_eval_mode(model)
    try:
        yield
    finally:
        _set_modes(model, before)


def _train_except(model: nn.Module, layers: set[nn.Module]) -> None:
    _set_modes(model, _in_eval_mode(model.train()) | layers)


def _set_modes(model: nn.Module, in_eval_mode: Collection[nn.Module]) -> None:
    """Set each layer's mode by its `train`, which may do more than set a flag. Parents go first."""
    for layer in model.modules():
        if layer.training == (layer in in_eval_mode):
            layer.train(not layer.training)


def _in_eval_mode(model: nn.Module) -> set[nn.Module]:
    return {layer for layer in model.modules() if not layer.training}


def _frozen_layers(module: nn.Module) -> set[nn.Module]:
    """Find the frozen layers and all within them. Around adapters, being frozen says nothing."""
    if is_frozen(module):
        return set(module.modules())
    children = () if hasattr(module, "peft_config") else module.children()
    return {layer for child in children for layer in _frozen_layers(child)}


def is_frozen(layer: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in layer.parameters()} == {False}
