"""What users of Hydra type works as they know it, or is refused in a sentence."""

import os
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf
from processes import cli
from reprotrain.recipes.textcat.config import ClassifierConfig
from tiny_recipes import tiny
from toys import Toy, outcome, result_of

from reprotrain import Trainer, load


def shown(*arguments):
    return list(yaml.safe_load_all(cli(*arguments, "--cfg", "job").ok().out))


def with_file(text, *arguments):
    Path("conf").mkdir(exist_ok=True)
    Path("conf/mine.yaml").write_text(text)
    return ["--config-dir", "conf", "--config-name", "mine", *arguments]


def test_a_glob_sweeps_a_groups_options():
    jobs = shown("-m", "+recipe=glob(*,exclude=tagger)")
    names = [job["_target_"].split(".")[2] for job in jobs]
    assert names == ["nmt_brnn", "ranker", "textcat", "transformer_lm"]


@pytest.mark.parametrize("line", ["~data", "data=null"])
def test_a_group_can_be_left_out(line):
    assert shown("+recipe=textcat")[0]["model"]["rows"] == 5000  # the synthetic data's size
    assert shown("+recipe=textcat", line)[0]["model"]["rows"] == ClassifierConfig().model.rows


def test_a_config_file_has_an_ordinary_defaults_list():
    Path("conf/optimizer").mkdir(parents=True), Path("conf/experiment").mkdir()
    Path("conf/optimizer/fast.yaml").write_text("lr: 0.5")
    Path("conf/optimizer/slow.yaml").write_text("lr: 0.25")
    Path("conf/base.yaml").write_text("seed: 4\ntrainer: {epochs: 2}")
    Path("conf/experiment/long.yaml").write_text("# @package _global_\ntrainer: {epochs: 30}")
    text = """
defaults: [base, recipe: textcat, data: banking77, optimizer: fast, _self_, experiment: null]
trainer: {epochs: 3}
"""

    def facts(*arguments):
        (job,) = shown(*with_file(text, *arguments))
        return job["data"]["name"], job["optimizer"]["lr"], job["seed"], job["trainer"]["epochs"]

    assert facts() == ("banking77", 0.5, 4, 3)
    assert facts("optimizer=slow", "data=clinc150", "experiment=long") == ("clinc150", 0.25, 4, 30)
    Path("conf/experiment/other.yaml").write_text(
        "# @package _global_\ndefaults: [override /data: goemotions]"
    )
    assert facts("experiment=other")[0] == "goemotions"
    assert shown(*with_file("defaults: [{recipe: tagger}]")) == shown("+recipe=tagger")


def test_interpolations_have_their_settings_types(monkeypatch):
    monkeypatch.setenv("NUMBER", "7")
    lines = "seed=${oc.env:NUMBER}", "trainer.epochs=${seed}"
    (job,) = shown("+recipe=textcat", *lines, "run.dir=${hydra:runtime.cwd}/${oc.env:NUMBER}")
    assert (job["seed"], job["trainer"]["epochs"]) == (7, 7)
    assert job["run"]["dir"] == os.path.abspath("7")
    jobs = shown("-m", "+recipe=tagger", "trainer.epochs=1,2", "seed=${hydra.job.num}")
    assert [job["seed"] for job in jobs] == [0, 1]


def test_a_hydra_block_sweeps():
    block = "hydra: {mode: MULTIRUN, sweeper: {params: {seed: 'range(3)', optimizer.lr: '1,2'}}}"
    jobs = shown(*with_file(block, "+recipe=tagger", "optimizer.lr=3"))
    assert [(job["seed"], job["optimizer"]["lr"]) for job in jobs] == [(0, 3), (1, 3), (2, 3)]


def test_hydras_folder_gets_its_files_and_the_run_if_asked():
    command = with_file("hydra: {run: {dir: out}, job: {chdir: true}}", *tiny("textcat"))
    done = cli(*command, "run.dir=run", "hydra/launcher=joblib").ok()
    assert all(word in done.err for word in ("hydra.run.dir", "hydra.job.chdir", "--multirun"))
    assert Path("out/.hydra/config.yaml").exists()
    assert "hydra.run.dir" not in cli(*command, "run.dir=${hydra:runtime.output_dir}").ok().err
    assert outcome("out") == outcome("run")


def test_hydras_own_config_can_be_shown():
    done = cli("+recipe=tagger", "hydra/launcher=joblib", "--cfg", "hydra", "-p", "hydra.launcher")
    assert yaml.safe_load(done.ok().out)["n_jobs"] == -1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m optimizer.lr=interval(0,1)", "hydra/sweeper=optuna"),
        ("-m hydra/launcher=nowhere", "pip install"),
        ("-m hydra.launcher.n_jobs=1,2", "cannot be swept"),
        ("-m ~hydra/sweeper", "basic"),
        ("-m model=glob(x*)", "matches no option"),
        ("-m seed=1,x", "whole number"),
        ("seed=${hydra.job.num}", "hydra.job.num"),
        ("--info", "--info"),
        ("hydra.nothing=1", "nothing"),
        ("hydra/job_logging=colorlog", "colorlog"),
        ("--cfg job -p nothing", "nothing"),
        ("+new=1", "no setting 'new'"),
        ("~seed", "cannot be removed"),
    ],
)
def test_what_cannot_work_is_refused_in_a_sentence(arguments, message):
    done = cli("+recipe=tagger", *arguments.split())
    assert done.code == 2 and message in done.err and "Traceback" not in done.err, done.err
    assert not os.listdir()


class Configured(Toy):
    def __init__(self, config):
        Trainer.__init__(self, config)
        self.first_beta = config.optimizer.betas[0]


def test_a_trainer_takes_a_dict_config_with_lists():
    settings = {
        "optimizer": {"betas": [0.9, 0.98]},
        "run": {"dir": "run"},
        "seed": "${trainer.epochs}",
    }
    Configured(OmegaConf.create(settings | {"trainer": {"epochs": 2}})).fit()
    config = load("run").trainer.config
    assert (config.optimizer.betas, config.seed, result_of("run")["epoch"]) == ((0.9, 0.98), 2, 2)
