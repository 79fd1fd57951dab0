"""The frame: the one int32 tensor that a call's first round merges across the ranks, cell by cell, by maximum.

| cells | meaning                                                                                       |
|-------|-----------------------------------------------------------------------------------------------|
| 0-3   | the call's key `h` and its complement. `max(h) == ~max(~h)` only if all ranks wrote the same. |
| 4     | 1 if some rank's payload did not fit in its stripe                                            |
| 5     | the longest that a rank waited in its last round                                              |
| 6-    | a stripe for each rank that sends: a `Row` of bytes, with an int64 length at the end         |

A rank fills what is not its own with the least int32, so that the owner's cells survive the merge.
"""

import struct

import numpy as np
import torch

from compmodel import limits
from compmodel.wire.rows import Row

LEAST = -(1 << 31)
_HEADER = struct.Struct("<8s8sii")
_LENGTH_BYTES = 8
_COMPLEMENT = bytes(range(255, -1, -1))


class Frame:
    """A frame for a group of `size` ranks, reused for every call."""

    def __init__(self, size: int) -> None:
        self._blank = struct.pack("<i", LEAST) * (limits.FRAME_BYTES // 4)
        self._memory = bytearray(self._blank)
        with torch.inference_mode(False):  # An inference tensor could not be written outside that mode.
            self.tensor = torch.frombuffer(self._memory, dtype=torch.int32)
        self._whole = self._stripes(1)
        self._striped = self._stripes(size)

    def capacity(self, root: int | None) -> int:
        """How many bytes a rank can put in the frame: alone, or (`None`) beside all the others."""
        rows = self._rows(root)
        return rows[0].capacity if rows else 0

    def write(self, key: bytes, payload: bytes, rank: int, root: int | None, wait: int = 0) -> None:
        """Start a round with this rank's part."""
        self._memory[:] = self._blank
        fits = not payload
        if (rows := self._rows(root)) and root in (None, rank):
            fits = rows[rank if root is None else 0].write(payload)
        _HEADER.pack_into(self._memory, 0, key, key.translate(_COMPLEMENT), not fits, wait)

    def verdict(self) -> tuple[bool, bool, int]:
        """After the merge: whether all keys were equal, whether a payload overflowed, and the longest wait."""
        key, complement, overflowed, wait = _HEADER.unpack_from(self._memory)
        return key.translate(_COMPLEMENT) == complement, bool(overflowed), wait

    def payloads(self, root: int | None) -> list[bytes]:
        """What each sender wrote. With more ranks than there is room for stripes, that is nothing."""
        return [row.read() for row in self._rows(root)]

    def lengths(self, root: int | None) -> list[int]:
        """The length of each sender's payload, if the frame has room for stripes."""
        return [row.length() for row in self._rows(root)]

    def _rows(self, root: int | None) -> list[Row]:
        return self._striped if root is None else self._whole

    def _stripes(self, count: int) -> list[Row]:
        width = (len(self._memory) - _HEADER.size) // count // _LENGTH_BYTES * _LENGTH_BYTES
        if not width:
            return []
        stripes = np.frombuffer(self._memory, np.uint8, count * width, _HEADER.size).reshape(count, width)
        return [Row(stripe[:-_LENGTH_BYTES], stripe[-_LENGTH_BYTES:].view(np.int64)) for stripe in stripes]
