"""Pauses the garbage collector while many objects are made."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def uncollected(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `function`. Thousands of new objects would set off collections of the whole heap, which find nothing."""
    if not gc.isenabled():
        return function(*arguments)
    gc.disable()
    try:
        return function(*arguments)
    finally:
        gc.enable()


def collected(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Lift the pause of `uncollected` for a call that waits for other ranks, during which other threads run on."""
    gc.enable()
    try:
        return function(*arguments)
    finally:
        gc.disable()
