"""Drawing an epoch's order from the user's sampler."""

import gc
import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from torch.utils.data import Sampler

from compmodel.training import randomness
from compmodel.training.data.source import length_of
from compmodel.training.data.state import Draw

# How many indices past its `__len__` a sampler is followed at a time. It may never end.
_SEGMENT = 1 << 18
# A length beyond this stands for an endless sampler.
_LONGEST = 1 << 31
_PACKED_AT_ONCE = 1 << 14


def is_presplit(sampler: Any) -> bool:
    """Whether a sampler is one rank's, by the names that torch or Accelerate give the rank and the number of ranks."""
    names = (("rank", "num_replicas"), ("process_index", "num_processes"))
    return any(hasattr(sampler, rank) and hasattr(sampler, size) for rank, size in names)


def splitter_around(sampler: Any) -> Any:
    """A sampler that holds this one, or holds its holder, and divides what it yields among the ranks. Or `None`."""
    inner = [sampler]
    for _ in range(2):
        holders = gc.get_referrers(*inner)  # A sampler is not told when it is wrapped.
        holders += gc.get_referrers(*(holder for holder in holders if type(holder) is dict))
        inner = [holder for holder in holders if Sampler in type(holder).__mro__]
        if splitters := list(filter(is_presplit, inner)):
            return splitters[0]
    return None


def set_epoch(sampler: Any, epoch: int) -> None:
    """Tell a sampler, a batch sampler or a stream the epoch, if it wants to know."""
    for target in (sampler, getattr(sampler, "sampler", None)):
        if target is not None and hasattr(target, "set_epoch"):
            target.set_epoch(epoch)
            return


class Drawer:
    """One epoch of a sampler. Its `__len__` is only a hint of how much to draw at first."""

    def __init__(self, sampler: Any, is_batched: bool, seed: int, epoch: int) -> None:
        self._sampler, self._is_batched, self._epoch = sampler, is_batched, epoch
        self._randomness = randomness.Private(seed + epoch)
        self._items: Iterator[Any] | None = None
        self._taken, self._has_ended = 0, False

    def draw(self, previous: Draw | None = None, done: int = 0) -> Draw:
        """The whole epoch or, if that is far longer than announced, the next segment of it.

        A later segment starts with what is left of the `previous` one after its first `done` indices.
        """
        with self._randomness:
            announced = 0
            if self._items is None:
                set_epoch(self._sampler, self._epoch)
                announced = 0 if previous else length_of(self._sampler) or 0
                self._items = iter(self._sampler)
            if previous and self._taken < previous.taken:
                self._catch_up(self._items, previous)
            sizes = array("q")
            indices = pack(self._take(self._items, announced * (announced < _LONGEST), sizes))
        taken = self._taken * (not self._has_ended)
        if previous:
            indices = np.concatenate([previous.indices[done:], indices])
            sizes[:0] = array("q", [] if previous.sizes is None else sizes_after(previous.sizes, done))
        return Draw(indices, pack(sizes) if self._is_batched else None, taken, previous.start + done if previous else 0)

    def _take(self, items: Iterator[Any], announced: int, sizes: "array[int]") -> Iterator[Any]:
        beyond = 0
        for item in items:
            self._taken += 1
            count = 1
            if self._is_batched:
                batch = item.tolist() if hasattr(item, "tolist") else list(item)
                if count := len(batch):
                    sizes.append(count)
                yield from batch
            else:
                yield item
            if self._taken > announced and (beyond := beyond + count) >= _SEGMENT:
                return
        self._has_ended = True

    def _catch_up(self, items: Iterator[Any], previous: Draw) -> None:
        """After a checkpoint: draw again what the saved run had drawn."""
        compared = min(previous.taken, len(previous.indices if previous.sizes is None else previous.sizes) - 1, 64)
        latest = list(itertools.islice(items, previous.taken - compared, previous.taken))
        again = pack(itertools.chain.from_iterable(latest) if self._is_batched else latest).tolist()
        if len(latest) < compared or again != previous.indices[len(previous.indices) - len(again) :].tolist():
            raise ValueError(
                "this sampler does not draw again what it drew before the checkpoint, so the rest of the epoch is not "
                "known. Give it a right __len__, or make its order follow from set_epoch or torch's global generator."
            )
        self._taken = previous.taken


def pack(indices: Iterable[Any]) -> npt.NDArray[Any]:
    """Indices as an array: of the smallest integers that hold them, or else of objects."""
    blocks: list[npt.NDArray[Any]] = [np.empty(0, np.uint8)]
    items = iter(indices)
    while some := list(itertools.islice(items, _PACKED_AT_ONCE)):
        try:
            numbers = np.frombuffer(array("q", some), np.int64)
            is_small = numbers.min() >= 0 and numbers.max() < 1 << 32
            blocks.append(numbers.astype(np.min_scalar_type(numbers.max())) if is_small else numbers)
        except (OverflowError, TypeError):
            plain = (index.tolist() if hasattr(index, "tolist") else index for index in some)
            blocks.append(np.fromiter(plain, object, len(some)))
    return np.concatenate(blocks)


def sizes_after(sizes: npt.NDArray[Any], done: int) -> Sequence[int]:
    """The lengths of the batches, or parts of one, that follow the first `done` indices."""
    ends = np.cumsum(sizes, dtype=np.int64)
    left: list[int] = np.diff(ends[ends > done], prepend=done).tolist()
    return left
