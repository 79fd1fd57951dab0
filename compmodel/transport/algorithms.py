"""Transfers and reductions of any size, in bounded steps over a data path."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from compmodel.transport.health.monitor import CallInfo
from compmodel.transport.path import ALIGNMENT, DataPath, Kernel, aligned_part
from compmodel.wire.buffers.streams import Span, Stream, unpack
from compmodel.wire.garbage import without_gc
from compmodel.wire.messages import Message

Stages = Iterator[bool]
"""Work that yields whenever it has started a step, and waits for that step when it is resumed."""
MOST_REDUCE_STEPS = 2
# A shorter tensor is quicker to copy than to give a call of the kernel.
_PIECE_BYTES = 1 << 14


def discarding(path: DataPath) -> Stream:
    """A sink that keeps nothing, so that a rank which cannot take a value still stays in step."""
    # A host's leader passes on what it has received, so on the host each step needs memory of its own.
    blocks = itertools.repeat(path.scratch(1 << 16)) if path.device else map(path.scratch, itertools.repeat(1 << 16))
    return Stream(blocks, device=path.device)


def all_gather(path: DataPath, call: CallInfo, sizes: Sequence[int], streams: Sequence[Stream]) -> None:
    """Send the `sizes[r]` bytes of each rank `r` to all. `streams` holds this rank's source and its sinks."""
    largest = max(sizes)
    if not largest or path.size == 1:
        return
    width = path.all_gather_bytes(sum(map(bool, sizes)), largest)
    for start in range(0, largest, width):
        counts = _counts(sizes, start, width)
        spans = list(map(Stream.take, streams, counts))
        path.all_gather(call, spans[path.rank], counts, spans)()
    for stream in streams:
        stream.close()


def all_gather_payloads(path: DataPath, call: CallInfo, payload: bytes, sizes: Sequence[int]) -> list[Message]:
    """Each rank's payload, where those were too long for their round."""
    payloads = [memoryview(payload) if rank == path.rank else path.scratch(size) for rank, size in enumerate(sizes)]
    all_gather(path, call, sizes, [Stream([memory]) for memory in payloads])
    return payloads


def all_to_all(
    path: DataPath,
    call: CallInfo,
    sources: Sequence[tuple[Stream, int]],
    sinks: Sequence[tuple[Stream, int]],
    largest: int,
) -> None:
    """Send each rank a stream of its own, given with its size. All ranks pass the same bound, `largest`."""
    width = path.all_to_all_bytes()
    for start in range(0, largest if path.size > 1 else 0, width):
        inputs = [stream.take(max(0, min(width, size - start))) for stream, size in sources]
        counts = _counts([size for _, size in sinks], start, width)
        outputs = [stream.take(count) for (stream, _), count in zip(sinks, counts, strict=True)]
        path.all_to_all(call, inputs, counts, outputs, min(width, largest - start))()
    for stream, _ in sinks:
        stream.close()


def reduce(
    path: DataPath, call: CallInfo, source: Stream, sink: Stream | None, nbytes: int, kernel: Kernel, root: int | None
) -> None:
    """Reduce the ranks' sources into the sink of every rank, or of `root` alone."""
    width = aligned_part(path.reduce_bytes() * kernel.in_size, max(kernel.in_size, kernel.out_size))
    for start in range(0, nbytes, width):
        count = min(width, nbytes - start)
        out_count = count * kernel.out_size // kernel.in_size
        spans = without_gc(source.take, count)
        outputs = without_gc(sink.take, out_count) if sink else []
        if path.reduce(call, spans, outputs, kernel, root):
            continue
        if path.size == 2 and path.overlap_bytes and root is None and count == out_count:
            sources, sinks, size = Stream(spans), Stream(outputs), 2 * path.overlap_bytes
            sizes = (min(size, count - first) for first in range(0, count, size))
            pipeline(_swap_in_pieces(path, call, sources.take(n), sinks.take(n), kernel) for n in sizes)
        else:
            out = path.contiguous(outputs, copy=False) if sink else path.scratch(out_count)
            pipeline(reduce_in_stages(path, call, *segment, kernel, root) for segment in _segments(path, spans, out))
            if len(outputs) > 1:
                unpack(out, outputs)
    if sink:
        sink.close()


def reduce_scatter(
    path: DataPath, call: CallInfo, sources: Sequence[tuple[Stream, int]], sink: Stream, kernel: Kernel
) -> None:
    """Reduce the ranks' `r`-th sources, each given with its size, into the sink of rank `r`."""
    sizes, width = [size for _, size in sources], aligned_part(path.reduce_bytes(), path.size)
    for start in range(0, max(sizes), width):
        counts = _counts(sizes, start, width)
        inputs = [stream.take(count) for (stream, _), count in zip(sources, counts, strict=True)]
        outputs = sink.take(counts[path.rank])
        if not path.reduce_scatter(call, inputs, outputs, kernel):
            out = path.contiguous(outputs, copy=False)
            pipeline([reduce_scatter_in_stages(path, call, inputs, out, kernel, max(counts))])
            if len(outputs) > 1:
                unpack(out, outputs)
    sink.close()


