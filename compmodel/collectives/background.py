"""The thread on which a group's async calls run, in the order that they were made."""

import collections
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch


class Background:
    """Not a `ThreadPoolExecutor`: Python joins those before `atexit`, so a waiting call would delay an exit."""

    def __init__(self) -> None:
        self.pending: collections.deque[tuple[Callable[[], Any], Future[Any]]] = collections.deque()
        """The jobs that have not ended. One step adds a job, so Ctrl-C cannot leave it half added."""
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """Wakes the thread, and says whether it is to go on afterwards."""
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="compmodel-async", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], Any]) -> "Future[Any]":
        """Run `job` after those before it, in the caller's grad mode and on the caller's CUDA stream."""
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

        def in_callers_modes() -> Any:
            if stream:  # For good. Going back to a new thread's own stream would create a context on GPU 0.
                torch.cuda.set_stream(stream)
            if not inference:
                torch.set_grad_enabled(grad)
                return job()
            with torch.inference_mode(), torch.set_grad_enabled(grad):
                return job()

        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # The other ranks count on the call, so it cannot be cancelled.
        self.pending.append((in_callers_modes, future))
        self._wakeups.put(True)
        return future

    def is_current_thread(self) -> bool:
        """Whether this is a future's callback, or other code that a call has set off."""
        return threading.current_thread() is self._thread

    def drain(self) -> None:
        """Wait until every job is done."""
        self._wakeups.put(True)  # `submit` may have been interrupted before it woke the thread.
        with self._changed:
            self._changed.wait_for(lambda: not self.pending)

    def stop(self, seconds: float) -> bool:
        """End the thread after its jobs, and say whether it ended within `seconds`."""
        self._wakeups.put(False)
        if self.is_current_thread():
            return not self.pending
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        goes_on = True
        while goes_on:
            goes_on = self._wakeups.get()
            while self.pending:
                self._serve_one()

    def _serve_one(self) -> None:
        job, future = self.pending[0]
        finish: Callable[[Any], None]
        try:
            finish, outcome = future.set_result, job()
        except BaseException as error:
            finish, outcome = future.set_exception, error
        # Removed first, so that whoever sees the result also sees the group idle.
        with self._changed:
            self.pending.popleft()
            self._changed.notify_all()
        finish(outcome)
