"""Weights & Biases gets one run for the folder. Its own variables say where, and whether online.

It sends from a process of its own, and a kill loses what that had not written. So the mark moves
only when a start ends in order. Online, the server says how far it has come beyond that. Offline,
a start has a folder for `wandb sync`, and a killed one's is replaced.
"""

import os
import shutil

from .feed import Mark, Row, RunInfo


class WeightsAndBiases:
    is_safe_at_once = False

    def __init__(self, info: RunInfo, mark: Mark) -> None:
        import wandb

        self.mark = mark
        for folder in mark.folder.glob(f"start-*/wandb/offline-run-*-{mark.id}"):
            if (start := folder.parents[1]).name not in mark.note:
                shutil.rmtree(start)
        self.folder = mark.folder / f"start-{len(mark.note) + 1}"
        self.folder.mkdir(exist_ok=True)
        self.run = wandb.init(
            id=mark.id,
            name=info.name,
            project=os.environ.get("WANDB_PROJECT", info.project),
            config=info.settings,
            dir=self.folder,
            resume="allow",
            reinit="create_new",  # a run of the user's own stays theirs
            # It would record the command line, which may hold a secret, and the script.
            settings=wandb.Settings(
                console="off", quiet=True, x_disable_meta=True, disable_git=True, save_code=False
            ),
        )
        self.first_step = self.run.step

    def send(self, rows: list[Row]) -> None:
        for step, values in rows:
            tests = {name: value for name, value in values.items() if name.startswith("test/")}
            others = {name: value for name, value in values.items() if name not in tests}
            if others and step >= self.first_step:
                self.run.log(others, step=step, commit=True)
            if tests:
                self.run.summary.update(tests)

    def close(self, finished: bool) -> None:
        self.run.finish(exit_code=0 if finished else 1)
        self.mark.note[self.folder.name] = "closed"
