"""The table of parts lists all that a checkpoint holds.

A resume drifts when something is saved and not loaded, or the other way round. Here saving,
loading, the fingerprint and `export` all walk this one table. To save something new, write a `Part`
and add it. Unless its `Layout` says otherwise it is in the fingerprint. All parts' notes share one
namespace.
"""

from ..continual.consolidation import Consolidation
from ..data.saved_orders import SavedOrders
from ..data.stream_place import StreamPass
from ..state.attributes import Attributes
from ..state.averaging import Average
from ..state.core_parts import (
    Assets,
    Buffers,
    Generators,
    OptimizerState,
    Registered,
    SavedProgress,
    Scaler,
    Schedule,
    Weights,
)
from ..state.state import Part

# In the order of loading. A registered module may be within the model, whose own values come last.
PARTS: list[type[Part]] = [
    Generators,
    Registered,
    Weights,
    Buffers,
    OptimizerState,
    Schedule,
    Scaler,
    Consolidation,
    Average,
    SavedProgress,
    SavedOrders,
    StreamPass,
    Attributes,
    Assets,
]
