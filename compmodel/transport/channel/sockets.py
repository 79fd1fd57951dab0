"""The control channel over TCP: who gets in, which of two crossing connections stays, and whether a host is alive.

Each side of a connection opens with a *greeting* of fixed size, which proves the job's token. Until then the other
side reads nothing more, and writes nothing.

Between hosts a link has a second connection, its *pulse*, on which nothing is ever written. The two kernels probe it,
so a process that is stopped or busy is never taken for lost. The link's own connection cannot serve: the kernel does
not probe while data is waiting, and `TCP_USER_TIMEOUT` would also end it when a stopped peer's window is full.
"""

import contextlib
import errno
import hmac
import io
import math
import os
import selectors
import socket
import struct
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from compmodel import limits
from compmodel.transport.channel.base import LETTERS, Channel
from compmodel.transport.channel.link import Link
from compmodel.transport.shm.load import LoadMeter
from compmodel.waiting import Deadline
from compmodel.wire.messages import Message

# The sender's position, what it wants or answers, and the proof of both.
_GREETING = struct.Struct("<IB32s")
_LINK, _PULSE, _ACCEPTED, _CROSSED = range(4)
MOST_STRANGERS, _STRANGER_SECONDS = 64, 10.0
_SCRATCH_BYTES, _IN_PLACE_BYTES = 64 * limits.KIB, 8 * limits.KIB
_MOST_PROBES, _LONGEST_INTERVAL = 120, 32767
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
_SILENCE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)

Endpoint = tuple[str, int]
_channels: "weakref.WeakSet[SocketChannel]" = weakref.WeakSet()


