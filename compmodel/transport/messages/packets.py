"""The packets of a message, and the connection to a peer that carries them in order.

| Packet | From | Meaning |
|---|---|---|
| `OFFER` | the sender | A message waits. It holds the value if that is small: the message is *eager*. |
| `ACK` | the receiver | The offer has been matched, or a chunk has been read. |
| `CHUNK` | the sender | The next bytes of a message that is not eager. On one host they need not wait for the match. |
| `CANCEL` | the sender | Drop the message, unless it has been taken. |
| `CLOSED` | the receiver | The message has been dropped. |
"""

import struct
from abc import ABC, abstractmethod

OFFER, ACK, CHUNK, CANCEL, CLOSED = range(1, 6)
# The kind, a flag, the sender's rank, the message's number, its group and tag, and the payload's size and slot.
HEADER = struct.Struct("<B?IQ16sIi")
NO_KEY = bytes(16)
NO_SLOT = -1
"""The payload follows the header."""


class Connection(ABC):
    """The engine's lock guards it."""

    chunk_bytes: int
    inline_bytes: int
    """The longest payload that may follow its header. A longer one needs `reserve`."""
    is_local: bool
    is_heard: bool
    """Whether the peer is known to read what is posted to it."""
    loss: str | None = None
    """Why the connection has ended, once it has."""
    eager_bytes = 0
    """What the peer holds of this rank's eager messages."""
    acks_sent = acks_received = 0

    def __init__(self, peer: int) -> None:
        self.peer = peer

    @abstractmethod
    def post(self, packet: bytes) -> None:
        """Send without waiting."""

    @abstractmethod
    def reserve(self) -> tuple[int, memoryview] | None:
        """A slot and its `chunk_bytes` of memory, unless all are in use."""

    @abstractmethod
    def post_reserved(self, header: bytes, memory: memoryview, size: int) -> None:
        """Send the first `size` bytes of reserved memory. The slot stays taken until the peer has answered."""

    def release(self, slot: int) -> None:  # noqa: B027
        """Make a slot free."""

    def payload(self, slot: int, size: int) -> memoryview:
        """What the peer has put in one of its slots."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Release what the connection holds."""
