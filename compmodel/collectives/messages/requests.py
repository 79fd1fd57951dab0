"""One `send` or `recv`, from its offer or posting to its end. The same code serves a plain call and an async one.

A message that is not eager is the parts of a broadcast, one after another: a length, a message, and its buffers.
"""

import functools
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from compmodel import limits
from compmodel.collectives.buffers import NO_BUFFERS, Buffers, outgoing
from compmodel.collectives.call import Call, located
from compmodel.collectives.ops.broadcast import receive_value
from compmodel.errors import CollectiveTimeout, DeadlockError, MismatchError
from compmodel.model import PointToPoint
from compmodel.reporting import name_ranks
from compmodel.transport import interrupts
from compmodel.transport.health.activity import WaitReport
from compmodel.transport.local import LocalPath
from compmodel.transport.messages.chunks import Cancelled, Conditions, LaneReader, LaneWriter, SlotReader, SlotWriter
from compmodel.transport.messages.engine import MessageEngine
from compmodel.transport.messages.packets import Offer, Request
from compmodel.tree.pairing import describe_node
from compmodel.waiting import Deadline
from compmodel.wire.buffers.streams import Span, Stream, unpack
from compmodel.wire.copies import to_device
from compmodel.wire.messages import Message

# A part's length, and whether its device tensors go by the backend's own `send`.
_PART = struct.Struct("<Q?")
_HOST = LocalPath(None)
# How long a peer may take to say whether it has taken a message that is being cancelled.
ANSWER_SECONDS = 2.0
# A shorter wait is a poll, whose error is not worth a question to the other rank.
_LOCATED_SECONDS = 1.0
AGAIN = object()
"""In place of a value: the call must wait again, for the peer to read or for a message that is not cancelled."""


class MessageCall(Call, Request):
    """What the two sides share."""

    messages: Any
    engine: MessageEngine
    deadline: Deadline | None = None
    is_awake = True
    """Whether it is worth spinning."""
    is_in_wait = False
    """Whether it could be taken up again from where it is."""
    is_unwanted = False
    """Whether its future has been cancelled, so that its message is the next receive's."""

    @property
    def is_moving(self) -> bool:
        """Whether it is past its match. From then on the group's timeout applies, to each chunk."""
        return self.is_matched or self.offer is not None

    def until(self, condition: Callable[[], Any]) -> Any:
        """Wait until `condition` returns something true, and return that."""
        engine, waited = self.engine, 0.0
        while True:
            self.has_news = False
            if self.error:
                raise self.error
            # A receive that has begun to read cannot start again, so a signal waits for it, though not for ever.
            if interrupts.is_pending(for_long=self.offer is not None):
                interrupts.interruptibly(int)
            if found := condition():
                return found
            if self.is_awake and (self.timeout or self.is_moving) and engine.spin(self):
                continue
            if self.deadline is None or (self.is_awake and self.is_moving):
                self.start_clock()
            deadline: Any = self.deadline
            seconds = min(deadline.timeout - deadline.waited, limits.CHECK_SECONDS)
            start = time.monotonic()
            self.is_awake = engine.sleep(self, seconds, self.offer is None, waited)
            waited += (slept := time.monotonic() - start)
            self.line.waited += slept
            if not self.is_awake:
                self.review()
                self.is_awake = self.has_news

    def start_clock(self) -> None:
        """The time from now on counts as one wait."""
        self.deadline = Deadline(self.group.timeout if self.is_moving else self.timeout)

    def review(self) -> None:
        """End the wait if the peer has left, or the time is up."""
        deadline: Any = self.deadline
        if error := self.messages.departure(self.offer.connection if self.offer else self.connection):
            self.engine.abort(self, error)
        elif not deadline.has_passed():
            if deadline.should_warn() and self.connection and not self.is_async:
                ranks = self._peers()
                deadline.warn(
                    self.group.global_rank, self.line.site, name_ranks(ranks), partial(self._whereabouts, ranks)
                )
        else:
            with self.engine.lock:
                if not self.has_news:
                    self._expire(deadline)

    def _whereabouts(self, ranks: Sequence[int]) -> str:
        return self.comm.monitor.reporter.whereabouts(self.engine.membership, ranks)

    def _expire(self, deadline: Deadline) -> None:
        if self.is_moving:
            self.engine.abort(self, self._timeout(f"stopped for {deadline.timeout:g} s in the middle of the message"))
        elif self.if_closed:
            self.engine.abort(self, self._timeout("does not answer, so the message may still arrive"))
        else:
            self.engine.withdraw(self, self._timeout(self.lateness.format(self.timeout)))  # type: ignore[attr-defined]
            self.deadline = Deadline(ANSWER_SECONDS)

    def give_up(self, error: BaseException) -> BaseException:
        """Tell the peer, and return the exception to raise."""
        self.engine.abort(self, error if isinstance(error, Exception) else InterruptedError())
        if type(error) is CollectiveTimeout and self.timeout >= _LOCATED_SECONDS and not self.is_async:
            where = self._whereabouts(error.ranks) if self.connection else ""
            error = CollectiveTimeout(f"{error}{where}", ranks=error.ranks)
        self.error = InterruptedError()  # The real one's traceback holds this call, and so the value.
        return located(error, f"rank {self.group.global_rank} was in {self.signature.text} at {self.line.site}")

    def report(self) -> WaitReport:
        # Once it is matched, it needs no call of another rank's, however long the value takes to rebuild.
        ranks = [] if self.is_moving or self.is_done else self._peers()
        return super().report()._replace(channel=self.engine.channel(self.key), number=0, ranks=ranks)

    def deadlock(self, error: DeadlockError) -> None:
        if not (self.offer or self.is_matched):
            self.engine.abort(self, error)

    def _peers(self) -> list[int]:
        connection = self.offer.connection if self.offer else self.connection
        return [self.engine.membership.ranks[connection.peer]] if connection else self.messages.remaining_ranks()

    def _timeout(self, what: str) -> CollectiveTimeout:
        ranks = self._peers()
        return CollectiveTimeout(f"{name_ranks(ranks)} {what}", ranks=ranks)

    def _may_go_direct(self) -> bool:
        """Device work that is not issued in program order can deadlock, so all else goes by the host."""
        is_in_order = not self.is_async and threading.current_thread() is threading.main_thread()
        return (
            is_in_order and self.engine.model.direct_device is not None and isinstance(self.engine.model, PointToPoint)
        )

    def _direct_steps(self, buffers: Buffers) -> Iterator[tuple[LocalPath, list[Span]]]:
        path, width = LocalPath(device := self.engine.model.direct_device), 4 * limits.CHUNK_BYTES
        stream, nbytes = buffers.stream(path, device.type)
        for start in range(0, nbytes, width):
            yield path, stream.take(min(width, nbytes - start))
        stream.close()


