"""What a rank has called, and what it is waiting in. It is kept at every call, so that part does very little."""

import sys
import threading
from types import CodeType
from typing import Any, NamedTuple, Protocol

from compmodel.errors import DeadlockError
from compmodel.reporting import name_frame, users_frame

LABEL_BYTES = 160
FOREIGN = -1
"""In place of a number: the collective is one of torch's own."""
# Code that is generated at run time could add lines without end.
_MOST_LINES = 4096
_THREADING = vars(threading)


class Line:
    """The calls of one kind that one line of the program has made."""

    __slots__ = ("calls", "code", "label", "name", "nbytes", "site", "waited")

    def __init__(self, name: str, site: str, code: CodeType | None) -> None:
        self.name, self.site, self.calls, self.nbytes, self.waited = name, site, 0, 0, 0.0
        self.code = code
        """Held so that no other code gets its address."""
        self.label = f"\1{name} at {site}".encode(errors="replace")[:LABEL_BYTES].ljust(LABEL_BYTES, b"\0")
        """For the status page. The first byte says that the call is new."""


class WaitReport(NamedTuple):
    """What other ranks are told of a call in which a thread is waiting."""

    name: str
    text: str
    site: str
    channel: str
    """Names the group and, for a message, its tag."""
    number: int
    """A collective's, in its group. It is 0 for a message."""
    ranks: list[int] | None
    """The global ranks of which a collective needs all, and a message one. `None` is every rank of the job."""
    timeout: float | None
    """The call's own, if it has one."""
    seen_at: float = 0.0
    seconds: float = 0.0


class Waiting(Protocol):
    """A call that a thread is in."""

    seen_at: float | None
    """When the reporter first noticed it. That also tells it from the rank's other calls."""

    def report(self) -> WaitReport:
        """From any thread."""

    def deadlock(self, error: DeadlockError) -> None:
        """From any thread: make the call raise."""


class Activity:
    """One rank's record, for all its groups."""

    def __init__(self) -> None:
        self.lines: dict[tuple[int | str, int, str], Line] = {}
        self.waiting: dict[Waiting, int | None] = {}
        """The calls in progress, each with its thread, or `None` if its future is awaited with a timeout."""
        self.futures: dict[Any, Waiting | None] = {}
        """Those of the async calls that have not ended, each with its call if that is known."""
        self.delay = 0.0
        """The seconds for which this rank has kept others waiting."""
        self.last_call = memoryview(bytearray(LABEL_BYTES))

    def record(self, name: str) -> Line:
        """Count a call. This is called by a function that a public one has called."""
        try:
            frame = sys._getframe(3)
        except ValueError:  # No Python code made the call.
            frame = sys._getframe(1)
        line = self.lines.get((id(frame.f_code), frame.f_lasti, name))
        if line is None:
            frame = users_frame(frame)
            # A thread may run none of the user's code, as the one that serves `cm.map` does not.
            thread = threading.current_thread().name if frame.f_globals is _THREADING else None
            if (line := self.lines.get(key := (thread or id(frame.f_code), frame.f_lasti, name))) is None:
                line = Line(name, f"thread {thread}" if thread else name_frame(frame), frame.f_code)
                if len(self.lines) < _MOST_LINES:
                    self.lines[key] = line
        line.calls += 1
        self.last_call[:] = line.label
        return line
