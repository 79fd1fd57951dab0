"""Making samplers and streams repeat themselves, and telling whether they did."""

import hashlib
import io
import os
import pickle
import random
import threading
from types import FunctionType
from typing import Any

import numpy as np
import torch

# Ranks that are threads share the global generators.
_swapping = threading.RLock()
_numpy: Any = np.random  # Its stubs leave out the functions that exchange the global bit generator.


def _after_fork() -> None:
    global _swapping
    _swapping = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class PrivateRandomness:
    """A block in which torch's, Python's and numpy's global generators follow `seed`. It can be entered again.

    The program's own random numbers are left as they were, so the rank that reads stays in step with the others.
    """

    def __init__(self, seed: int) -> None:
        self._states: tuple[Any, ...] = (
            torch.Generator().manual_seed(seed).get_state(),
            random.Random(seed).getstate(),
            np.random.MT19937(seed),
            {"has_gauss": 0, "gauss": 0.0},
        )

    def __enter__(self) -> None:
        _swapping.acquire()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        _swapping.release()

    def _swap(self) -> None:
        of_torch, of_python, bits, normal = self._states
        of_numpy = np.random.get_state(legacy=False)
        self._states = torch.get_rng_state(), random.getstate(), _numpy.get_bit_generator(), of_numpy
        torch.set_rng_state(of_torch)
        random.setstate(of_python)
        _numpy.set_bit_generator(bits)
        if normal["has_gauss"]:  # Changing the bit generator forgets the second of a pair of normal numbers.
            np.random.set_state(normal)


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
