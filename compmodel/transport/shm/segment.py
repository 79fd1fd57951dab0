"""The named objects behind the shared-memory transport: one segment, and two semaphores for each rank.

The segment holds a token, then two slots for each rank. Two wide slots for each rank, which only a busy
host uses, lie in a file in memory that /dev/shm does not bound. Its pages exist once they are written.
"""

import _multiprocessing
import contextlib
import mmap
import os
import sys
from collections.abc import Sequence
from typing import IO, Any

from compmodel import limits
from compmodel.transport import features
from compmodel.transport.procfs import Handle, memory_file

SLOT_HEADER_BYTES = 64
_TOKEN_BYTES = mmap.PAGESIZE
_FOLDER = "/dev/shm"
# Not `multiprocessing.Semaphore`, which cannot be opened by name, and starts a process to track its names.
_SemLock: Any = _multiprocessing.SemLock  # type: ignore[attr-defined, unused-ignore]
_COUNTING = 1


def obstacle() -> str | None:
    """Why this rank will not use shared memory, if it will not."""
    return features.switched_off("COMPMODEL_SHM") or (None if sys.platform == "linux" else "shared memory needs Linux")


class Segment:
    """One rank's handles. The first rank creates the objects, the others attach, and then all unlink the names."""

    def __init__(self, token: str, size: int) -> None:
        self._token = token.encode()
        self._name = f"/compmodel-{token[:16]}"
        self._semaphore_names = [f"{self._name}-{index}" for index in range(2 * size)]
        self._rank_bytes = 2 * (SLOT_HEADER_BYTES + limits.SLOT_BYTES)
        self._bytes = _TOKEN_BYTES + size * self._rank_bytes
        self.slot_bytes = limits.SLOT_BYTES
        self.semaphores: list[Any] = []
        self.memory: mmap.mmap
        self.wide: mmap.mmap | None = None
        self.wide_bytes = limits.WIDE_SLOT_BYTES
        self._wide_file: IO[bytes] | None = None
        self._size = size

    def open(self, create: bool) -> str | None:
        """Create or attach. Returns what went wrong, if anything did."""
        flags, most = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if create else 0), _SemLock.SEM_VALUE_MAX
        try:
            with open(os.open(_FOLDER + self._name, flags, 0o600), "r+b", buffering=0) as file:
                # Unreserved pages would be SIGBUS when /dev/shm fills up later.
                os.posix_fallocate(file.fileno(), 0, self._bytes)
                self.memory = mmap.mmap(file.fileno(), self._bytes)
            self.semaphores = [
                _SemLock(_COUNTING, 0, most, name, False) if create else _SemLock._rebuild(0, _COUNTING, most, name)
                for name in self._semaphore_names
            ]
        except (OSError, MemoryError) as error:
            return f"/dev/shm cannot be used ({error})"
        if create:
            self.memory[: len(self._token)] = self._token
        return None if self.memory[: len(self._token)] == self._token else "/dev/shm is not shared"

    def create_wide(self) -> Handle | None:
        """Make the wide slots, and return the handle by which this user's other processes can open them."""
        with features.noting_failure("wide slots"):
            self._wide_file = memory_file("compmodel", 2 * self._size * self.wide_bytes)
            return Handle.of(self._wide_file)
        return None

    def open_wide(self, handle: Sequence[int] | None) -> bool:
        """Map the wide slots, and say whether that worked."""
        if handle:
            with features.noting_failure("wide slots"), Handle(*handle).open() as file:
                self.wide = mmap.mmap(file.fileno(), 0)
        return self.wide is not None

    def unlink(self) -> None:
        """Remove the names, so that nothing stays behind however the ranks end."""
        if self._wide_file is not None:
            self._wide_file.close()
        with contextlib.suppress(OSError):
            os.unlink(_FOLDER + self._name)
        for name in self._semaphore_names:
            with contextlib.suppress(OSError):
                _multiprocessing.sem_unlink(name)  # type: ignore[attr-defined, unused-ignore]

    def close(self) -> None:
        """Let go of the semaphores. The mapping goes with its last view."""
        self.semaphores.clear()
        vars(self).pop("memory", None)
        self.wide = None

    def slot_at(self, rank: int, side: int) -> int:
        """The offset of the header of one of a rank's two slots."""
        return _TOKEN_BYTES + rank * self._rank_bytes + side * (SLOT_HEADER_BYTES + self.slot_bytes)

    def wide_slot(self, rank: int, side: int) -> memoryview:
        """One of a rank's two wide slots."""
        assert self.wide is not None
        return memoryview(self.wide)[(2 * rank + side) * self.wide_bytes :][: self.wide_bytes]
