"""Divides an iterable dataset among the ranks.

Rank 0 alone reads it, and deals each step's samples out. If every rank read it and kept a share, a stream that
shuffles would come in a different order on each, and some samples would be used twice and others never.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from compmodel.api import scatter
from compmodel.runtime.getters import get_rank, get_world_size
from compmodel.training.data.progress import Progress
from compmodel.training.data.shares import block, most_evened, step_sizes

_TAG = "next batch of a stream"
_Hand = tuple[list[Any], int, bool]
"""A rank's samples, the size of the whole step, and whether the step is the last."""


class DealtStream(IterableDataset[list[Any]]):
    """This rank's samples for each step, as lists. `reader` gives the whole stream, in lists of any length."""

    def __init__(self, reader: DataLoader[Any], batch_size: int, drop_last: bool, progress: Progress) -> None:
        self._reader, self._batch_size, self._drop_last, self._progress = reader, batch_size, drop_last, progress
        self._rank, self._ranks = get_rank(), get_world_size()

    def __len__(self) -> int:
        """The length of the whole stream, which is what a program means by `len(loader.dataset)`."""
        return len(self._reader.dataset)  # type: ignore[arg-type]

    def count_batches(self) -> int:
        """The number of batches that this rank gets in an epoch."""
        return sum(size > self._rank for size in self._sizes(len(self)))

    def __iter__(self) -> Iterator[list[Any]]:
        position = self._progress.upcoming
        self._progress.begin(position)
        if hasattr(self._reader.dataset, "set_epoch"):
            self._reader.dataset.set_epoch(position.epoch)
        hands = itertools.islice(self._hands(), position.step, None)
        nothing: list[_Hand] = [([], 0, True)] * self._ranks
        is_last = False
        while not is_last:
            dealing = next(hands, nothing) if self._rank == 0 else None
            samples, size, is_last = scatter(dealing, 0, tag=_TAG)
            if samples:
                self._progress.issue(len(samples) * self._ranks / size, is_last)
                yield samples

    def _hands(self) -> Iterator[list[_Hand]]:
        """For each step, what each rank gets."""
        for step, is_last in self._steps(itertools.chain.from_iterable(self._reader)):
            parts = [block(len(step), rank, self._ranks) for rank in range(self._ranks)]
            yield [(step[part.start : part.stop], len(step), is_last) for part in parts]

    def _steps(self, samples: Iterable[Any]) -> Iterator[tuple[list[Any], bool]]:
        # The end comes without warning, so the steps that may have to be evened out are held back.
        reserve = (2 + (0 if self._drop_last else most_evened(self._batch_size, self._ranks))) * self._batch_size
        held: list[Any] = []
        for sample in samples:
            held.append(sample)
            if len(held) == reserve:
                yield held[: self._batch_size], False
                del held[: self._batch_size]
        sizes = self._sizes(len(held))
        for number, size in enumerate(sizes, 1):
            yield held[:size], number == len(sizes)
            del held[:size]

    def _sizes(self, length: int) -> list[int]:
        return step_sizes(length, self._batch_size, self._ranks, drop_last=self._drop_last, in_lockstep=False)
