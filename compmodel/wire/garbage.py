"""Pauses the garbage collector while many objects are made."""

import gc
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

_Result = TypeVar("_Result")
# The thread that has paused the collector, and will start it again.
_paused_by: int | None = None


def without_gc(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `function`. Thousands of new objects would set off collections of the whole heap, which find nothing."""
    global _paused_by
    if not gc.isenabled():
        return function(*arguments)
    try:
        gc.disable()
        _paused_by = get_ident()
        return function(*arguments)
    finally:
        _paused_by = None
        gc.enable()


def with_gc(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Lift this thread's pause for a call that waits for other ranks, since the other threads run on meanwhile."""
    global _paused_by
    if _paused_by != get_ident():
        return function(*arguments)
    gc.enable()
    try:
        return function(*arguments)
    finally:
        gc.disable()
        _paused_by = get_ident()
