"""What a rank tells its peers about itself, and the links over which it does."""

import enum
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from compmodel.transport.health.activity import Line

_REASON_START, _REASON_END = 500, 2000


class CallInfo(Protocol):
    """What a transport knows of the call that it serves."""

    timeout: float
    line: Line


class State(enum.IntEnum):
    """Of the ranks that have left, the least is the likeliest cause: the last three may only have followed another."""

    WAITING, FINISHED, RAISED, DEADLOCKED, GAVE_UP, TIMED_OUT = range(6)


class RankStatus(NamedTuple):
    """Where a rank is."""

    step: int
    """The step that it waits in or, once it has left, the last that it completed."""
    state: int = State.WAITING
    reason: str = ""
    blamed: Sequence[int] = ()
    """The global ranks that made it give up, if others did."""

    def pack(self) -> bytes:
        """The status as bytes. A long reason loses its middle, since a traceback says most at its end."""
        start, rest = self.reason[:_REASON_START], self.reason[_REASON_START:]
        reason = start + (rest if len(rest) <= _REASON_END else f"\n...\n{rest[-_REASON_END:]}")
        return json.dumps(self._replace(reason=reason)).encode()

    @classmethod
    def unpack(cls, data: bytes) -> "RankStatus | None":
        """`None` for a status that is empty, or still being written."""
        try:
            return cls(*json.loads(data))
        except (ValueError, TypeError):
            return None


class Link(ABC):
    """A medium in which ranks wait for each other, as the peer monitor sees it."""

    step = 0
    """How many steps this rank has started here. All ranks take the same ones."""

    @abstractmethod
    def post(self, status: RankStatus) -> None:
        """Replace this rank's status."""

    @abstractmethod
    def statuses(self, is_urgent: bool) -> Mapping[int, RankStatus] | None:
        """The peers' statuses. `None` if they cannot be had, or if they are costly and it is not urgent."""

    def interrupt(self) -> None:  # noqa: B027
        """From any thread: end a wait that cannot see the monitor's failure by itself."""

    @abstractmethod
    def close(self) -> None:
        """Release the medium."""
