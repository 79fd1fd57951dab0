"""What runs a job's async sends and receives. One thread watches them all and writes, and a few read long messages."""

import collections
import concurrent.futures
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from compmodel import limits
from compmodel.collectives.background import Worker, in_callers_modes
from compmodel.collectives.futures import CallFuture
from compmodel.collectives.messages.requests import AGAIN, ANSWER_SECONDS, MessageCall, Receive, Send
from compmodel.transport import interrupts
from compmodel.transport.messages.engine import MessageEngine
from compmodel.transport.messages.packets import Request
from compmodel.waiting import Deadline, pool
from compmodel.wire.buffers.cuda import on_own_stream

_STOP_SECONDS = 2.0
# Rebuilding a value blocks its thread. With this many, one slow sender holds up no other.
_MOST_READERS = 4
# Looking over the waiting calls may take this share of the time, however many there are.
_REVIEW_SHARE = 0.1


class MessageFuture(CallFuture):
    """A send can be cancelled until it is taken, and a receive until its result is read."""

    def __init__(self, call: MessageCall, progress: "Progress") -> None:
        super().__init__(call, call.comm.activity, lambda _: progress.take_over(call))
        self._call: MessageCall | None = call
        self._progress = progress

    def cancel(self) -> bool:
        if (call := self._call) and not self.cancelled():
            is_held = interrupts.hold()
            try:
                self._progress.cancel(call, self)
            finally:
                if is_held:
                    interrupts.release()
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        is_held = interrupts.hold()
        try:
            self.exception(timeout)
            with self._condition:  # Or else another thread could take the result back as it is read.
                value, self.is_read = super().result(0), True
        finally:
            if is_held:
                interrupts.release()
        if call := self._call:
            call.taken = self._call = None
        return value

    def settle(self, outcome: Any, has_failed: bool) -> None:
        if has_failed or type(self._call) is Send:
            self._call = None
        super().settle(outcome, has_failed)


class Progress:
    """Whoever takes a call out of `_watched` runs it."""

    def __init__(self, engine: MessageEngine) -> None:
        self.futures: dict[MessageCall, MessageFuture] = {}
        self._engine, self._own_news, self._worker = engine, Request(), Worker(self._work)
        self._watched: dict[MessageCall, Callable[[bool], Any]] = {}
        self._ready: collections.deque[MessageCall] = collections.deque()
        self._to_read: collections.deque[MessageCall] = collections.deque()
        self._readers = 0

    def start(self, call: Send | Receive, begin: Callable[[], object]) -> "Future[Any]":
        """`begin` offers or posts the call. Its `finish` runs once there is news."""
        call.is_async = True
        call.start_clock()
        try:
            begin()
        except Exception as error:
            call.error, call.has_news = error, True
        future = self.futures[call] = MessageFuture(call, self)
        self._watch(call, in_callers_modes(on_own_stream(call.finish)))
        return future

    def take_over(self, call: MessageCall) -> None:
        """Finish a call on this thread, unless another is at it. If this one is interrupted, the call goes on."""
        is_held = interrupts.hold()
        try:
            while finish := self._claim(call):
                self._run(call, finish, may_wait=True)
        finally:
            if is_held:
                interrupts.release()

    def cancel(self, call: MessageCall, future: MessageFuture) -> None:
        """Cancel its future, if the call has moved nothing or its message can go to the next receive."""
        engine, is_receive, deadline = self._engine, type(call) is Receive, Deadline(ANSWER_SECONDS)
        with engine.lock:
            finish = not call.is_matched and self._claim(call)
            (engine.abort if finish and is_receive else engine.withdraw)(call, CancelledError())
        if finish:
            call.has_news = False
            while not (call.error or call.is_matched or deadline.has_passed()):  # Data has left, so the peer decides.
                engine.sleep(call, limits.CHECK_SECONDS, is_open=False)
            self._run(call, finish, may_wait=False)
        elif is_receive or not call.is_matched:  # Another thread has it, and may be reading the rest of the value.
            concurrent.futures.wait([future], ANSWER_SECONDS)
        if is_receive and future.take_back():
            with engine.lock:
                call.is_unwanted = True
                engine.returned.append(call)
                engine.take_back()

    def stop(self) -> None:
        """After the engine has ended every request."""
        self._worker.stop(_STOP_SECONDS)

    def _watch(self, call: MessageCall, finish: Callable[[bool], Any]) -> None:
        with self._engine.lock:
            self._watched[call], call.on_news = finish, self._on_news
            if call.has_news:
                self._on_news(call)
        self._worker.notify()

    def _on_news(self, call: MessageCall) -> None:
        self._ready.append(call)
        self._engine.tell(self._own_news)

    def _claim(self, call: MessageCall) -> Callable[[bool], Any] | None:
        with self._engine.lock:
            if finish := self._watched.pop(call, None):
                call.on_news = None
            return finish

    def _work(self) -> bool:
        had_work = bool(self._watched)
        review_at = (active_at := time.monotonic()) + limits.CHECK_SECONDS
        while self._ready or self._watched:
            self._own_news.has_news = False
            while self._ready:
                self._advance(self._ready.popleft())
                active_at = time.monotonic()
            if self._watched:
                self._engine.sleep(self._own_news, limits.CHECK_SECONDS, waited=time.monotonic() - active_at)
            if (now := time.monotonic()) >= review_at:
                self._review()
                review_at = now + max(limits.CHECK_SECONDS, (time.monotonic() - now) / _REVIEW_SHARE)
        return had_work

    def _review(self) -> None:
        for call in self._watched.copy():
            if not call.offer:  # Otherwise it waits only for a reader.
                call.review()
            if call.is_matched:  # It may be waiting for a slot that another send has had.
                self._ready.append(call)

    def _advance(self, call: MessageCall) -> None:
        with self._engine.lock:
            if (offer := call.offer) and not (offer.message or call.error):
                self._to_read.append(call)
                if self._readers < _MOST_READERS:
                    self._readers += 1
                    pool.start(self._read)
                return
            had_news, call.has_news = call.has_news, False
            if (finish := (call.error or offer or call.is_matched) and self._claim(call)) and had_news:
                call.deadline = None
        if finish:
            self._run(call, finish, may_wait=False)

    def _read(self) -> None:
        while True:
            with self._engine.lock:
                if not self._to_read:
                    self._readers -= 1
                    return
                finish = self._claim(call := self._to_read.popleft())
            if finish:
                self._run(call, finish, may_wait=True)

    def _run(self, call: MessageCall, finish: Callable[[bool], Any], may_wait: bool) -> None:
        outcome: Any
        try:
            if (outcome := finish(may_wait)) is AGAIN:
                if call.offer:
                    self._engine.post_receive(call)
                if call.deadline is None:
                    call.start_clock()
                self._watch(call, finish)
                return
            has_failed = False
        except BaseException as error:
            if error is not call.error and call.is_in_wait:  # A signal handler has raised, in the program's `result`.
                call.has_news, call.is_in_wait = True, False
                self._watch(call, finish)
                raise
            outcome, has_failed = call.give_up(error), True
        with self._engine.lock:
            if call.is_unwanted or has_failed:
                self._engine.returned.append(call)
        self.futures.pop(call).settle(outcome, has_failed)
