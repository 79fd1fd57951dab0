"""Pauses the garbage collector while many objects are made."""

import gc
import os
from collections.abc import Callable
from typing import Any

MANY_OBJECTS = 100
"""Fewer new objects are unlikely to set off a collection."""
# An entry for each thread that is turning the collector off, or has yet to turn it on again.
_pauses: list[None] = []


def without_gc[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`. Thousands of new objects would set off collections of the whole heap, which find nothing."""
    if not gc.isenabled():
        return function(*arguments)
    pauses = _pauses
    try:
        pauses += (None,)
        gc.disable()
        return function(*arguments)
    finally:
        try:
            gc.enable()
        finally:
            del pauses[-1]


def end_pause() -> None:
    """A wait for other ranks has become long, and the other threads run on meanwhile.

    Not at every wait: a value that is half built would age into the oldest generation, and bring on full collections.
    """
    if _pauses:
        gc.enable()


def _after_fork() -> None:
    """The thread that would have ended the pause does not exist in the child."""
    global _pauses
    end_pause()
    _pauses = []


os.register_at_fork(after_in_child=_after_fork)
