"""The errors that compmodel raises."""

from collections.abc import Iterable


class Error(RuntimeError):
    """Base class of compmodel's errors."""

    __module__ = "compmodel"


class RanksError(Error):
    """An error that particular ranks have caused."""

    def __init__(self, message: str = "", *, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))
        """The global ranks that died, were late, or differed."""


class MismatchError(RanksError):
    """The ranks disagree on a call or on the layout of its values. The group still works."""

    __module__ = "compmodel"


class UnsupportedValueError(Error, TypeError):
    """A value cannot be sent, or cannot be rebuilt on this rank. The group still works."""

    __module__ = "compmodel"


class PeerError(RanksError):
    """Another rank died, raised, or has already finished."""

    __module__ = "compmodel"


class CollectiveTimeout(RanksError, TimeoutError):
    """A rank did not arrive in time. If the call was a collective, later calls on the group fail at once."""

    __module__ = "compmodel"


class DeadlockError(CollectiveTimeout):
    """Ranks wait for each other in a cycle, so none of them would ever arrive."""

    __module__ = "compmodel"


class SetupError(Error):
    """This rank cannot tell which job it is in, or cannot start the backend."""

    __module__ = "compmodel"


class UsageError(Error):
    """A call came from a place that cannot communicate, such as a forked worker. Nothing was sent."""

    __module__ = "compmodel"


class NotSupportedError(Error, NotImplementedError):
    """The backend has no subgroups, or no point-to-point calls. Nothing was sent."""

    __module__ = "compmodel"
