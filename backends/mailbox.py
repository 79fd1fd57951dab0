"""Carries the notes of the MPI backend, as messages on a communicator of their own."""

import threading
import time
from collections.abc import Iterable
from typing import Any

_POLL_SECONDS = 0.01


class Mailbox:
    """The notes of every model in this process, by board. It lasts as long as MPI, as notes may be on their way."""

    def __init__(self, mpi: Any, communicator: Any) -> None:
        self._communicator = communicator
        self._lock = threading.Lock()
        self._sending: list[Any] = []
        self._notes: dict[Any, dict[int, bytes]] = {}
        self._still_open = set(range(communicator.size)) - {communicator.rank}
        self._is_closed = False
        # The program may finalize MPI itself. The standard has that begin by deleting these attributes.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self.close()), True)

    def post(self, board: Any, rank: int, note: bytes, readers: Iterable[int]) -> None:
        """Replace the note of `rank` on a board, for the `readers` among the world's ranks."""
        with self._lock:
            if not self._is_closed:
                self._send((board, rank, note), readers)

    def read(self, board: Any) -> dict[int, bytes]:
        """The latest note of each rank on a board."""
        with self._lock:
            if not self._is_closed:
                self._collect()
            return dict(self._notes.get(board, {}))

    def forget_before(self, start: int) -> None:
        """Drop the boards of jobs that have ended."""
        self.read(None)
        with self._lock:
            self._notes = {board: notes for board, notes in self._notes.items() if board[0] >= start}

    def close(self) -> None:
        """Receive every note, as MPI demands before it is finalized. Like finalizing, this waits for every rank."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                # Messages keep their order, so no note of this rank's arrives after this one.
                self._send((None, self._communicator.rank, None), range(self._communicator.size))
                self._collect()
                while self._still_open or self._sending:
                    time.sleep(_POLL_SECONDS)
                    self._collect()

    def _send(self, letter: tuple[Any, int, bytes | None], readers: Iterable[int]) -> None:
        self._sending += [self._communicator.isend(letter, peer) for peer in readers if peer != self._communicator.rank]

    def _collect(self) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        while message := self._communicator.improbe():
            board, rank, note = message.recv()
            if note is None:
                self._still_open.discard(rank)
            else:
                self._notes.setdefault(board, {})[rank] = note
