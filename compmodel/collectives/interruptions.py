"""Finds the exception of a signal handler, which strikes anywhere, behind the error that a call has made of it."""

import traceback
from types import FrameType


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
