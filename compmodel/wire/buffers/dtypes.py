"""The closed table of element types. A name from a message is looked up here, never evaluated."""

import functools
import re
import reprlib
from typing import Any

import numpy as np
import torch

type Array = torch.Tensor | np.ndarray[Any, Any]
type DType = torch.dtype | np.dtype[Any]

TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
QUANTIZED = frozenset(dtype for name, dtype in TORCH_DTYPES.items() if name.startswith("torch.q"))
OPAQUE = frozenset(d for name, d in TORCH_DTYPES.items() if re.fullmatch(r"torch\.(bits.*|u?int[1-7]|.*_x\d)", name))
"""Packed and sub-byte types, which torch can copy, but can neither cast nor add."""
WIDE_UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""torch can neither add nor index these. Each has the signed dtype of its size."""

_SHARED_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
NUMPY_TWINS = {TORCH_DTYPES[f"torch.{name}"]: np.dtype(name) for name in _SHARED_NAMES.split()}

_LEGACY_KINDS = "Float Double Half Byte Char Short Int Long Bool BFloat16"
TENSOR_TYPES: dict[str, Any] = {
    f"torch.{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _LEGACY_KINDS.split()
}
"""torch's classes of CPU tensors by name. JSON messages spell a dtype so."""
TENSOR_TYPE_NAMES = {TORCH_DTYPES[str(kind.dtype)]: name for name, kind in TENSOR_TYPES.items()}

_NUMPY_NAME = re.compile(r"[<>|][biufcmMSUV][1-9]\d{0,9}(\[\d{0,9}[A-Za-z]{1,2}\])?", re.ASCII)


def dtype_name(dtype: DType) -> str:
    """`torch.float32` for torch, and the array-interface string, such as `<f4`, for numpy."""
    return str(dtype) if isinstance(dtype, torch.dtype) else dtype.str


@functools.lru_cache(256)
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


def types_guard(name: object) -> Any:
    """The class with a name such as `torch.FloatTensor`. Whatever is not in the table is a `TypeError`."""
    if not isinstance(name, str) or name not in TENSOR_TYPES:
        raise TypeError(f"{reprlib.repr(name)} is not the name of a tensor type. Use one of {', '.join(TENSOR_TYPES)}.")
    return TENSOR_TYPES[name]