class SocketLink(Link):
    """It ends with `TimeoutError` if the peer's host has gone silent."""

    def __init__(self, channel: "SocketChannel", peer: int) -> None:
        super().__init__(peer, channel.handlers, channel.group_lanes)
        self._channel = channel
        self.socket: Any = None
        self.pulse: socket.socket | None = None
        self.dialing: socket.socket | None = None
        self.is_reached = False
        """Whether the peer's kernel has taken a connection."""

    def open(self, connection: socket.socket) -> None:
        """Both sides have proved themselves."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # A file says that there is nothing to read without an exception, which would cost more than the call.
        self.socket, self._read = connection, io.FileIO(connection.fileno(), closefd=False).readinto
        self.is_open = self.is_reached = True
        self.on_backlog()
        self._channel.tell(self, None)
        self.flush()

    def transmit(self, parts: Sequence[Message]) -> int:
        try:
            return self.socket.sendmsg(parts)  # type: ignore[no-any-return]
        except BlockingIOError:
            return 0
        except OSError:  # Reading finds the cause, after all that the peer has sent before it.
            return sum(map(len, parts))

    def on_backlog(self) -> None:
        if self.is_open:
            self._channel.await_events(self.socket, _READ | (_WRITE if self.backlog else 0), self.pump)

    def pump(self) -> bool:
        if not self.is_open:
            return False
        channel, has_moved = self._channel, bool(self.backlog) and self.flush()
        try:
            if self.left >= _IN_PLACE_BYTES and (sinks := self.target.sinks) and len(sinks[0]) >= _IN_PLACE_BYTES:
                if count := self._read(sinks[0][: self.left]):
                    self.target.advance(count)
                    self.took(count)
            elif count := self._read(channel.scratch):
                self.feed(channel.scratch[:count])
            if count == 0:
                raise ConnectionResetError("the connection closed")
        except OSError as error:
            self.end(TimeoutError() if error.errno in _SILENCE else error)
            return True
        except (LookupError, MemoryError, ValueError, struct.error) as error:
            self.end(ConnectionError(f"it sent what is no frame: {error!r}"))
            return True
        if (count or has_moved) and channel.sleepers:
            channel.wake_sleepers()
        return bool(count or has_moved)

    def end(self, cause: OSError) -> None:
        """For good."""
        if not self.has_ended:
            self.is_open, self.has_ended, self.written = False, True, self.queued
            self.backlog.clear()
            for connection in (self.socket, self.pulse, self.dialing):
                self._channel.drop(connection)
            self.socket = self.pulse = self.dialing = None
            self._channel.tell(self, cause)


class SocketChannel(Channel):
    """It listens at `address`. No link can be made before `endpoints` has each rank's."""

    links: dict[int, SocketLink]  # type: ignore[assignment]

    def __init__(self, position: int, token: bytes, address: str, silence: float, meter: LoadMeter | None) -> None:
        family, *_, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)[0]
        self._listener = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        super().__init__(meter)
        # A link-local address is of use only with the name of this host's own interface.
        host, percent, interface = address.partition("%")
        self.endpoint: Endpoint = (host, self._listener.getsockname()[1])
        self.endpoints: Sequence[Endpoint] = ()
        self._position, self._token, self._silence, self._scope = position, token, silence, percent + interface
        self.scratch = memoryview(bytearray(_SCRATCH_BYTES))
        self._strangers: dict[socket.socket, float] = {}
        """Connections that have not greeted yet, the oldest first."""
        self._redials: list[Callable[[], None]] = []
        self._served_at, self._selector = 0.0, selectors.DefaultSelector()
        self.descriptors = (self._selector.fileno(),)
        self.await_events(self._listener, _READ, self._accept)
        _channels.add(self)

    def link(self, peer: int) -> SocketLink:
        if peer not in self.links:
            self.links[peer] = SocketLink(self, peer)
            self._dial(self.links[peer], _LINK, time.monotonic())
        return self.links[peer]

    def progress(self) -> bool:
        ready = () if self.is_closed else self._selector.select(0)
        for key, _ in ready:
            if key.fileobj.fileno() >= 0:  # type: ignore[union-attr]
                key.data()
        return bool(ready)

    def serve(self) -> tuple[int, ...]:
        if (self._redials or self._strangers) and (now := time.monotonic()) - self._served_at >= limits.CHECK_SECONDS:
            with self.lock:
                self._served_at, redials, self._redials = now, self._redials, []
                for redial in redials:
                    redial()
                for stranger in [each for each, since in self._strangers.items() if now - since > _STRANGER_SECONDS]:
                    self.drop(stranger)
        return super().serve()

    def set_silence_timeout(self, seconds: float) -> None:
        """How long a host's kernel may leave the probes unanswered."""
        with self.lock:
            self._silence = seconds
            for link in self.links.values():
                if link.pulse:
                    self._probe(link.pulse)

    def await_events(self, connection: socket.socket, events: int, callback: Callable[[], object]) -> None:
        """Call `callback`, under the lock, whenever the connection is ready."""
        is_known = connection in self._selector.get_map()
        (self._selector.modify if is_known else self._selector.register)(connection, events, callback)

    def drop(self, connection: socket.socket | None) -> None:
        """Close a connection, if there is one."""
        if connection and connection.fileno() >= 0:
            self._strangers.pop(connection, None)
            with contextlib.suppress(KeyError):
                self._selector.unregister(connection)
            connection.close()

    def close(self, seconds: float = limits.CLOSING_SECONDS) -> None:
        """A socket that is closed answers with a reset, and then discards what its peer has not received yet."""
        with self.lock:
            for connection in (self._listener, *self._strangers):
                self.drop(connection)
        deadline = Deadline(seconds)

        def has_left() -> bool:
            return not any(link.is_open and (link.backlog or _unreceived(link.socket)) for link in self.links.values())

        while not (has_left() or deadline.has_passed()):
            self.sleep(has_left, 0.002)
        with self.lock:
            for link in self.links.values():
                link.end(ConnectionAbortedError("this rank has finalized"))
            super().close()
            self._redials.clear()
            self.letters.clear()
            self.forsake()

    def forsake(self) -> None:
        """Close this process's descriptors, and touch nothing that a parent process shares."""
        for key in list((self._selector.get_map() or {}).values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        self.is_closed = True

    def _greeting(self, sender: int, receiver: int, kind: int) -> bytes:
        proof = hmac.digest(self._token, struct.pack("<IIB", sender, receiver, kind), "sha256")
        return _GREETING.pack(sender, kind, proof)

    def _hear_greeting(self, connection: socket.socket, heard: bytearray) -> tuple[int, int] | None:
        """The peer and its kind of greeting, once that is whole. Raises `PermissionError` if it is not the job's."""
        try:
            if not (data := connection.recv(_GREETING.size - len(heard))):
                raise ConnectionResetError
        except BlockingIOError:
            return None
        heard += data
        if len(heard) < _GREETING.size:
            return None
        peer, kind, _ = _GREETING.unpack(heard)
        if not hmac.compare_digest(heard, self._greeting(peer, self._position, kind)):
            raise PermissionError("whoever answers there is not of this job")
        return peer, kind

    def _accept(self) -> None:
        for _ in range(MOST_STRANGERS // 2):
            try:
                connection, _ = self._listener.accept()
            except OSError:  # There is none left, or no descriptor for it.
                return
            connection.setblocking(False)
            if len(self._strangers) >= MOST_STRANGERS:  # If that is a rank, it dials again.
                self.drop(next(iter(self._strangers)))
            self._strangers[connection] = time.monotonic()
            self.await_events(connection, _READ, admit := partial(self._admit, connection, bytearray()))
            admit()

    def _admit(self, connection: socket.socket, heard: bytearray) -> None:
        try:
            if (greeting := self._hear_greeting(connection, heard)) is None:
                return
            peer, kind = greeting
            link = self.links.get(peer) or SocketLink(self, peer)
            if kind == _PULSE and link.is_open and not link.pulse:
                del self._strangers[connection]
                self._keep_pulse(link, connection, is_dialer=False)
                return
            # If both dial at once, the lower position's connection stays. A greeting that is played again gets nothing.
            is_crossed = peer in self.links and (link.is_open or link.has_ended or self._position < peer)
            if kind == _LINK and not link.has_ended:
                connection.send(self._greeting(self._position, peer, _CROSSED if is_crossed else _ACCEPTED))
            if kind == _LINK and not is_crossed:
                del self._strangers[connection]
                self.drop(link.dialing)
                self.links[peer], link.dialing = link, None
                link.open(connection)
                return
        except OSError:
            pass
        self.drop(connection)

    def _dial(self, link: SocketLink, kind: int, since: float) -> None:
        if link.has_ended or (link.is_open and kind == _LINK):
            return
        if self.is_closed or time.monotonic() - since > self._silence:
            link.end(TimeoutError())
            return
        host, port = self.endpoints[link.peer]
        try:
            family, *_, place = socket.getaddrinfo(host + self._scope, port, flags=socket.AI_NUMERICHOST)[0]
            connection = link.dialing = socket.socket(family)
            connection.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                connection.connect(place)
        except OSError as error:
            self._dial_failed(link, kind, since, error)
        else:
            self.await_events(connection, _WRITE, partial(self._greet, link, connection, kind, since))

    def _greet(self, link: SocketLink, connection: socket.socket, kind: int, since: float) -> None:
        try:
            connection.send(self._greeting(self._position, link.peer, kind))  # This raises if connecting has failed.
        except OSError as error:
            self._dial_failed(link, kind, since, error)
            return
        link.is_reached = True
        if kind == _PULSE:
            link.dialing = None
            self._keep_pulse(link, connection, is_dialer=True)
        else:
            self.await_events(connection, _READ, partial(self._hear_answer, link, connection, bytearray()))

    def _hear_answer(self, link: SocketLink, connection: socket.socket, heard: bytearray) -> None:
        try:
            if (answer := self._hear_greeting(connection, heard)) is None:
                return
        except OSError as error:
            self._dial_failed(link, _LINK, time.monotonic(), error)
            return
        link.dialing = None
        if answer != (link.peer, _ACCEPTED):
            self.drop(connection)
            return
        link.open(connection)
        if self.endpoints[link.peer][0] != self.endpoint[0]:
            self._dial(link, _PULSE, time.monotonic())

    def _dial_failed(self, link: SocketLink, kind: int, since: float, error: OSError) -> None:
        self.drop(link.dialing)
        link.dialing = None
        if not isinstance(error, ConnectionRefusedError | PermissionError):
            self._redials.append(partial(self._dial, link, kind, since))
        elif kind == _LINK:
            link.end(error)

    def _keep_pulse(self, link: SocketLink, connection: socket.socket, is_dialer: bool) -> None:
        def on_end() -> None:
            if connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in _SILENCE:
                link.end(TimeoutError())
                return
            self.drop(connection)
            link.pulse = None
            link.post(LETTERS, b"")  # A host that has started afresh answers that with a reset.
            if is_dialer:
                self._redials.append(partial(self._dial, link, _PULSE, time.monotonic()))

        link.pulse = connection
        self._probe(connection)
        self.await_events(connection, _READ, on_end)

    def _probe(self, connection: socket.socket) -> None:
        """The last probe leaves `silence` seconds after the first that is lost, so any shorter cut is survived."""
        seconds = min(self._silence, _MOST_PROBES * _LONGEST_INTERVAL)
        interval = math.ceil(seconds / _MOST_PROBES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        idle = socket.TCP_KEEPIDLE if hasattr(socket, "TCP_KEEPIDLE") else socket.TCP_KEEPALIVE  # type: ignore[attr-defined, unused-ignore]
        for option in (idle, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, math.ceil(seconds / interval) + 1)


def _unreceived(connection: socket.socket) -> bool:
    """Whether the kernel holds bytes that the peer's has not acknowledged."""
    import fcntl  # Windows has none.
    import termios

    with contextlib.suppress(OSError):  # Only Linux answers this for a socket.
        return any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
    return False


def _forsake_in_child() -> None:
    """A DataLoader's worker would keep the connections of a dead rank open."""
    for channel in list(_channels):
        channel.forsake()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forsake_in_child)
