"""Padding a tensor or array out to a shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def pad_to(array: Any, shape: Sequence[int], value: Any) -> Any:
    """`array` at the start of each dimension of `shape`, with `value` in the rest. Gradients flow."""
    if tuple(array.shape) == tuple(shape):
        return array
    is_tensor = isinstance(array, torch.Tensor)
    padded = array.new_full(tuple(shape), value) if is_tensor else np.full(shape, value, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
