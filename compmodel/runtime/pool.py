"""Live ranks that run the functions sent to them. `spawn` uses a pool once, and tests keep one."""

import contextlib
import math
import os
import pickle
import queue
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection
from pathlib import Path
from typing import Any

import psutil

from compmodel import limits
from compmodel.errors import CollectiveTimeout, PeerError, RanksError, SetupError
from compmodel.reporting import name_ranks
from compmodel.runtime import registry
from compmodel.runtime.jobs import Failure, pack_job
from compmodel.runtime.launchers import Torchrun
from compmodel.runtime.processes import Nodes, Processes, describe_exit
from compmodel.topology import Launch, Origin, Topology
from compmodel.transport.procfs import is_alive

# After one rank fails, the others get this long to report and clean up.
_FAILURE_SECONDS = 1.0
_EXIT_SECONDS = 60.0
_NODE_OPTIONS = ("nnodes", "node_rank", "master_addr", "master_port")


@dataclass(eq=False)
class _Rank:
    pipe: Any
    process: psutil.Process
    topology: Topology | None = None


class RankPool:
    """`nproc` ranks of a new job on `backend`. `env` adds to their environment, and `options` go to `cm.initialize`."""

    def __init__(self, backend: str, nproc: int, *, env: dict[str, str] | None = None, **options: Any) -> None:
        placement = {name: value for name in _NODE_OPTIONS if (value := options.pop(name, None)) is not None}
        self._nodes = Nodes(nproc, has_init_method=options.get("init_method") not in (None, "env://"), **placement)
        launch = Launch("cm.spawn", self._nodes.topology(0), Torchrun.backends, origin=Origin.SPAWN)
        self.backend = registry.choose(registry.canonical(backend), launch)[0]
        self.size = nproc
        self.is_closed = False
        self._ranks: list[_Rank] = []
        self._processes: Processes | None = None
        try:
            self._start(options, env or {})
        except BaseException:
            self.close(grace=0)
            raise

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, function: Callable[..., Any], *args: Any, timeout: float = math.inf, last: bool = False) -> list[Any]:
        """Call `function(*args)` on every rank, and return the results by local rank. With `last`, the ranks then exit.

        If a rank fails, the pool is closed, and a `PeerError` carries the traceback of the one that failed first.
        """
        if self.is_closed:
            raise PeerError("this pool's ranks have ended")
        job = pack_job((function, args, last))
        try:
            for rank in self._ranks:
                with contextlib.suppress(ConnectionError):  # `_collect` finds it dead.
                    rank.pipe.send_bytes(job)
            return [pickle.loads(result) for result in self._collect(self._ranks, timeout)]
        except BaseException:
            self.close(grace=_FAILURE_SECONDS)
            raise

    def send_signal(self, number: int) -> None:
        """Send a signal to each process that holds a rank."""
        for process in {rank.process for rank in self._ranks}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def close(self, grace: float = _EXIT_SECONDS) -> None:
        """End the ranks, by force after `grace` seconds."""
        if not self.is_closed:
            self.is_closed = True
            for rank in self._ranks:
                rank.pipe.close()
            if self._processes:
                self._processes.end(grace, [rank.process for rank in self._ranks])

    def _start(self, options: dict[str, Any], env: dict[str, str]) -> None:
        cls = registry.load(self.backend)
        # Both lie in folders that only this user can enter.
        with (
            tempfile.TemporaryDirectory(prefix="compmodel-") as folder,
            connection.Listener(backlog=self.size + 1) as listener,
        ):
            setup = Path(folder, "setup")
            setup.write_bytes(pack_job((listener.address, sys.argv, self.backend, cls, options)))
            worker = [sys.executable, "-m", "compmodel.runtime.worker", str(setup), str(os.getpid())]
            self._processes = Processes(cls, worker, self._nodes, env)
            self._accept(listener, self._processes)
        self._ranks.sort(key=lambda rank: rank.topology.rank if rank.topology else 0)

    def _accept(self, listener: connection.Listener, processes: Processes) -> None:
        """Wait until every rank has connected and joined the job."""
        # `accept` has no timeout, and a rank may die before it connects.
        pipes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        done = threading.Event()

        def accept() -> None:
            while not done.is_set():
                pipes.put(listener.accept())

        thread = threading.Thread(target=accept, name="compmodel-accept", daemon=True)
        thread.start()
        try:
            while len(self._ranks) < self.size:
                try:
                    pipe = pipes.get(timeout=limits.CHECK_SECONDS)
                    self._ranks.append(_Rank(pipe, psutil.Process(pipe.recv())))
                except queue.Empty:
                    self._greet([rank for rank in self._ranks if rank.pipe.poll()])
                    if codes := [code for process in processes.started if (code := process.poll()) is not None]:
                        raise PeerError(
                            f"a rank {describe_exit(codes[0])} as it started. Its output says why."
                        ) from None
            self._greet([rank for rank in self._ranks if rank.topology is None])
        finally:
            done.set()
            with connection.Client(listener.address):  # Ends the last `accept`.
                thread.join()
            while not pipes.empty():
                pipes.get().close()

    def _greet(self, ranks: list[_Rank]) -> None:
        for rank, topology in zip(ranks, self._collect(ranks, math.inf), strict=True):
            rank.topology = topology
            if topology.world_size != (wanted := self.size * self._nodes.nnodes):
                raise SetupError(
                    f"the {self.backend} backend makes a job of {topology.world_size} here, not of {wanted}"
                )

    def _collect(self, ranks: list[_Rank], timeout: float) -> list[Any]:
        """One answer from each rank."""
        answers: dict[_Rank, Any] = {}
        failures: dict[_Rank, Failure] = {}
        deadline = time.monotonic() + timeout
        while (waiting := [rank for rank in ranks if rank not in answers]) and time.monotonic() < deadline:
            ready = connection.wait([rank.pipe for rank in waiting], limits.CHECK_SECONDS)
            for rank in waiting:
                # A dead rank's pipe stays open if it had forked workers.
                if rank.pipe in ready or (not ready and not is_alive(rank.process)):
                    answer = answers[rank] = self._answer(rank)
                    if isinstance(answer, Failure):
                        failures[rank] = answer
                        deadline = min(deadline, time.monotonic() + _FAILURE_SECONDS)
        if failures:
            first = min(failures, key=failures.__getitem__)
            raise self._error(PeerError, [first], failures[first].text) from failures[first].error()
        if waiting:
            raise self._error(CollectiveTimeout, waiting, f"did not return within {timeout:g} s")
        return [answers[rank] for rank in ranks]

    def _answer(self, rank: _Rank) -> Any:
        with contextlib.suppress(EOFError, OSError):
            if rank.pipe.poll():
                answer = rank.pipe.recv()
                if isinstance(answer, Failure):
                    answer.text = f"raised:\n{answer.text}"
                return answer
        died_at, code = time.monotonic(), None
        for process in self._processes.started if self._processes else ():
            if process.pid == rank.process.pid:
                code = process.wait()
        return Failure(False, died_at, describe_exit(code))

    def _error(self, kind: type[RanksError], ranks: list[_Rank], text: str) -> RanksError:
        known = [rank.topology.rank for rank in ranks if rank.topology]
        return kind(f"{name_ranks(known) if known else 'a starting rank'} {text}", ranks=known)
