"""CUDA's rules on which devices an operator's arguments may be on, and where its result goes."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor

from . import driver
from .driver import CPU, TORCH_DEVICES, UNDECIDED
from .tags import read_tag, tensors_in

# (operator, its positional arguments, all its tensors, those that it writes) -> the result's device
Rule = Callable[[Any, Sequence[Any], Sequence[Tensor], Sequence[Tensor]], int]

# Elementwise operators take a 0-dim CPU tensor as a number. These do not.
_REFUSE_CPU_SCALARS = {
    *("cat", "stack", "equal", "take", "put", "masked_select", "masked_scatter"),
    *("index_select", "index_add", "index_copy", "index_reduce", "embedding"),
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("addmm", "addmv", "addbmm", "baddbmm", "nll_loss_forward", "binary_cross_entropy"),
}
_FOLLOW_FIRST_ARGUMENT = {
    *("_ctc_loss", "_ctc_loss_backward", "is_same_size", "is_set_to", "resize_as"),
    *("_has_same_storage_numel", "_new_zeros_with_same_feature_meta"),
}
_INDEXING = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}


def rule_for(name: str) -> Rule:
    name = name.rstrip("_")
    if name in _REFUSE_CPU_SCALARS:
        return _same_device
    if name in _FOLLOW_FIRST_ARGUMENT:
        return _first_argument
    if name in _INDEXING:
        return _indexing
    if name in ("fill", "masked_fill", "index_fill"):
        return _filling
    if name in ("copy", "_foreach_copy"):
        return _copy
    if name == "_pack_padded_sequence":
        return _lengths_on_cpu
    return _same_device_or_cpu_scalar


def _same_device(operator: Any, args: Any, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    return _same_device_or_cpu_scalar(operator, args, tensors, tensors)


def _same_device_or_cpu_scalar(
    operator: Any, args: Any, tensors: Sequence[Tensor], written: Sequence[Tensor]
) -> int:
    common = UNDECIDED
    any_undecided = not tensors
    for tensor in tensors:
        device = read_tag(tensor)
        if device == UNDECIDED:
            any_undecided = True
        elif device != common:
            if device == CPU and tensor.dim() == 0 and not any(tensor is other for other in written):
                continue
            if common != UNDECIDED:
                raise driver.mismatch(common, device, operator)
            common = device
    return CPU if common == UNDECIDED and not any_undecided else common


def _first_argument(operator: Any, args: Any, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    return read_tag(tensors[0])


def _copy(operator: Any, args: Any, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    target, source = read_tag(tensors[0]), read_tag(tensors[1])
    is_cpu_scalar = source == CPU and tensors[1].dim() == 0
    return source if target == UNDECIDED and not is_cpu_scalar else target


def _filling(operator: Any, args: Any, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    """The value to write comes last, and may be on any device if it is 0-dim."""
    if len(tensors) > 1 and tensors[-1].dim() == 0:
        tensors = tensors[:-1]
    return _same_device_or_cpu_scalar(operator, args, tensors, tensors[:1])


def _indexing(operator: Any, args: Any, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    indexed, indices, *values = args
    device = _filling(operator, args, tensors_in([indexed, values]), written)
    for index_device in map(read_tag, tensors_in(indices)):
        if device != UNDECIDED and index_device not in (CPU, UNDECIDED, device):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({TORCH_DEVICES[device]})"
            )
    return device


def _lengths_on_cpu(operator: Any, args: Any, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    data, lengths = map(read_tag, tensors)
    if lengths >= 0:
        raise RuntimeError(
            "'lengths' argument should be a 1D CPU int64 tensor, "
            f"but got 1D {TORCH_DEVICES[lengths]} Long tensor"
        )
    return data
