"""The public interface, as data. Run under a release, it prints that release's `interface.json`."""

import dataclasses
import importlib
import inspect
import json
import re

import reprotrain
from reprotrain.cli.commands import COMMANDS
from reprotrain.cli.compose import compose, options
from reprotrain.settings import flatten, to_plain

MODULES = {
    "reprotrain": " ".join(reprotrain.__all__),
    "reprotrain.trainer": "Trainer",
    "reprotrain.order": "shuffled bucketed permutation draws",
    "reprotrain.config": "Config TrainerConfig OptimizerConfig ScheduleConfig ValidationConfig "
    "RunConfig CheckpointConfig",
    "reprotrain.settings": "Count Positive NonNegative Fraction Bounds",
    "reprotrain.lines": "read_lines",
    "reprotrain.log": "log",
    "reprotrain.errors": "suggestion ReprotrainError Interrupted",
    "reprotrain.tables": "format_table",
    "reprotrain.cli.main": "main",
    # Run folders store these.
    "reprotrain.recipes.nmt_brnn.trainer": "Translator",
    "reprotrain.recipes.nmt_brnn.config": "TranslatorConfig",
    "reprotrain.recipes.transformer_lm.trainer": "LanguageModel",
    "reprotrain.recipes.transformer_lm.config": "LanguageModelConfig",
    "reprotrain.recipes.textcat.trainer": "Classifier",
    "reprotrain.recipes.textcat.config": "ClassifierConfig",
    "reprotrain.recipes.ranker.trainer": "Ranker",
    "reprotrain.recipes.ranker.config": "RankerConfig",
    "reprotrain.recipes.tagger.trainer": "Tagger",
    "reprotrain.recipes.tagger.config": "TaggerConfig",
}


def parameters(function):
    """Each parameter's name, kind and default. Annotations bind no caller, and are left out."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is parameter.empty:
            default = "required"
        elif dataclasses.is_dataclass(default):
            default = type(default).__name__
        found.append(f"{parameter.name} {parameter.kind.name.lower()} {default}")
    return found


def names():
    found = {}
    for module, listed in MODULES.items():
        for name in listed.split():
            value, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
            is_record = dataclasses.is_dataclass(value) and name != "Epoch"
            signed = inspect.isfunction(value) or (is_record and "recipes" not in module)
            found[path] = parameters(value) if signed else []
    for cls in (reprotrain.Trainer, reprotrain.Epoch):
        for name, member in vars(cls).items():
            if not name.startswith("_") or name in ("__init__", "__iter__"):
                signed = inspect.isfunction(member) and (cls, name) != (
                    reprotrain.Epoch,
                    "__init__",
                )
                found[f"{cls.__name__}.{name}"] = parameters(member) if signed else []
    fields = [field.name for field in dataclasses.fields(reprotrain.Epoch)]
    return found | {f"Epoch.{name}": [] for name in fields if not name.startswith("_")}


def commands():
    import argparse

    found = {}
    for name, (declare, _) in COMMANDS.items():
        declare(parser := argparse.ArgumentParser())
        found[name] = sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", parser.format_help())))
    return found


def settings():
    """Each recipe's settings, with the defaults that a user's subclass of it sees."""
    trainers = {name: compose([f"+recipe={name}"]).trainer() for name in options("recipe")}
    return {
        name: flatten(to_plain(type("Own", (type(trainer),), {})(trainer.config).config))
        for name, trainer in trainers.items()
    }


def groups():
    return {name: list(options(name)) for name in ("data", "model", "experiment", "preset")}


def interface():
    parts = names, commands, settings, groups
    return json.loads(json.dumps({part.__name__: part() for part in parts}))


if __name__ == "__main__":
    sections = (
        f' "{section}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n }"
        for section, entries in interface().items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
