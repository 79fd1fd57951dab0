"""What the ranks tell each other after a disagreement, and the error that each makes of it."""

from typing import NamedTuple

from compmodel.errors import Error, MismatchError, UnsupportedValueError
from compmodel.reporting import name_ranks, rank_table
from compmodel.tree.pairing import Disagreement


class Report(NamedTuple):
    """One rank's account of its call."""

    call: str
    key: str
    site: str
    unsendable: str | None = None
    bad_argument: str | None = None


def error_from(reports: dict[int, Report], number: int) -> Error | None:
    """The error for call `number`, or `None` if the ranks made the same call and none of them failed."""
    calls = rank_table({rank: (report.call, report.site) for rank, report in reports.items()})
    for rank, report in reports.items():
        if report.bad_argument:
            return MismatchError(
                f"rank {rank} passed a bad argument to collective {number}\n{calls}\n"
                f"On rank {rank}: {report.bad_argument}"
            )
    if len({report.key for report in reports.values()}) > 1:
        return MismatchError(
            f"ranks disagree on collective {number}\n{calls}\n"
            "Every rank must make the same calls in the same order. Is one of them under `if rank == 0`?"
        )
    for report in reports.values():
        if report.unsendable:
            culprits = name_ranks(rank for rank, other in reports.items() if other.unsendable == report.unsendable)
            return UnsupportedValueError(f"{culprits}, in {report.call} at {report.site}: {report.unsendable}")
    return None


def error_from_values(reports: dict[int, Report], number: int, disagreement: Disagreement) -> MismatchError:
    """The error for values that do not fit together."""
    call = next(iter(reports.values())).call
    found = rank_table({rank: (what, reports[rank].site) for rank, what in disagreement.found.items()})
    return MismatchError(
        f"ranks disagree on {disagreement.where} in collective {number}, {call}\n{found}\n{disagreement.remedy}"
    )
