"""What earlier releases stored is lifted here, in memory, to what this one reads.

Every reader sees the present format: the two places that read JSON call `lifted_manifest` and
`lifted_state`, and no stored file is rewritten.

In formats 1 and 2, a config did not say all that its run did. Some of it followed from the run's
*edition*, a number that kept the behaviour of the release that created it, and from whether its
trainer was a recipe or a subclass of one. Read as it stands, such a config would cut other texts
and score other examples than its run did.

The tables here describe those releases. They must not follow today's defaults.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

from ..credentials import Secrets
from ..settings import flatten

FORMAT = 3
FIRST_WITH_INVENTORY = 3  # of the arithmetic's numbers. The editions count as 1 and 2
Plain = dict[str, Any]

# Those that `write_out_edition` may set to other values than the same command has today.
_IMPLIED = (
    *("validation.mode", "trainer.ema_decay", "data.overflow"),
    *("data.valid_share", "data.max_held_out", "data.character_pairs"),
)
# Settings that the earliest runs lack, with the values that those runs had in effect.
_ADDED_SETTINGS: dict[str, Plain] = {
    "trainer": {
        "keep_optimizer": False,
        "ema_decay": None,
        "compile": False,
        "arithmetic": "native",
        "rehearsal": 0,
    },
    "run": {"loggers": [], "recheck": "auto", "fsdp": False},
    "checkpoint": {"frozen": "always", "every_epochs": 1},
}
_TRAINER_SETTINGS = {
    *"epochs max_steps steps_per_epoch batch_size eval_batch_size shards threads".split(),
    *"precision tf32 portable clip_norm clip_value loss_weights tasks init_from".split(),
    *"init_optimizer ewc_lambda ewc_decay ewc_examples ewc_fisher".split(),
    *_ADDED_SETTINGS["trainer"],
}

# A run records its trainer's class but not the bases, so a recipe is known by its data settings.
_SHARED_DATA_SETTINGS = {"name", "train", "valid", "test", "valid_share", "encoding"}
_OWN_DATA_SETTINGS = {
    "nmt_brnn": {"source", "target", "tokenized", "overflow"},
    "transformer_lm": {"document", "max_tokens", "overflow"},
    "ranker": {"documents", "queries", "first_stage", "depth", "language"},
    "tagger": {"word", "tag", "overflow"},
    "textcat": {"label", "multilabel", "overflow"},
}
# A recipe's run without `data.valid_by` had these in effect, and other defaults for the last three.
_ADDED_DATA_SETTINGS = {"valid_by": "row", "max_skipped": 1.0, "min_batches": 1, "sheet": None}
_OWN_ADDED_SETTINGS: dict[str, Plain] = {
    "textcat": {"text_pair": None, "ignore_case": False},
    "ranker": {"titles": False},
    "tagger": {"header": None, "delimiter": None, "tag_names": []},
}
_OTHER_DEFAULTS = "data.valid_share", "data.overflow", "schedule.warmup_steps"

# In edition 1, `validation.mode=auto` minimised only names with one of these between underscores.
_LOSSES = {*"loss perplexity ppl nll error mse mae rmse".split()}
_ERROR_RATES = {*"crossentropy entropy bpc bpb mape wer cer ter eer fid kl".split()}
_ERROR_RATES |= {"divergence", "brier", "ece"}


def lifted_manifest(manifest: Plain) -> Plain:
    """Lift a `manifest.json`."""
    manifest = manifest if manifest["format"] == FORMAT else _with_an_inventory(manifest)
    if not (added := _lacking_recipe_settings(manifest["config"])):
        return manifest
    config, identity = _with_recipe_settings(manifest["config"]), manifest["identity"]
    settings = identity["settings"] | {f"data.{name}": value for name, value in added.items()}
    implied = [*_OTHER_DEFAULTS, *(f"data.{name}" for name in added)]
    return manifest | {
        "config": config,
        "identity": identity | {"settings": settings},
        "implied": {key: flatten(config)[key] for key in implied} | manifest.get("implied", {}),
    }


def _with_an_inventory(manifest: Plain) -> Plain:
    """Lift one of format 1 or 2, which gets the digests of its classes for an inventory."""
    manifest = _without_secrets(manifest)
    config = write_out_edition(manifest["config"], manifest["trainer"])
    around, identity = manifest["surroundings"], manifest["identity"]
    settings = {
        key: identity["settings"].get(key) if value is None and key not in _IMPLIED else value
        for key, value in flatten(config).items()
        if key in identity["settings"]
        or key in _IMPLIED
        or key.removeprefix("trainer.") in _ADDED_SETTINGS["trainer"]
    }
    classes = {name: each for kind in manifest["classes"].values() for name, each in kind.items()}
    given = flatten(manifest["config"])
    implied = [key for key in _IMPLIED if key in settings]
    if not _recipe_of(config):
        implied = [key for key in implied if settings[key] != given.get(key)]
    return manifest | {
        "format": FORMAT,
        "arithmetic": {"reprotrain": manifest.get("edition", 1)},
        "config": config,
        "identity": identity | {"settings": settings},
        "implied": {key: given.get(key) for key in implied},
        "inventory": {f"the code of {name}": each for name, each in classes.items()},
        "environment": {key: around[key] for key in ("paths", "packages", "hardware")},
    }


def lifted_state(state: Plain) -> Plain:
    """Lift a checkpoint's or an export's `state.json`."""
    if state["format"] == FORMAT:
        return state | {"config": _with_recipe_settings(state["config"])}
    state = _without_secrets(state)
    parts = {"order": {}, "stream": {}, "attributes": {}} | state["parts"]
    passes = parts["stream"].get("passes", [])
    kept = ("task", "number", "first_step", "sizes", "places")
    present = {key: passes[-1][key] for key in kept} | {"has_digests": False} if passes else None
    absent: Plain = {"journal_bytes": 0}
    absent |= {"frozen_files": {}, "masked": [], "optimizers": [], "parameter_groups": None}
    return (
        absent
        | state
        | {
            "format": FORMAT,
            "config": _with_recipe_settings(write_out_edition(state["config"], state["trainer"])),
            "seconds": None,  # it is not known, so the run is not trained again unasked
            "parts": parts
            | {"stream": {"pass": present}, "attributes": _lifted_attributes(parts["attributes"])},
        }
    )


def _lacking_recipe_settings(config: Plain) -> Plain:
    recipe = _recipe_of(config)
    if recipe is None or "valid_by" in config["data"]:
        return {}
    return _ADDED_DATA_SETTINGS | _OWN_ADDED_SETTINGS.get(recipe, {})


def _with_recipe_settings(config: Plain) -> Plain:
    added = _lacking_recipe_settings(config)
    return config | {"data": config["data"] | added} if added else config


def _without_secrets(stored: Plain) -> Plain:
    """Hide what those releases wrote down, so that no report, export or fork passes it on."""
    secrets = Secrets(stored["config"], stored["trainer"])
    parts = stored.keys() & {"config", "trainer", "identity", "starts", "surroundings"}
    return stored | {key: secrets.hide(stored[key]) for key in parts}


def _lifted_attributes(tree: Plain) -> Plain:
    """Lift the saved attributes. An entry named an owner and a name, or an object's state."""
    entries = []
    for old in tree.get("changed", []):
        holder, name = old["path"], old.get("name")
        entry = {"path": holder, "parent": None, "key": None, "is_state": True}
        if "name" in old:
            entry = {"path": f"{holder}.{name}", "parent": holder, "key": name, "is_rebound": True}
        entries.append(entry | {key: old[key] for key in old.keys() & {"value"}})
    return {
        **{key: [] for key in ("passed_over", "unread", "rebuilt", "by_loop", "by_both")},
        "changed": entries,
        "on_device": tree.get("on_device", []),
        "rows": {},
        "lost": [*tree.get("unsaved", []), *tree.get("missing", [])],
        "worth_telling": [],
        "is_remade": False,
        "earlier": {},
    }


