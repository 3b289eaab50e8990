"""A run folder is safe to send and to receive, and holds what docs/how-to/hand-over.md says."""

import ast
import json
import os
import py_compile
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import xxhash
from processes import Child, cli
from scripts import edit, run_as_main, run_script, write_script
from toys import Toy, contents, manifest_of, result_of

import reprotrain
from reprotrain import ReprotrainError, export, fork, load, report
from reprotrain.credentials import HIDDEN, Secrets, without_secrets

PAGE = Path(__file__).parents[1] / "docs/how-to/hand-over.md"
PLACES = """
option joined variable unnamed setting url argument attribute header module typed hook error
""".split()

SCRIPT = """
import os
import sys
from dataclasses import dataclass

import torch
from credentials import API_KEY
from reprotrain import Config, Trainer

DB_PASSWORD = "{typed}"


@dataclass(frozen=True)
class Settings(Config):
    api_key: str = ""
    database: str = ""
    pad_token: str = "<pad>"
    max_tokens: int = 9


class Private(Trainer):
    config: Settings

    def __init__(self, rows, token, **settings):
        super().__init__(**settings)
        self.rows, self.login, self.key = rows, token, API_KEY
        self.hf_token, self.unnamed = os.environ["HF_TOKEN"], os.environ["SLACK_TOKEN"]
        self.headers = {{"Authorization": "Bearer " + os.environ["FOR_THE_HEADER"]}}

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def train_data(self):
        return [torch.tensor([len(row) / 50]) for row in self.rows]

    def eval_data(self, split):
        return torch.ones(3, 1)

    def loss(self, model, batch):
        return model(batch).square().mean()

    def on_epoch_end(self, model, metrics):
        assert os.environ["WANDB_API_KEY"] and self.headers and DB_PASSWORD


rows = [f"Patient {{number:04}}, and a diagnosis" for number in range(40)]
given = dict(zip(["argument", "setting", "url", "attribute"], os.environ["GIVEN"].split()))
trainer = Private(
    rows,
    token=given["argument"],
    api_key=given["setting"],
    database=f"postgres://me:{{given['url']}}@host/db",
    pad_token="[PADDING]",
    epochs=2,
    loggers=["tensorboard", "mlflow", "wandb"],
)
trainer.password = given["attribute"]
trainer.fit()
"""


def train_with(planted):
    Path("private.py").write_text(SCRIPT.format(**planted))
    Path("credentials.py").write_text(f"API_KEY = {planted['module']!r}\n")
    Path(".gitignore").write_text("credentials.py\n")

    def train():
        os.environ.update(
            HF_TOKEN=planted["variable"],
            SLACK_TOKEN=planted["unnamed"],
            FOR_THE_HEADER=planted["header"],
            WANDB_API_KEY=planted["hook"],
            GIVEN=" ".join(planted[k] for k in ("argument", "setting", "url", "attribute")),
            MLFLOW_TRACKING_URI=f"sqlite:///{Path.cwd()}/mlflow.db",
        )
        options = "--api-key", planted["option"], f"--password={planted['joined']}"
        os.sys.orig_argv = ["python", "private.py", *options]
        run_as_main("private.py", *options)

    assert "warning" not in Child(train).ok().err


def secrets(week):
    return {
        place: xxhash.xxh128_hexdigest(f"{place} {week}".encode()) + "0" * 8 for place in PLACES
    }


def test_no_secret_and_no_training_row_is_in_any_byte_that_is_written():
    train_with(secrets(1))
    train_with(secrets(2))
    (run,) = Path("runs").iterdir()
    assert len(manifest_of(run)["starts"]) == 1 and not manifest_of(run)["accepted"]
    export(run, "sent")
    report(run)
    Path("shown.txt").write_text(cli("inspect", run, "--json").ok().out + cli("list").ok().out)
    written = {k: v for k, v in contents(".").items() if k not in ("private.py", "credentials.py")}
    for ending in ("mlflow.db", ".wandb", ".reprotrain", "report.html", "source/private.py"):
        assert any(name.endswith(ending) for name in written), ending
    for text in (*secrets(1).values(), *secrets(2).values(), "Patient 0039"):
        assert [name for name, content in written.items() if text.encode() in content] == []
    assert b"[PADDING]" in written["mlflow.db"] and b"max_tokens" in written["report.html"]


