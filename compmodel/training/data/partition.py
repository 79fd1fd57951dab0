"""The arithmetic of dividing samples among steps and ranks. Nothing here communicates."""

import heapq
import itertools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence

from compmodel.tensors.shapes import block


def strided(start: int, stop: int, rank: int, ranks: int) -> range:
    """The positions from `start` to `stop` that are `rank`'s, when the ranks take turns from position 0 on."""
    return range(start + (rank - start) % ranks, stop, ranks)


def complete_turns(lengths: Sequence[int], phase: int) -> int:
    """How many samples the ranks give by turns until one has none. `phase` turns have been taken before."""
    return min(own * len(lengths) + (rank - phase) % len(lengths) for rank, own in enumerate(lengths))


class Offsets:
    """Where consecutive batches start: `full` batches of `size`, which take no memory, and then those of `sizes`."""

    def __init__(self, sizes: Iterable[int], size: int = 0, full: int = 0) -> None:
        self._size, self._full = size, full
        self._tail = array("q", itertools.accumulate(sizes, initial=size * full))

    def __len__(self) -> int:
        return self._full + len(self._tail) - 1

    def __getitem__(self, batch: int) -> int:
        """Every batch after the last one starts at the end."""
        return batch * self._size if batch < self._full else self._tail[min(batch, len(self)) - self._full]


def fixed_steps(length: int, batch_size: int, ranks: int, *, drop_last: bool, merge: bool) -> Offsets:
    """Steps of `batch_size` samples, each to be divided among the ranks."""
    full, tail = _batches(length, batch_size, drop_last, borrow_from(batch_size, ranks) + 1)
    return Offsets(even_out(tail, ranks, merge=merge), batch_size, full)


