"""The peer monitor: it decides when a wait on a group must end, and names the ranks that are the cause."""

import collections
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from compmodel.errors import CollectiveTimeout, DeadlockError, Error, PeerError, RanksError
from compmodel.reporting import name_ranks
from compmodel.transport import interrupts
from compmodel.transport.channel.base import FIRST_GROUP, neighbours
from compmodel.transport.health.activity import Line
from compmodel.transport.health.membership import Departure, Membership, State
from compmodel.transport.health.reporter import ANSWER_SECONDS, Reporter
from compmodel.waiting import Deadline
from compmodel.wire.garbage import end_pause

# A rank may go just after its last call or message, while another is still completing that.
GRACE_SECONDS = 0.5
_RECENT_CALLS = 512
_REASON_START, _REASON_END = 500, 2000
# Only so many of a group's first ranks ask the others who is late. The rest wait to be told.
_ASKERS = 8
_ERRORS: dict[int, type[RanksError]] = {State.TIMED_OUT: CollectiveTimeout, State.DEADLOCKED: DeadlockError}


class CallInfo(Protocol):
    """What a transport knows of the call that it serves."""

    timeout: float
    line: Line


class PeerMonitor:
    """One rank's side of group `number` of a job. `rank` is its position in the group; errors give global ranks."""

    def __init__(
        self, membership: Membership, reporter: Reporter, ranks: Sequence[int], rank: int, number: int
    ) -> None:
        self.membership, self.reporter, self.ranks, self.rank, self.number = membership, reporter, ranks, rank, number
        self.peers = [peer for peer in range(len(ranks)) if peer != rank]
        self.places = [membership.positions[member] for member in ranks]
        self.left: dict[int, Departure] = {}
        """By position in the job."""
        self.failure: BaseException | None = None
        """Why this rank has left the group, once it has."""
        self.call_number = 0
        """Of the collective in progress, or else of the last one."""
        self.history: collections.deque[Line] = collections.deque(maxlen=_RECENT_CALLS)
        """The group's recent calls, the current one last."""
        self.interrupt: Callable[[], object] = lambda: None
        """Ends a wait that cannot see the failure by itself."""
        self._neighbours = {self.places[peer] for peer in neighbours(rank, len(ranks))}
        membership.groups[number] = self
        if membership.channel:
            membership.channel.group_lanes.add(FIRST_GROUP + number)

    @property
    def name(self) -> str:
        """The same on all members, and on no other group."""
        return f"{self.membership.name}/{self.number}"

    def follow(self) -> None:
        """Before the group's first call: make the links along which its news passes."""
        self.membership.follow(self._neighbours)

    def abandon(self, error: BaseException) -> None:
        """Give up for good, and tell the peers why. A wait on another thread ends with `error`."""
        state = next((state for state, kind in _ERRORS.items() if type(error) is kind), State.GAVE_UP)
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__} in the middle of a call"
        blamed = error.ranks if isinstance(error, RanksError) else ()
        self._leave(error, Departure(state, self.call_number - 1, _shortened(f"gave up: {cause}"), blamed))
        self.interrupt()

    def close(self, traceback: str | None = None) -> None:
        """Leave the group without waiting, with the `traceback` that ends this rank, if one does."""
        state, reason = (State.RAISED, _shortened(f"raised:\n{traceback}")) if traceback else (State.FINISHED, "")
        self._leave(ended := PeerError("this rank has finalized"), Departure(state, self.call_number, reason))
        self.failure = ended  # An earlier one's traceback holds its call's value.
        self.membership.groups.pop(self.number, None)

    def part(self, word: str) -> dict[int, str]:
        """Finish, with a last `word` for the neighbours. Returns those of the finished members, by global rank."""
        self._leave(PeerError("this rank has finalized"), Departure(State.FINISHED, self.call_number, word))
        # A link keeps its order. So a neighbour that answers has this word by then, or its own has come first.
        job = self.membership
        self.reporter.ask(job, [job.ranks[peer] for peer in self._neighbours if peer not in self.left])
        finished = {peer: how for peer, how in self.left.copy().items() if how.state == State.FINISHED}
        return {job.ranks[peer]: how.reason for peer, how in finished.items() if how.reason}

    def check(self, call: CallInfo, deadline: Deadline) -> BaseException | None:
        """The error that should end a wait now, if any. A long wait is logged."""
        end_pause()
        if error := self.failure or self.diagnose():
            return error
        # Each further rank gives those before it the time to ask, and to pass on their verdict.
        turn = 2 * ANSWER_SECONDS * int(math.log(self.rank + 0.5, _ASKERS)) if self.rank >= _ASKERS else 0
        if deadline.has_passed() and deadline.waited > deadline.timeout + turn:
            late, name = self._late(asks=True)
            return self.diagnose() or CollectiveTimeout(
                f"{name} did not arrive within {deadline.timeout:g} s. If it is only slow, raise the timeout."
                + self._whereabouts(late),
                ranks=late,
            )
        if deadline.should_warn():
            late, name = self._late(asks=not turn)
            deadline.warn(self.ranks[self.rank], call.line.site, name, str if turn else lambda: self._whereabouts(late))
        return None

    def diagnose(self, suspects: Collection[int] = (), grace: float = GRACE_SECONDS) -> Error | None:
        """Why the collective in progress can never complete, if it cannot. `suspects` are positions in the job."""
        gone = {peer: how for peer, how in self.left.copy().items() if how.completed < self.call_number}
        lost = {peer: Departure(State.EXITED) for peer in suspects} | self.membership.lost
        # A peer that has exited may have done its part. If it were a neighbour, it would have said so.
        blamable, since = (
            {*(self._neighbours if self.call_number else ()), *suspects},
            time.monotonic() - (0 if gone else grace),
        )
        for peer, how in lost.items():
            is_due = how.heard_at <= since and (how.state != State.EXITED or peer in blamable)
            if is_due and peer not in self.left and peer in self.places:
                gone[peer] = how
        return self.explain(gone) if gone else None

    def departure(self, peer: int) -> Departure | None:
        """How a peer has gone, once its last packets have had the time to arrive."""
        how = self.left.get(peer) or self.membership.lost.get(peer)
        return how if how and time.monotonic() - how.heard_at >= GRACE_SECONDS else None

    def explain(self, gone: dict[int, Departure]) -> RanksError:
        """The error for the likeliest cause among the peers that have gone."""
        first, how = min(gone.items(), key=lambda item: item[1].state)
        ranks = [self.membership.ranks[peer] for peer, other in gone.items() if other.state == how.state]
        match how.state:
            case State.DIED | State.EXITED:
                text = "died, or has exited. Its own output may say why."
            case State.SILENT:
                text = f"went silent. Its host, {self.membership.hosts[first]!r}, is down or cannot be reached."
            case State.FINISHED:
                text = (
                    "had already finished. Every rank must make the same number of calls. Does one have fewer batches?"
                )
            case state:
                return _ERRORS.get(state, PeerError)(f"rank {ranks[0]} {how.reason}", ranks=how.blamed or ranks[:1])
        return PeerError(f"{name_ranks(ranks)} {text}", ranks=ranks)

    def name_any(self) -> tuple[list[int], str]:
        """All the other ranks, and their name, where it is not known which is the cause."""
        ranks = [self.ranks[peer] for peer in self.peers]
        return ranks, name_ranks(ranks) if len(ranks) == 1 else f"one of {name_ranks(ranks)}"

    def _leave(self, error: BaseException, departure: Departure) -> None:
        with interrupts.held():
            if self.failure is None:
                self.failure = error
                self.membership.leave(self.number, departure)
            if channel := self.membership.channel:
                channel.close_lane(FIRST_GROUP + self.number)

    def _late(self, asks: bool) -> tuple[list[int], str]:
        """The global ranks that have not reached the call, and their name. One that cannot answer is among them."""
        ranks, name = self.name_any()
        if asks and len(ranks) > 1 and self.membership.channel:
            present = [rank for rank in ranks if not self.departure(self.membership.positions[rank])]
            reports = self.reporter.ask(self.membership, present)
            number = self.call_number
            if late := [r for r in present if r not in reports or reports[r].issued.get(self.name, 0) < number]:
                return late, name_ranks(late)
        return ranks, name

    def _whereabouts(self, late: list[int]) -> str:
        before = self.history[-2] if len(self.history) > 1 else None
        shared = f"{before.name}, which rank {self.ranks[self.rank]} made at {before.site}" if before else ""
        return self.reporter.whereabouts(self.membership, late, shared)


def _shortened(reason: str) -> str:
    """A long reason loses its middle, since a traceback says most at its end."""
    start, rest = reason[:_REASON_START], reason[_REASON_START:]
    return start + (rest if len(rest) <= _REASON_END else f"\n...\n{rest[-_REASON_END:]}")
