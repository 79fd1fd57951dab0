"""The arithmetic of shapes: patterns in which `None` stands for any size, and even splits."""

from collections.abc import Sequence
from typing import Any


def matches(shape: Sequence[int], pattern: Sequence[int | None] | None) -> bool:
    """Whether `shape` fits `pattern`. A pattern of `None` fits every shape."""
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(want in (None, size) for size, want in zip(shape, pattern, strict=True))


def block(length: int, part: int, parts: int) -> range:
    """One of `parts` contiguous blocks that cover `range(length)`. The first blocks are the longer ones."""
    size, extra = divmod(length, parts)
    start = part * size + min(part, extra)
    return range(start, start + size + (part < extra))


def shard_of(array: Any, dim: int, part: int, parts: int) -> Any:
    """A view of one block of a tensor or array along `dim`."""
    rows = block(array.shape[dim], part, parts)
    return array[(slice(None),) * (dim % array.ndim) + (slice(rows.start, rows.stop),)]
