"""What a stored run answers. Its own release records that, and the tests ask again."""

import json
from pathlib import Path

import programs
import torch

import reprotrain

_TEXTS = [
    "The teacher finds the tiger.",
    "Kogi Fero lifts the clever robot, and Zzyzx sleeps.",
    "Poli is the young turtle. Then the doctor admires the eagle. " * 4,  # longer than max_len
    "今天的天气很好，the raven sleeps.",  # noqa: RUF001
]
_QUERIES = [
    {"query": "common word1 topic1", "documents": ["topic1 word1", "common topic2", "more3"]},
    {"query": "今天的天气预报", "documents": ["明天的天气预报", "今天的天气预报", "足球比赛"]},
]
_ROWS = [[0.5, -1.0, 2.0, 0.25], [-0.75, 0.0, 1.5, -2.0]]


def program_of(folder):
    """A stored folder is named for its program. What follows a dot tells its settings."""
    return Path(folder).name.partition(".")[0]


def inputs(name):
    if name not in programs.RECIPES:
        return _ROWS
    return _QUERIES if "+recipe=ranker" in programs.RECIPES[name] else _TEXTS


def factory(name):
    return programs.Toy if name == "toy" else None


def moved_data(name):
    """The settings that name a program's files, as they lie in the working directory."""
    pairs = (setting.split("=") for setting in programs.RECIPES.get(name, "").split())
    return {key: str(Path(value).absolute()) for key, value in pairs if value.startswith("data/")}


def predictions(name, run):
    """These need none of the data."""
    trained = reprotrain.load(run, factory=factory(name))
    if name in programs.RECIPES:
        return json.loads(json.dumps(trained.predict(inputs(name))))
    rows = torch.tensor(inputs(name))
    rows = {"toy": rows[:, :2], "miscounted": (rows * 50).long() % 200}.get(name, rows)
    return trained.model(rows).tolist()


def scores(name, run):
    return reprotrain.load(run, factory=factory(name), **moved_data(name)).evaluate("valid")


def answers(name, run):
    return {"predictions": predictions(name, run), "scores": scores(name, run)}
