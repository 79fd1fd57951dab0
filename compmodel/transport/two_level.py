"""The round and the data path of a group on several hosts, built on those within a host and between hosts.

The ranks of a host meet in shared memory. The first of them is its leader, and only leaders use the network, so no byte
crosses it once for each rank. A step runs in segments: while one is on the network, the next is gathered or reduced
within the hosts, and the last is handed out.
"""

import itertools
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from compmodel import limits
from compmodel.transport import algorithms
from compmodel.transport.algorithms import Stages
from compmodel.transport.health.monitor import CallInfo
from compmodel.transport.path import (
    LENGTH_BYTES,
    DataPath,
    Kernel,
    Outputs,
    Round,
    Step,
    aligned_part,
    join_payloads,
    split_payloads,
)
from compmodel.wire.buffers.streams import Span, Stream, unpack
from compmodel.wire.messages import Message

_DIFFERING, _SIZES = b"differ..", b"sizes..."
_AGREED = b"="
_SEGMENTS_IN_A_CHUNK, _CHUNKS_IN_A_STEP = 8, 4

Spans = list[Span]


class Level(NamedTuple):
    """What connects some ranks, such as the hosts' leaders."""

    round: Round
    path: DataPath


class TwoLevelPath(DataPath):
    """`hosts` lists each host's ranks. `local` is this host's round and path, and `leaders` is `None` off a leader.

    `capacity` is that of the leaders' round, given their number.
    """

    def __init__(
        self,
        rank: int,
        hosts: list[list[int]],
        local: Any,
        leaders: Level | None,
        capacity: Callable[[int, int | None], int],
    ) -> None:
        self.rank, self.size = rank, sum(map(len, hosts))
        self._hosts, self._local, self._leaders = hosts, local, leaders
        self._host_of = {rank: host for host, ranks in enumerate(hosts) for rank in ranks}
        self._host = self._host_of[self.rank]
        self._neighbours = hosts[self._host]
        """The ranks of this host, this one among them."""
        self._remote = [rank for host, ranks in enumerate(hosts) if host != self._host for rank in ranks]
        self._widest = max(map(len, hosts))
        self._segment_bytes = aligned_part(limits.CHUNK_BYTES, _SEGMENTS_IN_A_CHUNK)
        self._step_bytes = limits.CHUNK_BYTES * _CHUNKS_IN_A_STEP
        self.waited, self.longest_wait = 0.0, 0
        self._capacities = capacity(len(hosts), None) // self._widest, capacity(len(hosts), 0) - LENGTH_BYTES

    def agree(self, call: CallInfo, key: bytes, payload: bytes, root: int | None) -> Sequence[Message] | None:
        start, here = time.monotonic(), self._local
        here.longest_wait = self.longest_wait
        verdict = here.ask_leader(call, key, payload, partial(self._agree_between_hosts, call, key, root))
        self.waited, self.longest_wait = self.waited + time.monotonic() - start, here.longest_wait
        if not verdict:
            return None
        rest: Message = memoryview(verdict)[1:]
        if root is not None:
            return [rest]
        payloads: list[Any] = [b""] * self.size
        for ranks in self._hosts if rest else ():
            theirs, rest = split_payloads(rest, len(ranks))
            for rank, part in zip(ranks, theirs, strict=True):
                payloads[rank] = part
        return payloads

    def _agree_between_hosts(self, call: CallInfo, key: bytes, root: int | None, local: Any) -> bytes:
        """What a leader tells its host: nothing if any keys differ, or else a mark and the payloads."""
        leaders: Any = self._leaders and self._leaders.round
        leaders.longest_wait = self._local.longest_wait
        if local is None:
            leaders.agree(call, _DIFFERING, b"", None)
            found = None
        elif root is not None:
            own = local[self._neighbours.index(root)] if self._host_of[root] == self._host else b""
            found = leaders.agree(call, key, own, self._host_of[root])
        elif (found := leaders.agree(call, key, join_payloads(local) if any(local) else b"", None)) and any(found):
            found = [part or bytes(LENGTH_BYTES * len(ranks)) for part, ranks in zip(found, self._hosts, strict=True)]
        self._local.longest_wait = leaders.longest_wait
        return b"" if found is None else b"".join((_AGREED, *found))

    def capacity(self, root: int | None) -> int:
        return self._capacities[root is not None] - LENGTH_BYTES

    def all_gather_bytes(self, senders: int, total: int) -> int:
        return aligned_part(self._step_bytes, senders)

    def all_to_all_bytes(self) -> int:
        return aligned_part(self._step_bytes, self.size * self._widest)  # A leader holds those of all its ranks.

    def reduce_bytes(self) -> int:
        return self._step_bytes

    def all_gather(self, call: CallInfo, spans: Sequence[Span], sizes: Sequence[int], outputs: Outputs) -> Step:
        parts: list[Any] = [[self.scratch(size)] for size in sizes] if outputs is None else list(outputs)
        parts[self.rank] = [self.contiguous(spans)] if outputs is None else spans
        width = aligned_part(self._segment_bytes, sum(map(bool, sizes)) // len(self._hosts) or 1)
        segments = _segments(parts, width, max(sizes))
        return partial(self._run, (self._all_gather(call, segment) for segment in segments), parts, outputs)

    def all_to_all(
        self, call: CallInfo, inputs: Sequence[Sequence[Span]], sizes: Sequence[int], outputs: Outputs, width: int
    ) -> Step:
        parts = [[self.scratch(size)] for size in sizes] if outputs is None else outputs
        step = aligned_part(self._segment_bytes, self._widest)
        pairs = zip(_segments(inputs, step, width), _segments(parts, step, width), strict=True)
        return partial(self._run, (self._all_to_all(call, *pair) for pair in pairs), parts, outputs)

    def reduce(self, call: CallInfo, spans: Spans, outputs: Spans, kernel: Kernel, root: int | None) -> bool:
        within, between = kernel.split(self._hosts, self._host)
        segments = _segments([spans, outputs], self._segment_bytes, _length(spans))
        algorithms.pipeline(self._reduce(call, source, sink, within, between, root) for source, sink in segments)
        return True

    def reduce_scatter(self, call: CallInfo, inputs: Sequence[Spans], outputs: Spans, kernel: Kernel) -> bool:
        within, between = kernel.split(self._hosts, self._host)
        width = aligned_part(self._segment_bytes, self._widest)
        segments = _segments([*inputs, outputs], width, max(map(_length, inputs)))
        algorithms.pipeline(self._reduce_scatter(call, parts, sink, within, between) for *parts, sink in segments)
        return True

    def _run(self, segments: Iterable[Stages], parts: Sequence[Sequence[Span]], outputs: Outputs) -> Spans:
        algorithms.pipeline(segments)
        return [spans[0] for spans in parts] if outputs is None else []

    def _all_gather(self, call: CallInfo, parts: list[Spans]) -> Stages:
        mine = [parts[rank] for rank in self._neighbours]
        algorithms.all_gather(self._local, call, list(map(_length, mine)), list(map(Stream, mine)))
        if self._leaders:
            by_host = [_chained(parts[rank] for rank in ranks) for ranks in self._hosts]
            step = self._leaders.path.all_gather(call, by_host[self._host], list(map(_length, by_host)), by_host)
        yield True
        if self._leaders:
            step()
        self._from_leader(call, _chained(parts[rank] for rank in self._remote))

    def _all_to_all(self, call: CallInfo, inputs: list[Spans], outputs: list[Spans]) -> Stages:
        # Only a pair's two ends know its size, and their leaders must.
        table = struct.Struct(f"<{2 * self.size}Q")
        rows = self._local.agree(call, _SIZES, table.pack(*map(_length, (*inputs, *outputs))), None)
        sent, wanted = zip(*((row[: self.size], row[self.size :]) for row in map(table.unpack, rows)), strict=True)
        here = range(len(self._neighbours))
        self._exchange_here(
            call,
            [inputs[rank] for rank in self._neighbours],
            [outputs[rank] for rank in self._neighbours],
            max(sent[source][rank] for source in here for rank in self._neighbours),
        )
        # On the network, the parts for a host lie in the order of their senders, and then of their receivers.
        outgoing, incoming = {}, {}
        if self._leaders:
            outgoing = {
                (s, rank): self.scratch(sent[s][rank]) for s in here[1:] for rank in self._remote if sent[s][rank]
            }
            incoming = {
                (rank, r): self.scratch(wanted[r][rank]) for r in here[1:] for rank in self._remote if wanted[r][rank]
            }

        def leaving(source: int, ranks: Sequence[int]) -> Spans:
            if source == self._local.rank:
                return _chained(inputs[rank] for rank in ranks)
            return [outgoing[source, rank] for rank in ranks if (source, rank) in outgoing]

        def arriving(receiver: int, ranks: Sequence[int]) -> Spans:
            if receiver == self._local.rank:
                return _chained(outputs[rank] for rank in ranks)
            return [incoming[rank, receiver] for rank in ranks if (rank, receiver) in incoming]

        self._with_leader(call, leaving, sent, is_upward=True)
        if self._leaders:
            others = [[] if host == self._host else ranks for host, ranks in enumerate(self._hosts)]
            sources = [_chained(leaving(source, ranks) for source in here) for ranks in others]
            sinks = [_chained(arriving(r, [rank]) for rank in ranks for r in here) for ranks in others]
            bound = self._segment_bytes * self._widest
            step = self._leaders.path.all_to_all(call, sources, list(map(_length, sinks)), sinks, bound)
        yield True
        if self._leaders:
            step()
        self._with_leader(call, arriving, wanted, is_upward=False)

    def _reduce(
        self, call: CallInfo, spans: Spans, outputs: Spans, within: Kernel, between: Kernel, root: int | None
    ) -> Stages:
        nbytes, root_host = _length(spans), None if root is None else self._host_of[root]
        partial_result = self._reduce_on_leader(call, spans, within)
        outputs = outputs or [self.scratch(nbytes)]
        stages: Stages = iter(())
        if self._leaders:
            out = self.contiguous(outputs, copy=False)
            stages = algorithms.reduce_in_stages(self._leaders.path, call, [partial_result], out, between, root_host)
        for _ in range(algorithms.MOST_REDUCE_STEPS):  # All the ranks of a host must take their turns in one order.
            next(stages, None)
            yield True
        next(stages, None)
        if self._leaders and len(outputs) > 1:
            unpack(out, outputs)
        if root is None or (root_host == self._host and root != self._neighbours[0]):
            self._from_leader(call, outputs)

    def _reduce_scatter(
        self, call: CallInfo, inputs: list[Spans], outputs: Spans, within: Kernel, between: Kernel
    ) -> Stages:
        by_host = [_chained(inputs[rank] for rank in ranks) for ranks in self._hosts]
        partial_result = self._reduce_on_leader(call, _chained(by_host), within)
        sizes = [_length(inputs[rank]) for rank in self._neighbours]
        stages: Stages = iter(())
        shards: list[Spans] = [[] for _ in sizes]
        if self._leaders:
            out = self.scratch(sum(sizes))
            shards = list(map(Stream([out]).take, sizes))
            widths = [_length(spans) * within.out_size // within.in_size for spans in by_host]
            parts = list(map(Stream([partial_result]).take, widths))
            stages = algorithms.reduce_scatter_in_stages(self._leaders.path, call, parts, out, between, max(widths))
        next(stages, None)
        yield True
        next(stages, None)
        if self._leaders and outputs:
            unpack(shards[0][0], outputs)
        received = [[] if self._leaders else outputs, *([] for _ in sizes[1:])]
        self._exchange_here(call, [[], *shards[1:]], received, max(sizes[1:], default=0))

    def _reduce_on_leader(self, call: CallInfo, spans: Spans, kernel: Kernel) -> Span:
        """The reduction over this host's ranks, on its leader."""
        nbytes = _length(spans)
        result = self.scratch(nbytes * kernel.out_size // kernel.in_size if self._leaders else 0)
        algorithms.reduce(
            self._local, call, Stream(spans), Stream([result]) if self._leaders else None, nbytes, kernel, 0
        )
        return result

    def _from_leader(self, call: CallInfo, spans: Spans) -> None:
        others = len(self._neighbours) - 1
        algorithms.all_gather(
            self._local, call, [_length(spans), *[0] * others], [Stream(spans), *[Stream(())] * others]
        )

    def _with_leader(self, call: CallInfo, spans_of: Any, sizes: Sequence[Sequence[int]], is_upward: bool) -> None:
        """Move each rank's parts for other hosts to its leader, or the reverse."""
        here, me = range(len(self._neighbours)), self._local.rank
        moved: list[Spans] = [spans_of(peer or me, self._remote) if (peer == 0) != (me == 0) else [] for peer in here]
        nothing: list[Spans] = [[] for _ in here]
        largest = max([sum(row[rank] for rank in self._remote) for row in sizes[1:]], default=0)
        inputs, outputs = (moved, nothing) if is_upward == (me != 0) else (nothing, moved)
        self._exchange_here(call, inputs, outputs, largest)

    def _exchange_here(self, call: CallInfo, inputs: list[Spans], outputs: list[Spans], largest: int) -> None:
        sources, sinks = ([(Stream(spans), _length(spans)) for spans in side] for side in (inputs, outputs))
        algorithms.all_to_all(self._local, call, sources, sinks, largest)


def _segments(parts: Sequence[Sequence[Span]], width: int, longest: int) -> Iterable[list[Spans]]:
    """Each part's next `width` bytes, until the `longest` of any rank is done."""
    streams = [(Stream(spans), _length(spans)) for spans in parts]
    for start in range(0, longest, width):
        yield [stream.take(max(0, min(width, size - start))) for stream, size in streams]


def _length(spans: Iterable[Span]) -> int:
    return sum(map(len, spans))


def _chained(parts: Iterable[Sequence[Span]]) -> Spans:
    return list(itertools.chain.from_iterable(parts))