def reduce_scatter_in_stages(
    path: DataPath, call: CallInfo, inputs: Sequence[list[Span]], out: Span, kernel: Kernel, width: int
) -> Stages:
    """Reduce the ranks' `r`-th inputs on rank `r`, in one step. None is longer than `width`."""
    me, own = path.rank, path.contiguous(inputs[path.rank])
    others = [[] if rank == me else spans for rank, spans in enumerate(inputs)]
    step = path.all_to_all(call, others, [0 if rank == me else len(own) for rank in range(path.size)], None, width)
    yield True
    parts = step()
    if len(own):
        kernel([*parts[:me], own, *parts[me + 1 :]], out)


def reduce_in_stages(
    path: DataPath, call: CallInfo, spans: list[Span], out: Span, kernel: Kernel, root: int | None
) -> Stages:
    """Reduce what fits in one step, in up to `MOST_REDUCE_STEPS`."""
    is_short = path.size == 2 and kernel.in_size <= kernel.out_size and len(out) <= path.all_to_all_bytes()
    return (_swap_and_reduce if is_short or path.size == 1 else _reduce_scatter_and_gather)(
        path, call, spans, out, kernel, root
    )


def pipeline(segments: Iterable[Stages]) -> None:
    """Start each segment's first step before resuming the earlier segments."""
    running: list[Stages] = []
    for segment in segments:
        running = [stages for stages in (segment, *running) if next(stages, False)]
    while running:
        running = [stages for stages in running if next(stages, False)]


def _segments(path: DataPath, spans: list[Span], out: Span) -> list[tuple[list[Span], Span]]:
    """A chunk's input and output, in pieces whose transfers can overlap with each other's arithmetic."""
    if path.overlap_bytes is None or len(out) <= (width := path.overlap_bytes * path.size):
        return [(spans, out)]
    whole = path.contiguous(spans)
    return [([whole[start : start + width]], out[start : start + width]) for start in range(0, len(out), width)]


def _swap_and_reduce(
    path: DataPath, call: CallInfo, spans: list[Span], out: Span, kernel: Kernel, root: int | None
) -> Stages:
    """Two ranks move no more by swapping everything. That doubles the arithmetic, but saves a short sum a step."""
    sizes = [0 if rank == root else sum(map(len, spans)) for rank in range(path.size)]
    step = path.all_gather(call, [] if path.rank == root else spans, sizes, None)
    yield True
    parts = step()
    if path.rank == root:
        parts[root] = path.contiguous(spans)
    if root in (None, path.rank):
        kernel(parts, out)


def _swap_in_pieces(path: DataPath, call: CallInfo, spans: list[Span], outputs: list[Span], kernel: Kernel) -> Stages:
    """As `_swap_and_reduce`, but long tensors are sent and reduced where they lie."""
    lengths = list(map(len, spans))
    theirs, joined = path.scratch(nbytes := sum(lengths)), outputs
    if lengths != list(map(len, outputs)) or nbytes < (len(lengths) - 1) * _PIECE_BYTES:
        spans, joined = [path.contiguous(spans)], [path.contiguous(outputs, copy=False)]
    step = path.all_gather(call, spans, [nbytes] * 2, [[theirs]] * 2)
    yield True
    step()
    for own, out in zip(spans, joined, strict=True):
        other, theirs = theirs[: len(own)], theirs[len(own) :]
        kernel([other, own] if path.rank else [own, other], out)
    if len(joined) < len(outputs):
        unpack(joined[0], outputs)


def _reduce_scatter_and_gather(
    path: DataPath, call: CallInfo, spans: list[Span], out: Span, kernel: Kernel, root: int | None
) -> Stages:
    """Each rank reduces one slice and sends it on, so a rank's traffic does not grow with the ranks."""
    me, ranks, mine = path.rank, range(path.size), path.contiguous(spans)
    in_width = -(-len(mine) // (path.size * ALIGNMENT)) * ALIGNMENT
    width = in_width * kernel.out_size // kernel.in_size
    inputs, outputs = (
        [span[rank * n : (rank + 1) * n] for rank in ranks] for span, n in ((mine, in_width), (out, width))
    )
    sizes = list(map(len, outputs))
    yield from reduce_scatter_in_stages(path, call, [[span] for span in inputs], outputs[me], kernel, in_width)
    if root is None:
        step = path.all_gather(call, [outputs[me]], sizes, [[span] for span in outputs])
    else:
        wanted = [size if me == root != rank else 0 for rank, size in enumerate(sizes)]
        to_root = [[outputs[me]] if rank == root != me else [] for rank in ranks]
        step = path.all_to_all(call, to_root, wanted, [[s[:n]] for s, n in zip(outputs, wanted, strict=True)], width)
    yield True
    step()


def _counts(sizes: Sequence[int], start: int, width: int) -> list[int]:
    end = start + width
    return [width if size >= end else size - start if size > start else 0 for size in sizes]
