"""Works out the error of a call: from what the ranks report after a disagreement, or from a signal handler's."""

import collections
import traceback
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from compmodel.errors import Error, MismatchError, UnsupportedValueError
from compmodel.reporting import name_ranks, rank_table
from compmodel.tree.pairing import Disagreement

_SAME_CALLS = "Every rank must make the same calls in the same order. Is one of them under `if rank == 0`?"
_SAME_BACKWARD = (
    "Every rank must run the backward pass of a collective. A rank whose loss does not use the result can join it with "
    "cm.Tape. If no gradient is to flow, pass a detach()."
)


class Report(NamedTuple):
    """What one rank tells the others of its call."""

    call: str
    key: str
    site: str
    unsendable: str | None = None
    bad_argument: str | None = None


def error_from(reports: dict[int, Report], number: int) -> Error | None:
    """The error for call `number`, or `None` if the ranks made the same call and none of them failed."""
    calls = rank_table({rank: (report.call, report.site) for rank, report in reports.items()})
    if culprits := [rank for rank, report in reports.items() if report.bad_argument]:
        return MismatchError(
            f"rank {culprits[0]} passed a bad argument to collective {number}\n{calls}\n"
            f"On rank {culprits[0]}: {reports[culprits[0]].bad_argument}",
            ranks=culprits,
        )
    if len({report.key for report in reports.values()}) > 1:
        is_backward = any("tag='backward of collective" in report.call for report in reports.values())
        return MismatchError(
            f"ranks disagree on collective {number}\n{calls}\n{_SAME_BACKWARD if is_backward else _SAME_CALLS}",
            ranks=_outliers({rank: report.key for rank, report in reports.items()}),
        )
    for report in reports.values():
        if report.unsendable:
            senders = name_ranks(rank for rank, other in reports.items() if other.unsendable == report.unsendable)
            return UnsupportedValueError(f"{senders}, in {report.call} at {report.site}: {report.unsendable}")
    return None


def error_from_values(reports: dict[int, Report], number: int, disagreement: Disagreement) -> MismatchError:
    """The error for values that do not fit together."""
    call = next(iter(reports.values())).call
    found = rank_table({rank: (what, reports[rank].site) for rank, what in disagreement.found.items()})
    return MismatchError(
        f"ranks disagree on {disagreement.where} in collective {number}, {call}\n{found}\n{disagreement.remedy}",
        ranks=_outliers(disagreement.found),
    )


def where_lines_parted(histories: Mapping[int, Sequence[str]], number: int) -> str:
    """The first recent call at which a rank was on a line that another reaches at some other call.

    Each rank's history ends with call `number`. The result is to be added to an error.
    Lines that are each rank's own, as in the two branches of `if rank == src`, are no sign of a call too many.
    """
    length = min(map(len, histories.values())) - 1
    sites = {rank: tuple(history[-length - 1 :]) for rank, history in histories.items()}
    paths = set(sites.values())
    reached = [(path, set(path)) for path in paths]
    for index in range(length if len(paths) > 1 else 0):
        here = {path[index] for path in paths}
        if any(site != path[index] and site in seen for site in here for path, seen in reached):
            table = rank_table({rank: (history[index],) for rank, history in sites.items()})
            return f"\nThe ranks' lines first parted at collective {number - length + index}\n{table}"
    return ""


def _outliers(found: Mapping[int, str]) -> list[int]:
    """The ranks that differ from the majority, or all of them if there is none or none does."""
    ((commonest, count),) = collections.Counter(found.values()).most_common(1)
    return [rank for rank, what in found.items() if what != commonest or not len(found) / 2 < count < len(found)]


def interruption_behind(error: BaseException) -> BaseException | None:
    """What a signal handler raised, if compmodel caught that and raised `error` in its place."""
    cause = error.__context__
    while cause is not None:
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        if not (frames and frames[0].f_globals.get("__name__", "").startswith("compmodel.")):
            return None  # The program has seen this one: it makes the call while handling it.
        if any(map(_is_handler, frames[1:], frames)):
            return cause
        cause = cause.__context__
    return None


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """Python hands a signal handler the frame that it interrupts. The handler may since have unset itself."""
    values = (item for value in frame.f_locals.values() for item in (value if type(value) is tuple else [value]))
    return any(value is caller for value in values)
