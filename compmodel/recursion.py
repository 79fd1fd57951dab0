"""Stack space for values that are nested more deeply than Python's recursion limit allows."""

import contextlib
import functools
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from typing import Any

from compmodel import limits

# More than any walk over a tree takes for each level.
_EXTRA_FRAMES = 10 * limits.MAX_NESTING
_SPARE_FRAMES = 60
# The pickler recurses in C, and takes about 60 kB of stack for this.
_SPARE_LEVELS: list[Any] = functools.reduce(lambda inner, _: [inner], range(200), [])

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


def require_stack(frames: int = _SPARE_FRAMES) -> None:
    """Raise `RecursionError` now, unless there is room for a round of a call, on Python's stack and on C's."""
    if frames:
        require_stack(frames - 1)
    else:
        pickle.dumps(_SPARE_LEVELS)


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
