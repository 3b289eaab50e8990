"""Which runs get the recipes' tuned models and orders. Those round differently, and draw anew."""

from reprotrain import Trainer

_RECIPES = __name__.rpartition(".layers.")[0] + "."


def is_tuned(trainer: Trainer) -> bool:
    """From edition 2. A user's subclass of a recipe has the same bits in every edition."""
    return trainer.config.trainer.edition != 1 and type(trainer).__module__.startswith(_RECIPES)


def has_tuned_model(trainer: Trainer) -> bool:
    """The hand-written backward passes are for float32. A compiler does better without them."""
    config = trainer.config.trainer
    return is_tuned(trainer) and config.precision == "fp32" and not config.compile
