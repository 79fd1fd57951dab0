"""Carries the notes of the MPI backend, as messages on a communicator of their own."""

import collections
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from compmodel.waiting import wait

Board = tuple[int, int]
"""Names a model: the number of its job in this process, and its own within that job."""
OUT_OF_BAND = -1
"""In place of a rank: the note replaces none, and is taken once."""


class Mailbox:
    """The notes of every model in this process, by board. It lasts as long as MPI, as notes may be on their way."""

    def __init__(self, mpi: Any, communicator: Any) -> None:
        self._communicator = communicator
        self._lock = threading.Lock()
        self._sending: list[Any] = []
        self._notes: dict[Board, dict[int, bytes]] = {}
        self._out_of_band: dict[Board, list[bytes]] = {}
        self._before_closing: Callable[[], object] = lambda: None
        self._holders: collections.Counter[Board] = collections.Counter()
        """How many members have yet to release a board. It is negative until this rank has."""
        self._on_release: dict[Board, Callable[[], object]] = {}
        self._still_open = set(range(communicator.size)) - {communicator.rank}
        self._is_closed = False
        # The program may finalize MPI itself. The standard has that begin by deleting these attributes.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self.close()), True)

    def post(self, board: Board, rank: int, note: bytes, readers: Iterable[int]) -> None:
        """Replace the note of `rank` on a board, for the `readers` among the world's ranks."""
        with self._lock:
            if not self._is_closed:
                self._send((board, rank, note), readers)

    def read(self, board: Board) -> dict[int, bytes]:
        """The latest note of each rank on a board."""
        with self._lock:
            if not self._is_closed:
                self._collect()
            return dict(self._notes.get(board, {}))

    def release(self, board: Board, members: Sequence[int], callback: Callable[[], object]) -> None:
        """This rank is done with a board. Once all its `members` are, its notes go, and `callback` runs."""
        with self._lock:
            if not self._is_closed:
                self._send((board, 0, None), members)
                self._on_release[board] = callback
                self._count(board, len(members) - 1)

    def take_out_of_band(self, board: Board) -> bytes:
        """What has been posted for this rank as `OUT_OF_BAND`."""
        with self._lock:
            if not self._is_closed:
                self._collect()
            return b"".join(self._out_of_band.pop(board, ()))

    def start_job(self, first: Board, before_closing: Callable[[], object]) -> None:
        """Drop the notes of jobs that have ended. `before_closing` runs if MPI is finalized during this one."""
        self.read(first)
        with self._lock:
            self._before_closing, self._out_of_band = before_closing, {}
            self._notes = {board: notes for board, notes in self._notes.items() if board >= first}

    def close(self) -> None:
        """Receive every note, as MPI demands before it is finalized. Like finalizing, this waits for every rank."""

        def is_empty() -> bool:
            self._collect()
            return not (self._still_open or self._sending)

        self._before_closing()
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                # Messages keep their order, so no note of this rank's arrives after this one.
                self._send((None, self._communicator.rank, None), range(self._communicator.size))
                wait(is_empty, pause=0.01)

    def _send(self, message: tuple[Board | None, int, bytes | None], readers: Iterable[int]) -> None:
        self._sending += [
            self._communicator.isend(message, peer) for peer in readers if peer != self._communicator.rank
        ]

    def _count(self, board: Board, change: int) -> None:
        self._holders[board] += change
        if not self._holders[board]:
            del self._holders[board]
            self._notes.pop(board, None)
            self._on_release.pop(board)()

    def _collect(self) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        while message := self._communicator.improbe():
            board, rank, note = message.recv()
            if board is None:
                self._still_open.discard(rank)
            elif note is None:
                self._count(board, -1)
            elif rank == OUT_OF_BAND:
                self._out_of_band.setdefault(board, []).append(note)
            else:
                self._notes.setdefault(board, {})[rank] = note
