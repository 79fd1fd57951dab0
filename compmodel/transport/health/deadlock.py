"""Finds the ranks that wait only for each other. Whatever is in doubt counts as able to go on."""

from collections.abc import Collection, Mapping, Sequence

from compmodel.reporting import name_ranks, rank_table
from compmodel.transport.health.activity import FOREIGN, WaitReport
from compmodel.transport.health.reports import RankReport

# A call whose own timeout is this near is left to it: the program may be polling.
SOON_SECONDS = 15.0
_TOGETHER_SECONDS = 2.0

Reports = Mapping[int, RankReport]


def find_stuck(reports: Reports, everyone: Sequence[int], despite_doubt: bool) -> set[int]:
    """The ranks that no other rank can release. With `despite_doubt`, unless something else of theirs does."""
    stuck = {
        rank
        for rank, report in reports.items()
        if report.waits
        and report.is_blocked
        and (despite_doubt or not report.is_in_doubt)
        and all(_seconds_left(wait) > SOON_SECONDS for wait in report.waits)
    }
    while True:
        cache: dict[tuple[str, int], list[int]] = {}
        freed = {
            r for r in stuck if not all(_blockers(r, w, reports, everyone, stuck, cache) for w in reports[r].waits)
        }
        if not freed:
            return stuck
        stuck -= freed


def is_unchanged(earlier: RankReport, later: RankReport) -> bool:
    """Whether a rank has stood still between two surveys. The reports of all that have were true at one moment."""

    def state(report: RankReport) -> object:
        return [wait.seen_at for wait in report.waits], report.issued, report.pending, report.acks

    return state(earlier) == state(later)


def choose_victims(reports: Reports, stuck: Collection[int]) -> dict[int, list[float]]:
    """The calls that are to raise. If some have their own timeouts, the first to end may yet release the others."""
    first = min(_seconds_left(wait) for rank in stuck for wait in reports[rank].waits)
    chosen = {
        rank: [wait.seen_at for wait in reports[rank].waits if _seconds_left(wait) <= first + _TOGETHER_SECONDS]
        for rank in stuck
    }
    return {rank: waits for rank, waits in chosen.items() if waits}


def explain(reports: Reports, everyone: Sequence[int], stuck: Collection[int]) -> str:
    """Each rank's call and line, and whom it waits for."""
    rows: dict[int, tuple[str, ...]] = {}
    cache: dict[tuple[str, int], list[int]] = {}
    for rank in sorted(stuck):
        waits = reports[rank].waits
        blockers = {other for wait in waits for other in _blockers(rank, wait, reports, everyone, stuck, cache)}
        texts, sites = ", ".join(wait.text for wait in waits), ", ".join(wait.site for wait in waits)
        rows[rank] = texts, sites, f"waits for {name_ranks(blockers)}"
    return f"{name_ranks(stuck)} wait for each other\n{rank_table(rows)}"


def _seconds_left(wait: WaitReport) -> float:
    return float("inf") if wait.timeout is None else wait.timeout - wait.seconds


def _blockers(
    rank: int,
    wait: WaitReport,
    reports: Reports,
    everyone: Sequence[int],
    stuck: Collection[int],
    cache: dict[tuple[str, int], list[int]],
) -> list[int]:
    """The stuck ranks because of which a wait cannot end. There are none if it can."""
    ranks = everyone if wait.ranks is None else wait.ranks
    if wait.number == FOREIGN:
        return [r for r in ranks if r in stuck and all(other.number != FOREIGN for other in reports[r].waits)]
    if wait.number:
        if (key := (wait.channel, wait.number)) not in cache:
            cache[key] = [r for r in ranks if r in stuck and reports[r].issued.get(wait.channel, key[1]) < wait.number]
        return cache[key]
    peers = [peer for peer in ranks if peer != rank]
    if wait.name == "send":
        matches = {f"recv {wait.channel} {rank}", f"recv {wait.channel} None"}
    else:
        matches = {f"send {wait.channel} {rank}"}
    for peer in peers:
        if peer not in stuck or not matches.isdisjoint(reports[peer].pending):
            return []
        if reports[peer].acks.get(str(rank), [0, 0]) != reports[rank].acks.get(str(peer), [0, 0])[::-1]:
            return []  # An acknowledgement is on its way.
    return peers
