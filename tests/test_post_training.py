"""The DPO and GRPO examples: TRL's losses, an exact sampler, and one result however they run."""

import importlib
import json
import random
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from processes import Child
from toys import fit_until, journal_of, outcome

# What trl_losses.py prints.
TRL_DPO = [0.6931471824645996, 0.5555405616760254, 0.451248437166214]
TRL_GRPO = [-0.02085079625248909, 0.005527779459953308]

PAIRS = [
    {"instruction": "Who has the hat?", "chosen": "Ann", "rejected": "Ann has the hat."},
    {"instruction": "Who has a key?", "input": "Ben has a key.", "chosen": "Ben", "rejected": "a"},
    {"instruction": "Just the name.", "input": "Kim has a cat.", "chosen": "Kim", "rejected": "."},
    {"instruction": "Who has the map?", "input": "", "chosen": "Tom has.", "rejected": "the map"},
    {"instruction": "Who?", "chosen": "Sam", "rejected": "Sam has a boat. Max has a dog."},
]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def example(name):
    sys.dont_write_bytecode = True
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    return importlib.import_module(name)


def seeded(model, scale):
    """Give the trainable matrices values that depend on no library's way to initialise them."""
    draw = np.random.RandomState(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.requires_grad and weight.ndim == 2:
            weight.data.copy_(torch.tensor(draw.normal(0, scale, weight.shape)))
    return model


def save_chat_model(folder):
    """A small Llama with a token for each word of the tasks."""
    grpo = example("grpo")
    words = "<end> <unknown> user assistant has a Who the Just name . ?".split()
    words += grpo.NAMES + grpo.THINGS
    numbers = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unknown>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), eos_token_id=0, **sizes, **heads)
    seeded(transformers.LlamaForCausalLM(config), 0.2).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"))


def build(name, base, run, kind=None, **settings):
    source = example(name)
    if name == "dpo":
        settings["preferences"] = Path("pairs.json")
        settings["preferences"].write_text(json.dumps(PAIRS))
    kind = kind or getattr(source, name.title())
    return kind(run_dir=run, base=base, device="cpu", **source.SETTINGS | settings)


def fixed_answers(prompt, count=16, length=3):
    """Tokens from a prompt's end, which has the names, and the token that ends a turn."""
    draw = random.Random(sum(prompt))
    return torch.tensor([draw.choices(prompt[-32:], k=length) for _ in range(count)])


def losses_of(trainer):
    Child(trainer.fit).ok()
    return [line["loss"] for line in journal_of(trainer.config.run.dir)]


def dpo_losses(base, lr):
    """Of three steps of SGD on the same four pairs."""
    return losses_of(build("dpo", base, "dpo", epochs=3, lr=lr, optimizer={"name": "sgd"}))


def grpo_losses(base, lr):
    """Of both uses of a rollout with fixed questions and answers, under SGD."""

    class Fixed(example("grpo").Grpo):
        def build_model(self):
            return seeded(super().build_model(), 0.02)

        def decode(self, model, prompt, given=None):
            return super().decode(model, prompt, fixed_answers(prompt.tolist()))

        def play(self, model, item):
            return [self.attempt(model, item)]

        def eval_data(self, split):
            return None

        def on_finish(self, model, result):
            pass

    settings = {"epochs": 1, "lr": lr, "optimizer": {"name": "sgd"}, "validation": {}}
    return losses_of(build("grpo", base, "grpo", Fixed, **settings))


def test_dpo_has_trls_losses(base):
    assert dpo_losses(base, 0.1) == pytest.approx(TRL_DPO, abs=1e-5)


def test_grpo_has_trls_losses_at_both_uses(base):
    assert grpo_losses(base, 5.0) == pytest.approx(TRL_GRPO, abs=1e-5)


@pytest.mark.parametrize("shards", [1, 4])
def test_the_sampler_has_the_trainers_log_probabilities(base, shards):
    Child(build("grpo", base, "run", epochs=3, shards=shards, lr=0.01).fit).ok()
    steps = journal_of("run")
    assert [step.get("metrics", {}).get("mismatch") for step in steps] == [0, None] * 3
    assert len({step["weights"] for step in steps}) == 6


def killed_and_resumed(name, base, step, **settings):
    """Kill a run whose last checkpoint is of that step, and finish it on two processes."""
    trainer = build(name, base, "killed", checkpoint_every=1, **settings)
    killed = Child(fit_until, trainer, step + 1).wait()
    assert killed.code == -signal.SIGKILL, killed.err
    said = Child(build(name, base, "killed", procs=2, **settings).fit).ok().err
    assert f"Resuming from step {step}" in said and "processes: 2" in said
    assert "warning" not in said.lower() and "replayed" not in said and "Changed" not in said
    return outcome("killed")


def test_grpo_has_one_result_on_any_processes_and_across_a_kill_between_two_uses(base):
    settings = {"epochs": 3, "lr": 0.01}
    for procs in (1, 2, 3):
        said = Child(build("grpo", base, f"on-{procs}", procs=procs, **settings).fit).ok().err
        assert f"processes: {procs}" in said and "warning" not in said.lower()
    assert outcome("on-1") == outcome("on-2") == outcome("on-3")
    assert killed_and_resumed("grpo", base, 3, **settings) == outcome("on-1")


def test_dpo_learns_and_has_one_result_across_a_kill(base):
    settings = {"epochs": 3, "batch_size": 2, "shards": 2, "lr": 0.01}
    Child(build("dpo", base, "whole", **settings).fit).ok()
    assert killed_and_resumed("dpo", base, 3, **settings) == outcome("whole")
    metrics = outcome("whole")[0]["metrics"]["train"]
    assert metrics["accuracy"] == 1 and metrics["loss"] < 0.5
