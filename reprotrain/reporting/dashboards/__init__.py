"""Loggers send each step to a dashboard once, however often the run is killed.

`feed.py` decides what to send. A module for each library sends it, and settles what a kill in the
middle of that has left.
"""

import importlib.util
from collections.abc import Callable

from ...config import Config
from ...errors import ReprotrainError
from .feed import Dashboard, Mark, RunInfo
from .mlflow import MLflow
from .tensorboard import TensorBoard
from .wandb import WeightsAndBiases

# By the name of the setting's value, the package, the extra and the folder in the run.
DASHBOARDS: dict[str, Callable[[RunInfo, Mark], Dashboard]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}


def chosen_loggers(config: Config) -> list[str]:
    names: list[str] = [name for name in DASHBOARDS if name in config.run.loggers]
    if config.run.tensorboard and "tensorboard" not in names:
        names.append("tensorboard")
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ReprotrainError(f"The logger {name} needs a package: pip install {name}")
    return names
