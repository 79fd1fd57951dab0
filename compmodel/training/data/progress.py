"""Where a loader stands, when its passes may be peeked at, left early or nested."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from compmodel.training.data.state import Position

# A program that takes every batch by `next(iter(loader))` must not get the same one for ever. So only this many peeks
# in a row are undone: one where moving on skips no sample, and more where it would skip the rest of a loaded epoch.
_PEEKS_AT_START, _PEEKS_IN_MID_EPOCH = 1, 16


@dataclass(eq=False)
class Pass:
    """One iterator's way through an epoch."""

    start: Position
    in_loop: bool
    """Whether a `for` statement drives it. If it is still open, the program is then inside that loop."""
    generation: int
    batches: int = 0
    loss_weight: float = 1.0
    locate: Callable[[], Position] | None = None
    """Works out the position after the latest batch, which most steps never need."""
    is_open: bool = True
    is_exhausted: bool = False
    is_interrupted: bool = False
    """Whether another pass has begun, or an exception has ended its loop, since its latest batch."""

    @property
    def position(self) -> Position:
        """The position after the latest batch."""
        return self.locate() if self.locate else self.start

    @property
    def is_peek(self) -> bool:
        """Whether the program has only looked at the first batch."""
        return self.batches <= 1 and not self.is_exhausted and not (self.is_open and self.in_loop)


class Progress:
    """Follows the passes over one loader."""

    def __init__(self, start: Position) -> None:
        self._upcoming = start
        self._is_chosen = False
        """Whether the program chose `_upcoming` after the latest pass began."""
        self._passes: list[Pass] = []
        """The latest pass comes last, after those that it is nested in."""
        self._peeks = 0
        self.generation = 0
        """Counts loaded states. A pass from before the latest one is replaced by `go_on`."""
        self._loaded = start
        self._loss_weight = 1.0

    @property
    def position(self) -> Position:
        """The position after the latest batch."""
        current = self._current()
        if not current or (self._is_chosen and not current.is_open):
            return self._upcoming
        position = current.position
        return (
            replace(position, ends_pass=True) if current.is_open and position.epoch > current.start.epoch else position
        )

    @property
    def at_last_batch(self) -> bool:
        """Whether the running pass has given its last batch, and has yet to end."""
        current = self._current()
        return bool(current and current.is_open and self.position.ends_pass)

    @property
    def upcoming(self) -> Position:
        """Where the next pass starts."""
        peek = self._peek()
        return peek.start if peek else self._upcoming

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next one."""
        current = self._current()
        start = current.start if current and current.is_open else self.upcoming
        return start.epoch - start.ends_pass

    @property
    def loss_weight(self) -> float:
        """That of the latest batch."""
        current = self._current()
        return current.loss_weight if current and current.batches else self._loss_weight

    def begin(self, start: Position, in_loop: bool) -> Pass:
        """Count a pass that the ranks have agreed to start at `start`."""
        self._peeks = self._peeks + 1 if self._passes and self._passes[-1].is_peek else 0
        # An iterator that `next` drives may only have been left lying about. It outlasts one other pass at most.
        self._passes = [
            outer
            for outer in self._passes
            if outer.is_open and (outer.in_loop or not (outer.is_peek or outer.is_interrupted))
        ]
        for outer in self._passes:
            outer.is_interrupted = True
        self._passes.append(Pass(start, in_loop, self.generation))
        self._upcoming, self._is_chosen = start.start_of(start.epoch + 1), False
        return self._passes[-1]

    def deliver(self, current: Pass, loss_weight: float, locate: Callable[[], Position]) -> None:
        """The loop has been given a batch."""
        current.batches, current.is_interrupted = current.batches + 1, False
        current.locate = locate
        current.loss_weight = self._loss_weight = loss_weight
        self._return_to(current)

    def finish(self, current: Pass) -> None:
        """A pass has no batch left."""
        current.is_open, current.is_exhausted = False, True
        current.start, current.locate = current.start.start_of(current.start.epoch + 1), None
        self._return_to(current)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A loaded position within that epoch is kept."""
        upcoming = self.upcoming
        self._upcoming = upcoming if upcoming.epoch - upcoming.ends_pass == epoch else upcoming.start_of(epoch)
        self._is_chosen = True

    def load(self, position: Position) -> None:
        """Make the next pass start at `position`."""
        self._loaded, self.generation = position, self.generation + 1
        self._return_to_loaded()

    def go_on(self, outdated: Pass) -> bool:
        """Prepare for a pass that replaces one from before the loaded state. `False` if that has ended its epoch."""
        loaded = self._loaded
        if loaded.epoch > outdated.start.epoch and not (loaded.is_mid_epoch or loaded.ends_pass):
            return False
        if self._passes:  # They were nested in it.
            self._return_to_loaded()
        return True

    def end_loaded_pass(self) -> Pass | None:
        """If a loaded state has left a pass nothing to do but end: that pass, ended."""
        if not self._upcoming.ends_pass:
            return None
        self._upcoming = self._upcoming.start_of(self._upcoming.epoch)
        return Pass(self._upcoming, False, self.generation, is_open=False)

    def _return_to_loaded(self) -> None:
        self._upcoming, self._is_chosen, self._passes = self._loaded, True, []

    def _return_to(self, current: Pass) -> None:
        if current.generation != self.generation:  # Another thread loaded a state while this batch was read.
            return
        following = current.start.epoch + (not current.is_exhausted)
        if not self._passes or self._passes[-1] is not current:
            # The passes since its last batch were nested in it, and do not count as epochs.
            outer = self._passes[: self._passes.index(current)] if current in self._passes else []
            self._passes = [*outer, current]
            if not self._is_chosen:
                self._upcoming = current.start.start_of(following)
        if self._is_chosen and self._upcoming.epoch == following - 1:
            # Frameworks fetch a first batch, and only then announce its epoch.
            self._upcoming, self._is_chosen = current.start.start_of(following), False

    def _current(self) -> Pass | None:
        """The innermost pass that is open, or else the outermost."""
        return next((one for one in reversed(self._passes) if one.is_open), self._passes[0] if self._passes else None)

    def _peek(self) -> Pass | None:
        """The latest pass, if the next one is to start where it did."""
        if self._is_chosen or not self._passes or not (latest := self._passes[-1]).is_peek:
            return None
        return latest if self._peeks < (_PEEKS_IN_MID_EPOCH if latest.start.is_mid_epoch else _PEEKS_AT_START) else None
