"""Runs async calls on the pool, unless the program comes to wait first."""

import collections
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from compmodel.collectives.futures import CallFuture
from compmodel.transport.health.activity import Activity
from compmodel.waiting import Deadline, pool, wait

_NAP_SECONDS = 1e-3


class Worker:
    """Has a thread of the pool call `work` when told to. `work` says whether it found anything to do."""

    def __init__(self, work: Callable[[], bool]) -> None:
        self._work, self._turn = work, threading.Lock()
        self._is_wanted = self._is_serving = False
        self._thread = 0

    def notify(self) -> None:
        """There is work."""
        self._is_wanted = True
        if not self._is_serving:
            try:
                self._is_serving = True
                pool.start(self._serve)
            except BaseException:
                self._is_serving = False
                raise

    def stop(self, seconds: float) -> None:
        """Wait for the work to end, for up to `seconds`."""
        deadline = Deadline(seconds)
        wait(lambda: not self._is_serving or self._thread == threading.get_ident() or deadline.has_passed())

    def _serve(self) -> None:
        while self._turn.acquire(False):
            try:
                self._is_serving, self._thread = True, threading.get_ident()
                while self._is_wanted:
                    self._is_wanted = False
                    if not self._work():
                        # The program is doing the work itself. Looking in now and then costs it less than a wake-up.
                        time.sleep(_NAP_SECONDS)
            finally:
                self._is_serving, self._thread = False, 0
                self._turn.release()
            if not self._is_wanted:
                return


class Background:
    """Runs jobs in the order that they came."""

    def __init__(self) -> None:
        self.pending: collections.deque[tuple[Callable[[], Any], CallFuture | None]] = collections.deque()
        """The jobs that have not ended. One step adds a job, so Ctrl-C cannot leave it half added."""
        self._turn, self._runner, self._worker = threading.Lock(), 0, Worker(self.run)

    def submit(self, job: Callable[[], Any], future: CallFuture | None = None) -> None:
        """Run `job` after those before it."""
        self.pending.append((job, future))
        self._worker.notify()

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
        self._worker.notify()  # `submit` may have been interrupted before it woke the thread.
        for _, future in list(self.pending)[-1:]:
            Future.exception(future)  # type: ignore[arg-type]

    def stop(self, seconds: float) -> bool:
        """Say whether the jobs have ended within `seconds`."""
        if self.pending:
            self._worker.notify()
            self._worker.stop(seconds)
        if not self.is_current_thread() and self._turn.acquire(timeout=seconds):
            self._turn.release()
        return not self.pending

    def _end_turn(self, notifies: bool) -> None:
        self._runner = 0
        self._turn.release()
        if notifies and self.pending:  # The worker may have found the turn taken.
            self._worker.notify()

    def _run_first(self) -> None:
        job, future = self.pending[0]
        try:
            outcome, has_failed = job(), False
        except BaseException as error:
            outcome, has_failed = error, True
        self.pending.popleft()  # First, so that whoever sees the result also sees the group idle.
        if future:
            future.settle(outcome, has_failed)


def in_callers_modes(job: Callable[..., Any]) -> Callable[..., Any]:
    """`job`, to run on any thread in this one's grad mode and on its CUDA stream."""
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    return functools.partial(_in_modes, job, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), stream)


def _in_modes(job: Callable[..., Any], grad: bool, inference: bool, stream: Any, *arguments: Any) -> Any:
    if stream:
        if threading.current_thread().name.startswith("compmodel-"):
            torch.cuda.set_device(stream.device)  # For good. A new thread's own is GPU 0, where it would get a context.
        with torch.cuda.stream(stream):
            return _in_modes(job, grad, inference, None, *arguments)
    if grad == torch.is_grad_enabled() and inference == torch.is_inference_mode_enabled():
        return job(*arguments)
    with torch.inference_mode(inference), torch.set_grad_enabled(grad):
        return job(*arguments)
