"""What map-style datasets and streams have in common: they turn a position into this rank's steps."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from compmodel.api import GroupLike, all_gather, broadcast
from compmodel.errors import MismatchError, UsageError
from compmodel.runtime.session import current
from compmodel.training.data import state
from compmodel.training.data.members import Members
from compmodel.training.data.progress import Progress
from compmodel.training.data.state import Identity, Position


@dataclass(frozen=True)
class Settings:
    """`auto_dataloader`'s arguments that say how to divide the data."""

    batch_size: int | None
    drop_last: bool
    split: str
    even_batches: bool
    group: GroupLike
    check: bool


class Step(NamedTuple):
    """This rank's part of one step."""

    items: list[Any]
    """Indices, or a stream's samples."""
    done: int
    """How many samples of the epoch all ranks have read before it."""
    loss_weight: float
    locate: Callable[[], Position]
    """Works out the position after this step."""


Steps = Generator[Step | Exception]
"""An exception that is yielded is raised in the loop, and the steps go on after it."""


class Source(ABC):
    """A dataset, the way to divide it, and how far it has been read."""

    kind: str

    def __init__(self, dataset: Any, settings: Settings, seed: int, *, is_presplit: bool) -> None:
        self.dataset, self.settings, self.is_presplit = dataset, settings, is_presplit
        self._members = self._made_for = members = Members.of(settings.group)
        self._thread = threading.get_ident()
        self.members()
        self._lengths: Sequence[tuple[int | None, ...]] = ()
        """With `split="none"`, each rank's `lengths`."""
        seeds: Sequence[int] = [seed]
        programs: Sequence[int] = [0]
        if settings.split == "none":
            # `len(loader)` depends on the other ranks' data, and one rank alone may ask for it.
            mine = seed, torch.initial_seed(), self.lengths()
            seeds, programs, self._lengths = zip(
                *all_gather(mine, group=members.group, tag="new loader with split='none'"), strict=True
            )
        # The seeds that torch chooses by itself are 64 random bits, and so lie far apart.
        self._is_seeded_by_rank = 0 < max(programs) - min(programs) < 2**32
        self.progress = Progress(Position(seeds[0], len(set(seeds)) > 1))

    @abstractmethod
    def open(self, members: Members, options: Mapping[str, Any]) -> tuple[Position, Steps]:
        """Where the next pass starts, and its steps. `options` are those for torch's `DataLoader`."""

    @abstractmethod
    def count_batches(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""

    @abstractmethod
    def _from_v1(self, start: Position, steps: int, order: Any) -> Position:
        """The position that version 1 meant, given the same ranks and batch size."""

    def _fit(self, position: Position) -> Position:
        """A loaded position, checked against this loader and these ranks."""
        parts = self.members().size if self.is_presplit else 1
        if position.parts and len(position.parts) != parts:
            raise ValueError(
                f"it was saved in mid-epoch on {len(position.parts)} ranks that each had their own data, which says "
                f"nothing of what {parts} ranks should read. Resume on as many ranks"
            )
        return position

    def lengths(self) -> tuple[int | None, ...]:
        """The dataset's length, and any others that `count_batches` needs."""
        return (length_of(self.dataset),)

    def members(self) -> Members:
        """The ranks as they are now. A loader may be made before the job starts, or outlive it."""
        if self._knows_job():
            self._members = Members.of(self.settings.group)
        members, batch_size = self._members, self.settings.batch_size
        if self.settings.split == "none" and (members.rank, members.size) != (self._made_for.rank, self._made_for.size):
            raise UsageError(
                f"this loader holds the data of rank {self._made_for.rank} of {self._made_for.size}, and this is now "
                f"rank {members.rank} of {members.size}. Divide the data again, and make a new loader."
            )
        if batch_size is not None and batch_size < members.size and self.settings.split != "batches":
            raise ValueError(
                f"batch_size={batch_size} is the size over all ranks together, and too small to give each of "
                f"{members.size} a sample. For {batch_size} on each rank, pass {batch_size} * cm.get_world_size()."
            )
        return members

    def state_dict(self, keep_pass: bool) -> dict[str, Any]:
        """The stored form of the position after the latest batch."""
        position = self.progress.position
        return state.dump(position if keep_pass else replace(position, ends_pass=False), self._identity())

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        """Go on from a stored position. One that is refused changes nothing."""
        try:
            if state.version_of(stored) != 1:
                position = state.parse(stored, self._identity())
            else:
                position, steps, order = state.parse_v1(stored)
                if steps and self.settings.split != "samples":
                    raise ValueError("a state of version 1 was saved with split='samples'")
                position = self._from_v1(position, steps, order) if steps else position
            position = self._fit(position)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            reason = error if isinstance(error, ValueError) else f"it is damaged ({error!r})"
            raise ValueError(
                f"this loader cannot go on from this state: {reason}. To start an epoch afresh, call "
                "loader.set_epoch(epoch) instead."
            ) from None
        self.progress.load(position)

    def _knows_job(self) -> bool:
        """Where ranks are threads, the thread that prefetches for one knows of no job, and would pass for the first."""
        return threading.get_ident() == self._thread or bool(current.session)

    def _identity(self) -> Identity:
        return Identity(self.kind, self.is_presplit, self._total_length())

    def _total_length(self) -> int | None:
        """The number of samples that all ranks' datasets hold together, if they all say."""
        lengths: list[Any] = [own[0] for own in self._lengths] or [length_of(self.dataset)]
        return None if None in lengths else sum(lengths)

    def _agree(self, members: Members, data: str) -> Position:
        """The first member's position, since ranks with different seeds or epochs would read some samples twice."""
        size = self.settings.batch_size
        tag = f"new epoch of {data}" + f" in batches of {size}" * (size is not None)
        try:
            position = broadcast(self.progress.upcoming, members.ranks[0], group=members.group, tag=tag)
        except MismatchError as error:
            advice = "Every rank must start the same pass over the same data. If it has its own, pass split='none'."
            error.args = (f"{error}\n{advice}",)
            raise
        if self._lengths:
            self._lengths = members.gather(self.lengths, "lengths of the ranks' data")
        return position

    def _takes_short_step(self, samples: int, members: Members, is_evaluation: bool) -> bool:
        """Whether to take a last step that only some ranks would have a batch in. Training could not."""
        if is_evaluation or not self.settings.even_batches:
            return True
        warnings.warn(
            f"only {samples} of this epoch's items are left, too few to give each of {members.size} ranks one, so they "
            "are left out. If the ranks need not take the same steps, as in evaluation, pass even_batches=False.",
            stacklevel=2,
        )
        return False


def length_of(sized: Any) -> int | None:
    """`len`, or `None` for what has no length."""
    try:
        return len(sized)
    except (NotImplementedError, OverflowError, TypeError):
        return None
