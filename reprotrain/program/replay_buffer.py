"""A replay buffer is state that costs a step nothing for its size.

Other state is copied before each shard, compared after it, and digested after each epoch. A buffer
changes only by what is added to it. So it keeps a digest of its additions, and while a shard is
computed, a log by which they can be taken back, and made again in the shards' order.
"""

import random
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ..determinism.digests import digest
from ..errors import ReprotrainError
from ..storage.table import Table
from .registered import Entry


class _Addition(NamedTuple):
    examples: Table | None  # None stands for `clear`, which has replaced the whole table
    seen: int  # this and the rest as before it
    chain: str
    places: list[int]
    replaced: Table


class ReplayBuffer:
    """Holds up to `capacity` examples: the newest, or a "reservoir", a fair sample of all so far.

    Keep it in an attribute of the trainer. Examples are copied in and out, and lie on the CPU.
    """

    def __init__(self, capacity: int, keep: Literal["newest", "reservoir"] = "newest") -> None:
        if not (hasattr(capacity, "__index__") and capacity > 0):
            raise ReprotrainError(
                f"A capacity must be a whole number, 1 or more, not {capacity!r}."
            )
        if keep not in ("newest", "reservoir"):
            raise ReprotrainError(f"A ReplayBuffer keeps 'newest' or 'reservoir', not {keep!r}.")
        self.capacity, self.keep = int(capacity), keep
        self.log: list[_Addition] | None = None  # while a `ForwardState` watches it
        self.seen = 0  # examples that have been offered to it
        self._table, self._chain = Table(), ""

    def __init_subclass__(cls) -> None:
        raise ReprotrainError(
            "A subclass of ReplayBuffer would have state that the buffer's digest does not show. "
            "Keep a plain one, and beside it what you need, such as a tensor of priorities."
        )

    def clear(self) -> None:
        if self.log is not None:
            self.log.append(_Addition(None, self.seen, self._chain, [], self._table))
        self.seen, self._table, self._chain = 0, Table(), ""

    def add(self, example: Any) -> None:
        self.extend([example])

    def extend(self, examples: Iterable[Any] | Table) -> None:
        """Add examples. For those of a batch, pass `zip(inputs, labels)`."""
        if not isinstance(examples, Table):
            examples = Table.of([*examples])
        chosen = {}  # by place in the table, the last example to come there
        for number, count in enumerate(range(self.seen, self.seen + len(examples))):
            takes_a_turn = self.keep == "newest" or count < self.capacity
            place = count % self.capacity if takes_a_turn else random.randrange(count + 1)
            if place < self.capacity:
                chosen[place] = number
        # First, since it fails on the tensors of `vmap`, and EWC then goes another way.
        new, seen = examples.rows([*chosen.values()]), self.seen + len(examples)
        chain = digest([self._chain, seen, str([*chosen]), new.column])
        if self.log is not None:
            taken = [place for place in chosen if place < len(self)]
            replaced = self._table.rows(taken)
            self.log.append(_Addition(examples, self.seen, self._chain, taken, replaced))
        self._table.put([*chosen], new, self.capacity)
        self.seen, self._chain = seen, chain

    def sample(self, count: int) -> Any:
        """Draw so many different examples, or all, as one batch: what `default_collate` gives."""
        if not (len(self) and count > 0):
            raise ReprotrainError(
                f"sample({count}) needs examples, and the ReplayBuffer has {len(self)}. "
                "Test first, as in `if len(self.buffer):`."
            )
        return self.batch(random.sample(range(len(self)), min(count, len(self))))

    def batch(self, indices: Iterable[int]) -> Any:
        """Return these examples as one batch."""
        return self._table.batch([*map(self._place_of, indices)])

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Any:
        return self._table[self._place_of(index)]

    def digest(self) -> str:
        return digest([self.capacity, self.keep, self._chain])

    def state_dict(self) -> dict[str, Any]:
        counts = {"capacity": self.capacity, "keep": self.keep, "seen": self.seen}
        return counts | {"chain": self._chain, "table": self._table.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a buffer's state or, if that was of another capacity or kind, add its examples."""
        table = Table.from_state(state["table"])
        if (state["capacity"], state["keep"]) == (self.capacity, self.keep):
            self.seen, self._chain, self._table = state["seen"], state["chain"], table
            return
        oldest = state["seen"] if state["keep"] == "newest" else 0
        self.clear()
        self.extend(table.rows([(oldest + n) % len(table) for n in range(len(table))]))

    def take_back(self) -> None:
        """Undo the additions in the log."""
        while self.log:
            examples, self.seen, self._chain, places, replaced = self.log.pop()
            self._table = replaced if examples is None else self._table
            self._table.put(places, replaced, self.capacity)
            self._table.size = min(self.seen, self.capacity)

    def _place_of(self, index: int) -> int:
        """Find an example in the table. The newest are counted from the oldest of them."""
        oldest = self.seen if self.keep == "newest" else 0
        return (oldest + range(len(self))[index]) % len(self)


class Additions(Entry):
    """Stands for a buffer among the state that shards change: as the additions in its log."""

    target: ReplayBuffer

    def __init__(self, buffer: ReplayBuffer) -> None:
        super().__init__(buffer, lambda _, shards: [table for added in shards for table in added])

    def read(self) -> list[Table | None]:
        return [addition.examples for addition in self.target.log or ()]

    def write(self, state: list[Table | None]) -> None:
        self.target.take_back()
        for examples in state:
            if examples is None:
                self.target.clear()
            else:
                self.target.extend(examples)
