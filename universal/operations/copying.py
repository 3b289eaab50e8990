"""Operations that do no arithmetic, or only exact arithmetic, stay torch's own."""

from typing import Any

import torch
from torch import Tensor

from .table import kernel

_VIEWS = """
    _conj _neg_view _reshape_alias _unsafe_view alias as_strided detach diagonal expand lift_fresh
    permute select slice split split_with_sizes squeeze t transpose unbind unfold unsafe_split
    unsafe_split_with_sizes unsqueeze view view_as_complex view_as_real
"""
_MAKING = """
    _efficientzerotensor empty empty_like empty_permuted empty_strided eye fill full full_like
    new_empty new_empty_strided new_full new_ones new_zeros ones ones_like resize resize_as
    scalar_tensor set zero zeros zeros_like
"""
_MOVING = """
    _conj_physical _pack_padded_sequence _pin_memory _unsafe_index as_strided_scatter cat
    channel_shuffle clone complex conj_physical constant_pad_nd diag_embed diagonal_backward
    diagonal_copy diagonal_scatter embedding flip gather im2col index index_copy index_fill
    index_select lift_fresh_copy masked_fill masked_scatter masked_scatter_backward masked_select
    pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d repeat
    replication_pad1d replication_pad2d replication_pad3d roll rot90 select_backward select_scatter
    slice_backward slice_scatter stack take tril triu where
"""
_EXACT = """
    _assert_async _is_all_true _is_any_true _local_scalar_dense all allclose any bucketize
    count_nonzero eq equal ge gt hardtanh_backward is_pinned is_same_size isin isinf isnan isneginf
    isposinf le logical_and logical_not logical_or logical_xor lt nan_to_num ne neg nonzero
    record_stream searchsorted threshold threshold_backward
"""
_SPARSE = """
    _coalesced _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims
    _sparse_coo_tensor_with_dims_and_tensors _to_sparse _values copy_sparse_to_sparse dense_dim
    indices is_coalesced sparse_dim values
"""
_OTHERS = """
    c10d._allgather_base c10d.allgather c10d.alltoall_base c10d.barrier c10d.broadcast c10d.recv
    c10d.send prim.device prim.layout profiler._record_function_enter_new
    profiler._record_function_exit
"""
EXACT_OPERATIONS = frozenset((_VIEWS + _MAKING + _MOVING + _EXACT + _SPARSE + _OTHERS).split())


def _is_defined(x: Tensor, dtype: torch.dtype) -> bool:
    """Tell whether a conversion is the same on all processors."""
    if not x.dtype.is_floating_point or x.is_meta or dtype.is_complex or dtype is torch.bool:
        return True
    return dtype.is_floating_point and (x.dtype is not torch.float64 or dtype.itemsize >= 4)


def _before_conversion(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Make a conversion well defined. As an integer, NaN is 0 and what is too large is clamped."""
    if dtype.is_floating_point:
        return x.float()  # some go to 16 bits in one rounding, and others in two
    limits, wide = torch.iinfo(dtype), x.double().nan_to_num(0)
    low, high = limits.min if dtype.is_signed else -(2**31), min(limits.max, 2**63 - 1024)
    return wide.clamp_(low, high).long()


@kernel(
    "_to_copy",
    is_exact=lambda x, dtype=None, **_: _is_defined(x, dtype or x.dtype),
    takes=Tensor.is_floating_point,
)
def converted(x: Tensor, dtype: torch.dtype, device: Any = None, **_: Any) -> Tensor:
    return _before_conversion(x, dtype).to(device or x.device, dtype)


@kernel(
    "copy_",
    is_exact=lambda target, x, *_: not isinstance(x, Tensor) or _is_defined(x, target.dtype),
    takes=Tensor.is_floating_point,
)
def _copy(target: Tensor, x: Tensor, non_blocking: bool = False) -> Tensor:
    return target.copy_(_before_conversion(x, target.dtype))
