"""Who is in a job: it hears of a loss by any path, tells all the others, and passes on who has left each group.

| Letter | Means | Goes to |
|---|---|---|
| `lost` | These peers have died, or their host is silent. | every link. Whoever had not heard passes it on. |
| `left` | A member has left a group, and why. | the linked members. The first failure is passed on. |
| `goodbye` | The link is about to close, and that is no death. | every link |

A new link opens with all the losses so far, and with the groups that this rank has lately left.
"""

import collections
import contextlib
import enum
import json
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import psutil

from compmodel import limits
from compmodel.transport import interrupts
from compmodel.transport.channel.base import Channel
from compmodel.transport.channel.link import Link
from compmodel.transport.channel.sockets import SocketChannel
from compmodel.transport.health import watchdog
from compmodel.transport.procfs import Handle, is_alive

_RECENT_GROUPS = 256


class State(enum.IntEnum):
    """Why a rank has gone. The least is the likeliest cause of the rest."""

    DIED, SILENT, FINISHED, RAISED, DEADLOCKED, GAVE_UP, TIMED_OUT = range(7)
    EXITED = 7
    """It no longer answers, and may well have finished."""


class Departure(NamedTuple):
    """Of a member, from a group or from the job."""

    state: int
    completed: int = -1
    """The number of its last collective on the group."""
    reason: str = ""
    blamed: Sequence[int] = ()
    """The global ranks that made it give up, if others did."""
    heard_at: float = 0.0


class Members(Protocol):
    """A group, as the membership sees it."""

    places: list[int]
    """The members' positions in the job."""
    left: dict[int, Departure]


class Membership:
    """One rank's view of one job. Peers are positions in it, and `ranks` are their global ranks."""

    def __init__(
        self, ranks: Sequence[int], position: int, on_letter: Callable[["Membership", int, Any], None]
    ) -> None:
        self.ranks, self.position = ranks, position
        self.positions = {rank: position for position, rank in enumerate(ranks)}
        self.name = ""
        """The same on all its ranks, and on no other job."""
        self.hosts: Sequence[str] = ()
        self.addresses: Sequence[object] = range(len(ranks))
        """Equal for the peers that fall silent together."""
        self.pages: dict[int, Handle] = {}
        """By global rank, for the ranks whose pages this one can open."""
        self.channel: Channel | None = None
        self.silence_timeout = limits.SILENCE_TIMEOUT
        self.why_frames: str | None = None
        """Why its groups' rounds do not use the channel, if they do not."""
        self.lost: dict[int, Departure] = {}
        self.groups: dict[int, Members] = {}
        """By their numbers."""
        self._on_letter, self._processes = on_letter, dict[int, psutil.Process]()
        self._own_departures: collections.deque[dict[str, Any]] = collections.deque(maxlen=_RECENT_GROUPS)

    def open(self) -> None:
        """Start to serve the `channel`."""
        watchdog.watch(self._poll)

    def set_silence_timeout(self, seconds: float) -> None:
        """For the links that are open too."""
        self.silence_timeout = seconds
        if isinstance(self.channel, SocketChannel):
            with interrupts.held():
                self.channel.set_silence_timeout(seconds)

    def follow_processes(self, pids: dict[int, int]) -> None:
        """Look at the peers on this host now and then. Only a job with no connections to close needs that."""
        for peer, pid in pids.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes[peer] = psutil.Process(pid)

    def follow(self, peers: Iterable[int]) -> None:
        """Make sure to hear when these leave."""
        for peer in peers if (channel := self.channel) else ():
            if channel and peer not in channel.links:
                channel.post_letter(peer, b"")

    def post(self, peers: Iterable[int], letter: dict[str, Any]) -> None:
        """Send without waiting. A letter to this rank itself is acted on at once."""
        data = json.dumps(letter).encode()
        for peer in peers:
            if peer == self.position:
                self._on_letter(self, peer, json.loads(data))
            elif channel := self.channel:
                channel.post_letter(peer, data)

    def leave(self, number: int, departure: Departure) -> None:
        """Tell the members of a group that this rank has left it."""
        self._own_departures.append(letter := {"left": number, "peer": self.position, "how": departure[:-1]})
        self.post(self._linked(self.groups[number].places), letter)

    def close(self) -> None:
        """Leave the job."""
        watchdog.unwatch(self._poll)
        if channel := self.channel:
            self.post(self._linked(), {"goodbye": True})
            with interrupts.held():
                channel.close()
        self.channel = None

    def _linked(self, among: Iterable[int] | None = None) -> list[int]:
        links = self.channel.links.copy() if self.channel else {}
        return [peer for peer in (links if among is None else among) if peer in links and peer not in self.lost]

    def _poll(self) -> Iterable[int]:
        if dead := [peer for peer, process in self._processes.copy().items() if not is_alive(process)]:
            self._lose(dead, State.DIED)
        if not (channel := self.channel):
            return ()
        descriptors = channel.serve()
        with contextlib.suppress(IndexError):  # That ends the loop, also when another thread closes the channel.
            while True:
                self._hear(*channel.letters.popleft())
        return descriptors

    def _hear(self, link: Link, letter: Any) -> None:
        peer = link.peer
        if letter is None:
            losses = [{"lost": [p], "state": d.state} for p, d in self.lost.copy().items() if d.state != State.EXITED]
            self.post([peer], {"so far": [*losses, *self._own_departures.copy()]})
        elif isinstance(letter, TimeoutError) and peer not in self.lost:
            address = self.addresses[peer]
            is_mine = address == self.addresses[self.position]
            self._lose([peer] if is_mine else [p for p, a in enumerate(self.addresses) if a == address], State.SILENT)
        elif isinstance(letter, OSError):
            if peer not in self.lost:  # One that never spoke may have left before it knew of the link.
                self._lose([peer], State.DIED if link.has_spoken else State.EXITED)
        elif letter:
            self._read(peer, json.loads(bytes(letter)))

    def _read(self, sender: int, letter: dict[str, Any]) -> None:
        match letter:
            case {"so far": letters}:
                for each in letters:
                    self._read(sender, each)
            case {"goodbye": _}:
                self._processes.pop(sender, None)
                self._lose([sender], State.EXITED)
            case {"lost": peers, "state": state}:
                self._lose(peers, state)
            case {"left": number, "peer": peer, "how": how}:
                if (group := self.groups.get(number)) and peer not in group.left and peer != self.position:
                    is_first_failure = all(other.state == State.FINISHED for other in group.left.values())
                    group.left[peer] = Departure(*how)._replace(heard_at=time.monotonic())
                    if is_first_failure and group.left[peer].state != State.FINISHED:
                        self.post([p for p in self._linked(group.places) if p not in (sender, peer)], letter)
            case _:
                self._on_letter(self, sender, letter)

    def _lose(self, peers: Iterable[int], state: int) -> None:
        news = [
            p
            for p in peers
            if p != self.position and (p not in self.lost or self.lost[p].state == State.EXITED != state)
        ]
        for peer in news:
            self.lost[peer] = Departure(state, heard_at=time.monotonic())
            self._processes.pop(peer, None)
        if news and state != State.EXITED:
            self.post(self._linked(), {"lost": news, "state": state})
