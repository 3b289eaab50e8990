"""The work that processes and workers share must change nothing that training reads.

Each of them has its own copy of what is not registered. If `loss` counts its calls in an attribute
and training reads that, the bits follow the number of processes. Nothing is computed twice to find
out: the inventory shows which rows have changed, and the names in the code who may have done it.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator

from torch import nn

from .. import slices
from ..errors import ReprotrainError
from ..log import log
from ..program import code, hooks
from ..program.caches import CACHE
from ..program.code import LOADING
from ..program.glance import Glance
from ..program.inventory import Inventory
from ..program.rows import ABSENT, Row
from ..state import cached_calls
from ..state.attributes import STREAMING, Attributes
from ..state.cached_calls import CachedCalls
from ..state.changed_rows import check_seeds
from ..state.state import State
from ..storage.rows import is_ignored, is_opaque

_COMPUTING = "loss eval_step distribution".split()
_STEP_HOOKS = "update step on_step_end phases".split()
_ON_ALL_ALIKE = [
    *"on_epoch_start on_epoch_end batches eval_batches score derived_metrics".split(),
    *_STEP_HOOKS,
]
CURE = (
    "Register that with a merge, or draw from torch's global generator. "
    "If it changes no result, as a cache does not, pass its name to self.ignore."
)


class SharedWork:
    """Watches one run's state. `procs` and `workers` are those that share the work by now."""

    def __init__(self, state: State, has_lanes: bool) -> None:
        self.state, self.attributes = state, state.part(Attributes)
        self.procs, self.workers = 1, 0
        functions = self.attributes.built.code.functions
        shared = [*LOADING, *_COMPUTING, *(STREAMING if has_lanes else ())]
        self.loading = functions.names(LOADING).union(LOADING)
        self.shared = functions.names(shared).union(shared)
        alike = [*_ON_ALL_ALIKE, *_players(state)]  # `playing.py` sees to that
        self.alike = functions.names([*alike, *(() if has_lanes else STREAMING)])
        self.reads = functions.names([*LOADING, *_COMPUTING, *alike], only_reads=True)
        self.in_play, self.rollouts = names_in_play(state), [*_rollouts(state)]
        self._first_step = state.progress.step
        self._caught: dict[str, Row] = {}
        self._hooks: hooks.Hooks  # of the inventory that is watched
        self._changed_hooks: dict[str, Row] = {}
        self._watched: tuple[Inventory | None, list[Row]] = None, []
        self._has_told_of_workers = False

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Tell apart the shared work's changes from a hook's, in the rows that both name."""
        if self._watched[0] is not self.attributes.latest:
            self._watched = self.attributes.latest, self._outermost(self._is_named_by_both)
            self._hooks = hooks.Hooks(self.attributes.latest)
        is_first = self.state.progress.step == self._first_step  # which decides on the sharing
        reads_all = is_first or code.WRITES_DATA in self.shared
        rows = (row for row in self._watched[1] if row.path not in self._caught)
        before = [Glance(row, reads_all) for row in rows]
        present = self._hooks.present()
        yield
        self._caught |= {each.row.path: each.row for each in before if each.has_changed()}
        for path in self._hooks.changed_since(present):
            self._changed_hooks[path] = Row(path, None, "model")

    def feedback(self) -> list[Row]:
        """List what the shared work had changed by the last look, and training reads."""
        latest = self.attributes.latest
        opaque = [latest.rows[path] for path, each in latest.digests.items() if is_opaque(each)]
        rows = [row for row in self.attributes.changed_rows() if not self._is_named_by_both(row)]
        rows += [row for row in opaque if isinstance(row.value, Iterator)]
        rows += self._caught.values()
        found = {row.path: row for row in rows if self._feeds_back(row)} | self._changed_hooks
        return [*found.values()]

    def allowed(self, procs: int, workers: int) -> tuple[int, int]:
        """Return how many of the processes and workers that were asked for may share the work."""
        if not (rows := self._feedback_that_matters(workers) + self._unshareable_caches()):
            return procs, workers
        has_loading = bool(workers) and self._is_in_loading(rows)
        if procs > 1 or has_loading:
            paths, how = ", ".join(row.path for row in rows), ", without workers" * has_loading
            alone = (
                "each process computes all shards"
                if slices.current()
                else "it trains on one process"
            )
            log.warning(
                f"Within a step, the program changes and reads {paths}. "
                f"To keep the bits, {alone}{how}. {_cure(rows)}"
            )
        return 1, 0 if has_loading else workers

    def _feedback_that_matters(self, workers: int) -> list[Row]:
        """With one shard, processes share only rollouts, and each makes the whole step."""
        is_cut = self.state.config.trainer.shards > 1 or self.state.calls_loss_twice
        return self.feedback() if is_cut or workers else []

    def _unshareable_caches(self) -> list[Row]:
        """List the shared work's caches that each process would fill with other answers."""
        part, found = self.state.part(CachedCalls), []
        for cache in self.attributes.caches.values():
            names = self.attributes.built.called_as[cache.function]
            if names & (self.shared | self.in_play) and not part.is_shareable(self.state, cache):
                found.append(Row(cache.name, None, "code", names=names))
        return found

    def _is_in_loading(self, rows: list[Row]) -> bool:
        return any(row.root != "model" and row.names & self.loading for row in rows)

    def check(self) -> None:
        """Refuse to go on, and to save, if the work has been shared although it may not be."""
        check_seeds(self.attributes.changed_rows())
        is_shared = self.procs > 1 or self.workers
        caches = self._unshareable_caches() if is_shared else []
        if not (rows := self._feedback_that_matters(self.workers) + caches):
            return
        paths = ", ".join(row.path for row in rows)
        if self.state.calls_loss_twice and not _are_hooks(rows):
            raise NotShareable(
                f"loss() leaves {paths} for a later call in the same step, which may be for "
                "another shard. Draw such a value in collate(), so that it is in the batch; "
                "give it to the WholeBatch as a tensor; or set trainer.shards=1."
            )
        if self.procs > 1 or (self.workers and self._is_in_loading(rows)):
            raise NotShareable(
                f"Within a step, the program changes and reads {paths}. Each process or worker has "
                f"had its own, so the steps since the last checkpoint are not kept. "
                f"{_cure(rows)} Or go on with run.procs=1 run.workers=0."
            )

    def watch_loading(self) -> Callable[[], bool]:
        """Return a function that tells if a step has changed anything that loading may read."""
        changing = self.attributes.built.code.functions.names([*_STEP_HOOKS, "loss"])

        def may_change(row: Row) -> bool:
            is_declared = row.covered_by == "registered" or row.alias_of == "model"
            is_loaded = row.root != "model" and row.names & self.loading
            return bool(is_loaded and (is_declared or row.names & changing))

        before = [Glance(row, code.WRITES_DATA in changing) for row in self._outermost(may_change)]

        def has_changed() -> bool:
            changed = [each.row.path for each in before if each.has_changed()]
            if changed and not self._has_told_of_workers:
                self._has_told_of_workers = True
                log.info(
                    f"Loading a batch may read {changed[0]}, which changes within an epoch. "
                    "Workers cannot follow that, so they rest from then to each epoch's end."
                )
            return bool(changed)

        return has_changed

    def _is_named_by_both(self, row: Row) -> bool:
        return self._feeds_back(row) and bool(row.names & self.alike)

    def _feeds_back(self, row: Row) -> bool:
        is_layers = isinstance(row.owner, nn.Module) and row.root == "model"
        is_librarys = is_layers and not code.is_users_module(type(row.owner).__module__)
        is_covered = is_librarys or row.covered_by in ("registered", "cache")
        is_named = bool(row.names & self.shared and row.names & self.reads)
        return is_named and not (is_covered or is_ignored(row.path, self.rollouts))

    def _outermost(self, is_wanted: Callable[[Row], bool]) -> list[Row]:
        """Choose rows, among them attributes of the trainer that do not exist yet."""
        latest, trainer = self.attributes.latest, self.state.trainer
        names = (name for name in sorted(self.shared) if not hasattr(type(trainer), name))
        future = [Row(f"self.{n}", ABSENT, "self", trainer, n, None, frozenset([n])) for n in names]
        future += [
            Row(f"self.{row.key}", ABSENT, "self", trainer, row.key, None, row.names)
            for row in latest.rows.values()
            if isinstance(row.owner, type) and not callable(row.value)
        ]
        rows = {row.path: row for row in future} | latest.rows
        chosen = {path: row for path, row in rows.items() if is_wanted(row)}
        outermost = (row for row in chosen.values() if row.parent not in chosen)
        return [row for row in outermost if not is_ignored(row.path, latest.walk.ignored)]


def names_in_play(state: State) -> set[str]:
    return state.functions.names(_players(state))


def _players(state: State) -> list[str]:
    """Name the functions by which the user's code is entered as an item is played."""
    rows = state.part(Attributes).built.rows
    plays = [rows[f"{name}.play"] for name in _rollouts(state)]
    found = (each.__name__ for row in plays for each in row.code if inspect.isfunction(each))
    return [*found, "__call__", "forward"] if plays else []


def _rollouts(state: State) -> Collection[str]:
    data = state.part(Attributes).data
    return data.rollouts() if data else ()


def _are_hooks(rows: list[Row]) -> bool:
    return all(row.path.startswith(hooks.HOOKS_OF) for row in rows)


def _cure(rows: list[Row]) -> str:
    if _are_hooks(rows):
        return hooks.CURE
    are_caches = all(row.path.startswith(CACHE) for row in rows)
    return f"To share the work, {cached_calls.CURE}." if are_caches else CURE


class NotShareable(ReprotrainError):
    """Steps have been computed apart that had to be computed together."""
