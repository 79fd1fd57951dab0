"""The transport of a group of one."""

from collections.abc import Sequence

import torch

from compmodel import limits
from compmodel.transport.base import Transport
from compmodel.transport.lane import Targets
from compmodel.transport.roll import Note, Roll
from compmodel.wire.buffers.streams import Span


class AloneTransport(Transport):
    """Hands a rank its own bytes, so that one rank runs the code that many do."""

    name = "none"
    reason = "the group has one rank"
    part_bytes = limits.MIB

    def __init__(self, roll: Roll, timeout: float, direct_device: torch.device | None = None) -> None:
        super().__init__(roll, timeout)
        if direct_device is not None:
            self.device_lane = AloneTransport(roll, timeout)
            self.device_lane.device = direct_device

    def agree(self, key: bytes, payload: bytes, speaker: int | None = None) -> list[bytes]:
        return [payload]

    def capacity(self, speaker: int | None) -> int:
        return limits.INLINE_BYTES

    def share_bytes(self, senders: int, total: int) -> int:
        return limits.CHUNK_BYTES

    def deal_bytes(self) -> int:
        return limits.CHUNK_BYTES

    def share_step(self, spans: Sequence[Span], sizes: Sequence[int], targets: Targets) -> list[Span]:
        return [self.whole(spans)]

    def deal_step(
        self, outgoing: Sequence[Sequence[Span]], sizes: Sequence[int], targets: Targets, width: int
    ) -> list[Span]:
        return [self.whole(outgoing[0])]

    def _leave(self, note: Note) -> None:
        """There is no one to tell."""

    def _notes(self) -> None:
        return None