def test_no_secret_is_in_an_error_or_in_hydras_files(monkeypatch):
    secret = secrets(1)["error"]
    monkeypatch.setenv("API_TOKEN", secret)
    with pytest.raises(KeyError):
        type("Fails", (Toy,), {"loss": lambda *_: {}[os.environ["API_TOKEN"]]})().fit()
    assert result_of("run")["error"] == f"KeyError: '{HIDDEN}'"
    Path("own").mkdir()
    Path("own/trainers.py").write_text(
        "from dataclasses import dataclass\nfrom toys import Toy\nfrom reprotrain import Config\n"
        "@dataclass(frozen=True)\nclass Own(Config):\n    api_key: str = ''\n"
        "class Mine(Toy):\n    config: Own\n"
        "    def __init__(self, config): super(Toy, self).__init__(config)\n"
    )
    Path("own/job.yaml").write_text("_target_: trainers.Mine\n")
    monkeypatch.setenv("PYTHONPATH", f"{Path('own').absolute()}:{os.environ['PYTHONPATH']}")
    monkeypatch.delenv("API_TOKEN")
    command = "-m reprotrain -cd own -cn job -m seed=1,2 run.device=cpu".split()
    subprocess.run([os.sys.executable, *command, f"api_key={secret}"], check=True)
    assert any(name.endswith("overrides.yaml") for name in contents("."))
    assert [name for name, content in contents(".").items() if secret.encode() in content] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"pad_token": "<pad>", "eos_token": "<|endoftext|>", "unk_token": "UNKNOWN_WORD"},
        {"max_tokens": 512, "tokenizer": "bert-base-multilingual-cased", "use_auth_token": True},
        {"sort_key": "length", "text_key": "sentence1", "label_key": "coarse_label_level2"},
        {"freeze_key": "encoderLayer1", "model_key": "mobilenetv3large", "password": "%s"},
        {"revision": "c9745ed1d9f207416be6d2e6f8de32d1f16199bf", "name": "sk-learn-baseline-run-1"},
        {"url": "https://host/a?b=c&page=2", "mail": "me@host", "repository": "ssh://git@host/a"},
    ],
)
def test_what_only_sounds_like_a_secret_is_kept(settings):
    assert without_secrets(settings) == settings


@pytest.mark.parametrize(
    "line",
    [
        'parser.add_argument("-k", "--api-key", type=str, default="X")',
        'parser.add_argument("--api-key", "-k", default="X")',
        'USER, PASSWORD = "me", "X"',
        'get(f"{base}?api_key=X&run={run}", auth=("me", "X"))  # API_KEY = "X"',
        'headers = {"Authorization": "Bearer X"}',
        'key = os.environ.get("DB_PASSWORD", "X")',
        'API_KEY = os.environ.get("KEY") or (\n    "é" "X"\n)',
        'def connect(host="a", *, password: str | None = b"X"): ...',
        'url = f"{base}/a" + "https://host/a?page=2&api_key=X"',
        'os.environ["HF_TOKEN"] = "X"  # python train.py --api-key X',
    ],
)
def test_a_secret_that_is_typed_into_the_source_is_taken_out(line):
    secret = secrets(1)["typed"]
    copied = Secrets().hide_in_source(f"{line}\nrate = 0.1\n".replace("X", secret).encode())
    assert secret.encode() not in copied
    assert ast.unparse(ast.parse(copied).body[-1]) == "rate = 0.1"


def test_a_source_without_secrets_is_copied_as_it_is():
    for path in Path(reprotrain.__file__).parents[1].glob("[er][xe]*/**/*.py"):
        if path.name != "credentials.py":
            assert Secrets().hide_in_source(path.read_bytes()) == path.read_bytes(), path


