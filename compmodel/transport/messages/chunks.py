"""A message that is not eager, as one run of bytes. A few chunks are on their way at once, which bounds the memory."""

from typing import Any

from compmodel.transport.messages.engine import MessageEngine, Offer
from compmodel.wire.buffers.streams import Stream, pack, unpack

_WINDOW = 8


class Cancelled(Exception):
    """The sender has given up. Nothing of its message counts."""


class ChunkWriter:
    """For a send that has been offered. Its `until` waits for a condition."""

    def __init__(self, engine: MessageEngine, send: Any) -> None:
        self._engine, self._send, self._until = engine, send, send.until
        self._reserved: tuple[int, memoryview] | None = None
        self._filled = 0

    def write(self, stream: Stream, size: int) -> None:
        """The next `size` bytes."""
        while size:
            if self._reserved is None:
                self._reserved = self._until(lambda: self._engine.reserve(self._send, _WINDOW))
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
            self._engine.post_chunk(self._send, *reserved, filled)


class ChunkReader:
    """For an offer that has been accepted."""

    def __init__(self, engine: MessageEngine, offer: Offer, receive: Any) -> None:
        self._engine, self._offer, self._until = engine, offer, receive.until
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
