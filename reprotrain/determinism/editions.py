"""Editions: other bits for new runs, while old ones keep theirs.

A faster kernel rounds differently, and a corrected fault computes something else. A run that
resumed under either would end at neither the old result nor the new. So a run gets an edition when
it is created, and keeps it. From then on `config.trainer.edition` holds that number.

To add one, give it a row below, name its difference in `Edition`, and read that in one place. The
recipes read the number, in their `layers/editions.py`. The edition is known only once the run's
folder is, which `prepare` and the data sets name. `run/older_data.py` lets a recipe's depend on it.
"""

import copy
import dataclasses
import sys

from ..config import Config, TrainerConfig
from ..errors import ReprotrainError
from ..settings import is_inherited


@dataclasses.dataclass(frozen=True)
class Edition:
    """All that editions differ in, outside the recipes."""

    minimises_error_rates: bool = True  # `validation.mode=auto` knows "wer", "MSE" and the like
    puts_renormed_rows_back: bool = True  # that a validation has shortened, by `max_norm`
    totals_own_eval_step: bool = True  # one that builds on the default still reports "loss"
    holds_own_schedule: bool = True  # at its last rate, when a run is extended past its length
    follows_new_layers: bool = True  # at once, and not from the next epoch, if a hook adds some
    passes_asked_ahead: int = 100  # of an epoch that `max_steps` cuts short
    longest_table: int = 1 << 27  # examples up to which the default order is held in memory


FIRST = 1  # also that of a run which records none
EDITIONS = {
    FIRST: Edition(
        minimises_error_rates=False,
        puts_renormed_rows_back=False,
        totals_own_eval_step=False,
        holds_own_schedule=False,
        follows_new_layers=False,
        passes_asked_ahead=0,
        longest_table=sys.maxsize,
    ),
    2: Edition(),
}


def edition_of(config: Config) -> Edition:
    return EDITIONS[requested(config) or newest()]


def newest() -> int:
    return max(EDITIONS)


def has_setting(config: Config) -> bool:
    """False if `trainer.edition` is a subclass's own setting, from before we had one."""
    return is_inherited(config.trainer, TrainerConfig, "edition")


def requested(config: Config) -> int | None:
    """The edition that a config insists on, if any."""
    if not has_setting(config):
        return FIRST
    edition = config.trainer.edition
    if edition is not None:
        _check_known(edition)
    return edition


def pinned(config: Config, edition: int) -> Config:
    """The config that a run of this edition is computed with."""
    _check_known(edition)
    if not has_setting(config):
        return config
    # Not by `dataclasses.replace`, which would run the user's `__post_init__` once more.
    config, trainer = copy.copy(config), copy.copy(config.trainer)
    object.__setattr__(trainer, "edition", edition)
    object.__setattr__(config, "trainer", trainer)
    return config


def _check_known(edition: int) -> None:
    if edition not in EDITIONS:
        raise ReprotrainError(
            f"This reprotrain has no edition {edition}: its newest is {newest()}. "
            "Install a later release, or leave trainer.edition unset for a new run."
        )
