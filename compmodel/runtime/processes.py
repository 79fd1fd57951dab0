"""Starts the processes of spawned ranks, signals them, and makes sure that they end."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import psutil
import torch.distributed as dist

from compmodel.model import ComputationModel
from compmodel.runtime.launchers import LAUNCHERS, Torchrun
from compmodel.topology import Topology

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_JANITOR = re.compile(r"-c from \S*\.resource_tracker import main|^\S*torch_shm_manager")


@dataclass(frozen=True)
class Nodes:
    """The shape of a spawned job. Each node's parent starts `nproc` ranks."""

    nproc: int
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    master_port: int | None = None
    has_init_method: bool = False

    def __post_init__(self) -> None:
        for name, count in (("nproc_per_node", self.nproc), ("nnodes", self.nnodes)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name}={count!r} is not a positive integer")
        if not 0 <= self.node_rank < self.nnodes:
            raise ValueError(f"node_rank={self.node_rank} must be from 0 to nnodes - 1, which is {self.nnodes - 1}")
        if self.nnodes > 1 and not (self.has_init_method or (self.master_addr and self.master_port)):
            raise ValueError("several nodes need master_addr= and master_port=, or init_method=")

    def topology(self, local_rank: int) -> Topology:
        """The place of one of this node's ranks."""
        rank = self.node_rank * self.nproc + local_rank
        return Topology(rank, self.nnodes * self.nproc, local_rank, self.nproc, self.nnodes, self.node_rank)


class Processes:
    """The processes that this parent started: one for each rank, or a backend's own launcher."""

    def __init__(self, cls: type[ComputationModel], worker: list[str], nodes: Nodes, env: dict[str, str]) -> None:
        # This process may be a rank of another job, or a SLURM step.
        inherited = {variable for launcher in LAUNCHERS for variable in launcher.variables.values()}
        inherited.add(_AGENT_STORE)
        environment = {name: value for name, value in os.environ.items() if name not in inherited}
        environment["PYTHONPATH"] = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
        environment.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // nodes.nproc, 1)))
        environment |= env
        self._store: Any = None
        self.started: list[subprocess.Popen[bytes]] = []
        command = cls.spawn_command(worker, nodes.nproc)
        if command is not None:
            if nodes.nnodes > 1:
                raise ValueError(f"{cls.__name__} spawns on one node only. Start it with its own launcher.")
            self._start(command, environment)
            return
        if not nodes.has_init_method:
            environment |= self._host_store(nodes)
        for local_rank in range(nodes.nproc):
            place = vars(nodes.topology(local_rank))
            self._start(worker, environment | {name: str(place[field]) for field, name in Torchrun.variables.items()})

    def _host_store(self, nodes: Nodes) -> dict[str, str]:
        """As torchrun's agent does. No port is guessed, and the store outlives rank 0."""
        host, port = nodes.master_addr or "127.0.0.1", nodes.master_port or 0
        if nodes.node_rank == 0:
            self._store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False)
            port = self._store.port
        return {"MASTER_ADDR": host, "MASTER_PORT": str(port), _AGENT_STORE: "True"}

    def _start(self, command: list[str], environment: dict[str, str]) -> None:
        # A session of its own, so that Ctrl-C reaches a rank once: from the parent, and not from the terminal too.
        self.started.append(
            subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        )

    def end(self, grace: float, ranks: Iterable[psutil.Process]) -> None:
        """Wait up to `grace` seconds for the processes to exit, then kill them and all that they started."""
        family = list(ranks)
        for process in self.started:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.poll() is None:
                    family += [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in self.started:
                process.wait(grace)
        kill(family)
        for process in self.started:
            process.wait()
        self._store = None


def kill(processes: Iterable[psutil.Process]) -> None:
    """Kill the processes, but for the janitors. Those empty /dev/shm of what the others leave, and then exit."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if not _JANITOR.search(" ".join(process.cmdline())):
                process.kill()


def describe_exit(code: int | None) -> str:
    """How a process ended, from its return code."""
    if code is None:
        return "died"
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
