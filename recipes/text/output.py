"""What a recipe says when it has finished."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reprotrain.log import log

from .config import DataConfig


def suggest_next(result: Mapping[str, Any], example: str | None = None) -> None:
    run: Path = result["run_dir"]
    shown = shlex.quote(str(run.relative_to(Path.cwd()) if run.is_relative_to(Path.cwd()) else run))
    command = f"python -m reprotrain predict {shown}"
    log.info(
        f"Next: echo {shlex.quote(example)} | {command} -" if example else f"Next: {command} FILE"
    )


def note_synthetic(data: DataConfig, named: str) -> None:
    if data.name == "synthetic" and data.train is None and not data.dataset:
        log.info(
            f"No data named, so the corpus is synthetic. Try data={named}, or data.train=FILE."
        )
