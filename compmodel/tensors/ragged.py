"""Ragged batches: tensors shaped `(*shape_i, C)` as a list, packed as `(total, C)`, or padded as `(B, *max_shape, C)`.

Every conversion is differentiable, and keeps the dtype and the device. `shape_per_tensor` is made on the CPU.
"""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compmodel.reporting import name_type
from compmodel.tensors.padding import Integers, pad_rows, pad_to, unpad_rows

type Sizes = Tensor | Sequence[Any] | np.ndarray[Any, Any]

# From this many rows an item, copying item by item costs less than indexing row by row.
_MANY_ROWS = 2048

_shape_of, _dtype_of, _device_of = map(operator.attrgetter, ("shape", "dtype", "device"))


def get_shape_per_tensor(tensor_list: Sequence[Tensor]) -> Tensor:
    """Each tensor's shape without its last dimension, as int64 of shape `(B, ndim - 1)`."""
    return torch.from_numpy(_full_shapes(list(tensor_list))[:, :-1].copy())


def get_first_idx(numel_per_tensor: Sizes) -> Tensor:
    """The row at which each tensor starts when packed, and then the total: `B + 1` integers from 0."""
    first_idx = torch.from_numpy(_starts(_integers("numel_per_tensor", numel_per_tensor, 1)))
    return first_idx.to(numel_per_tensor.device) if isinstance(numel_per_tensor, Tensor) else first_idx