def borrow_from(batch_size: int, ranks: int) -> int:
    """From how many full steps `even_out` may take samples."""
    return -(-(ranks - 1) // (batch_size - ranks)) if batch_size > ranks else 0


def varying_steps(sizes: Iterable[int], ranks: int, *, merge: bool) -> Offsets:
    """A batch sampler's batches as steps. One with fewer samples than ranks takes the rest from the next."""
    steps, start, end = [], 0, 0
    for end in itertools.accumulate(sizes):
        if end > start:
            steps.append(max(end - start, ranks))
            start += steps[-1]
    if steps:
        steps[-1] -= start - end
    return Offsets(even_out(steps, ranks, merge=merge))


def even_out(sizes: Sequence[int], ranks: int, *, merge: bool) -> list[int]:
    """`sizes`, with as few of the last ones made equal as give every rank a sample in the last step.

    If the samples are too few for that, `merge` adds the last step to the one before it.
    """
    total = 0
    for count, size in enumerate(reversed(sizes), 1):
        total += size
        if total >= count * ranks:
            return [*sizes[:-count], *(len(block(total, step, count)) for step in range(count))]
    return [*sizes[:-2], sum(sizes[-2:])] if merge and sizes else list(sizes)


def fixed_batches(length: int, batch_size: int, ranks: int, *, drop_last: bool, merge: bool) -> Offsets:
    """Batches of `batch_size`, each to go whole to one rank."""
    full, tail = _batches(length, batch_size, drop_last, 2 * ranks)
    tail[:0], full = [batch_size] * (full % ranks), full - full % ranks
    return Offsets(fill_last_step(tail, ranks, drop_last=drop_last, merge=merge), batch_size, full)


def fill_last_step(sizes: Sequence[int], ranks: int, *, drop_last: bool, merge: bool) -> Sequence[int]:
    """Whole batches, made as many as the ranks divide if `merge` allows it and there is a sample for each rank."""
    fewer = len(sizes) - len(sizes) % ranks
    if drop_last or fewer == len(sizes):
        return sizes[:fewer]
    if not merge:
        return sizes
    return regroup(sizes, fewer if fewer and sum(sizes) < fewer + ranks else min(fewer + ranks, sum(sizes)))


def regroup(sizes: Sequence[int], count: int) -> list[int]:
    """The same samples in `count` batches. The last batches are split, or merged with their neighbours."""
    extra = count - len(sizes)
    if extra <= 0:
        groups = (block(len(sizes), group, count) for group in reversed(range(count)))
        return [sum(sizes[len(sizes) - group.stop : len(sizes) - group.start]) for group in groups]
    first, spare = len(sizes), 0
    while first and (spare < extra or len(sizes) - first < extra):
        first -= 1
        spare += sizes[first] - 1
    pieces = dict.fromkeys(range(first, len(sizes)), 1)
    largest = sorted((-float(sizes[batch]), batch) for batch in pieces)
    for _ in range(extra):
        batch = largest[0][1]
        pieces[batch] += 1
        heapq.heapreplace(largest, (-sizes[batch] / pieces[batch], batch))
    split = (len(block(sizes[batch], piece, n)) for batch, n in pieces.items() for piece in range(n))
    return [*sizes[:first], *split]


def _batches(length: int, batch_size: int, drop_last: bool, listed: int) -> tuple[int, list[int]]:
    """The number of leading full batches, and the sizes of the others, of which up to `listed` are full."""
    full, rest = divmod(length, batch_size)
    listed = min(full, listed)
    return full - listed, [batch_size] * listed + [rest] * bool(rest and not drop_last)


class Layout(ABC):
    """Which of the samples that are left each rank reads in each step. They are numbered from 0."""

    def __init__(self, steps: int, ranks: int) -> None:
        self.steps, self.ranks = steps, ranks

    @abstractmethod
    def span(self, rank: int, step: int) -> range:
        """What a rank reads in a step. Once that is empty, it stays so."""

    @abstractmethod
    def done(self, step: int) -> int:
        """How many samples all ranks together have read before a step."""

    @abstractmethod
    def unread(self, step: int, lengths: Sequence[int]) -> list[list[range]]:
        """What is left before a step, of each order that the ranks read from."""


class Strided(Layout):
    """The ranks take turns within each step, so a step holds what one process would read.

    `phase` is the number of samples that were read before these. With it, a resumed epoch keeps its turns.
    """

    def __init__(self, offsets: Offsets, ranks: int, phase: int) -> None:
        super().__init__(len(offsets), ranks)
        self._offsets, self._phase = offsets, phase

    def span(self, rank: int, step: int) -> range:
        return strided(self._offsets[step], self._offsets[step + 1], rank - self._phase, self.ranks)

    def done(self, step: int) -> int:
        return self._offsets[step]

    def unread(self, step: int, lengths: Sequence[int]) -> list[list[range]]:
        return [[range(self.done(step), lengths[0])]]


class Blocks(Strided):
    """Each rank reads as many samples as it would by turns, from a contiguous block of its own."""

    def __init__(self, offsets: Offsets, ranks: int, phase: int) -> None:
        super().__init__(offsets, ranks, phase)
        self._starts = Offsets(self._read(rank, self.steps) for rank in range(ranks))

    def span(self, rank: int, step: int) -> range:
        start = self._starts[rank]
        return range(start + self._read(rank, step), start + self._read(rank, step + 1))

    def unread(self, step: int, lengths: Sequence[int]) -> list[list[range]]:
        blocks = [range(self.span(rank, step).start, self._starts[rank + 1]) for rank in range(self.ranks)]
        return [[*blocks, range(self._starts[self.ranks], lengths[0])]]

    def _read(self, rank: int, step: int) -> int:
        return len(strided(0, self._offsets[step], rank - self._phase, self.ranks))


class WholeBatches(Strided):
    """The ranks take turns at whole batches."""

    def __init__(self, offsets: Offsets, ranks: int) -> None:
        super().__init__(offsets, ranks, 0)
        self.steps = -(-len(offsets) // ranks)

    def span(self, rank: int, step: int) -> range:
        batch = step * self.ranks + rank
        return range(self._offsets[batch], self._offsets[batch + 1])

    def done(self, step: int) -> int:
        return self._offsets[step * self.ranks]


class Local(Layout):
    """Each rank reads an order of its own."""

    @abstractmethod
    def offset(self, rank: int, step: int) -> int:
        """How many samples a rank has read before a step."""

    def span(self, rank: int, step: int) -> range:
        return range(self.offset(rank, step), self.offset(rank, step + 1))

    def done(self, step: int) -> int:
        return sum(self.offset(rank, step) for rank in range(self.ranks))

    def unread(self, step: int, lengths: Sequence[int]) -> list[list[range]]:
        return [[range(self.offset(rank, step), length)] for rank, length in enumerate(lengths)]


class LocalSamples(Local):
    """The rank with the most samples sets the number of steps, and the others make smaller batches."""

    def __init__(self, lengths: Sequence[int], batch_size: int, phase: int, *, drop_last: bool, merge: bool) -> None:
        ranks = len(lengths)
        # The steps are those of ranks that take turns at one order, which is long enough for each.
        if drop_last:
            length = complete_turns(lengths, phase)
        elif merge:
            length = max((own - 1) * ranks + (rank - phase) % ranks + 1 for rank, own in enumerate(lengths))
        else:
            length = max(lengths) * ranks
        self._offsets = fixed_steps(length, batch_size, ranks, drop_last=drop_last, merge=True)
        self._lengths, self._phase, self._drop_last = lengths, phase, drop_last
        super().__init__(min(len(self._offsets), *lengths) if merge else len(self._offsets), ranks)

    def offset(self, rank: int, step: int) -> int:
        length, steps = self._lengths[rank], self.steps
        pace, longest = (len(strided(0, self._offsets[n], rank - self._phase, self.ranks)) for n in (step, steps))
        if self._drop_last:
            return pace
        if length <= steps or not steps:
            return min(step, length)
        if steps < len(self._offsets):
            return length * step // steps
        # One sample for each step, and the others at the pace of the longest rank.
        return step + (pace - step) * (length - steps) // (longest - steps)


class LocalBatches(Local):
    """Each rank has made its own batches. Those with fewer split their last ones."""

    def __init__(self, sizes: Sequence[Sequence[int]], *, drop_last: bool, merge: bool) -> None:
        steps = (min if drop_last else max)(map(len, sizes))
        if merge and not drop_last:
            steps = min(steps, *map(sum, sizes))
            sizes = [regroup(own, steps) for own in sizes]
        super().__init__(steps, len(sizes))
        self._offsets = list(map(Offsets, sizes))

    def offset(self, rank: int, step: int) -> int:
        return self._offsets[rank][step]


def select(ranges: Sequence[range], wanted: range) -> list[range]:
    """The `wanted` items of the concatenation of `ranges`, as ranges."""
    found, start = [], 0
    for piece in ranges:
        if start >= wanted.stop:
            break
        first = wanted.start - start
        if part := piece[first if first >= 0 else first % wanted.step : wanted.stop - start : wanted.step]:
            found.append(part)
        start += len(piece)
    return found
