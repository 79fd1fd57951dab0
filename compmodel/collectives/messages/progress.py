"""The threads behind a job's async sends and receives. One watches them all, and hands on those that move chunks."""

import collections
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from compmodel import limits
from compmodel.collectives.background import Background, CallFuture, Worker, in_callers_modes
from compmodel.collectives.messages.requests import AGAIN, MessageCall, Receive
from compmodel.transport.messages.engine import MessageEngine, Request
from compmodel.wire.buffers.cuda import on_own_stream

_STOP_SECONDS = 2.0


class Progress:
    """Whoever takes a call out of `_watched` finishes it."""

    def __init__(self, engine: MessageEngine) -> None:
        self.futures: dict[MessageCall, CallFuture] = {}
        self._engine, self._own_news = engine, Request()
        self._watched: dict[MessageCall, Callable[[], Any]] = {}
        self._ready: collections.deque[MessageCall] = collections.deque()
        self._lanes: dict[object, Background] = {}
        """One for each peer and direction, so that a slow peer holds up no other."""
        self._worker: Worker | None = None

    def start(self, call: MessageCall, begin: Callable[[], object]) -> "Future[Any]":
        """`begin` offers or posts the call. Its `finish` runs once there is news."""
        future = self.futures[call] = CallFuture(call, call.comm.activity, lambda _: self._take_over(call))
        call.is_async, call.on_news = True, self._on_news
        call.start_clock()
        try:
            begin()
        except Exception as error:
            call.error = error
        except BaseException:
            del self.futures[call]
            raise
        self._watch(call, in_callers_modes(on_own_stream(call.finish)))  # type: ignore[attr-defined]
        return future

    def stop(self) -> None:
        """After the engine has ended every request."""
        if self._worker:
            self._worker.stop(_STOP_SECONDS)
        for lane in list(self._lanes.values()):
            lane.stop(_STOP_SECONDS)

    def _watch(self, call: MessageCall, finish: Callable[[], Any]) -> None:
        with self._engine.lock:
            self._watched[call], call.on_news = finish, self._on_news
            if call.error or call.offer or call.is_matched:
                self._on_news(call)
            self._worker = self._worker or Worker(self._work)
        self._worker.notify()

    def _on_news(self, call: MessageCall) -> None:
        self._ready.append(call)
        self._engine.tell(self._own_news)

    def _claim(self, call: MessageCall) -> Callable[[], Any] | None:
        if finish := self._watched.pop(call, None):
            call.on_news = None
        return finish

    def _take_over(self, call: MessageCall) -> None:
        while finish := self._claim(call):
            self._finish(call, finish)

    def _work(self) -> bool:
        had_work, reviewed_at = bool(self._watched), time.monotonic()
        while self._ready or self._watched:
            self._own_news.has_news = False
            while self._ready:
                self._advance(self._ready.popleft())
            if self._watched:
                self._engine.sleep(self._own_news, limits.CHECK_SECONDS)
            if time.monotonic() - reviewed_at >= limits.CHECK_SECONDS:
                reviewed_at = time.monotonic()
                self._review()
        return had_work

    def _review(self) -> None:
        for call in self._watched.copy():
            call.review()

    def _advance(self, call: MessageCall) -> None:
        if (call.error or call.offer or call.is_matched) and (finish := self._claim(call)):
            if call.error or call.is_done or (call.offer and call.offer.message):
                self._finish(call, finish)
            else:
                lane = type(call), call.offer.connection if call.offer else call.connection
                self._lanes[lane] = self._lanes.get(lane) or Background()
                self._lanes[lane].submit(partial(self._finish, call, finish))

    def _finish(self, call: MessageCall, finish: Callable[[], Any]) -> None:
        outcome: Any
        try:
            if (outcome := finish()) is AGAIN and isinstance(call, Receive):
                self._engine.post_receive(call)
                call.start_clock()
                self._watch(call, finish)
                return
            has_failed = False
        except BaseException as error:
            outcome, has_failed = call.give_up(error), True
        self.futures.pop(call).settle(outcome, has_failed)
