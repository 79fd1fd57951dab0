"""Stack space for values that are nested more deeply than Python's recursion limit allows."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from compmodel import limits

# The Python pickler takes three frames for a list, and nine for an `nn.Module` inside another.
_EXTRA_FRAMES = 10 * limits.MAX_NESTING

# The limit belongs to the process, so only one thread changes it at a time.
_lock = threading.RLock()
_users = 0


@contextlib.contextmanager
def raised_recursion_limit() -> Iterator[None]:
    """Make room for the deepest value, until the last thread that needs it has left."""
    _change_users(1)
    try:
        yield
    finally:
        _change_users(-1)


def _change_users(change: int) -> None:
    global _users
    with _lock:
        if 0 in (_users, _users + change):
            sys.setrecursionlimit(sys.getrecursionlimit() + change * _EXTRA_FRAMES)
        _users += change


def require_frames(count: int) -> None:
    """Raise `RecursionError` now, unless there is room for `count` more frames."""
    if count:
        require_frames(count - 1)
