"""Carries a reporter's letters between hosts. It has a thread, because the backend may block when a link is cut."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable

from compmodel.model import OutOfBand

_POLL_SECONDS, _HURRIED_SECONDS, _HURRY_LASTS = 0.25, 0.02, 2.0
# The polls of a whole job, since one store may answer them all.
_POLLS_A_SECOND = 2000


class Courier:
    """Hands what arrives to `deliver`."""

    def __init__(self, model: OutOfBand, size: int, deliver: Callable[[bytes], None]) -> None:
        self.interval = max(_POLL_SECONDS, size / _POLLS_A_SECOND)
        self._model, self._deliver = model, deliver
        self._outgoing: collections.deque[tuple[bytes, int]] = collections.deque()
        self._wakeup, self._hurries_until, self._is_open = threading.Event(), 0.0, True
        self._thread = threading.Thread(target=self._serve, name="compmodel-courier", daemon=True)
        self._thread.start()

    def post(self, data: bytes, dst: int, awaits_answer: bool) -> None:
        """Send in the background."""
        if self._is_open:
            self._outgoing.append((data, dst))
            if awaits_answer:
                self._hurries_until = time.monotonic() + _HURRY_LASTS
            self._wakeup.set()

    def close(self) -> None:
        """End the thread."""
        self._is_open = False
        self._wakeup.set()
        self._thread.join(1)

    def _serve(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            while self._is_open:
                self._wakeup.clear()
                while self._outgoing:
                    self._model.send_out_of_band(*self._outgoing.popleft())
                self._deliver(self._model.recv_out_of_band())
                if self._is_open:
                    self._wakeup.wait(_HURRIED_SECONDS if time.monotonic() < self._hurries_until else self.interval)
        self._is_open = False
