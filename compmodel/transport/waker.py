"""How a thread sleeps until a descriptor is ready, or another thread has news for it."""

import contextlib
import os
import select
from collections.abc import Iterable

from compmodel.transport.interrupts import interruptibly


class Waker:
    """A wake-up that comes before the sleep is kept for it."""

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)

    def sleep(
        self, seconds: float, readable: Iterable[int], writable: Iterable[int] = (), is_open: bool = True
    ) -> None:
        """With `is_open`, signal handlers may run meanwhile."""
        poller = select.poll()
        for descriptor in (self._reading, *readable):
            poller.register(descriptor, select.POLLIN)
        for descriptor in writable:
            poller.register(descriptor, select.POLLOUT)
        ready = interruptibly(poller.poll, seconds * 1000) if is_open else poller.poll(seconds * 1000)
        if (self._reading, select.POLLIN) in ready:
            os.read(self._reading, 1 << 16)

    def wake(self) -> None:
        """From any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._writing, b"\0")

    def close(self) -> None:
        """Release the pipe."""
        os.close(self._reading)
        os.close(self._writing)
