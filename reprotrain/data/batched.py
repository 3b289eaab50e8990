"""A user's `DataLoader` is taken apart: its data set, its sampler and its `collate_fn`.

The loader itself is never iterated, since its draws follow its workers and it cannot be entered in
the middle. Its parts are called as our own would be, each under its key.
"""

from collections.abc import Iterable, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate


class Batched:
    """Holds an indexed data set, with the order and the collation that its loader had."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.batch_sampler: Any = loader.batch_sampler
        self.collate_fn = None if loader.collate_fn is default_collate else loader.collate_fn

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    @property
    def sampler(self) -> Any:
        return getattr(self.batch_sampler, "sampler", None)

    @property
    def indices(self) -> Sequence[int]:
        """The examples that it takes, which a `SubsetRandomSampler` limits."""
        own = self.sampler if isinstance(self.sampler, Sequence) else range(len(self))
        return getattr(self.sampler, "indices", own)

    @property
    def has_a_fixed_length(self) -> bool:
        samplers = self.batch_sampler, self.sampler
        return isinstance(samplers[0], Sized) and not any(hasattr(s, "set_epoch") for s in samplers)

    def batches(self, data_pass: int = 1) -> Iterable[Sequence[int]]:
        """Return one pass's batches. A sampler's own generator is seeded from the call's key."""
        for sampler in (self.batch_sampler, self.sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(data_pass - 1)
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(int(torch.randint(1 << 62, ())))
        return list(self.batch_sampler)
