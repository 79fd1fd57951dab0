"""The round and the data path of a group of one, so that one rank runs the code that many do."""

from collections.abc import Sequence

import torch

from compmodel import limits
from compmodel.transport.health.monitor import CallInfo
from compmodel.transport.path import Answerer, DataPath, Outputs, Step
from compmodel.wire.buffers.streams import Span


class LocalPath(DataPath):
    """Hands a rank its own bytes."""

    rank, size, waited, longest_wait = 0, 1, 0.0, 0

    def __init__(self, device: torch.device | None) -> None:
        self.device = device

    def agree(self, call: CallInfo, key: bytes, payload: bytes, root: int | None) -> list[bytes]:
        return [payload]

    def ask_leader(self, call: CallInfo, key: bytes, payload: bytes, answerer: Answerer) -> bytes:
        """As in shared memory, for a rank that is alone on its host."""
        return answerer([payload])

    def capacity(self, root: int | None) -> int:
        return limits.INLINE_BYTES

    def all_gather_bytes(self, senders: int, total: int) -> int:
        return limits.CHUNK_BYTES

    def all_to_all_bytes(self) -> int:
        return limits.CHUNK_BYTES

    def all_gather(self, call: CallInfo, spans: Sequence[Span], sizes: Sequence[int], outputs: Outputs) -> Step:
        return lambda: [self.contiguous(spans)]

    def all_to_all(
        self, call: CallInfo, inputs: Sequence[Sequence[Span]], sizes: Sequence[int], outputs: Outputs, width: int
    ) -> Step:
        return self.all_gather(call, inputs[0], sizes, outputs)
