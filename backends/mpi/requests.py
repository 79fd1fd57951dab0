"""Waits for the requests of MPI's messages. One thread polls for all, since there may be one for each peer."""

import contextlib
import queue
import threading
from typing import Any

from compmodel.waiting import wait

_PAUSE_SECONDS = 0.02
given_up: list[Any] = []
"""Requests that MPI cannot cancel, with the buffers into which it may yet write."""


class RequestPoller:
    """Its thread starts with the first request that is not done at once."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._lock = mpi, threading.Lock()
        self._awaited: list[tuple[Any, queue.SimpleQueue[bool], tuple[str, object]]] = []
        self._thread: threading.Thread | None = None
        self._has_news = threading.Event()
        self._is_closed = False

    def run(self, start: Any, buffer: Any, peer: int, tag: int, owner: object) -> None:
        """Start a transfer and wait for it. `owner` holds the memory of `buffer`."""
        outcome: queue.SimpleQueue[bool] = queue.SimpleQueue()
        with self._lock:
            if self._is_closed:
                raise ConnectionError("the job has ended")
            if (request := start(buffer, peer, tag)).Test():
                return
            self._awaited.append((request, outcome, (start.__name__, owner)))
            self._has_news.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="compmodel-mpi", daemon=True)
                self._thread.start()
        if not outcome.get():
            raise ConnectionError("the job has ended")

    def close(self) -> None:
        """End every wait. MPI is not called again."""
        with self._lock:
            self._is_closed = True
            while self._awaited:
                request, outcome, (method, owner) = self._awaited.pop()
                if method == "Irecv":
                    with contextlib.suppress(self._mpi.Exception):
                        request.Cancel()
                if not request.Test():
                    given_up.append((request, owner))
                outcome.put(False)
            self._has_news.set()
        if self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while not self._is_closed:
            wait(self._poll, pause=_PAUSE_SECONDS, sleep=self._has_news.wait)
            self._has_news.clear()

    def _poll(self) -> bool:
        with self._lock:
            finished = self._awaited and self._mpi.Request.Testsome([request for request, _, _ in self._awaited])
            for index in sorted(finished or (), reverse=True):
                self._awaited.pop(index)[1].put(True)
        return self._is_closed or self._has_news.is_set()
