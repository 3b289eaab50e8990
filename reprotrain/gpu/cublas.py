"""The size of cuBLAS's workspace, which decides its kernels and so a GPU's bits.

It comes from a variable that torch reads once, at the first matrix product. So unlike the other
flags it cannot be set for a while. We set it if there is time, and record what is in force.
"""

import functools
import os

import torch

_VARIABLE, _USUAL = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
CURE = (
    f"The program has used the GPU before it created a trainer. Set {_VARIABLE}={_USUAL} before "
    "Python starts, or create the trainer first."
)


@functools.cache
def fix_workspace() -> str:
    """Return what to record."""
    is_late = _VARIABLE not in os.environ and torch.cuda.is_initialized()
    value = os.environ.setdefault(_VARIABLE, _USUAL)
    return f"{value}, set after CUDA had started" if is_late else value
