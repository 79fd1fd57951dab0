"""Transfers of any size, in bounded steps over a lane."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import torch

from compmodel.transport.lane import ALIGNMENT, Lane
from compmodel.wire.buffers.streams import Span, Stream, unpack
from compmodel.wire.garbage import uncollected


class Fold(Protocol):
    """Combines the ranks' parts of a reduction."""

    summed_as: torch.dtype | None
    """The dtype in which a backend's own sum, followed by `finish_sum`, gives the same result, if there is one."""

    def __call__(self, parts: Sequence[Span], out: Span) -> None:
        """Write the result to `out`, which may be one of the parts."""

    def finish_sum(self, out: Span) -> None:
        """Turn a sum into the result."""


def discarding(lane: Lane) -> Stream:
    """A sink that keeps nothing, so that a rank which cannot take a value still stays in step."""
    return Stream(itertools.repeat(lane.scratch(1 << 16)), device=lane.device)


def share(lane: Lane, sizes: Sequence[int], streams: Sequence[Stream]) -> None:
    """Send the `sizes[r]` bytes of each rank `r` to all. `streams` holds this rank's source and its sinks."""
    largest = max(sizes)
    if not largest or lane.size == 1:
        return
    width = lane.share_bytes(sum(map(bool, sizes)), largest)
    for start in range(0, largest, width):
        counts = _counts(sizes, start, width)
        spans = list(map(Stream.take, streams, counts))
        lane.share_step(spans[lane.rank], counts, spans)
    for stream in streams:
        stream.close()


def deal(lane: Lane, sources: Sequence[tuple[Stream, int]], sinks: Sequence[tuple[Stream, int]], largest: int) -> None:
    """Send each rank a stream of its own, given with its size. All ranks pass the same bound, `largest`."""
    width = lane.deal_bytes()
    for start in range(0, largest if lane.size > 1 else 0, width):
        outgoing = [stream.take(max(0, min(width, size - start))) for stream, size in sources]
        counts = _counts([size for _, size in sinks], start, width)
        targets = [stream.take(count) for (stream, _), count in zip(sinks, counts, strict=True)]
        lane.deal_step(outgoing, counts, targets, min(width, largest - start))
    for stream, _ in sinks:
        stream.close()


def reduce(lane: Lane, source: Stream, sink: Stream | None, nbytes: int, fold: Fold, root: int | None) -> None:
    """Fold the ranks' sources into the sink of every rank, or of `root` alone."""
    summed_as = fold.summed_as if root is None and lane.can_sum(fold.summed_as) else None
    width = lane.deal_bytes() * lane.size
    for start in range(0, nbytes, width):
        count = min(width, nbytes - start)
        spans = uncollected(source.take, count)
        targets = uncollected(sink.take, count) if sink else []
        out = lane.whole(targets, copy=False) if sink else lane.scratch(count)
        if summed_as:
            out[:] = lane.whole(spans)
            lane.sum_step(out, summed_as)
            fold.finish_sum(out)
        elif lane.size == 1 or (lane.size == 2 and count <= width // 2):
            _reduce_whole(lane, spans, out, fold, root)
        else:
            _reduce_in_slices(lane, lane.whole(spans), out, fold, root)
        if len(targets) > 1:
            unpack(out, targets)
    if sink:
        sink.close()


def _reduce_whole(lane: Lane, spans: list[Span], out: Span, fold: Fold, root: int | None) -> None:
    """Two ranks move no more by swapping everything. That doubles the arithmetic, but saves a short sum a step."""
    sizes = [0 if rank == root else len(out) for rank in range(lane.size)]
    parts = lane.share_step([] if lane.rank == root else spans, sizes, None)
    if lane.rank == root:
        parts[root] = lane.whole(spans)
    if root in (None, lane.rank):
        fold(parts, out)


def _reduce_in_slices(lane: Lane, mine: Span, out: Span, fold: Fold, root: int | None) -> None:
    """Each rank folds one slice and hands it round, so a rank's traffic does not grow with the ranks."""
    me, ranks = lane.rank, range(lane.size)
    width = -(-len(mine) // (lane.size * ALIGNMENT)) * ALIGNMENT
    inputs, outputs = ([span[rank * width : (rank + 1) * width] for rank in ranks] for span in (mine, out))
    sizes = list(map(len, outputs))
    others = [[] if rank == me else [inputs[rank]] for rank in ranks]
    parts = lane.deal_step(others, [0 if rank == me else sizes[me] for rank in ranks], None, width)
    parts[me] = inputs[me]
    if sizes[me]:
        fold(parts, outputs[me])
    if root is None:
        lane.share_step([outputs[me]], sizes, [[span] for span in outputs])
    else:
        wanted = [size if me == root != rank else 0 for rank, size in enumerate(sizes)]
        to_root = [[outputs[me]] if rank == root != me else [] for rank in ranks]
        lane.deal_step(to_root, wanted, [[span[:size]] for span, size in zip(outputs, wanted, strict=True)], width)


def _counts(sizes: Sequence[int], start: int, width: int) -> list[int]:
    end = start + width
    return [width if size >= end else size - start if size > start else 0 for size in sizes]
