"""The best validation and early stopping, both read off the list of validations.

A counter of bad validations is state that a resume can lose. A list that is saved anyway is not.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Literal, TypedDict

from ..config import ValidationConfig

# Digits are not part of a word, so "f" stands for f1, and "r" for r2.
_LOWER_IS_BETTER = frozenset(
    "loss perplexity ppl nll crossentropy bpc bpb error err mse mae rmse mape wer cer ter eer fid "
    "kl divergence brier ece".split()
)
_HIGHER_IS_BETTER = frozenset(
    "accuracy acc f precision recall auc auroc ap map mrr ndcg bleu chrf rouge meteor iou miou "
    "dice psnr ssim r mcc kappa pearson spearman correlation reward em".split()
)


class Validation(TypedDict):
    step: int
    epoch: int
    task: str
    metrics: dict[str, float]
    warmup: bool  # too early to be the best, or to count against the patience
    extra: bool  # made only because training ended here; an extended run forgets it


def maximizes(config: ValidationConfig) -> bool:
    mode = usual_mode(config.metric) if config.mode == "auto" else config.mode
    return mode != "min"


@functools.cache
def usual_mode(metric: str) -> Literal["min", "max"] | None:
    """Which way a metric is better, by the words of its name. None if they do not tell."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric)  # valLoss
    words = set(re.findall(r"[a-z]+", spaced.lower()))
    if words & _LOWER_IS_BETTER or {"cross", "entropy"} <= words:
        return "min"
    return "max" if words & _HIGHER_IS_BETTER else None


def _gain(config: ValidationConfig, validation: Validation) -> float:
    value = validation["metrics"].get(config.metric, math.nan)
    return value if maximizes(config) else -value


def best(config: ValidationConfig, validations: Sequence[Validation]) -> Validation | None:
    """The earliest validation with the best score. NaN is never the best."""
    rated = [v for v in validations if not v["warmup"] and not math.isnan(_gain(config, v))]
    return max(rated, key=lambda validation: _gain(config, validation), default=None)


def out_of_patience(config: ValidationConfig, validations: Sequence[Validation]) -> bool:
    if config.patience is None:
        return False
    record, bad = -math.inf, 0
    for validation in validations:
        if not validation["warmup"] and not validation["extra"]:
            gain = _gain(config, validation)
            record, bad = (gain, 0) if gain > record + config.min_delta else (record, bad + 1)
    return bad >= config.patience
