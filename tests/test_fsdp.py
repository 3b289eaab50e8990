"""A run with `run.fsdp` has the plain run's bits, or is refused before its first step."""

import contextlib
import gc
import json
import os
import signal
import weakref
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from crash_campaign import campaign
from processes import Child, cli
from safetensors.torch import load_file
from sliced_programs import (
    KEPT,
    REFUSED,
    TASKS,
    WIDTH,
    WORDS,
    Blocks,
    Decaying,
    Network,
    Rewinding,
    RollingBack,
    Swapping,
)
from test_processes import launched
from tiny_models import FAMILIES, pretrained, save_model
from tiny_recipes import RECIPES, tiny
from torch import nn
from toys import as_if_long, fit_until, journal_of, rank, result_of, sliced_outcome, stored_tensors

import reprotrain
from reprotrain import ReprotrainError, slices
from reprotrain.processes.group import Group
from reprotrain.run.session import driving
from reprotrain.slices.units import Unit
from reprotrain.storage import files, slice_files
from reprotrain.training.loop_events import Stepped

SLICED = {"fsdp": True, "procs": 3}


def fit(program, run="run", **settings):
    return Child(lambda: program(run, **settings).fit()).ok()


@pytest.mark.parametrize("name", KEPT)
def test_a_program_killed_on_three_processes_and_finished_on_two_has_the_plain_bits(name):
    program, settings = KEPT[name]
    settings = settings | {"checkpoint_every": 2}
    fit(program, "plain", **settings)
    first = Child(lambda: fit_until(program(procs=3, fsdp=True, **settings), 3)).wait()
    assert first.code == -signal.SIGKILL, first.err
    said = fit(program, procs=2, fsdp=True, **settings).err
    assert "Resuming from step 2" in said and "all shards" not in said
    assert sliced_outcome("run") == sliced_outcome("plain")


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_keep_the_bits_is_refused_by_name_before_the_first_step(message):
    program, settings = REFUSED[message]

    def train():
        with pytest.raises(ReprotrainError, match=message):
            program(procs=2, fsdp=True, **settings).fit()

    Child(train).ok()
    assert not Path("run/journal.jsonl").exists() or journal_of("run") == []


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_has_the_plain_bits(name):
    cli(*tiny(name), "run.dir=plain").ok()
    cli(*tiny(name), "run.dir=run", "run.procs=3", "run.fsdp=true").ok()
    assert sliced_outcome("run") == sliced_outcome("plain")


@pytest.mark.parametrize("name", ["transformer_lm", "textcat"])
@pytest.mark.parametrize("more", [[], ["model.lora_rank=2", "checkpoint.frozen=once"]])
def test_a_pretrained_model_has_the_plain_bits_sample_and_export(name, more):
    command = [*pretrained(name, save_model(Path("base").absolute(), FAMILIES[name])), *more]
    plain = cli(*command, "run.dir=plain").ok().err
    sliced = cli(*command, "run.dir=run", "run.procs=4", "run.fsdp=true").ok().err
    assert sliced_outcome("run") == sliced_outcome("plain")
    assert (
        len({said.partition("A sample")[2].partition("python")[0] for said in (plain, sliced)}) == 1
    )
    assert "slices all parameters." in sliced or "word_embeddings" in sliced  # a sparse table
    for run in ("run", "plain"):
        cli("export", run, "--out", f"{run}-export", "--format", "huggingface").ok()
    assert (
        len({Path(f"{run}-export/model.safetensors").read_bytes() for run in ("run", "plain")}) == 1
    )


def test_a_run_goes_on_with_the_setting_on_and_off_and_with_a_launcher():
    settings = {"checkpoint_every": 1, "epochs": 3, "ema_decay": 0.5}
    fit(Blocks, "plain", **settings)
    for step, place in (3, {"procs": 2}), (5, SLICED | {"procs": 4}), (7, {}):
        child = Child(fit_until, Blocks(**settings | place), step, signal.SIGTERM).wait()
        assert child.code == 128 + signal.SIGTERM, child.err
        as_if_long()
    for child in launched(lambda rank: Blocks(fsdp=True, **settings).fit()):
        child.ok()
    assert sliced_outcome("run") == sliced_outcome("plain")


