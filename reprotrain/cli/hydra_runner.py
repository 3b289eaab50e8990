"""Hydra's own `run` and `multirun` are called here, with configs that we compose.

`hydra.main` wants one config class, and ours depends on the recipe. So we hand Hydra a loader that
composes as `compose.py` does, and its launchers, sweepers and callbacks work unchanged. That takes
two classes which Hydra does not export. They are used here alone.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from ..credentials import Secrets
from ..log import log
from ..settings import flatten
from .compose import Composed, composed, hydras_errors, with_hydra
from .overrides import parse

_FACTS = ("runtime.", "overrides.", "searchpath", "job.override_dirname", "job.config_name", "mode")


@dataclass(frozen=True)
class Command:
    lines: tuple[str, ...]  # the overrides, Hydra's own among them
    folders: tuple[Path, ...]
    name: str | None

    def composed(self) -> Composed:
        found = _composed(self)
        return replace(found, tree=copy.deepcopy(found.tree))

    def with_lines(self, lines: Sequence[str]) -> "Command":
        """Return the command with these overrides. Each replaces its key's, or else comes first."""
        own = {_key(line): line for line in lines}
        known = [_key(line) for line in self.lines]
        first = [line for key, line in own.items() if key not in known]
        return replace(self, lines=(*first, *map(own.get, known, self.lines)))

    @property
    def flags(self) -> list[str]:
        flags = [f"--config-dir={folder}" for folder in self.folders]
        return flags + ([f"--config-name={self.name}"] if self.name else [])


@functools.cache
def _composed(command: Command) -> Composed:
    found = composed(command.lines, command.folders, command.name)
    # As the user typed them, and not as they were composed.
    node, rule = found.tree.hydra, found.tree.hydra.job.config.override_dirname
    typed = [each for each in map(parse, command.lines) if not each.is_hydra_override()]
    node.overrides.task = [line for line in command.lines if not parse(line).is_hydra_override()]
    node.job.override_dirname = get_overrides_dirname(
        typed, rule.exclude_keys, rule.item_sep, rule.kv_sep
    )
    return found


def _key(line: str) -> str:
    return line.partition("=")[0].lstrip("+~")


class _Loader(ConfigLoaderImpl):
    """Hands our configs to Hydra. It is pickled, and sent along with each job."""

    def __init__(self, command: Command, first: DictConfig) -> None:
        with with_hydra(command.folders):
            super().__init__(GlobalHydra.instance().config_loader().get_search_path())
        self.command, self.first = command, first

    def load_configuration(self, *_: Any, **__: Any) -> DictConfig:
        return self.first

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        tree = self.command.with_lines(sweep_overrides).composed().tree
        tree.hydra.sweep.dir, tree.hydra.mode = master_config.hydra.sweep.dir, RunMode.MULTIRUN
        tree.hydra.job.chdir = False
        OmegaConf.copy_cache(master_config, tree)  # so that `${now:}` is one time
        return tree


Task = Callable[[DictConfig], Any]


def run(command: Command, tree: DictConfig, task: Task) -> None:
    """Run one task through Hydra. It gets the config with Hydra's own settings."""
    with hydras_errors():
        Hydra("reprotrain", _Loader(command, tree)).run(None, functools.partial(_call, task), [])


def multirun(command: Command, tree: DictConfig, swept: list[str], task: Task) -> None:
    """Run a sweep. The sweeper sees only the swept overrides, since it rewrites them."""
    tree.hydra.overrides.task, tree.hydra.mode = swept, RunMode.MULTIRUN
    with hydras_errors():
        runner = Hydra("reprotrain", _Loader(command, tree))
        runner.multirun(None, functools.partial(_call, task), [])


def _call(task: Task, config: DictConfig) -> Any:
    whole = copy.deepcopy(config)
    with open_dict(whole):
        whole["hydra"] = HydraConfig.get()
    _hide_secrets(whole)
    return task(whole)


def _hide_secrets(config: DictConfig) -> None:
    """Take the secrets out of the files in which Hydra has just written down the job."""
    node, secrets = config.hydra, Secrets(OmegaConf.to_container(config))  # type: ignore[arg-type]
    files = [*Path(node.runtime.output_dir, node.output_subdir or ".hydra").glob("*.yaml")]
    if node.mode == RunMode.MULTIRUN:
        files += Path(node.sweep.dir).glob("multirun.yaml")
    for file in files:
        if secrets.are_in(written := yaml.safe_load(file.read_bytes())):
            file.write_text(yaml.safe_dump(secrets.hide(written), sort_keys=False))


def changed_by_the_user(tree: DictConfig) -> list[str]:
    """Return the keys of Hydra's own settings that do not have their defaults."""
    with with_hydra([]):
        usual = hydra.compose(return_hydra_config=True)
    before, now = (flatten(OmegaConf.to_container(each.hydra)) for each in (usual, tree))  # type: ignore[arg-type]
    changed = (key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
    return sorted(key for key in changed if not key.startswith(_FACTS))


def forbid_changing_directory(tree: DictConfig) -> None:
    if tree.hydra.job.chdir:
        log.warning("hydra.job.chdir has no effect: the same command must find its run again.")
    tree.hydra.job.chdir = False
