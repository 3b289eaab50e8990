"""Playing a round gives what one process gets by playing each item in turn.

Each item has a key of its own, so it does not matter where it is played, as long as `play` changes
nothing but its item. Then the processes share the items, and send each other the examples and the
rows that have changed. The inventory shows whether it was so. If not, all is put back, and each
process plays every item.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from .. import slices
from ..data.datasets import name_of
from ..data.rollouts import Rollouts
from ..data.rounds import Round
from ..determinism.digests import WeightsDigest
from ..determinism.flags import autocast
from ..determinism.sums import Reading
from ..errors import ReprotrainError
from ..log import log
from ..model.modes import modes_restored
from ..processes.group import Group
from ..program import hooks
from ..program.backup import WithTheModel
from ..program.code import EVALUATING, HOOKS
from ..program.inventory import Inventory
from ..program.user_calls import scope_of
from ..progress_bars import counting
from ..state.attributes import Attributes
from ..state.changed_rows import changes_between
from ..state.state import State
from ..storage.inputs import Input
from ..storage.rows import is_ignored, is_opaque
from ..storage.snapshot import Encoded
from ..storage.table import Table
from .evaluation import gradients_put_aside
from .shared_work import NotShareable, names_in_play

_TRIES = 100  # rounds without an example, after which it is taken for a fault
_FAILURES = 2  # rounds in a row that could not be shared, after which it is not tried again
_CURE = "Keep that in the item or the examples, report it by self.log, or change it in a hook."
_READABLE = "Keep that in an item, or use a list and a counter in its place."


class _Played(NamedTuple):
    examples: Table
    logged: list[Reading]


class _Report(NamedTuple):
    """Holds what a process tells the others of its items."""

    played: list[_Played]
    sent: Encoded  # their rows that have changed
    unsent: list[str]  # and those that cannot be encoded
    others: list[str]  # changes that are not theirs alone
    inputs: list[Input]


class Player:
    def __init__(self, state: State) -> None:
        self.state, self.attributes, self.failures = state, state.part(Attributes), 0

    def play_round(self, rollouts: Rollouts, group: Group) -> None:
        """Give the open epoch its data. A round without any example is played again."""
        state = self.state
        for attempt in range(_TRIES):
            key, played = f"/{attempt}" if attempt else "", None
            if group.size > 1 and self.failures < _FAILURES:
                played = self._shared(rollouts, key, group)
            played = played or self._play(rollouts, key, range(len(rollouts)))
            state.progress.meter.add(reading for each in played for reading in each.logged)
            state.part(Round).begin(state, [each.examples for each in played], rollouts.into)
            if state.part(Round).size:
                return
        raise ReprotrainError(
            f"play() has returned no example in {_TRIES} rounds for epoch {state.progress.epoch}."
        )

    def _play(self, rollouts: Rollouts, key: str, numbers: range) -> list[_Played]:
        state, played = self.state, []
        with (
            gradients_put_aside(state.parameters()),
            counting("playing", len(numbers), "items") as count,
        ):
            for done, number in enumerate(numbers):
                count(done)
                try:
                    played.append(self._play_one(rollouts, key, number))
                except Exception as error:
                    error.add_note(f"While playing item {number} for epoch {state.progress.epoch}")
                    raise
        return played

    def _play_one(self, rollouts: Rollouts, key: str, number: int) -> _Played:
        state, epoch = self.state, self.state.progress.epoch
        with (
            state.calling("play", epoch, variant=f"/{number}{key}") as logged,
            modes_restored(state.model),
            slices.computing(),
            torch.no_grad(),
            autocast(state.config.trainer, state.device)(),
        ):
            examples = rollouts.play(state.model.eval(), rollouts.items[number])
            if not isinstance(examples, Iterable) or isinstance(examples, Mapping | str | tuple):
                found = type(examples).__name__
                raise ReprotrainError(f"play() must return a list of examples, not a {found}.")
            return _Played(Table.of([*examples]), logged)

    def _shared(self, rollouts: Rollouts, key: str, group: Group) -> list[_Played] | None:
        """Play this process's items, and get the others'. Return None if each must play all."""
        state, numbers = self.state, group.share(len(rollouts))
        items = f"{name_of(state.progress.task, 'train')}.items"
        watch, inputs = _Watch(state), scope_of(state.trainer).inputs
        if unseen := [*itertools.chain(*group.gather(watch.unreadable_outside()))]:
            watch.declared.end()
            finding = f"Nobody can tell whether play() changes {unseen[0]}, which cannot be read."
            self._give_up(finding, _READABLE, not self.attributes.elsewhere)
            return None
        played = self._play(rollouts, key, numbers)
        own, others = watch.changes({f"{items}[{number}]" for number in numbers})
        sent, unsent = watch.rows.encoded(own)
        others += _seen_from_outside(state, watch.rows.latest, items, own, unsent)
        reports = group.gather(_Report(played, sent, unsent, others, inputs.unsent()))
        for report in reports:
            inputs.add(report.inputs)
            self.attributes.elsewhere.update(report.unsent)
        if others := [path for report in reports for path in report.others]:
            is_as_before = watch.put_back() and not self.attributes.elsewhere
            finding = f"play() changes {others[0]}, which is not one item's alone."
            self._give_up(finding, _CURE, all(group.gather(is_as_before)))
            return None
        for rank in group.peers:
            watch.rows.write_all(state, reports[rank].sent)
        self.failures = 0
        return [each for report in reports for each in report.played]

    def _give_up(self, finding: str, cure: str, is_as_before: bool) -> None:
        if not is_as_before:
            raise NotShareable(
                f"{finding} Each process has had its own, so the steps since the last checkpoint "
                f"are not kept. {cure} Or go on with run.procs=1."
            )
        self.failures += 1
        if self.failures == _FAILURES:
            log.warning(f"{finding} To keep the bits, each process plays all items. {cure}")


class _Watch:
    """Notes all state before a shared round, to find what that changes, and to put it back."""

    def __init__(self, state: State) -> None:
        attributes = state.part(Attributes)
        self.state, self.rows = state, attributes.from_now(state)
        self.before = before = self.rows.built
        self.backup = WithTheModel(before, large=attributes.changed(before))
        self.declared, self.hooks = state.forward_state(), hooks.Hooks(before)
        self.declared.begin()
        self.weights = WeightsDigest(p for p in state.parameters() if not slices.is_sliced(p))
        self.first_weights, self.first_hooks = self.weights(), self.hooks.present()

    def unreadable_outside(self) -> list[str]:
        """List the rows outside any item in which no change would show, such as an iterator."""
        assert self.rows.data is not None
        items = [f"{name}.items" for name in self.rows.data.rollouts()]
        opaque = (path for path, each in self.before.digests.items() if is_opaque(each))
        return [path for path in opaque if self.rows.matters(path) and not is_ignored(path, items)]

    def changes(self, items: Collection[str]) -> tuple[list[str], list[str]]:
        """List the rows within these items that may have changed, and what else has."""
        others = [f"the {name}" for name in self.declared.rewind()]
        self.declared.end()
        others += self.hooks.changed_since(self.first_hooks)
        others += ["the weights"] if self.weights() != self.first_weights else []
        now = self.rows.look(self.state, hurries=True)
        opaque = (path for path, each in now.digests.items() if is_opaque(each))
        own = [path for path in opaque if _item_of(path) in items]
        for path in changes_between(self.before, now):
            if _item_of(path) in items:
                own.append(path)
            elif (row := self.rows.row(path)) and row.covered_by != "cache":
                others.append(path)
        return own, others

    def put_back(self) -> bool:
        """Undo the round as far as can be, and tell whether that is all of it."""
        self.hooks.remove_since(self.first_hooks)
        self.backup.restore(self.rows.latest)
        return not any(self.changes(()))


def _item_of(path: str) -> str:
    """Return the path of the item that a row lies in, if it lies in one."""
    return "".join(path.partition("]")[:2])


def _seen_from_outside(
    state: State, now: Inventory, items: str, changed: list[str], unsent: list[str]
) -> list[str]:
    """List the changed rows that someone may read on another process, before they arrive there.

    That is another item or `play` itself, by a second name; and any code, if they never arrive.
    """
    found, in_play = list[str](), names_in_play(state)
    anywhere = state.functions.names([*EVALUATING, *HOOKS, "batches", "update"], only_reads=True)
    for row in now.rows.values():
        if row.alias_of is None or not row.alias_of.startswith(items.removesuffix(".items")):
            continue
        within = [path for path in changed if is_ignored(path, [row.alias_of])]
        if is_ignored(row.path, [items]):
            found += (path for path in within if _item_of(path) != _item_of(row.path))
        elif row.names & in_play:
            found += within
        elif row.names & anywhere:
            found += (path for path in within if path in unsent)
    return found
