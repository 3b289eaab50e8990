"""Products as a large step computes them."""

import torch

from reprotrain.config import TrainerConfig
from reprotrain.determinism import products
from reprotrain.determinism.flags import deterministic_mode


def on_cores(cores, function, *arguments):
    before = torch.get_num_threads()
    torch.set_num_threads(cores)
    try:
        with deterministic_mode(TrainerConfig(), torch.device("cpu")), products.in_pieces(10**9, 1):
            return function(*arguments)
    finally:
        torch.set_num_threads(before)


def operands_of(shape, layout="nn", dtype=torch.float32):
    """A "t" in the layout makes that operand a transposed view."""
    rows, depth, columns = shape
    generator = torch.Generator().manual_seed(rows * depth + columns)
    pair = (torch.randn(s, dtype=dtype, generator=generator) for s in (shape[:2], shape[1:]))
    return [t.T.contiguous().T if way == "t" else t for t, way in zip(pair, layout, strict=True)]
