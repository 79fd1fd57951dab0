"""A group's sends and receives: their arguments, and what is known of members that have left."""

import concurrent.futures
import contextlib
import functools
import itertools
import struct
import threading
from concurrent.futures import Future
from typing import Any

from compmodel import limits
from compmodel.collectives.call import Communicator, check_device, profiled
from compmodel.collectives.messages.progress import Progress
from compmodel.collectives.messages.requests import AGAIN, MessageCall, Receive, Send
from compmodel.collectives.signature import Operation, Signature, check_tag, check_timeout, digest, sign
from compmodel.errors import CollectiveTimeout, Error, PeerError
from compmodel.torch_private import is_profiling
from compmodel.transport import interrupts
from compmodel.transport.health.membership import State
from compmodel.transport.messages.engine import MessageEngine
from compmodel.transport.messages.packets import Connection
from compmodel.wire.encode.encoder import Encoder
from compmodel.wire.messages import is_inline

SEND, RECV, RECV_ANY = (
    Operation(name, None, parameters)  # type: ignore[arg-type]
    for name, parameters in (("send", ("dst",)), ("recv", ("src",)), ("recv_any", ()))
)
_CLOSING_SECONDS = 2.0
_get_ident = threading.get_ident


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
        self._reported: set[int] = set()
        """The members of whose failure `recv_any` has told."""

    @property
    def are_supported(self) -> bool:
        """Whether every rank can be reached."""
        return not self.engine or bool(self.engine.reaches_all)

    def send(
        self, group: Any, value: Any, dst: Any, tag: Any, timeout: Any, async_op: bool, is_lent: bool = False
    ) -> Any:
        """`cm.send`."""
        call = self._open(Send, SEND, group, dst, tag, timeout)
        call.line = self._activity.record("send")
        span, is_held = profiled(call.line.name) if is_profiling() else None, interrupts.hold()
        try:
            if async_op:
                call.lent = value if is_lent else None
                return self.progress.start(call, functools.partial(self._offer_copy, call, value))
            self._activity.waiting[call] = _get_ident()
            message, attachments = self._encode(value, call.emit)
            if call.number or (attachments and not is_inline(message)) or not self.engine.offer(call, message):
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
            if is_held:
                interrupts.release()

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
        is_held = interrupts.hold()
        try:
            try:
                if async_op:
                    engine.progress(call.connection)  # An offer that has been cancelled must not use up its turn.
                    return self.progress.start(call, functools.partial(engine.post_receive, call))
                self._activity.waiting[call] = _get_ident()
                if call.connection and call.timeout and (message := engine.take_next(call)):
                    call.is_done = True
                    return call.rebuild(message, call.signature.root)  # type: ignore[arg-type]
                value = AGAIN
                while value is AGAIN:
                    engine.post_receive(call)
                    value = call.finish()
            except BaseException as error:
                raise call.give_up(error)  # noqa: B904
            finally:
                self._activity.waiting.pop(call, None)
                if span:
                    span.close()
                if is_held:
                    interrupts.release()
        except BaseException:
            # A signal handler has raised. Another can after any call, so none comes before the message is safe.
            call.is_unwanted = True
            engine.returned += (call,)
            if async_op:
                self.progress.futures.get(call, concurrent.futures.Future()).cancel()
            raise
        call.taken = None  # It holds the call, and that cycle would hold the value.
        return value

    def drain(self) -> None:
        """Wait for the group's async calls."""
        for future in self._futures() if self.engine else ():
            with contextlib.suppress(concurrent.futures.CancelledError):
                future.exception()

    def end(self, error: Exception) -> None:
        """End the calls in progress with `error`."""
        if self.engine:
            with interrupts.held():
                self.engine.drop_group(self._prefix, error)

    def close(self, error: Exception) -> None:
        """The same for good. The last packets get a moment to leave."""
        self.end(error)
        if self.engine:
            with interrupts.held():
                self.engine.flush()
            concurrent.futures.wait(self._futures(), _CLOSING_SECONDS)

    def departure(self, connection: Connection | None) -> Error | None:
        """Why nothing more can come from a peer. With no peer: once for each that fails, or if all have left."""
        monitor, job = self._comm.monitor, self.engine.membership
        peers = [connection.peer] if connection else [monitor.places[peer] for peer in monitor.peers]
        job.follow(peers)
        gone = {peer: how for peer in peers if (how := monitor.departure(peer))}
        if len(gone) < len(peers):
            failed = (p for p, how in gone.items() if how.state not in (State.FINISHED, State.EXITED))
            gone = {peer: gone[peer] for peer in itertools.islice((p for p in failed if p not in self._reported), 1)}
            self._reported.update(gone)
        if not gone:
            return None
        error = monitor.explain(gone)
        # A program that polls would take a timeout for its own.
        return PeerError(str(error), ranks=error.ranks) if type(error) is CollectiveTimeout else error

    def remaining_ranks(self) -> list[int]:
        """The other members, but for those that are known to have left."""
        monitor = self._comm.monitor
        return [monitor.ranks[peer] for peer in monitor.peers if not monitor.departure(monitor.places[peer])]

    def _futures(self) -> list["Future[Any]"]:
        return [future for call, future in self.progress.futures.copy().items() if call.messages is self]

    def _open[Kind: MessageCall](
        self, kind: type[Kind], operation: Operation, group: Any, peer: Any, tag: Any, timeout: Any
    ) -> Kind:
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
        with interrupts.held():
            connection = None if operation is RECV_ANY else self.engine.connect(self.engine.membership.positions[peer])
        if len(self._addresses) > 4 * len(ranks) + 256:
            self._addresses.clear()
        address = signature, self._prefix + digest(check_tag(tag)), connection
        self._addresses[operation, peer, tag, type(peer), type(tag)] = address
        return address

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
