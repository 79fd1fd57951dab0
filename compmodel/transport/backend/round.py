"""The round over a backend: one frame, merged by maximum."""

import struct
import time
from collections.abc import Sequence

from compmodel.transport import algorithms
from compmodel.transport.backend.path import BackendPath
from compmodel.transport.health.monitor import CallInfo
from compmodel.wire.frames import Frame
from compmodel.wire.messages import Message

_LENGTH = struct.Struct("<Q")


class FrameRound:
    """Payloads that do not fit in the frame follow on the host's `path`."""

    def __init__(self, path: BackendPath) -> None:
        self.path, self._link = path, path.link
        self._frame = Frame(path.size)
        self.waited, self.longest_wait = 0.0, 0

    def agree(self, call: CallInfo, key: bytes, payload: bytes, root: int | None) -> Sequence[Message] | None:
        frame, path = self._frame, self.path
        frame.write(key, payload, path.rank, root, self.longest_wait)
        start = time.monotonic()
        self._link.block(call, self._link.model.merge_frame, frame.tensor)
        self.waited += time.monotonic() - start
        agreed, overflowed, self.longest_wait = frame.verdict()
        if not agreed:
            return None
        if not overflowed:
            return frame.payloads(root) or [b""] * path.size
        lengths = frame.lengths(root)
        if root is not None:
            sizes = [lengths[0] * (rank == root) for rank in range(path.size)]
            return [algorithms.all_gather_payloads(path, call, payload, sizes)[root]]
        if not lengths:
            packed = algorithms.all_gather_payloads(path, call, _LENGTH.pack(len(payload)), [_LENGTH.size] * path.size)
            lengths = [_LENGTH.unpack(length)[0] for length in packed]
        return algorithms.all_gather_payloads(path, call, payload, lengths)

    @staticmethod
    def capacity_among(size: int, root: int | None) -> int:
        """As `capacity`, for a round of `size` ranks."""
        return Frame(size).capacity(root)

    def capacity(self, root: int | None) -> int:
        return self._frame.capacity(root)
