"""The layout of a message. Its first byte is its kind.

| kind       | what follows                                                                      |
|------------|-----------------------------------------------------------------------------------|
| `NUMBER`   | `f` and a float64, or `i` and an int64                                            |
| `TEXT`     | UTF-8, lone surrogates included                                                   |
| `PATH`     | the same                                                                          |
| `PICKLE`   | the rest of a pickle, whose own first byte this is                                |
| `TENSOR`   | the header below, a manifest, a skeleton, and perhaps the buffers' data           |
| `PART`     | the same, with a part of a long skeleton; more follow, the last a `TENSOR`        |
| `LONG_TEXT`| the length of a string, which follows as several `TEXT` or `WIDE_TEXT` messages   |
| `WIDE_TEXT`| UTF-16                                                                            |

The skeleton is a pickle in which each buffer is a number. A bare tensor has no skeleton.
Between two parts may come a long string, which the skeleton then names by its number.
"""

import struct

from compmodel.wire.buffers.manifest import read_manifest
from compmodel.wire.buffers.placeholders import NUMBER, PATH, TENSOR, TEXT

__all__ = ["NUMBER", "PATH", "TENSOR", "TEXT"]

PART, LONG_TEXT, WIDE_TEXT, PICKLE = 4, 5, 6, 0x80
FLOAT, INTEGER = struct.Struct("<Bcd"), struct.Struct("<Bcq")
# Kind, whether the data is inline, the flags below, and the lengths of the manifest and the skeleton.
BUFFER_HEADER = struct.Struct("<B?BQQ")
FLAGS = 2
"""Where the flags are in a message with buffers."""
FOLLOWED, PARAMETERS = 1, 2
"""In grad mode: the value has a tensor to which gradients are to flow back, and it has a trainable `Parameter`."""

Message = bytes | memoryview


def is_inline(message: Message) -> bool:
    """Whether a message with buffers holds their data."""
    return bool(message[1])


class BufferMessage:
    """A message with buffers, taken apart."""

    __slots__ = ("data", "entries", "flags", "is_last", "nbytes", "skeleton")

    def __init__(self, message: Message) -> None:
        if len(message) < BUFFER_HEADER.size:
            raise ValueError("a message is cut short")
        kind, inline, self.flags, manifest_size, skeleton_size = BUFFER_HEADER.unpack_from(message)
        skeleton_start = BUFFER_HEADER.size + manifest_size
        data_start = skeleton_start + skeleton_size
        self.is_last = kind != PART
        self.entries, self.nbytes = read_manifest(bytes(message[BUFFER_HEADER.size : skeleton_start]))
        if len(message) != data_start + inline * self.nbytes:
            raise ValueError("a message is not as long as its manifest says")
        view = memoryview(message)
        self.skeleton = view[skeleton_start:data_start]
        self.data = view[data_start:] if inline else None
