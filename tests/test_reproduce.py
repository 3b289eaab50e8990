"""A run's folder is enough to make it again, and only `reproduce` and `fork` run what it holds."""

import json
import shutil
import subprocess
from pathlib import Path

from processes import cli
from scripts import edit, run_script, write_script
from tiny_recipes import tiny
from toys import Toy, contents

from reprotrain import reproduce


def test_a_fork_is_reproduced_without_its_script_or_parent_until_an_example_changes():
    write_script()
    run_script().ok()
    edit("mine.py", ".square()", ".abs()")
    cli("fork", "run", "--step", 6, "optimizer.lr=0.01", "run.dir=half").ok()
    shutil.rmtree("run"), shutil.rmtree("helpers"), Path("mine.py").unlink()
    before = contents("half")
    done = cli("reproduce", "half").ok()
    assert "all 12 steps" in done.out and "helpers.sizes, mine" in done.err
    assert str(Path("half/source").absolute()) in done.err and contents("half") == before
    edit("points.json", "0.9,", "0.95,")
    done = cli("reproduce", "half")
    assert done.code == 1 and "step 3" in done.out and "batch" in done.out


def test_the_folder_keeps_the_imported_files_and_nothing_else(monkeypatch):
    write_script()
    monkeypatch.setenv("TOKEN", "a-secret-word")
    Path("unused.py").write_text("KEY = 'a-secret-word'")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*git, *words], check=True)
    edit("helpers/sizes.py", "8", "9")
    run_script().ok()
    assert Path("run/source/helpers/sizes.py").read_text() == "WIDTH = 9\n"
    assert not any(b"a-secret-word" in data for data in contents("run").values())
    manifest = json.loads(Path("run/manifest.json").read_text())
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)
    assert manifest["git_dirty"] and head.startswith(manifest["git_commit"])
    assert "\ntorch==" in Path("run/requirements.txt").read_text()


def test_looking_at_a_run_runs_none_of_its_code():
    write_script()
    run_script().ok()
    for file in ("mine.py", "run/source/mine.py"):
        edit(file, "import json", "open('ran', 'w')\nimport json")
    for command in ("inspect run", "list .", "diff run run", "report run"):
        cli(*command.split()).ok()
    assert not Path("ran").exists()


def test_an_extended_run_is_reproduced_and_other_packages_are_named():
    for epochs in (1, 3):
        Toy("a b", epochs=epochs).fit()
    manifest = json.loads(Path("a b/manifest.json").read_text())
    manifest["environment"]["packages"]["numpy"] = "1.0"
    Path("a b/manifest.json").write_text(json.dumps(manifest))
    outcome = reproduce("a b")
    assert outcome.ok and outcome.step == 12 and "numpy" in outcome.packages[0]
    assert outcome.install == [f"python -m pip install -r '{Path.cwd()}/a b/requirements.txt'"]


def test_a_recipes_data_may_have_moved_and_a_changed_journal_is_seen():
    cli(*tiny("textcat"), "run.dir=run").ok()
    shutil.move("topics.csv", "moved.csv")
    assert cli("reproduce", "run").code == 2
    cli("reproduce", "run", "data.train=moved.csv").ok()
    edit(
        "run/journal.jsonl",
        '"step": 4, "epoch": 2, "batch": "',
        '"step": 4, "epoch": 2, "batch": "0',
    )
    done = cli("reproduce", "run", "data.train=moved.csv")
    assert done.code == 1 and "step 4" in done.out
