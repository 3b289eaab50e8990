"""Putting a model into train mode, and saying so if that undoes the user's choice.

A hook that samples text leaves the model in eval mode, and training on like that would make the run
depend on the hook. So the whole model is put back. That also undoes a frozen backbone's `eval()`.
"""

from torch import nn

from ..log import log


def back_to_train_mode(model: nn.Module, after: str, warns: bool) -> None:
    """Put the model in train mode after the user's method named `after` has had it."""
    chosen = _chosen_for_eval(model, after) if warns else {}
    model.train()
    if undone := [name for name, layer in chosen.items() if layer.training]:
        log.warning(
            f"{after} puts '{undone[0]}' in eval mode, but training puts it back. "
            "To keep it there, define train(mode) on the model, and call that eval() in it."
        )


def _chosen_for_eval(model: nn.Module, after: str) -> dict[str, nn.Module]:
    if not model.training:  # all of it, so only in passing
        return {}
    layers = {name: layer for name, layer in model.named_modules() if not layer.training}
    if after != "build_model":
        return layers
    # `from_pretrained` returns every model in eval mode, so here only a frozen layer tells. Not so
    # within a model that has adapters, in which all others are frozen.
    adapted = [name for name, layer in layers.items() if hasattr(layer, "peft_config")]
    within = tuple(f"{name}." for name in adapted)
    return {
        k: layer for k, layer in layers.items() if _is_frozen(layer) and not k.startswith(within)
    }


def _is_frozen(layer: nn.Module) -> bool:
    parameters = list(layer.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
