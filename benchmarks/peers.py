"""Plain PyTorch and the other frameworks. This runs in their own environment."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from . import work


def _loader(count: int = work.STEPS * work.BATCH, kind: str = "Dataset") -> DataLoader[Any]:
    data = work.examples(count, kind)
    if kind == "TensorDataset":
        return _by_one_lookup(data, work.BATCH)
    return DataLoader(data, work.BATCH, shuffle=True)


def _by_one_lookup(data: Any, size: int) -> DataLoader[Any]:
    """Fetch a whole batch at once, as we do."""
    return DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), size, False))


def _stepper(
    model: nn.Module, build: Callable[[Any], torch.optim.Optimizer] = work.optimizer
) -> tuple[Callable[[Any], Any], torch.optim.Optimizer]:
    optimizer = build(model.parameters())

    def step(batch: Any) -> Any:
        optimizer.zero_grad()
        loss = work.loss(model, batch)
        loss.backward()
        optimizer.step()
        return loss

    return step, optimizer


def _lightning(model: nn.Module, count: int, *plugins: Any) -> Any:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Any:
            return work.loss(self.model, batch)

        def configure_optimizers(self) -> Any:
            return work.optimizer(self.parameters())

    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True, plugins=[*plugins])
    trainer.fit(Module(), _loader(count))
    return trainer


def _hugging_face(model: nn.Module, count: int) -> Any:
    import transformers

    class Trainer(transformers.Trainer):  # type: ignore[misc]
        def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            return work.loss(model, inputs["batch"])

    arguments = transformers.TrainingArguments(
        "hf",
        num_train_epochs=1,
        per_device_train_batch_size=work.BATCH,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        max_grad_norm=0,
        logging_nan_inf_filter=False,
    )
    trainer = Trainer(
        model,
        arguments,
        lambda rows: {"batch": torch.utils.data.default_collate(rows)},
        work.examples(count),
        optimizers=(work.optimizer(model.parameters()), None),
    )
    trainer.train()
    return trainer


def step(name: str) -> float:
    if name in ("Lightning", "Hugging Face"):
        (_lightning if name == "Lightning" else _hugging_face)(
            work.small_model(), work.STEPS * work.BATCH
        )
        return work.seconds_a_step()
    update, _ = _stepper(work.small_model())
    if name == "Ignite":
        from ignite.engine import Engine

        Engine(lambda _, batch: update(batch)).run(_loader())
    else:
        for batch in _loader():
            update(batch)
    return work.seconds_a_step()


def whole_run(kind: str) -> float:
    def run() -> None:
        update, _ = _stepper(work.small_model(), torch.optim.AdamW)
        for batch in _loader(kind=kind):
            update(batch)

    return work.seconds_for(run)


def wide_step(threads: str) -> float:
    torch.set_num_threads(int(threads))
    update, _ = _stepper(work.wide_model())
    for batch in _by_one_lookup(work.wide_examples(), work.WIDE_BATCH):
        update(batch)
    return work.seconds_a_step(work.WIDE_WARM_UP)


def save(name: str) -> float:
    """The median time for which a save holds its caller."""
    model = work.large_model()
    call: Callable[[int], Any]
    if name == "Lightning":
        from lightning.pytorch.plugins import AsyncCheckpointIO

        trainer = _lightning(model, work.BATCH, writer := AsyncCheckpointIO())
        call = lambda number: trainer.save_checkpoint(f"{number}.ckpt")  # noqa: E731
    elif name == "Hugging Face":
        trainer = _hugging_face(model, work.BATCH)
        call = lambda number: trainer._save_checkpoint(model, None)  # noqa: E731
    else:
        from torch.distributed.checkpoint.state_dict_saver import async_save

        update, optimizer = _stepper(model)
        update(next(iter(_loader(work.BATCH))))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        call = {
            "torch.save": lambda number: torch.save(state, f"{number}.pt"),
            "dcp.async_save": lambda number: async_save(
                state, checkpoint_id=str(number), no_dist=True
            ),
        }[name]
    times = []
    for number in range(3):
        start, pending = time.perf_counter(), call(number)
        times.append(time.perf_counter() - start)
        if isinstance(pending, Future):
            pending.result()
        elif name == "Lightning":
            writer.teardown()  # which waits for the write
    return statistics.median(times)


if __name__ == "__main__":
    work.answer({"step": step, "whole_run": whole_run, "wide_step": wide_step, "save": save})
