"""A message that is not eager, as one run of bytes. A few chunks are on their way at once, which bounds the memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from compmodel.transport.channel.base import FIRST_MESSAGE
from compmodel.transport.messages.engine import ROOM_BYTES, MessageEngine
from compmodel.transport.messages.packets import NO_SLOT, Offer
from compmodel.wire.buffers.streams import Stream, pack, unpack

_WINDOW = 8

Conditions = Iterator[Callable[[], object]]
"""Work that never waits itself. It yields what must be true before it is resumed."""


class Cancelled(Exception):
    """The sender has given up. Nothing of its message counts."""


class SlotWriter:
    """For a send that has been offered to a rank on this host."""

    def __init__(self, engine: MessageEngine, send: Any) -> None:
        self._engine, self._send = engine, send
        self._reserved: Any = None
        self._filled = 0

    def write(self, stream: Stream, size: int) -> Conditions:
        """The next `size` bytes."""
        while size:
            if self._reserved is None:
                yield self._reserve
            memory = self._reserved[1]
            count = min(size, len(memory) - self._filled)
            pack(stream.take(count), memory, self._filled)
            self._filled, size = self._filled + count, size - count
            if self._filled == len(memory):
                self.flush()

    def flush(self) -> None:
        """Send what has been written, if the send has not failed."""
        if reserved := self._reserved:
            self._reserved, filled, self._filled = None, self._filled, 0
            self._engine.post_chunk(self._send, reserved[0], filled)

    def _reserve(self) -> object:
        with self._engine.lock:
            if not (self._reserved or self._send.error) and len(self._send.slots) < _WINDOW:
                self._reserved = self._send.connection.reserve()
        return self._reserved


class LaneWriter:
    """The same, for a rank on another host. Before the match it sends only what the receiver has room for."""

    def __init__(self, engine: MessageEngine, send: Any) -> None:
        self._engine, self._send, self._written = engine, send, 0

    def write(self, stream: Stream, size: int) -> Conditions:
        """The next `size` bytes."""
        send, connection = self._send, self._send.connection
        while size:
            offset = self._written % connection.chunk_bytes
            count = min(size, connection.chunk_bytes - offset)
            yield partial(self._may_write, count, offset)
            spans = stream.take(count)
            with self._engine.lock:
                if not send.error:
                    if not offset:
                        send.slots.append(NO_SLOT)
                    if not send.is_matched:
                        send.cost, connection.cost = send.cost + count, connection.cost + count
                    connection.link.stream(FIRST_MESSAGE + send.number, spans)
                    # The spans last only until the next are taken. A quick link takes them sooner than they are copied.
                    for _ in self._engine.spins:
                        if not connection.link.backlog:
                            break
                        connection.link.pump()
                    connection.link.detach()
            self._written, size = self._written + count, size - count

    def flush(self) -> None:
        """It keeps nothing back."""

    def _may_write(self, count: int, offset: int) -> bool:
        send = self._send
        # Waiting for the link to drain spares a copy. Only an acknowledgement would tell of that, so one must be due.
        if not offset and (
            len(send.slots) >= _WINDOW or (send.slots and send.is_matched and send.connection.link.backlog)
        ):
            return False
        return bool(send.is_matched or send.connection.cost + count <= ROOM_BYTES)


class SlotReader:
    """For an offer from this host that has been accepted."""

    def __init__(self, engine: MessageEngine, offer: Offer, until: Callable[..., Any]) -> None:
        self._engine, self._offer, self._until = engine, offer, until
        self._rest = memoryview(b"")

    def read(self, stream: Stream, size: int) -> None:
        """The next `size` bytes. Raises `Cancelled`."""
        offer = self._offer
        while size:
            if not self._rest:
                self._until(lambda: offer.chunks or offer.is_cancelled)
                if offer.is_cancelled:
                    raise Cancelled
                self._rest = offer.chunks.pop(0)
            count = min(size, len(self._rest))
            unpack(self._rest, stream.take(count))
            self._rest, size = self._rest[count:], size - count
            # A sender that has cancelled may have written to the slot meanwhile.
            if not (self._rest or self._engine.acknowledge(offer)) or offer.is_cancelled:
                raise Cancelled
        stream.close()

    def end(self) -> None:
        """The last chunk was acknowledged with its last byte."""


class LaneReader:
    """The same, from another host."""

    def __init__(self, engine: MessageEngine, offer: Offer, until: Callable[..., Any]) -> None:
        self._engine, self._offer, self._until = engine, offer, until
        self._lane, self._chunk_bytes = offer.chunks, offer.connection.chunk_bytes
        self._lane.on_data = partial(engine.tell, offer.receive)

    def read(self, stream: Stream, size: int) -> None:
        """The next `size` bytes. Raises `Cancelled`."""
        offer, lane = self._offer, self._lane
        while size:
            spans = stream.take(count := min(size, self._chunk_bytes - lane.expected % self._chunk_bytes))
            with self._engine.lock:
                lane.expect(spans)
            self._until(lambda: lane.filled == lane.expected or offer.is_cancelled)
            if offer.is_cancelled or not (lane.filled % self._chunk_bytes or self._engine.acknowledge(offer)):
                raise Cancelled
            size -= count
        stream.close()

    def end(self) -> None:
        """Acknowledge the last chunk, unless it was a whole one."""
        if self._lane.filled % self._chunk_bytes and not self._engine.acknowledge(self._offer):
            raise Cancelled
