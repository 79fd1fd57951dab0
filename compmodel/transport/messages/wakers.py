"""How a thread sleeps until a packet may have come, or another thread has news for it."""

import contextlib
import os
import queue
import select
from typing import Protocol

from compmodel.transport.messages.pipes import Inbox


class Waker(Protocol):
    """A wake-up that comes before the sleep is kept for it."""

    def sleep(self, seconds: float) -> None: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...


class QueueWaker:
    """For a rank whose packets all come through other threads."""

    def __init__(self) -> None:
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def sleep(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)
            while not self._wakeups.empty():
                self._wakeups.get()

    def wake(self) -> None:
        self._wakeups.put(None)

    def close(self) -> None:
        """It holds nothing."""


class PipeWaker:
    """Also wakes when the rank's pipe has a packet, or a peer's full pipe has room."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox, self._pipe = inbox, inbox.pipe.fileno()
        self._event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def sleep(self, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._event, select.POLLIN)
        poller.register(self._pipe, select.POLLIN)
        for connection in self._inbox.congested.copy():
            with contextlib.suppress(TypeError, ValueError):  # It has been closed meanwhile.
                poller.register(connection.pipe, select.POLLOUT)  # type: ignore[arg-type]
        if (self._event, select.POLLIN) in poller.poll(seconds * 1000):
            os.eventfd_read(self._event)

    def wake(self) -> None:
        os.eventfd_write(self._event, 1)

    def close(self) -> None:
        os.close(self._event)