class Send(MessageCall):
    """The sender's side."""

    lateness = "did not take the message within {:g} s, so it was not sent."
    writer: SlotWriter | LaneWriter | None = None
    lent: object = None
    """The value of an async send that needs no copy, since the caller will leave it alone."""
    parts: list[tuple[bytes, Buffers]] | None = None
    """Of an async send, which has a copy of them."""
    _steps: Conditions | None = None
    _condition: Callable[[], object] | None = None

    def emit(self, message: bytes, sources: list[Any]) -> None:
        """Send a part of a value that is still being encoded."""
        for condition in self._write(message, outgoing(message, sources) if sources else NO_BUFFERS):
            self.until(condition)

    def keep(self, message: bytes, sources: list[Any]) -> None:
        """Copy a part, to send it later."""
        if (buffers := outgoing(message, sources) if sources else NO_BUFFERS) is not NO_BUFFERS and self.lent is None:
            buffers.memory = list(map(_copied, buffers.memory))  # type: ignore[arg-type]
        self.parts.append((message, buffers))  # type: ignore[union-attr]

    def finish(self, may_wait: bool = True) -> Any:
        """Send the parts that were kept, and wait until the whole message has been taken, or else return `AGAIN`."""
        self._steps = self._steps or self._write_rest()
        while condition := self._condition or next(self._steps, None):
            self._condition, self.is_in_wait = condition, self.is_async
            if may_wait or self.error:
                self.until(condition)
            elif not condition():
                return AGAIN
            self._condition, self.is_in_wait = None, False
        self._steps = None
        return None

    def _write_rest(self) -> Conditions:
        while self.parts and not self.is_eager:
            yield from self._write(*self.parts.pop(0))
        if writer := self.writer:
            self.writer = None
            writer.flush()
            self.engine.end_chunks(self)
        yield lambda: self.is_done

    def _write(self, message: bytes, buffers: Buffers) -> Conditions:
        if (writer := self.writer) is None:
            if not (self.number or self.error):
                self.engine.offer(self, None)
            if self.is_held or self.is_gate or self.is_eager or self.is_async or self._may_go_direct():
                yield lambda: self.is_matched
            if self.is_eager:  # It was held, and has left whole since.
                return
            writer = self.writer = (SlotWriter if self.connection.is_local else LaneWriter)(self.engine, self)
        device = self.engine.model.direct_device if self.may_go_direct and self._may_go_direct() else None
        direct_type = device.type if device and buffers.holds(device.type) else None
        prefix = _PART.pack(len(message), direct_type is not None)
        yield from writer.write(Stream([memoryview(prefix), memoryview(message)]), len(prefix) + len(message))
        yield from writer.write(*buffers.stream(_HOST, direct_type))
        self.line.nbytes += len(message) + buffers.nbytes
        if direct_type:
            writer.flush()
            for path, spans in self._direct_steps(buffers):
                self.engine.model.send(path.contiguous(spans), self.connection.peer)

    def give_up(self, error: BaseException) -> BaseException:
        error = super().give_up(error)
        if self.writer:
            self.writer.flush()  # That frees its slot.
        self.writer = self.parts = self._steps = self._condition = None
        return error


