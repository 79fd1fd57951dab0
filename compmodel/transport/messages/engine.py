"""Matches a rank's receives with the messages that it is offered, as MPI's progress engine does.

Whichever thread waits also handles the packets that arrive, so a small message passes no other thread. The receiver
decides whether an eager message has been taken, and the sender whether any other has been sent whole. So a message is
either delivered once, or its `send` raises. On the main thread, `interrupts.hold` must come before any call here.
"""

import bisect
import collections
import itertools
import operator
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from compmodel import limits
from compmodel.errors import NotSupportedError, PeerError
from compmodel.transport.channel.base import PACKETS, Channel
from compmodel.transport.health import watchdog
from compmodel.transport.health.monitor import PeerMonitor
from compmodel.transport.health.reports import RankReport
from compmodel.transport.messages.packets import (
    ACK,
    CANCEL,
    CHUNK,
    CLOSED,
    HEADER,
    NO_KEY,
    NO_SLOT,
    OFFER,
    Connection,
    Offer,
    Request,
)
from compmodel.transport.messages.pipes import Inbox, PipeConnection
from compmodel.transport.messages.remote import RemoteConnection
from compmodel.transport.procfs import Handle
from compmodel.transport.shm.load import LoadMeter
from compmodel.transport.waker import Waker
from compmodel.waiting import Deadline, wait

_pack, _unpack, _HEADER_BYTES = HEADER.pack, HEADER.unpack_from, HEADER.size
ROOM_BYTES = 2 * limits.MIB
"""How much of one sender's messages a receiver may have to hold."""
# A slot counts as this much, however full. The others are the receiver's records.
_SLOT_COST, _EAGER_COST, _OFFER_COST = 128 * limits.KIB, 512, 2 * limits.KIB
# Reading an empty pipe takes about 0.4 us.
_SPINS, _BUSY_SPINS = 500, 20
_FLUSH_SECONDS = 2.0


