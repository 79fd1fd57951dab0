"""Name scopes. Like the default workspace they belong to a thread, since on XLA a thread is a rank."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_prefix = ContextVar("compmodel name scope", default="")


def name_scope(name: str) -> contextlib.AbstractContextManager[str]:
    """Put `name/` before the names made or set inside. Scopes nest, and an empty one adds nothing."""
    return _scope(_checked(name).strip("/"))


def scoped(name: str) -> str:
    """`name` within the current scope."""
    if not _checked(name):
        raise ValueError("a name cannot be empty. Leave it out to have one made up.")
    return _prefix.get() + name


@contextlib.contextmanager
def setting[T](variable: ContextVar[T], value: T) -> Iterator[T]:
    """`variable` has `value` inside."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextlib.contextmanager
def _scope(name: str) -> Iterator[str]:
    with setting(_prefix, _prefix.get() + (name and f"{name}/")) as prefix:
        yield prefix


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {name!r}")
    return name
