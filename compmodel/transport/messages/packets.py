"""The packets of a message, the records of its two sides, and the connection to a peer that carries it.

| Packet | From | Meaning |
|---|---|---|
| `OFFER` | the sender | A message waits. It holds the value if that is small: the message is *eager*. |
| `ACK` | the receiver | The offer has been matched, or a chunk has been read. |
| `CHUNK` | the sender | On one host: the slot with the next bytes of a message that is not eager. |
| `CANCEL` | the sender | Drop the message, unless it has been taken. |
| `CLOSED` | the receiver | The message has been dropped. |
"""

import collections
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from compmodel.transport.waker import Waker

OFFER, ACK, CHUNK, CANCEL, CLOSED = range(1, 6)
# The kind, a flag, the sender's rank, the message's number, its group and tag, and the payload's size and slot.
HEADER = struct.Struct("<B?IQ16sIi")
NO_KEY = bytes(16)
NO_SLOT = -1
"""The payload follows the header."""


class Request:
    """A send or a receive, as the engine sees it."""

    key: bytes
    """Its group and tag."""
    connection: Any
    """`None` for a receive from any rank."""
    has_news = False
    """Set whenever anything else here changes. Whoever waits sets it back."""
    error: Exception | None = None
    waker: Waker | None = None
    on_news: Callable[[Any], None] | None = None
    """Called under the engine's lock."""
    is_done = False

    # Of a receive.
    offer: "Offer | None" = None
    posted: int
    """Its turn among the receives."""
    taken: "tuple[Connection, int, Any] | None" = None
    """The connection, number and message of what it has taken, for as long as the program may not have it."""

    # Of a send.
    number = 0
    cost = 0
    """What the receiver may have to hold of it."""
    is_eager = is_matched = is_written = is_gate = False
    held_message: bytes | None = None
    is_held = False
    """Whether its offer waits here, behind a *gate*: an offer of its key that found the receiver's room used up."""
    may_go_direct = False
    """Whether the receiver can take device tensors by the backend's own `recv`."""
    slots: list[int]
    """One for each offer or chunk that has not been acknowledged."""
    if_closed: Exception | None = None
    """The error that follows from a `CANCEL` that has been sent."""


class Offer:
    """A message that a peer has offered. One that has been given back may have a function for its `message`."""

    __slots__ = ("at", "chunks", "connection", "is_acknowledged", "is_cancelled", "key", "message", "number", "receive")

    def __init__(self, connection: "Connection", number: int, key: bytes, message: Any, at: int) -> None:
        self.connection, self.number, self.key, self.message, self.at = connection, number, key, message, at
        self.is_acknowledged = self.is_cancelled = False
        self.receive: Request | None = None
        self.chunks: Any = None if message else connection.await_chunks(number)


class Connection(ABC):
    """The engine's lock guards it."""

    chunk_bytes: int
    inline_bytes: int
    """The longest payload that may follow its header."""
    is_local: bool
    cost = 0
    """What the peer may have to hold of this rank's messages."""
    acks_sent = acks_received = 0

    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.held: dict[bytes, collections.deque[Request]] = {}
        """For each key that has a gate, the sends behind it."""

    @abstractmethod
    def post(self, packet: bytes) -> None:
        """Send without waiting."""

    @abstractmethod
    def await_chunks(self, number: int) -> Any:
        """Where the chunks of a message are to arrive."""

    def drop_chunks(self, number: int) -> None:  # noqa: B027
        """The reverse of `await_chunks`."""

    def reserve(self) -> tuple[int, memoryview] | None:
        """A slot and its `chunk_bytes` of memory, if there is a free one."""
        return None

    def release(self, slot: int) -> None:  # noqa: B027
        """Make a slot free."""

    def close(self) -> None:  # noqa: B027
        """Release what the connection holds."""
