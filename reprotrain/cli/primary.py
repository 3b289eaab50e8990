"""`--config-name` loads a whole config of the user's own, with an ordinary `defaults` list.

Hydra has one primary config, and ours must be it, since it brings the trainer's defaults and the
groups that recipes choose from. So the two lists are made into one, and the rest of the user's file
takes the place of its `_self_`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from ..errors import ReprotrainError
from ..installation import CONFIGS
from .overrides import OWN_GROUPS

PRIMARY = "_merged_"  # its name in Hydra's store
_BODY = "_primary_"
_CHOSEN_BY_RECIPES = ("data", "model")


def store_primary(name: str | None, folders: Sequence[Path]) -> list[str]:
    """Store the primary config, and return the choices that must come after the command's."""
    store = ConfigStore.instance()
    if name is None:
        store.store(PRIMARY, _read("config", [CONFIGS]))
        return []
    body = _read(name.removesuffix(".yaml"), folders)
    listed = body.pop("defaults", None) or []
    if not isinstance(listed, list) or not all(isinstance(e, str | dict) and e for e in listed):
        raise ReprotrainError(f"The defaults of {name} must be a list, as in [recipe: textcat].")
    if not isinstance(hydras := body.get("hydra") or {}, dict):
        raise ReprotrainError(f"In {name}, hydra must hold settings by name.")
    if "searchpath" in hydras:
        raise ReprotrainError("Name a folder of configs with --config-dir, not hydra.searchpath.")
    overriding = [entry for entry in listed if _key(entry).startswith("override ")]
    entries = [_from_the_root(entry) for entry in listed if entry not in overriding]
    is_last = "_self_" not in entries[:-1]
    entries = [each for each in entries if not (is_last and each == "_self_")]
    entries = [{_BODY: "body"} if each == "_self_" else each for each in entries]
    defaults = ["schema", "_self_", *_with_our_groups(entries), *map(_from_the_root, overriding)]
    store.store("body", body, _BODY, "_global_")
    store.store(PRIMARY, {"defaults": defaults})
    return [f"+{_BODY}=body"] if is_last else []


def _read(name: str, folders: Sequence[Path]) -> dict[Any, Any]:
    file = next((f for folder in folders if (f := folder / f"{name}.yaml").exists()), None)
    if file is None:
        raise ReprotrainError(f"Found no {name}.yaml. Name its folder with --config-dir.")
    try:
        body = OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, OSError, UnicodeError) as error:
        raise ReprotrainError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(body, dict):
        raise ReprotrainError(f"{file} must hold settings by name, not a list.")
    return body


def _with_our_groups(listed: list[Any]) -> list[Any]:
    """Add each of our groups that the user does not list, right after the one before it."""
    entries, place = list(listed), 0
    for group in OWN_GROUPS:
        if group not in map(_key, entries):
            entries.insert(place, {group: None})
        place = max(place, [*map(_key, entries)].index(group) + 1)
    # A recipe chooses data and a model. Hydra wants those groups before it, and would let that
    # choice win over the user's. So theirs is repeated after it.
    at = [*map(_key, entries)].index("recipe")
    chosen = [each for each in entries if _key(each) in _CHOSEN_BY_RECIPES]
    again = [{f"override /{k}": v} for each in chosen for k, v in each.items() if v is not None]
    ConfigStore.instance().store("_chosen_", {"defaults": again})
    late = [each for each in entries[at:] if each in chosen]
    rest = [each for each in entries[at + 1 :] if each not in chosen]
    return [*entries[:at], *late, entries[at], "_chosen_", *rest]


def _key(entry: Any) -> str:
    return str(next(iter(entry))) if isinstance(entry, dict) else str(entry)


def _from_the_root(entry: Any) -> Any:
    if isinstance(entry, str):
        return entry.removeprefix("/")
    return {key.replace(" /", " ").removeprefix("/"): value for key, value in entry.items()}
