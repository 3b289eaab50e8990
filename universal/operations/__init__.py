"""These are torch's operations in universal arithmetic. Importing a module registers its own."""

from . import (  # noqa: F401
    activations,
    convolution,
    elementwise,
    layers,
    linear,
    losses,
    norms,
    optimizers,
    ordering,
    pooling,
    random,
    recurrent,
    reductions,
    scattering,
)
from .copying import EXACT_OPERATIONS
from .table import COMPOSITES, KERNELS

__all__ = ["COMPOSITES", "EXACT_OPERATIONS", "KERNELS"]
