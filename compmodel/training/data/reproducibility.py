"""Telling whether samples are the same."""

import hashlib
import io
import pickle
from types import FunctionType
from typing import Any

import torch


def fingerprint(value: Any) -> str | None:
    """A digest that equal samples share in every process, or `None` if the value cannot be pickled."""
    pickler = _ContentPickler(output := io.BytesIO())
    pickler.fast = True  # With a memo, the bytes would depend on which parts are one object.
    try:
        pickler.dump(value)
    except Exception:
        return None
    return hashlib.sha256(output.getbuffer()).hexdigest()[:12]


class _ContentPickler(pickle.Pickler):
    """Leaves out what differs between processes: addresses of storage, the order of sets, where a class lives."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            elements = value.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
            return str(value.dtype), tuple(value.shape), elements.view(torch.uint8).numpy().tobytes()
        if isinstance(value, set | frozenset):
            return sorted(str(fingerprint(member)) for member in value)
        return value.__qualname__ if isinstance(value, type | FunctionType) else None
