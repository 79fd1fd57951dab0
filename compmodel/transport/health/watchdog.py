"""The process's one standing thread. It serves the control channels while no call does, and keeps the time.

Nothing that runs on it may wait for another rank.
"""

import contextlib
import logging
import multiprocessing.connection
import os
import socket
import threading
from collections.abc import Callable, Iterable

from compmodel import limits
from compmodel.waiting import pool

Poll = Callable[[], Iterable[int] | None]
"""Called ten times a second, and whenever one of the descriptors that any poll last returned is readable."""


class _Watchdog:
    def __init__(self) -> None:
        self.polls: list[Poll] = []
        self.writer, self.reader = socket.socketpair()
        self.writer.setblocking(False)
        self.thread = threading.Thread(target=self._run, name="compmodel-watchdog", daemon=True)

    def _run(self) -> None:
        with self.reader, self.writer:
            while polls := self.polls.copy():
                descriptors: set[int] = set()
                while polls:
                    try:
                        descriptors.update(polls.pop(0)() or ())
                    except Exception:  # Without this thread, no loss would be heard of.
                        logging.getLogger("compmodel").exception("compmodel: a check of the watchdog has failed")
                if self.reader in multiprocessing.connection.wait([self.reader, *descriptors], limits.CHECK_SECONDS):
                    self.reader.recv(1 << 16)

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self.writer.send(b"\0")


_lock = threading.RLock()
_running: _Watchdog | None = None


def watch(poll: Poll) -> None:
    """Call `poll` from now on."""
    global _running
    with _lock:
        _running = _running or _Watchdog()
        _running.polls.append(poll)
        _running.wake() if _running.thread.ident else _running.thread.start()


def unwatch(poll: Poll) -> None:
    """Stop calling `poll`. With the last one the thread ends, and so do the pool's idle ones."""
    global _running
    with _lock:
        if not (ending := _running) or poll not in ending.polls:
            return
        ending.polls.remove(poll)
        if ending.polls:
            return
        _running = None
    ending.wake()
    if threading.current_thread() is not ending.thread:
        ending.thread.join()
    pool.rest()


def wake() -> None:
    """Have the polls called now."""
    if running := _running:
        running.wake()


def _forget_in_child() -> None:
    global _lock, _running
    if _running:
        _running.writer.close()
        _running.reader.close()
    _lock, _running = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
