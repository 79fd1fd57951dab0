"""Seeds, and random tensors and shapes."""

import math
import operator
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compmodel.tensors.casting import torch_dtype
from compmodel.wire.buffers.dtypes import NUMPY_TWINS


def manual_seed(seed: int) -> None:
    """Seed torch on every device, numpy's global generator, and `random`."""
    seed = operator.index(seed)
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def random_tensor(
    low: float, high: float, shape: Sequence[int], dtype: Any = torch.float, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """Values drawn evenly from `low` to `high`, which is included for integers and left out for floats.

    They are drawn on the CPU from torch's generator, so one seed gives the same values on every device.
    """
    dtype = torch_dtype(dtype)
    if dtype.is_complex:
        raise TypeError(f"{dtype} has no range. Draw its two parts, and join them with torch.complex.")
    if dtype is torch.bool:
        least, most = 0.0, 1.0
    else:
        info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        least, most = info.min, info.max
    if not least <= low <= high <= most:
        raise ValueError(f"{dtype} needs {least} <= low <= high <= {most}, but got low={low} and high={high}")
    draw = _floats if dtype.is_floating_point else _integers
    return draw(low, high, tuple(shape), dtype).to(device)


def random_shape_per_tensor(
    batch_size: int, min_shape: Sequence[int] | None = None, max_shape: Sequence[int] | None = None
) -> torch.Tensor:
    """An int64 `shape_per_tensor` with sizes between the two shapes, both included. `min_shape` defaults to ones."""
    if max_shape is None:
        raise ValueError("max_shape is needed: it gives the number of dimensions, and the largest size of each")
    lows, highs = list(map(int, [1] * len(max_shape) if min_shape is None else min_shape)), list(map(int, max_shape))
    if len(lows) != len(highs) or not all(0 <= low <= high for low, high in zip(lows, highs, strict=True)):
        raise ValueError(f"min_shape {lows} and max_shape {highs} need one length, and 0 <= min <= max in each place")
    shapes = torch.empty(batch_size, len(highs), dtype=torch.int64, device="cpu")
    for axis, (low, high) in enumerate(zip(lows, highs, strict=True)):
        shapes[:, axis] = random_tensor(low, high, (batch_size,), torch.int64)
    return shapes


def _integers(low: float, high: float, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    first, last = math.ceil(low), math.floor(high)
    if first > last:
        raise ValueError(f"there is no integer from low={low} to high={high}")
    # `torch.randint` cannot include the largest int64, and favours small values in wide ranges.
    generator = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
    return torch.from_numpy(generator.integers(first, last, shape, NUMPY_TWINS[dtype], endpoint=True))


def _floats(low: float, high: float, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    # Rounding to `dtype` could carry a value past either end, so the ends are first moved inwards to values of it.
    first, last, up = torch.tensor([low, high, math.inf], dtype=dtype, device="cpu")
    if low < high:
        first = first.nextafter(up) if first.item() < low else first
        last = last.nextafter(-up) if last.item() >= high else last
    if first > last:
        raise ValueError(f"{dtype} has no value from low={low} to high={high}. Widen the range or the dtype.")
    share = torch.rand(shape, dtype=torch.float64, device="cpu")
    return (float(low) * (1 - share) + float(high) * share).to(dtype).clamp(first, last)
