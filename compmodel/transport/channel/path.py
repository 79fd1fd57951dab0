"""Steps over the control channel, for as long as that is quicker than the engine and needs no further links."""

from collections.abc import Sequence
from functools import partial

from compmodel import limits
from compmodel.errors import PeerError
from compmodel.transport import interrupts
from compmodel.transport.backend.link import BackendLink, LeadersLink
from compmodel.transport.backend.path import BackendPath
from compmodel.transport.channel.base import neighbours
from compmodel.transport.channel.link import Lane, Link
from compmodel.transport.channel.round import DirectRound
from compmodel.transport.health.monitor import CallInfo
from compmodel.transport.path import Kernel, Outputs, Step, aligned_part
from compmodel.wire.buffers.streams import Span, unpack

_STEP = b"a step.."
_GATHERED_IN_A_ROUND = 32


class DirectPath(BackendPath):
    """Each choice depends only on sizes that all the ranks know."""

    def __init__(self, link: BackendLink | LeadersLink, over: DirectRound) -> None:
        super().__init__(link, None)
        self._round = over
        are_all_linked = len(neighbours(0, self.size)) == self.size - 1
        self._pairwise_bytes = limits.DIRECT_BYTES if are_all_linked else 0
        if are_all_linked:  # Short segments are reduced while they are still in the cache.
            self.overlap_bytes = aligned_part(limits.SLOT_BYTES, 2)

    def all_gather(self, call: CallInfo, spans: Sequence[Span], sizes: Sequence[int], outputs: Outputs) -> Step:
        senders = sum(map(bool, sizes))
        # Among many ranks, a lone sender would write a long step once for each of them.
        if max(sizes) * (self.size - 1 if senders == 1 else 1) <= self._pairwise_bytes:
            return self._swap(call, [spans] * self.size, sizes, outputs, spans)
        if sum(sizes) > limits.INLINE_BYTES * _GATHERED_IN_A_ROUND:
            return super().all_gather(call, spans, sizes, outputs)
        if (parts := self._round.agree(call, _STEP, b"".join(spans), None)) is None:
            raise PeerError("the ranks are in different stages of one call. Was one of them interrupted in it?")
        for rank, sinks in enumerate(outputs or ()):
            if rank != self.rank:
                unpack(parts[rank], sinks)
        return lambda: [memoryview(part) for part in parts]

    def all_to_all(
        self, call: CallInfo, inputs: Sequence[Sequence[Span]], sizes: Sequence[int], outputs: Outputs, width: int
    ) -> Step:
        if not self._pairwise_bytes or width > self._pairwise_bytes:
            return super().all_to_all(call, inputs, sizes, outputs, width)
        return self._swap(call, inputs, sizes, outputs, [])

    def reduce(self, call: CallInfo, spans: list[Span], outputs: list[Span], kernel: Kernel, root: int | None) -> bool:
        return sum(map(len, spans)) > self._pairwise_bytes and super().reduce(call, spans, outputs, kernel, root)

    def _swap(
        self,
        call: CallInfo,
        inputs: Sequence[Sequence[Span]],
        sizes: Sequence[int],
        outputs: Outputs,
        own: Sequence[Span],
    ) -> Step:
        """Start to send `inputs[r]` to each other rank, and to receive from it."""
        over, lent, marks = self._round, list[Span](), list[tuple[Link, int, Lane, int]]()
        if outputs is None:
            lent = [self.contiguous(own) if rank == self.rank else self.scratch(n) for rank, n in enumerate(sizes)]
        is_held = interrupts.hold()
        try:
            with over.channel.lock:
                for peer in ((self.rank + step) % self.size for step in range(1, self.size)):
                    link = over.channel.link(over.places[peer])
                    lane, has_input = link.lane(over.lane), any(map(len, inputs[peer]))
                    if has_input or sizes[peer]:
                        # A rank that only receives says that it has begun, so that its sender cannot run far ahead.
                        sinks = [self.scratch(1)] if not sizes[peer] else [lent[peer]] if lent else outputs[peer]  # type: ignore[index]
                        filled = lane.expect(sinks)
                        marks.append(
                            (link, link.stream(over.lane, inputs[peer] if has_input else [b"!"]), lane, filled)
                        )
        finally:
            if is_held:
                interrupts.release()
        return partial(self._await, call, marks, lent)

    def _await(self, call: CallInfo, marks: list[tuple[Link, int, Lane, int]], lent: list[Span]) -> list[Span]:
        def done() -> bool:
            return all(link.written >= written and lane.filled >= filled for link, written, lane, filled in marks)

        is_held, waited = interrupts.hold(), self._round.waited
        try:
            self._round.channel.is_used = True
            self._round.wait(call, {link for link, *_ in marks}, done)
        finally:
            self._round.waited = waited  # A transfer is not lateness.
            if is_held:
                interrupts.release()
        return lent
