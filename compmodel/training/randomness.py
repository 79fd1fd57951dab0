"""The global generators of Python, numpy and torch: seeding them, saving them, and lending them out."""

import hashlib
import operator
import os
import random
import struct
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from compmodel.api import GroupLike, ranks_of
from compmodel.reporting import name_ranks
from compmodel.runtime.getters import get_rank

_numpy: Any = np.random  # Its stubs leave out the functions that exchange the global bit generator.
_lent = threading.RLock()
"""Held while the generators are lent out, since all threads share them."""


def seed(seed: int, *, group: GroupLike = None) -> None:
    """Seed Python, numpy and torch, on every device, with a stream of its own for each rank.

    The stream follows from `seed` and the rank's number, in `group` if one is given. This does not communicate.
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"seed={seed!r} is not an integer")
    ranks, rank = ranks_of(group), get_rank()
    if rank not in ranks:
        raise ValueError(f"rank {rank} is not a member of the group of {name_ranks(ranks)}. Pass a group of its own.")
    seed_rank(ranks.index(rank), operator.index(seed))


def seed_rank(rank: int, *key: int | str) -> None:
    """Seed all global generators from `key`. No two ranks get the same stream from one key."""
    # Added rather than hashed in: some generators use only 32 bits of a seed, at which hashes would collide.
    of_python, of_numpy, of_torch = (part + rank for part in _hash(key))
    with _lent:
        random.seed(of_python)
        np.random.seed(of_numpy % 2**32)
        torch.manual_seed(of_torch)


def seed_host(*key: int | str) -> None:
    """Seed the global generators from `key`, but for those of accelerators. It is quick enough for every batch."""
    of_python, of_numpy, of_torch = _hash(key)
    random.seed(of_python)
    np.random.seed(of_numpy % 2**32)
    torch.default_generator.manual_seed(of_torch)


def derive(*key: int | str) -> int:
    """A seed below 2**63 that follows from `key`, and is unrelated to that of any other key."""
    return _hash(key)[0]


def _hash(key: tuple[int | str, ...]) -> list[int]:
    """A seed for each library. They use one algorithm, and with one seed would draw the same bits."""
    digest = hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=24).digest()
    return [word >> 1 for word in struct.unpack("<3Q", digest)]


def get_states(*, host_only: bool = False) -> dict[str, Any]:
    """The states of the global generators, and that of this rank's accelerator if it is in use.

    They are builtin values, numpy arrays and CPU tensors.
    """
    with _lent:
        states = {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
    if host_only:
        return states
    for name, module in _accelerator().items():
        if getattr(module, "is_initialized", lambda: True)():  # Asking for the state would start the device.
            states[name] = module.get_rng_state(torch.device(name))
    return states


def set_states(states: Mapping[str, Any]) -> None:
    """The inverse of `get_states`. The state of an accelerator that this rank lacks is left out."""
    version, words, normal = states["python"]
    with _lent:
        random.setstate((version, tuple(words), normal))
        np.random.set_state(states["numpy"])
        torch.set_rng_state(states["torch"])
    if others := states.keys() - {"python", "numpy", "torch"}:
        for name, module in _accelerator().items():
            if name in others:
                module.set_rng_state(states[name], torch.device(name))


def upcoming() -> tuple[float, ...]:
    """What the host's generators would draw next. It tells whether they have been used."""
    states = get_states(host_only=True)
    numbers = random.random(), np.random.randn(), torch.rand((), dtype=torch.float64, device="cpu").item()
    set_states(states)
    return numbers


def _accelerator() -> dict[str, Any]:
    """torch's module for this host's accelerator by its type, if there is one with a generator."""
    device = torch.accelerator.current_accelerator(check_available=True)
    module = device and torch.get_device_module(device)
    return {device.type: module} if device and hasattr(module, "get_rng_state") else {}


class Borrowed:
    """A block in which the host's global generators may be seeded. The program's own states come back after it."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)  # Exchanging this is far quicker than setting numpy's state.

    def __enter__(self) -> None:
        _lent.acquire()
        try:
            self._programs = _exchange(self._bits)
        except BaseException:
            _lent.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            _put_back(*self._programs)
        finally:
            _lent.release()


class Private(Borrowed):
    """A block in which the host's global generators follow `seed`. Entered again, it goes on where it left off.

    Stored places in samplers and streams rely on exactly these draws.
    """

    def __init__(self, seed: int) -> None:
        self._bits = np.random.MT19937(seed)
        of_torch = torch.Generator().manual_seed(seed).get_state()
        self._own: tuple[Any, ...] = random.Random(seed).getstate(), of_torch, self._bits, None

    def __enter__(self) -> None:
        super().__enter__()
        _put_back(*self._own)

    def __exit__(self, *_: object) -> None:
        try:
            self._own = _exchange(self._bits)
        finally:
            super().__exit__()


def _exchange(bits: np.random.BitGenerator) -> tuple[Any, ...]:
    """Give numpy `bits`, and return what `_put_back` needs."""
    of_numpy: Any = np.random.get_state(legacy=False)
    # Changing the bit generator forgets the second of a pair of normal numbers, which only the whole state holds.
    states = random.getstate(), torch.get_rng_state(), _numpy.get_bit_generator(), of_numpy["has_gauss"] and of_numpy
    _numpy.set_bit_generator(bits)
    return states


def _put_back(of_python: Any, of_torch: torch.Tensor, bits: np.random.BitGenerator, of_numpy: Any) -> None:
    random.setstate(of_python)
    torch.set_rng_state(of_torch)
    _numpy.set_bit_generator(bits)
    if of_numpy:
        np.random.set_state(of_numpy)


def _after_fork() -> None:
    global _lent
    _lent = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
