"""`stats`: which rank keeps the others waiting, and what each line's calls cost."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from compmodel.api import GroupLike, Timeout, all_gather, group_of
from compmodel.collectives.call import Communicator, lateness
from compmodel.reporting import table
from compmodel.torch_private import never_compiled

_SHOWN_LINES, _SHOWN_RANKS = 20, 8


class LineStats(NamedTuple):
    """The calls of one kind from one line."""

    line: str
    call: str
    calls: int
    """The most that any rank has made."""
    bytes: int
    """What all ranks have sent."""
    waited: float
    """The most seconds for which any rank has waited in them."""


@dataclass(frozen=True)
class Stats:
    """What `cm.stats` returns. Print it."""

    delay_by_rank: dict[int, float]
    """For each global rank, the seconds for which it has kept others waiting in collectives."""
    lines: list[LineStats]
    """The longest wait first."""

    def __str__(self) -> str:
        slowest = sorted(self.delay_by_rank.items(), key=lambda item: -item[1])[:_SHOWN_RANKS]
        delays = table([(f"rank {rank}", f"{seconds:.2f} s") for rank, seconds in slowest])
        rows = [
            (e.line, e.call, f"{e.calls:,}", f"{e.bytes:,}", f"{e.waited:.2f} s") for e in self.lines[:_SHOWN_LINES]
        ]
        verdict = (
            f"rank {slowest[0][0]} has kept the others waiting longest" if slowest[0][1] else "no rank has been late"
        )
        return f"{verdict}\n{delays}\n{table([('line', 'call', 'calls', 'bytes', 'waited'), *rows])}"


@never_compiled
def stats(*, group: GroupLike = None, timeout: Timeout = None) -> Stats:
    """What the members' calls have cost since they joined the job, on any group. It is a collective."""
    members = group_of(group, timeout)
    if not members.comm:
        members.refuse()
    activity, own = members.comm.activity, dict[tuple[str, str], Any]()
    for line in list(activity.lines.values()):
        calls, nbytes, waited = own.get((line.site, line.name), (0, 0, 0.0))
        own[line.site, line.name] = calls + line.calls, nbytes + line.nbytes, waited + line.waited
    # A rank learns how late it was in the group's next round, which has not come for the last.
    sources = members.comm.monitor.reporter.sources.copy()
    last_waits = {comm.name: comm.last_wait for comm in sources if isinstance(comm, Communicator)}
    everyone = all_gather((activity.delay, last_waits, own), group=members, tag="stats", timeout=timeout)

    longest: dict[str, int] = {}
    lines: dict[tuple[str, str], LineStats] = {}
    for _, waits, theirs in everyone:
        for name, wait in waits.items():
            longest[name] = max(wait, longest.get(name, 0))
        for key, (calls, nbytes, waited) in theirs.items():
            was = lines.get(key) or LineStats(*key, 0, 0, 0.0)
            lines[key] = LineStats(*key, max(was.calls, calls), was.bytes + nbytes, max(was.waited, waited))
    delays = {
        rank: delay + sum(lateness(longest[name], wait) for name, wait in waits.items())
        for rank, (delay, waits, _) in zip(members.ranks, everyone, strict=True)
    }
    return Stats(delays, sorted(lines.values(), key=lambda line: -line.waited))
