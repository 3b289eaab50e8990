"""Each job of a sweep gets a folder, whose name lets the same command find it again."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash
from hydra.core.override_parser.types import Override

from .compose import Job
from .overrides import grid

_LONGEST = 120
_LIMITS = {"trainer.epochs", "trainer.max_steps"}


@dataclass(frozen=True)
class Folders:
    keys: set[str]  # those that differ among the jobs
    shared: set[Path]  # the values of run.dir that several jobs have
    home: Path | None  # in place of the default folders, where a longer job would extend a shorter
    names: dict[tuple[str, ...], str]  # of a grid's jobs, by their own lines

    @classmethod
    def plan(cls, overrides: Sequence[Override], jobs: Sequence[Job], is_a_grid: bool) -> Self:
        swept = [each for each in overrides if each.is_sweep_override()]
        folders = Counter(job.config.run.dir for job in jobs if job.config.run.dir)
        if not is_a_grid:
            lines = [str(each.input_line) for each in overrides if not each.is_hydra_override()]
            home = _home(lines) if _LIMITS & {each.key_or_group for each in swept} else None
            return cls({each.get_key_element() for each in swept}, set(folders), home, {})
        keys = {o.get_key_element() for o in swept if len(set(o.sweep_string_iterator())) > 1}
        home = None
        if len({(job.config.trainer.epochs, job.config.trainer.max_steps) for job in jobs}) > 1:
            home = _home(grid([each for each in overrides if not each.is_hydra_override()]))
        plan = cls(keys, {folder for folder, count in folders.items() if count > 1}, home, {})
        for number, lines in enumerate(grid(overrides)):
            if (own := plan.own_lines(lines)) not in plan.names:
                name = _as_name(own)[:_LONGEST] or str(number)
                plan.names[own] = f"{name}-{_hash(own)}" if name in plan.names.values() else name
        return plan

    def own_lines(self, lines: Sequence[str]) -> tuple[str, ...]:
        return tuple(line for line in lines if line.partition("=")[0] in self.keys)

    def choose(self, lines: Sequence[str], given: Path | None) -> Path | None:
        """Return the job's folder, or None if it keeps the one that it would have alone."""
        own = self.own_lines(lines)
        name = self.names.get(own) or f"{_as_name(own)[:_LONGEST]}-{_hash(own)}".lstrip("-")
        home = self.home if given is None else given if given in self.shared else None
        return home and home / name


def _as_name(lines: Sequence[str]) -> str:
    return re.sub(r"[^\w.,]+", "-", ",".join(lines)).strip("-.")


def _home(lines: object) -> Path:
    return Path("runs", f"sweep-{_hash(lines)}")


def _hash(value: object) -> str:
    return xxhash.xxh32_hexdigest(repr(value).encode())
