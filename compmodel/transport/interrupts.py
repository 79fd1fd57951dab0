"""Holds back signal handlers while the main thread changes state that must stay whole.

A handler runs between any two calls, and what it raises would lose the bytes that have just been read, or leave a lock
held. Blocking the signal does not help: another thread takes it, and Python runs the handler all the same.
So the handlers are swapped for one that only takes note. They run at the next wait, or at `release`.
"""

import _signal  # type: ignore[import-not-found, unused-ignore]
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_PATIENCE_SECONDS = 2.0
# `signal`'s own wrappers turn each number into an enum, which costs more than a small message.
_get, _set, _get_ident = _signal.getsignal, _signal.signal, threading.get_ident

_main = threading.main_thread().ident
_is_holding = _is_open = False
_seen: list[Any] = []
_handlers: dict[int, Any] = {}
"""The program's."""
_pending: dict[int, float] = {}
"""When each signal came."""


def hold() -> bool:
    """Hold the handlers back. If this returns `True`, the caller must call `release`."""
    global _is_holding, _seen, _handlers
    if _is_holding or _get_ident() != _main:
        return False
    if (current := [*map(_get, _SIGNALS)]) != _seen:
        _handlers, _seen = programs_handlers(), current
    for number in _handlers:
        _set(number, _note)
    _is_holding = True
    return True


def release() -> None:
    """Put the handlers back, and run those whose signals have come."""
    global _is_holding
    _is_holding = False
    for number, handler in _handlers.items():
        if (current := _set(number, handler)) is not _note:  # A handler has set another meanwhile.
            _set(number, current)
    if _pending:
        _run_pending()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """`hold` and `release` around a block, where a microsecond does not count."""
    is_held = hold()
    try:
        yield
    finally:
        if is_held:
            release()


def interruptibly[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that may be cut short anywhere, such as a sleep. Handlers run before it and during it."""
    global _is_open
    if not _is_holding or _get_ident() != _main:
        return function(*arguments)
    try:
        _is_open = True
        if _pending:
            _run_pending()
        return function(*arguments)
    finally:
        _is_open = False


def is_pending(for_long: bool = False) -> bool:
    """Whether a signal waits for its handler. With `for_long`, so long that work in progress should give way."""
    return bool(_pending) and (
        not for_long or time.monotonic() - min(_pending.copy().values(), default=1e99) > _PATIENCE_SECONDS
    )


def programs_handlers(signals: Any = _SIGNALS) -> dict[int, Any]:
    """The handlers in Python that the program has set, whether or not they are being held back."""
    found = {number: _get(number) for number in signals}
    return {n: _handlers[n] if handler is _note else handler for n, handler in found.items() if callable(handler)}


def _note(number: int, frame: Any) -> None:
    """It passes the signal on if nothing is held, so no harm is done if an exception leaves it in place."""
    global _is_open
    # A signal that has waited long means that the program's own code is running, as in a slow `__setstate__`.
    if _is_holding and not _is_open and not is_pending(for_long=True):
        _pending.setdefault(number, time.monotonic())
    else:
        was_open, _is_open = _is_open, False
        _pending.pop(number, None)
        _handlers[number](number, frame)
        _is_open = was_open


def _run_pending() -> None:
    for number in list(_pending):
        _note(number, sys._getframe())


def _reset_in_child() -> None:
    global _main, _is_holding, _is_open
    _main, _is_holding, _is_open = _get_ident(), False, False
    _pending.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
