"""Dividing an iterable dataset among the ranks.

By default the first rank alone reads it. If every rank read it and kept a part, a stream that shuffles would come in a
different order on each, and some samples would be used twice and others never. With `split="none"` every rank reads.

Either way, the readers tell all ranks what they have read. All then work out the same step, and the same end of the
epoch, and a rank that lacks samples gets them from one that has more.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from compmodel.api import all_gather, all_to_all, broadcast, scatter
from compmodel.errors import MismatchError
from compmodel.reporting import name_ranks
from compmodel.training import randomness
from compmodel.training.data import partition, ready
from compmodel.training.data.comparison import are_one_stream
from compmodel.training.data.members import Members
from compmodel.training.data.outlines import Outline, differences, outline
from compmodel.training.data.readers import Chunk, Stream, head
from compmodel.training.data.source import Settings, Source, Step, Steps, length_of
from compmodel.training.data.state import Cursor, Position, StreamPart

_TAG = "next batch of a stream"
_COMPARING = "start of a stream"
# How many items are compared at first, and how many if those differ.
_SAMPLES, _READY_BATCHES = (8, 256), (2, 32)
_Report = tuple[int, int, int, str | None, int, str] | None
"""A chunk without its samples: their number, the worker, and the fields of the cursor. `None` is an exception."""


class StreamSource(Source):
    """An iterable dataset."""

    kind = "stream"

    def __init__(self, dataset: Any, settings: Settings, seed: int) -> None:
        super().__init__(dataset, settings, seed, is_presplit=settings.split == "none")
        self._stream = Stream(dataset, settings.check)
        self._compared_on: Sequence[int] = ()

    def open(self, members: Members, options: Mapping[str, Any]) -> tuple[Position, Steps]:
        start = self._agree(members, f"a stream with split={self.settings.split!r}")
        parts, self._stream.loads = start.parts, self.progress.generation
        if not parts:
            workers = all_gather(max(options["num_workers"], 1), group=members.group, tag="workers of a stream")
            cursors = [(Cursor(),) * count for count in workers]
            # A stream may shuffle before it takes its rank's part. Ranks in other orders would lose samples.
            order_seed = None if start.seed_per_rank or self._is_seeded_by_rank else start.seed
            own = (
                StreamPart(one, 0, randomness.derive("stream", start.seed, n), order_seed)
                for n, one in enumerate(cursors)
            )
            parts = tuple(own) if self.is_presplit else (StreamPart(cursors[0]),)
        return start, self._steps(start, parts, members, options)

    def count_batches(self) -> int:
        members, length = self.members(), self._total_length()
        if length is None:
            raise TypeError("the stream has no length, so the loader has none")
        if self.is_presplit:
            length = self._usable([own[0] or 0 for own in self._lengths], 0)
        layout = self._layout(length, members.size, self.settings.even_batches)
        done = layout.done(max(layout.steps - 1, 0))
        last = self._layout(layout.done(layout.steps) - done, members.size, False, done)
        if not layout.steps or layout.done(layout.steps) - done >= members.size or self._splits_ready_batches:
            return layout.steps
        is_kept = not self.settings.even_batches or self._is_evaluation(done)
        return layout.steps - (not (is_kept and last.span(members.rank, 0)))

    def _from_v1(self, start: Position, steps: int, order: Any) -> Position:
        if order is not None:
            raise ValueError("it holds what a sampler drew, and this loader reads a stream")
        return replace(start, steps_v1=steps)

    @property
    def _splits_ready_batches(self) -> bool:
        return self.settings.batch_size is None and self.settings.even_batches

    def _is_evaluation(self, done: int) -> bool:
        """Whether a step that is short of samples is the whole of a stream that is too small to train on."""
        return not done and self.settings.split == "samples"

    def _usable(self, held: Sequence[int], done: int) -> int:
        """How many of the ranks' samples make steps. With `drop_last`, ranks that have their own never pass any on."""
        return partition.complete_turns(held, done) if self.is_presplit and self.settings.drop_last else sum(held)

    def _layout(self, length: int, ranks: int, merge: bool, done: int = 0) -> partition.Layout:
        """The steps of the last `length` samples. Only the sizes of their spans matter."""
        size, drop_last = self.settings.batch_size, self.settings.drop_last
        if size is None or self.settings.split == "batches":
            # Ready batches are handled as batches of one item, which cannot be merged.
            offsets = partition.fixed_batches(length, size or 1, ranks, drop_last=drop_last, merge=merge and bool(size))
            return partition.WholeBatches(offsets, ranks)
        offsets = partition.fixed_steps(length, size, ranks, drop_last=drop_last, merge=merge)
        return partition.Strided(offsets, ranks, done * self.is_presplit)

    def _steps(
        self, start: Position, parts: Sequence[StreamPart], members: Members, options: Mapping[str, Any]
    ) -> Steps:
        settings, ranks = self.settings, members.size
        # The end comes without warning, so the steps that it may change are read ahead.
        if settings.batch_size is None or settings.split == "batches":
            step_size, ahead = (settings.batch_size or 1) * ranks, 3 if settings.batch_size else 2
        else:
            step_size, ahead = settings.batch_size, 2 + partition.borrow_from(settings.batch_size, ranks)
        reader = members.rank if self.is_presplit else 0
        arguments = start, parts[reader], -(-step_size // len(parts)), options
        with contextlib.closing(self._stream.read(*arguments, (reader, len(parts)))) as own:
            chunks: Iterator[Chunk | Exception] = own if reader == members.rank else iter(())
            if settings.check and len(parts) < ranks and self._compared_on != members.ranks:
                chunks = self._compare(chunks, members, arguments)
            yield from self._take_steps(start, _Buffers(chunks, parts, members), step_size * ahead, members)

    def _take_steps(self, start: Position, buffers: "_Buffers", ahead: int, members: Members) -> Steps:
        done, skipped = buffers.offset, 0
        while True:
            buffers.fill(ahead)
            is_skipping = skipped < start.steps_v1
            merge = self.settings.even_batches and not is_skipping
            layout = self._layout(self._usable(buffers.held, done), members.size, merge, done)
            wanted, is_last = [len(layout.span(rank, 0)) for rank in range(members.size)], layout.steps <= 1
            moves = _plan_moves(buffers.held, wanted)
            if (failure := buffers.failure_within(moves, is_last)) is not None:
                yield failure
                continue
            total = sum(wanted)
            if is_skipping and is_last:
                raise ValueError(f"step={start.steps_v1} of the loaded state is past the end of this stream")
            is_whole = is_skipping or all(wanted) or self._splits_ready_batches
            if not total or not (is_whole or self._takes_short_step(total, members, self._is_evaluation(done))):
                return
            before = buffers.offset
            samples = buffers.take(moves, send=not is_skipping)
            done, skipped, weight = done + total, skipped + 1, len(samples) * members.size / total
            if self.settings.batch_size is None:
                samples, weight = ready.share(samples, wanted, members, self._splits_ready_batches)
            if samples:
                after = start.start_of(start.epoch + 1) if is_last else replace(start, parts=buffers.parts, steps_v1=0)
                yield Step(samples, before, weight, functools.partial(replace, after))
            if is_last:
                return

    def _compare(
        self, chunks: Iterator[Chunk | Exception], members: Members, arguments: tuple[Any, ...]
    ) -> Iterator[Chunk | Exception]:
        """Refuse a stream that splits itself by rank, since only the first rank's part would ever be read."""

        def read_own(count: int) -> list[Outline]:
            return list(map(outline, self._stream.peek(count, *arguments)))

        def read_firsts(count: int) -> tuple[list[Outline], int | None, bool]:
            outlines = list(map(outline, head(read, chunks, count)))
            found = outlines, length_of(self.dataset), any(isinstance(chunk, Exception) for chunk in read)
            return broadcast(found, members.ranks[0], group=members.group, tag=_COMPARING)

        read: list[Chunk | Exception] = []
        few, many = _SAMPLES if self.settings.batch_size else _READY_BATCHES
        firsts, length, has_raised = read_firsts(few)
        if has_raised and not firsts:
            return itertools.chain(read, chunks)
        # The last rank is on another node, if there is one. A rank that cannot read the stream has no objection.
        own = read_own(few) if members.rank in {1, members.size - 1} else []
        is_sized_alike = length == length_of(self.dataset)
        is_alike = is_sized_alike and (has_raised or len(own) <= len(firsts)) and not any(map(differences, own, firsts))
        differs = bool(own) and not is_alike
        if any(all_gather(differs, group=members.group, tag=_COMPARING)):
            # It may only be random, in its order or in some fields. A longer look tells.
            firsts, *_ = read_firsts(many)
            if differs and is_sized_alike:
                differs = not are_one_stream(firsts, read_own(many), read_own(many))
            verdicts = all_gather(differs, group=members.group, tag=_COMPARING)
            if others := list(itertools.compress(members.ranks, verdicts)):
                raise MismatchError(
                    f"this stream gives other samples on {name_ranks(others)} than on rank {members.ranks[0]}, which "
                    "alone would read it. If it splits itself by rank, or takes from a shared queue, pass "
                    "split='none'. If it is only random, have it draw from the global generators, or give it one seed "
                    "on all ranks, or pass check=False.",
                    ranks=others,
                )
        self._compared_on = members.ranks
        return itertools.chain(read, chunks)


def _plan_moves(held: Sequence[int], wanted: Sequence[int]) -> list[tuple[int, int, int]]:
    """For one step: from which rank to which, and how many samples. Each rank uses its own first."""
    moves = [(rank, rank, min(held[rank], want)) for rank, want in enumerate(wanted) if held[rank] and want]
    spare = deque([rank, held[rank] - want] for rank, want in enumerate(wanted) if held[rank] > want)
    for rank, want in enumerate(wanted):
        missing = want - held[rank]
        while missing > 0:
            count = min(missing, spare[0][1])
            moves.append((spare[0][0], rank, count))
            missing, spare[0][1] = missing - count, spare[0][1] - count
            if not spare[0][1]:
                spare.popleft()
    return moves


class _Buffers:
    """What each rank has read ahead. Every rank knows all the counts and cursors, and holds its own samples."""

    def __init__(self, chunks: Iterator[Chunk | Exception], parts: Sequence[StreamPart], members: Members) -> None:
        self._chunks, self._members = chunks, members
        self.parts = tuple(parts)
        """The position after the samples that have been taken."""
        self.held = [0] * members.size
        self._reading = set(range(len(parts)))
        self._reports: list[deque[tuple[int, int, Cursor]]] = [deque() for _ in parts]
        self._failures: deque[list[int]] = deque()
        """For each exception that has not been raised yet: its rank, and how many held samples come before it."""
        self._samples: list[Any] = []
        self._errors: deque[Exception] = deque()

    @property
    def offset(self) -> int:
        """How many samples have been taken in this epoch, with those that raised."""
        return sum(cursor.offset for part in self.parts for cursor in part.cursors)

    def fill(self, total: int) -> None:
        """Read until `total` samples are held, or the streams have ended, or exceptions pile up."""
        while self._reading and len(self._failures) < 2:
            each = -(-total // len(self._reading))
            if all(self.held[rank] >= each for rank in self._reading):
                return
            for rank, (reports, has_ended) in enumerate(
                all_gather(self._read(each), group=self._members.group, tag=_TAG)
            ):
                for report in reports:
                    if report is None:
                        self._failures.append([rank, self.held[rank]])
                    else:
                        self.held[rank] += report[0]
                        self._reports[rank].append((report[0], report[1], Cursor(*report[2:])))
                if has_ended:
                    self._reading.discard(rank)

    def failure_within(self, moves: Sequence[tuple[int, int, int]], is_last: bool) -> Exception | None:
        """The exception that a stream raised before the end of this step, as every rank is to raise it."""
        if not self._failures:
            return None
        rank, before = self._failures[0]
        if not is_last and len(self._failures) < 2 and before >= sum(count for src, _, count in moves if src == rank):
            return None
        self._failures.popleft()
        error = self._errors.popleft() if rank == self._members.rank else None
        return self._members.spread_error(rank, error)

    @torch.no_grad()  # A sample that requires grad stays a leaf.
    def take(self, moves: Sequence[tuple[int, int, int]], send: bool) -> list[Any]:
        """This rank's samples for a step."""
        members, parts = self._members, list(self.parts)
        outgoing: list[list[Any]] = [[] for _ in range(members.size)]
        start = 0
        for src, dst, count in moves:
            parts[src] = self._advance(src, parts[src], count)
            if src == members.rank:
                outgoing[dst], start = self._samples[start : start + count], start + count
        del self._samples[:start]
        self.parts = tuple(parts)
        if not send:
            return []
        own, outgoing[members.rank] = outgoing[members.rank], []
        senders = {src for src, dst, _ in moves if src != dst}
        if len(senders) == 1:
            return own + scatter(outgoing, members.ranks[senders.pop()], group=members.group, tag=_TAG)
        incoming = all_to_all(outgoing, group=members.group, tag=_TAG) if senders else []
        return [*own, *itertools.chain.from_iterable(incoming)]

    def _read(self, count: int) -> tuple[list[_Report], bool]:
        reports: list[_Report] = []
        while len(self._samples) < count:
            chunk = next(self._chunks, None)
            if chunk is None:
                return reports, True
            if isinstance(chunk, Exception):
                self._errors.append(chunk)
                return [*reports, None], False
            self._samples += chunk.samples
            end = chunk.end
            reports.append((len(chunk.samples), chunk.worker, end.offset, end.snapshot, end.snapshot_offset, end.head))
        return reports, False

    def _advance(self, rank: int, part: StreamPart, count: int) -> StreamPart:
        """`part`, after the next `count` samples of its rank."""
        self.held[rank] -= count
        for failure in self._failures:
            failure[1] -= count * (failure[0] == rank)
        reports, cursors, turn = self._reports[rank], list(part.cursors), part.turn
        while count:
            size, worker, end = reports.popleft()
            before, cursors[worker], turn = cursors[worker], end, (worker + 1) % len(cursors)
            if size > count:
                reports.appendleft((size - count, worker, end))
                cursors[worker], turn = replace(before, offset=end.offset - (size - count), head=end.head), worker
            count -= min(size, count)
        return replace(part, cursors=tuple(cursors), turn=turn)
