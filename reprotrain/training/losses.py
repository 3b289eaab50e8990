"""Named loss terms, their weights, and what each is a mean over."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..config import TrainerConfig
from ..errors import ReprotrainError, suggestion
from .loader import Counts


def terms_of(output: Any) -> Mapping[str, Tensor]:
    """Check what `loss` returned, and name it."""
    terms = (
        {"loss": output}
        if isinstance(output, Tensor) or not isinstance(output, Mapping)
        else output
    )
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.numel() != 1:
            found = (
                f"shape {list(term.shape)}"
                if isinstance(term, Tensor)
                else f"a {type(term).__name__}"
            )
            raise ReprotrainError(
                "loss() must return a mean as a scalar tensor, or a dict of them; "
                f"'{name}' is {found}."
            )
    return terms


def check_weights(config: TrainerConfig, names: set[str]) -> None:
    for name in config.loss_weights.keys() - names:
        raise ReprotrainError(
            f"trainer.loss_weights names '{name}', which loss() does not return. "
            f"{suggestion(name, names)}"
        )


def count_of(counts: Counts, name: str) -> float:
    if not isinstance(counts, dict):
        return counts
    if name not in counts:
        raise ReprotrainError(
            f"counts() gives {sorted(counts)}, but no count for the loss '{name}'."
        )
    return counts[name]


def has_nothing(counts: Counts) -> bool:
    return not any(counts.values()) if isinstance(counts, dict) else not counts


def with_total(means: Mapping[str, float], config: TrainerConfig) -> dict[str, float]:
    """Return the terms' means, and their weighted sum as "loss"."""
    total = sum(config.loss_weights.get(name, 1.0) * mean for name, mean in means.items())
    return {"loss": float(total), **{name: mean for name, mean in means.items() if name != "loss"}}
