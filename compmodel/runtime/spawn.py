"""Starting ranks from Python: `spawn` and `Parallel`."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from compmodel.errors import PeerError
from compmodel.runtime import getters, registry, session
from compmodel.runtime.pool import RankPool

_PASSED_ON = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


def spawn[Result](
    backend: str, fn: Callable[..., Result], args: Sequence[Any] = (), nproc_per_node: int = 1, **options: Any
) -> list[Result]:
    """Start ranks on this node, call `fn(local_rank, *args)` in each, and return the results by local rank.

    `fn` may be a closure, or come from a notebook: it travels by cloudpickle, and the main script is not run again.
    If a rank fails, the others are ended, and `PeerError` has the traceback of the first to fail.
    Signals to this process go on to the ranks, and no rank outlives it.

    For several nodes, pass `nnodes`, `node_rank`, `master_addr` and `master_port`. `env` adds environment variables.
    Other options go to `initialize`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, which {fn!r} is not. The backend's name comes first.")
    with RankPool(backend, nproc_per_node, **options) as pool, _passing_signals_to(pool):
        return pool.run(_with_local_rank, fn, args, last=True)


def _with_local_rank[Result](fn: Callable[..., Result], args: Sequence[Any]) -> Result:
    return fn(getters.get_local_rank(), *args)


@contextlib.contextmanager
def _passing_signals_to(pool: RankPool) -> Iterator[None]:
    """Ranks that handle a signal go on. If it ends them, it then takes its course here."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:  # Pressed twice: stop waiting for the ranks.
            raise KeyboardInterrupt
        received.append(number)
        pool.send_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _PASSED_ON if is_main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
    except PeerError:
        if received:
            signal.raise_signal(received[-1])
        raise


class Parallel:
    """Runs a function on every rank, so that one script serves with and without a launcher.

    With `nproc_per_node`, `run` spawns the ranks. Without it, this process joins those that its launcher started.
    """

    def __init__(self, backend: str = "auto", nproc_per_node: int | None = None, **options: Any) -> None:
        self._backend = registry.canonical(backend)
        self._nproc = nproc_per_node
        self._options = options
        self._started = False

    def __enter__(self) -> "Parallel":
        if self._nproc is None:
            running = session.active()
            self._started = running is None or running.is_provisional
            session.initialize(self._backend, **self._options)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._started:
            self._started = False
            session.end(session.describe_failure(error))

    def run[Result](self, fn: Callable[..., Result], *args: Any, **kwargs: Any) -> list[Result]:
        """Call `fn(local_rank, *args, **kwargs)`. Returns the result of each rank that this process ran or spawned."""
        if self._nproc is None:
            return [fn(getters.get_local_rank(), *args, **kwargs)]
        return spawn(
            self._backend, lambda local_rank: fn(local_rank, *args, **kwargs), (), self._nproc, **self._options
        )
