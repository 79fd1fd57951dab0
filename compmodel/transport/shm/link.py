"""The round and the data path of ranks that share a host.

In each step a rank writes its slot, posts every peer's semaphore, and takes one post from each peer. Steps alternate
between two sides of slots and semaphores. A rank cannot finish step `n + 1` before all have begun it, so when it
writes step `n + 2`, no one is still reading step `n`. Meanwhile writing one step overlaps with reading the last.
The semaphores also order the writes, which a flag in memory would not do on ARM.
"""

import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from compmodel import limits
from compmodel.transport import algorithms
from compmodel.transport.health.monitor import CallInfo, PeerMonitor
from compmodel.transport.path import Answerer, DataPath, Outputs, Step, aligned_part
from compmodel.transport.shm.load import LoadMeter
from compmodel.transport.shm.segment import SLOT_HEADER_BYTES, Segment
from compmodel.waiting import Deadline, wait
from compmodel.wire.buffers.streams import Span, pack, unpack
from compmodel.wire.messages import Message

# The call's key, the payload's length, whether the rank is busy, and its last wait.
# A small payload follows in the same cache line.
_HEADER = struct.Struct("<8sQ?3xI")
_HEADER_BYTES = _HEADER.size
_write_header, _read_header = _HEADER.pack_into, _HEADER.unpack_from
_NO_KEY, _WITHDRAWN, _TOO_LONG, _ANSWERING = bytes(8), b"withdraw", b"too long", b"answer.."
# What a leader's reply starts with: its answer is here, or it follows, or the question must be asked in a full round.
_HERE, _FOLLOWS, _ASK_AGAIN = b"=", b">", b"?"
# Reading a semaphore takes about 40 ns. Falling asleep and being woken takes a thousand times that.
_SPINS = 5000
# On a busy host a peer may have no core, and spinning spends this rank's own time slice.
_BUSY_SPINS = 200
_SMALLEST_STEP = 64 * limits.KIB
_STEPS_TO_OVERLAP = 8


class _Side(NamedTuple):
    mine: int
    slots: list[int]
    """Those that this rank reads."""
    posts: list[Callable[[], None]]
    awaited: Sequence[int]
    semaphore: Any
    data: tuple[list[memoryview], list[memoryview]]
    """Each rank's slot, and each rank's wide one."""


