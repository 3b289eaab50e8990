"""Which source gives a task its batches."""

from .data import Data
from .orders import SavedOrders
from .source import BatchSource, Source
from .state import State
from .stream import Stream
from .stream_source import StreamSource


def source_of(state: State, data: Data, keeps_orders: bool = True) -> Source:
    """A caller that only looks ahead keeps no orders: training may ask under another state."""
    if isinstance(stream := data.get(state.progress.task, "train"), Stream):
        return StreamSource(state, data, stream)
    orders = state.part(SavedOrders).orders
    return BatchSource(
        state.trainer, state.progress, data, orders if keeps_orders else dict(orders)
    )
