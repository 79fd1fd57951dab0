"""A group's sends and receives: their arguments, and what is known of members that have left."""

import concurrent.futures
import functools
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from compmodel import limits
from compmodel.collectives.call import Communicator, check_device, profiled
from compmodel.collectives.messages.progress import Progress
from compmodel.collectives.messages.requests import AGAIN, MessageCall, Receive, Send
from compmodel.collectives.ops.broadcast import receive_value
from compmodel.collectives.signature import Operation, Signature, check_tag, check_timeout, digest, sign
from compmodel.errors import CollectiveTimeout, Error, NotSupportedError, PeerError
from compmodel.model import PointToPoint
from compmodel.torch_private import is_profiling
from compmodel.transport.health.status import State
from compmodel.transport.messages.engine import MessageEngine
from compmodel.transport.messages.packets import Connection
from compmodel.waiting import wait
from compmodel.wire.encode.encoder import Encoder
from compmodel.wire.messages import is_inline

_Call = TypeVar("_Call", bound=MessageCall)
SEND, RECV, RECV_ANY = (
    Operation(name, None, parameters)  # type: ignore[arg-type]
    for name, parameters in (("send", ("dst",)), ("recv", ("src",)), ("recv_any", ()))
)
# A rank's last packets may arrive after the news that it has left.
_GRACE_SECONDS = 0.5
_CONNECTING_SECONDS, _CLOSING_SECONDS = 0.25, 2.0
# How many notes a waiting rank reads in a second, at most.
_NOTES_A_SECOND = 100
_get_ident = threading.get_ident


class _Departure(NamedTuple):
    error: Error
    is_failure: bool
    seen_at: float


