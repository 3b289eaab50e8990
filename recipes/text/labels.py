"""Labels that grow from task to task."""

from collections.abc import Iterable, Mapping
from typing import Any


def grown_labels(assets: Mapping[str, Any], found: Mapping[str, Iterable[str]]) -> dict[str, Any]:
    """Return the assets that number each task's labels after those already known.

    `outputs` is how many a model has during each task: a later task's labels have no
    rows yet, so nothing is consolidated for them.
    """
    ids = {label: index for index, label in enumerate(assets.get("labels", []))}
    outputs, task_labels = {}, {}
    for task, labels in found.items():
        task_labels[task] = sorted(ids.setdefault(label, len(ids)) for label in sorted(labels))
        outputs[task] = len(ids)
    return {"labels": list(ids), "outputs": outputs, "task_labels": task_labels}


def report_unseen(notes: dict[str, Any], what: str, unseen: Mapping[str, int]) -> None:
    """Add a warning on labels that training lacks, given with their first lines."""
    if unseen:
        listed = ", ".join(f"'{label}' (line {n})" for label, n in sorted(unseen.items())[:10])
        notes.setdefault("warnings", []).append(
            f"{what} unseen in training count as errors: {listed}."
        )
