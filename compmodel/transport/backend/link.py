"""Runs a model's primitives under the watchdog, and explains those that fail."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from compmodel import limits
from compmodel.errors import Error, PeerError
from compmodel.model import ComputationModel, PeerLost
from compmodel.transport.health import watchdog
from compmodel.transport.health.monitor import PeerMonitor
from compmodel.transport.health.status import CallInfo, Link, RankStatus
from compmodel.waiting import Deadline, HelperThreads, wait

# How long a failed primitive may wait for its explanation, and a note for whoever keeps the notes.
_DIAGNOSIS_SECONDS, _NOTE_SECONDS = 0.5, 1.0


class BackendLink(Link):
    """The ranks' statuses are the model's notes."""

    def __init__(self, model: ComputationModel, monitor: PeerMonitor) -> None:
        self.model, self.monitor = model, monitor
        self._asking, self._is_unreachable = threading.Lock(), False
        self._wait: tuple[float, int, float, str] | None = None
        """The start, thread, timeout and user's line of the wait in progress."""
        # The watchdog's own: the wait that it last saw, that wait's deadline, and whether Ctrl-C came during it.
        self._seen: object = None
        self._deadline: Deadline | None = None
        self._has_ctrl_c = False
        self._read_at = time.monotonic()
        monitor.links.append(self)

    def start(self, call: CallInfo, primitive: Callable[..., Any], *arguments: Any) -> Any:
        """Take a step, or start one if the primitive returns a `Wait`."""
        self.step += 1
        return self.block(call, primitive, *arguments)

    def block(self, call: CallInfo, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that may wait for other ranks."""
        outer = self._wait
        self._wait = outer or (time.monotonic(), threading.get_ident(), call.timeout, call.line.site)
        try:
            return function(*arguments)
        except (RuntimeError, OSError) as error:
            self._wait = None
            if isinstance(error, Error | torch.OutOfMemoryError):  # No other rank is the cause of these.
                raise
            raise self.monitor.failure or self._diagnose(error) from None
        finally:
            self._wait = outer

    @contextlib.contextmanager
    def watching(self, call: CallInfo) -> Iterator[None]:
        """Count all that the block waits for, in shared memory too, as one wait of the current step."""
        self._wait = time.monotonic(), threading.get_ident(), call.timeout, call.line.site
        try:
            yield
        finally:
            self._wait = None

    def restart_wait(self) -> None:
        """The wait in progress has made headway."""
        self._wait = self._wait and (time.monotonic(), *self._wait[1:])

    def watch(self) -> None:
        """Have the watchdog check this link's waits."""
        watchdog.watch(self._poll)

    def close(self) -> None:
        watchdog.unwatch(self._poll)

    def interrupt(self) -> None:
        self.model.interrupt()

    def post(self, status: RankStatus) -> None:
        self._ask(partial(self.model.post_note, status.pack()))

    def statuses(self, is_urgent: bool) -> dict[int, RankStatus] | None:
        if not is_urgent and time.monotonic() - self._read_at < self.model.notes_interval:
            return None
        self._read_at = time.monotonic()
        if (notes := self._ask(self.model.read_notes)) is None:
            return None
        return {peer: status for peer, note in notes.items() if (status := RankStatus.unpack(note))}

    def _poll(self, ctrl_c: bool) -> None:
        """On the watchdog's thread."""
        current = self._wait
        if is_new := current is not self._seen:
            self._seen, self._deadline, self._has_ctrl_c = current, None, False
        if self.monitor.failure:
            return
        if current is None:
            if not self.model.notes_interval:  # Notes that are messages would pile up at a rank that never waits.
                self.statuses(is_urgent=False)
            return
        since, thread, timeout, site = current
        if self._has_ctrl_c:  # Had Python been able to raise, this wait would be over.
            self.monitor.abandon(KeyboardInterrupt())
        elif ctrl_c and thread == threading.main_thread().ident:
            self._has_ctrl_c = True
        elif not is_new:
            if self._deadline is None:
                self._deadline = Deadline(timeout, since)
                self.post(RankStatus(self.step))
            if (error := self.monitor.check(self, self._deadline, site)) and current is self._wait:
                self.monitor.abandon(error)

    def _diagnose(self, error: Exception) -> Error:
        """The error that explains a failed primitive. A process closes its sockets a moment before it is seen dead."""
        deadline, monitor = Deadline(_DIAGNOSIS_SECONDS), self.monitor

        def cause(suspects: list[int]) -> Error | None:
            return monitor.diagnose(self.step, self.statuses(is_urgent=True) or {}, monitor.dead(grace=0) or suspects)

        wait(lambda: deadline.has_passed() or cause([]), pause=limits.CHECK_SECONDS / 2)
        peers, name = monitor.late(self.step, None)
        lost = [error.rank] if isinstance(error, PeerLost) and deadline.has_passed() else []
        return cause(lost) or PeerError(f"the backend lost {name}: {error}", ranks=peers)

    def _ask(self, question: Callable[[], Any]) -> Any:
        """The answer, or `None` if whoever keeps the notes is gone, or lies beyond a link that has been cut."""

        def ask() -> Any:
            try:
                return question()
            finally:
                self._is_unreachable = False

        def check() -> None:
            if deadline.has_passed():
                raise TimeoutError

        with contextlib.suppress(RuntimeError, OSError):
            if not self.model.notes_interval:
                return question()
            with self._asking, contextlib.ExitStack() as stack:
                if not self._is_unreachable:  # Otherwise an earlier question is still stuck.
                    self._is_unreachable, deadline, helper = True, Deadline(_NOTE_SECONDS), HelperThreads()
                    stack.callback(helper.close, limits.CHECK_SECONDS)
                    return helper.run(ask, check)
        return None


class LeadersLink:
    """Runs the primitives of a `model` of some `ranks`, within the steps of the whole group's link."""

    def __init__(self, link: BackendLink, model: ComputationModel, ranks: Sequence[int]) -> None:
        self.model, self._link, self._ranks = model, link, ranks

    def block(self, call: CallInfo, function: Callable[..., Any], *arguments: Any) -> Any:
        """As the link's own. A primitive is part of a step here, and no step of its own."""
        return self._link.block(call, self._renumbered, function, *arguments)

    start = block

    def _renumbered(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except PeerLost as error:
            raise PeerLost(self._ranks[error.rank]) from error
