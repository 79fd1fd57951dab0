"""Counts the arrivals of a signal, for any number of listeners on any threads."""

import faulthandler
import os
import signal
import tempfile
import threading


class Tally:
    """Takes over a signal while anyone listens. Without a listener, the signal takes its usual course."""

    def __init__(self, number: int) -> None:
        self.number, self.listeners, self._count = number, 0, 0
        self._previous = signal.getsignal(number)
        self._trace = None
        if _on_main_thread():
            signal.signal(number, self._note)
        else:
            # Ranks that are threads cannot set a Python handler. faulthandler's can be set from any thread, and
            # writes a traceback at each arrival, so the length of its file serves as the count.
            self._trace = tempfile.TemporaryFile()  # noqa: SIM115
            faulthandler.register(number, self._trace, all_threads=False)

    @property
    def count(self) -> int:
        """A number that grows whenever the signal arrives."""
        return os.fstat(self._trace.fileno()).st_size if self._trace else self._count

    def restore(self) -> None:
        """Give the signal back. If only the main thread can do that, it does so at the next arrival."""
        if self._trace:
            faulthandler.unregister(self.number)
            self._trace.close()
        elif not _on_main_thread():
            return
        elif signal.getsignal(self.number) == self._note:  # The program may have set its own since.
            signal.signal(self.number, signal.SIG_DFL if self._previous is None else self._previous)
        _tallies.pop(self.number, None)

    def _note(self, number: int, frame: object) -> None:
        self._count += 1
        if not self.listeners:
            self.restore()
            signal.raise_signal(number)


_tallies: dict[int, Tally] = {}
# Re-entrant, because the garbage collector may release a listener at any moment.
_lock = threading.RLock()


def listen(number: int) -> Tally:
    """Start listening to a signal."""
    with _lock:
        tally = _tallies[number] = _tallies.get(number) or Tally(number)
        tally.listeners += 1
        return tally


def release(tally: Tally) -> None:
    """Undo one `listen`."""
    with _lock:
        tally.listeners -= 1
        if not tally.listeners and _tallies.get(tally.number) is tally:
            tally.restore()


def listened_to() -> set[int]:
    """The signals that have a listener."""
    with _lock:
        return set(_tallies)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _after_fork() -> None:
    """A worker that inherited the handler would outlive the SIGTERM that is meant to end it."""
    global _lock
    _lock = threading.RLock()
    for tally in list(_tallies.values()):
        tally.restore()


os.register_at_fork(after_in_child=_after_fork)
