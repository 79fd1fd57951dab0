"""Waits on another thread, so that the caller can walk away from a wait that nothing ends."""

import queue
import threading
from collections.abc import Callable

_JOIN_SECONDS = 0.2
_LOOK_SECONDS = 0.25


class Waiter:
    """One thread, which runs one wait at a time."""

    def __init__(self) -> None:
        self._waits: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def run(self, wait: Callable[[], None], look: Callable[[], None] = lambda: None) -> None:
        """Call `wait`, and return when it does. `release` ends the wait, and so may `look`, by raising meanwhile."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="compmodel-waiter", daemon=True)
            self._thread.start()
        self._waits.put(wait)
        while True:
            try:
                error = self._outcomes.get(timeout=_LOOK_SECONDS)
                break
            except queue.Empty:
                pass
            look()
        if error:
            raise error

    def release(self) -> None:
        """From any thread: make `run` raise."""
        self._outcomes.put(InterruptedError("the wait was interrupted"))

    def close(self) -> bool:
        """End the thread, and say whether it ended. One that never wakes cannot disturb Python's exit."""
        self._waits.put(None)
        if self._thread:
            self._thread.join(_JOIN_SECONDS)
        return not (self._thread and self._thread.is_alive())

    def _serve(self) -> None:
        while wait := self._waits.get():
            try:
                wait()
                outcome = None
            except Exception as error:
                outcome = error
            del wait  # It holds the tensors.
            self._outcomes.put(outcome)
