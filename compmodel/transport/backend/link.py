"""Runs a model's primitives under the watchdog, and explains those that fail."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compmodel import limits
from compmodel.errors import Error, PeerError
from compmodel.model import ComputationModel, PeerLost
from compmodel.transport.health import watchdog
from compmodel.transport.health.monitor import GRACE_SECONDS, CallInfo, PeerMonitor
from compmodel.waiting import Deadline, pool, wait


class BackendLink:
    """A wait inside a backend cannot check for itself. So another thread does, and calls the model's `interrupt`."""

    def __init__(self, model: ComputationModel, monitor: PeerMonitor) -> None:
        self.model, self.monitor = model, monitor
        self.open_steps = 0
        """Bulk steps that have not ended. The backend may yet write to their buffers."""
        self._wait: tuple[float, CallInfo] | None = None
        self._checked: object = None
        monitor.interrupt = model.interrupt

    @property
    def whole(self) -> "BackendLink":
        """The link of the whole group."""
        return self

    def block(self, call: CallInfo, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that may wait for other ranks."""
        self._wait = time.monotonic(), call
        try:
            return function(*arguments)
        except (RuntimeError, OSError) as error:
            self._wait = None
            if isinstance(error, Error | torch.OutOfMemoryError):  # No other rank is the cause of these.
                raise
            raise self.monitor.failure or self._diagnose(error) from None
        finally:
            self._wait = None

    def watch(self) -> None:
        """Have the watchdog look at this link's waits."""
        watchdog.watch(self._poll)

    def close(self) -> None:
        """The reverse of `watch`."""
        watchdog.unwatch(self._poll)

    def _poll(self) -> None:
        if (current := self._wait) and not self._checked and time.monotonic() - current[0] >= limits.CHECK_SECONDS / 2:
            self._checked = current
            pool.start(lambda: self._check_until_over(current))

    def _check_until_over(self, current: tuple[float, CallInfo]) -> None:
        since, call = current
        deadline = Deadline(call.timeout, since)
        try:
            while current is self._wait and not self.monitor.failure:
                if (error := self.monitor.check(call, deadline)) and current is self._wait:
                    self.monitor.abandon(error)
                else:
                    time.sleep(limits.CHECK_SECONDS)
        finally:
            self._checked = None

    def _diagnose(self, error: Exception) -> Error:
        """The error that explains a failed primitive. The news may come a moment after the connection has closed."""
        deadline, monitor = Deadline(GRACE_SECONDS), self.monitor
        wait(lambda: deadline.has_passed() or monitor.diagnose(grace=0))
        suspects = [monitor.places[error.rank]] if isinstance(error, PeerLost) else []
        ranks, name = monitor.name_any()
        return monitor.diagnose(suspects, grace=0) or PeerError(f"the backend lost {name}: {error}", ranks=ranks)


class LeadersLink:
    """Runs the primitives of a `model` of some `ranks`, on the whole group's link."""

    def __init__(self, whole: BackendLink, model: ComputationModel, ranks: Sequence[int]) -> None:
        self.model, self.whole, self._ranks = model, whole, ranks

    def block(self, call: CallInfo, function: Callable[..., Any], *arguments: Any) -> Any:
        """As the link's own."""
        return self.whole.block(call, self._renumbered, function, *arguments)

    def _renumbered(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except PeerLost as error:
            raise PeerLost(self._ranks[error.rank]) from error
