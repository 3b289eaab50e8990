"""`load` opens a stored model with its trainer, to predict or to evaluate."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from .. import slices
from ..data.datasets import Data
from ..determinism.flags import autocast
from ..errors import ReprotrainError, suggestion
from ..findings import Findings
from ..log import log
from ..pipes import is_open_pipe, settle_stdin, wait_for_stdin
from ..processes.group import Group
from ..program import user_calls
from ..program.registered import Entry
from ..program.rows import NotSaved
from ..progress_bars import showing_progress
from ..rebuild.importing import stop_if_only_importing
from ..rebuild.likeness import BUILDING, PREDICTING, SCORING
from ..rebuild.trainers import Factory, needs_a_factory
from ..run.identity import describe_run
from ..run.refusals import shortened
from ..state.state import State
from ..storage.checkpoint import Checkpoint
from ..storage.differences import changes_between, listed
from ..storage.files import finite
from ..storage.folder import PathLike, best_checkpoint, run_of
from ..trainer import Trainer
from ..training.evaluation import evaluate
from .own_model import OF_THE_DATA, Built, OwnModel

T = TypeVar("T")
_ANYWAY = "run.allow_drift=true takes things as they are now"
_OTHER_CAUSES = (
    "the model or the trainer has been changed since: by you, by on_epoch_end, or by an edit; "
    "or a score depends on the clock, or on a file that has changed"
)


class Trained:
    """Holds a stored model and its trainer."""

    def __init__(self, source: OwnModel, built: Built, task: int) -> None:
        self._source, self._task = source, task
        self._take(built)
        self._check(BUILDING)

    def predict_file(self, path: PathLike) -> list[Any]:
        """Predict for each input in a file, as the `predict` command does."""
        if is_open_pipe(Path(path)):
            wait_for_stdin()
        return self.predict(self._read(lambda: list(self.trainer.read_inputs(Path(path)))))

    def predict_each(self, path: PathLike) -> Iterator[Any]:
        """Predict one input at a time. With batches, a pipe's timing would change the bits."""
        inputs = self._read(lambda: iter(self.trainer.read_inputs(Path(path))))
        for number in itertools.count(1):
            if not (one := self._read(lambda: [*itertools.islice(inputs, 1)])):
                return
            try:
                yield from self.predict(one)
            except ReprotrainError as error:
                error.add_note(f"That was input {number:,} of the pipe.")
                raise

    def predict(self, inputs: Iterable[Any]) -> list[Any]:
        def work(state: State) -> list[Any]:
            with (
                state.in_eval_mode(),
                torch.no_grad(),
                state.calling("predict", task=self._task),
                autocast(state.config.trainer, state.device)(),
            ):
                return list(self.trainer.predict(self.model, given))

        return self._do(PREDICTING, work) if (given := list(inputs)) else []

    def evaluate(self, split: str | None = None) -> dict[str, float]:
        """Score "valid" or "test": by default the latter, if there is one."""
        return self._evaluate(split, None)

    def examine(self, split: str | None = None) -> tuple[dict[str, float], Findings | None]:
        """Score likewise. Return also where a recipe's model goes wrong, if the data is here."""
        found: list[Findings] = []
        return self._evaluate(split, found), found[-1] if found else None

    def _evaluate(self, split: str | None, found: list[Findings] | None) -> dict[str, float]:
        source, likeness = self._source, self._built.likeness
        is_own = not source.has_other_settings and self._task == self._built.state.progress.task
        recorded = recorded_scores(source.checkpoint) if is_own else {}
        # The data sets were built before training changed anything, and may share a cache.
        changed = [path for path in source.changed if path.startswith(OF_THE_DATA)]
        changed += likeness.mattering(source.changed, ["eval_data"]) if likeness else []
        if likeness and (changed or likeness.inventory.caches) and not self._built.data:
            self._build_again(with_data=True)
        with showing_progress():
            for name in [split] if split else ["test", "valid"]:
                try:
                    scores = self._scores(name, recorded.get(name), found)
                except _DataIsGone as error:
                    if not recorded.get(name):
                        raise error.__cause__ or error from None
                    log.warning(f"{error}\nSo these are the {name} scores that the run recorded.")
                    return dict(recorded[name])
                if scores is not None:
                    self._compare(name, scores, recorded.get(name) or {})
                    return scores
        raise ReprotrainError(
            f"This run has no {split or 'test or valid'} data. Name a file to evaluate on."
        )

    def _scores(
        self, split: str, recorded: dict[str, Any] | None, found: list[Findings] | None
    ) -> dict[str, float] | None:
        def work(state: State) -> dict[str, float] | None:
            data = self._built.data or Data(self.trainer)
            try:
                examples = data.get(self._task, split)
            except NotSaved:
                raise
            except (ReprotrainError, OSError) as error:
                raise _DataIsGone(error) from error
            if examples is None:
                return None
            return evaluate(state, data, split, Group(), self._task, found)

        blueprint = self._source.blueprint
        if blueprint.get("left_out") and not (
            self._source.factory or self._source.has_other_settings
        ):
            raise _DataIsGone(needs_a_factory(blueprint))
        try:
            self._check(SCORING)
        except ReprotrainError:
            with contextlib.suppress(Exception):  # the recorded score shows that it does not matter
                if recorded and finite(scores := self._do(BUILDING, work)) == finite(recorded):
                    return scores
            raise
        return self._do(SCORING, work)

    def _compare(self, split: str, scores: dict[str, float], recorded: dict[str, Any]) -> None:
        """Say why the scores on the run's own data are not the recorded ones."""
        now, source = finite(scores), self._source
        changes = changes_between(finite(recorded), {k: now.get(k) for k in recorded})
        if not changes or source.may_drift:
            return
        if source.platform_changes and all(_are_close(c.before, c.now) for c in changes):
            return log.info("On another platform than the run's, the scores differ by rounding.")
        finding = f"The {split} scores are not those that the run recorded:\n{listed(changes[:5])}"
        if data := [each for each in self._data_changes() if each.key.endswith(split)]:
            raise ReprotrainError(
                f"{finding}\nThe data is not the run's:\n{listed(data)}\n{_ANYWAY}."
            )
        causes = listed(shortened([*map(str, source.platform_changes)]) or [_OTHER_CAUSES])
        log.warning(f"{finding}\nThis may be why:\n{causes}")

    def _data_changes(self) -> list[Any]:
        source = self._source
        with contextlib.suppress(Exception), self._built.in_use():  # the training data may be gone
            assert source.program is not None
            trainer = source.trainer()
            description = describe_run(trainer, Data(trainer))
            return changes_between(source.program["data"], description.identity.data)
        return []

    def _read(self, read: Callable[[], T]) -> T:
        def work(state: State) -> T:
            with state.calling("read_inputs", task=self._task):
                return read()

        return self._do(PREDICTING, work)

    def _do(self, roots: Iterable[str], work: Callable[[State], T]) -> T:
        """Call the user's methods of these names, once all that they need is the run's."""
        self._check(roots)
        try:
            with self._built.in_use():
                return work(self._built.state)
        except NotSaved:
            if self._source.run is None:
                raise
            self._build_again(replays=True)
            with self._built.in_use():
                return work(self._built.state)
        finally:
            user_calls.show(self.trainer, self._built.state.progress.counters(self._task))

    def _check(self, roots: Iterable[str]) -> None:
        if self._built.differing(roots) and not self._built.data:  # which may be the only cause
            self._build_again(with_data=True)
        if (rows := self._built.differing(roots)) and not self._source.may_drift:
            shown = listed(shortened(rows))
            if self._built.gone and all(row.startswith("self.") for row in rows):
                raise _DataIsGone(f"{self._built.gone}\nThat data is needed for:\n{shown}")
            ways = [_ANYWAY, "factory= gives the trainer as it was, with its data and its secrets"]
            raise ReprotrainError(
                f"{self._source.checkpoint.path} was made by another program than the one at hand. "
                f"These differ:\n{shown}\nThe ways on:\n{listed(ways)}"
            )

    def _build_again(self, **how: bool) -> None:
        """Take a new trainer and model, with the attributes and weights that the caller has set."""
        built, own = self._source.build(self._built.modules, **how), vars(self.trainer)
        assigned = {k: v for k, v in own.items() if self._as_loaded.get(k) is not v}
        vars(built.state.trainer).update(assigned)
        Entry(built.state.model).write(Entry(self._built.state.model).read())
        self._take(built)

    def _take(self, built: Built) -> None:
        self._built, self._as_loaded = built, dict(vars(built.state.trainer))
        self.trainer, self.model = cast(Trainer, built.state.trainer), built.state.model.eval()
        user_calls.show(self.trainer, built.state.progress.counters(self._task))