def list_to_packed(tensor_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The tensors' rows end to end, and their `shape_per_tensor`. They must agree on all but their leading sizes."""
    tensors = list(tensor_list)
    packed, shapes = _pack_matrices(tensors) or _pack(tensors, _checked_shapes(tensors))
    return packed, torch.from_numpy(shapes)


def list_to_padded(
    tensor_list: Sequence[Tensor], padding_value: float, max_shape: Sizes | None = None
) -> tuple[Tensor, Tensor]:
    """The tensors, padded to `max_shape` and stacked, and their `shape_per_tensor`. A size of -1 is inferred."""
    tensors = list(tensor_list)
    if _full_shapes(tensors[:1])[:, :-1].prod(1).sum() > _MANY_ROWS:
        shapes = _checked_shapes(tensors)
        return _pad_each(tensors, _widest(shapes, max_shape), padding_value), torch.from_numpy(shapes)
    packed, shape_per_tensor = list_to_packed(tensors)
    return packed_to_padded(packed, shape_per_tensor, None, padding_value, max_shape), shape_per_tensor


def packed_to_list(packed: Tensor, shape_per_tensor: Sizes, first_idx: Sizes | None = None) -> list[Tensor]:
    """The tensors in `packed`, as views of it. `first_idx` may be left out if they fill it."""
    return _unpack(*_checked_rows(packed, shape_per_tensor, first_idx))


def packed_to_padded(
    packed: Tensor,
    shape_per_tensor: Sizes,
    first_idx: Sizes | None,
    padding_value: float,
    max_shape: Sizes | None = None,
) -> Tensor:
    """The tensors in `packed`, padded to `max_shape` and stacked. A size of -1 is inferred."""
    rows, shapes = _checked_rows(packed, shape_per_tensor, first_idx)
    shapes = shapes if len(shapes) or max_shape is None else shapes.reshape(0, len(max_shape))
    widest = _widest(shapes, max_shape)
    if len(rows) > _MANY_ROWS * len(shapes):
        return _pad_each(_unpack(rows, shapes), widest, padding_value)
    return pad_rows(rows, shapes, widest, _checked_value(padding_value, rows.dtype))


def padded_to_list(padded: Tensor, shape_per_tensor: Sizes) -> list[Tensor]:
    """The tensors in `padded`, as views of it."""
    shapes = _checked_padding(padded, shape_per_tensor).tolist()
    return [item[tuple(map(slice, shape))] for item, shape in zip(padded.unbind(), shapes, strict=True)]


def padded_to_packed(padded: Tensor, shape_per_tensor: Sizes) -> Tensor:
    """The rows of the tensors in `padded`, end to end."""
    return unpad_rows(padded, _checked_padding(padded, shape_per_tensor))


def tile_to_packed(values: Tensor, numel_per_tensor: Sizes) -> Tensor:
    """Each of the `B` values, once for every row of its tensor, with shape `(total, 1)`."""
    counts = _integers("numel_per_tensor", numel_per_tensor, 1)
    if values.shape != counts.shape:
        raise ValueError(f"Expected one value per tensor, of shape {counts.shape}, but got {tuple(values.shape)}")
    owners = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
    return values[:, None].index_select(0, owners.to(values.device))


def _pack_matrices(tensors: list[Tensor]) -> tuple[Tensor, Integers] | None:
    """The usual case, in which `torch.cat` does the checking. `None` sends any other list the long way."""
    with contextlib.suppress(IndexError, AttributeError, RuntimeError, TypeError):
        if tensors[0].ndim == 2 and (width := tensors[0].shape[1]):
            packed = torch.cat(tensors)
            lengths = np.fromiter(map(Tensor.numel, tensors), np.int64, len(tensors)) // width
            # `cat` lets two faults through: it promotes dtypes, and it skips tensors of shape (0,).
            if len(set(map(_dtype_of, tensors))) == 1 and all(
                tensors[index].ndim == 2 for index in np.flatnonzero(lengths == 0).tolist()
            ):
                return packed, lengths[:, None]
    return None


def _pack(tensors: list[Tensor], shapes: Integers) -> tuple[Tensor, Integers]:
    if not tensors:
        return torch.empty(0, 0), shapes
    return torch.cat([tensor.flatten(0, -2) for tensor in tensors]) if shapes.shape[1] else torch.stack(tensors), shapes


def _unpack(rows: Tensor, shapes: Integers) -> list[Tensor]:
    # One split has one step in the backward pass. A slice for each item would fill a whole gradient for each.
    items = rows.split_with_sizes(shapes.prod(1).tolist())
    if shapes.shape[1] == 1:
        return list(items)
    return [item.view(*shape, rows.shape[1]) for item, shape in zip(items, shapes.tolist(), strict=True)]


def _pad_each(tensors: list[Tensor], widest: list[int], value: float) -> Tensor:
    value = _checked_value(value, tensors[0].dtype)
    return torch.stack([pad_to(tensor, (*widest, tensor.shape[-1]), value) for tensor in tensors])


def _checked_value(padding_value: Any, dtype: torch.dtype) -> Any:
    """torch would truncate 0.5 to 0, which is most likely also a value of the data."""
    number = padding_value.item() if hasattr(padding_value, "item") else padding_value
    if isinstance(number, float) and not (number.is_integer() or dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"Expected a whole number as padding_value for {dtype} but got {number}")
    return number


def _full_shapes(tensors: list[Tensor]) -> Integers:
    """The shapes, with their last dimension. An empty list counts as one of matrices, for want of better."""
    try:
        ndims = list(map(Tensor.dim, tensors))
    except TypeError:
        index, item = next((index, item) for index, item in enumerate(tensors) if not isinstance(item, Tensor))
        raise TypeError(f"Expected a list of tensors but got {name_type(type(item))} at index {index}") from None
    _expect_same("tensors to have {} dimensions", ndims)
    ndim = ndims[0] if ndims else 2
    if not ndim:
        raise ValueError("Expected tensors with a last dimension but got scalars. Add one with tensor[None].")
    sizes = itertools.chain.from_iterable(map(_shape_of, tensors))
    return np.fromiter(sizes, np.int64, len(tensors) * ndim).reshape(-1, ndim)


def _checked_shapes(tensors: list[Tensor]) -> Integers:
    """`shape_per_tensor`, of a list that is checked to be a batch."""
    shapes = _full_shapes(tensors)
    _expect_same("tensor to have last dimension {}", shapes[:, -1].tolist())
    if len(set(map(_dtype_of, tensors))) > 1 or len(set(map(_device_of, tensors))) > 1:
        _expect_same("tensor to have type {}", [tensor.type() for tensor in tensors])
        _expect_same("tensor to be on device {}", list(map(_device_of, tensors)))
    return shapes[:, :-1].copy()


def _expect_same(expectation: str, found: list[Any]) -> None:
    """The wording is Kaolin's, whose users match on it."""
    if len(set(found)) > 1:
        index = next(index for index, item in enumerate(found) if item != found[0])
        raise ValueError(f"Expected all {expectation.format(found[0])} but got {found[index]} at index {index}")


def _integers(name: str, given: Sizes, ndim: int) -> Integers:
    array = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
    if array.shape == (0,):
        array = array.reshape(0, *[1] * (ndim - 1))
    if array.ndim != ndim or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"Expected {name} to be integers in {ndim} dimensions but got {array.dtype} {array.shape}")
    array = array.astype(np.int64, copy=False)
    if array.min(initial=0) < 0:
        raise ValueError(f"Expected {name} not to be negative but got {array.min()}")
    return array


