"""A run's identity, and how two runs' records differ."""

import math
from collections.abc import Mapping
from typing import Any

from ..config import Config, TrainerConfig
from ..settings import flatten, to_plain

_ABSENT = object()
# Settings that older runs lack, with the values that those runs had in effect.
ADDED_SETTINGS: dict[str, Any] = {"trainer.keep_optimizer": False}


def settings_of(config: Config) -> dict[str, Any]:
    """The settings that decide the result, less the two limits that may be raised."""
    plain = to_plain(config, paths=False)
    del plain["run"], plain["checkpoint"], plain["trainer"]["epochs"], plain["trainer"]["max_steps"]
    # As text, since JSON has no infinity.
    return {k: repr(v) if v in (math.inf, -math.inf) else v for k, v in flatten(plain).items()}


def for_naming(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out added settings that are not used, so that a command finds an older run's folder."""
    settings = identity["settings"].items()
    used = {key: value for key, value in settings if ADDED_SETTINGS.get(key, _ABSENT) != value}
    return {**identity, "settings": used}


def limits_of(config: TrainerConfig) -> dict[str, int | None]:
    """None stands for no limit."""
    epochs = 1 if config.epochs is None and config.max_steps is None else config.epochs
    return {"epochs": epochs, "max_steps": config.max_steps}


def lowered(before: Mapping[str, int | None], now: Mapping[str, int | None]) -> bool:
    return any((now[key] or math.inf) < (before[key] or math.inf) for key in before)


def differences(
    before: Mapping[str, Any],
    now: Mapping[str, Any],
    prefix: str = "",
    *,
    shared_only: bool = False,
) -> list[str]:
    """Describe each key whose value differs, as `key: before -> now`."""
    before, now = flatten(before, prefix), flatten(now, prefix)
    keys = before.keys() & now.keys() if shared_only else before.keys() | now.keys()
    pairs = {key: (before.get(key, _ABSENT), now.get(key, _ABSENT)) for key in sorted(keys)}
    return [
        f"{key}: {_show(old)} -> {_show(new)}"
        for key, (old, new) in pairs.items()
        if old != new and (old, new) not in (({}, _ABSENT), (_ABSENT, {}))
    ]


def _show(value: Any) -> str:
    text = "(absent)" if value is _ABSENT else "null" if value is None else str(value)
    return text if len(text) <= 80 else text[:77] + "..."
