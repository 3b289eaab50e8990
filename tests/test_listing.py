import itertools
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from processes import cli
from toys import Toy, result_of

from reprotrain import Config, list_runs, progress_bars, replay, report


def test_runs_come_best_first_with_the_settings_that_differ():
    for lr in (0.0001, 0.02, 0.002):
        Toy(f"runs/deep/{lr}", lr=lr).fit()
    shutil.copytree("runs/deep/0.02", "runs/broken")
    Path("runs/broken/manifest.json").write_text("{")
    Path("runs/photos/2020").mkdir(parents=True)
    rows = list_runs()
    assert [row.settings for row in rows[:3]] == [
        {"optimizer.lr": lr} for lr in (0.02, 0.002, 0.0001)
    ]
    assert rows[0].score == result_of("runs/deep/0.02")["metrics"]["valid"]["loss"]
    assert [(row.folder, row.status) for row in rows[3:]] == [
        ("runs/broken", "damaged"),
        ("runs/photos", "not a run"),
    ]
    assert json.loads(cli("list", "--json").ok().out) == [vars(row) for row in rows]
    code = "import sys, reprotrain; reprotrain.list_runs(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@dataclass(frozen=True)
class Noted(Config):
    note: str = ""


class Noting(Toy):
    config: Noted


def test_settings_stay_text_in_the_table_and_label_the_reports_curves():
    Noting("runs/a", note="<script>$(x)\x1b[2J\nb").fit()
    Noting("runs/b", note="plain").fit()
    table = cli("list").ok().out
    assert "\x1b" not in table and len(table.splitlines()) == 3
    page = report("runs/a", "runs/b").read_text()
    assert "<script" not in page and page.count("note=plain") >= 2


def test_long_work_besides_training_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress_bars, "LINE_SECONDS", 0)
    Toy(quiet=True).fit()
    assert "of" not in capsys.readouterr().err
    replay("run", 11)
    Toy("other").fit()
    shown = capsys.readouterr().err
    assert "computing again: 2 of 3 steps" in shown
    assert "scoring the valid data" in shown and "scoring the test data" in shown


def test_runs_that_differ_only_in_seed_get_their_mean_and_spread():
    for lr, seed in itertools.product((0.02, 0.002), range(3)):
        Toy(f"runs/{lr}-{seed}", lr=lr, seed=seed).fit()
    edited = type("Toy", (Toy,), {"loss": lambda self, model, batch: model(batch[0]).mean()})
    edited("runs/edited", seed=3).fit()
    rows = {Path(row.folder).name: row for row in list_runs()}
    assert rows["edited"].seeds is None and rows["0.02-1"].seeds["seeds"] == [0, 1, 2]
    table = cli("list").ok().out.partition("\n\n")[2].splitlines()
    for lr in (0.02, 0.002):
        (line,) = [line for line in table if line.endswith(f"optimizer.lr={lr}")]
        for split in ("valid", "test"):
            scores = [result_of(f"runs/{lr}-{seed}")["metrics"][split]["loss"] for seed in range(3)]
            assert f"{np.mean(scores):.4g} ± {np.std(scores, ddof=1):.4g}" in line


def test_a_report_marks_the_best_step():
    best = Toy(lr=0.9, epochs=9).fit()["best"]["step"]
    assert best < 36 and report("run").read_text().count(f"<title>best: step {best}</title>") >= 2
