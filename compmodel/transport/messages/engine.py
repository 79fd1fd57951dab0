"""Matches a rank's receives with the messages that it is offered, as MPI's progress engine does.

Whichever thread waits also handles the packets that arrive, so a small message passes no other thread. The receiver
decides whether an eager message has been taken, and the sender whether any other has been sent whole. So a message is
either delivered once, or its `send` raises.
"""

import collections
import itertools
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compmodel import limits
from compmodel.errors import PeerError, UsageError
from compmodel.transport.health import watchdog
from compmodel.transport.health.monitor import PeerMonitor
from compmodel.transport.health.reports import RankReport
from compmodel.transport.messages.packets import ACK, CANCEL, CHUNK, CLOSED, HEADER, NO_KEY, NO_SLOT, OFFER, Connection
from compmodel.transport.messages.pipes import Inbox, PipeConnection
from compmodel.transport.messages.streams import StreamConnection
from compmodel.transport.messages.wakers import PipeWaker, QueueWaker, Waker
from compmodel.transport.procfs import Handle
from compmodel.transport.shm.load import LoadMeter
from compmodel.waiting import Deadline, wait

_pack, _unpack, _HEADER_BYTES = HEADER.pack, HEADER.unpack_from, HEADER.size
_CLOCK = struct.Struct("<d")
# How much of one sender's eager messages a receiver may have to hold. A slot counts as this much, however full.
_EAGER_BYTES, _SLOT_COST, _OFFER_COST = 2 * limits.MIB, 128 * limits.KIB, 256
# Reading an empty pipe takes about 0.4 us.
_SPINS, _BUSY_SPINS = 500, 20
_FLUSH_SECONDS = 2.0
_IN_HANDLER = "a signal handler has interrupted another call, and cannot send or receive. Have it set a flag."


class Request:
    """A send or a receive, as the engine sees it."""

    key: bytes
    """Its group and tag."""
    connection: Connection | None
    """`None` for a receive from any rank."""
    has_news = False
    """Set whenever anything else here changes. Whoever waits sets it back."""
    error: Exception | None = None
    waker: Waker | None = None
    on_news: Callable[[Any], None] | None = None
    """Called under the engine's lock."""
    has_callbacks = False

    # Of a receive.
    offer: "Offer | None" = None
    posted: int
    """Its turn among the receives."""

    # Of a send.
    number = 0
    eager_cost = 0
    is_matched = is_written = is_done = False
    may_go_direct = False
    """Whether the receiver can take device tensors by the backend's own `recv`."""
    slots: list[int]
    """One for each packet that has not been acknowledged."""
    if_closed: Exception | None = None
    """The error that follows from a `CANCEL` that has been sent."""


class Offer:
    """A message that a peer has offered."""

    is_acknowledged = is_cancelled = False
    receive: Request | None = None

    def __init__(self, connection: Connection, number: int, key: bytes, message: bytes | None, at: float) -> None:
        self.connection, self.number, self.key, self.message, self.at = connection, number, key, message, at
        self.chunks: list[memoryview] = []


