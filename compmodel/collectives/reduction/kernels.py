"""The arithmetic of reductions, in rank order. One rule gives the dtypes, whatever a leaf's class or size."""

import copy
import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from compmodel.tensors.casting import cast_array
from compmodel.wire.buffers.dtypes import NUMPY_TWINS, OPAQUE, DType
from compmodel.wire.buffers.memory import tensor_over
from compmodel.wire.buffers.streams import Span

# numpy and torch give these the same names, and both let NaN win a minimum or maximum.
_FUNCTIONS = {
    "sum": "add",
    "mean": "add",
    "min": "minimum",
    "max": "maximum",
    "product": "multiply",
    "any": "logical_or",
    "all": "logical_and",
    "band": "bitwise_and",
    "bor": "bitwise_or",
    "bxor": "bitwise_xor",
}

Weights = dict[int, Any]
"""The positions of the ranks that count, each with its weight."""


def counted(holders: Sequence[int], weights: Sequence[Any] | None) -> Weights:
    """The ranks that count among `holders`, with their weights."""
    chosen = {rank: weights[rank] for rank in holders if weights[rank]} if weights else dict.fromkeys(holders, 1)
    if not chosen:
        raise ValueError("every rank's weight is 0, so there is no mean")
    return chosen


def scaled(weights: Sequence[Any]) -> list[float]:
    """The weights as floats whose sum is below 1, so that no product overflows. A power of two rounds nothing."""
    exponent = math.frexp(max(weights))[1] + len(weights).bit_length()
    return [math.ldexp(weight, -exponent) for weight in weights]


def native(dtype: DType) -> DType:
    """A dtype in this machine's byte order."""
    return dtype if isinstance(dtype, torch.dtype) or dtype.isnative else dtype.newbyteorder("=")


def dtypes_for(op: str, dtype: DType, wire_dtype: torch.dtype | None) -> tuple[DType, DType]:
    """The dtype in which a leaf travels and is reduced, and the dtype of its result."""
    dtype, is_torch = native(dtype), isinstance(dtype, torch.dtype)

    def named(name: str) -> DType:
        return getattr(torch, name) if is_torch else np.dtype(name)

    if dtype in OPAQUE:
        raise ValueError(f"torch has no arithmetic for {dtype}, so it has no {op}. Unpack it into a wider dtype first.")
    is_float, is_complex = _is_float(dtype), _is_complex(dtype)
    if op in ("any", "all"):
        return named("bool"), named("bool")
    if op in ("min", "max") and is_complex:
        raise ValueError(f"complex numbers have no {op}. Reduce their abs().")
    if op == "mean" and not (is_float or is_complex) and getattr(dtype, "kind", "i") in "biu":
        return named("float64"), named("float32" if is_torch else "float64")
    if op in ("sum", "product") and dtype == named("bool"):
        return named("int64"), named("int64")
    return wire_dtype if wire_dtype and is_torch and is_float else dtype, dtype


class ReduceKernel:
    """Reduces the ranks' data of one dtype. numpy does it where it can, being quicker to call and single-threaded."""

    def __init__(self, op: str, dtype: DType, weights: Weights, size: int, on_device: bool = False) -> None:
        is_float, is_complex = _is_float(dtype), _is_complex(dtype)
        part_bytes = dtype.itemsize // 2 if is_complex else dtype.itemsize if is_float else math.inf
        uses_torch = isinstance(dtype, torch.dtype) and (on_device or part_bytes < 4 or dtype not in NUMPY_TWINS)
        self._library: Any = torch if uses_torch else np
        self._dtype: Any = dtype if uses_torch else NUMPY_TWINS.get(dtype, dtype)  # type: ignore[arg-type]
        self._view: Callable[..., Any] = (
            torch.Tensor.view if on_device else _host_tensor if uses_torch else np.frombuffer
        )
        self._out_dtype, self.in_size, self.out_size = self._dtype, dtype.itemsize, dtype.itemsize
        self._function = getattr(self._library, _FUNCTIONS[op])
        self._weights, self._counted = weights, None if len(weights) == size else list(weights)
        self._factors = scaled(list(weights.values())) if len(set(weights.values())) > 1 else None
        self._divisor = None if op != "mean" else sum(self._factors) if self._factors else len(weights)
        # Half precision is accumulated in single, as torch's own sum does. One plain operation rounds once anyway.
        # Weights may lie further apart than single precision reaches.
        rounds_once = len(weights) <= 2 and op != "mean" and str(dtype).endswith("float16")
        wide_bytes = 8 if self._factors else 0 if rounds_once else 4
        wide = f"complex{16 * wide_bytes}" if is_complex else f"float{8 * wide_bytes}"
        self._wide = getattr(self._library, wide) if part_bytes < wide_bytes else None
        self._wide_size = wide_bytes * (1 + is_complex)
        self._is_one_operation = size == 2 and not (self._counted or self._divisor or self._wide)
        is_plain_sum = op in ("sum", "mean") and not (self._counted or self._factors or part_bytes < 4)
        self.summed_as = dtype if is_plain_sum and isinstance(dtype, torch.dtype) else None

    @np.errstate(all="ignore")
    def __call__(self, parts: Sequence[Span], out: Span) -> None:
        view, dtype = self._view, self._dtype
        target = view(out, self._out_dtype)
        if self._is_one_operation:
            self._function(view(parts[0], dtype), view(parts[1], dtype), out=target)
            return
        if chosen := parts if self._counted is None else [parts[rank] for rank in self._counted]:
            total = self.combine([view(part, dtype) for part in chosen], None if self._wide else target)
            if total is not target:
                target[...] = total

    def split(self, hosts: Sequence[Sequence[int]], host: int) -> "tuple[ReduceKernel, ReduceKernel]":
        """The kernel for one host's ranks, and the one for all hosts. Partial results keep the accumulator's dtype."""
        within, between = copy.copy(self), copy.copy(self)
        within._counted = [position for position, rank in enumerate(hosts[host]) if rank in self._weights]
        between._counted = [
            number for number, ranks in enumerate(hosts) if any(rank in self._weights for rank in ranks)
        ]
        if self._factors:
            factors = dict(zip(self._weights, self._factors, strict=True))
            within._factors, between._factors = [factors[hosts[host][p]] for p in within._counted], None
        if self._wide:
            within._out_dtype = between._dtype = self._wide
            within.out_size = between.in_size = self._wide_size
        within._divisor = within.summed_as = between.summed_as = None
        return within, between

    def combine(self, arrays: list[Any], out: Any = None) -> Any:
        """The reduction of the arrays of the ranks that count. Only the last operation writes, so `out` may be one."""
        if self._wide:
            arrays = [cast_array(array, self._wide) for array in arrays]
        if self._factors:
            arrays = list(map(self._library.multiply, arrays, self._factors))
        options, total = {} if out is None else {"out": out}, arrays.pop()
        if arrays:
            total = self._function(functools.reduce(self._function, arrays), total, **options)
        return self._library.divide(total, self._divisor, **options) if self._divisor else total

    @np.errstate(all="ignore")
    def finish_sum(self, out: Span) -> None:
        """Turn a backend's sum into the result."""
        if self._divisor:
            target = self._view(out, self._dtype)
            target /= self._divisor


