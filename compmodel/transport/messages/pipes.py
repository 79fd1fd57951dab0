"""Packets between the ranks of one host. Each rank reads one pipe, and lends slots of its memory for large payloads.

A pipe keeps the order in which all senders wrote, orders memory as a semaphore does, and can be awaited beside other
descriptors. Neither it nor the slots take any of /dev/shm.
"""

import collections
import contextlib
import mmap
import os
import select
from collections.abc import Sequence
from typing import IO

from compmodel import limits
from compmodel.transport.messages.packets import HEADER, NO_SLOT, Connection
from compmodel.transport.procfs import Handle, memory_file

_SLOTS_FOR_A_PEER = 32


class Inbox:
    """This rank's pipe and slots."""

    def __init__(self, peers: int) -> None:
        import fcntl  # Windows has none.

        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.pipe = open(reading, "rb", buffering=0)  # noqa: SIM115
        self._kept_open = open(writing, "wb", buffering=0)  # noqa: SIM115 (or else the pipe would read as ended)
        self.buffer = bytearray(fcntl.fcntl(reading, fcntl.F_GETPIPE_SZ))
        """It holds all that the pipe can, so a read never splits a packet."""
        self.slot_bytes, count = limits.SLOT_BYTES // 2, peers * _SLOTS_FOR_A_PEER
        self._file = memory_file("compmodel-messages", count * self.slot_bytes)
        self.slots = memoryview(mmap.mmap(self._file.fileno(), 0))
        self.free = list(reversed(range(count)))
        """The last to be freed is used first, so that few pages are ever touched."""
        self.handles = Handle.of(self.pipe), Handle.of(self._file)
        self.congested: set[PipeConnection] = set()

    def congested_pipes(self) -> list[int]:
        """The peers' pipes that have been found full."""
        return [connection.pipe.fileno() for connection in self.congested if connection.pipe]

    def close(self) -> None:
        """The mapping goes with its last view."""
        for file in (self.pipe, self._kept_open, self._file):
            file.close()
        self.free.clear()
        del self.slots


class PipeConnection(Connection):
    """`handles` are those of the peer's inbox."""

    is_local = True

    def __init__(self, peer: int, inbox: Inbox, handles: Sequence[Handle]) -> None:
        super().__init__(peer)
        self.chunk_bytes = inbox.slot_bytes
        self.inline_bytes = select.PIPE_BUF - HEADER.size  # Writes up to that size are never interleaved.
        self._inbox, self._backlog = inbox, collections.deque[bytes]()
        self.pipe: IO[bytes] | None = None
        with contextlib.suppress(OSError):  # The peer has gone, which the membership will tell.
            with handles[1].open() as file:
                self._theirs = memoryview(mmap.mmap(file.fileno(), 0))
            self.pipe = handles[0].open()  # For reading too, so that a write never raises SIGPIPE.

    def post(self, packet: bytes) -> None:
        if self.pipe and (self._backlog or self.pipe.write(packet) is None):
            self._backlog.append(packet)
            self._inbox.congested.add(self)

    def flush(self) -> None:
        """Send what did not fit in the pipe earlier."""
        while self._backlog and self.pipe and self.pipe.write(self._backlog[0]) is not None:
            self._backlog.popleft()
        if not self._backlog:
            self._inbox.congested.discard(self)

    def reserve(self) -> tuple[int, memoryview] | None:
        if not self._inbox.free:
            return None
        slot = self._inbox.free.pop()
        return slot, self._inbox.slots[slot * self.chunk_bytes :][: self.chunk_bytes]

    def await_chunks(self, number: int) -> list[memoryview]:
        return []

    def release(self, slot: int) -> None:
        if slot != NO_SLOT and self.pipe:
            self._inbox.free.append(slot)

    def payload(self, slot: int, size: int) -> memoryview | None:
        """What the peer has put in one of its slots."""
        return self._theirs[slot * self.chunk_bytes :][:size] if self.pipe else None

    def close(self) -> None:
        if self.pipe:
            self.pipe.close()
            del self._theirs
        self.pipe = None
        self._inbox.congested.discard(self)