class MessageEngine:
    """One for a job and its subgroups. Peers are positions in the job. `piped` has the inboxes of those nearby."""

    def __init__(
        self,
        model: Any,
        monitor: PeerMonitor,
        token: str,
        inbox: Inbox | None,
        piped: Mapping[int, Sequence[Handle]],
        meter: LoadMeter | None,
    ) -> None:
        self.model, self.monitor, self.token, self.rank = model, monitor, token, monitor.rank
        self.connections: dict[int, Connection] = {}
        self.failure: Exception | None = None
        self._inbox, self._piped, self._meter = inbox, piped, meter
        self._spins = range(_SPINS if meter and piped else 0)
        self.lock, self._numbers, self._wakers = threading.RLock(), itertools.count(1), list[Waker]()
        self._holds_lock = self.lock._is_owned  # type: ignore[attr-defined]
        self._eager_limit = 4 * limits.INLINE_BYTES
        self._sends: dict[int, Request] = {}
        self._receives: dict[tuple[bytes, Connection | None], collections.deque[Request]] = {}
        self._offers: dict[bytes, dict[Connection, collections.deque[Offer]]] = {}
        """Those that no receive has matched yet."""
        self._open_offers: dict[tuple[Connection, int], Offer] = {}
        """Those that the sender may still cancel."""
        monitor.reporter.sources.add(self)
        if inbox:
            self._wakers.append(PipeWaker(inbox))
            watchdog.watch(self._tick)

    def connect(self, peer: int) -> Connection:
        """The connection to a peer, which is made at its first use."""
        with self.lock:
            if peer not in self.connections:
                if self._inbox and peer in self._piped:
                    self.connections[peer] = PipeConnection(peer, self._inbox, self._piped[peer])
                else:
                    self.connections[peer] = StreamConnection(peer, self.model, self._deliver)
            return self.connections[peer]

    def offer(self, send: Request, message: bytes | None) -> bool:
        """Start a send. Returns whether its whole `message` has gone with the offer."""
        connection: Any = send.connection
        if self.failure or self._holds_lock():
            raise self.failure or UsageError(_IN_HANDLER)
        with self.lock:
            number, slot, cost = next(self._numbers), NO_SLOT, 0
            # A peer that does not read yet could not be told in time that the send has been cancelled.
            if message and (size := len(message)) <= self._eager_limit and connection.is_heard:
                room = _EAGER_BYTES - connection.eager_bytes
                if size <= connection.inline_bytes and size + _OFFER_COST <= room:
                    connection.post(_pack(OFFER, True, self.rank, number, send.key, size, slot) + message)
                    cost = size + _OFFER_COST
                elif room >= _SLOT_COST and size <= connection.chunk_bytes and (reserved := connection.reserve()):
                    (slot, memory), cost = reserved, _SLOT_COST
                    memory[:size] = message
                    connection.post_reserved(_pack(OFFER, True, self.rank, number, send.key, size, slot), memory, size)
            if not cost:
                # Such a peer will find several offers at once. Only the senders' clocks can tell which came first.
                sent_at = b"" if connection.is_heard else _CLOCK.pack(time.time())
                connection.post(_pack(OFFER, False, self.rank, number, send.key, len(sent_at), slot) + sent_at)
            # Only now, since the peer is waiting.
            self._sends[number] = send
            send.number, send.slots, send.eager_cost, send.is_written = number, [slot], cost, cost > 0
            connection.eager_bytes += cost
            return cost > 0

    def reserve(self, send: Request, window: int) -> tuple[int, memoryview] | None:
        """Memory for a chunk, unless `window` are on their way already."""
        with self.lock:
            return send.connection.reserve() if len(send.slots) < window and not send.error else None  # type: ignore[union-attr]

    def post_chunk(self, send: Request, slot: int, memory: memoryview, size: int) -> None:
        """Send reserved memory, or give it back if `size` is 0 or the send has failed."""
        connection: Any = send.connection
        with self.lock:
            if send.error or not size:
                connection.release(slot)
            else:
                send.slots.append(slot)
                connection.post_reserved(_pack(CHUNK, False, self.rank, send.number, NO_KEY, size, slot), memory, size)

    def end_chunks(self, send: Request) -> None:
        """The send is done once those so far have been read."""
        with self.lock:
            send.is_written = True
            if not send.slots and not send.error:
                self._retire(send)

    def withdraw(self, request: Request, error: Exception) -> None:
        """End a request with `error`, unless it turns out to have been matched. If data has left, the peer decides."""
        with self.lock:
            if request.number and (request.eager_cost or len(request.slots) > 1) and not request.is_matched:
                request.if_closed = error
                self._post(request.connection, CANCEL, request.number)
            elif not (request.offer or request.is_matched):
                self.abort(request, error)

    def abort(self, request: Request, error: Exception) -> None:
        """End a request with `error` now. An eager message that a receive has matched goes to the next one."""
        with self.lock:
            if request.error or request.is_done:
                return
            request.error = error
            if request.number:
                request.is_written = True
                if not request.if_closed:
                    self._post(request.connection, CANCEL, request.number)
            elif offer := request.offer:
                request.offer = offer.receive = None
                if offer.message or not (offer.is_acknowledged or offer.is_cancelled):
                    self._on_offer(offer, is_oldest=True)
                elif self._open_offers.pop((offer.connection, offer.number), None):
                    self._answer(offer, CLOSED)
            elif request in (posted := self._receives.get((request.key, request.connection), ())):
                self._take(self._receives, (request.key, request.connection), posted, request)
            self.tell(request)

    def post_receive(self, receive: Request) -> None:
        """Start a receive. If it had a message that was then cancelled, it keeps its turn."""
        if self.failure or self._holds_lock():
            raise self.failure or UsageError(_IN_HANDLER)
        with self.lock:
            is_again, receive.offer = receive.offer is not None, None
            if receive.error:
                return
            if by_sender := self._offers.get(receive.key):
                sender = receive.connection or min(by_sender, key=lambda connection: by_sender[connection][0].at)
                if offers := by_sender.get(sender):
                    self._match(receive, self._take(by_sender, sender, offers))
                    if not by_sender:
                        del self._offers[receive.key]
                    return
            receive.posted = next(self._numbers)
            if (posted := self._receives.get(address := (receive.key, receive.connection))) is None:
                self._receives[address] = collections.deque((receive,))
            elif is_again:
                posted.appendleft(receive)
            else:
                posted.append(receive)

    def take_next(self, receive: Request) -> bytes | None:
        """Before `post_receive`: spin for a packet, and return its message if that is eager and can only be this one's.

        Most receives are such, and this spares them the queues.
        """
        connection: Any = receive.connection
        if not ((inbox := self._inbox) and connection.is_local) or self._holds_lock():
            return None
        buffer, read = inbox.buffer, inbox.pipe.readinto
        for _ in self._spins:
            with self.lock:
                if self._offers or self._receives or self.failure:
                    break
                try:
                    if end := read(buffer):
                        kind, flag, peer, number, key, size, slot = _unpack(buffer)
                        is_whole = kind == OFFER and flag and end == _HEADER_BYTES + size and slot == NO_SLOT
                        if is_whole and key == receive.key and peer == connection.peer:
                            connection.post(_pack(ACK, False, self.rank, number, NO_KEY, 0, NO_SLOT))
                            connection.acks_sent += 1
                            buffer[0] = 0
                            return bytes(buffer[_HEADER_BYTES:end])
                        self._dispatch(buffer, end)
                        buffer[0] = 0
                except BaseException as error:
                    self._check_not_cut_short(buffer, error)
                    raise
        return None

    def acknowledge(self, offer: Offer, may_go_direct: bool = False) -> bool:
        """Accept a message that is not eager, or say that a chunk has been read. False if it has been cancelled."""
        with self.lock:
            if offer.receive and not offer.is_cancelled:
                offer.is_acknowledged = True
                self._answer(offer, ACK, may_go_direct)
                return True
            return False

    def end_offer(self, offer: Offer) -> None:
        """All its chunks have been read."""
        with self.lock:
            self._open_offers.pop((offer.connection, offer.number), None)

    def spin(self, request: Request) -> bool:
        """Handle packets for a moment, and say whether `request` has news."""
        for _ in self._spins:
            if request.has_news:
                break
            self.progress()
        return request.has_news

    def sleep(self, request: Request, seconds: float) -> bool:
        """The same for up to `seconds`, and without using the processor."""
        if self._spins and self._meter:
            self._spins = range(_BUSY_SPINS if self._meter.is_busy() else _SPINS)
        with self.lock:
            waker = self._wakers.pop() if self._wakers else PipeWaker(self._inbox) if self._inbox else QueueWaker()
        try:
            request.waker, end = waker, time.monotonic() + seconds
            self.progress()
            while not request.has_news and (left := end - time.monotonic()) > 0:
                waker.sleep(left)
                self.progress()
        finally:
            with self.lock:
                request.waker = None
                waker.close() if self.failure else self._wakers.append(waker)
        return request.has_news

    def progress(self) -> None:
        """Handle the packets in the pipe."""
        with self.lock:
            if inbox := self._inbox:
                buffer = inbox.buffer
                try:
                    if size := inbox.pipe.readinto(buffer):
                        self._dispatch(buffer, size)
                        buffer[0] = 0
                except BaseException as error:
                    self._check_not_cut_short(buffer, error)
                    raise
                if inbox.congested:
                    for connection in inbox.congested.copy():
                        connection.flush()

    def drop_group(self, prefix: bytes, error: Exception) -> None:
        """End the requests whose keys start with `prefix`, and turn away such offers."""
        with self.lock:
            matched = [offer.receive for offer in self._open_offers.values() if offer.receive]
            for request in [*self._sends.values(), *itertools.chain(*self._receives.values()), *matched]:
                if request.key.startswith(prefix):
                    self.abort(request, error)
            for key in [key for key in self._offers if key.startswith(prefix)]:
                for offer in itertools.chain(*self._offers.pop(key).values()):
                    self._open_offers.pop((offer.connection, offer.number), None)

    def fail(self, error: Exception) -> None:
        """End every request, and refuse new ones."""
        with self.lock:
            self.failure = self.failure or error
            self.drop_group(b"", error)

    def flush(self) -> None:
        """Give the answers that peers are waiting for a moment to leave."""
        deadline = Deadline(_FLUSH_SECONDS)

        def is_flushed() -> bool:
            self.progress()
            streams = [each for each in self.connections.copy().values() if isinstance(each, StreamConnection)]
            return not (self._inbox and self._inbox.congested) and all(stream.is_flushed() for stream in streams)

        wait(lambda: is_flushed() or deadline.has_passed())

    def close(self, close_model: Callable[[], None]) -> None:
        """Release everything. The threads that read from the model end when it is closed."""
        watchdog.unwatch(self._tick)
        self.monitor.reporter.sources.discard(self)
        with self.lock:
            self.fail(PeerError("this rank has finalized"))
            connections, inbox, self._inbox = list(self.connections.values()), self._inbox, None
            for connection in connections:
                connection.close()
            if inbox:
                inbox.close()
            while self._wakers:
                self._wakers.pop().close()
            self._sends.clear()
        close_model()
        deadline = Deadline(_FLUSH_SECONDS / 4)
        for thread in (t for each in connections if isinstance(each, StreamConnection) for t in each.threads):
            thread.join(max(deadline.timeout - deadline.waited, 0))

    def channel(self, key: bytes) -> str:
        """A name for a group and tag that other jobs in the process do not have."""
        return self.token + key.hex()

    def add_to(self, report: RankReport) -> None:
        """What a search for deadlocks must know of this rank's messages."""
        ranks = self.monitor.ranks
        with self.lock:
            sends = [send for send in self._sends.values() if not send.error]
            for name, requests in (("send", sends), ("recv", itertools.chain(*self._receives.values()))):
                for request in requests:
                    peer = request.connection and ranks[request.connection.peer]
                    report.pending.append(f"{name} {self.channel(request.key)} {peer}")
                    report.has_free_thread |= request.has_callbacks
            if any(send.is_matched for send in sends) or any(offer.receive for offer in self._open_offers.values()):
                report.is_blocked = False
            for peer, connection in self.connections.items():
                sent, received = report.acks.get(str(ranks[peer]), (0, 0))
                report.acks[str(ranks[peer])] = [sent + connection.acks_sent, received + connection.acks_received]

    def _check_not_cut_short(self, buffer: bytearray, error: BaseException) -> None:
        """A signal handler has raised. If that was while packets were being handled, some are lost."""
        if buffer[0]:
            self.fail(PeerError(f"a message was cut short by {error!r}. No more can be sent or received."))

    def _tick(self, ctrl_c: bool) -> None:
        """A rank that is busy elsewhere must still empty its pipe, and answer a `CANCEL`."""
        self.progress()

    def _deliver(self, connection: Connection, packets: memoryview) -> None:
        with self.lock:
            connection.is_heard = True  # Under the lock, so that whoever sees this then finds the packets handled.
            if not self.failure:
                self._dispatch(packets, len(packets))

    def _dispatch(self, data: Any, end: int) -> None:
        start = 0
        while start < end:
            kind, flag, peer, number, key, size, slot = _unpack(data, start)
            connection = self.connections.get(peer) or self.connect(peer)
            start += _HEADER_BYTES
            if slot == NO_SLOT:
                payload = data[start : start + size] if size else b""
                start += size
            elif connection.loss:  # The peer has gone, and its slots with it.
                continue
            else:
                payload = connection.payload(slot, size)
            if kind == ACK:
                connection.acks_received += 1
                if send := self._sends.get(number):
                    connection.release(send.slots.pop(0))
                    if not send.is_matched:
                        send.is_matched, send.may_go_direct = True, flag
                    if send.is_written and not send.slots:
                        self._retire(send)
                    self.tell(send)
            elif kind == OFFER:
                at = min(time.time(), *_CLOCK.unpack(payload)) if size and not flag else time.time()
                self._on_offer(Offer(connection, number, key, bytes(payload) if flag else None, at))
            else:
                self._on_rare(kind, connection, number, payload)

    def _on_offer(self, offer: Offer, is_oldest: bool = False) -> None:
        receives, key, connection = self._receives, offer.key, offer.connection
        posted, from_any = receives.get(address := (key, connection)), receives.get((key, None))
        if from_any and not (posted and posted[0].posted < from_any[0].posted):
            address, posted = (key, None), from_any  # type: ignore[assignment]
        if posted:
            self._match(self._take(receives, address, posted), offer)
            return
        queued = self._offers.setdefault(key, {}).setdefault(connection, collections.deque())
        queued.appendleft(offer) if is_oldest else queued.append(offer)
        if not offer.is_acknowledged:
            self._open_offers[connection, offer.number] = offer

    def _match(self, receive: Request, offer: Offer) -> None:
        if offer.message is None:
            offer.receive = receive
            self._open_offers[offer.connection, offer.number] = offer
        elif not offer.is_acknowledged:
            offer.is_acknowledged = True
            self._answer(offer, ACK)
            if self._open_offers:
                self._open_offers.pop((offer.connection, offer.number), None)
        receive.offer = offer
        self.tell(receive)

    def _on_rare(self, kind: int, connection: Connection, number: int, payload: Any) -> None:
        if kind == CLOSED:
            connection.acks_received += 1
            if send := self._sends.get(number):
                rank = self.monitor.ranks[connection.peer]
                send.error = send.error or send.if_closed or PeerError(f"rank {rank} broke off its recv", ranks=[rank])
                self._retire(send)
                self.tell(send)
        elif (offer := self._open_offers.get((connection, number))) is not None:
            if kind == CHUNK:
                offer.chunks.append(payload)
            else:
                offer.is_cancelled = True
                del self._open_offers[connection, number]
                self._answer(offer, CLOSED)
            if offer.receive:
                self.tell(offer.receive)
            elif offer.is_cancelled:
                by_sender = self._offers[offer.key]
                self._take(by_sender, connection, by_sender[connection], offer)
                if not by_sender:
                    del self._offers[offer.key]
        elif kind == CANCEL:  # It has been taken, and its sender knows by now, or its group has been closed.
            connection.acks_sent += 1
            self._post(connection, CLOSED, number)

    def _retire(self, send: Request) -> None:
        connection: Any = send.connection
        del self._sends[send.number]
        connection.eager_bytes -= send.eager_cost
        while send.slots:
            connection.release(send.slots.pop())
        send.is_done = True

    def _answer(self, offer: Offer, kind: int, flag: bool = False) -> None:
        offer.connection.acks_sent += 1
        offer.connection.post(_pack(kind, flag, self.rank, offer.number, NO_KEY, 0, NO_SLOT))

    def _post(self, connection: Any, kind: int, number: int) -> None:
        connection.post(_pack(kind, False, self.rank, number, NO_KEY, 0, NO_SLOT))

    @staticmethod
    def _take(queues: dict[Any, Any], key: object, queue: Any, item: object = None) -> Any:
        """Remove the first item of one of `queues`, or the given one. A queue that is empty is not kept."""
        taken = queue.popleft() if item is None else queue.remove(item)
        if not queue:
            del queues[key]
        return taken

    @staticmethod
    def tell(request: Request) -> None:
        """Wake whoever waits for a request."""
        request.has_news = True
        if waker := request.waker:
            waker.wake()
        elif request.on_news:
            request.on_news(request)
