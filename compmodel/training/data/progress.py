"""Where a data loader stands, so that it can be resumed."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Position:
    """A place in the run. All ranks count the same steps, so one rank's position serves for all."""

    seed: int
    epoch: int = 0
    step: int = 0
    order: list[Any] | None = None
    """What the user's sampler drew for this epoch, which it might not draw again."""


class Progress:
    """Follows the batches from the sampler, which workers keep ahead, to the training loop."""

    def __init__(self, seed: int) -> None:
        self.upcoming = Position(seed)
        """Where the next pass starts."""
        self.loss_weight = 1.0
        self._current: Position | None = None
        self._in_flight: deque[tuple[float, bool]] = deque()

    def begin(self, position: Position) -> None:
        """A pass starts at `position`."""
        self._current, self.upcoming = position, Position(position.seed, position.epoch + 1)
        self._in_flight.clear()

    def issue(self, loss_weight: float, is_last: bool) -> None:
        """A batch is on its way."""
        self._in_flight.append((loss_weight, is_last))

    def deliver(self) -> None:
        """The loop has been given the next batch."""
        if self._in_flight:
            self.loss_weight, is_last = self._in_flight.popleft()
            if is_last:
                self._current = None
            elif self._current:
                self._current.step += 1

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A loaded place within that epoch is kept."""
        self._current = None
        if epoch != self.upcoming.epoch:
            self.upcoming = Position(self.upcoming.seed, epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position of the first batch that the loop has not been given."""
        return dict(vars(self._current or self.upcoming))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass start at a saved position."""
        if not isinstance(state, Mapping) or set(state) != set(vars(self.upcoming)):
            raise ValueError("this is not the state of a compmodel loader. Pass what loader.state_dict() returned.")
        self._current, self.upcoming = None, Position(**state)