def reduce_values(op: str, values: list[Any], weights: list[Any] | None) -> Any:
    """Reduce leaves that are not dense. `weights` are for a weighted mean, and are all positive."""
    values = [bool(value) if type(value) is np.bool_ else value for value in values]
    if any(isinstance(value, torch.Tensor | np.ndarray) for value in values):
        return _reduce_arrays(op, values, weights)
    if op == "any" or op == "all":
        return (any if op == "any" else all)(values)
    if any(isinstance(value, np.generic) for value in values):
        if all(isinstance(value, int | float | complex | np.generic) for value in values):
            return np.asarray(_reduce_arrays(op, values, weights))[()]
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if op == "min" or op == "max":
        # Python's own would keep or drop a NaN depending on which rank had it.
        return next((value for value in values if value != value), None) or (min if op == "min" else max)(values)
    values = [int(value) if type(value) is bool else value for value in values]
    if weights:
        is_inexact = any(isinstance(number, float | complex) for number in (*values, *weights))
        weights = scaled(weights) if is_inexact else weights
        mean = functools.reduce(operator.add, map(operator.mul, values, weights)) / sum(weights)
        return float(mean) if all(isinstance(value, int) for value in values) else mean
    total = functools.reduce(operator.mul if op == "product" else operator.add, values)
    return total / len(values) if op == "mean" else total


@np.errstate(all="ignore")
def _reduce_arrays(op: str, values: list[Any], weights: list[Any] | None) -> Any:
    """Sparse tensors, masked arrays, numpy's scalars and their like, by their own arithmetic and the same dtypes."""
    arrays = [value for value in values if not isinstance(value, numbers.Number)]
    if len({(tuple(array.shape), native(array.dtype)) for array in arrays}) > 1:
        raise ValueError("their shapes or dtypes differ")
    is_torch = any(isinstance(array, torch.Tensor) for array in arrays)
    dtype = arrays[0].dtype if is_torch else np.result_type(*values)
    if not is_torch:
        values = [value if isinstance(value, np.ndarray) else np.asarray(value, dtype) for value in values]
    carrier, result = dtypes_for(op, dtype, None)
    if is_torch and _is_float(carrier):  # torch cannot add sparse tensors of half precision.
        carrier = torch.promote_types(carrier, torch.float32)  # type: ignore[arg-type]
    kernel = ReduceKernel(op, carrier, counted(range(len(values)), weights), len(values), on_device=is_torch)
    total = kernel.combine([cast_array(value, carrier) for value in values])
    return cast_array(total, result) if hasattr(total, "dtype") else total


def _is_float(dtype: DType) -> bool:
    return dtype.is_floating_point if isinstance(dtype, torch.dtype) else dtype.kind == "f"


def _is_complex(dtype: DType) -> bool:
    return dtype.is_complex if isinstance(dtype, torch.dtype) else dtype.kind == "c"


def _host_tensor(span: bytes | memoryview, dtype: torch.dtype) -> torch.Tensor:
    return tensor_over(memoryview(span), dtype)
