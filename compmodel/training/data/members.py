"""The ranks that data is divided among, and failing on all of them together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from compmodel.api import Group, GroupLike, Timeout, all_gather, broadcast, ranks_of
from compmodel.errors import PeerError, UnsupportedValueError
from compmodel.reporting import name_ranks
from compmodel.runtime.getters import get_rank

T = TypeVar("T")


@dataclass(frozen=True)
class Members:
    """A group's members or, with no group, the job's ranks as they are now."""

    group: GroupLike
    ranks: Sequence[int]
    """Their global ranks."""
    rank: int
    """This rank's number among them."""
    size: int
    timeout: Timeout = None

    @classmethod
    def of(cls, group: GroupLike, timeout: Timeout = None) -> "Members":
        """This does not communicate."""
        ranks = ranks_of(group)
        if isinstance(group, Group) and not group.is_member:
            raise ValueError(
                f"rank {get_rank()} is not a member of the group of {name_ranks(ranks)}, so no part of the data "
                "is its own. Check group.is_member first."
            )
        return cls(group, ranks, ranks.index(get_rank()), len(ranks), timeout)

    def gather(self, function: Callable[[], T], tag: str) -> list[T]:
        """What `function` returns on each member. If it raises on one, all raise."""
        value, error = None, None
        try:
            value = function()
        except Exception as raised:
            error = raised
        outcomes = all_gather([] if error is not None else [value], group=self.group, tag=tag, timeout=self.timeout)
        for member, outcome in enumerate(outcomes):
            if not outcome:
                raise self.spread_error(member, error)
        return [outcome[0] for outcome in outcomes]  # type: ignore[misc]

    def spread_error(self, member: int, error: Exception | None) -> Exception:
        """One member's `error` for all to raise, so that one `except` clause keeps them in step."""
        source, tag = self.ranks[member], "an error in one rank's data"
        text = broadcast(f"rank {source} raised {error!r} in its data", source, group=self.group, tag=tag)
        cause = PeerError(text, ranks=[source])
        try:
            copy = broadcast(error, source, group=self.group, tag=tag)
        except UnsupportedValueError:
            copy = None
        if member == self.rank and error is not None:
            return error
        if copy is None:
            return cause
        copy.__cause__ = cause
        return copy