class ShmLink(DataPath):
    """Rounds and steps in a segment that all its ranks have mapped. They share its slots, and count as one series.

    `members` are their positions in the monitor's group.
    """

    def __init__(self, monitor: PeerMonitor, members: Sequence[int], segment: Segment, meter: LoadMeter | None) -> None:
        self.rank, self.size = members.index(monitor.rank), len(members)
        self._monitor, self.members, self._segment, self._memory = monitor, members, segment, segment.memory
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._capacity = segment.slot_bytes
        self.meter = meter
        """`None` if the ranks must never spin."""
        self._is_busy = not meter
        """What this rank says of itself in each round."""
        self._is_wide = False
        """Whether any rank said so in the last round, so that all take long steps."""
        self._spins = range(_SPINS if meter else 1)
        self._sides = [self._side(0), self._side(1)]
        self._star_sides = list(map(self._star, self._sides))
        self.step, self.waited, self.longest_wait = 0, 0.0, 0

    def _side(self, side: int) -> _Side:
        segment, ranks = self._segment, range(self.size)
        slots, semaphores = [segment.slot_at(rank, side) for rank in ranks], segment.semaphores[side::2]
        data = [memoryview(self._memory)[at + SLOT_HEADER_BYTES :][: self._capacity] for at in slots]
        wide = [segment.wide_slot(rank, side) for rank in ranks] if segment.wide else data
        posts = [semaphores[peer].release for peer in self._peers]
        return _Side(slots[self.rank], slots, posts, self._peers, semaphores[self.rank], (data, wide))

    def _star(self, side: _Side) -> _Side:
        """For a step in which the others meet only the first rank, and that one posts them when it has a reply."""
        if self.rank == 0:
            return side._replace(posts=[])
        return side._replace(slots=side.slots[:1], posts=side.posts[:1], awaited=[0])

    def agree(
        self, call: CallInfo, key: bytes, payload: bytes, root: int | None, sides: list[_Side] | None = None
    ) -> list[Message] | None:
        self.step = step = self.step + 1
        mine, slots, posts, awaited, semaphore, _ = (sides or self._sides)[step & 1]
        memory, capacity, length = self._memory, self._capacity, len(payload)
        _write_header(memory, mine, key, length, is_wide := self._is_busy, self.longest_wait)
        if 0 < length <= capacity:
            memory[mine + _HEADER_BYTES : mine + _HEADER_BYTES + length] = payload
        for post in posts:
            post()
        self._await_peers(call, awaited, semaphore)

        payloads: list[Message] = []
        overflowed = length > capacity
        for slot in slots:
            if slot == mine:
                payloads.append(payload)
                continue
            their_key, length, is_busy, their_wait = _read_header(memory, slot)
            if their_key != key:
                if their_key == _WITHDRAWN:  # So that rank has not come after all, and its letter is about to say why.
                    self._sleep_on(call, semaphore)
                return None
            if is_busy:
                is_wide = True
            if their_wait:
                self.longest_wait = max(self.longest_wait, their_wait)
            if length > capacity:
                overflowed, length = True, 0
            payloads.append(memory[slot + _HEADER_BYTES : slot + _HEADER_BYTES + length] if length else b"")
        self._is_wide = is_wide
        if overflowed:
            lengths = [_read_header(memory, slot)[1] for slot in slots]
            payloads = algorithms.all_gather_payloads(self, call, payload, lengths)
        return payloads if root is None else [payloads[root]]

    def ask_leader(self, call: CallInfo, key: bytes, payload: bytes, answerer: Answerer) -> Message:
        """The first rank's answer to what `agree` would return. Each other rank sleeps once, and not for every peer."""
        key_here, payload_here = (key, payload) if len(payload) <= self._capacity else (_TOO_LONG, b"")
        found, answer = self.agree(call, key_here, payload_here, None, self._star_sides), b""
        if self.rank:
            reply = found[0] if found else _ASK_AGAIN
        else:
            reply, side = _ASK_AGAIN, self._sides[self.step & 1]
            if found and key_here != _TOO_LONG:
                reply = _HERE + answer if len(answer := answerer(found)) < self._capacity else _FOLLOWS
            _write_header(self._memory, side.mine, key_here, len(reply), self._is_wide, self.longest_wait)
            self._memory[side.mine + _HEADER_BYTES : side.mine + _HEADER_BYTES + len(reply)] = reply
            for post in side.posts:
                post()
        if reply[:1] == _HERE:
            return memoryview(reply)[1:]
        if reply == _ASK_AGAIN:
            found = self.agree(call, key, payload, None)
            answer = b"" if self.rank else answerer(found)
        return self.agree(call, _ANSWERING, answer, 0)[0]  # type: ignore[index]

    def capacity(self, root: int | None) -> int:
        return min(limits.INLINE_BYTES, self._capacity)

    def all_gather_bytes(self, senders: int, total: int) -> int:
        if self._is_wide:
            return len(self._sides[0].data[True][0])
        # Several steps even for a mid-sized value, so that copying out overlaps with copying in.
        return min(self._capacity, max(_SMALLEST_STEP, aligned_part(total, _STEPS_TO_OVERLAP)))

    def all_to_all_bytes(self) -> int:
        return aligned_part(len(self._sides[0].data[self._is_wide][0]), self.size)

    def all_gather(self, call: CallInfo, spans: Sequence[Span], sizes: Sequence[int], outputs: Outputs) -> Step:
        return partial(self._complete, call, self._publish([spans], 0), 0, sizes, outputs)

    def all_to_all(
        self, call: CallInfo, inputs: Sequence[Sequence[Span]], sizes: Sequence[int], outputs: Outputs, width: int
    ) -> Step:
        return partial(
            self._complete,
            call,
            self._publish(inputs, self.all_to_all_bytes()),
            self.rank * self.all_to_all_bytes(),
            sizes,
            outputs,
        )

    def _publish(self, stripes: Sequence[Sequence[Span]], width: int) -> _Side:
        self.step += 1
        side = self._sides[self.step & 1]
        _write_header(self._memory, side.mine, _NO_KEY, 0, False, 0)
        for index, spans in enumerate(stripes):
            pack(spans, side.data[self._is_wide][self.rank], index * width)
        for post in side.posts:
            post()
        return side

    def _complete(self, call: CallInfo, side: _Side, start: int, sizes: Sequence[int], outputs: Outputs) -> list[Span]:
        self._await_peers(call, side.awaited, side.semaphore)
        slots = side.data[self._is_wide]
        if outputs is None:
            return [data[start : start + size] for data, size in zip(slots, sizes, strict=True)]
        for peer in self._peers:
            if sizes[peer]:
                unpack(slots[peer][start:], outputs[peer])
        return []

    def _await_peers(self, call: CallInfo, peers: Sequence[object], semaphore: Any) -> None:
        for _ in peers:
            for _ in self._spins:
                if semaphore.acquire(False):
                    break
            else:
                self._sleep_on(call, semaphore)

    def _sleep_on(self, call: CallInfo, semaphore: Any) -> None:
        if self.meter:
            self._is_busy = self.meter.is_busy()
            self._spins = range(_BUSY_SPINS if self._is_busy else _SPINS)
        since, seconds = time.monotonic(), min(limits.CHECK_SECONDS, call.timeout)
        try:
            if not semaphore.acquire(True, seconds):
                self._keep_waiting(call, semaphore, seconds, Deadline(call.timeout, since))
        except BaseException:
            # A peer that comes late must not complete a call that this rank has given up.
            # Only the key changes, or one that is reading now could pair the old key with another length.
            mine = self._sides[self.step & 1].mine
            self._memory[mine : mine + len(_WITHDRAWN)] = _WITHDRAWN
            raise
        self.waited += time.monotonic() - since

    def _keep_waiting(self, call: CallInfo, semaphore: Any, seconds: float, deadline: Deadline) -> None:
        def check() -> None:
            if (error := self._monitor.check(call, deadline)) and semaphore._is_zero():
                raise error

        check()
        wait(partial(semaphore.acquire, True, seconds), check, pause=0)

    def close(self) -> None:
        self._sides.clear()
        self._star_sides.clear()
        self._segment.close()
        vars(self).pop("_memory", None)
