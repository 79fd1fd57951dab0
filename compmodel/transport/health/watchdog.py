"""The process's one monitor thread. It checks the waits inside backends, which cannot check themselves.

Handing each wait to another thread would double the latency, so the caller waits and this thread watches.
"""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable

from compmodel import limits

Poll = Callable[[bool], None]
"""Called at every tick, with whether Ctrl-C has just been pressed."""


class _Watchdog:
    def __init__(self) -> None:
        self.polls: list[Poll] = []
        self._writer, self._reader = socket.socketpair()
        self._writer.setblocking(False)
        self._reader.settimeout(limits.CHECK_SECONDS)  # `select` would refuse a descriptor past 1023.
        self._stopped = False
        # Python's handler cannot run while the main thread is inside a backend. The wakeup descriptor still hears.
        self._hears_signals = False
        if threading.current_thread() is threading.main_thread():
            previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
            self._hears_signals = previous == -1
            if previous != -1:
                signal.set_wakeup_fd(previous)
        self._thread = threading.Thread(target=self._run, name="compmodel-watchdog", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopped:
            try:
                signals = self._reader.recv(4096)
            except TimeoutError:
                signals = b""
            ctrl_c = signal.SIGINT in signals and signal.getsignal(signal.SIGINT) is signal.default_int_handler
            for poll in list(self.polls):
                try:
                    poll(ctrl_c)
                except Exception:  # Without this thread, no wait inside a backend would time out.
                    logging.getLogger("compmodel").exception("compmodel: a check of the watchdog has failed")

    def can_stop(self) -> bool:
        """Only the main thread can take the wakeup descriptor back."""
        return not self._hears_signals or threading.current_thread() is threading.main_thread()

    def stop(self) -> None:
        self._stopped = True
        with contextlib.suppress(BlockingIOError):
            self._writer.send(b"\0")
        self._thread.join()
        self.release()

    def release(self) -> None:
        if self._hears_signals and (current := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(current)
        self._writer.close()
        self._reader.close()


_lock = threading.Lock()
_running: _Watchdog | None = None


def watch(poll: Poll) -> None:
    """Call `poll` at every tick from now on."""
    global _running
    with _lock:
        _running = _running or _Watchdog()
        _running.polls.append(poll)


def unwatch(poll: Poll) -> None:
    """Stop calling `poll`. The thread ends with the last one."""
    global _running
    with _lock:
        if _running and poll in _running.polls:
            _running.polls.remove(poll)
            if not _running.polls and _running.can_stop():
                _running.stop()
                _running = None


def _forget_in_child() -> None:
    global _lock, _running
    if _running:
        _running.release()
    _lock, _running = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
