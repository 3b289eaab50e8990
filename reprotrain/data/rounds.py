"""A *round* is the examples that the model has made for one epoch. They are state.

After one step the weights that made them are gone, so a resume cannot make them again. Trainers
that do not save them play a new round there, and become another run.
"""

from collections.abc import Sequence
from typing import Any

from ..errors import ReprotrainError
from ..program.replay_buffer import ReplayBuffer
from ..program.user_calls import Counters
from ..state.state import Part, State
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Encoded, Layout
from ..storage.table import Table
from .batches import BatchSource, Order, Orders, SavedOrders
from .datasets import Data
from .loader import InColumns
from .rollouts import Rollouts


class Round(Part):
    name = "round"
    layout = Layout(own_file=True, immutable=True)

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.examples = Table()  # which stays empty if they go into a buffer
        self.size = 0  # of the epoch's data

    def read(self, state: State) -> Encoded | None:
        stored = {"examples": self.examples.state(), "size": self.size}
        return Encoded.of(stored, self.name) if self.size else None

    def load(self, state: State, checkpoint: Checkpoint) -> None:
        if checkpoint.has(self.name):
            stored = checkpoint.part(self.name)
            self.examples, self.size = Table.from_state(stored["examples"]), stored["size"]

    def begin(self, state: State, tables: Sequence[Table], into: ReplayBuffer | None) -> None:
        """Make the items' examples the data of the epoch that has just begun."""
        progress, total = state.progress, sum(map(len, tables))
        for table in tables:
            first = len(self.examples)
            self.examples.put([*range(first, first + len(table))], table, total)
        if into is not None:
            with state.calling("into", progress.epoch):
                into.extend(self.examples)
            self.examples, total = Table(), len(into)
        self.size = total
        # No pass goes on into other data, even if epochs have a fixed number of steps.
        state.part(SavedOrders).forget()
        if progress.cursor:
            progress.data_pass, progress.cursor = progress.data_pass + 1, 0


def training_examples(state: State, data: Data) -> Any:
    """Return the task's training data or, if that is `Rollouts`, the epoch's."""
    found = data.get(state.progress.task, "train")
    if not isinstance(found, Rollouts):
        return found
    made = state.part(Round)
    if found.into is not None and len(found.into) < made.size:
        raise ReprotrainError("The epoch's data has been cleared. Clear it in on_epoch_start.")
    return InColumns(made.examples if found.into is None else found.into, made.size)


class RoundSource(BatchSource):
    """Hands out a round's batches. Its several passes count as one, since they are one epoch."""

    def __init__(self, state: State, data: Data, orders: Orders) -> None:
        super().__init__(state.trainer, state.progress, training_examples(state, data), orders)
        self.rollouts: Rollouts = data.get(state.progress.task, "train")
        self.has_fixed_examples = self.rollouts.into is None

    def _ask(self, counters: Counters, data_pass: int) -> Order:
        passes, ask = self.rollouts.passes, super()._ask
        orders = [ask(counters, (data_pass - 1) * passes + 1 + n) for n in range(passes)]
        return orders[0] if passes == 1 else [batch for order in orders for batch in order]
