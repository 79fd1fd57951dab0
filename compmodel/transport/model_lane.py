"""Bulk steps through a model's primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compmodel import limits
from compmodel.model import ComputationModel
from compmodel.transport.lane import Lane, Targets, aligned_part
from compmodel.wire.buffers.memory import CPU, tensor_over
from compmodel.wire.buffers.streams import Span, unpack

_DEVICE_SUMMABLE = frozenset({torch.float32, torch.float64, torch.int32, torch.int64})
# Links between devices are faster, so a step must be longer to be worth its launch. So must one in which all ranks
# send at once, which costs gloo about a millisecond.
_LONG_STEP_FACTOR = 4
_NOTHING = torch.empty(0, dtype=torch.uint8, device=CPU)


class ModelLane(Lane):
    """Hands spans to the model as uint8 tensors, uncopied where a step is a single span."""

    def __init__(self, model: ComputationModel, watched: Callable[..., None], device: torch.device | None) -> None:
        self.rank, self.size = model.topology.rank, model.topology.world_size
        self.device = device
        self._model = model
        self._watched = watched
        self._long_step_bytes = limits.CHUNK_BYTES * _LONG_STEP_FACTOR
        self._step_bytes = self._long_step_bytes if device else limits.CHUNK_BYTES

    def share_bytes(self, senders: int, total: int) -> int:
        return aligned_part(self._step_bytes, senders)

    def deal_bytes(self) -> int:
        return aligned_part(self._long_step_bytes, self.size)

    def share_step(self, spans: Sequence[Span], sizes: Sequence[int], targets: Targets) -> list[Span]:
        rooms = self._rooms(sizes, targets, self.whole(spans))
        senders = [rank for rank, size in enumerate(sizes) if size]
        if len(senders) == 1:
            self._watched(self._model.broadcast, self._tensor(rooms[senders[0]]), senders[0])
        else:
            self._watched(self._model.all_gather, list(map(self._tensor, rooms)))
        return self._delivered(rooms, targets)

    def deal_step(
        self, outgoing: Sequence[Sequence[Span]], sizes: Sequence[int], targets: Targets, width: int
    ) -> list[Span]:
        rooms = self._rooms(sizes, targets, self.scratch(0))
        inputs = list(map(self.whole, outgoing))
        self._watched(self._model.all_to_all, list(map(self._tensor, rooms)), list(map(self._tensor, inputs)), width)
        return self._delivered(rooms, targets)

    def can_sum(self, dtype: object) -> bool:
        return dtype in (_DEVICE_SUMMABLE if self.device else self._model.summable)

    def sum_step(self, span: Span, dtype: torch.dtype) -> None:
        self._watched(self._model.all_reduce, self._tensor(span).view(dtype), "sum")

    def _rooms(self, sizes: Sequence[int], targets: Targets, own: Span) -> list[Span]:
        return [
            own if rank == self.rank else self.scratch(size) if targets is None else self.whole(targets[rank], False)
            for rank, size in enumerate(sizes)
        ]

    def _delivered(self, rooms: list[Span], targets: Targets) -> list[Span]:
        for rank, spans in enumerate(targets or ()):
            if len(spans) > 1 and rank != self.rank:
                unpack(rooms[rank], spans)
        return rooms

    def _tensor(self, span: Span) -> Any:
        if self.device:
            return span
        return tensor_over(span, torch.uint8) if span else _NOTHING
