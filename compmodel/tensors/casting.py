"""Casts between element types."""

from typing import Any

import torch

from compmodel.wire.dtypes import DType


def cast_array(array: Any, dtype: DType) -> Any:
    """A tensor in a torch dtype, or an array in a numpy one. It is `array` itself if that already has the dtype."""
    if isinstance(array, torch.Tensor):
        return array.bool() if dtype is torch.bool else array.to(dtype)  # type: ignore[arg-type]
    return array.astype(dtype, copy=False)
