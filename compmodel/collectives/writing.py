"""The rules for writing into the caller's tensors, as `inplace=True` does."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from compmodel.collectives.layouts import Layout
from compmodel.reporting import name_path, name_type
from compmodel.wire.buffers.memory import address_of


def check_writable(layout: Layout, leaves: Sequence[Any]) -> None:
    """Raise `ValueError` if a leaf holds data that an in-place call would leave as it is."""
    for index in layout.plain:
        if isinstance(leaf := leaves[index], torch.Tensor | np.ndarray | torch.nn.Module | torch.optim.Optimizer):
            remedy = "Pass its state_dict()." if hasattr(leaf, "state_dict") else "Only dense numbers can be written."
            raise ValueError(
                f"inplace=True cannot write into {name_path(layout.paths[index])}, a {name_type(type(leaf))}. {remedy}"
            )
    for index in layout.dense:
        leaf = leaves[index]
        if not leaf.flags.writeable if type(leaf) is np.ndarray else not leaf.is_contiguous() and _is_expanded(leaf):
            raise ValueError(
                f"inplace=True cannot write into {name_path(layout.paths[index])}, which is read-only or expanded. "
                "Pass a copy."
            )


def mark_written(arrays: Iterable[Any]) -> None:
    """Tell autograd, which cannot see writes made through raw memory."""
    for array in arrays:
        if isinstance(array, torch.Tensor) and not array.is_inference():
            increment_version(array)


def overlap(arrays: Sequence[Any]) -> bool:
    """Whether two of the arrays may share memory."""
    extents = sorted(_extent(array) for array in arrays if isinstance(array, np.ndarray) or address_of(array))
    return any(start < end for (_, end), (start, _) in itertools.pairwise(extents))


def _extent(array: Any) -> tuple[int, int]:
    if isinstance(array, np.ndarray):
        start, strides = array.ctypes.data, array.strides
    elif array.is_contiguous():
        return array.data_ptr(), array.data_ptr() + array.nbytes
    else:
        start, strides = array.data_ptr(), [stride * array.itemsize for stride in array.stride()]  # type: ignore[assignment]
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides, strict=True)]
    return start + sum(min(reach, 0) for reach in reaches), start + sum(
        max(reach, 0) for reach in reaches
    ) + array.itemsize


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and length > 1 for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
