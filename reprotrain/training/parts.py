"""The table of parts lists all that a checkpoint holds.

A resume drifts when something is saved and not loaded, or the other way round. Here saving,
loading, the fingerprint and `export` all walk this one table. To save something new, write a `Part`
and add it. Unless its `Layout` says otherwise it is in the fingerprint. All parts' notes share one
namespace.
"""

from ..continual.consolidation import Consolidation
from ..data.batches import SavedOrders
from ..data.rounds import Round
from ..data.stream_place import StreamPass
from ..state import core_parts as core
from ..state.attributes import Attributes
from ..state.averaging import Average, OptimizersAverage
from ..state.cached_calls import CachedCalls
from ..state.state import Part

# In the order of loading. A registered module may be within the model, whose own values come last.
PARTS: list[type[Part]] = [
    core.Generators,  # the RNG states, for readers of the format
    core.Registered,  # what the user has passed to `self.register`
    core.ReplayBuffers,  # the examples in those among them that are a `ReplayBuffer`
    core.Weights,  # the model's `state_dict`
    core.Buffers,  # what that leaves out, and which parameters are frozen
    core.OptimizerState,
    core.Schedule,
    core.Scaler,  # fp16's loss scale
    Consolidation,  # EWC's Fisher information and weights, for each finished task
    Average,  # the moving average of the weights
    OptimizersAverage,  # or else a schedule-free optimizer's
    core.SavedProgress,  # the counters, the epoch's running means and the best validation
    SavedOrders,  # the batches that the epoch has left
    Round,  # the examples that the model has made for this epoch
    StreamPass,  # the place in a stream
    CachedCalls,  # what the user's cached functions have been asked
    Attributes,  # whatever else training has changed in the trainer, the model or the data
    core.Assets,  # what `prepare` returned, such as a vocabulary
]