class Receive(MessageCall):
    """The receiver's side."""

    lateness = "sent no such message within {:g} s. None has been lost."
    names_sender = False

    def finish(self, may_wait: bool = True) -> Any:
        """Wait for a match, and return the value, or `AGAIN`."""
        if not (offer := self.offer):
            self.is_in_wait = self.is_async
            offer = self.until(lambda: self.offer)
            self.is_in_wait = False
        sender = self.comm.ranks.index(self.engine.membership.ranks[offer.connection.peer])
        if (message := offer.message) is None:
            try:
                message = functools.cache(self._read(offer, sender))
            except Cancelled:
                self.deadline = None
                return AGAIN
            self.engine.end_offer(offer)
        with self.engine.lock:
            if self.error and offer.message:  # The message has gone to the next receive.
                raise self.error
            self.is_done, self.taken = True, (offer.connection, offer.number, message)
        return self.rebuild(message, sender)

    def rebuild(self, message: Any, sender: int) -> Any:
        """The value in a message that has been taken, or from the function that stands for it."""
        rank, out = self.comm.ranks[sender], self.out
        if callable(message):
            value = message()
            if self.device is not None and self.offer and self.offer.message:  # It was read for another receive.
                value = to_device(value, self.device)
        else:
            value = receive_value(self, sender, message, None, None)()
        if out is not None and value is not out:
            raise MismatchError(
                f"{self.describe()}: rank {rank} sent {value.numel()} elements of {value.dtype}, and the tensor that "
                f"is to take them is {describe_node(out)}",
                ranks=[rank, self.group.global_rank],
            )
        return (rank, value) if self.names_sender else value

    def give_up(self, error: BaseException) -> BaseException:
        if isinstance(error, Exception):  # A message that cannot be rebuilt is used up.
            self.taken = None
        return super().give_up(error)

    def _read(self, offer: Offer, sender: int) -> Callable[[], Any]:
        if not self.engine.acknowledge(offer, self._may_go_direct()):
            raise Cancelled
        reader, direct_type = (
            (SlotReader if offer.connection.is_local else LaneReader)(self.engine, offer, self.until),
            None,
        )

        def read(size: int) -> Message:
            reader.read(Stream([memory := _HOST.scratch(size)]), size)
            return memory  # type: ignore[no-any-return]

        def fetch() -> Message:
            nonlocal direct_type
            size, is_direct = _PART.unpack(read(_PART.size))
            direct_type = self.engine.model.direct_device.type if is_direct else None
            return read(size)

        def fill(buffers: Buffers) -> None:
            reader.read(*buffers.stream(_HOST, direct_type))
            for path, spans in self._direct_steps(buffers) if direct_type else ():
                self.engine.model.recv(span := path.contiguous(spans, copy=False), offer.connection.peer)
                if len(spans) > 1:
                    unpack(span, spans)

        finish = receive_value(self, sender, fetch(), fetch, fill)
        reader.end()
        return finish


def _copied(source: Any) -> Any:
    if isinstance(source, torch.Tensor):
        return source.detach().clone()
    if not isinstance(source, memoryview):
        return source.copy()
    copy = _HOST.scratch(len(source))
    copy[:] = source
    return copy
