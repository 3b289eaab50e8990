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

MODULES = {  # as docs/api.md lists them
    "reprotrain": " ".join(reprotrain.__all__),
    "reprotrain.config": "Config TrainerConfig OptimizerConfig ScheduleConfig ValidationConfig "
    "RunConfig CheckpointConfig",
    "reprotrain.settings": "Count Positive NonNegative Fraction Bounds Location",
    "reprotrain.events": "Started Stepped Validated EpochEnded Finished",
    "reprotrain.order": "shuffled scattered bucketed permutation draws",
    "reprotrain.lines": "read_lines read_batches MAX_RECORD too_long check_packing",
    "reprotrain.pipes": "is_open_pipe",
    "reprotrain.kernels": "product",
    "reprotrain.log": "log warn_once gathering_warnings",
    "reprotrain.errors": "suggestion",
    "reprotrain.tables": "format_table",
}
WITHDRAWN = ("edition", "trainer.edition")  # a parameter, and a setting


def parameters(function):
    """Each parameter's name, kind and default. Annotations bind no caller, and are left out."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is parameter.empty:
            default = "required"
        elif dataclasses.is_dataclass(default):
            default = type(default).__name__
        if parameter.name not in WITHDRAWN:
            found.append(f"{parameter.name} {parameter.kind.name.lower()} {default}")
    return found


def names():
    found = {}
    for module, listed in MODULES.items():
        for name in listed.split():
            value, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
            is_record = dataclasses.is_dataclass(value) and name != "Epoch"
            if module == "reprotrain.events":  # which users read, and do not make
                found |= {f"{path}.{field.name}": [] for field in dataclasses.fields(value)}
            else:
                found[path] = parameters(value) if inspect.isfunction(value) or is_record else []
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


def settings_of(config):
    return {key: value for key, value in flatten(to_plain(config)).items() if key not in WITHDRAWN}


def defaults():
    return settings_of(reprotrain.Config())


def settings():
    """Each recipe's, by name. Its defaults belong to its arithmetic."""
    configs = {name: compose([f"+recipe={name}"]).trainer().config for name in options("recipe")}
    return {name: list(settings_of(config)) for name, config in configs.items()}


def groups():
    return {name: list(options(name)) for name in ("data", "model", "experiment", "preset")}


def interface():
    parts = names, commands, defaults, settings, groups
    return json.loads(json.dumps({part.__name__: part() for part in parts}))


if __name__ == "__main__":
    sections = (
        f' "{section}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n }"
        for section, entries in interface().items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