def write_out_edition(config: Mapping[str, Any], blueprint: Mapping[str, Any]) -> Plain:
    """Return a config of format 1 or 2, with plain settings in place of `trainer.edition`.

    The arguments are the "config" and the "trainer" of a `manifest.json` or a `state.json`, and
    are left as they are. Call it once: a config that records no edition counts as the first's.
    """
    lifted = copy.deepcopy(dict(config))
    edition = _take_edition(lifted["trainer"])
    for section, added in _ADDED_SETTINGS.items():
        lifted[section] |= {
            name: copy.copy(value) for name, value in added.items() if name not in lifted[section]
        }
    if edition == 1:
        _write_out_direction(lifted["validation"])
    if recipe := _recipe_of(lifted):
        # The recipes took a `trainer` section of the user's own class for one of edition 1.
        is_corrected = edition == 2 and lifted["trainer"].keys() <= _TRAINER_SETTINGS
        is_subclass = not blueprint["class"]["module"].startswith("reprotrain.")
        _write_out_recipe(lifted, recipe, is_corrected, is_tuned=is_corrected and not is_subclass)
    return lifted


def _take_edition(trainer: Plain) -> int:
    """Remove the edition and return it. Any value but 1 or 2 is a setting of the user's."""
    edition = trainer.get("edition")
    if type(edition) is int and edition in (1, 2):
        del trainer["edition"]
        return edition
    if edition is None:
        trainer.pop("edition", None)
    return 1


def _write_out_direction(validation: Plain) -> None:
    """Set the mode where edition 1 maximised a loss or an error rate, such as "wer" or "MSE".

    Elsewhere `auto` means what it did, and stays, so that it still follows a change of metric.
    """
    metric = validation["metric"]
    was_maximised = _LOSSES.isdisjoint(re.split("[_/]", metric))
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", metric).lower())
    if validation["mode"] == "auto" and was_maximised and set(words) & (_LOSSES | _ERROR_RATES):
        validation["mode"] = "max"


def _recipe_of(config: Plain) -> str | None:
    """Return the recipe whose data settings a config has, if any."""
    data = config.get("data")
    names = set(data) if isinstance(data, dict) else set()
    for recipe, own in _OWN_DATA_SETTINGS.items():
        if names >= own | _SHARED_DATA_SETTINGS:
            return recipe
    return None


def _write_out_recipe(config: Plain, recipe: str, is_corrected: bool, is_tuned: bool) -> None:
    """Set what a recipe chose by the edition.

    Edition 2 *corrected* faults, in subclasses too, and *tuned* defaults, for the recipe alone.
    """
    data, trainer = config["data"], config["trainer"]
    data.setdefault("dataset", None)
    data.setdefault("subset", None)

    # The ranker's share, and that of any stream, were always exact.
    is_stream = "pool" in data or data.get("document") == "stream"
    if data["valid_share"] and not (is_corrected or is_stream or recipe == "ranker"):
        data["valid_share"] = 1 / round(1 / data["valid_share"])

    if recipe == "ranker":
        data["character_pairs"] = is_corrected
    elif recipe == "transformer_lm" and data["overflow"] == "auto":
        data["overflow"] = "window" if is_tuned else "truncate"
    elif recipe == "nmt_brnn":
        data["max_held_out"] = 2_000 if is_tuned else None
        if is_tuned and trainer["ema_decay"] is None and not config["model"]["sparse_embeddings"]:
            trainer["ema_decay"] = "growing"
