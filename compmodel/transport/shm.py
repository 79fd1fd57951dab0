"""The transport of ranks that share a host.

In each step a rank writes its slot, posts every peer's semaphore, and takes one post from each peer. Steps alternate
between two sides of slots and semaphores. A rank cannot finish step `n + 1` before all have begun it, so when it
writes step `n + 2`, no one is still reading step `n`. Meanwhile writing one step overlaps with reading the last.
The semaphores also order the writes, which a flag in memory would not do on ARM.
"""

import _signal  # type: ignore[import-not-found, unused-ignore]
import signal
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compmodel import limits
from compmodel.transport import segment as segments
from compmodel.transport.base import Transport
from compmodel.transport.lane import Targets, aligned_part
from compmodel.transport.roll import Note, Roll
from compmodel.transport.segment import NOTE_BYTES, SLOT_HEADER_BYTES, Segment
from compmodel.wire.buffers.streams import Span, pack, unpack
from compmodel.wire.messages import Message

# The call's key, the payload's length and the step. A small payload follows in the same cache line.
_HEADER = struct.Struct("<8sQQ")
_HEADER_BYTES = _HEADER.size
_write_header, _read_header = _HEADER.pack_into, _HEADER.unpack_from
_NO_KEY = bytes(8)
# A look at a semaphore takes about 40 ns. Falling asleep and being woken takes a thousand times that.
_SPINS = 5000
_SMALLEST_STEP = 64 * limits.KIB
_STEPS_TO_OVERLAP = 8
_SIGNALS = [int(number) for number in signal.valid_signals()]


class _Side(NamedTuple):
    mine: int
    slots: list[int]
    posts: list[Callable[[], None]]
    semaphore: Any
    data: list[memoryview]


