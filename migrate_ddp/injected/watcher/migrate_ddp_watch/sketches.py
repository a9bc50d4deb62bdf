"""A few numbers that stand for a tensor of any size."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import torch
from torch import Tensor

# A prime, so that the rows of a matrix do not line up with it.
_WIDTH = 61
_BLOCK = _WIDTH * 2**14


def _values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


@functools.lru_cache(maxsize=256)
def signs(count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    with torch.inference_mode(False):
        return torch.randint(2, (count,), generator=generator, device="cpu", dtype=torch.int8) * 2 - 1


def precision(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() or tensor.is_complex() else 0.0


def sketch(tensor: Tensor) -> dict[str, Any]:
    """A random projection. It is linear, and keeps lengths and distances on average."""
    total = torch.zeros(_WIDTH, dtype=torch.float64, device="cpu")
    values = _values(tensor)
    for index, block in enumerate(values.split(_BLOCK)):
        padded = torch.nn.functional.pad(block.to("cpu", torch.float64), (0, -len(block) % _WIDTH))
        rows = padded.view(len(padded) // _WIDTH, _WIDTH)
        total += signs(len(rows), index).double() @ rows
    return {"shape": list(tensor.shape), "eps": precision(tensor), "values": total.tolist()[: len(values)]}


def totals(tensor: Tensor) -> list[float]:
    """Figures that add up over the chunks of a batch, however it was cut."""
    values = _values(tensor).to("cpu", torch.float64)
    return [len(values), values.abs().sum().item(), values.square().sum().item()]


def is_readable(tensor: Any) -> bool:
    return (
        isinstance(tensor, Tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def tensors_in(value: Any) -> Iterator[Tensor]:
    if is_readable(value):
        yield value
    elif hasattr(type(value), "is_shard"):  # one rank's rows, from the support file
        yield value.rows if value.whole is None else value.whole
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
