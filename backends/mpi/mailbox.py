"""The mail of the MPI backend, on a communicator of its own. It also frees those that all their members have closed."""

import collections
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from compmodel.waiting import wait

Board = tuple[int, int]
"""Names a model: the number of its job in this process, and its own within that job."""
_BOARD = struct.Struct("<qq")
# The standard promises this many tags. The first is the mailbox's own, and each job has one of the others.
_TAGS, _OWN_TAG = 32768, 0


class Mailbox:
    """It lasts as long as MPI, as mail may be on its way. It takes the mail of the latest job, and drops all other."""

    def __init__(self, mpi: Any, communicator: Any) -> None:
        self._communicator, self._status = communicator, mpi.Status()
        self._lock, self._tag = threading.Lock(), -1
        self._sending: collections.deque[Any] = collections.deque()
        self._arriving: collections.deque[tuple[Any, int, int, memoryview]] = collections.deque()
        self._holders: collections.Counter[Board] = collections.Counter()
        """How many members have yet to release a board. It is negative until this rank has."""
        self._on_release: dict[Board, Callable[[], object]] = {}
        self._still_open = set(range(communicator.size)) - {communicator.rank}
        self._is_closed = False
        # The program may finalize MPI itself. The standard has that begin by deleting these attributes.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self.close()), True)

    def start_job(self, number: int) -> None:
        """Take the mail of this job from now on."""
        self._tag = 1 + number % (_TAGS - 1)

    def post(self, data: bytes, dst: int) -> None:
        """As `Mail`."""
        with self._lock:
            if not self._is_closed:
                self._sending.append(self._communicator.Isend(data, dst, self._tag))

    def collect(self) -> tuple[int, memoryview] | None:
        """As `Mail`."""
        with self._lock:
            if self._is_closed:
                return None
            self._progress()
            while self._arriving and self._arriving[0][0].Test():
                _, tag, source, data = self._arriving.popleft()
                if tag == self._tag:
                    return source, data
        return None

    def release(self, board: Board, members: Sequence[int], callback: Callable[[], object]) -> None:
        """This rank is done with a board. Once all its `members` are, `callback` runs."""
        with self._lock:
            if not self._is_closed:
                self._tell(board, members)
                self._on_release[board] = callback
                self._count(board, len(members) - 1)
                self._progress()

    def close(self) -> None:
        """Receive all mail, as MPI demands before it is finalized. Like finalizing, this waits for every rank."""

        def is_empty() -> bool:
            self._progress()
            while self._arriving and self._arriving[0][0].Test():
                self._arriving.popleft()
            return not (self._still_open or self._sending or self._arriving)

        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                # Messages keep their order, so none of this rank's arrives after this one.
                self._tell(None, range(self._communicator.size))
                wait(is_empty, pause=0.01)

    def _tell(self, board: Board | None, readers: Iterable[int]) -> None:
        own, data = self._communicator.rank, _BOARD.pack(*board) if board else b""
        self._sending += [self._communicator.Isend(data, peer, _OWN_TAG) for peer in readers if peer != own]

    def _count(self, board: Board, change: int) -> None:
        self._holders[board] += change
        if not self._holders[board]:
            del self._holders[board]
            self._on_release.pop(board)()

    def _progress(self) -> None:
        while self._sending and self._sending[0].Test():
            self._sending.popleft()
        self._sending.rotate(-1)  # A send to a rank that is stopped must not keep the later ones.
        while message := self._communicator.Improbe(status=self._status):
            source, tag = self._status.source, self._status.tag
            if tag != _OWN_TAG:
                data = np.empty(self._status.count, np.uint8).data
                self._arriving.append((message.Irecv(data), tag, source, data))
            else:
                message.Recv(released := bytearray(self._status.count))
                if released:
                    self._count(_BOARD.unpack(released), -1)
                else:
                    self._still_open.discard(source)
