"""The interface that every transport offers, and the waiting rules that they share."""

import logging
import sys
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from traceback import walk_stack

from compmodel import limits
from compmodel.errors import CollectiveTimeout, Error, PeerError
from compmodel.reporting import call_site
from compmodel.transport import bulk
from compmodel.transport.lane import Lane
from compmodel.transport.roll import Note, Roll
from compmodel.wire.buffers.streams import Stream
from compmodel.wire.messages import Message

logger = logging.getLogger("compmodel")


class Transport(Lane):
    """A lane on the host, with the round that opens every call."""

    name: str
    reason: str = ""
    """Why the group uses this transport."""
    part_bytes: int
    """The size of the parts in which a long skeleton or string should be broadcast."""
    device_lane: Lane | None = None
    """Carries the tensors of the model's direct device."""
    notes_are_cheap: bool = False

    def __init__(self, roll: Roll, timeout: float) -> None:
        self.roll = roll
        self.rank, self.size = roll.rank, len(roll.ranks)
        self.timeout = timeout
        self.step = 0
        self.failure: BaseException | None = None
        self._warned_in = -1

    @abstractmethod
    def agree(self, key: bytes, payload: bytes, speaker: int | None = None) -> Sequence[Message] | None:
        """Compare the ranks' 8-byte keys, and return `None` on all if they differ.

        Otherwise returns every rank's payload or, with `speaker`, a list of just that rank's.
        """

    @abstractmethod
    def capacity(self, speaker: int | None) -> int:
        """The size of a payload that costs `agree` no more than an empty one."""

    def abandon(self, error: BaseException) -> None:
        """Give up for good, and tell the peers why. A wait on another thread ends with `error`."""
        if self.failure is None:
            self.failure = error
            state = "timed out" if isinstance(error, CollectiveTimeout) else "failed"
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__} in the middle of a call"
            self._leave(Note(self.step - 1, state, f"gave up: {cause}"))

    def close(self, traceback: str | None = None) -> None:
        """Leave the group without waiting, with the `traceback` that ends this rank, if one does."""
        if self.failure is None:
            self.failure = PeerError("this rank has finalized")
            self._leave(
                Note(self.step, "failed", f"raised:\n{traceback}") if traceback else Note(self.step, "finished")
            )

    @abstractmethod
    def _leave(self, note: Note) -> None:
        """Publish this rank's last note."""

    @abstractmethod
    def _notes(self) -> Mapping[int, Note] | None:
        """What is known of each peer, or `None` if this transport cannot know."""

    def _check_wait(self, since: float, thread: int) -> Error | None:
        """The error with which a wait that began at `since` should end now, if any. Warns of a long wait."""
        waited, step = time.monotonic() - since, self.step
        dead = self.roll.dead()
        warns = waited > limits.WARNING_SECONDS and self._warned_in != step
        if not (self.notes_are_cheap or dead or warns or waited > self.timeout):
            return None
        notes = self._notes()
        if error := self.roll.verdict(step, notes or {}, dead):
            return error
        if waited > self.timeout:
            return CollectiveTimeout(
                f"{self.roll.late(step, notes)} did not arrive within {self.timeout:g} s. "
                "Is it stuck, in a send or recv, or waiting on another group? If it is only slow, raise the timeout."
            )
        if warns:
            self._warned_in = step
            # The wait itself is inside the backend, or a library of its own.
            stack = walk_stack(sys._current_frames().get(thread))
            site = call_site(
                next((frame for frame, _ in stack if frame.f_globals.get("__package__") == __package__), None)
            )
            message = "compmodel: %s has waited %.0f s at %s for %s, and will give up after %g s"
            logger.warning(
                message, self.roll.name([self.rank]), waited, site, self.roll.late(step, notes), self.timeout
            )
        return None

    def _share_payloads(self, payload: bytes, lengths: Sequence[int], speaker: int | None) -> list[Message]:
        """The end of an `agree` whose payloads were too long for its round."""
        sizes = lengths if speaker is None else [lengths[0] * (rank == speaker) for rank in range(self.size)]
        rooms = [memoryview(payload) if rank == self.rank else self.scratch(size) for rank, size in enumerate(sizes)]
        bulk.share(self, sizes, [Stream([room]) for room in rooms])
        return rooms if speaker is None else [rooms[speaker]]
