"""Says why a value cannot travel, where in it the trouble sits, and what to do."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from compmodel.errors import UnsupportedValueError
from compmodel.reporting import Attribute, name_path, name_type
from compmodel.wire.encode.pickler import Pickler
from compmodel.wire.guard import Refusal

_DEEPEST_PATH = 32


def too_deep() -> UnsupportedValueError:
    """The error for a value whose nesting passed Python's recursion limit."""
    limit = sys.getrecursionlimit()
    return UnsupportedValueError(
        f"the value is nested too deeply for Python's recursion limit of {limit}, or holds itself where that cannot be "
        "followed. Flatten it."
    )


def refusal_to_send(value: Any, error: BaseException) -> UnsupportedValueError:
    """The error for a value that `error` kept from being encoded."""
    if isinstance(error, RecursionError):
        return too_deep()
    path, culprit = _locate(value)
    if isinstance(error, Refusal):
        return UnsupportedValueError(f"cannot send {name_path(path)}: {error}")
    return UnsupportedValueError(
        f"cannot send {name_path(path)}: a {name_type(type(culprit))} could not be pickled "
        f"({type(error).__name__}: {error}). Leave it out, or send the data that it is made from."
    )


def refusal_to_rebuild(sender: int, error: BaseException) -> UnsupportedValueError:
    """The error for a message that `error` kept from being decoded."""
    reason = error if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
    return UnsupportedValueError(f"cannot rebuild the value from rank {sender}: {reason}")


def _locate(value: Any) -> tuple[list[object], Any]:
    """Follow the parts that cannot be pickled alone, down to the innermost."""
    path: list[object] = []
    seen = {id(value)}
    while len(path) < _DEEPEST_PATH:
        failing = next(((step, part) for step, part in _parts(value) if id(part) not in seen and _fails(part)), None)
        if failing is None:
            break
        step, value = failing
        path.append(step)
        seen.add(id(value))
    return path, value


def _parts(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, type) or _fails(type(value)):
        return ()
    attributes = getattr(value, "__dict__", None) or {
        name: getattr(value, name, None) for name in getattr(value, "__slots__", ())
    }
    return [(Attribute(name), part) for name, part in attributes.items()]


def _fails(value: Any) -> bool:
    try:
        Pickler(lambda chunk: None).dump(value)
    except Exception:
        return True
    return False
