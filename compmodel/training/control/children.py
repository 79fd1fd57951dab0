"""Worker processes that leave signals to their rank, and end when it does.

Launchers signal a rank's whole process group, and SLURM every process of a step. A rank that defers the signal, to
finish its step and save, still needs its workers. So they never act on one. If the rank does, they follow it.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from multiprocessing import context, forkserver, util
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from compmodel.training.control import signals

# A program may start to listen to one of these after its workers have started.
_USUAL = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_GRACE_SECONDS = 1.0


def tied_to_rank(base: context.BaseContext | None) -> context.BaseContext:
    """A context like `base`, or the default one, whose processes end with this one. Each must call `ignore_signals`."""
    base = base or multiprocessing.get_context()
    if (kind := _KINDS.get(getattr(base, "Process", None))) is None:  # Another library's, which has its own rules.
        return base
    tied = type(base)()
    vars(tied)["Process"] = kind
    return tied


def ignore_signals() -> None:
    """In a worker, once torch has set its own handlers. Until now the signals were blocked."""
    if isinstance(worker := multiprocessing.current_process(), _Worker):
        for number in worker.ignored:
            # Unlike a block or SIG_IGN, a handler is not inherited by the programs that the worker runs.
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, worker.ignored)


class _Worker(BaseProcess):
    def start(self) -> None:
        self.ignored = _USUAL | signals.listened_to()
        with _lock:
            self._lifeline = _lifeline()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, self.ignored)  # The child is born with this thread's mask.
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def run(self) -> None:
        threading.Thread(target=self._follow_rank, name="compmodel lifeline", daemon=True).start()
        super().run()

    def terminate(self) -> None:
        self.kill()

    def _follow_rank(self) -> None:
        self._lifeline.poll(None)
        os._exit(0)  # torch takes any other code for a crash.


class _Forked(_Worker, context.ForkProcess):
    pass


class _Spawned(_Worker, context.SpawnProcess):
    pass


class _Served(_Worker, context.ForkServerProcess):
    def start(self) -> None:
        with _lock, _own_server():
            super().start()


_KINDS: dict[Any, type[_Worker]] = {
    context.ForkProcess: _Forked,
    context.SpawnProcess: _Spawned,
    context.ForkServerProcess: _Served,
}
_lock = threading.RLock()
_pipe: list[Connection] = []
_server = forkserver.ForkServer()


@contextlib.contextmanager
def _own_server() -> Iterator[None]:
    """Have this thread's processes forked by a server of ours, which starts with the signals blocked.

    Workers count as dead once their server is. The program's own server must stay open to signals, as must its
    children, and multiprocessing has no argument that chooses another.
    """
    usual, thread = forkserver.connect_to_new_process, threading.get_ident()
    # With this module loaded, no worker imports torch again.
    _server.set_forkserver_preload([*forkserver._forkserver._preload_modules, __name__])  # type: ignore[attr-defined]

    def connect(fds: Any) -> tuple[int, int]:
        return (_server.connect_to_new_process if threading.get_ident() == thread else usual)(fds)

    forkserver.connect_to_new_process = connect
    try:
        yield
    finally:
        forkserver.connect_to_new_process = usual


def _lifeline() -> Connection:
    """The end of a pipe that only this process holds open, and never writes to."""
    if not _pipe:
        _pipe.extend(multiprocessing.Pipe(duplex=False))
        # This runs before multiprocessing sends its children SIGTERM at exit, and waits for them.
        util.Finalize(None, _end_workers, exitpriority=0)
    return _pipe[0]


def _end_workers() -> None:
    _pipe[1].close()
    for child in multiprocessing.active_children():
        if isinstance(child, _Worker):
            child.join(_GRACE_SECONDS)
            child.kill()


def _after_fork() -> None:
    global _lock, _pipe, _server
    if _pipe:
        _pipe[1].close()
    _lock, _pipe, _server = threading.RLock(), [], forkserver.ForkServer()


os.register_at_fork(after_in_child=_after_fork)
