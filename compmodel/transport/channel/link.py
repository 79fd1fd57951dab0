"""The framing on the link to one peer. It does no I/O of its own.

A link carries many *lanes*, each in order. A frame is a header and then bytes of one lane. It is either a *packet*,
which is delivered whole, or a part of the lane's stream, which goes straight to the memory that its reader has named.
Nothing here waits: what cannot be written yet is kept, and so is what has come before its reader.
"""

import collections
import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from compmodel import limits
from compmodel.wire.messages import Message

# The lane, the size of what follows, and whether that is a packet.
_HEADER = struct.Struct("<QQ?")
_HEADER_BYTES, _pack, _unpack = _HEADER.size, _HEADER.pack, _HEADER.unpack_from
# A shorter packet is joined to its header, which is quicker than writing two parts.
_JOINED_BYTES = 16 * limits.KIB
_MOST_PARTS = 512

Handler = Callable[["Link", Message], None]


class Lane:
    """What has come on one lane of one link, and where the rest is to go."""

    __slots__ = ("expected", "filled", "is_closed", "on_data", "pieces", "sinks")

    def __init__(self, is_closed: bool = False) -> None:
        self.pieces: collections.deque[Any] = collections.deque()
        """Packets, and the bytes of the stream that had no sink."""
        self.sinks: collections.deque[memoryview] = collections.deque()
        self.expected = self.filled = 0
        self.is_closed = is_closed
        self.on_data: Callable[[], object] | None = None

    def expect(self, spans: Iterable[memoryview]) -> int:
        """Have the stream's next bytes fill `spans`. They have done so once `filled` reaches the result."""
        for span in spans:
            self.expected += len(span)
            if span and not self.is_closed:
                self.sinks.append(span)
        while self.pieces and self.sinks:
            if rest := self._fill(self.pieces.popleft()):
                self.pieces.appendleft(rest)
        return self.expected

    def put(self, data: memoryview) -> None:
        """Take bytes of the stream."""
        if (rest := self._fill(data)) and not self.is_closed:
            self.pieces.append(memoryview(bytes(rest)))

    def advance(self, count: int) -> None:
        """That much of the first sink has been written."""
        self.filled += count
        if count == len(self.sinks[0]):
            self.sinks.popleft()
        else:
            self.sinks[0] = self.sinks[0][count:]
        if self.on_data:
            self.on_data()

    def _fill(self, data: memoryview) -> memoryview:
        while data and self.sinks:
            count = min(len(data), len(self.sinks[0]))
            self.sinks[0][:count], data = data[:count], data[count:]
            self.advance(count)
        return data


