"""The peer monitor: it decides when a wait must end, and names the ranks that are the cause."""

import collections
import time
from collections.abc import Mapping, Sequence

import psutil

from compmodel.errors import CollectiveTimeout, DeadlockError, Error, PeerError, RanksError
from compmodel.reporting import name_ranks
from compmodel.transport.health.activity import Line
from compmodel.transport.health.reporter import Reporter
from compmodel.transport.health.status import Link, RankStatus, State
from compmodel.transport.procfs import is_alive
from compmodel.waiting import Deadline, wait
from compmodel.wire.garbage import end_pause

# A rank may exit just after its last call, while another is still completing that call.
_DEATH_GRACE_SECONDS = 0.5
# Looking at the processes is most of what a waiting rank costs.
_LOOK_SECONDS = 0.25
_RECENT_CALLS = 512
# The first member often takes the store with it, so it gives the others this long to leave their last words.
_PARTING_SECONDS = 1.0

_ERRORS: dict[State, type[RanksError]] = {State.TIMED_OUT: CollectiveTimeout, State.DEADLOCKED: DeadlockError}

Statuses = Mapping[int, RankStatus]


class PeerMonitor:
    """Watches a group's members over all its links. Peers are positions in the group; errors give global ranks."""

    def __init__(self, ranks: Sequence[int], rank: int, reporter: Reporter) -> None:
        self.ranks, self.rank, self.reporter = ranks, rank, reporter
        self.peers = [peer for peer in range(len(ranks)) if peer != rank]
        self.links: list[Link] = []
        self.failure: BaseException | None = None
        """Why this rank has left the group, once it has."""
        self.history: collections.deque[Line] = collections.deque(maxlen=_RECENT_CALLS)
        """The group's recent calls, the current one last."""
        self._processes: dict[int, psutil.Process] = {}
        self._looked_at, self._last_word = 0.0, ""
        self._dead_since: dict[int, float] = {}

    def abandon(self, error: BaseException) -> None:
        """Give up for good, and tell the peers why. A wait on another thread ends with `error`."""
        if self.failure is None:
            self.failure = error
            state = next((state for state, kind in _ERRORS.items() if type(error) is kind), State.GAVE_UP)
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__} in the middle of a call"
            blamed = error.ranks if isinstance(error, RanksError) else ()
            for link in self.links:
                link.post(RankStatus(link.step - 1, state, f"gave up: {cause}", blamed))
        for link in self.links:
            link.interrupt()

    def close(self, traceback: str | None = None) -> None:
        """Leave the group without waiting, with the `traceback` that ends this rank, if one does."""
        if self.failure is None:
            self.failure = PeerError("this rank has finalized")
            ending = (State.RAISED, f"raised:\n{traceback}") if traceback else (State.FINISHED, self._last_word)
            for link in self.links:
                link.post(RankStatus(link.step, *ending))
        while self.links:
            self.links.pop().close()

    def part(self, word: str) -> dict[int, str]:
        """Tell the peers that this rank has finished, with a last `word`. Returns theirs so far, by global rank."""
        words: dict[int, str] = {}

        def have_all_spoken() -> bool:
            found = [link.statuses(is_urgent=True) for link in self.links]
            left = {p: s for statuses in found for p, s in (statuses or {}).items() if s.state != State.WAITING}
            words.update({self.ranks[p]: s.reason for p, s in left.items() if s.state == State.FINISHED and s.reason})
            return set(left).issuperset(self.peers) or all(statuses is None for statuses in found)

        if self.failure is None:
            self._last_word, deadline = word, Deadline(_PARTING_SECONDS)
            for link in self.links:
                link.post(RankStatus(link.step, State.FINISHED, word))
            wait(lambda: have_all_spoken() or self.rank or deadline.has_passed(), pause=0.005)
        return words

    def watch(self, peer: int, pid: int) -> None:
        """Follow a peer that is a process on this host."""
        try:
            self._processes[peer] = psutil.Process(pid)
        except psutil.NoSuchProcess:
            self._dead_since[peer] = time.monotonic()

    def dead(self, grace: float = _DEATH_GRACE_SECONDS) -> list[int]:
        """The peers that have been seen gone for `grace` seconds."""
        now = time.monotonic()
        if now - self._looked_at >= min(grace, _LOOK_SECONDS):
            self._looked_at = now
            for peer, process in self._processes.items():
                if not is_alive(process):
                    self._dead_since.setdefault(peer, now)
        return [peer for peer, since in self._dead_since.copy().items() if now - since >= grace]

    def check(self, link: Link, deadline: Deadline, site: str) -> Error | None:
        """The error that should end a wait now, if any. A long one is logged with the user's line, `site`."""
        end_pause()
        step, dead, has_passed, should_warn = link.step, self.dead(), deadline.has_passed(), deadline.should_warn()
        statuses = link.statuses(is_urgent=bool(dead) or has_passed or should_warn)
        if error := self.diagnose(step, statuses or {}, dead):
            return error
        if has_passed:
            late, name = self.late(step, statuses)
            return CollectiveTimeout(
                f"{name} did not arrive within {deadline.timeout:g} s. If it is only slow, raise the timeout."
                + self._whereabouts(late),
                ranks=late,
            )
        if should_warn:
            late, name = self.late(step, statuses)
            deadline.warn(self.ranks[self.rank], site, name, lambda: self._whereabouts(late))
        return None

    def diagnose(self, step: int, statuses: Statuses, dead: Sequence[int]) -> Error | None:
        """Why `step` can never complete, if it cannot. A death comes first, as it may be what made others leave."""
        left = {peer: s for peer, s in statuses.items() if s.state != State.WAITING and peer != self.rank}
        if died := [self.ranks[peer] for peer in dead if peer not in left]:
            return PeerError(f"{name_ranks(died)} died, or has exited. Its own output may say why.", ranks=died)
        missing = {self.ranks[peer]: status for peer, status in left.items() if status.step < step}
        if finished := [rank for rank, status in missing.items() if status.state == State.FINISHED]:
            return PeerError(
                f"{name_ranks(finished)} had already finished. Every rank must make the same number of calls. "
                "Does one have fewer batches?",
                ranks=finished,
            )
        for rank, status in sorted(missing.items(), key=lambda item: item[1].state):
            kind = _ERRORS.get(State(status.state), PeerError)
            return kind(f"rank {rank} {status.reason}", ranks=status.blamed or [rank])
        return None

    def late(self, step: int, statuses: Statuses | None) -> tuple[list[int], str]:
        """The global ranks that have not reached `step`, and their name. If the statuses do not tell, all the peers."""
        known = statuses or {}
        late = [p for p in self.peers if p not in known or (known[p].step < step and known[p].state == State.WAITING)]
        is_certain = (statuses is not None and late) or len(self.peers) == 1
        ranks = [self.ranks[peer] for peer in late or self.peers]
        return ranks, name_ranks(ranks) if is_certain else f"one of {name_ranks(ranks)}"

    def _whereabouts(self, late: list[int]) -> str:
        before = self.history[-2] if len(self.history) > 1 else None
        shared = f"{before.name}, which rank {self.ranks[self.rank]} made at {before.site}" if before else ""
        return self.reporter.whereabouts(late, shared)
