"""Waiting: the one loop, the deadline that it keeps, and the pool of threads for all that runs beside the program."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from compmodel import limits

_SPIN_SECONDS, _YIELD_SECONDS = 1e-4, 5e-3
_SUSPENDED_SECONDS = 0.5
_IDLE_SECONDS, _RESTING_SECONDS = 10.0, 0.3
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


def wait(
    done: Callable[[], object],
    check: Callable[[], object] = lambda: None,
    pause: float = 0.01,
    sleep: Callable[[float], object] = time.sleep,
) -> None:
    """Return once `done()` is true. `check` runs ten times a second, and ends the wait by raising.

    Polls grow rarer, up to `pause` seconds apart. Pass 0 if `done` itself blocks for a while.
    """
    start = checked = time.monotonic()
    while not done():
        now = time.monotonic()
        if not pause or now - checked >= limits.CHECK_SECONDS:
            checked = now
            check()
        elif now - start > _YIELD_SECONDS:
            sleep(min((now - start) / 50, pause))
        elif now - start > _SPIN_SECONDS:
            _yield_core()


def long_wait_warning(rank: int, waited: float, site: str, whom: str, timeout: float) -> str:
    """The text of the warning that a long wait gives once."""
    return (
        f"compmodel: rank {rank} has waited {waited:.0f} s at {site} for {whom}, and will give up after {timeout:g} s"
    )


class Deadline:
    """The clock of one wait, which started `since` on the monotonic clock, or starts now. Ask it often."""

    def __init__(self, timeout: float, since: float | None = None) -> None:
        self.timeout = timeout
        self._since = self._asked_at = since or time.monotonic()
        self._has_warned = False

    @property
    def waited(self) -> float:
        """Seconds so far."""
        return time.monotonic() - self._since

    def has_passed(self) -> bool:
        """Whether the wait should end. Time for which the process was suspended does not count."""
        asked_at, self._asked_at = self._asked_at, time.monotonic()
        if (gap := self._asked_at - asked_at) > _SUSPENDED_SECONDS:
            self._since += gap - _SUSPENDED_SECONDS / 2
        return self.waited > self.timeout

    def should_warn(self) -> bool:
        """Whether the wait has become long, and has not said so yet."""
        return not self._has_warned and self.waited > limits.WARNING_SECONDS

    def warn(self, rank: int, site: str, whom: str, whereabouts: Callable[[], str] = str) -> None:
        """Log the warning, with the late ranks' `whereabouts`."""
        self._has_warned = True
        text = long_wait_warning(rank, self.waited, site, whom, self.timeout)
        logging.getLogger("compmodel").warning("%s%s", text, whereabouts())


class Task[Result]:
    """A function that a thread of the pool runs. Whoever waits for it can walk away."""

    def __init__(self) -> None:
        self.outcomes: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        self._outcome: tuple[Any, Exception | None] | None = None

    def has_ended(self, seconds: float = 0.0) -> bool:
        """Whether it ends within `seconds`."""
        with contextlib.suppress(queue.Empty):
            self._outcome = self._outcome or self.outcomes.get(timeout=max(seconds, 0))
        return self._outcome is not None

    def result(self, check: Callable[[], object]) -> Result:
        """What it returns or raises, unless `check` raises first."""
        while not self.has_ended(limits.CHECK_SECONDS):
            check()
        result, error = self._outcome or (None, None)
        self._outcome = None, None
        if error:
            raise error
        return result  # type: ignore[return-value]


class _Pool:
    """It has as many threads as there are tasks at one time. Idle ones are used again, or end.

    Not a `ThreadPoolExecutor`: Python joins those before `atexit`, so a stuck task would keep the process alive.
    """

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Any]] = []
        self._threads: set[threading.Thread] = set()
        self._is_resting = False

    def start[Result](self, function: Callable[[], Result]) -> Task[Result]:
        """Run `function` on a thread that runs nothing else meanwhile."""
        task, self._is_resting = Task(), False  # type: ignore[var-annotated]
        try:
            self._idle.pop().put((function, task))
        except IndexError:
            inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
            inbox.put((function, task))
            thread = threading.Thread(target=self._serve, args=(inbox,), name="compmodel-pool", daemon=True)
            thread.start()
            self._threads.add(thread)
        return task

    def rest(self) -> None:
        """End the idle threads, and each of the others with its task. A stuck one cannot disturb Python's exit."""
        self._is_resting, deadline = True, Deadline(_RESTING_SECONDS)
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().put(None)
        threads, self._threads = self._threads, set()
        for thread in threads.copy() - {threading.current_thread()}:
            thread.join(max(_RESTING_SECONDS - deadline.waited, 0))

    def _serve(self, inbox: "queue.SimpleQueue[Any]") -> None:
        while job := self._next_job(inbox):
            outcome, task = _outcome_of(job[0]), job[1]
            del job  # It holds the task's tensors.
            self._idle.append(inbox)
            task.outcomes.put(outcome)
            del outcome, task
        self._threads.discard(threading.current_thread())

    def _next_job(self, inbox: "queue.SimpleQueue[Any]") -> Any:
        try:
            return inbox.get(timeout=0 if self._is_resting else _IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Otherwise it has just been chosen for a task.
                self._idle.remove(inbox)
                return None
            return inbox.get()


def _outcome_of(function: Callable[[], object]) -> tuple[Any, Exception | None]:
    try:
        return function(), None
    except Exception as error:
        return None, error


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(pool).update(vars(_Pool())))
