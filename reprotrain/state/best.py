"""The best validation and early stopping, both read off the list of validations.

A counter of bad validations is state that a resume can lose. A list that is saved anyway is not.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Literal, TypedDict

from ..config import Config

_LOSSES = frozenset("loss perplexity ppl nll error mse mae rmse".split())
_ERROR_RATES = frozenset(
    "crossentropy bpc bpb mape wer cer ter eer fid kl divergence brier ece".split()
)
# Digits are not part of a word, so "f" stands for f1, and "r" for r2.
_SCORES = frozenset(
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


def maximizes(config: Config, metric: str | None = None) -> bool:
    """Tell whether more is better: of `validation.metric`, or of another in its place."""
    if metric is None and config.validation.mode != "auto":
        return config.validation.mode == "max"
    return usual_mode(config.validation.metric if metric is None else metric) != "min"


@functools.cache
def usual_mode(metric: str) -> Literal["min", "max"] | None:
    """Tell which way a metric is better, by the words of its name. None if they do not say."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric)  # valLoss
    words = set(re.findall(r"[a-z]+", spaced.lower()))
    if words & {"neg", "negative", "inverse"}:
        return None
    if words & _LOSSES:
        return "min"
    if words & _SCORES:
        return "max"
    return "min" if words & _ERROR_RATES or {"cross", "entropy"} <= words else None


def _gains(config: Config, validations: Sequence[Validation]) -> list[float]:
    """Return the scores, turned so that more is better."""
    sign = 1 if maximizes(config) else -1
    return [sign * v["metrics"].get(config.validation.metric, math.nan) for v in validations]


def best_of(config: Config, validations: Sequence[Validation]) -> Validation | None:
    """Return the best score's validation: of equals the lower loss, then the later. Never a NaN."""
    pairs = zip(_gains(config, validations), validations, strict=True)
    rated = [(gain, v) for gain, v in pairs if not v["warmup"] and not math.isnan(gain)]
    return max(rated, key=lambda pair: (pair[0], *_tie_break(pair[1])))[1] if rated else None


def _tie_break(validation: Validation) -> tuple[float, int]:
    loss = validation["metrics"].get("loss", 0.0)
    return -math.inf if math.isnan(loss) else -loss, validation["step"]


def out_of_patience(config: Config, validations: Sequence[Validation]) -> bool:
    patience = config.validation.patience
    return patience is not None and len(_since_the_record(config, validations)[1]) >= patience


def decisive(config: Config, validations: Sequence[Validation]) -> list[Validation]:
    """Return those of a task's validations that can still matter to any answer here."""
    regular = [v for v in validations if not v["extra"]]
    needed = [best_of(config, validations), best_of(config, regular), *validations[-2:]]
    if config.validation.patience is not None:
        holder, bad = _since_the_record(config, validations)
        needed += [holder, *bad]
    steps = {v["step"] for v in needed if v is not None}
    return [v for v in validations if v["step"] in steps]


def _since_the_record(
    config: Config, validations: Sequence[Validation]
) -> tuple[Validation | None, list[Validation]]:
    """Return the last validation that improved by `min_delta`, and the bad ones after it."""
    counted = [v for v in validations if not v["warmup"] and not v["extra"]]
    record, place = -math.inf, -1
    for number, gain in enumerate(_gains(config, counted)):
        if gain > record + config.validation.min_delta:
            record, place = gain, number
    return counted[place] if place >= 0 else None, counted[place + 1 :]
