"""The work that every contender does. It needs torch alone, so the peers can import it."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

STEPS, WARM_UP, BATCH = 2000, 200, 32
DATA_SETS = "Subset", "TensorDataset"
OUTPUT_TOKENS = 14  # of each translation in the search benchmark; Multi30k's mean is about 13
stamps: list[float] = []


def small_model() -> nn.Module:
    """39,754 parameters."""
    layers = [nn.Linear(64, 192), nn.ReLU(), nn.Linear(192, 128), nn.ReLU(), nn.Linear(128, 20)]
    return nn.Sequential(*layers)


def large_model() -> nn.Module:
    """400 MB, with AdamW's two moments."""
    return nn.Sequential(nn.Linear(64, 2048), *(nn.Linear(2048, 2048) for _ in range(8)))


def examples(count: int = STEPS * BATCH, kind: str = "Subset") -> Any:
    """A Subset is read one by one, as most data sets are. For the other we have quicker paths."""
    tensors = TensorDataset(torch.randn(count, 64), torch.randint(20, (count,)))
    return Subset(tensors, range(count)) if kind == "Subset" else tensors


def optimizer(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, 1e-3, fused=True)


def loss(model: nn.Module, batch: Any) -> Tensor:
    stamps.append(time.perf_counter())
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def seconds_a_step() -> float:
    return (stamps[-1] - stamps[WARM_UP]) / (len(stamps) - 1 - WARM_UP)


def seconds_for(run: Callable[[], object]) -> float:
    optimizer(small_model().parameters())  # torch imports its compiler with the first one
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def answer(contenders: Mapping[str, Any]) -> None:
    """Run the contender that the command line names, and print its result as the last line."""
    torch.set_num_threads(1)
    print("\n" + json.dumps(contenders[sys.argv[1]](*sys.argv[2:])))
