"""The work that every contender does. It needs torch alone, so the peers can import it."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

STEPS, WARM_UP, BATCH = 2000, 200, 32
WIDE_STEPS, WIDE_WARM_UP, WIDE_BATCH = 150, 20, 256
DATA_SETS = "TensorDataset", "Dataset"
OUTPUT_TOKENS = 14  # of each translation in the search benchmark; Multi30k's mean is about 13
stamps: list[float] = []


def small_model() -> nn.Module:
    """39,754 parameters."""
    layers = [nn.Linear(64, 192), nn.ReLU(), nn.Linear(192, 128), nn.ReLU(), nn.Linear(128, 20)]
    return nn.Sequential(*layers)


def wide_model() -> nn.Module:
    """1.9M parameters."""
    layers = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(1024, 20))


def wide_examples() -> TensorDataset:
    count = WIDE_STEPS * WIDE_BATCH
    return TensorDataset(torch.randn(count, 784), torch.randint(20, (count,)))


def large_model() -> nn.Module:
    """400 MB, with AdamW's two moments."""
    return nn.Sequential(nn.Linear(64, 2048), *(nn.Linear(2048, 2048) for _ in range(8)))


class OneByOne(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


def examples(count: int = STEPS * BATCH, kind: str = "Dataset") -> Any:
    """Most data sets are read one by one. Of a TensorDataset, both sides fetch a batch at once."""
    tensors = torch.randn(count, 64), torch.randint(20, (count,))
    return OneByOne(*tensors) if kind == "Dataset" else TensorDataset(*tensors)


def optimizer(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, 1e-3, fused=True)


def loss(model: nn.Module, batch: Any) -> Tensor:
    stamps.append(time.perf_counter())
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def seconds_a_step(warm_up: int = WARM_UP) -> float:
    return (stamps[-1] - stamps[warm_up]) / (len(stamps) - 1 - warm_up)


def seconds_for(run: Callable[[], object]) -> float:
    optimizer(small_model().parameters())  # torch imports its compiler with the first one
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def answer(contenders: Mapping[str, Any]) -> None:
    """Run the contender that the command line names, and print its result as the last line."""
    torch.set_num_threads(1)
    print("\n" + json.dumps(contenders[sys.argv[1]](*sys.argv[2:])))