class MessageEngine:
    """One for a job and its subgroups. Peers are positions in the job. `piped` has the inboxes of those nearby."""

    def __init__(
        self,
        model: Any,
        monitor: PeerMonitor,
        channel: Channel | None,
        inbox: Inbox | None,
        piped: Mapping[int, Sequence[Handle]],
        meter: LoadMeter | None,
    ) -> None:
        self.model, self.membership, self._reporter, self.rank = (
            model,
            monitor.membership,
            monitor.reporter,
            monitor.rank,
        )
        self.connections: dict[int, Connection] = {}
        self.failure: Exception | None = None
        self.returned: collections.deque[Request] = collections.deque()
        """Receives whose messages never reached the program. Adding to it takes no lock and no call."""
        self._inbox, self._piped, self._meter = inbox, piped, meter
        self._channel = channel if len(piped) < len(monitor.peers) else None
        self.reaches_all = bool(self._channel) or len(piped) == len(monitor.peers)
        self.spins = range(_SPINS if meter else 0)
        self.lock = self._channel.lock if self._channel else threading.RLock()
        self._numbers, self._wakers = itertools.count(1), [Waker(), Waker()]  # The program's, and one for async calls.
        self._eager_limit = 4 * limits.INLINE_BYTES
        self._sends: dict[int, Request] = {}
        self._receives: dict[tuple[bytes, Connection | None], collections.deque[Request]] = {}
        self._offers: dict[bytes, dict[Connection, collections.deque[Offer]]] = {}
        """Those that no receive has matched yet."""
        self._open_offers: dict[tuple[Connection, int], Offer] = {}
        """Those that the sender may still cancel."""
        self._is_used = False
        self._taker: Request | None = None
        """The receive whose thread is reading, in `take_next`."""
        if self._channel:
            self._channel.handlers[PACKETS] = lambda link, packet: self._dispatch(packet, len(packet))
        self._reporter.sources.add(self)
        watchdog.watch(self._serve)

    def connect(self, peer: int) -> Connection:
        """The connection to a peer, which is made at its first use."""
        with self.lock:
            if peer not in self.connections:
                if self._inbox and peer in self._piped:
                    self.connections[peer] = PipeConnection(peer, self._inbox, self._piped[peer])
                elif self._channel and not self.failure:
                    self.connections[peer] = RemoteConnection(self._channel.link(peer))
                else:
                    raise self.failure or NotSupportedError(
                        f"there are no messages to rank {self.membership.ranks[peer]}: {self.membership.why_frames}"
                    )
            return self.connections[peer]

    def offer(self, send: Request, message: bytes | None) -> bool:
        """Start a send. Returns whether its whole `message` has gone with the offer."""
        with self.lock:
            if self.failure:
                raise self.failure
            send.number = number = next(self._numbers)
            if (held := send.connection.held) and send.key in held:
                send.is_held, send.held_message, send.slots = True, message, []
                held[send.key].append(send)
            else:
                self._post_offer(send, message)
            self._sends[number] = send
            return send.is_eager

    def post_chunk(self, send: Request, slot: int, size: int) -> None:
        """Send a slot, or give it back if `size` is 0 or the send has failed."""
        with self.lock:
            if send.error or not size:
                send.connection.release(slot)
            else:
                send.slots.append(slot)
                send.connection.post(_pack(CHUNK, False, self.rank, send.number, NO_KEY, size, slot))

    def end_chunks(self, send: Request) -> None:
        """The send is done once those so far have been read."""
        with self.lock:
            send.is_written = True
            if not send.slots and not send.error:
                self._retire(send)

    def withdraw(self, request: Request, error: Exception) -> None:
        """End a request with `error`, unless it turns out to have been matched. If data has left, the peer decides."""
        with self.lock:
            if request.is_matched or request.is_done or request.offer or request.if_closed:
                return
            if request.number and (request.is_eager or len(request.slots) > 1):
                request.if_closed = error
                self._post(request.connection, CANCEL, request.number)
            else:
                self.abort(request, error)

    def abort(self, request: Request, error: Exception) -> None:
        """End a request with `error` now. A message that a receive has matched, and not begun, goes to the next one."""
        with self.lock:
            if request.error or request.is_done:
                return
            request.error = error
            if request.is_held:
                del self._sends[request.number]
            elif request.number:
                request.is_written = True
                if not request.if_closed:
                    self._post(request.connection, CANCEL, request.number)
            elif offer := request.offer:
                request.offer = offer.receive = None
                if offer.message or not (offer.is_acknowledged or offer.is_cancelled):
                    self._on_offer(offer, is_again=True)
                elif self._forget(offer):
                    self._answer(offer, CLOSED)
            elif request in (posted := self._receives.get((request.key, request.connection), ())):
                self._take(self._receives, (request.key, request.connection), posted, request)
            self.tell(request)

    def post_receive(self, receive: Request) -> None:
        """Start a receive. If it had a message that was then cancelled, it keeps its turn."""
        with self.lock:
            if self.failure:
                raise self.failure
            if self.returned:
                self.take_back()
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
        connection, inbox, self._is_used = receive.connection, self._inbox, True
        if not connection.is_local and self._channel:
            self._channel.is_used = True
        for _ in self.spins:
            with self.lock:
                if self._offers or self._receives or self.failure or self.returned:
                    break
                try:
                    self._taker = receive
                    if not (inbox and connection.is_local):
                        connection.link.pump()
                    elif size := inbox.pipe.readinto(inbox.buffer):
                        self._dispatch(inbox.buffer, size)
                finally:
                    self._taker = None
                if receive.taken:
                    return receive.taken[2]  # type: ignore[no-any-return]
        return None

    def take_back(self) -> None:
        """Offer the `returned` messages again, in their first order."""
        with self.lock:
            while self.returned:
                if taken := (receive := self.returned.popleft()).taken:
                    receive.taken, offer = None, Offer(taken[0], taken[1], receive.key, taken[2], 0)
                    offer.is_acknowledged = True
                    self._on_offer(offer, is_again=True)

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
            self._forget(offer)

    def spin(self, request: Request) -> bool:
        """Handle packets for a moment, and say whether `request` has news."""
        connection = request.offer.connection if request.offer else request.connection
        for _ in self.spins:
            if request.has_news:
                break
            self.progress(connection)
        return request.has_news

    def sleep(self, request: Request, seconds: float, is_open: bool = True, waited: float = 0.0) -> bool:
        """The same for up to `seconds`, and without using the processor. With `is_open`, signal handlers may run."""
        if self._meter:
            self.spins = range(_BUSY_SPINS if self._meter.is_busy() else _SPINS)
        with self.lock:
            waker = request.waker = self._wakers.pop() if self._wakers else Waker()
        try:
            start = time.monotonic()
            self.progress()
            while not request.has_news and (slept := time.monotonic() - start) < seconds:
                longest = self._channel.longest_sleep(waited + slept) if self._channel else seconds
                with self.lock:
                    readable, writable = self._readable(), self._inbox.congested_pipes() if self._inbox else ()
                waker.sleep(min(seconds - slept, longest), readable, writable, is_open)
                self.progress()
        finally:
            with self.lock:
                request.waker = None
                waker.close() if self.failure else self._wakers.append(waker)
        return request.has_news

    def progress(self, connection: Any = None) -> None:
        """Handle the packets that have come, or at least those of one `connection`."""
        with self.lock:
            self._is_used = True
            if (channel := self._channel) and not (connection and connection.is_local):
                channel.is_used = True
                if connection and connection.link.is_open:
                    connection.link.pump()
                    return
                channel.progress()
            self._read_pipe()

    def drop_group(self, prefix: bytes, error: Exception) -> None:
        """End the requests whose keys start with `prefix`, and turn away such offers."""
        with self.lock:
            self.take_back()
            matched = [offer.receive for offer in self._open_offers.values() if offer.receive]
            for request in [*self._sends.values(), *itertools.chain(*self._receives.values()), *matched]:
                if request.key.startswith(prefix):
                    self.abort(request, error)
            for key in [key for key in self._offers if key.startswith(prefix)]:
                for offer in itertools.chain(*self._offers.pop(key).values()):
                    self._forget(offer)

    def flush(self) -> None:
        """Give the answers that peers on this host are waiting for a moment to leave."""
        deadline = Deadline(_FLUSH_SECONDS)
        wait(lambda: self.progress() or not (self._inbox and self._inbox.congested) or deadline.has_passed())  # type: ignore[func-returns-value]

    def close(self) -> None:
        """End every request, refuse new ones, and release everything."""
        watchdog.unwatch(self._serve)
        self._reporter.sources.discard(self)
        with self.lock:
            self.failure = PeerError("this rank has finalized")
            self.drop_group(b"", self.failure)
            inbox, channel, self._inbox, self._channel = self._inbox, self._channel, None, None
            for connection in self.connections.values():
                connection.close()
            if inbox:
                inbox.close()
            if channel:
                channel.handlers.pop(PACKETS, None)
            while self._wakers:
                self._wakers.pop().close()
            self._sends.clear()
        if channel and channel is not self.membership.channel:
            channel.close()

    def channel(self, key: bytes) -> str:
        """A name for a group and tag that other jobs in the process do not have."""
        return self.membership.name + key.hex()

    def add_to(self, report: RankReport) -> None:
        """What a search for deadlocks must know of this rank's messages."""
        ranks = self.membership.ranks
        with self.lock:
            self.take_back()
            sends = [send for send in self._sends.values() if not send.error]
            for name, addresses in (
                ("send", {(send.key, send.connection) for send in sends}),
                ("recv", self._receives),
            ):
                report.pending += sorted(f"{name} {self.channel(key)} {to and ranks[to.peer]}" for key, to in addresses)
            if any(send.is_matched for send in sends) or any(offer.receive for offer in self._open_offers.values()):
                report.is_blocked = False
            for peer, connection in self.connections.items():
                sent, received = report.acks.get(str(ranks[peer]), (0, 0))
                report.acks[str(ranks[peer])] = [sent + connection.acks_sent, received + connection.acks_received]

    def _serve(self) -> Iterable[int]:
        """On the watchdog. A rank that is busy elsewhere must still empty its pipe, and answer a `CANCEL`."""
        was_used, self._is_used = self._is_used, False
        if (channel := self._channel) and channel is not self.membership.channel:
            channel.serve()
        with self.lock:
            self.take_back()
            # A sender that keeps the pipe full would take the interpreter from the program.
            return () if self._read_pipe() or was_used or not self._inbox else [self._inbox.pipe.fileno()]

    def _readable(self) -> list[int]:
        return [
            *(self._channel.descriptors if self._channel else ()),
            *([self._inbox.pipe.fileno()] if self._inbox else ()),
        ]

    def _read_pipe(self) -> bool:
        if not (inbox := self._inbox):
            return False
        if size := inbox.pipe.readinto(inbox.buffer):
            self._dispatch(inbox.buffer, size)
        if inbox.congested:
            for connection in inbox.congested.copy():
                connection.flush()
        return bool(size)

    def _post_offer(self, send: Request, message: bytes | None) -> None:
        connection, slot, cost = send.connection, NO_SLOT, 0
        room = ROOM_BYTES - connection.cost
        if message and (size := len(message)) <= self._eager_limit:
            if size <= connection.inline_bytes and size + _EAGER_COST <= room:
                connection.post(_pack(OFFER, True, self.rank, send.number, send.key, size, slot) + message)
                cost = size + _EAGER_COST
            elif room >= _SLOT_COST and size <= connection.chunk_bytes and (reserved := connection.reserve()):
                slot, cost = reserved[0], _SLOT_COST
                reserved[1][:size] = message
                connection.post(_pack(OFFER, True, self.rank, send.number, send.key, size, slot))
        if cost:
            send.is_eager = send.is_written = True
        else:
            connection.post(_pack(OFFER, False, self.rank, send.number, send.key, 0, slot))
            cost = _OFFER_COST
            if room < _SLOT_COST:
                send.is_gate = True
                connection.held.setdefault(send.key, collections.deque())
        send.slots, send.cost = [slot], cost
        connection.cost += cost

    def _open_gate(self, gate: Request) -> None:
        """The receiver has taken all that came before the gate, so it has room again."""
        gate.is_gate, held = False, gate.connection.held[gate.key]
        while held:
            if not (send := held.popleft()).error:
                self._post_offer(send, send.held_message)
                send.is_held, send.held_message = False, None
                if send.is_gate:
                    return
        del gate.connection.held[gate.key]

    def _dispatch(self, data: Any, end: int) -> None:
        start = 0
        while start < end:
            kind, flag, peer, number, key, size, slot = _unpack(data, start)
            connection: Any = self.connections.get(peer) or self.connect(peer)
            start += _HEADER_BYTES
            if slot == NO_SLOT:
                payload = data[start : start + size] if size else b""
                start += size
            elif (payload := connection.payload(slot, size)) is None:  # The peer has gone, and its slots with it.
                continue
            if kind == ACK:
                connection.acks_received += 1
                if send := self._sends.get(number):
                    connection.release(send.slots.pop(0))
                    if not send.is_matched:
                        send.is_matched, send.may_go_direct = True, flag
                        if send.is_gate:
                            self._open_gate(send)
                    if send.is_written and not send.slots:
                        self._retire(send)
                    self.tell(send)
            elif kind != OFFER:
                self._on_rare(kind, connection, number, payload)
            elif (
                flag
                and (taker := self._taker)
                and (taker.connection, taker.key) == (connection, key)
                and not self._offers
            ):
                self._taker, taker.taken = None, (connection, number, bytes(payload))
                connection.acks_sent += 1
                connection.post(_pack(ACK, False, self.rank, number, NO_KEY, 0, NO_SLOT))
            else:
                self._on_offer(Offer(connection, number, key, bytes(payload) if flag else None, next(self._numbers)))

    def _on_offer(self, offer: Offer, is_again: bool = False) -> None:
        receives, key, connection = self._receives, offer.key, offer.connection
        posted, from_any = receives.get(address := (key, connection)), receives.get((key, None))
        if from_any and not (posted and posted[0].posted < from_any[0].posted):
            address, posted = (key, None), from_any  # type: ignore[assignment]
        if posted:
            self._match(self._take(receives, address, posted), offer)
            return
        queued = self._offers.setdefault(key, {}).setdefault(connection, collections.deque())
        bisect.insort(queued, offer, key=operator.attrgetter("number")) if is_again else queued.append(offer)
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
                rank = self.membership.ranks[connection.peer]
                send.error = send.error or send.if_closed or PeerError(f"rank {rank} broke off its recv", ranks=[rank])
                self._retire(send)
                self.tell(send)
        elif (offer := self._open_offers.get((connection, number))) is not None:
            if kind == CHUNK:
                offer.chunks.append(payload)
            else:
                offer.is_cancelled = True
                self._forget(offer)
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

    def _forget(self, offer: Offer) -> bool:
        """Says whether the offer was still open."""
        offer.connection.drop_chunks(offer.number)
        return self._open_offers.pop((offer.connection, offer.number), None) is not None

    def _retire(self, send: Request) -> None:
        del self._sends[send.number]
        send.connection.cost -= send.cost
        while send.slots:
            send.connection.release(send.slots.pop())
        send.is_done = True
        if send.is_gate:
            self._open_gate(send)

    def _answer(self, offer: Offer, kind: int, flag: bool = False) -> None:
        offer.connection.acks_sent += 1
        offer.connection.post(_pack(kind, flag, self.rank, offer.number, NO_KEY, 0, NO_SLOT))

    def _post(self, connection: Connection, kind: int, number: int) -> None:
        connection.post(_pack(kind, False, self.rank, number, NO_KEY, 0, NO_SLOT))

    @staticmethod
    def _take(queues: dict[Any, Any], key: object, queue: Any, item: object = None) -> Any:
        """Remove the first item of one of `queues`, or the given one. A queue that is empty is not kept."""
        taken = queue.popleft() if item is None else queue.remove(item)
        if not queue:
            del queues[key]
        return taken

    @staticmethod
    def tell(request: Any) -> None:
        """Wake whoever waits for a request."""
        had_news, request.has_news = request.has_news, True
        if waker := request.waker:
            waker.wake()
        elif request.on_news and not had_news:
            request.on_news(request)