class Link(ABC):
    """The channel's lock guards it. A lane must be in `lanes`, `handlers` or `shared`. All else is dropped."""

    is_open = False
    """Whether the peer has proved itself. Nothing is written before that."""
    has_spoken = False
    has_ended = False

    def __init__(self, peer: int, handlers: Mapping[int, Handler], shared: Container[int]) -> None:
        self.peer, self._handlers, self._shared = peer, handlers, shared
        self.lanes: dict[int, Lane] = {}
        self.backlog: collections.deque[Any] = collections.deque()
        self.queued = self.written = 0
        """The bytes that have entered the backlog, and those that have left it."""
        self._head = b""
        # Of the frame that is being read: what is left, where that goes, and its lane and memory if it is a packet.
        self.left, self.target = 0, Lane(is_closed=True)
        self._packet: tuple[int, memoryview] | None = None

    @abstractmethod
    def transmit(self, parts: Sequence[Message]) -> int:
        """Write as much as can be written now, and return how much that was."""

    @abstractmethod
    def pump(self) -> bool:
        """Read once, and write what is kept. Says whether any bytes moved."""

    def on_backlog(self) -> None:  # noqa: B027
        """The backlog has become empty, or is so no longer."""

    def lane(self, number: int) -> Lane:
        """A lane that is open on this link."""
        if (lane := self.lanes.get(number)) is None:
            if number not in self._shared:
                return Lane(is_closed=True)
            lane = self.lanes[number] = Lane()
        return lane

    def close_lane(self, number: int) -> None:
        """Drop what has come and what will, and let go of the reader's memory."""
        if lane := self.lanes.pop(number, None):
            lane.is_closed, lane.on_data = True, None
            lane.sinks.clear()
            lane.pieces.clear()

    def post(self, lane: int, head: bytes, body: Message = b"") -> None:
        """Send a packet."""
        size = len(head) + len(body)
        if size <= _JOINED_BYTES:
            self._write([_pack(lane, size, True) + head + body], _HEADER_BYTES + size)
        else:
            self._write([_pack(lane, size, True), head, body], _HEADER_BYTES + size)

    def stream(self, lane: int, spans: Sequence[Message]) -> int:
        """Send bytes of a lane's stream. The spans must stay until `written` reaches the result, or `detach`."""
        size = sum(map(len, spans))
        self._write([_pack(lane, size, False), *spans], _HEADER_BYTES + size)
        return self.queued

    def detach(self) -> None:
        """Copy the parts of the backlog that lie in someone else's memory."""
        if not all(type(part) is bytes or type(part.obj) is bytes for part in self.backlog):
            parts = [part if type(part) is bytes or type(part.obj) is bytes else bytes(part) for part in self.backlog]
            self.backlog = collections.deque(parts)

    def flush(self) -> bool:
        """Write some of the backlog, and say whether any has left."""
        if not (self.is_open and self.backlog):
            return False
        return self._take_off(self.transmit(list(itertools.islice(self.backlog, _MOST_PARTS)))) > 0

    def feed(self, data: memoryview) -> None:
        """Take bytes that have been read. Raises `ValueError` or `MemoryError` if they are no frames."""
        self.has_spoken = True
        if self._head:
            data, self._head = memoryview(self._head + data), b""
        start, end = 0, len(data)
        while start < end:
            if self.left:
                count = min(self.left, end - start)
                self.target.put(data[start : start + count])
                start += count
                self.took(count)
            elif end - start < _HEADER_BYTES:
                self._head, start = bytes(data[start:]), end
            else:
                number, size, is_packet = _unpack(data, start)
                start += _HEADER_BYTES
                if not is_packet:
                    self.left, self.target = size, self.lane(number)
                elif size <= end - start:
                    self._deliver(number, bytes(data[start : start + size]))
                    start += size
                elif size > limits.MAX_BUFFER_BYTES:
                    raise ValueError(f"a packet of {size} bytes")
                else:  # Its pages exist only once they are written, so a size that lies costs no memory.
                    self.left, self.target, self._packet = size, Lane(), (number, np.empty(size, np.uint8).data)
                    self.target.expect([self._packet[1]])

    def took(self, count: int) -> None:
        """That much of the current frame has reached its target."""
        self.left -= count
        if not self.left and (packet := self._packet):
            self._packet = None
            self._deliver(*packet)

    def _deliver(self, number: int, packet: Message) -> None:
        if handler := self._handlers.get(number):
            handler(self, packet)
        else:
            (self.lanes.get(number) or self.lane(number)).pieces.append(packet)

    def _write(self, parts: list[Any], size: int) -> None:
        was_empty = not self.backlog
        count = self.transmit(parts[:_MOST_PARTS]) if self.is_open and was_empty else 0
        if count < size and not self.has_ended:
            self.backlog.extend(parts)
            self.queued += size
            self._take_off(count)
            if was_empty:
                self.on_backlog()

    def _take_off(self, count: int) -> int:
        backlog, rest = self.backlog, count
        self.written += count
        while backlog and len(backlog[0]) <= rest:
            rest -= len(backlog.popleft())
        if not backlog:
            self.on_backlog()
        elif rest:
            backlog[0] = memoryview(backlog[0])[rest:]
        return count
