"""Bulk steps over a backend."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from compmodel import limits
from compmodel.model import Wait
from compmodel.transport.backend.link import BackendLink, LeadersLink
from compmodel.transport.health.monitor import CallInfo
from compmodel.transport.path import DataPath, Kernel, Outputs, Step, aligned_part
from compmodel.wire.buffers.memory import CPU, tensor_over
from compmodel.wire.buffers.streams import Span, unpack

_DEVICE_SUMMABLE = frozenset({torch.float32, torch.float64, torch.int32, torch.int64})
# Links between devices are faster, so a step must be longer to be worth its launch. So must one in which all ranks
# send at once, which costs gloo about a millisecond.
_LONG_STEP_FACTOR = 4
_OVERLAPPED_STEPS_IN_A_CHUNK = 4
_NOTHING = torch.empty(0, dtype=torch.uint8, device=CPU)


class BackendPath(DataPath):
    """Hands spans to the model as uint8 tensors, uncopied where a step is a single span."""

    def __init__(self, link: BackendLink | LeadersLink, device: torch.device | None) -> None:
        self.link, self.device, self._model = link, device, link.model
        self.rank, self.size = link.model.topology.rank, link.model.topology.world_size
        self._long_step_bytes = limits.CHUNK_BYTES * _LONG_STEP_FACTOR
        self._step_bytes = self._long_step_bytes if device else limits.CHUNK_BYTES
        if link.model.overlaps and device is None:  # A device's steps are queued on its stream, one after another.
            self.overlap_bytes = aligned_part(limits.CHUNK_BYTES, _OVERLAPPED_STEPS_IN_A_CHUNK)

    def all_gather_bytes(self, senders: int, total: int) -> int:
        return aligned_part(self._step_bytes, senders)

    def all_to_all_bytes(self) -> int:
        return aligned_part(self._long_step_bytes, self.size)

    def all_gather(self, call: CallInfo, spans: Sequence[Span], sizes: Sequence[int], outputs: Outputs) -> Step:
        parts = self._parts(sizes, outputs, self.contiguous(spans))
        senders = [rank for rank, size in enumerate(sizes) if size]
        if len(senders) == 1:
            started = self._start(call, self._model.broadcast, self._tensor(parts[senders[0]]), senders[0])
        else:
            started = self._start(call, self._model.all_gather, list(map(self._tensor, parts)))
        return partial(self._complete, call, started, parts, outputs, None)

    def all_to_all(
        self, call: CallInfo, inputs: Sequence[Sequence[Span]], sizes: Sequence[int], outputs: Outputs, width: int
    ) -> Step:
        parts, sent = self._parts(sizes, outputs, self.scratch(0)), list(map(self.contiguous, inputs))
        tensors = (list(map(self._tensor, spans)) for spans in (parts, sent))
        started = self._start(call, self._model.all_to_all, *tensors, width)
        return partial(self._complete, call, started, parts, outputs, sent)

    def reduce(self, call: CallInfo, spans: list[Span], outputs: list[Span], kernel: Kernel, root: int | None) -> bool:
        if root is not None or kernel.summed_as not in (_DEVICE_SUMMABLE if self.device else self._model.summable):
            return False
        out = self.contiguous(outputs, copy=False)
        out[:] = self.contiguous(spans)
        self._start(call, self._model.all_reduce, self._tensor(out).view(kernel.summed_as), "sum")
        self.link.whole.open_steps -= 1
        kernel.finish_sum(out)
        if len(outputs) > 1:
            unpack(out, outputs)
        return True

    def _start(self, call: CallInfo, primitive: Any, *arguments: Any) -> Any:
        self.link.whole.open_steps += 1
        return self.link.block(call, primitive, *arguments)

    def _parts(self, sizes: Sequence[int], outputs: Outputs, own: Span) -> list[Span]:
        """One span for each rank's bytes."""
        if outputs is None:
            return [own if rank == self.rank else self.scratch(size) for rank, size in enumerate(sizes)]
        return [own if rank == self.rank else self.contiguous(spans, False) for rank, spans in enumerate(outputs)]

    def _complete(
        self, call: CallInfo, started: Wait | None, parts: list[Span], outputs: Outputs, kept_alive: object
    ) -> list[Span]:
        if callable(started):
            self.link.block(call, started)
        self.link.whole.open_steps -= 1
        for rank, spans in enumerate(outputs or ()):
            if len(spans) > 1 and rank != self.rank:
                unpack(parts[rank], spans)
        return parts

    def _tensor(self, span: Span) -> Any:
        if self.device:
            return span
        return tensor_over(span, torch.uint8) if span else _NOTHING
