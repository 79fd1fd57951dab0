"""Which samples of a map-style dataset each rank reads, in which step."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from compmodel.api import broadcast
from compmodel.reporting import name_type
from compmodel.runtime.getters import get_rank, get_world_size
from compmodel.training.data.progress import Position, Progress
from compmodel.training.data.shares import block, dealt, evened, step_sizes


class RankSampler(DistributedSampler[Any]):
    """This rank's contiguous block of a fixed order. Subclasses choose other orders.

    It is a `DistributedSampler` so that frameworks neither split it again nor miss its `set_epoch`.
    """

    in_lockstep = False
    """Whether all ranks must get the same number of batches, even if a few samples are left out for that."""

    def __init__(self, source: Any, batch_size: int, drop_last: bool, progress: Progress) -> None:
        if not hasattr(source, "__len__"):
            raise TypeError(
                f"a {name_type(type(source))} has no length, so it cannot be divided among the ranks. Give it __len__."
            )
        self.source, self.batch_size, self.drop_last, self.progress = source, batch_size, drop_last, progress
        self.rank, self.num_replicas, self.shuffle = get_rank(), get_world_size(), self.in_lockstep

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.batches())

    def __len__(self) -> int:
        return len(block(sum(self._sizes()), self.rank, self.num_replicas))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. Without this, epochs count by themselves."""
        self.progress.set_epoch(epoch)

    def count_batches(self) -> int:
        """The number of batches that this rank gets in an epoch."""
        return len(self._steps(self._sizes()))

    def batches(self) -> Iterator[list[Any]]:
        """This rank's batches in the next pass. Nothing happens until the first is asked for."""
        position = self._start()
        self.progress.begin(position)
        sizes = self._sizes_at(position)
        samples, steps = iter(self._samples(position, sum(sizes))), self._steps(sizes)
        first = position.step
        for step, (own, size) in enumerate(steps):
            batch = list(itertools.islice(samples, own))
            if step >= first:
                self.progress.issue(own * self.num_replicas / size, step == len(steps) - 1)
                yield batch

    def _steps(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """For each step that this rank has a part in, the size of that part and of the whole."""
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        steps = [(len(dealt(start, stop, self.rank, self.num_replicas)), stop - start) for start, stop in bounds]
        return [step for step in steps if step[0]]

    def _length(self) -> int:
        return len(self.source)

    def _sizes(self) -> list[int]:
        return step_sizes(
            self._length(), self.batch_size, self.num_replicas, drop_last=self.drop_last, in_lockstep=self.in_lockstep
        )

    def _sizes_at(self, position: Position) -> list[int]:
        return self._sizes()

    def _start(self) -> Position:
        return self.progress.upcoming

    def _samples(self, position: Position, total: int) -> Sequence[Any]:
        """This rank's samples among the epoch's first `total`."""
        part = block(total, self.rank, self.num_replicas)
        return list(itertools.islice(self.source, part.start, part.stop))


class ShuffledSampler(RankSampler):
    """A new permutation each epoch, dealt out so that each step holds the samples that one process would read."""

    in_lockstep = True

    def _start(self) -> Position:
        """Rank 0's position, since ranks with different seeds or epochs would read some samples twice."""
        if 0 < self._length() < self.num_replicas:
            warnings.warn(
                f"{self._length()} samples are too few to give each of {self.num_replicas} ranks one, so this shuffled "
                "loader is empty. Use fewer ranks, or shuffle=False.",
                stacklevel=2,
            )
        return self._shared(self.progress.upcoming)

    def _shared(self, position: Position) -> Position:
        tag = f"new epoch of {self._length()} samples in batches of {self.batch_size}"
        return broadcast(position, 0, tag=tag)

    def _samples(self, position: Position, total: int) -> Sequence[Any]:
        generator = torch.Generator().manual_seed(position.seed + position.epoch)
        order = torch.randperm(self._length(), generator=generator, device="cpu")
        return order[self.rank : total : self.num_replicas].tolist()


class DrawnSampler(ShuffledSampler):
    """The order that the user's sampler draws on rank 0. It may be random in any way, since it is drawn only once."""

    def _shared(self, position: Position) -> Position:
        if self.rank == 0 and position.order is None:
            if hasattr(self.source, "set_epoch"):
                self.source.set_epoch(position.epoch)
            # torch's samplers then follow the loader's state, and rank 0 uses up no more random numbers than the rest.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(position.seed + position.epoch)
                position = replace(position, order=self._draw())
        return super()._shared(position)

    def _draw(self) -> list[Any]:
        return list(map(_plain, itertools.islice(self.source, len(self.source))))

    def _sizes_at(self, position: Position) -> list[int]:
        drawn = len(position.order or ())
        return step_sizes(drawn, self.batch_size, self.num_replicas, drop_last=self.drop_last, in_lockstep=True)

    def _samples(self, position: Position, total: int) -> Sequence[Any]:
        return (position.order or [])[self.rank : total : self.num_replicas]


class DrawnBatchSampler(DrawnSampler):
    """The batches that the user's batch sampler draws on rank 0, each divided among the ranks."""

    def __len__(self) -> int:
        raise TypeError("only the batch sampler knows how many samples an epoch has. len(loader) counts its batches.")

    def count_batches(self) -> int:
        return len(self.source)

    def _start(self) -> Position:
        return self._shared(self.progress.upcoming)

    def _draw(self) -> list[Any]:
        return [list(map(_plain, batch)) for batch in super()._draw()]

    def _sizes_at(self, position: Position) -> list[int]:
        sizes = evened([len(batch) for batch in position.order or ()], self.num_replicas)
        if sizes and min(sizes) < self.num_replicas:
            raise ValueError(
                f"batch_sampler made a batch of {min(sizes)}, too few to give each of {self.num_replicas} ranks a "
                "sample. Its batches are global ones: make them larger."
            )
        return sizes

    def _samples(self, position: Position, total: int) -> Sequence[Any]:
        return list(itertools.chain.from_iterable(position.order or ()))[self.rank :: self.num_replicas]


class PresplitSampler(RankSampler):
    """The user's `DistributedSampler`, or one like it, which has chosen this rank's samples already."""

    def __init__(self, source: Any, batch_size: int, drop_last: bool, progress: Progress) -> None:
        super().__init__(source, batch_size, drop_last, progress)
        if (source.rank, source.num_replicas) != (self.rank, self.num_replicas):
            raise ValueError(
                f"this sampler is for rank {source.rank} of {source.num_replicas}, but this is rank "
                f"{self.rank} of {self.num_replicas}. Leave it out: auto_dataloader divides the samples itself."
            )
        if type(source) is DistributedSampler and (padding := self._length() - len(source.dataset)) > 0:  # type: ignore[arg-type]
            warnings.warn(
                f"this DistributedSampler repeats {padding} samples in each epoch. "
                f"Leave it out, and pass shuffle={source.shuffle}, to read each sample once.",
                stacklevel=3,
            )
        self._epoch_last_set = 0

    def _length(self) -> int:
        return len(self.source) * self.num_replicas

    def _start(self) -> Position:
        if (epoch := getattr(self.source, "epoch", self._epoch_last_set)) != self._epoch_last_set:
            self.set_epoch(epoch)  # The program calls the sampler's `set_epoch` itself.
        if hasattr(self.source, "set_epoch"):
            self._epoch_last_set = self.progress.upcoming.epoch
            self.source.set_epoch(self._epoch_last_set)
        return self.progress.upcoming

    def _samples(self, position: Position, total: int) -> Sequence[Any]:
        return list(self.source)


def _plain(index: Any) -> Any:
    """Samplers often yield tensors or numpy scalars, which are slow to send and which `torch.load` may refuse."""
    return index.tolist() if hasattr(index, "tolist") else index


def is_presplit(sampler: Any) -> bool:
    """Whether a sampler is one rank's. Those that do not derive from `DistributedSampler` still use its names."""
    return hasattr(sampler, "rank") and hasattr(sampler, "num_replicas")


def kind_for(sampler: Any) -> type[RankSampler]:
    """The class that divides a user's sampler among the ranks."""
    if is_presplit(sampler):
        return PresplitSampler
    return RankSampler if isinstance(sampler, SequentialSampler | Sequence) else DrawnSampler


class RankBatches(BatchSampler):
    """A `RankSampler` in the form that `DataLoader` takes."""

    sampler: RankSampler

    def __init__(self, sampler: RankSampler) -> None:
        super().__init__(sampler, -(-sampler.batch_size // sampler.num_replicas), sampler.drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        return self.sampler.count_batches()
