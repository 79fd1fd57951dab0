"""The named objects behind the shared-memory transport: one segment, and two semaphores for each rank.

The segment holds a token, then for each rank a status and two slots. Two wide slots for each rank, which only a busy
host uses, lie in a file in memory that /dev/shm does not bound. Its pages exist once they are written.
"""

import contextlib
import mmap
import os
from collections.abc import Sequence
from typing import IO, Any

from compmodel import limits
from compmodel.errors import SetupError
from compmodel.transport.procfs import Handle, memory_file

try:
    import posix_ipc
except ImportError:  # It has no Windows build.
    posix_ipc = None

STATUS_BYTES = 32 * limits.KIB
SLOT_HEADER_BYTES = 64
_TOKEN_BYTES = mmap.PAGESIZE


def obstacle() -> str | None:
    """Why this rank will not use shared memory, if it will not."""
    setting = os.environ.get("COMPMODEL_SHM", "").strip().lower()
    if setting in ("0", "false", "no", "off"):
        return f"COMPMODEL_SHM={setting}"
    if setting not in ("", "1", "true", "yes", "on"):
        raise SetupError(f"COMPMODEL_SHM={setting!r} is neither 0 nor 1")
    if posix_ipc is None:
        return "posix_ipc is not installed"
    if not (posix_ipc.SEMAPHORE_TIMEOUT_SUPPORTED and posix_ipc.SEMAPHORE_VALUE_SUPPORTED):
        return "this system's semaphores have no timed waits"
    return None


class Segment:
    """One rank's handles. The first rank creates the objects, the others attach, and then all unlink the names."""

    def __init__(self, token: str, size: int) -> None:
        self._token = token.encode()
        self._name = f"/compmodel-{token[:16]}"
        self._semaphore_names = [f"{self._name}-{index}" for index in range(2 * size)]
        self._rank_bytes = STATUS_BYTES + 2 * (SLOT_HEADER_BYTES + limits.SLOT_BYTES)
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
        flags = posix_ipc.O_CREX if create else 0
        try:
            handle = posix_ipc.SharedMemory(self._name, flags, mode=0o600)
            try:
                # Unreserved pages would be SIGBUS when /dev/shm fills up later.
                os.posix_fallocate(handle.fd, 0, self._bytes)
                self.memory = mmap.mmap(handle.fd, self._bytes)
            finally:
                handle.close_fd()
            self.semaphores = [posix_ipc.Semaphore(name, flags, mode=0o600) for name in self._semaphore_names]
        except (OSError, ValueError, MemoryError, posix_ipc.Error) as error:
            return f"/dev/shm cannot be used ({error})"
        if create:
            self.memory[: len(self._token)] = self._token
        return None if self.memory[: len(self._token)] == self._token else "/dev/shm is not shared"

    def create_wide(self) -> Handle | None:
        """Make the wide slots, and return the handle by which this user's other processes can open them."""
        with contextlib.suppress(AttributeError, OSError):
            self._wide_file = memory_file("compmodel", 2 * self._size * self.wide_bytes)
            return Handle.of(self._wide_file)
        return None

    def open_wide(self, handle: Sequence[int] | None) -> bool:
        """Map the wide slots, and say whether that worked."""
        if handle:
            with contextlib.suppress(OSError), Handle(*handle).open() as file:
                self.wide = mmap.mmap(file.fileno(), 0)
        return self.wide is not None

    def unlink(self) -> None:
        """Remove the names, so that nothing stays behind however the ranks end."""
        if self._wide_file is not None:
            self._wide_file.close()
        with contextlib.suppress(OSError, posix_ipc.Error):
            posix_ipc.unlink_shared_memory(self._name)
        for name in self._semaphore_names:
            with contextlib.suppress(OSError, posix_ipc.Error):
                posix_ipc.unlink_semaphore(name)

    def close(self) -> None:
        """Let go of the semaphores. The mapping goes with its last view."""
        while self.semaphores:
            self.semaphores.pop().close()
        vars(self).pop("memory", None)
        self.wide = None

    def status_at(self, rank: int) -> int:
        """The offset of a rank's status."""
        return _TOKEN_BYTES + rank * self._rank_bytes

    def slot_at(self, rank: int, side: int) -> int:
        """The offset of the header of one of a rank's two slots."""
        return self.status_at(rank) + STATUS_BYTES + side * (SLOT_HEADER_BYTES + self.slot_bytes)

    def wide_slot(self, rank: int, side: int) -> memoryview:
        """One of a rank's two wide slots."""
        assert self.wide is not None
        return memoryview(self.wide)[(2 * rank + side) * self.wide_bytes :][: self.wide_bytes]
