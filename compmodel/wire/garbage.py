"""Pauses the garbage collector while many objects are made."""

import gc
from collections.abc import Callable
from typing import Any

MANY_OBJECTS = 100
"""Fewer new objects are unlikely to set off a collection."""
# Whether the collector is off because of this module, and not because of the program.
_is_paused = False


def without_gc[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`. Thousands of new objects would set off collections of the whole heap, which find nothing."""
    global _is_paused
    if not gc.isenabled():
        return function(*arguments)
    try:
        gc.disable()
        _is_paused = True
        return function(*arguments)
    finally:
        _is_paused = False
        gc.enable()


def end_pause() -> None:
    """A wait for other ranks has become long, and the other threads run on meanwhile.

    Not at every wait: a value that is half built would age into the oldest generation, and bring on full collections.
    """
    if _is_paused:
        gc.enable()