def test_each_process_writes_its_own_rows_and_torch_alone_can_read_them(tmp_path):
    fit(Blocks, "plain")
    fit(Blocks, **SLICED)
    folder = Path("run", result_of("run")["checkpoint"])
    wanted = load_file(Path("plain", result_of("plain")["checkpoint"], "model.safetensors"))
    for number, rows in enumerate(wanted["table.weight"].chunk(3)):
        own = load_file(folder / f"model-1-process-{number}.safetensors")
        assert torch.equal(own["table.weight"], rows)
    found = {name: torch.empty_like(tensor) for name, tensor in wanted.items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_every_command_reads_a_sliced_runs_checkpoints():
    settings = TASKS | {"epochs": 2, "ema_decay": 0.5}
    fit(Blocks, "plain", **settings)
    fit(Blocks, **settings | SLICED)

    def use():
        found = {}
        for run, place in ("plain", {}), ("run", SLICED):
            export = reprotrain.export(run)
            assert not any("process" in file.name for file in export.iterdir())
            forked = reprotrain.fork(run, 9, lr=0.001, run_dir=f"{run}-fork")
            tuned = Blocks(f"{run}-tuned", init_from=run, ewc_lambda=1.0, **place).fit()
            found[run] = [
                [reprotrain.load(each).evaluate("test") for each in (run, export)],
                reprotrain.replay(run, 11).record,
                [forked["fingerprint"], tuned["fingerprint"]],
            ]
        assert found["run"] == found["plain"]
        assert reprotrain.verify("run")

    Child(use).wait(400).ok()


def test_a_users_loop_gets_whole_models_and_on_finish_may_save_one():
    class Saving(Blocks):
        def on_finish(self, model, result):
            self.kept = model.state_dict()
            torch.save(self.kept, f"{result['run_dir']}.pt")
            safetensors.torch.save_model(model, "model.safetensors")
            torch.save(model, "model.pt")
            assert type(torch.load("model.pt", weights_only=False).head.bias) is nn.Parameter
            exported = reprotrain.export(result["run_dir"])
            print(reprotrain.load(exported, factory=lambda: Saving(ema_decay=0.5)).evaluate("test"))

    def loop(run, place):
        trainer = Saving(run, ema_decay=0.5, **place)
        print([e.model().table.weight.sum().item() for e in trainer.iter_train(initial=True)])
        assert trainer.kept["head.bias"].isfinite().all()

    assert Child(loop, "run", SLICED).ok().out == Child(loop, "plain", {}).ok().out
    torch.testing.assert_close(torch.load("run.pt"), torch.load("plain.pt"), rtol=0, atol=0)


def test_the_units_follow_a_rule_and_another_choice_changes_no_bit():
    class OneUnit(Blocks):
        def fsdp_units(self, model):
            return [model.blocks, model.blocks[1].key]

    model = Network()
    assert [*slices.default_units(model)] == [model.table, model.head, *model.blocks]
    fit(Blocks, "plain")
    fit(OneUnit, **SLICED)
    assert sliced_outcome("run") == sliced_outcome("plain")


def test_a_hook_on_several_gradients_is_called():
    class Watching(Blocks):
        def build_optimizer(self, model):
            def note(gradients):
                self.log("product", torch.mul(*gradients).sum())

            torch.autograd.graph.register_multi_grad_hook([b.gain for b in model.blocks[::2]], note)
            return super().build_optimizer(model)

    fit(Watching, "plain")
    fit(Watching, **SLICED)
    assert "product" in Path("run/journal.jsonl").read_text()
    assert sliced_outcome("run") == sliced_outcome("plain")


def test_a_weight_is_whole_only_while_what_its_data_was_set_to_may_be_read():
    class Counting(Rewinding):
        def update(self, model, optimizer):
            super().update(model, optimizer)
            if mesh := slices.current():
                held = [p for p in model.parameters() if p.dim() and mesh.has_whole(p)]
                assert len(held) == 1 and held[0] is model.head.bias

    fit(Counting, "plain")
    fit(Counting, **SLICED)
    assert sliced_outcome("run") == sliced_outcome("plain")


@pytest.mark.parametrize(("program", "most"), [(Decaying, 0), (RollingBack, 0), (Swapping, 3)])
def test_wholes_do_not_pile_up_after_checkpoints_or_new_arrays(program, most):
    class Counting(program):
        def update(self, model, optimizer):
            super().update(model, optimizer)
            gc.collect()
            slices.current().drop_unviewed()
            assert len(slices.current()._wholes) <= most

    fit(Counting, **SLICED, epochs=3, checkpoint_every=1)


def test_an_earlier_tasks_model_is_freed_and_no_process_asks_for_it():
    class Forgetting(Blocks):
        def on_step_end(self, model, metrics):
            if rank() == 1:
                gc.collect()

    def train():
        models, counts = weakref.WeakSet(), set()
        gc.disable()
        with driving(Forgetting(**SLICED | TASKS | {"tasks": ["a", "b", "c"]})) as driver:
            for event in driver.all_events():
                models.add(driver.state.model.blocks[0])
                counts |= {len(models)} if isinstance(event, Stepped) else set()
        assert counts == {1}

    Child(train).ok()


def test_an_error_in_one_process_ends_all_and_a_lone_reader_is_refused():
    class Failing(Blocks):
        def hidden(self, model, x):
            x = model.blocks[0](x)
            assert not (self.step == 2 and rank() == 1), "only here"
            return model.blocks[1](x)

    class Lone(Blocks):
        def on_step_end(self, model, metrics):
            if rank() == 0:
                print(model.head.bias.sum())

    assert "only here" in Child(Failing(**SLICED).fit).wait(60).err
    assert "only some processes read" in Child(Lone("lone", **SLICED).fit).wait(60).err


def test_processes_that_read_weights_in_other_orders_are_refused():
    class Unordered(Blocks):
        def on_step_end(self, model, metrics):
            for block in model.blocks[:: -1 if rank() else 1]:
                block.key.weight.data.div_(block.key.weight.norm())

    assert "only some processes read blocks.0.key" in Child(Unordered(**SLICED).fit).wait(60).err


def test_an_error_within_an_exchange_ends_the_run_though_it_is_caught(monkeypatch):
    class Catching(Blocks):
        def eval_step(self, model, batch):
            failing = mock.patch.object(Unit, "packed", side_effect=MemoryError("no room"))
            with failing if rank() else contextlib.nullcontext(), contextlib.suppress(MemoryError):
                return super().eval_step(model, batch)

    monkeypatch.setenv("REPROTRAIN_PATIENCE", "10")
    child = Child(Catching(fsdp=True, procs=2).fit).wait(60)
    assert child.code != 0 and "no room" in child.err


def test_no_checkpoint_is_committed_whose_slices_process_0_cannot_see():
    def train():
        write = slice_files.write_slices
        slice_files.write_slices = lambda path, held: write(
            Path(path.name) if rank() else path, held
        )
        files.wait_until_seen.__defaults__ = (1,)
        Blocks(**SLICED).fit()

    assert "All hosts must share run.dir" in Child(train).wait(60).err
    assert not [*Path("run/checkpoints").iterdir()]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_kill_while_a_process_writes_its_slices_loses_nothing(victim):
    def train():
        write = slice_files.write_slices

        def dying(path, tensors):
            if "00000004" in str(path) and "optimizer" in path.name and rank() == victim:
                os.kill(os.getpid(), signal.SIGKILL)
            return write(path, tensors)

        slice_files.write_slices = dying
        Blocks(checkpoint_every=1, **SLICED).fit()

    fit(Blocks, "plain")
    assert Child(train).wait().code != 0
    assert "Resuming from step 3" in fit(Blocks, fsdp=True, procs=4).err
    assert sliced_outcome("run") == sliced_outcome("plain")


def test_a_damaged_slice_is_noticed_and_the_checkpoint_before_is_used():
    fit(Blocks, "plain")
    assert Child(fit_until, Blocks(checkpoint_every=1, **SLICED), 6).wait().code == -signal.SIGKILL
    file = Path("run/checkpoints/step-00000005/optimizer-1-process-2.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert "Resuming from step 4" in fit(Blocks, **SLICED).err
    assert sliced_outcome("run") == sliced_outcome("plain")


def test_kills_at_random_moments_lose_nothing():
    assert campaign(4, ["transformer_lm"], is_sliced=True).total() == 4


def test_checkpoints_share_the_slices_of_frozen_weights_across_starts():
    class Frozen(Blocks):
        def build_model(self):
            model = Network()
            model.blocks.requires_grad_(False)
            return model

    fit(Frozen, "plain")
    for epochs in (1, 2):
        fit(Frozen, **SLICED, epochs=epochs, **{"checkpoint.frozen": "once"})
    states = [json.loads(p.read_text()) for p in Path("run").glob("checkpoints/*/state.json")]
    first, second = ([f for f in each["slices"]["model"] if "frozen" in f] for each in states)
    assert len(first) == 3 and first == second
    assert stored_tensors("run") == stored_tensors("plain")


def test_a_step_sends_what_the_manuals_formula_says():
    """Here no rows are padded, nothing is tied, and each process has two shards."""
    procs, rounds, size = 2, 2, 4 * 3 * (WIDTH * WIDTH + WIDTH)

    class Counting(Blocks):
        def build_model(self):
            return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))

        def loss(self, model, batch):
            return model(nn.functional.one_hot(batch % WIDTH, WIDTH).float()).square().mean()

    def train():
        sent, transfer = [], Group.transfer
        Group.transfer = lambda g, sends, to: (sent.extend(sends), transfer(g, sends, to))
        trainer, totals = Counting(shards=procs * rounds, procs=procs, fsdp=True), []
        trainer.listen(lambda event: totals.append((type(event), sum(t.nbytes for t, _ in sent))))
        trainer.fit()
        steps = [total for kind, total in totals if kind is reprotrain.events.Stepped]
        assert steps[1] - steps[0] == (3 * rounds + 1) * size * (procs - 1) / procs

    Child(train).ok()


