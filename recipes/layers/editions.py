"""Which runs get the recipes' newer models, orders and data, which change a result."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from reprotrain import Trainer


def is_tuned(trainer: Trainer) -> bool:
    """From edition 2. A user's subclass of a recipe has the same bits in every edition.

    So has one of the settings' section, where `edition` and `compile` may mean something else.
    """
    config = trainer.config.trainer
    are_ours = all(type(each).__module__.startswith("reprotrain.") for each in (trainer, config))
    return are_ours and config.edition != 1


def is_corrected(trainer: Trainer) -> bool:
    """From edition 2, in a user's subclass too: the first one's result was wrong."""
    config = trainer.config.trainer
    return type(config).__module__.startswith("reprotrain.") and config.edition != 1


def data_of(trainer: Any) -> Any:
    """The data settings. Edition 1 holds out one record in a whole number: for 0.4, one in two."""
    data = trainer.config.data
    if is_corrected(trainer) or not data.valid_share:
        return data
    return dataclasses.replace(data, valid_share=1 / round(1 / data.valid_share))


def has_tuned_model(trainer: Trainer) -> bool:
    """The hand-written backward passes are for float32. A compiler does better without them."""
    config = trainer.config.trainer
    return is_tuned(trainer) and config.precision == "fp32" and not config.compile


def takes_tuned_path(module: nn.Module, x: Tensor) -> bool:
    """In eval mode a tuned model is the plain one, so all of torch works on a loaded model."""
    return module.training and not torch.is_autocast_enabled(x.device.type)