def test_a_secret_is_found_in_options_that_refer_to_themselves():
    (trainer := Toy()).options = options = {"api_key": secrets(1)["typed"], "children": []}
    options["children"].append({"parent": options})
    options["root"] = options
    trainer.fit()
    assert not any(options["api_key"].encode() in each for each in contents("run").values())


def test_a_secret_that_the_loss_reads_still_counts():
    class Locked(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * len(self.password)

    def loss_with(password):
        (trainer := Locked(None)).password = password
        return trainer.fit()["metrics"]["train"]["loss"]

    assert loss_with("open " * 3) > loss_with("shut " * 2)
    assert not any(b"open " * 3 in content for content in contents("runs").values())


class Shuffling(Toy):
    def __init__(self, rows=(), run_dir="run"):
        super().__init__(run_dir)
        self.rows, self.labels = rows, [f"the label {n}" for n in range(99)]

    def train_data(self):
        return [(torch.full((4,), len(row) / 9), torch.ones(1)) for row in self.rows]

    def on_epoch_end(self, model, metrics):
        self.rows.reverse()

    def predict(self, model, inputs):
        return [self.labels[each] for each in inputs]


def test_rows_that_a_resume_needs_are_not_exported_and_none_is_needed_to_predict():
    def make():
        return Shuffling([f"Patient {n:04}, and a diagnosis" for n in range(22)])

    test = make().fit()["metrics"]["test"]
    assert not any(b"Patient " + b"0021" in content for content in contents(export("run")).values())
    assert load("run-export").predict([7]) == ["the label 7"]
    assert load("run", factory=make).evaluate() == test
    with pytest.raises(ReprotrainError, match=r"data, which no run folder holds \(rows\)"):
        fork("run")


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_a_file_is_copied_unless_git_ignores_it():
    write_script()
    Path(".gitignore").write_text("helpers/\n")
    assert "no copy of" in run_script().ok().err and not Path("run/source/helpers").exists()
    subprocess.run("git init -q && git add -f helpers/sizes.py", shell=True, check=True)
    run_script('{"run_dir": "tracked"}').ok()
    assert Path("tracked/source/helpers/sizes.py").exists()


def test_a_dict_of_examples_is_data_too():
    class Keyed(Shuffling):
        def on_epoch_end(self, model, metrics): ...

    Keyed({f"patient_{n}": f"diagnosis {n}" for n in range(22)}).fit()
    assert not any(b"patient_" + b"21" in content for content in contents("run").values())


def test_a_folder_and_an_export_hold_the_files_that_the_page_lists():
    write_script()
    run_script().ok()
    cli("export", "run", "sent").ok()
    rows = re.findall(r"^\| (`.*?`) \|.*\| (yes|no) \|$", PAGE.read_text(), re.M)
    for folder, kinds in ("run", {"yes", "no"}), ("sent", {"yes"}):
        listed = {n for names, kind in rows if kind in kinds for n in re.findall("`(.*?)`", names)}
        files = [path for path in Path(folder).rglob("*") if path.is_file() and path.stat().st_size]
        found = {"source/" if "source" in path.parts else path.name for path in files}
        assert found <= listed and listed - found <= {
            "state.safetensors",
            "config.json",
            "inputs.jsonl",
        }
    point = Path("points.json").read_text().split("], ")[3].encode()
    assert not any(point in content for content in contents("run").values())


@pytest.fixture
def received(monkeypatch):
    """A run of a script that leaves a mark when it is imported, and another user's cache."""
    write_script()
    edit("mine.py", "class Mine", "Path('ran').touch()\n\n\nclass Mine")
    run_script().ok()
    os.remove("ran")
    monkeypatch.setenv("REPROTRAIN_CACHE", str(Path("another cache").absolute()))


@pytest.mark.parametrize("command", ["evaluate", "replay --step=2", "verify", "fork --step=4"])
def test_a_received_runs_code_is_named_and_runs_only_if_trusted(received, command):
    name, *options = command.split()
    refused = cli(name, "run", *options)
    assert refused.code == 2 and "mine.py" in refused.err and "--trust-code" in refused.err
    assert not Path("ran").exists()
    cli(name, "run", *options, "--trust-code").ok()


def test_a_received_run_loads_from_its_folder_alone(received):
    os.remove("mine.py")
    assert "run/source/mine.py" in cli("evaluate", "run").err
    scores = json.loads(cli("evaluate", "run", "--trust-code").ok().out)
    assert scores == result_of("run")["metrics"]["test"]


def test_ones_own_run_runs_nothing_that_was_put_into_its_source():
    write_script()
    run_script().ok()
    Path("mine.py").write_text("open('ran', 'w')\n")
    mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compiled = Path(py_compile.compile("mine.py", invalidation_mode=mode))
    compiled.parent.rename("run/source/__pycache__")
    os.remove("mine.py")
    cli("evaluate", "run").ok()
    edit("run/source/mine.py", "import json", "import json; open('ran', 'w')")
    assert "no whole copy" in cli("evaluate", "run").err and not Path("ran").exists()


def rewrite(folder, change):
    state = json.loads(Path(folder, "state.json").read_text())
    change(state)
    Path(folder, "state.json").write_text(json.dumps(state))
    sums = json.loads(Path(folder, "checksums.json").read_text())
    sums["state.json"] = xxhash.xxh3_128_hexdigest(Path(folder, "state.json").read_bytes())
    Path(folder, "checksums.json").write_text(json.dumps(sums))


def test_only_a_trainer_or_a_config_is_called_and_remote_code_needs_trust():
    Toy().fit()
    address = {"module": "os", "name": "getcwd", "file": None}
    rewrite(export("run", "a"), lambda state: state["trainer"].update(config_class=address))
    with pytest.raises(ReprotrainError, match="no Trainer or Config"):
        load("a", trust_code=True)
    model = {"name": "someone/else", "trust_remote_code": True}
    rewrite(export("run", "b"), lambda state: state["config"].update(model=model))
    with pytest.raises(ReprotrainError, match=r"model\.trust_remote_code"):
        load("b")


def test_a_recipes_run_needs_no_trust(monkeypatch):
    Path("train.csv").write_text("text,label\n" + "so good,good\nso bad,bad\n" * 8)
    settings = "data.train=train.csv data.valid_share=0 model.width=8 model.rows=64 run.dir=run"
    cli("+recipe=textcat", *settings.split(), "trainer.epochs=1", "model.ngrams=50").ok()
    monkeypatch.setenv("REPROTRAIN_CACHE", str(Path("another cache").absolute()))
    Path("in.txt").write_text("so good\n")
    assert load("run").predict_file("in.txt") == [{"row": 1} | load("run").predict(["so good"])[0]]


def test_nothing_of_the_users_is_written_over():
    own = {"requirements.txt": "torch>=2\n", "report.html": "<p>mine"}
    for name, text in own.items():
        Path(name).write_text(text)
    Toy(".").fit()
    with pytest.raises(ReprotrainError, match="no report of ours"):
        report(".")
    assert {name: Path(name).read_text() for name in own} == own
    assert report(".", out="ours.html") == report(".", out="ours.html")
    Path("project/source").mkdir(parents=True)
    with pytest.raises(ReprotrainError, match="holds source"):
        Toy("project").fit()


@pytest.mark.parametrize("name", ["lr 0.1; touch x", "-x $(id) 'a'"])
def test_a_printed_command_can_be_pasted(name):
    shutil.rmtree(Path(name, Toy(name, lr=0.9, epochs=9).fit()["best"]["checkpoint"]))
    with pytest.raises(ReprotrainError) as refusal:
        load(name)
    cli(*shlex.split(str(refusal.value).partition("python -m reprotrain ")[2])).ok()
    assert load("FOLDER").evaluate() == result_of(name)["metrics"]["test"]