class ShmTransport(Transport):
    """Rounds and bulk steps through a segment that all the ranks have mapped."""

    name = "shared memory"
    reason = "the ranks share a host"
    notes_are_cheap = True

    def __init__(self, roll: Roll, segment: Segment, backend: Transport, spin: bool) -> None:
        super().__init__(roll, backend.timeout)
        self.part_bytes = segment.slot_bytes // 4
        self.device_lane = backend.device_lane
        self._backend = backend
        self._segment = segment
        self._memory = segment.memory
        self._capacity = segment.slot_bytes
        self._stripe = aligned_part(segment.slot_bytes, self.size)
        self._spins = range(_SPINS if spin else 1)
        self._sides = [self._side(0), self._side(1)]

    def _side(self, side: int) -> _Side:
        slots = [self._segment.slot_at(rank, side) for rank in range(self.size)]
        semaphores = self._segment.semaphores[side::2]
        data = [memoryview(self._memory)[at + SLOT_HEADER_BYTES :][: self._capacity] for at in slots]
        posts = [semaphores[peer].release for peer in self.roll.peers]
        return _Side(slots[self.rank], slots, posts, semaphores[self.rank], data)

    def agree(self, key: bytes, payload: bytes, speaker: int | None = None) -> list[Message] | None:
        self.step = step = self.step + 1
        mine, slots, posts, semaphore, _ = self._sides[step & 1]
        memory, capacity, length = self._memory, self._capacity, len(payload)
        _write_header(memory, mine, key, length, step)
        if 0 < length <= capacity:
            memory[mine + _HEADER_BYTES : mine + _HEADER_BYTES + length] = payload
        self._meet(posts, semaphore)

        payloads: list[Message] = []
        overflowed = length > capacity
        for slot in slots:
            if slot == mine:
                payloads.append(payload)
                continue
            their_key, length, _ = _read_header(memory, slot)
            if their_key != key:
                return None
            if length > capacity:
                overflowed, length = True, 0
            payloads.append(memory[slot + _HEADER_BYTES : slot + _HEADER_BYTES + length] if length else b"")
        if overflowed:
            payloads = self._share_payloads(payload, [_read_header(memory, slot)[1] for slot in slots], None)
        return payloads if speaker is None else [payloads[speaker]]

    def capacity(self, speaker: int | None) -> int:
        return min(limits.INLINE_BYTES, self._capacity)

    def share_bytes(self, senders: int, total: int) -> int:
        # Several steps even for a mid-sized value, so that copying out overlaps with copying in.
        return min(self._capacity, max(_SMALLEST_STEP, aligned_part(total, _STEPS_TO_OVERLAP)))

    def deal_bytes(self) -> int:
        return self._stripe

    def share_step(self, spans: Sequence[Span], sizes: Sequence[int], targets: Targets) -> list[Span]:
        side = self._begin_step()
        pack(spans, side.data[self.rank])
        return self._end_step(side, 0, sizes, targets)

    def deal_step(
        self, outgoing: Sequence[Sequence[Span]], sizes: Sequence[int], targets: Targets, width: int
    ) -> list[Span]:
        side = self._begin_step()
        for rank, spans in enumerate(outgoing):
            pack(spans, side.data[self.rank], rank * self._stripe)
        return self._end_step(side, self.rank * self._stripe, sizes, targets)

    def _begin_step(self) -> _Side:
        self.step += 1
        side = self._sides[self.step & 1]
        _write_header(self._memory, side.mine, _NO_KEY, 0, self.step)
        return side

    def _end_step(self, side: _Side, start: int, sizes: Sequence[int], targets: Targets) -> list[Span]:
        self._meet(side.posts, side.semaphore)
        if targets is None:
            return [data[start : start + size] for data, size in zip(side.data, sizes, strict=True)]
        for peer in self.roll.peers:
            if sizes[peer]:
                unpack(side.data[peer][start:], targets[peer])
        return []

    def _meet(self, posts: list[Callable[[], None]], semaphore: Any) -> None:
        for post in posts:
            post()
        for _ in posts:
            for _ in self._spins:
                if semaphore.value:
                    semaphore.acquire()
                    break
            else:
                self._sleep_on(semaphore)

    def _sleep_on(self, semaphore: Any) -> None:
        since = time.monotonic()
        try:
            while not _acquire(semaphore, min(limits.CHECK_SECONDS, self.timeout)):
                error = self.failure or self._check_wait(since, threading.get_ident())
                if error and not semaphore.value:
                    raise error
        except BaseException:
            # A peer that comes late must not complete a call that this rank has given up.
            _write_header(self._memory, self._sides[self.step & 1].mine, _NO_KEY, 0, self.step)
            raise

    def abandon(self, error: BaseException) -> None:
        super().abandon(error)
        self._backend.abandon(error)

    def close(self, traceback: str | None = None) -> None:
        super().close(traceback)
        self._backend.close(traceback)
        self._sides.clear()
        self._segment.close()
        vars(self).pop("_memory", None)

    def _leave(self, note: Note) -> None:
        start, data = self._segment.note_at(self.rank), note.pack()[: NOTE_BYTES - 1]
        self._memory[start : start + len(data)] = data

    def _notes(self) -> dict[int, Note]:
        notes = {}
        for peer in self.roll.peers:
            start = self._segment.note_at(peer)
            last_note = Note.unpack(self._memory[start : self._memory.find(b"\0", start)])
            step = max(_read_header(self._memory, side.slots[peer])[2] for side in self._sides)
            notes[peer] = last_note or Note(step)
        return notes


def _acquire(semaphore: Any, seconds: float) -> bool:
    # When a signal interrupts its wait, posix_ipc runs the handler and discards what that raises, SystemExit included.
    # So signals are held back until the wait is over. `signal`'s own wrapper would cost more than the wake-up.
    mask = _signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        semaphore.acquire(seconds)
    except (segments.posix_ipc.BusyError, segments.posix_ipc.SignalError):
        return False
    finally:
        _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True
