"""How a backend's wait is ended."""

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

    def interrupt(self) -> None:
        """From another thread: make the primitive that is blocked raise. The model is not used again."""
        self.interrupted = True

    def wait_until(self, done: Callable[[], object]) -> None:
        """For backends whose calls can be polled: wait at little cost, until `done()` or `interrupt`."""
        wait(done, self._raise_if_interrupted)

    def _raise_if_interrupted(self) -> None:
        if self.interrupted:
            raise InterruptedError("the wait was interrupted")
