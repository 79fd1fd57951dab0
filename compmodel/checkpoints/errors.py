"""What goes wrong with checkpoints, and how all ranks come to raise it."""

from collections.abc import Callable, Sequence
from typing import Any

from compmodel.api import all_gather
from compmodel.collectives.group import Group
from compmodel.errors import Error, UnsupportedValueError


class CheckpointError(Error):
    """A folder or a checkpoint cannot be used, or does not fit the program. Nothing in the folder was changed."""

    __module__ = "compmodel"


class Damaged(CheckpointError):
    """A checkpoint is not as it was written."""


_PASSED_ON = (UnsupportedValueError, ValueError, TypeError, MemoryError)


def together[Result](group: Group, tag: str, function: Callable[[], Result]) -> list[Result]:
    """Each rank's result of a local function. If that raises on any rank, this does on all."""
    try:
        result = function()
    except Exception as error:
        all_gather((None, _for_peers(error, group.global_rank)), group=group, tag=tag)
        raise
    outcomes: Sequence[tuple[Any, Any]] = all_gather((result, None), group=group, tag=tag)
    if failure := next((failure for _, failure in outcomes if failure), None):
        raise failure
    return [result for result, _ in outcomes]


def _for_peers(error: Exception, rank: int) -> Exception:
    """An error like this one that can always be sent."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"on rank {rank}: {error.strerror}", error.filename)
    if type(error) in (CheckpointError, *_PASSED_ON):
        return type(error)(f"on rank {rank}: {error}")
    return CheckpointError(f"on rank {rank}: {type(error).__name__}: {error}")
