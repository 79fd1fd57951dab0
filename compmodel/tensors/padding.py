"""Padding: one tensor or array out to a shape, or a whole batch at once.

Shapes and positions are worked out in numpy, so that a device is never waited for.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compmodel.wire.buffers.dtypes import WIDE_UNSIGNED

type Integers = np.ndarray[Any, np.dtype[np.int64]]


def pad_to(array: Any, shape: Sequence[int], value: Any, side: str = "right") -> Any:
    """`array` in `shape`, with `value` on one `side` of it in each dimension. Gradients flow."""
    if tuple(array.shape) == tuple(shape):
        return array
    padded = _filled(array, shape, value)
    starts = [0 if side == "right" else size - length for size, length in zip(shape, array.shape, strict=True)]
    padded[tuple(slice(start, start + length) for start, length in zip(starts, array.shape, strict=True))] = array
    return padded


def pad_rows(rows: torch.Tensor, shapes: Integers, widest: Sequence[int], value: Any) -> torch.Tensor:
    """What `pad_to` and a stack would make of a batch whose rows lie end to end, in one indexed write."""
    padded = _filled(rows, (len(shapes) * math.prod(widest), rows.shape[1]), value)
    _indexable(padded).index_put_((_positions(shapes, widest, rows.device),), _indexable(rows))
    return padded.view(len(shapes), *widest, rows.shape[1])  # type: ignore[no-any-return]


def unpad_rows(padded: torch.Tensor, shapes: Integers) -> torch.Tensor:
    """The inverse of `pad_rows`."""
    positions = _positions(shapes, padded.shape[1:-1], padded.device)
    rows = _indexable(padded.flatten(0, -2)).index_select(0, positions)
    return rows if rows.dtype == padded.dtype else rows.view(padded.dtype)


def _filled(like: Any, shape: Sequence[int], value: Any) -> Any:
    if isinstance(like, torch.Tensor):
        return like.new_full(tuple(shape), value)
    return np.full(shape, value, like.dtype).view(type(like))  # Of its class, so that a mask is kept.


def _indexable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(WIDE_UNSIGNED[tensor.dtype]) if tensor.dtype in WIDE_UNSIGNED else tensor


def _positions(shapes: Integers, widest: Sequence[int], device: torch.device) -> torch.Tensor:
    """Which rows of a padded batch are not padding, in row-major order."""
    is_data: Any = np.ones(len(shapes), bool)
    for axis, size in enumerate(widest):
        is_within = np.arange(size) < shapes[:, axis, None]
        is_data = is_data[..., None] & is_within.reshape(len(shapes), *[1] * axis, size)
    return torch.from_numpy(np.flatnonzero(is_data)).to(device)
