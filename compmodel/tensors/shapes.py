"""Shapes in which `None` stands for any size."""

from collections.abc import Sequence


def matches(shape: Sequence[int], pattern: Sequence[int | None] | None) -> bool:
    """Whether `shape` fits `pattern`. A pattern of `None` fits every shape."""
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(want in (None, size) for size, want in zip(shape, pattern, strict=True))
