"""The manifest of a message: a line for each tensor or array, from which the receiver allocates it.

A line reads `device grad tie order description`, the last two as lists with commas.
Training loops send the same layouts at every step, so both directions are cached.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from compmodel import limits
from compmodel.wire.buffers.dtypes import DType
from compmodel.wire.buffers.placeholders import describe_buffer, read_buffer

UNTIED = -1
LEAF, IN_GRAPH = 1, 2
"""The `grad` of a tensor that requires grad: it arrives as a leaf, or gradients flow back to its sender."""
# The three caches hold about 5 MiB when they are full.
_CACHED_LINES, _CACHED_MANIFESTS = 2048, 64
_SHORT_BYTES = 4 * limits.KIB


class Entry(NamedTuple):
    """One buffer of a message."""

    dtype: DType
    shape: tuple[int, ...]
    device: str
    """The kind of device that it left, such as `cuda`."""
    grad: int
    tie: int
    """The earlier buffer whose memory this one shares, or `UNTIED`."""
    order: tuple[int, ...]
    """Its dimensions from the outermost in memory, or `()` for row-major."""
    nbytes: int
    """What travels, which is nothing for a tied or meta tensor."""
    like: torch.Tensor | None
    """For an ordinary host tensor, one of its shape with no memory: `empty_like` is torch's quickest allocator."""


@lru_cache(_CACHED_LINES)
def write_line(
    dtype: DType, shape: Sequence[int], device: str, grad: int, tie: int, order: tuple[int, ...]
) -> tuple[bytes, int]:
    """A buffer's line, and the number of bytes that travel for it."""
    lists = (",".join(map(str, cells)) for cells in (order, describe_buffer(dtype, shape)))
    line = " ".join((device, str(int(grad)), str(tie), *lists)).encode()
    # Read back, so that the sender refuses what a receiver would.
    return line, read_line(line).nbytes


@lru_cache(_CACHED_LINES)
def read_line(line: bytes) -> Entry:
    """The inverse of `write_line`. Raises `ValueError` for a damaged line."""
    device, kind_of_grad, tied_to, dimensions, description = line.decode().split(" ")
    dtype, shape = read_buffer(list(map(int, description.split(","))))
    order = tuple(map(int, dimensions.split(","))) if dimensions else ()
    grad, tie = int(kind_of_grad), int(tied_to)
    if order and sorted(order) != list(range(len(shape))):
        raise ValueError(f"{order} is no order of {len(shape)} dimensions")
    if grad and not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
        raise ValueError(f"{dtype} cannot require grad")
    nbytes = math.prod(shape) * dtype.itemsize if tie == UNTIED and device != "meta" else 0
    like = None
    if isinstance(dtype, torch.dtype) and device == "cpu" and 0 < nbytes < limits.MIB and not (order or grad):
        like = _one_element(dtype).expand(shape)
    return Entry(dtype, shape, device, grad, tie, order, nbytes, like)


@cache
def _one_element(dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty((), dtype=dtype, device="cpu")


def read_manifest(manifest: bytes) -> tuple[Sequence[Entry], int]:
    """Every entry of a manifest, and the bytes that travel for them all."""
    return (_read_short if len(manifest) < _SHORT_BYTES else _read)(manifest)


def _read(manifest: bytes) -> tuple[Sequence[Entry], int]:
    entries = tuple(map(read_line, manifest.splitlines()))
    return entries, sum([entry.nbytes for entry in entries])


_read_short = lru_cache(_CACHED_MANIFESTS)(_read)
