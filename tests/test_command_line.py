import gzip
import os
import pty
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from processes import Child, _main, cli
from tiny_recipes import tiny
from toys import outcome, result_of

from reprotrain.cli.compose import compose, options
from reprotrain.config import Config
from reprotrain.settings import flatten, to_plain

ROOT = Path(__file__).parents[1]
DOCS = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+recipe=nmt_brn", "Did you mean 'nmt_brnn'"),
        ("+recipe=textcat trainer.epoch=3", "Did you mean 'trainer.epochs'"),
        ("+recipe=textcat trainer.epochs=many", "must be a whole number"),
        ("+recipe=textcat data=multi30k", "belongs to +recipe=nmt_brnn"),
        ("+recipe=textcat data.train=nowhere.csv", "nowhere.csv"),
        ("+recipe=textcat seed=1,2", "--multirun"),
        ("predcit a b", "Did you mean 'predict'"),
        ("inspect nowhere", "not a run folder"),
    ],
)
def test_a_mistake_gets_a_short_message(arguments, message):
    done = cli(*arguments.split())
    assert done.code == 2 and message in done.err and "Traceback" not in done.err
    assert not os.listdir()


def test_light_commands_do_not_import_torch():
    code = (
        "import sys; from reprotrain.cli.main import main\n"
        "print([main(a) for a in (['--help'], ['inspect', "
        f"{str(ROOT / 'tests/released/stored/format-1-63c0f65/toy/killed')!r}],"
        " ['+recipe=ranker', 'sed=1'])], 'torch' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed.endswith("[0, 0, 2] False\n") and "opennmt_multi30k" in printed


def test_named_data_brings_its_settings_and_the_user_wins():
    config = yaml.safe_load(
        cli("model.layers=1", "data=tinyshakespeare", "+recipe=transformer_lm", "--cfg", "job")
        .ok()
        .out
    )
    assert (config["model"]["max_len"], config["model"]["layers"]) == (64, 1)
    experiment, recipe = "+experiment=opennmt_multi30k", "+recipe=nmt_brnn"
    assert compose([experiment]) == compose([experiment, recipe]) == compose([recipe, experiment])
    assert compose([experiment]).config.model.width == 500


def test_every_documented_command_and_every_option_composes():
    text = "\n".join(path.read_text() for path in DOCS).replace("\\\n", " ")
    commands = {*re.findall(r"python -m reprotrain (?:verify )?(\+[^`\n#|]*)", text)}
    commands |= {f"+experiment={name}" for name in options("experiment")}
    for name, path in {**options("data"), **options("model")}.items():
        if recipe := re.search(r"_recipe_of_(\w+)_: (\w+)", path.read_text()):
            commands.add(f"+recipe={recipe[2]} {recipe[1]}={name}")
    for command in sorted(c for c in commands if "--" not in c and "$" not in c):
        assert compose(shlex.split(command)).target.startswith("reprotrain.recipes."), command


def test_every_setting_is_documented():
    text = "\n".join(path.read_text() for path in DOCS)
    keys = {
        key
        for name in options("recipe")
        for key in flatten(to_plain(compose([f"+recipe={name}"]).config))
    }
    assert keys > set(flatten(to_plain(Config())))
    assert (
        sorted(
            key for key in keys if not re.search(rf"`({key}|\.{key.partition('.')[2]})[`=]", text)
        )
        == []
    )


def test_a_sweep_equals_lone_runs_and_odd_paths_work():
    command = tiny("textcat")
    shutil.move("topics.csv", odd := "my données=1 (new).csv")
    cli(*command, f"data.train={odd}", "seed=1,2", "run.dir=sweep", "--multirun").ok()
    cli(*command, f"data.train={odd}", "seed=2", "run.dir=alone").ok()
    assert outcome("sweep/seed-2") == outcome("alone") != outcome("sweep/seed-1")


def test_a_users_own_config_folder_names_their_trainer():
    Path("settings/recipe").mkdir(parents=True)
    shutil.copy(ROOT / "examples/spirals.py", "mine.py")
    Path("settings/recipe/mine.yaml").write_text(
        "# @package _global_\n_target_: mine.Spirals\ntrainer: {max_steps: 3}\n"
    )
    cli("--config-dir", "settings", "+recipe=mine", "run.dir=run").ok()
    assert result_of("run")["step"] == 3 and "accuracy" in cli("evaluate", "run").ok().out


def test_a_bar_on_a_terminal_and_plain_lines_elsewhere():
    def on_a_terminal(arguments):
        import termios

        reader, writer = pty.openpty()
        termios.tcsetwinsize(writer, (24, 120))
        os.dup2(writer, 2)
        _main(arguments)
        print(repr(os.read(reader, 4096)))

    command = [*tiny("nmt_brnn"), "trainer.max_steps=2", "run.log_every=1"]
    assert re.search(
        r"\\repoch 1/2.*%\|.*left, loss [\d.]+, [\d,]+ tokens/s",
        Child(on_a_terminal, command).ok().out,
    )
    plain = cli(*command, "run.dir=plain").ok()
    assert "tokens/s" in plain.err and "\r" not in plain.err and not plain.out


def run_example(name, *arguments):
    def run():
        sys.argv = [name, *arguments]
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return Child(run).ok().out


def test_the_spirals_example():
    first = run_example("spirals.py")
    assert float(first.split()[-2]) > 0.9
    assert run_example("spirals.py") == first.replace("\n", " (cached)\n")


def test_the_permuted_mnist_example_learns_both_tasks():
    for prefix, count in (("train", 5200), ("t10k", 10)):
        labels = bytes(n % 2 for n in range(count))
        halves = (b"\xff" * 392 + bytes(392), bytes(392) + b"\xff" * 392)
        images = b"".join(halves[label] for label in labels)
        Path(f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images, 1))
        Path(f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels))
    settings = ["--tasks=2", "--steps=500", "--width=32", "--fisher-examples=4"]
    assert "average test accuracy 100.00%" in run_example("permuted_mnist.py", ".", *settings)
    result = result_of(next(Path("runs").iterdir()))
    assert result["tasks"]["test"]["matrix"] == {"1": {"1": 1}, "2": {"1": 1, "2": 1}}
    assert result["metrics"]["train"]["ewc"] > 0


def test_a_wheel_runs_from_any_folder_and_from_the_checkout():
    for name in ("reprotrain", "recipes", "universal", "conf"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "source"], check=True
    )
    with zipfile.ZipFile(next(Path("source/dist").iterdir())) as wheel:
        wheel.extractall("site")
    for name, home in (("reprotrain", ""), ("recipes", "recipes"), ("conf", "conf")):
        files = (path.relative_to(f"source/{name}") for path in Path("source", name).rglob("*.*"))
        assert [file for file in files if not Path("site/reprotrain", home, file).exists()] == []
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"reprotrain"}
    # -S leaves out the development install's hook, so that only the wheel can be found.
    paths = os.pathsep.join(
        [str(Path("site").absolute()), *(p for p in sys.path if "-packages" in p)]
    )
    for folder in (".", "source"):
        command = [sys.executable, "-S", "-m", "reprotrain", "+recipe=tagger", "--cfg", "job"]
        done = subprocess.run(
            command, cwd=folder, env={"PYTHONPATH": paths}, capture_output=True, text=True
        )
        assert "pooling: min" in done.stdout, done.stderr
