"""Short hashes of a stream's first samples, which tell a resumed run whether the stream has repeated itself.

They are stored in checkpoints. So, unlike outlines, they must come out the same in every release.
"""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from operator import eq
from typing import Any

import numpy as np
import torch

_FIELDS, _DEPTH, _ELEMENTS = 8, 4, 1024


def sketch(sample: Any) -> str:
    """A hash of each of the first numbers, texts, arrays and lists of integers in a sample."""
    return ",".join(f"{zlib.crc32(field):08x}" for field in itertools.islice(_fields(sample, _DEPTH), _FIELDS)) or "-"


def have_one_order(saved: Sequence[str], again: Sequence[str]) -> bool:
    """Whether two readings' sketches agree in some field that tells the samples apart. The others may be random."""
    rows = [(first.split(","), second.split(",")) for first, second in zip(saved, again, strict=False)]
    fields = [
        [(first[number], second[number]) for first, second in rows if number < min(len(first), len(second))]
        for number in range(_FIELDS)
    ]
    telling = [pairs for pairs in fields if len({first for first, _ in pairs}) > 1] or list(filter(None, fields))
    return not telling or any(4 * sum(itertools.starmap(eq, pairs)) >= 3 * len(pairs) for pairs in telling)


def _fields(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        if (
            type(value) is torch.Tensor
            and value.layout is torch.strided
            and not (value.is_nested or value.is_meta or value.is_quantized)
        ):
            yield _of_array(value.detach().reshape(-1))
    elif isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biufSU":
            yield _of_array(value.reshape(-1))
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif isinstance(value, list | tuple) and len(value) > _FIELDS and all(type(item) is int for item in value):
        yield ascii(list(value[:_ELEMENTS])).encode()
    elif depth:
        parts = value if isinstance(value, list | tuple | Mapping) else getattr(value, "__dict__", ())
        for part in (parts[key] for key in sorted(parts.keys(), key=str)) if isinstance(parts, Mapping) else parts:
            yield from _fields(part, depth - 1)


def _of_array(elements: Any) -> bytes:
    return ascii(elements[:: len(elements) // _ELEMENTS + 1].tolist()).encode()
