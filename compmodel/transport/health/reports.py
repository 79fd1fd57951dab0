"""What a rank says when it is asked where it is, and how that is shown."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from compmodel.reporting import name_ranks
from compmodel.transport.health.activity import WaitReport

_MOST_HOSTS = 3


@dataclass
class RankReport:
    """One rank's answer, or what is known of one that gave none."""

    rank: int
    host: str
    pid: int | None = None
    silence: str | None = None
    """Why it gave no answer."""
    last_call: str = ""
    idle_seconds: float = 0.0
    waits: list[WaitReport] = field(default_factory=list)

    stacks: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each thread's name and frames."""
    neighbours: list[dict[str, Any]] = field(default_factory=list)
    """Reports for the ranks on its host that cannot answer."""

    issued: dict[str, int] = field(default_factory=dict)
    """How many collectives it has made on each group."""
    pending: list[str] = field(default_factory=list)
    """Its sends and receives that have not been matched."""
    acks: dict[str, list[int]] = field(default_factory=dict)
    """For each peer, the acknowledgements that it has sent and received."""
    is_blocked: bool = False
    """Whether its main thread waits, and no message is on the move."""
    is_in_doubt: bool = False
    """Whether another thread, a future's callback or a signal handler could still make a call."""

    def __post_init__(self) -> None:
        self.waits = [WaitReport(*wait) for wait in self.waits]  # JSON has made them lists.


def describe(reports: Iterable[RankReport]) -> str:
    """A paragraph for each set of ranks that are in the same place."""
    alike: dict[str, list[RankReport]] = {}
    for report in sorted(reports, key=lambda report: report.rank):
        calls = [(wait.name, wait.site) for wait in report.waits] or report.last_call
        alike.setdefault(repr((report.silence, calls, report.stacks)), []).append(report)
    lines = []
    for group in alike.values():
        hosts = list(dict.fromkeys(report.host for report in group))
        where = ", ".join(hosts) if len(hosts) <= _MOST_HOSTS else f"{len(hosts)} hosts"
        lines.append(f"  {name_ranks(report.rank for report in group)}   {_state(group)}, on {where}")
        if group[0].last_call and not group[0].waits:
            lines.append(f"    last call: {group[0].last_call}")
        for index, (thread, frames) in enumerate(group[0].stacks):
            lines += [f"    {thread}:"] * bool(index) + [f"      {frame}" for frame in frames]
    # Names of files and threads are the program's, and must not steer a terminal.
    return "\n".join(line if line.isprintable() else line.encode("unicode_escape").decode() for line in lines)


def _state(group: list[RankReport]) -> str:
    if group[0].silence:
        return group[0].silence
    if not group[0].waits:
        return f"not in a call for {min(report.idle_seconds for report in group):.0f} s"
    seconds = min(wait.seconds for report in group for wait in report.waits)
    return f"in {' and '.join(dict.fromkeys(wait.name for wait in group[0].waits))} for {seconds:.0f} s"
