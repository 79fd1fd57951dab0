"""Waiting: the one loop, the deadline that it keeps, and helper threads for waits that nothing can end."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from compmodel import limits

_Result = TypeVar("_Result")
_SPIN_SECONDS, _YIELD_SECONDS = 1e-4, 5e-3
_SUSPENDED_SECONDS = 0.5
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


class HelperThreads:
    """Runs blocking calls on other threads, so that the caller can give up on them. Idle threads are used again.

    Not a `ThreadPoolExecutor`: Python joins those before `atexit`, so a stuck call would keep the process alive.
    """

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Any]] = []
        self._threads: dict[threading.Thread, queue.SimpleQueue[Any]] = {}

    def start(self, task: Callable[[], object]) -> "queue.SimpleQueue[tuple[Any, Exception | None]]":
        """Start `task`. The queue that is returned gets its result and its error."""
        outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        try:
            tasks = self._idle.pop()
        except IndexError:
            try:
                tasks = self._add_thread()
            except RuntimeError:  # Python 3.12 starts no thread during `atexit`.
                outcome.put(_outcome_of(task))
                return outcome
        tasks.put((task, outcome))
        return outcome

    def reserve(self) -> None:
        """Start a thread now, for a task that may come during `atexit`."""
        self._idle.append(self._add_thread())

    def _add_thread(self) -> "queue.SimpleQueue[Any]":
        tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        thread = threading.Thread(target=self._serve, args=(tasks,), name="compmodel-helper", daemon=True)
        thread.start()
        self._threads[thread] = tasks
        return tasks

    def run(self, task: Callable[[], _Result], check: Callable[[], object]) -> _Result:
        """The result of `task`, unless `check` raises first."""
        outcome, taken = self.start(task), []

        def done() -> bool:
            try:
                taken.append(outcome.get(timeout=limits.CHECK_SECONDS))
            except queue.Empty:
                return False
            return True

        wait(done, check, pause=0)
        result, error = taken.pop()
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self, seconds: float) -> bool:
        """End the threads, and say whether all ended within `seconds`. A stuck one cannot disturb Python's exit."""
        deadline = Deadline(seconds)
        for tasks in self._threads.values():
            tasks.put(None)
        for thread in self._threads:
            thread.join(max(seconds - deadline.waited, 0))
        self._idle.clear()
        self._threads = {thread: tasks for thread, tasks in self._threads.items() if thread.is_alive()}
        return not self._threads

    def _serve(self, tasks: "queue.SimpleQueue[Any]") -> None:
        while job := tasks.get():
            result, outcome = _outcome_of(job[0]), job[1]
            del job  # It holds the task's tensors.
            self._idle.append(tasks)
            outcome.put(result)
            del result


def _outcome_of(task: Callable[[], object]) -> tuple[Any, Exception | None]:
    try:
        return task(), None
    except Exception as error:
        return None, error
