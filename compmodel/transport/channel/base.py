"""What every control channel has: a link to each peer in use, and a way to wait for them.

Any thread that waits does its own reads and writes. The watchdog does them while none does.
"""

import collections
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from compmodel import limits
from compmodel.transport import interrupts
from compmodel.transport.channel.link import Handler, Link
from compmodel.transport.health import watchdog
from compmodel.transport.shm.load import LoadMeter
from compmodel.transport.waker import Waker
from compmodel.wire.messages import Message

LETTERS, PACKETS, FIRST_GROUP = range(3)
"""The lanes of the membership and of the message engine. Each group's collectives have one after those."""
FIRST_MESSAGE = 1 << 63
# Reading an empty socket takes about 1 us, and being woken thirty times that.
_SPINS, _BUSY_SPINS = 300, 5
_TURNS_IN_A_TICK = 64


def neighbours(position: int, size: int) -> set[int]:
    """The positions at a power of two either way. News passes along them, and they are all that a round needs."""
    distances = [1 << bit for bit in range((size - 1).bit_length())]
    return {(position + sign * distance) % size for distance in distances for sign in (1, -1)}


class Channel(ABC):
    """Peers are positions in the job. On the main thread, `interrupts.hold` must come before the `lock`."""

    descriptors: tuple[int, ...] = ()
    """Readable when there is something to do."""

    def __init__(self, meter: LoadMeter | None) -> None:
        self.lock = threading.RLock()
        self.links: dict[int, Link] = {}
        self.group_lanes: set[int] = set()
        self.handlers: dict[int, Handler] = {LETTERS: self.tell}
        self.letters: collections.deque[tuple[Link, Message | OSError | None]] = collections.deque()
        """In order, for the watchdog. `None` says that the link has opened, and an error that it has ended."""
        self.is_used = self.is_closed = False
        self.sleepers: set[Waker] = set()
        self.spins = range(_SPINS if meter else 0)
        self._meter, self._wakers = meter, [Waker()]

    @abstractmethod
    def link(self, peer: int) -> Link:
        """The link to a peer, which is made at its first use. The caller has the lock."""

    @abstractmethod
    def progress(self) -> bool:
        """Do what can be done now on all links, and say whether there was anything. The caller has the lock."""

    def longest_sleep(self, waited: float) -> float:
        """How long a thread that has `waited` may leave it to the `descriptors`."""
        return math.inf

    def tell(self, link: Link, letter: Message | OSError | None) -> None:
        """Pass a letter on. It is not acted on here, because that takes other locks."""
        self.letters.append((link, letter))
        watchdog.wake()

    def post_letter(self, peer: int, letter: bytes) -> None:
        """Send without waiting, from any thread. An empty letter only makes the link."""
        with interrupts.held(), self.lock:
            if not self.is_closed and (link := self.link(peer)) and letter:
                link.post(LETTERS, letter)

    def close_lane(self, number: int) -> None:
        """A group's calls are over, and its memory may go."""
        with self.lock:
            self.group_lanes.discard(number)
            for link in self.links.values():
                link.close_lane(number)
                link.detach()

    def wake_sleepers(self) -> None:
        """What they wait for may have been done by this thread."""
        for waker in self.sleepers:
            waker.wake()

    def adapt_spins(self) -> None:
        """Spinning has not paid. On a busy host it takes time from the rank that is awaited."""
        if self._meter:
            self.spins = range(_BUSY_SPINS if self._meter.is_busy() else _SPINS)

    def sleep(self, done: Callable[[], object], seconds: float) -> None:
        """Work on the links until `done()`, for up to `seconds`, without using the processor in between."""
        end = time.monotonic() + seconds
        with self.lock:
            waker = self._wakers.pop() if self._wakers else Waker()
        try:
            while True:
                with self.lock:
                    self.is_used = True
                    self.sleepers.discard(waker)
                    self.progress()
                    if done() or (left := end - time.monotonic()) <= 0:
                        return
                    self.sleepers.add(waker)
                waker.sleep(left, self.descriptors)
        finally:
            with self.lock:
                self.sleepers.discard(waker)
                waker.close() if self.is_closed else self._wakers.append(waker)

    def serve(self) -> tuple[int, ...]:
        """The watchdog's turn. Returns what should wake it: nothing, if it would take packets from their reader."""
        was_used, self.is_used = self.is_used, False
        for _ in range(1 if was_used else _TURNS_IN_A_TICK):
            with self.lock:
                if self.is_closed or not self.progress():
                    return () if was_used else self.descriptors
        return ()

    def close(self, seconds: float = limits.CLOSING_SECONDS) -> None:
        """Release everything, once what has been sent has left, or after `seconds`."""
        with self.lock:
            self.is_closed, self.descriptors = True, ()
            self.wake_sleepers()
            while self._wakers:
                self._wakers.pop().close()
            self.handlers.clear()
