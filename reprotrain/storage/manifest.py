"""`manifest.json`: which run a folder holds, and what has happened to it.

Without it, a command with another rate or other data would go on from this run's checkpoints, or be
served its result. This is the record alone. `run/identity.py` and `run/resuming.py` check it.
"""

import datetime
import json
from dataclasses import dataclass, field, fields
from typing import Any, NotRequired, Self, TypedDict

import xxhash

from ..determinism.editions import FIRST
from .limits import Limits

# Settings that older runs lack, with the values that those runs had in effect.
ADDED_SETTINGS: dict[str, Any] = {"trainer.keep_optimizer": False}


@dataclass
class Identity:
    """A change here makes another run."""

    settings: dict[str, Any]  # by dotted key
    attributes: dict[str, str]  # the trainer's
    data: dict[str, str]  # each split's size and digest
    assets: dict[str, str]
    parent: str | None  # the fingerprint of the checkpoint that it began from


@dataclass
class Environment:
    """A change here may alter the bits or not, so some steps are computed again to see."""

    attributes: dict[str, str]  # the trainer's private ones, and those that hold a path
    paths: dict[str, Any]
    packages: dict[str, str]
    hardware: dict[str, Any]
    code: dict[str, str]  # a digest of each of the user's modules, and one of ours


@dataclass
class Program:
    """The user's code, and the values that it could read before training. Older runs lack it."""

    sources: dict[str, list[str]]  # by label, as in "Mine.loss"
    bytecode: dict[str, str]
    values: dict[str, str]  # by path, as in "self.criterion.delta"
    modules: dict[str, str] = field(default_factory=dict)  # digests of those imported late


class Address(TypedDict):
    """Where a class can be imported from."""

    module: str
    name: str
    file: str | None


# How to build the trainer again. `arguments` is None if they cannot be stored.
Blueprint = TypedDict(
    "Blueprint", {"class": Address, "config_class": Address, "arguments": Any, "attributes": Any}
)


class Parent(TypedDict):
    run: str
    step: int
    fingerprint: str


class Fork(TypedDict):
    """Where a run has branched off another."""

    run: str
    step: int
    past: str  # a digest of the steps up to there
    changes: list[str]


class Start(TypedDict):
    """One start or resume."""

    time: str
    step: int
    procs: int
    device: str
    command: list[str]
    directory: str
    limits: NotRequired[Limits]


class Drift(TypedDict):
    """Changes that a run has gone on after."""

    step: int
    time: str
    changes: list[str]


@dataclass
class Manifest:
    format: int
    edition: int
    config: dict[str, Any]  # as last started
    trainer: Blueprint
    identity: Identity
    plan: Limits  # as created: the schedule keeps this length
    limits: Limits  # as last started
    data: dict[str, dict[str, Any]]  # each split's counts, and how it was digested
    parent: Parent | None
    initial_fingerprint: str
    initial_digests: dict[str, str]
    classes: dict[str, dict[str, str]]  # digests of the source of the "trainer" and the "model"
    environment: Environment
    git_commit: str | None
    starts: list[Start] = field(default_factory=list)
    drift: list[Drift] = field(default_factory=list)  # let through by `run.allow_drift`
    accepted: list[Drift] = field(default_factory=list)  # that a recheck found harmless
    program: Program | None = None
    provenance: dict[str, str] = field(default_factory=dict)  # of the assets, as first opened
    variant: str | None = None  # see `run/naming.py`
    test_digest: str | None = None  # of the test scores, which no checkpoint holds
    lineage: list[Fork] = field(default_factory=list)  # the oldest first
    sources: dict[str, str] = field(default_factory=dict)  # by module, the files that it has copied
    git_dirty: bool | None = None
    maximizes: bool | None = None  # its validation's metric

    @property
    def forked_at(self) -> int:
        """The steps up to this one were computed by another run's program."""
        return self.lineage[-1]["step"] if self.lineage else 0

    @property
    def device_kind(self) -> str:
        """The `run.device` on which its steps can be computed again."""
        return "cpu" if self.starts and self.starts[-1]["device"] == "cpu" else "auto"

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """Raises KeyError or TypeError if that is no manifest."""
        known = {field.name: plain[field.name] for field in fields(cls) if field.name in plain}
        identity = Identity(**plain["identity"])
        identity.settings = ADDED_SETTINGS | identity.settings
        known.setdefault("edition", FIRST)
        known.update(identity=identity, environment=Environment(**plain["surroundings"]))
        known["program"] = plain.get("program") and Program(**plain["program"])
        return cls(**known)

    def to_plain(self) -> dict[str, Any]:
        plain = vars(self) | {"identity": vars(self.identity)}
        plain["surroundings"] = vars(plain.pop("environment"))  # its key in the file
        plain["program"] = self.program and vars(self.program)
        return plain


def describe_fork(fork: Fork) -> str:
    changes = f", with {'; '.join(fork['changes'])}" if fork["changes"] else ""
    return f"fork of {fork['run']} at step {fork['step']}{changes}"


def digest_of_scores(scores: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(scores, sort_keys=True).encode())


def time_stamp() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
