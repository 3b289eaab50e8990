"""Torch's operations in universal arithmetic. Importing a module enters its own in the table."""

from . import (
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

__all__ = ["AS_THEY_ARE", "COMPOSITES", "GROUPS", "KERNELS"]

GROUPS = [  # in the order of the list in the docs
    *(linear, convolution, pooling, recurrent, layers, norms, activations, losses, optimizers),
    *(elementwise, reductions, ordering, scattering, random),
]
