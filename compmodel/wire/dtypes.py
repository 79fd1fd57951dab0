"""The closed table of element types. A name from a message is looked up here, never evaluated."""

import re
from typing import Any, TypeAlias

import numpy as np
import torch

Array: TypeAlias = torch.Tensor | np.ndarray[Any, Any]
DType: TypeAlias = torch.dtype | np.dtype[Any]

TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
QUANTIZED = frozenset(dtype for name, dtype in TORCH_DTYPES.items() if name.startswith("torch.q"))

_SHARED_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
NUMPY_TWINS = {TORCH_DTYPES[f"torch.{name}"]: np.dtype(name) for name in _SHARED_NAMES.split()}

_NUMPY_NAME = re.compile(r"[<>|][biufcmMSUV][1-9]\d{0,9}(\[\d{0,9}[A-Za-z]{1,2}\])?", re.ASCII)


def dtype_name(dtype: DType) -> str:
    """`torch.float32` for torch, and the array-interface string, such as `<f4`, for numpy."""
    return str(dtype) if isinstance(dtype, torch.dtype) else dtype.str


def dtype_named(name: str) -> DType:
    """The inverse of `dtype_name`."""
    if name in TORCH_DTYPES and TORCH_DTYPES[name] not in QUANTIZED:
        return TORCH_DTYPES[name]
    try:
        if _NUMPY_NAME.fullmatch(name):
            return np.dtype(name)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"unknown dtype {name!r}")
