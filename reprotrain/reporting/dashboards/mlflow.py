"""MLflow gets one run for the folder, found by a tag. Its own variables choose the store."""

import os
import re
import time

from .feed import Mark, Row, RunInfo

_TAG = "reprotrain.id"
_LONGEST_PARAM = 6000  # MLflow's limit


class MLflow:
    is_safe_at_once = True

    def __init__(self, info: RunInfo, mark: Mark) -> None:
        # A retry beside training must not draw from `random`, which a step may be using.
        os.environ["MLFLOW_HTTP_REQUEST_BACKOFF_JITTER"] = "0"
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self.client = client = MlflowClient()
        self.mark, experiment = mark, self._experiment(info.project)
        if found := client.search_runs([experiment], f"tags.`{_TAG}` = '{mark.id}'"):
            run = found[0]
        else:
            mark.rewind()
            run = client.create_run(experiment, tags={_TAG: mark.id}, run_name=info.name)
        self.id = run.info.run_id
        client.update_run(self.id, status="RUNNING")
        texts = {_key(name): str(value)[:_LONGEST_PARAM] for name, value in info.settings.items()}
        new = [Param(key, text) for key, text in texts.items() if key not in run.data.params]
        client.log_batch(self.id, params=new)
        # A kill may have come after a call, and before the mark was written.
        self.arrived = {
            (key, metric.step)
            for key in (run.data.metrics if mark.note.get("in_flight") else ())
            for metric in client.get_metric_history(self.id, key)
            if metric.step > mark.steps.get(key.partition("/")[0], 0)
        }

    def send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        values = {(_key(name), step): v for step, row in rows for name, v in row.items()}
        new = [
            Metric(key, v, now, step)
            for (key, step), v in values.items()
            if (key, step) not in self.arrived
        ]
        self.mark.note["in_flight"] = True
        self.mark.write()
        self.client.log_batch(self.id, new, synchronous=True)
        self.arrived -= values.keys()
        self.mark.note["in_flight"] = bool(self.arrived)

    def close(self, finished: bool) -> None:
        self.client.set_terminated(self.id, "FINISHED" if finished else "KILLED")

    def _experiment(self, default: str) -> str:
        from mlflow.exceptions import MlflowException

        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return number
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", default)
        if self.client.get_experiment_by_name(name) is None:
            try:
                self.client.create_experiment(name)
            except MlflowException:  # another job of a sweep may have been quicker
                if self.client.get_experiment_by_name(name) is None:
                    raise
        return str(self.client.get_experiment_by_name(name).experiment_id)


def _key(name: str) -> str:
    """Escape a name for MLflow, which refuses most punctuation and anything like `../`."""
    unfit = r"[^\w\-. :/]|(?<=/)[./]|/$|^[./]"
    return re.sub(unfit, lambda m: "_at_" if m[0] == "@" else f"_{ord(m[0]):x}_", name)
