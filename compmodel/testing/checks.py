"""Checks on a tensor's shape, dtype and device."""

from collections.abc import Sequence
from typing import Any

import torch

from compmodel.reporting import name_type
from compmodel.tensors.casting import torch_dtype
from compmodel.tensors.shapes import matches


def check_tensor(
    tensor: torch.Tensor,
    shape: Sequence[int | None] | None = None,
    dtype: Any = None,
    device: torch.device | str | None = None,
    throw: bool = True,
) -> bool:
    """Whether `tensor` is as described. `None` matches anything, in a shape too, and `"cuda"` matches any GPU.

    Unless `throw` is false, a wrong shape is a `ValueError`, and a wrong dtype or device a `TypeError`.
    """
    fault: Exception
    if not isinstance(tensor, torch.Tensor):
        fault = TypeError(f"expected a tensor, but got {name_type(type(tensor))}")
    elif shape is not None and len(shape) != tensor.ndim:
        fault = ValueError(f"tensor has {tensor.ndim} dimensions in shape {tuple(tensor.shape)}, should be {shape}")
    elif not matches(tensor.shape, shape):
        fault = ValueError(f"tensor shape is {tensor.shape}, should be {shape}")
    elif dtype is not None and torch_dtype(dtype) != tensor.dtype:
        fault = TypeError(f"tensor dtype is {tensor.dtype}, should be {torch_dtype(dtype)}")
    elif device is not None and not _is_on(tensor.device, torch.device(device)):
        fault = TypeError(f"tensor device is {tensor.device}, should be {device}")
    else:
        return True
    if throw:
        raise fault
    return False


def check_packed_tensor(
    tensor: torch.Tensor,
    total_numel: int | None = None,
    last_dim: int | None = None,
    dtype: Any = None,
    device: torch.device | str | None = None,
    throw: bool = True,
) -> bool:
    """As `check_tensor`, for a packed batch of shape `(total_numel, last_dim)`."""
    return check_tensor(tensor, (total_numel, last_dim), dtype, device, throw)


def _is_on(actual: torch.device, wanted: torch.device) -> bool:
    return actual.type == wanted.type and wanted.index in (None, actual.index or 0)