def test_no_process_holds_the_weights_as_it_builds_nor_them_and_their_gradient_later():
    layers, width = 32, 1024  # of 4 MB each

    def megabytes(key):
        return int(Path("/proc/self/status").read_text().split(key)[1].split()[1]) / 1024

    class Large(Blocks):
        def build_model(self):
            model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
            return model.apply(lambda m: [nn.init.normal_(p, 0, 0.03) for p in m.parameters(False)])

        def loss(self, model, batch):
            return model(nn.functional.one_hot(batch[:, 0], width).float()).square().mean()

        def eval_data(self, split):
            return torch.randint(WORDS, (4, 1))

        def on_epoch_start(self, model):
            if rank() == 0:
                Path("built").write_text(str(megabytes("VmHWM")))

    def train(steps):
        settings = {"optimizer.name": "sgd", "shards": 4, "batch_size": 4, "procs": 4, "fsdp": True}
        Blocks(f"idle-{steps}", max_steps=1, **settings).fit()  # which loads all of the code
        idle = megabytes("VmRSS")
        Large(max_steps=steps, **settings).fit()
        built, peak = float(Path("built").read_text()) - idle, megabytes("VmHWM") - idle
        assert built < 0.75 * 4 * layers and peak < 0.75 * 2 * 4 * layers, (built, peak)

    for steps in (1, 2):
        Child(train, steps).ok()
