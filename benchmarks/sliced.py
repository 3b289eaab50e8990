"""A transformer of 44M parameters: plain, with run.fsdp, and under torch's own FSDP2."""

import math
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from reprotrain import Trainer
from reprotrain.processes.channel import Transfer
from reprotrain.processes.group import Group
from reprotrain.run.session import driving
from reprotrain.training.loop_events import Stepped

from . import work

WORDS, LAYERS, WIDTH, SHARDS, ROWS, TOKENS, STEPS = 4001, 24, 384, 4, 2, 64, 5


class Network(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(WORDS, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True) for _ in range(LAYERS)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x, mask = self.table(tokens), nn.Transformer.generate_square_subsequent_mask(TOKENS)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.linear(x, self.table.weight) / self.table.embedding_dim


def _loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])


def _texts(count: int) -> Tensor:
    return torch.randint(WORDS, (count, TOKENS + 1))


class Large(Trainer):
    """The first epoch is the best, so the final test loads it beside the live state."""

    def __init__(self, width: int = WIDTH, **settings: Any) -> None:
        usual: dict[str, Any] = {
            "shards": SHARDS,
            "batch_size": SHARDS * ROWS,
            "eval_batch_size": ROWS,
        }
        super().__init__(clip_norm=1.0, quiet=True, **usual | settings)
        self.width = width

    def build_model(self) -> nn.Module:
        return Network(self.width)

    def train_data(self) -> Tensor:
        return _texts(STEPS * SHARDS * ROWS)

    def eval_data(self, split: str) -> Tensor:
        return _texts(SHARDS * ROWS)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return _loss(model, batch)

    def derived_metrics(self, metrics: Any) -> dict[str, float]:
        return {"error": self.epoch}


def _peak() -> int:
    """The largest of this process and those that it has waited for."""
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return 1024 * max(resource.getrusage(each).ru_maxrss for each in whose)


def _step_seconds(ends: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def ours(width: str, procs: str, folder: str, epochs: str) -> list[float]:
    """Train and test. Return the peak, a step's seconds and bytes, and the first epoch's peak."""
    sent, transfer, ends, totals, peaks = [0], Group.transfer, [], [], []

    def counting(group: Group, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        sent[0] += sum(tensor.nbytes for tensor, _ in sends)
        transfer(group, sends, receives)

    Group.transfer = counting  # type: ignore[method-assign, assignment]
    settings = {"procs": int(procs), "epochs": int(epochs), "validation.metric": "error"}
    with driving(Large(int(width), run_dir=folder, fsdp=True, **settings)) as driver:
        for event in driver.all_events():
            if isinstance(event, Stepped):
                ends.append(time.perf_counter())
                totals.append(sent[0])
                peaks.append(_peak())
        driver.finish()
    return [_peak(), _step_seconds(ends[-STEPS + 1 :]), totals[-1] - totals[-2], peaks[STEPS - 1]]


def formulas(procs: str) -> list[float]:
    """What docs/fsdp.md says of a step's memory, the final test's, and a step's traffic."""
    model, saved, size = Network(WIDTH), list[Tensor](), int(procs)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: Tensor()):
        _loss(model, _texts(ROWS))
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    activations = sum(sizes[at] for at in sizes.keys() - {p.data_ptr() for p in model.parameters()})
    weights, unit = (sum(p.nbytes for p in each.parameters()) for each in (model, model.blocks[0]))
    rounds = math.ceil(SHARDS / size)
    step = (4 + math.log2(rounds)) * weights / size + 3 * unit + activations
    return [step, 8 * weights / size, (3 * rounds + 1) * weights * (size - 1) / size]


def stock(width: str, procs: str) -> list[float]:
    """Only the steps: it saves, validates and tests nothing. Return the peak, and the seconds."""
    size, children = int(procs), []
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(1, size):
            if not (pid := os.fork()):
                _stock_steps(int(width), rank, size, folder)
                os._exit(0)
            children.append(pid)
        seconds = _stock_steps(int(width), 0, size, folder)
        for pid in children:
            os.waitpid(pid, 0)
    return [_peak(), seconds]


def _stock_steps(width: int, rank: int, size: int, folder: str) -> float:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    mesh, ends = init_device_mesh("cpu", (size,)), []
    with torch.device("meta"):
        model = Network(width)
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().normal_(0, 0.02)  # type: ignore[attr-defined]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(STEPS):
        for _ in range(math.ceil(SHARDS / size)):
            _loss(model, _texts(ROWS)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    dist.destroy_process_group()
    return _step_seconds(ends)


if __name__ == "__main__":
    work.answer(globals())
