"""A sample's outline: a digest of each of its fields, so that a random field does not hide the others."""

import re
from collections import deque
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from compmodel.collectives.fingerprint import fingerprint

_FIELDS, _DEPTH, _WIDTH, _ELEMENTS = 64, 5, 16, 1 << 16
_ATOMS = (type(None), int, float, complex, str, bytes)
_ROUNDING = 1e-6


class Digest(NamedTuple):
    """Of one field."""

    hash: str
    total: float = 0.0
    """For many floats, a weighted sum of them."""
    margin: float = 0.0
    """By how much rounding may change that sum, as it does between kinds of processor."""

    def is_near(self, other: "Digest") -> bool:
        """Whether the fields are the same, but for rounding."""
        return self.hash == other.hash or abs(self.total - other.total) < min(self.margin, other.margin)


type Outline = dict[str, Digest]
"""By each field's path and type. A sample that could not be read has an empty one."""


def outline(sample: Any) -> Outline:
    """Of a bounded number of fields, and of elements in each."""
    found: Outline = {}
    waiting = deque([("", sample, 0)])
    while waiting and len(found) < _FIELDS:
        path, value, depth = waiting.popleft()
        try:
            if not (fields := _fields(value)):
                found[f"{path} ({type(value).__name__})"] = _digest(value)
        except (
            Exception
        ):  # It cannot be pickled whole. A lock or a file within it does not keep the rest from counting.
            fields = _parts(value)
        if depth < _DEPTH and len(waiting) < _FIELDS:
            waiting += [(path + step, field, depth + 1) for step, field in fields]
    return found or {" (repr)": Digest(re.sub(r"0x[0-9a-f]+", "", repr(sample))[:200])}


def differences(first: Outline, second: Outline) -> set[str]:
    """The fields that differ. One that a sample lacks may be a cache, and counts only if no field is shared."""
    if shared := first.keys() & second.keys():
        return {field for field in shared if not first[field].is_near(second[field])}
    return {*first, *second} if first and second else set()


def spread(length: int, count: int, /) -> list[int]:
    """Up to `count` positions, from the first to the last. They are uneven, since data often has a period."""
    if length <= count:
        return list(range(length))
    inner = (int(length * (n * 0.6180339887498949 % 1)) for n in range(1, count - 1))
    return sorted({0, length - 1, *inner})


def _fields(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        keys = sorted((key for key in value.keys() if isinstance(key, _ATOMS)), key=repr)  # noqa: SIM118
        return [(f"[{key!r}]", value[key]) for key in keys[:_FIELDS]]
    if isinstance(value, list | tuple):
        places = spread(len(value), _WIDTH)
        if len(value) > _WIDTH // 2 and all(isinstance(value[place], _ATOMS) for place in places):
            return []  # Tokens, say, which tell samples apart only together.
        return [(f"[{place}]", value[place]) for place in places]
    methods = ("__reduce_ex__", "__reduce__", "__getstate__")
    is_plain = all(getattr(type(value), name) is getattr(object, name) for name in methods)
    return _attributes(value) if is_plain and not isinstance(value, (*_ATOMS, type)) else []


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        cells = [(f".<closure>[{number}]", cell) for number, cell in enumerate(value.__closure__ or ())]
        return [(".__code__", value.__code__), (".__defaults__", value.__defaults__), *cells]
    names = ("cell_contents", "args", "keywords", "__self__")  # Of a closure's cell, a partial and a method.
    return _attributes(value) + [(f".{name}", _get(value, name)) for name in names if hasattr(type(value), name)]


def _get(value: Any, name: str) -> Any:
    try:
        return getattr(value, name)
    except (AttributeError, ValueError):  # An empty slot or cell.
        return None


def _attributes(value: Any) -> list[tuple[str, Any]]:
    state: Any = object.__getstate__(value) if hasattr(type(value), "__slots__") else getattr(value, "__dict__", None)
    tables = state if isinstance(state, tuple) else (state,)
    return [(f".{name}", table[name]) for table in tables if table for name in sorted(table, key=str)[:_FIELDS]]


def _digest(value: Any) -> Digest:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        shape, elements = tuple(value.shape), value.detach().reshape(-1)
        elements = elements[:: len(elements) // _ELEMENTS + 1].cpu()
        value = (elements.double() if elements.is_floating_point() else elements).numpy()
    elif isinstance(value, np.ndarray):
        shape, value = value.shape, np.asarray(value).flat[:: value.size // _ELEMENTS + 1]
    else:
        return Digest(fingerprint(value[:_ELEMENTS] if isinstance(value, list | tuple) else value).hash)
    hashed = fingerprint((shape, value)).hash
    if value.dtype.kind != "f" or len(value) < _WIDTH or not np.isfinite(value).all():
        return Digest(hashed)
    weights, numbers = np.cos(np.arange(len(value))), value.astype(np.float64)
    return Digest(hashed, float((weights * numbers).sum()), _ROUNDING * float(abs(numbers - numbers.mean()).sum()))