class GroupMessages:
    """`number` tells the group from the others of its job. `engine` is `None` in a job of one rank."""

    def __init__(
        self, comm: Communicator, engine: MessageEngine | None, progress: Progress | None, number: int
    ) -> None:
        self.engine: Any = engine
        self.progress: Any = progress
        self._comm, self._activity, self._prefix = comm, comm.activity, struct.pack("<Q", number)
        self._addresses: dict[tuple[Any, ...], tuple[Signature, bytes, Connection | None]] = {}
        self._encoders: list[Encoder] = []
        self._left: dict[int, _Departure] = {}
        """By position in the job."""
        self._reported: set[int] = set()
        self._looking, self._looked_at, self._read_at, self._connected_at = threading.Lock(), 0.0, 0.0, 0.0

    @property
    def are_supported(self) -> bool:
        """Whether the backend has messages."""
        return isinstance(self.engine.model if self.engine else self._comm.model, PointToPoint)

    def send(
        self, group: Any, value: Any, dst: Any, tag: Any, timeout: Any, async_op: bool, is_lent: bool = False
    ) -> Any:
        """`cm.send`."""
        call = self._open(Send, SEND, group, dst, tag, timeout)
        call.line = self._activity.record("send")
        span = profiled(call.line.name) if is_profiling() else None
        try:
            if async_op:
                call.lent = value if is_lent else None
                return self.progress.start(call, functools.partial(self._offer_copy, call, value))
            self._activity.waiting[call] = _get_ident()
            message, attachments = self._encode(value, call.emit)
            if call.writer or (attachments and not is_inline(message)) or not self.engine.offer(call, message):
                call.emit(message, attachments.sources if attachments else [])
            else:
                call.line.nbytes += len(message)
                if call.timeout and self.engine.spin(call) and not call.error:
                    return None
            return call.finish()
        except BaseException as error:
            raise call.give_up(error)  # noqa: B904
        finally:
            self._activity.waiting.pop(call, None)
            if span:
                span.close()

    def recv(
        self,
        group: Any,
        operation: Operation,
        src: Any,
        tag: Any,
        timeout: Any,
        async_op: bool,
        device: Any,
        out: Any = None,
    ) -> Any:
        """`cm.recv` and `cm.recv_any`."""
        call = self._open(Receive, operation, group, src, tag, timeout)
        call.line = self._activity.record(operation.name)
        if device is not None:
            call.device = check_device(self._comm, device)
        if out is not None:
            call.out = out
        if operation is RECV_ANY:
            call.names_sender = True
        engine, span = self.engine, profiled(call.line.name) if is_profiling() else None
        try:
            if async_op:
                return self.progress.start(call, functools.partial(engine.post_receive, call))
            self._activity.waiting[call] = _get_ident()
            if call.connection and call.timeout and (message := engine.take_next(call)):
                call.is_done = True
                return receive_value(call, call.signature.root, message, None, None)()  # type: ignore[arg-type]
            value = AGAIN
            while value is AGAIN:
                engine.post_receive(call)
                value = call.finish()
            return value
        except BaseException as error:
            raise call.give_up(error)  # noqa: B904
        finally:
            self._activity.waiting.pop(call, None)
            if span:
                span.close()

    def drain(self) -> None:
        """Wait for the group's async calls."""
        for future in self._futures() if self.engine else ():
            future.exception()

    def end(self, error: Exception) -> None:
        """End the calls in progress with `error`."""
        if self.engine:
            self.engine.drop_group(self._prefix, error)

    def close(self, error: Exception) -> None:
        """The same for good. The last packets get a moment to leave."""
        self.end(error)
        if self.engine:
            self.engine.flush()
            concurrent.futures.wait(self._futures(), _CLOSING_SECONDS)
        self._looking.acquire(timeout=_CLOSING_SECONDS)

    def departure(self, connection: Connection | None) -> Error | None:
        """Why nothing more can come from a peer. With no peer: once for each that fails, or if all have left."""
        if refusal := getattr(connection, "refusal", None):
            return refusal  # type: ignore[no-any-return]
        now = time.monotonic()
        if now - self._looked_at >= limits.CHECK_SECONDS / 2 and self._looking.acquire(False):
            try:
                self._look(now)
            finally:
                self._looking.release()
        left = {peer: found for peer, found in self._left.copy().items() if now - found.seen_at >= _GRACE_SECONDS}
        if connection:
            return left[connection.peer].error if connection.peer in left else None
        for peer, found in left.items():
            if len(left) == self._comm.size - 1 or (found.is_failure and peer not in self._reported):
                self._reported.add(peer)
                return found.error
        return None

    def remaining_ranks(self) -> list[int]:
        """The other members, but for those that are known to have left."""
        gone = {self.engine.monitor.ranks[peer] for peer in self._left.copy()} | {self._comm.ranks[self._comm.rank]}
        return [rank for rank in self._comm.ranks if rank not in gone]

    def seconds_to_connect(self) -> float:
        """How long the newest connection to another host may still need to fetch what was waiting for it."""
        return self._connected_at + _CONNECTING_SECONDS - time.monotonic()

    def _futures(self) -> list["Future[Any]"]:
        return [future for call, future in self.progress.futures.copy().items() if call.messages is self]

    def _open(self, kind: type[_Call], operation: Operation, group: Any, peer: Any, tag: Any, timeout: Any) -> _Call:
        call = kind(group, self._comm, group.timeout if timeout is None else check_timeout(timeout, may_poll=True))
        try:
            address = self._addresses[operation, peer, tag, type(peer), type(tag)]
        except (KeyError, TypeError):
            address = self._address(operation, peer, tag)
        call.signature, call.key, call.connection = address
        call.messages, call.engine = self, self.engine
        return call

    def _address(self, operation: Operation, peer: Any, tag: Any) -> tuple[Signature, bytes, Connection | None]:
        ranks, me = self._comm.ranks, self._comm.ranks[self._comm.rank]
        signature = sign(ranks, operation, tag, peer)
        peers = [rank for rank in ranks if rank != me] if operation is RECV_ANY else [peer]
        if peers in ([], [None], [me]):
            argument = f"{operation.parameters[0]}={peer!r}" if operation.parameters else "the sender"
            raise ValueError(f"{argument} must be another rank than this one, which is rank {me}")
        if not self.are_supported:
            raise NotSupportedError(f"{type(self._comm.model).__name__} has no send or recv. Use broadcast or scatter.")
        connections = self.connect(peers, waits=operation is RECV_ANY)
        if len(self._addresses) > 4 * len(ranks) + 256:
            self._addresses.clear()
        address = signature, self._prefix + digest(check_tag(tag)), None if operation is RECV_ANY else connections[0]
        self._addresses[operation, peer, tag, type(peer), type(tag)] = address
        return address

    def connect(self, ranks: Sequence[int], waits: bool) -> list[Connection]:
        """The connections to some members."""
        known = set(self.engine.connections)
        connections = [self.engine.connect(self.engine.monitor.ranks.index(rank)) for rank in ranks]
        if new := [each for each in connections if not (each.is_local or each.peer in known)]:
            self._connected_at = time.monotonic()
            if waits:  # So that the oldest of the messages that are waiting is taken first.
                wait(lambda: all(each.is_heard for each in new) or self.seconds_to_connect() < 0)
        return connections

    def _encode(self, value: Any, emit: Any) -> Any:
        try:
            encoder = self._encoders.pop()
        except IndexError:
            encoder = Encoder(limits.SLOT_BYTES // 2, inline_factor=3)  # Only one rank has to copy a message.
        encoded = encoder.encode(value, emit)
        self._encoders.append(encoder)
        return encoded

    def _offer_copy(self, call: Send, value: Any) -> None:
        call.parts = []
        message, attachments = self._encode(value, call.keep)
        is_whole = not call.parts and (not attachments or is_inline(message))
        call.keep(message, attachments.sources if attachments else [])
        if self.engine.offer(call, message if is_whole else None):
            call.parts, call.line.nbytes = None, call.line.nbytes + len(message)

    def _look(self, now: float) -> None:
        comm, job = self._comm, self.engine.monitor
        lost = {
            *job.dead(_GRACE_SECONDS / 2),
            *(peer for peer, each in self.engine.connections.copy().items() if each.loss),
        }
        lost = {peer for peer in lost - self._left.keys() if job.ranks[peer] in comm.ranks}
        is_due = now - self._read_at > max(comm.size / _NOTES_A_SECOND, 1) and not comm.shares_memory
        self._looked_at, self._read_at = now, now if is_due else self._read_at
        statuses = {
            member: status
            for link in comm.monitor.links
            for member, status in (link.statuses(is_urgent=is_due or bool(lost)) or {}).items()
            if status.state != State.WAITING and member != comm.rank
        }
        for member in {*statuses, *(comm.ranks.index(job.ranks[peer]) for peer in lost)}:
            status = statuses.get(member)
            error: Any = comm.monitor.diagnose(1 << 62, {member: status} if status else {}, [member])
            if type(error) is CollectiveTimeout:  # A program that polls would take it for its own.
                error = PeerError(str(error), ranks=error.ranks)
            is_failure = not status or status.state != State.FINISHED
            self._left.setdefault(job.ranks.index(comm.ranks[member]), _Departure(error, is_failure, now))
