"""What torch's async calls return."""

import concurrent.futures
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from compmodel.errors import CollectiveTimeout


class Work(dist.Work):
    """`tensors` are the call's outputs. `ranks` are the group's, for a receive from any of them."""

    def __init__(self, future: "concurrent.futures.Future[Any]", tensors: Any, ranks: Any = None) -> None:
        super().__init__()
        self._future, self._tensors, self._ranks = future, tensors, ranks
        self._torch_future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else 0
        if seconds > 0 and not concurrent.futures.wait([self._future], min(seconds, threading.TIMEOUT_MAX)).done:
            raise CollectiveTimeout(f"the call did not end within {seconds:g} s. It is still in progress.")
        self._future.result()
        return True

    def get_future(self) -> "torch.futures.Future[Any]":
        if self._torch_future is None:
            ended: torch.futures.Future[Any] = torch.futures.Future()
            future, tensors = self._future, self._tensors
            # torch's C++ sees an error only if a callback raises it. It would take `set_exception`'s for the result.
            self._torch_future = ended.then(lambda _: (future.result(), tensors)[1])
            future.add_done_callback(lambda _: ended.set_result(None))
        return self._torch_future

    def get_future_result(self) -> "torch.futures.Future[int]":
        outcome: torch.futures.Future[int] = torch.futures.Future()
        self._future.add_done_callback(lambda future: outcome.set_result(_outcome(future.exception())))
        return outcome

    def is_completed(self) -> bool:
        return self._future.done()

    def result(self) -> Any:
        return self._tensors

    def source_rank(self) -> int:
        return int(self._ranks.index(self._future.result()[0]) if isinstance(self._ranks, tuple) else self._ranks)


def _outcome(error: BaseException | None) -> int:
    """As torch's `WorkResult`: success, a timeout, or another failure."""
    return 0 if error is None else 1 if isinstance(error, CollectiveTimeout) else 2


def completed(tensors: Any) -> Work:
    """The work of a call that has ended."""
    future: concurrent.futures.Future[None] = concurrent.futures.Future()
    future.set_result(None)
    return Work(future, tensors)
