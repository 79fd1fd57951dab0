"""The errors that compmodel raises."""


class Error(RuntimeError):
    """Base class of compmodel's errors."""

    __module__ = "compmodel"


class MismatchError(Error):
    """The ranks disagree on a call or on the layout of its values. The group still works."""

    __module__ = "compmodel"


class UnsupportedValueError(Error, TypeError):
    """A value cannot be sent, or cannot be rebuilt on this rank. The group still works."""

    __module__ = "compmodel"


class PeerError(Error):
    """Another rank died, raised, or has already finished."""

    __module__ = "compmodel"


class CollectiveTimeout(Error, TimeoutError):
    """A rank did not arrive in time. Later calls on the group fail at once."""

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
