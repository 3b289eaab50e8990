"""`model=pretrained`, and the export for `transformers`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from processes import Child, cli
from reprotrain.recipes.layers.products import QuickProducts
from safetensors.torch import load_file
from tiny_models import FAMILIES, LIMIT, pretrained, save_model
from toys import Toy, fit_until, outcome, result_of

import reprotrain
from reprotrain import ReprotrainError, kernels
from reprotrain.cli.compose import compose


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {family: save_model(root / family, family) for family in {*FAMILIES.values()}}


@pytest.fixture
def trainer(models):
    def make(recipe, *overrides, run="run", folder=None):
        usual = pretrained(recipe, folder or models[FAMILIES[recipe]])
        return compose([*usual, *([f"run.dir={run}"] if run else []), *overrides]).trainer()

    return make


ADAPTERS = ["model.lora_rank=2", "model.lora_dropout=0.1", "optimizer.lr=0.05"]


@pytest.mark.parametrize(
    ("recipe", "more"),
    [*((name, []) for name in FAMILIES), ("textcat", ADAPTERS), ("transformer_lm", ADAPTERS)],
)
def test_a_killed_fine_tune_ends_with_the_same_bits_on_other_processes(
    recipe, more, trainer, capfd
):
    trainer(recipe, *more, run="reference").fit()
    first = trainer(recipe, *more, "checkpoint.every_steps=1", "run.workers=1")
    assert Child(fit_until, first, 5).wait().code == -signal.SIGKILL
    said = Child(trainer(recipe, *more, "run.procs=2").fit).ok().err
    assert "eval mode" not in capfd.readouterr().err
    assert "Resuming from step 4" in said and "Changed" not in said and "replayed" not in said
    assert outcome("run") == outcome("reference")
    assert reprotrain.replay("run", 5).record["step"] == 5


def exported(trainer, recipe, *more):
    trainer(recipe, *more).fit()
    return reprotrain.load("run"), str(reprotrain.export("run", "hf", format="huggingface"))


@pytest.mark.parametrize("more", [[], [*ADAPTERS, "trainer.ema_decay=0.5"]])
def test_a_classifiers_export_gives_its_scores_in_a_pipeline(more, trainer):
    ours, folder = exported(trainer, "textcat", *more)
    texts = ["the common word.", "more " * 100]
    theirs = transformers.pipeline("text-classification", folder, top_k=None, truncation=True)
    for mine, scores in zip(ours.predict(texts), theirs(texts), strict=True):
        assert {s["label"]: s["score"] for s in scores} == pytest.approx(mine["scores"], abs=1e-5)
    assert not any("lora" in name for name in load_file("hf/model.safetensors"))


def test_a_taggers_export_gives_each_words_tag_on_its_first_piece(trainer):
    ours, folder = exported(trainer, "tagger", *ADAPTERS)
    [mine] = ours.predict(["Zorblax sees the Quuxville ."])
    text = " ".join(mine["tokens"])
    pieces = transformers.pipeline("token-classification", folder, ignore_labels=[])(text)
    firsts = [next(p for p in pieces if p["end"] >= text.index(word)) for word in mine["tokens"]]
    assert len(pieces) > len(firsts) and [piece["entity"] for piece in firsts] == mine["tags"]


def test_a_rankers_export_gives_its_scores(trainer):
    ours, folder = exported(trainer, "ranker")
    documents = ["common topic1 word2 " * 30, "more", "word3 topic2"]
    [mine] = ours.predict([{"query": "topic1", "documents": documents}])
    theirs = transformers.pipeline("text-classification", folder, function_to_apply="none")
    pairs = [{"text": "topic1", "text_pair": document} for document in documents]
    scores = [each["score"] for each in theirs(pairs, truncation=True)]
    assert scores == pytest.approx(mine["scores"], abs=1e-5)


def test_a_language_models_export_continues_a_text_alike(trainer):
    ours, folder = exported(trainer, "transformer_lm", *ADAPTERS, "generation.temperature=0")
    theirs = transformers.pipeline("text-generation", folder)
    [output] = theirs("Then the", do_sample=False, max_new_tokens=8)
    assert ours.predict(["Then the"]) == [output["generated_text"]] != ["Then the"]
    assert reprotrain.load("run", generation={"tokens": 3 * LIMIT}).predict(["the " * LIMIT])


def test_an_export_has_the_start_token_of_training_whatever_its_tokenizers_class(trainer, models):
    shutil.copytree(models["gpt2"], "base")
    core = json.loads(Path("base/tokenizer.json").read_text())["model"]
    merges, ends = [*map(tuple, core["merges"])], {"pad_token": "<|endoftext|>"}
    transformers.GPTNeoXTokenizer(core["vocab"], merges, **ends).save_pretrained("base")
    trainer("transformer_lm", "trainer.max_steps=1", folder="base").fit()
    folder = reprotrain.export("run", format="huggingface")
    ours, base = (transformers.AutoTokenizer.from_pretrained(each) for each in (folder, "base"))
    assert ours("Then the").input_ids == [base.bos_token_id, *base("Then the").input_ids]


def test_a_language_models_loss_is_that_of_transformers(trainer):
    ours, _ = exported(trainer, "transformer_lm")
    data = ours.trainer.eval_data("train")
    pieces = [data[int(data.lengths.argmin())], data[int(data.lengths.argmax())]]
    rows = [torch.tensor(ours.trainer._words.models_ids[piece.ids])[None] for piece in pieces]
    each = [ours.model(row, labels=row).loss * (row.numel() - 1) for row in rows]
    batch = ours.trainer.collate(pieces)
    assert rows[0].numel() < rows[1].numel() == LIMIT
    torch.testing.assert_close(ours.trainer.loss(ours.model, batch), sum(each) / batch.targets)


def test_the_quick_products_give_torchs_values_and_gradients(models, monkeypatch):
    monkeypatch.setattr(kernels, "_SMALL", 0)
    for family in "bert", "gpt2":
        model = transformers.AutoModelForTokenClassification.from_pretrained(models[family])
        inputs, found = {"input_ids": torch.randint(5, 50, (3, 7))}, []
        with QuickProducts():
            quick = model(**inputs).logits
        for logits in model(**inputs).logits, quick:
            found.append([logits, torch.autograd.grad(logits.square().sum(), model.parameters())])
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_the_weights_are_the_identity_and_their_place_is_not(trainer, models, capsys):
    first = trainer("textcat", run=None).fit()
    shutil.copytree(models["bert"], "moved")
    capsys.readouterr()
    assert trainer("textcat", run=None, folder="moved").fit() == first
    said = capsys.readouterr().err
    assert "epoch" not in said and "only some" not in said
    save_model("moved", "bert", seed=1)
    assert trainer("textcat", run=None, folder="moved").fit() != first
    assert len([*Path("runs").iterdir()]) == 2


def test_a_run_predicts_and_exports_without_its_base_model(trainer, models):
    shutil.copytree(models["bert"], "base")
    trainer("textcat", *ADAPTERS, folder="base").fit()
    before = reprotrain.load("run").predict(["word"])
    shutil.rmtree("base")
    reprotrain.export("run", "small")
    assert cli("export", "run", "hf", "--format", "huggingface").ok().out == "hf\n"
    shutil.rmtree("run")
    assert reprotrain.load("small").predict(["word"]) == before


def test_a_name_is_resolved_offline_and_its_revision_is_recorded(models, monkeypatch):
    repository, revision = Path("hub/models--someone--tiny").absolute(), "a" * 40
    shutil.copytree(models["bert"], repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)

    def train(name):
        import huggingface_hub.constants as hub

        hub.HF_HUB_OFFLINE, hub.HF_HUB_CACHE = True, str(repository.parent)
        from reprotrain.cli.main import main

        return main([*pretrained("textcat", name), "run.dir=run"])

    Child(train, "someone/tiny").ok()
    assert revision in cli("inspect", "run").ok().out
    save_model(repository / "snapshots" / ("b" * 40), "bert", seed=1)
    (repository / "refs/main").write_text("b" * 40)  # as after a push, and any other download
    assert "nothing was trained" in Child(train, "someone/tiny").ok().err
    assert "epoch" not in Child(train, models["bert"]).ok().err
    wrong = Child(train, "someone/tinny").wait()
    assert wrong.code == 2 and "'someone/tinny' is not a folder" in wrong.err


def test_pickles_and_remote_code_need_asking_for(trainer, models):
    shutil.copytree(models["bert"], "pickled")
    torch.save(load_file("pickled/model.safetensors"), "pickled/pytorch_model.bin")
    Path("pickled/model.safetensors").unlink()
    with pytest.raises(ReprotrainError, match=r"model\.allow_pickle=true"):
        trainer("textcat", folder="pickled").fit()
    allowed = trainer("textcat", "model.allow_pickle=true", folder="pickled").fit()
    assert allowed["fingerprint"] == trainer("textcat", run="safe").fit()["fingerprint"]

    shutil.copytree(models["bert"], "coded")
    config = json.loads(Path("coded/config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    Path("coded/config.json").write_text(json.dumps(config))
    Path("coded/own.py").write_text("open('ran', 'w')")
    with pytest.raises(ReprotrainError, match=r"model\.trust_remote_code=true"):
        trainer("textcat", run="other", folder="coded").fit()
    assert not Path("ran").exists()


@pytest.mark.parametrize("recipe", FAMILIES)
def test_max_len_is_held_to_the_models_limit_and_to_the_policy(recipe, trainer):
    with pytest.raises(ReprotrainError, match=f"more than the {LIMIT} tokens"):
        trainer(recipe, f"model.max_len={LIMIT + 1}").fit()
    with pytest.raises(ReprotrainError, match=r"model\.max_len=6 leaves room"):
        trainer(recipe, "model.max_len=6", "data.overflow=error").fit()
    result = trainer(recipe, "model.max_len=6", "data.overflow=truncate").fit()
    assert result["data"]["train"]["truncated"] > 0


def test_windows_keep_every_word_and_its_tag(trainer):
    def words(*overrides):
        made = trainer("tagger", "data.overflow=window", *overrides, run=f"run{len(overrides)}")
        made.fit()
        data = made.train_data()
        assert all(len(data[n].firsts) == len(data[n].tags) for n in range(len(data)))
        return [pair for n in range(len(data)) for pair in zip(*data[n][:2], strict=True)]

    assert words("model.max_len=5") == words()
    [output] = reprotrain.load("run1").predict([["a", "\u200b", "x" * 200, "b"] * 5])
    assert len(output["tags"]) == 20


def test_a_later_task_adds_labels_under_ewc(trainer):
    usual = [
        "trainer.tasks=[a,b]",
        "trainer.epochs=1",
        "trainer.ewc_lambda=1",
        "trainer.ewc_examples=4",
    ]
    for task, labels in ("a", "xy"), ("b", "yz"):
        rows = [f"word {'more ' * n},{labels[n % 2]}" for n in range(30)]
        Path(f"{task}.csv").write_text("\n".join(["text,label", *rows]))
    trainer("textcat", *usual, "data.train={task}.csv").fit()
    assert result_of("run")["metrics"]["train"]["ewc"] > 0
    assert [*reprotrain.load("run").predict(["word"])[0]["scores"]] == ["x", "y", "z"]


def test_what_cannot_work_says_what_to_type(trainer, models, monkeypatch):
    with pytest.raises(ReprotrainError, match="needs a causal model"):
        trainer("transformer_lm", folder=models["roberta"]).fit()
    with pytest.raises(ReprotrainError, match=r"model\.lora_targets"):
        trainer("textcat", "model.lora_rank=2", "model.lora_targets=[nowhere]").fit()
    with pytest.raises(ReprotrainError, match=r"need model\.lora_rank"):
        trainer("textcat", "model.lora_alpha=4")
    trainer("textcat", *ADAPTERS, "trainer.max_steps=1", run="parent").fit()
    with pytest.raises(ReprotrainError, match=r"model\.lora_alpha\. Set the same"):
        trainer("textcat", *ADAPTERS, "model.lora_alpha=9", "trainer.init_from=parent").fit()
    with pytest.raises(ReprotrainError, match=r"as in model\.name="):
        compose(["+recipe=textcat", "model=pretrained"]).trainer().fit()
    with pytest.raises(ReprotrainError, match="is for the recipes textcat"):
        compose(["+recipe=nmt_brnn", "model=pretrained"])
    Toy("toy").fit()
    with pytest.raises(ReprotrainError, match="returns a Sequential"):
        reprotrain.export("toy", format="huggingface")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ReprotrainError, match="pip install transformers peft"):
        trainer("textcat").fit()


def test_a_users_own_choice_called_pretrained_is_still_theirs():
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/pretrained.yaml").write_text("# @package _global_\nmodel: {width: 12}")
    job = compose(["+recipe=textcat", "model=pretrained"], [Path("conf").absolute()])
    assert job.config.model.width == 12 and isinstance(job.trainer().config.model.rows, int)


def test_a_users_choice_of_data_keeps_its_settings_and_ours_only_the_data():
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/mine.yaml").write_text("# @package _global_\nmodel: {max_len: 64}")
    usual, folders = ["+recipe=transformer_lm", "model=pretrained"], [Path("conf").absolute()]
    assert compose([*usual, "data=mine"], folders).config.model.max_len == 64
    ours = compose([*usual, "data=tinyshakespeare"], folders).config
    assert (ours.data.document, ours.model.max_len, ours.trainer.max_steps) == (
        "stream",
        None,
        None,
    )


@pytest.mark.parametrize("tied", ["lm_head", "wte"])
def test_an_export_has_an_adapter_on_a_tied_layer_and_the_bases_end_tokens(tied, trainer, models):
    shutil.copytree(models["gpt2"], "base")
    transformers.GenerationConfig(eos_token_id=[0, 7]).save_pretrained("base")
    trainer("transformer_lm", *ADAPTERS, f"model.lora_targets=[{tied}]", folder="base").fit()
    folder, ids = reprotrain.export("run", format="huggingface"), torch.arange(5, 15)[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = reprotrain.load("run").model(ids).logits
    torch.testing.assert_close(theirs(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert theirs.generation_config.eos_token_id == [0, 7]


def test_a_model_that_generates_is_the_same_program_under_another_hash_seed(trainer, models):
    first = trainer("transformer_lm", "checkpoint.every_steps=1")
    assert Child(fit_until, first, 5).wait().code == -signal.SIGKILL
    settings = [*pretrained("transformer_lm", models["gpt2"]), "checkpoint.every_steps=1"]
    done = subprocess.run(
        [sys.executable, "-m", "reprotrain", *settings, "run.dir=run"],
        env=os.environ | {"PYTHONHASHSEED": "random"},  # a forked child would share ours
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Resuming from step 4" in done.stderr, done.stderr
    assert "_hash" not in done.stderr and "replayed" not in done.stderr, done.stderr
