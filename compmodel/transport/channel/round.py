"""The round over the control channel, and the wait that it shares with the steps there.

It is Bruck's all-gather. In each stage a rank sends all that it has to the rank at a distance before it, and so doubles
that. Two ranks need one trip, and each payload reaches each rank once.
"""

import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from compmodel import limits
from compmodel.transport import interrupts
from compmodel.transport.channel.base import FIRST_GROUP, Channel
from compmodel.transport.channel.link import Link
from compmodel.transport.health.monitor import CallInfo, PeerMonitor
from compmodel.transport.path import join_payloads, split_payloads
from compmodel.waiting import Deadline
from compmodel.wire.messages import Message

# The call's key, the longest wait, and whether the keys that the sender has heard of are equal.
_HEADER = struct.Struct("<8sI?3x")
_HEADER_BYTES, _pack, _unpack = _HEADER.size, _HEADER.pack, _HEADER.unpack_from
# For all senders together. Up to that, copying a payload costs less than another trip.
_INLINE_FACTOR = 4


class DirectRound:
    """Among those `members` of the monitor's group, which are given by their positions in it."""

    def __init__(self, channel: Channel, monitor: PeerMonitor, members: Sequence[int]) -> None:
        self.channel, self._monitor, self.lane = channel, monitor, FIRST_GROUP + monitor.number
        self.rank, self.size = members.index(monitor.rank), len(members)
        self.places = [monitor.places[member] for member in members]
        self.waited, self.longest_wait = 0.0, 0
        self._stages: list[tuple[Link, Link, Any, int]] = []

    @staticmethod
    def capacity_among(size: int, root: int | None) -> int:
        """As `capacity`, for a round of `size` ranks."""
        return _INLINE_FACTOR * limits.INLINE_BYTES // max(size if root is None else 2, 2)

    def capacity(self, root: int | None) -> int:
        return self.capacity_among(self.size, root)

    def agree(self, call: CallInfo, key: bytes, payload: Message, root: int | None) -> Sequence[Message] | None:
        channel, rank, are_equal = self.channel, self.rank, True
        held, lock = [payload if root is None or root == rank else b""], channel.lock
        is_held = interrupts.hold()
        try:
            channel.is_used = True
            for target, source, pieces, count in self._stages or self._connect():
                with lock:
                    body = held[0] if count == 1 else join_payloads(held[:count])
                    target.post(self.lane, _pack(key, self.longest_wait, are_equal), body)
                for _ in channel.spins:
                    if pieces:
                        break
                    with lock:
                        source.pump()
                if not pieces or target.backlog:
                    self.wait(call, {source, target}, partial(_has_swapped, pieces, target, target.queued))
                try:
                    their_key, their_wait, are_equal_there = _unpack(packet := pieces.popleft())
                except IndexError:  # Another thread has ended the group.
                    raise self._monitor.failure from None  # type: ignore[misc]
                are_equal = are_equal and are_equal_there and their_key == key
                if their_wait > self.longest_wait:
                    self.longest_wait = their_wait
                held += [packet[_HEADER_BYTES:]] if count == 1 else split_payloads(packet[_HEADER_BYTES:], count)[0]
        finally:
            if is_held:
                interrupts.release()
        if not are_equal:
            return None
        return held[-rank:] + held[:-rank] if root is None else [held[root - rank]]

    def wait(self, call: CallInfo, links: set[Link], done: Callable[[], object]) -> None:
        """Work on `links` until `done()`. The caller holds the signal handlers back."""
        channel, spins = self.channel, 0
        while spins < len(channel.spins):
            if done():
                return
            with channel.lock:
                spins = 0 if [link for link in links if link.pump()] else spins + 1
        channel.adapt_spins()
        since, seconds = time.monotonic(), min(limits.CHECK_SECONDS, call.timeout)
        channel.sleep(done, seconds)
        deadline = Deadline(call.timeout, since)
        while not done():
            if (error := self._monitor.check(call, deadline)) and (error is self._monitor.failure or not done()):
                raise error
            channel.sleep(done, seconds)
        self.waited += time.monotonic() - since

    def _connect(self) -> list[tuple[Link, Link, Any, int]]:
        with self.channel.lock:
            for distance in (1 << bit for bit in range((self.size - 1).bit_length())):
                target, source = (
                    self.channel.link(self.places[(self.rank + d) % self.size]) for d in (-distance, distance)
                )
                self._stages.append(
                    (target, source, source.lane(self.lane).pieces, min(distance, self.size - distance))
                )
        return self._stages


def _has_swapped(pieces: Sequence[object], target: Link, end: int) -> bool:
    return bool(pieces) and target.written >= end
