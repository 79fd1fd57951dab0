"""How a backend's wait is ended, and how its ranks tell each other where they are."""

import math
from collections.abc import Callable

from compmodel.waiting import wait


class PeerLost(ConnectionError):
    """What a primitive raises when it knows whose connection failed."""

    def __init__(self, rank: int) -> None:
        super().__init__("the connection closed")
        self.rank = rank


class Health:
    """A backend gets timeouts by waiting through `wait_until`, or by overriding `interrupt`."""

    interrupted: bool = False
    notes_interval: float = math.inf
    """The seconds between a waiting rank's calls of `read_notes`, or 0 if that is local and quick.

    A long wait, a timeout and a failed primitive read the notes in any case.
    """

    def interrupt(self) -> None:
        """From another thread: make the primitive that is blocked raise. The model is not used again."""
        self.interrupted = True

    def wait_until(self, done: Callable[[], object]) -> None:
        """For backends whose calls can be polled: wait at little cost, until `done()` or `interrupt`."""
        wait(done, self._raise_if_interrupted)

    def post_note(self, note: bytes) -> None:
        """Replace the note that this rank leaves for the others. May be called from another thread, during a wait."""

    def read_notes(self) -> dict[int, bytes] | None:
        """The latest note of each rank that has left one, or `None` if the backend cannot pass notes."""
        return None

    def _raise_if_interrupted(self) -> None:
        if self.interrupted:
            raise InterruptedError("the wait was interrupted")
