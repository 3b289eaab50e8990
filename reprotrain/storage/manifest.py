"""`manifest.json` says which run a folder holds, and what has happened to it.

Without it, a command with another rate or other data would go on from this run's checkpoints, or be
served its result. This is the record alone. `run/changes.py` checks it.
"""

import datetime
import json
from dataclasses import dataclass, field, fields
from typing import Any, NotRequired, Self, TypedDict

import xxhash

from .limits import Limits
from .shapes import fits


@dataclass
class Identity:
    """Says which run this is. A change here makes another run."""

    settings: dict[str, Any]  # by dotted key
    attributes: dict[str, str]  # the trainer's
    data: dict[str, str]  # each split's size and digest
    assets: dict[str, str]
    parent: str | None  # the fingerprint of the checkpoint that it began from


@dataclass
class Environment:
    """Says where a run is computed. A change here need not alter its bits."""

    paths: dict[str, Any]  # the settings that say where something is
    packages: dict[str, str]
    hardware: dict[str, Any]


class Address(TypedDict):
    """Says where a class can be imported from."""

    module: str
    name: str
    file: str | None


class Program(TypedDict):
    """Tells a trainer that is built again from the one that trained. See `rebuild/likeness.py`."""

    rows: dict[str, str]  # digests of the trainer and its model as built, without the data sets
    values: dict[str, Any]  # the simple globals that the model depends on
    shared: dict[str, str]  # the trainer's rows, by their paths within the data sets or the model
    needed: list[str]  # the attributes that the model, an evaluation or a prediction may read
    names_the_run: list[str]  # the rows that have the path of its `run.dir`
    data: dict[str, str]  # each split's size and digest
    platform: dict[str, Any]  # the packages and the hardware


class Source(TypedDict):
    file: str
    sha256: str | None  # of its copy, if it has one


Sources = dict[str, Source]  # by module
# How to build the trainer again. `arguments` is None if they cannot be stored.
Blueprint = TypedDict(
    "Blueprint",
    {
        "class": Address,
        "config_class": Address,
        "arguments": Any,
        "attributes": Any,
        "left_out": NotRequired[list[str]],  # the arguments and attributes that are data
        "sources": NotRequired[Sources],
        "program": NotRequired[Program | None],
    },
)


class Parent(TypedDict):
    run: str
    step: int
    fingerprint: str


class Fork(TypedDict):
    """Says where a run has branched off another."""

    run: str
    step: int
    past: str  # a digest of the steps up to there
    changes: list[str]


class Start(TypedDict):
    """Records one start or resume."""

    time: str
    step: int
    procs: int
    device: str
    command: list[str]
    directory: str


class Drift(TypedDict):
    """Records the changes that a run has gone on after."""

    step: int
    time: str
    changes: list[str]


@dataclass
class Manifest:
    format: int
    arithmetic: dict[str, int]  # the library's number, and its recipe's
    config: dict[str, Any]  # as last started
    trainer: Blueprint
    identity: Identity
    limits: Limits  # as last started
    data: dict[str, dict[str, Any]]  # each split's counts and digest
    parent: Parent | None
    initial_fingerprint: str
    initial_digests: dict[str, str]
    inventory: dict[str, str]  # of the program, as it was built
    environment: Environment
    git_commit: str | None
    starts: list[Start] = field(default_factory=list)
    drift: list[Drift] = field(default_factory=list)  # let through by `run.allow_drift`
    accepted: list[Drift] = field(default_factory=list)  # that a recheck found harmless
    provenance: dict[str, str] = field(default_factory=dict)  # of the assets, as first opened
    implied: dict[str, Any] = field(default_factory=dict)  # what a migration replaced, by setting
    test_digest: str | None = None  # of the test scores, which no checkpoint holds
    lineage: list[Fork] = field(default_factory=list)  # the oldest first
    sources: dict[str, str] = field(default_factory=dict)  # by module, the files that it has copied
    git_dirty: bool | None = None
    maximizes: bool | None = None  # its validation's metric

    @property
    def forked_at(self) -> int:
        """Return the last step that another run's program has computed, or 0."""
        return self.lineage[-1]["step"] if self.lineage else 0

    @property
    def drifted_at(self) -> int:
        """Return the last step at which `run.allow_drift` has let another program go on."""
        return self.drift[-1]["step"] if self.drift else 0

    @property
    def device_kind(self) -> str:
        """Return the `run.device` on which the run's steps can be computed again."""
        return "cpu" if self.starts and self.starts[-1]["device"] == "cpu" else "auto"

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """Read a manifest from JSON's types. Raise KeyError or TypeError if that is none."""
        known = {field.name: plain[field.name] for field in fields(cls) if field.name in plain}
        identity, environment = Identity(**plain["identity"]), Environment(**plain["environment"])
        sections: dict[str, Any] = {"identity": identity, "environment": environment}
        manifest = cls(**known | sections)
        if not (fits(known, cls) and manifest.has_the_usual_keys()):
            raise TypeError
        return manifest

    def has_the_usual_keys(self) -> bool:
        tables: list[tuple[Any, str]] = [
            (self.config, "seed"),
            (self.config["validation"], "metric"),
            (self.config["trainer"], "init_from"),
            (self.config["run"], "workers"),
            (self.arithmetic, "reprotrain"),
            (self.environment.packages, "reprotrain python"),
            (self.initial_digests, "model registered"),
            *((split, "digest") for split in self.data.values()),
        ]
        has_counts = all(type(split.get("examples")) is int for split in self.data.values())
        return has_counts and all(table.keys() >= {*keys.split()} for table, keys in tables)

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"identity": vars(self.identity), "environment": vars(self.environment)}


def describe_fork(fork: Fork) -> str:
    changes = f", with {'; '.join(fork['changes'])}" if fork["changes"] else ""
    return f"fork of {fork['run']} at step {fork['step']}{changes}"


def digest_of_scores(scores: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(scores, sort_keys=True).encode())


def time_stamp() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
