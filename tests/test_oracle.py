"""Generated programs compute what the plain loop does, or are refused before their first step.

With one shard and the program's own optimizer, the bits are equal. With several shards, our own
optimizer or our clipping, they agree to rounding. `make oracle` runs 1,000 programs.
"""

import collections
import contextlib
import copy
import os
import random
import tempfile
from unittest import mock

import generated
import pytest
import torch
from generated import Generated, Methods, draw_menu
from plain_loop import Plain, plain_loop
from processes import DEVICES, Child

from reprotrain import Config, ReprotrainError
from reprotrain.determinism.flags import fix_cublas_workspace
from reprotrain.state.shard_merge import ForwardState
from reprotrain.state.traces import Traces
from reprotrain.training import building

CASES = int(os.environ.get("ORACLE_CASES", 60))
BLOCK = max(20, CASES // 20)
# What draws, counts or normalises for each call of the loss does so for each shard.
BY_SHARD = "dropout batch_norm collate loss count calls generator iterator global loaded".split()


class ByHand(Methods, Plain):
    """Does by hand what a `Trainer` does unasked."""

    config = Config()

    def build_model(self):
        model = super().build_model().to(torch.get_default_dtype())
        if self.menu["held"] == "reference":
            self.reference.to(torch.get_default_dtype())
        if "loaded" in self.menu["modes"]:
            model.more[-1].train()
        return model

    def look_at(self, model):
        copy.deepcopy(model).eval()


def draw_case(number, device):
    rng = random.Random(f"oracle {number}")
    menu = draw_menu(rng, device) | {"home": "attribute", "scheduler": None}
    shards = rng.choice([1, 1, 2, 3])
    left_out = ["prune", "timer", "cached draw", *(BY_SHARD if shards > 1 else ())]
    for name, chosen in menu.items():
        if isinstance(chosen, list):
            menu[name] = [each for each in chosen if each not in left_out]
        elif chosen in left_out:
            menu[name] = None
    menu["noisy"] = shards == 1
    loop = {"epochs": 3, "clip_norm": rng.choice([None, None, 0.5]), "ema_decay": None}
    # Torch's average also covers frozen weights, and knows no optimizer with modes.
    may_average = menu["optimizer"] != "schedule-free" and not {"thaw"} & {*menu["declared"]}
    if may_average and "group" not in menu["undeclared"] and rng.random() < 0.3:
        loop["ema_decay"] = 0.8
    place = {"shards": shards, "procs": rng.choice([1, 1, shards])}
    if device != "cpu":
        place["procs"] = 1
    return menu, loop, place, rng.choice([torch.float32, torch.float32, torch.float64])


def compare(menu, loop, place, dtype):
    """Return how closely the two agree."""
    torch.set_default_dtype(dtype)
    generated.CALLS["loss"] = 0
    expected = list(plain_loop(by_hand := ByHand(menu, 0.5), **loop))
    generated.CALLS["loss"] = 0
    trainer = Generated(menu, 0.5, run_dir="run", eval_batch_size=3, **loop | place)
    if menu["moved"] == "queue" and place["shards"] > 1:  # no other program may be refused
        with pytest.raises(ReprotrainError, match="merge="):
            trainer.fit()
        assert trainer.step == 0
        return "refused"
    epochs = list(trainer)
    is_exact = place["shards"] == 1 and menu["optimizer"] and not loop["clip_norm"]
    slack = 0 if is_exact else {torch.float32: 2e-4, torch.float64: 1e-7}[dtype]
    scores = [score for score, _ in expected]
    found = [epoch.metrics["valid/loss"] for epoch in epochs]
    assert found == pytest.approx(scores, rel=slack, abs=slack)
    for epoch, (_, model) in zip(epochs, expected, strict=True):
        ours, theirs = epoch.model().state_dict(), model.state_dict()
        torch.testing.assert_close(ours, theirs, rtol=slack, atol=slack)
    if trainer.criterion:
        ours, theirs = trainer.criterion.state_dict(), by_hand.criterion.state_dict()
        torch.testing.assert_close(ours, theirs, rtol=slack, atol=slack)
    best = trainer.fit()["best"]["epoch"]
    assert scores[best - 1] == pytest.approx(min(scores), rel=slack, abs=slack)
    return "bit for bit" if is_exact else "to rounding"


def compare_all(numbers, device="cpu"):
    if device != "cpu":  # so that the plain loop, which goes first, has the same kernels
        fix_cublas_workspace()
        torch.cuda.init()
        torch.use_deterministic_algorithms(True)
    outcomes, failures = collections.Counter(), []
    for number in numbers:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                outcomes[compare(*draw_case(number, device))] += 1
            except (Exception, pytest.fail.Exception) as error:
                failures.append(f"Case {number}: {draw_case(number, device)}\n{error!r}")
    print(dict(outcomes))
    assert not failures, "\n\n".join(failures)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first", range(0, CASES, BLOCK))
def test_a_generated_program_agrees_with_the_plain_loop_or_is_refused_at_once(first, device):
    print(Child(compare_all, range(first, min(first + BLOCK, CASES)), device).wait(600).ok().out)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (building, "start_training", torch.nn.Module.train),  # undoes a layer's eval mode
        (Traces, "put_back", lambda self, keeps_results=False: None),
        (ForwardState, "forgets", lambda self, name, compute: False),  # refuses a moving average
    ],
)
def test_the_oracle_notices_a_planted_fault(owner, name, fault):
    def with_the_fault():
        with mock.patch.object(owner, name, fault):
            for number in range(40):
                compare_all([number])

    failed = Child(with_the_fault).wait()
    assert failed.code and "AssertionError: Case" in failed.err
