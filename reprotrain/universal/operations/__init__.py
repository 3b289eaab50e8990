"""Torch's operations in universal arithmetic. Importing a module enters its own in the table."""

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
from .copying import AS_THEY_ARE
from .table import COMPOSITES, KERNELS

__all__ = ["AS_THEY_ARE", "COMPOSITES", "KERNELS"]
