"""One thread that looks after the ranks' waits inside backends, which cannot look after themselves.

Handing each wait to another thread would double the latency, so the caller waits and this thread watches.
"""

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Callable

from compmodel import limits

Look = Callable[[bool], None]
"""Called at every tick, with whether Ctrl-C has just been pressed."""


class _Watchdog:
    def __init__(self) -> None:
        self.looks: list[Look] = []
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._stopped = False
        # Python's handler cannot run while the main thread is inside a backend. The wakeup descriptor still hears.
        self._hears_signals = False
        if threading.current_thread() is threading.main_thread():
            previous = signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
            self._hears_signals = previous == -1
            if previous != -1:
                signal.set_wakeup_fd(previous)
        self._thread = threading.Thread(target=self._run, name="compmodel-watchdog", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopped:
            ready, _, _ = select.select([self._ear], [], [], limits.CHECK_SECONDS)
            signals = self._ear.recv(4096) if ready else b""
            ctrl_c = signal.SIGINT in signals and signal.getsignal(signal.SIGINT) is signal.default_int_handler
            for look in list(self.looks):
                look(ctrl_c)

    def can_stop(self) -> bool:
        """Only the main thread can take the wakeup descriptor back."""
        return not self._hears_signals or threading.current_thread() is threading.main_thread()

    def stop(self) -> None:
        self._stopped = True
        with contextlib.suppress(BlockingIOError):
            self._bell.send(b"\0")
        self._thread.join()
        self.release()

    def release(self) -> None:
        if self._hears_signals and (current := signal.set_wakeup_fd(-1)) != self._bell.fileno():
            signal.set_wakeup_fd(current)
        self._bell.close()
        self._ear.close()


_lock = threading.Lock()
_running: _Watchdog | None = None


def watch(look: Look) -> None:
    """Call `look` at every tick from now on."""
    global _running
    with _lock:
        _running = _running or _Watchdog()
        _running.looks.append(look)


def unwatch(look: Look) -> None:
    """Stop calling `look`. The thread ends with the last one."""
    global _running
    with _lock:
        if _running and look in _running.looks:
            _running.looks.remove(look)
            if not _running.looks and _running.can_stop():
                _running.stop()
                _running = None


def _forget_in_child() -> None:
    global _lock, _running
    if _running:
        _running.release()
    _lock, _running = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
