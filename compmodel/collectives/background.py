"""Async calls: their futures, and the threads that run them unless the program comes to wait first."""

import collections
import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from compmodel.collectives.deferred import Deferred
from compmodel.transport.health.activity import Activity

_NAP_SECONDS = 1e-3


class CallFuture(Future[Any]):
    """A thread that would wait for it without limit does the work itself, by `take_over`. That saves two wake-ups."""

    def __init__(self, call: Any, activity: Activity, take_over: Callable[["CallFuture"], object]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # Other ranks count on the call, so it cannot be cancelled.
        self._work: tuple[Any, Activity, Callable[[CallFuture], object]] | None = call, activity, take_over

    def result(self, timeout: float | None = None) -> Any:
        self._attend(timeout)
        result = super().result(timeout)
        return result.get() if type(result) is Deferred else result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._attend(timeout)
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        if (work := self._work) and work[0]:
            work[0].has_callbacks = True
        super().add_done_callback(fn)

    def settle(self, outcome: Any, has_failed: bool) -> None:
        """Hold the call's result, or its error."""
        self._work = None
        (self.set_exception if has_failed else self.set_result)(outcome)

    def _attend(self, timeout: float | None) -> None:
        if timeout is None and (work := self._work):
            call, activity, take_over = work
            try:
                if call:  # Otherwise the job says where it waits.
                    activity.waiting[call] = threading.get_ident()
                take_over(self)
                super().exception()
            finally:
                activity.waiting.pop(call, None)


class Worker:
    """A thread that calls `work` when told to. `work` says whether it found anything to do.

    Not a `ThreadPoolExecutor`: Python joins those before `atexit`, so a waiting call would delay an exit.
    """

    def __init__(self, work: Callable[[], bool]) -> None:
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_wanted = self._is_napping = False
        self.thread = threading.Thread(target=self._serve, args=(work,), name="compmodel-async", daemon=True)
        self.thread.start()

    def notify(self) -> None:
        """There is work."""
        self._is_wanted = True
        if not self._is_napping:
            self._wakeups.put(True)

    def stop(self, seconds: float) -> bool:
        """End the thread after its work, and say whether it ended within `seconds`."""
        self._is_wanted = True
        self._wakeups.put(False)
        if threading.current_thread() is not self.thread:
            self.thread.join(seconds)
        return not self.thread.is_alive()

    def _serve(self, work: Callable[[], bool]) -> None:
        goes_on = True
        while goes_on:
            goes_on = self._wakeups.get()
            while self._is_wanted:
                self._is_wanted = False
                if not work() and goes_on:
                    # The program is doing the work itself. Looking in now and then costs it less than being woken.
                    self._is_napping = True
                    time.sleep(_NAP_SECONDS)
                    self._is_napping = False


class Background:
    """Runs jobs in the order that they came."""

    def __init__(self) -> None:
        self.pending: collections.deque[tuple[Callable[[], Any], CallFuture | None]] = collections.deque()
        """The jobs that have not ended. One step adds a job, so Ctrl-C cannot leave it half added."""
        self._turn, self._starting, self._runner = threading.Lock(), threading.RLock(), 0
        self._worker: Worker | None = None

    def submit(self, job: Callable[[], Any], future: CallFuture | None = None) -> None:
        """Run `job` after those before it."""
        self.pending.append((job, future))
        self._notify()

    def call(self, job: Callable[[], Any]) -> None:
        """The same, and wait for it. A job may call this too, and then goes ahead of those that are waiting."""
        if self._runner == (me := threading.get_ident()):
            job()
        elif not self.pending and self._turn.acquire(False):
            try:
                self._runner = me
                job()
            finally:
                self._end_turn(notifies=True)
        else:
            self.submit(in_callers_modes(job), future := CallFuture(None, Activity(), self.run))
            future.result()

    def is_current_thread(self) -> bool:
        """Whether this is a future's callback, or other code that a job has set off."""
        return self._runner == threading.get_ident()

    def run(self, until: CallFuture | None = None) -> bool:
        """Run the jobs here, up to that of a future, unless another thread is at them. Says whether any ran."""
        has_run = False
        while self.pending and not (until and until.done()) and self._turn.acquire(False):
            try:
                self._runner, has_run = threading.get_ident(), True
                if self.pending:
                    self._run_first()
            finally:
                self._end_turn(notifies=until is not None)
        return has_run

    def drain(self) -> None:
        """Wait until every job is done."""
        self._notify()  # `submit` may have been interrupted before it woke the thread.
        for _, future in list(self.pending)[-1:]:
            Future.exception(future)  # type: ignore[arg-type]

    def stop(self, seconds: float) -> bool:
        """End the thread after the jobs, and say whether they have ended within `seconds`."""
        if self._worker:
            self._worker.stop(seconds)
        if not self.is_current_thread() and self._turn.acquire(timeout=seconds):
            self._turn.release()
        return not self.pending

    def _notify(self) -> None:
        with self._starting:
            self._worker = self._worker or Worker(self.run)
        self._worker.notify()

    def _end_turn(self, notifies: bool) -> None:
        self._runner = 0
        self._turn.release()
        if notifies and self.pending:  # The worker may have found the turn taken.
            self._notify()

    def _run_first(self) -> None:
        job, future = self.pending[0]
        try:
            outcome, has_failed = job(), False
        except BaseException as error:
            outcome, has_failed = error, True
        self.pending.popleft()  # First, so that whoever sees the result also sees the group idle.
        if future:
            future.settle(outcome, has_failed)


def in_callers_modes(job: Callable[[], Any]) -> Callable[[], Any]:
    """`job`, to run on any thread in this one's grad mode and on its CUDA stream."""
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    return functools.partial(_in_modes, job, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), stream)


def _in_modes(job: Callable[[], Any], grad: bool, inference: bool, stream: Any) -> Any:
    if stream:
        if threading.current_thread().name.startswith("compmodel-"):
            torch.cuda.set_device(stream.device)  # For good. A new thread's own is GPU 0, where it would get a context.
        with torch.cuda.stream(stream):
            return _in_modes(job, grad, inference, None)
    if grad == torch.is_grad_enabled() and inference == torch.is_inference_mode_enabled():
        return job()
    with torch.inference_mode(inference), torch.set_grad_enabled(grad):
        return job()