class _DataIsGone(ReprotrainError):
    """A split cannot be built here."""


def _are_close(a: float | None, b: float | None) -> bool:
    return a is not None and b is not None and math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6)


def recorded_scores(checkpoint: Checkpoint) -> dict[str, dict[str, float]]:
    """Return what a run measured of a checkpoint: its validation and, of the best, the test."""
    step, run = checkpoint.state["step"], run_of(checkpoint)
    valid = [v["metrics"] for v in checkpoint.progress()["validations"] if v["step"] == step]
    result = run.read_result() if run else {}
    is_tested = result.get("status") == "finished" and (result["best"] or result)["step"] == step
    test = result["metrics"]["test"] if is_tested else checkpoint.state.get("test_scores", {})
    return {"valid": valid[-1] if valid else {}, "test": test}


def answers(trained: Trained, path: Path, whole: bool) -> Iterable[Any]:
    """Return the `predict` command's outputs. An open pipe has each input answered at once."""
    reader = type(trained.trainer).read_inputs
    # A reader of the user's own that does not yield may expect the whole of what it builds on.
    can_follow = inspect.isgeneratorfunction(reader) or reader.__module__.startswith("reprotrain.")
    if is_open_pipe(path) and can_follow and not whole:
        settle_stdin()
        if is_open_pipe(path):
            log.info("Answering each input as it comes. --whole would wait for the end.")
            return trained.predict_each(path)
    return trained.predict_file(path)


@slices.using(None)  # a sliced run may call this, from one process
def load(
    run: PathLike,
    *,
    factory: Factory | None = None,
    task: str | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Trained:
    """Open a run's best checkpoint, one checkpoint, or an export. It needs no training data.

    `factory` returns the trainer, if its class cannot be imported. `task` is the one to
    predict or evaluate, by default the last. `trust_code` lets someone else's run have its
    script run. Further keywords change settings.
    """
    checkpoint, _ = best_checkpoint(run)
    stop_if_only_importing(checkpoint.state["trainer"])
    number = checkpoint.progress()["task"]
    if task is not None:
        learned = checkpoint.state["config"]["trainer"]["tasks"][: number + 1]
        if task not in learned:
            raise ReprotrainError(
                f"This model has not learned a task '{task}'. {suggestion(task, learned)}"
            )
        number = learned.index(task)
    source = OwnModel(checkpoint, factory, settings)
    return Trained(source, source.first(trust_code), number)
