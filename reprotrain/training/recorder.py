"""The observer of a real run: it keeps the journal, saves, and reports."""

import time
from pathlib import Path
from typing import Any

from ..log import log
from ..parts.selection import Validation
from ..parts.team import Team
from ..storage.checkpoint import Checkpoint
from ..storage.files import finite, replace_json
from ..storage.folder import RunFolder
from ..storage.journal import Journal
from ..storage.saver import Saver, prune, write_checkpoint
from ..storage.snapshot import Snapshot
from ..tables import format_matrix, format_metrics
from . import result
from .board import Board
from .display import Display
from .loop import Observer
from .opening import check_agreement
from .state import State
from .step import Outcome


class Recorder(Observer):
    """Every process has one, and only the main process's writes."""

    def __init__(
        self,
        state: State,
        team: Team,
        folder: RunFolder,
        newest: Checkpoint | None,
        constants: Snapshot,
        facts: dict[str, Any],
    ) -> None:
        self.state, self.team, self.folder, self.config = state, team, folder, state.config
        self.constants = constants  # what every checkpoint holds alike
        self.facts = facts  # what result.json holds besides the progress
        self.display = Display(state, team.is_main)
        self.saver = Saver()
        self.newest: Path | None = newest.path if newest else None
        self.saved_at = time.monotonic()
        self.at_rest = False
        self.is_best = False
        self.reserves = team.is_main
        # What result.json says: the progress as of the newest checkpoint.
        self.committed = self._summary() | self._pointer(
            self.newest, newest.fingerprint if newest else None
        )
        self.journal = self.board = None
        if team.is_main:
            size = newest.state.get("journal_bytes", 0) if newest else 0
            self.journal = Journal(folder.journal, state.progress.step, size)
            if self.config.run.tensorboard:
                self.board = Board(folder, state.progress.validations)

    def epoch_began(self, steps: int) -> None:
        self.at_rest = False
        progress = self.state.progress
        self.is_best = (
            bool(progress.validations) and progress.best_step(self.config) == progress.step
        )
        self.display.epoch_began(steps)

    def stepped(self, outcome: Outcome, line: bytes) -> None:
        self.at_rest = self.is_best = False
        if self.journal is not None:
            self.journal.append(line)
            self.display.stepped(outcome)
        if self.board is not None:
            self.board.add_step(outcome.record)

    def validated(self, validation: Validation) -> None:
        self.is_best = self.state.progress.best(self.config) is validation
        if self.board is not None:
            self.board.add_validation(validation)
        if self.config.validation.every_steps:
            metrics = format_metrics(validation["metrics"])
            log.info(f"step {validation['step']}  valid: {metrics}" + "  (best)" * self.is_best)

    def rests(self) -> None:
        self.at_rest = True
        self.team.check_signal()
        self.saver.poll()
        rule = self.config.checkpoint
        by_steps = rule.every_steps and self.state.progress.step % rule.every_steps == 0
        by_clock = rule.every_minutes and time.monotonic() - self.saved_at > 60 * rule.every_minutes
        if by_steps or by_clock or self.is_best:
            self.save_now(background=True)
        elif rule.every_steps and self.reserves and self.state.optimizer.state:
            self.reserves = False
            self.saver.reserve(self.state.capture())

    def consolidating(self) -> None:
        self.display.close()
        if self.config.trainer.ewc_lambda:
            self.save_now(background=True)  # the Fisher pass can be long
            log.info(f"Consolidating task {self.state.trainer.task}.")
        self.settle()

    def epoch_closed(self, snapshot: Snapshot) -> None:
        progress = self.state.progress
        self.display.close()
        check_agreement(self.team, {"state": snapshot.digests()})
        self.save(self.folder.checkpoint_path(progress.step), snapshot, background=False)
        self.at_rest = True
        self.settle()
        record = progress.epochs[-1]
        log.info(
            f"{self.display.title()}  step {record['step']}  {format_metrics(record['metrics'])}  "
            f"fingerprint {record['fingerprint']}"
        )
        if record["task"] in progress.matrix:
            tasks = result.task_summary(self.config, progress)
            for split in ("valid", "test"):
                if split in tasks:
                    log.info(format_matrix(split, tasks["metric"], tasks[split]))

    def save_now(self, background: bool) -> None:
        """Save within an epoch, unless this step has its checkpoint."""
        step = self.state.progress.step
        path = self.folder.checkpoint_path(step, pending=not self.at_rest)
        if (
            self.team.is_main
            and step
            and self.newest not in (path, self.folder.checkpoint_path(step))
        ):
            self.save(path, self.state.capture(), background)

    def save(self, path: Path, snapshot: Snapshot, background: bool) -> None:
        if self.journal is None:
            return
        journal, progress = self.journal, self.state.progress
        self.state.complete(snapshot, self.constants)
        snapshot.notes["journal_bytes"] = journal.size
        epoch_ends = [record["step"] for record in progress.epochs]
        best = [progress.best_step(self.config, task) for task in range(progress.task + 1)]
        # An extended run forgets its last, extra validation, and falls back on the best before it.
        best += progress.best_regular_step(self.config)
        summary = self._summary()

        def commit() -> None:
            journal.sync()
            write_checkpoint(path, snapshot)
            self.committed = summary | self._pointer(path, snapshot.fingerprint())
            self.write_result("interrupted")  # true if this process is killed
            prune(self.folder.checkpoints, self.config.checkpoint.keep, epoch_ends, best)

        if background:
            self.saver.start(snapshot, commit)
        else:
            self.saver.wait()
            commit()
        self.newest, self.saved_at = path, time.monotonic()

    def settle(self) -> None:
        """Wait, on every process, until what is being saved is committed."""
        self.saver.wait()
        self.team.gather(None)

    def result(self, status: str, **more: Any) -> dict[str, Any]:
        return finite({"status": status, **self.committed, **self.facts, **more})  # type: ignore[no-any-return]

    def write_result(self, status: str, **more: Any) -> None:
        if self.team.is_main:
            replace_json(self.folder.result, self.result(status, **more))

    def close(self) -> None:
        self.display.close()
        self.saver.close()
        for part in (self.journal, self.board):
            if part is not None:
                part.close()

    def _summary(self) -> dict[str, Any]:
        parameters = sum(parameter.numel() for parameter in self.state.model.parameters())
        return result.summarize(self.config, self.state.progress) | {"parameters": parameters}

    def _pointer(self, path: Path | None, fingerprint: str | None) -> dict[str, Any]:
        return {"fingerprint": fingerprint, "checkpoint": path and f"checkpoints/{path.name}"}
