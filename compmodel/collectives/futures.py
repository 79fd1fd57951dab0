"""The future of an async call."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any

from compmodel import limits
from compmodel.collectives.deferred import Deferred
from compmodel.transport import interrupts
from compmodel.transport.health.activity import Activity
from compmodel.transport.health.deadlock import SOON_SECONDS


class CallFuture(Future[Any]):
    """A thread that would wait for it without limit does the work itself, by `take_over`. That saves two wake-ups."""

    has_callbacks = is_read = False

    def __init__(self, call: Any, activity: Activity, take_over: Callable[["CallFuture"], object]) -> None:
        super().__init__()
        self._work: tuple[Any, Callable[[CallFuture], object]] | None = call, take_over
        self._activity = activity
        activity.futures[self] = call

    def __await__(self) -> Generator[Any, None, Any]:
        """The result is read only once the task runs again. Until then, cancelling the task cancels the call."""
        if not self.done():
            loop = asyncio.get_running_loop()
            ended = loop.create_future()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(lambda: None if ended.done() else ended.set_result(None))

            self.add_done_callback(wake)
            try:
                yield from ended.__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def cancel(self) -> bool:
        """Other ranks count on a collective, so it cannot be cancelled."""
        return False

    def running(self) -> bool:
        return not self.done()

    def result(self, timeout: float | None = None) -> Any:
        if (error := self.exception(timeout)) is not None:
            try:
                raise error
            finally:
                del error, self  # The traceback would hold them, and they hold it.
        return self._result.get() if type(self._result) is Deferred else self._result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state == "PENDING" and (work := self._work):
            self._attend(*work) if timeout is None else self._poll(work[0], timeout)
        if self._state == "FINISHED":  # That takes no lock, which Ctrl-C could leave held.
            return self._exception
        raise TimeoutError if self._state == "PENDING" else CancelledError

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        self.has_callbacks = True
        super().add_done_callback(fn)

    def settle(self, outcome: Any, has_failed: bool) -> None:
        """Hold the call's result, or its error."""
        try:
            if has_failed and type(outcome) is CancelledError:
                self.take_back()
            else:
                (self.set_exception if has_failed else self.set_result)(outcome)
        except InvalidStateError:  # It has been cancelled meanwhile.
            pass
        finally:
            self._work = None
            self._activity.futures.pop(self, None)  # Only now, since its callbacks may make calls.

    def take_back(self) -> bool:
        """Become cancelled, even from a result. Says whether this call has done that."""
        with self._condition:
            if self.cancelled() or self._exception or self.is_read:
                return False
            if self.done():  # Those who wait for it have been told.
                self._state, self._result = "CANCELLED_AND_NOTIFIED", None
                return True
            self._state = "CANCELLED"
            self._condition.notify_all()
            self.set_running_or_notify_cancel()
        self._invoke_callbacks()  # type: ignore[attr-defined]
        return True

    def _get_snapshot(self) -> Any:
        """How `asyncio.wrap_future` reads the result, from Python 3.14."""
        is_done, is_cancelled, _, error = super()._get_snapshot()  # type: ignore[misc]
        return is_done, is_cancelled, self.result() if is_done and not (is_cancelled or error) else None, error

    def _attend(self, call: Any, take_over: Callable[["CallFuture"], object]) -> None:
        try:
            if call:  # Otherwise the job says where it waits.
                self._activity.waiting[call] = threading.get_ident()
            take_over(self)
            if self._state == "PENDING":
                self._sleep(math.inf)
        finally:
            self._activity.waiting.pop(call, None)

    def _poll(self, call: Any, timeout: float) -> None:
        try:
            if call and timeout > SOON_SECONDS and threading.current_thread() is threading.main_thread():
                self._activity.waiting[call] = None
            self._sleep(timeout)
        finally:
            if self._activity.waiting.get(call) is None:
                self._activity.waiting.pop(call, None)

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        with interrupts.held():
            while not self.done() and (left := end - time.monotonic()) > 0:
                interrupts.interruptibly(int)
                with contextlib.suppress(CancelledError, TimeoutError):
                    super().exception(min(left, limits.CHECK_SECONDS))