def _starts(counts: Integers) -> Integers:
    return np.cumsum(np.insert(counts, 0, 0))


def _checked_rows(packed: Tensor, shape_per_tensor: Sizes, first_idx: Sizes | None) -> tuple[Tensor, Integers]:
    """The rows of `packed` that the shapes describe, and the shapes. `first_idx` may pick a run of the batch."""
    if packed.ndim != 2:
        raise ValueError(f"Expected packed to have shape (total, C) but got {tuple(packed.shape)}")
    shapes = _integers("shape_per_tensor", shape_per_tensor, 2)
    starts = _starts(shapes.prod(1))
    if first_idx is not None:
        given = _integers("first_idx", first_idx, 1)
        if given.shape != starts.shape or (given - given[0] != starts).any():
            raise ValueError(
                f"Expected first_idx to be {starts}, from shape_per_tensor, but got {given}. "
                "Make it with get_first_idx(shape_per_tensor.prod(1))."
            )
        starts = given
    if starts[-1] > len(packed) or (first_idx is None and starts[-1] < len(packed)):
        raise ValueError(f"Expected packed to have {starts[-1]} rows, from shape_per_tensor, but got {len(packed)}")
    return packed[starts[0] : starts[-1]], shapes


def _checked_padding(padded: Tensor, shape_per_tensor: Sizes) -> Integers:
    shapes = _integers("shape_per_tensor", shape_per_tensor, 2)
    shapes = shapes if len(shapes) else shapes.reshape(0, len(padded.shape[1:-1]))
    if padded.ndim < 2 or shapes.shape != (len(padded), padded.ndim - 2):
        raise ValueError(
            f"Expected padded to have {shapes.shape[1] + 2} dimensions and {len(shapes)} items, "
            f"from shape_per_tensor, but got shape {tuple(padded.shape)}"
        )
    _widest(shapes, padded.shape[1:-1], "the padded shape")
    return shapes


def _widest(shapes: Integers, max_shape: Sizes | None, name: str = "max_shape") -> list[int]:
    """The sizes to pad to, which every item is checked to fit."""
    needed: list[int] = shapes.max(0, initial=0).tolist()
    if max_shape is None:
        return needed
    if len(max_shape) != len(needed):
        raise ValueError(
            f"Expected {name} to have {len(needed)} sizes, without the batch and the last dimension, "
            f"but got {len(max_shape)}"
        )
    widest = [
        least if size is None or size == -1 else operator.index(size)
        for size, least in zip(max_shape, needed, strict=True)
    ]
    for axis, (size, least) in enumerate(zip(widest, needed, strict=True)):
        if size < least:
            culprit = f" for the tensor at index {shapes[:, axis].argmax()}" if len(shapes) else ""
            raise ValueError(f"Expected dim {axis} of {name} to be at least {least}{culprit} but got {size}")
    return widest
