"""Casts between element types, and the ways to spell one."""

import contextlib
import numbers
from typing import Any

import numpy as np
import torch

from compmodel.tree.walker import map_leaves
from compmodel.wire.buffers.dtypes import NUMPY_TWINS, QUANTIZED, TENSOR_TYPES, TORCH_DTYPES, DType

_CAFFE2_NUMBERS = {
    1: "float32",
    2: "int32",
    4: "string",
    5: "bool",
    6: "uint8",
    7: "int8",
    8: "uint16",
    9: "int16",
    10: "int64",
    12: "float16",
    13: "float64",
}
_STRINGS = np.dtype(str)
_TORCH_TWINS = {twin: dtype for dtype, twin in NUMPY_TWINS.items()}
# torch's short names win over numpy's: "float" is float32, as it is in Caffe2.
_NAMED: dict[str, DType] = {
    **{name.removeprefix("torch."): dtype for name, dtype in TORCH_DTYPES.items()},
    **{name: getattr(torch, name) for name in ("half", "float", "double", "short", "int", "long", "cfloat", "cdouble")},
    **{kind.__name__.lower(): kind.dtype for kind in TENSOR_TYPES.values()},
    **dict.fromkeys(("str", "string"), _STRINGS),
}


def cast(value: Any, to: Any) -> Any:
    """`value`, with every tensor and array in its mappings, lists, tuples and dataclasses cast. Other leaves stay.

    `to` is a torch or numpy dtype, its name, a Caffe2 type number, or `str`, which gives numpy arrays of strings.
    What already has the dtype is not copied. Gradients flow between floating types.
    """
    dtype = _resolve(to)

    def cast_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return cast_array(leaf if isinstance(dtype, torch.dtype) else to_numpy(leaf), dtype)
        if not isinstance(leaf, np.ndarray):
            return leaf
        if isinstance(dtype, torch.dtype) and dtype not in NUMPY_TWINS:
            raise TypeError(f"numpy has no {short_name(dtype)}. Turn the array into a tensor first.")
        return cast_array(leaf, NUMPY_TWINS[dtype] if isinstance(dtype, torch.dtype) else dtype)

    return map_leaves(cast_leaf, value)


def cast_array(array: Any, dtype: DType) -> Any:
    """A tensor in a torch dtype, or an array in a numpy one. It is `array` itself if that already has the dtype."""
    if isinstance(array, torch.Tensor):
        return array.bool() if dtype is torch.bool else array.to(dtype)  # type: ignore[arg-type]
    return array.astype(dtype, copy=False)


def torch_dtype(spelling: Any) -> torch.dtype:
    """The torch dtype that `spelling` stands for, in any of the forms that `cast` takes."""
    dtype = _resolve(spelling)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"a tensor cannot have the dtype {spelling!r}. Pass one such as 'float32'.")
    return dtype


def short_name(dtype: torch.dtype) -> str:
    """`float32`, for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """A tensor's values, in its own memory where possible. A dtype that numpy lacks is widened, which is exact."""
    tensor = tensor.detach().to_dense()
    if tensor.dtype not in NUMPY_TWINS:
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor.numpy(force=True)


def _resolve(spelling: Any) -> DType:
    """A torch dtype wherever torch has the type, and otherwise a numpy one."""
    if isinstance(spelling, numbers.Integral) and not isinstance(spelling, bool):
        if int(spelling) not in _CAFFE2_NUMBERS:
            known = ", ".join(f"{number} ({name})" for number, name in _CAFFE2_NUMBERS.items())
            raise ValueError(f"{spelling} is not a Caffe2 type number that can be cast to. Pass one of {known}.")
        spelling = _CAFFE2_NUMBERS[int(spelling)]
    if isinstance(spelling, str):
        name = spelling.strip().lower().removeprefix("torch.")
        if name not in _NAMED:
            raise ValueError(f"{spelling!r} is not the name of a dtype. Pass one such as 'float32', 'int64' or 'str'.")
        spelling = _NAMED[name]
    if isinstance(spelling, type) and spelling in TENSOR_TYPES.values():
        spelling = spelling.dtype  # type: ignore[attr-defined]
    if isinstance(spelling, torch.dtype):
        if spelling in QUANTIZED:
            raise ValueError(f"{spelling} needs a scale, which a cast lacks. Use torch.quantize_per_tensor.")
        return spelling
    # numpy would read any other class as `object`, and `None` as float64.
    is_scalar_type = isinstance(spelling, type) and issubclass(spelling, np.generic | int | float | complex | str)
    if is_scalar_type or isinstance(spelling, np.dtype):
        with contextlib.suppress(TypeError):
            dtype: np.dtype[Any] = np.dtype(spelling)
            if dtype in _TORCH_TWINS or dtype.kind == "U":
                return _TORCH_TWINS.get(dtype, dtype)
    raise TypeError(f"{spelling!r} is not a dtype. Pass a torch or numpy dtype, its name, a Caffe2 number or str.")
