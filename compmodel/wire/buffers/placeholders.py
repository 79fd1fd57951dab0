"""Descriptions from which a receiver allocates a value before it arrives.

A description is a list of integers. Its first cell is the kind of value, which is also the first byte of a message.
A tensor goes on with `ndim, *shape, len(name), *name`, where `name` is the UTF-8 of its dtype's name.
"""

import math
import numbers
from collections.abc import Sequence
from pathlib import Path, PurePath

import torch

from compmodel import limits
from compmodel.wire.buffers.dtypes import DType, dtype_name, dtype_named
from compmodel.wire.buffers.memory import allocate

TENSOR, NUMBER, TEXT, PATH = range(4)


def describe_buffer(dtype: DType, shape: Sequence[int]) -> list[int]:
    """The description of a tensor or array."""
    name = dtype_name(dtype).encode()
    return [TENSOR, len(shape), *shape, len(name), *name]


def read_buffer(cells: Sequence[int]) -> tuple[DType, tuple[int, ...]]:
    """The dtype and shape in a tensor's description. Padding may follow it."""
    ndim = cells[1] if len(cells) > 2 and cells[0] == TENSOR else -1
    if not 0 <= ndim <= min(limits.MAX_DIMENSIONS, len(cells) - 3):
        raise ValueError("a tensor's description is cut short, or has too many dimensions")
    shape, name_length = tuple(cells[2 : 2 + ndim]), cells[2 + ndim]
    dtype = dtype_named(bytes(cells[3 + ndim : 3 + ndim + name_length]).decode())
    check_size(dtype, shape)
    return dtype, shape


def check_size(dtype: DType, shape: Sequence[int]) -> None:
    """Raise `ValueError` for a tensor that no rank should try to allocate."""
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * dtype.itemsize > limits.MAX_BUFFER_BYTES:
        raise ValueError(f"shape {tuple(shape)} is negative, or past the limit of {limits.MAX_BUFFER_BYTES} bytes")


def describe(value: object) -> list[int]:
    """The description of a tensor, number, string or path, and an empty one for anything else."""
    if isinstance(value, torch.Tensor):
        return describe_buffer(value.dtype, value.shape)
    kinds = ((numbers.Number, NUMBER), (str, TEXT), (PurePath, PATH))
    return [code for kind, code in kinds if isinstance(value, kind)]


def placeholder(cells: Sequence[int], device: torch.device) -> object:
    """An empty value of the described kind."""
    kind = cells[0] if cells else None
    if kind == TENSOR:
        return allocate(*read_buffer(cells), device)
    if kind not in (NUMBER, TEXT, PATH):
        raise RuntimeError(f"Internal error: unhandled dtype {kind} in a placeholder description")
    return {NUMBER: 0.0, TEXT: "", PATH: Path("")}[kind]
