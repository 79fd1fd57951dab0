"""The arithmetic of reductions, in rank order: on spans of dense data, and on other leaves."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from compmodel.wire.buffers.dtypes import NUMPY_TWINS, DType
from compmodel.wire.buffers.memory import tensor_over
from compmodel.wire.buffers.streams import Span

# numpy and torch give these the same names, and both let NaN win a minimum or maximum.
_KERNELS = {
    "sum": "add",
    "mean": "add",
    "min": "minimum",
    "max": "maximum",
    "product": "multiply",
    "any": "logical_or",
    "all": "logical_and",
}

Weights = dict[int, float]
"""The positions of the ranks that count, each with its weight."""


def counted(holders: Sequence[int], weights: Sequence[float] | None) -> Weights:
    """The ranks that count among `holders`, with their weights."""
    chosen = {rank: weights[rank] for rank in holders if weights[rank]} if weights else dict.fromkeys(holders, 1.0)
    if not chosen:
        raise ValueError("every rank's weight is 0, so there is no mean")
    return chosen


def dtypes_for(op: str, dtype: DType, wire_dtype: torch.dtype | None) -> tuple[DType, DType]:
    """The dtype in which a leaf travels and is folded, and the dtype of its result."""
    is_torch = isinstance(dtype, torch.dtype)

    def named(name: str) -> DType:
        return getattr(torch, name) if is_torch else np.dtype(name)

    if isinstance(dtype, torch.dtype):
        is_complex, is_float = dtype.is_complex, dtype.is_floating_point
    else:
        is_complex, is_float = dtype.kind == "c", dtype.kind == "f"
    if op in ("any", "all"):
        return named("bool"), named("bool")
    if op in ("min", "max") and is_complex:
        raise ValueError(f"complex numbers have no {op}. Reduce their abs().")
    if op == "mean" and not (is_float or is_complex):
        return named("float64"), named("float32" if is_torch else "float64")
    if op in ("sum", "product") and dtype == named("bool"):
        return named("int64"), named("int64")
    return wire_dtype if wire_dtype and is_torch and is_float else dtype, dtype


class DenseFold:
    """Folds spans of one dtype. numpy does it where it can, being quicker to call and single-threaded."""

    def __init__(self, op: str, dtype: DType, weights: Weights, size: int, on_device: bool) -> None:
        is_low_precision = _is_low_precision(dtype)
        uses_torch = isinstance(dtype, torch.dtype) and (on_device or is_low_precision or dtype not in NUMPY_TWINS)
        self._library: Any = torch if uses_torch else np
        self._dtype: Any = dtype if uses_torch else NUMPY_TWINS.get(dtype, dtype)  # type: ignore[arg-type]
        self._view: Callable[..., Any] = (
            torch.Tensor.view if on_device else _host_tensor if uses_torch else np.frombuffer
        )
        self._kernel = getattr(self._library, _KERNELS[op])
        self._counted = None if len(weights) == size else list(weights)
        self._factors = list(weights.values()) if set(weights.values()) != {1} else None
        self._divisor = sum(weights.values()) if op == "mean" else None
        # Half precision is accumulated in single, as torch's own sum does. One plain operation rounds once anyway.
        rounds_once = len(weights) <= 2 and op != "mean" and str(dtype).endswith("float16")
        wide = "complex64" if "complex" in str(dtype) else "float32"
        self._wide = getattr(self._library, wide) if is_low_precision and not rounds_once else None
        self._is_one_operation = size == 2 and not (self._counted or self._factors or self._divisor or self._wide)
        is_plain_sum = op in ("sum", "mean") and not (self._counted or self._factors or is_low_precision)
        self.summed_as = dtype if is_plain_sum and isinstance(dtype, torch.dtype) else None

    @np.errstate(all="ignore")
    def __call__(self, parts: Sequence[Span], out: Span) -> None:
        view, dtype = self._view, self._dtype
        target = view(out, dtype)
        if self._is_one_operation:
            self._kernel(view(parts[0], dtype), view(parts[1], dtype), out=target)
            return
        arrays = [view(part, dtype) for part in (map(parts.__getitem__, self._counted) if self._counted else parts)]
        if self._wide:
            arrays = [self._library.asarray(array, dtype=self._wide, **self._same_device(array)) for array in arrays]
        if self._factors:
            arrays = list(map(operator.mul, arrays, self._factors))
        # Only the last operation writes to `out`, which may be one of the parts.
        total = arrays.pop()
        if arrays:
            total = self._kernel(functools.reduce(self._kernel, arrays), total, out=None if self._wide else target)
        if self._divisor:
            total = self._library.divide(total, self._divisor, out=None if self._wide else target)
        if total is not target:
            target[...] = total

    @np.errstate(all="ignore")
    def finish_sum(self, out: Span) -> None:
        """Turn a backend's sum into the result."""
        if self._divisor:
            target = self._view(out, self._dtype)
            target /= self._divisor

    def _same_device(self, array: Any) -> dict[str, Any]:
        return {"device": array.device} if self._library is torch else {}


def _is_low_precision(dtype: DType) -> bool:
    if isinstance(dtype, torch.dtype):
        return (dtype.is_floating_point and dtype.itemsize < 4) or (dtype.is_complex and dtype.itemsize < 8)
    return dtype.kind == "f" and dtype.itemsize < 4


def _host_tensor(span: bytes | memoryview, dtype: torch.dtype) -> torch.Tensor:
    return tensor_over(memoryview(span), dtype)


def fold_leaves(op: str, leaves: Sequence[Any], weights: Sequence[float] | None) -> Any:
    """Fold leaves by Python's rules. `weights` are for a weighted mean, and are all positive."""
    if op == "any" or op == "all":
        return (any if op == "any" else all)(leaves)
    if op == "min" or op == "max":
        # Python's own would keep or drop a NaN depending on which rank had it.
        return next((leaf for leaf in leaves if leaf != leaf), None) or (min if op == "min" else max)(leaves)
    if weights:
        return functools.reduce(operator.add, map(operator.mul, leaves, weights)) / sum(weights)
    if op == "mean" and isinstance(leaves[0], np.generic):
        return _numpy_mean(leaves)
    leaves = [int(leaf) if type(leaf) in (bool, np.bool_) else leaf for leaf in leaves]
    total = functools.reduce(operator.mul if op == "product" else operator.add, leaves)
    return total / len(leaves) if op == "mean" else total


def _numpy_mean(leaves: Sequence[Any]) -> Any:
    """numpy's small types would overflow on the way."""
    return np.mean(leaves) if all(isinstance(leaf, np.generic) for leaf in leaves) else sum(leaves) / len(leaves)
