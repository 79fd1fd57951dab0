"""A CUDA stream for the copies of an async call."""

import threading
from collections.abc import Callable
from typing import Any

import torch


class _Streams(threading.local):
    own: Any = None
    consumer: Any = None
    """The stream that will use the tensors that this thread is allocating on its own."""


_streams = _Streams()


def on_own_stream[Function: Callable[..., Any]](function: Function) -> Function:
    """`function`, whose work on the GPU follows what the current stream holds now, and not what it is given later.

    Later work may be a collective of DDP's that waits for another rank, while that rank waits for this call.
    """
    if not torch.cuda.is_initialized():
        return function
    callers = torch.cuda.current_stream()
    queued = callers.record_event()

    def run(*arguments: Any) -> Any:
        if _streams.own is None or _streams.own.device != callers.device:
            _streams.own = torch.cuda.Stream(callers.device, priority=-1)  # NCCL's come from the other pool.
        _streams.own.wait_event(queued)
        try:
            _streams.consumer = callers
            with torch.cuda.stream(_streams.own):
                return function(*arguments)
        finally:
            _streams.consumer = None
            callers.wait_stream(_streams.own)

    return run  # type: ignore[return-value]


def keep_for_consumer(tensor: torch.Tensor) -> None:
    """Stop torch from reusing a new tensor's memory while the caller's stream may still read it."""
    if _streams.consumer is not None and tensor.device == _streams.consumer.device:
        tensor.record_stream(_streams.consumer)
