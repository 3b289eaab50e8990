"""Labels that grow from task to task."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .fields import folded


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


def header_doubts(
    counts: Mapping[str, int], first: Sequence[str], usual: Sequence[str], remedy: str
) -> Iterator[str]:
    """A label that stands once: in the first row while most recur, or named as a column is."""
    once = [label for label, count in counts.items() if count == 1]
    most_recur = 4 * len(once) <= len(counts) + 2 and sum(counts.values()) >= 10
    for label in once:
        if (label in first and most_recur) or (folded(label) in usual and len(once) < len(counts)):
            yield f"only one example has the label '{label}'. If that is a header, {remedy}."


def report_unseen(notes: dict[str, Any], what: str, unseen: Mapping[str, int]) -> None:
    """Add a warning on labels that training lacks, given with their first lines."""
    if unseen:
        listed = ", ".join(f"'{label}' (line {n})" for label, n in sorted(unseen.items())[:10])
        notes.setdefault("warnings", []).append(
            f"{what} unseen in training count as errors: {listed}."
        )
