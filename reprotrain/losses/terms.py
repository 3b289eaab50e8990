"""Named loss terms, their weights, and what each is a mean over.

The mean of two shards' means is not the batch's mean, unless both have as many tokens. So each
term comes with its count, and is weighted by it wherever means are combined.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..config import TrainerConfig
from ..determinism.sums import Meter, Reading, added
from ..errors import ReprotrainError, suggestion
from ..program.user_calls import Counts

Terms = Mapping[str, Tensor]


def terms_of(output: Any) -> Terms:
    """Check what `loss` returned, and name it."""
    is_named = not isinstance(output, Tensor) and isinstance(output, Mapping)
    terms: Terms = output if is_named else {"loss": output}
    for name, term in terms.items():
        is_tensor = isinstance(term, Tensor)
        if not is_tensor or term.numel() != 1:
            found = f"shape {list(term.shape)}" if is_tensor else f"a {type(term).__name__}"
            raise ReprotrainError(
                "loss() must return a mean as a scalar tensor, or a dict of them; "
                f"'{name}' is {found}."
            )
    return terms


def check_weights(config: TrainerConfig, names: set[str]) -> None:
    if unknown := sorted(config.loss_weights.keys() - names):
        raise ReprotrainError(
            f"trainer.loss_weights names '{unknown[0]}', which loss() does not return. "
            f"{suggestion(unknown[0], names)}"
        )


def count_of(counts: Counts, name: str) -> float:
    if not isinstance(counts, dict):
        return counts
    if name not in counts:
        raise ReprotrainError(
            f"counts() gives {sorted(counts)}, but no count for the loss '{name}'."
        )
    return counts[name]


def total_counts(shards: list[Counts]) -> Counts:
    if isinstance(first := shards[0], dict):
        return {name: added([count_of(counts, name) for counts in shards]) for name in first}
    return added([count_of(counts, "") for counts in shards])


def has_nothing(counts: Counts) -> bool:
    return not any(counts.values()) if isinstance(counts, dict) else not counts


def work_in(shards: list[Counts], unit: str) -> float:
    """Count a batch for a progress bar: by the count named `unit`, or else by the largest."""
    return sum([n.get(unit, max(n.values())) if isinstance(n, dict) else n for n in shards])


def with_total(means: Mapping[str, float], config: TrainerConfig) -> dict[str, float]:
    """Return the terms' means, and their weighted sum as "loss"."""
    weights = config.loss_weights
    total = added([weights.get(name, 1.0) * mean for name, mean in means.items()])
    return {"loss": total} | {name: mean for name, mean in means.items() if name != "loss"}


def as_readings(values: Mapping[str, float], terms: Meter) -> list[Reading]:
    """Weight a step's losses for the epoch's means. Totals and penalties go by the first term."""
    first = next(iter(terms.values()), (0.0, 0.0))
    return [(name, value, terms.get(name, first)[1]) for name, value in values.items()]
