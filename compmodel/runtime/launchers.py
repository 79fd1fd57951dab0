"""Reads a rank's place in the job from its launcher's environment variables."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import psutil

from compmodel.errors import SetupError
from compmodel.topology import ALONE, Launch, Origin, Topology

Environment = Mapping[str, str]
NO_LAUNCHER = Launch("none", ALONE, ("serial",))
TORCH_BACKENDS = ("nccl", "gloo")
_LOOPBACK = "127.0.0.1"


class Launcher:
    """A launcher that speaks through environment variables."""

    name: ClassVar[str]
    origin: ClassVar[Origin] = Origin.OTHER
    backends: ClassVar[tuple[str, ...]] = TORCH_BACKENDS
    variables: ClassVar[dict[str, str]]
    """The variable for each field of `Topology` that the launcher gives."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment

    def text(self, variable: str) -> str:
        """A variable's value, which is empty if it is not set."""
        return self.environment.get(variable, "").strip()

    def number(self, variable: str) -> int | None:
        """A variable's value as a count."""
        text = self.text(variable)
        if text and not re.fullmatch(r"\d{1,9}", text, re.ASCII):
            raise SetupError(f"{variable}={text[:40]!r} is not a whole number. It should come from {self.name}.")
        return int(text) if text else None

    def is_present(self) -> bool:
        """Whether this launcher started the process."""
        return bool(self.text(self.variables["rank"]))

    def topology(self) -> Topology:
        """The fields that the launcher gives, and those that follow from them."""
        fields = {field: self.number(variable) for field, variable in self.variables.items()}
        if fields["world_size"] == 1 and not fields["rank"]:
            return ALONE
        for index, count in (("rank", "world_size"), ("local_rank", "nproc_per_node"), ("node_rank", "nnodes")):
            position, total = fields.get(index), fields.get(count)
            if index == "rank" and (position is None or total is None):
                absent, given = (index, count) if position is None else (count, index)
                raise SetupError(
                    f"{self.variables[absent]} is not set, though {self.variables[given]} is. "
                    f"Start the job with {self.name}, set both, or unset both to run alone."
                )
            if position is not None and total is not None and position >= total:
                raise SetupError(
                    f"{self.variables[index]}={position} must be less than {self.variables[count]}={total}"
                )
        topology = Topology(**fields)  # type: ignore[arg-type]
        if topology.nproc_per_node == topology.world_size or topology.nnodes == 1:
            return topology.completed_by(Topology(0, 0, topology.rank, topology.world_size, 1, 0))
        return topology

    def meeting_place(self, topology: Topology) -> tuple[str | None, str | None]:
        """The host of rank 0, and a name that only this job's ranks share, for when the environment names no master."""
        return None, None

    def launch(self) -> Launch:
        """All that the launcher says."""
        topology = self.topology()
        host, port = self.text("MASTER_ADDR"), self.number("MASTER_PORT")
        if not host or not port:
            first_host, job = self.meeting_place(topology)
            # Below the ports that the kernel hands out by itself.
            host, port = host or first_host or "", port or (20000 + zlib.crc32(job.encode()) % 10000 if job else None)
        if port and port > 65535:
            raise SetupError(f"MASTER_PORT={port} is not a port")
        address = f"tcp://{f'[{host}]' if ':' in host and '[' not in host else host}:{port}" if host and port else None
        return Launch(
            self.name, topology, self.backends, address, "MASTER_PORT" if host else "MASTER_ADDR", origin=self.origin
        )


class Torchrun(Launcher):
    """`torchrun`, and the many tools that set its variables."""

    name = "torchrun"
    origin = Origin.TORCHRUN
    backends = ("xla", *TORCH_BACKENDS)
    variables: ClassVar = {
        "rank": "RANK",
        "world_size": "WORLD_SIZE",
        "local_rank": "LOCAL_RANK",
        "nproc_per_node": "LOCAL_WORLD_SIZE",
        "nnodes": "GROUP_WORLD_SIZE",
        "node_rank": "GROUP_RANK",
    }


class _ChildOfAgent(Launcher):
    def meeting_place(self, topology: Topology) -> tuple[str | None, str | None]:
        """On one host, the ranks share the nearest ancestor that is not a rank itself: the launcher's agent."""
        if topology.nnodes != 1:
            return None, None
        for ancestor in psutil.Process().parents():
            try:
                if self.variables["rank"] in ancestor.environ():
                    continue
            except psutil.AccessDenied:
                pass
            return _LOOPBACK, str(ancestor.pid)
        return _LOOPBACK, None


class Horovodrun(_ChildOfAgent):
    """`horovodrun --gloo`. Its cross rank counts only the hosts that have this local rank, so it is no node rank."""

    name = "horovodrun"
    backends = ("horovod",)
    variables: ClassVar = {
        "rank": "HOROVOD_RANK",
        "world_size": "HOROVOD_SIZE",
        "local_rank": "HOROVOD_LOCAL_RANK",
        "nproc_per_node": "HOROVOD_LOCAL_SIZE",
    }


class OpenMpi(_ChildOfAgent):
    """Open MPI's `mpiexec`. Its `NODE_RANK` is not a node's index."""

    name = "Open MPI"
    backends = ("mpi", *TORCH_BACKENDS)
    variables: ClassVar = {
        "rank": "OMPI_COMM_WORLD_RANK",
        "world_size": "OMPI_COMM_WORLD_SIZE",
        "local_rank": "OMPI_COMM_WORLD_LOCAL_RANK",
        "nproc_per_node": "OMPI_COMM_WORLD_LOCAL_SIZE",
    }


class Hydra(_ChildOfAgent):
    """The `mpiexec` of MPICH and Intel MPI."""

    name = "Hydra"
    backends = OpenMpi.backends
    variables: ClassVar = {
        "rank": "PMI_RANK",
        "world_size": "PMI_SIZE",
        "local_rank": "MPI_LOCALRANKID",
        "nproc_per_node": "MPI_LOCALNRANKS",
    }

    def is_present(self) -> bool:
        """`srun --mpi=pmi2` sets the `PMI_` variables too, but not Hydra's own."""
        return super().is_present() and (bool(self.text("MPI_LOCALRANKID")) or not Srun(self.environment).is_present())


class Srun(Launcher):
    """A SLURM step."""

    name = "srun"
    variables: ClassVar = {
        "rank": "SLURM_PROCID",
        "world_size": "SLURM_STEP_NUM_TASKS",
        "local_rank": "SLURM_LOCALID",
        "nnodes": "SLURM_STEP_NUM_NODES",
        "node_rank": "SLURM_NODEID",
    }

    def is_present(self) -> bool:
        """A batch script has a `SLURM_PROCID` too, but it is one process however many tasks it asked for."""
        return bool(self.text("SLURM_STEP_NUM_TASKS"))

    def topology(self) -> Topology:
        if self._is_interactive():
            return ALONE
        topology = super().topology()
        counts, node = self.text("SLURM_STEP_TASKS_PER_NODE"), topology.node_rank
        if not counts or node is None or topology.nproc_per_node:
            return topology
        for run in counts.split(","):  # Such as `2(x3),1`.
            if not (match := re.fullmatch(r"\s*(\d{1,9})(?:\(x(\d{1,9})\))?\s*", run, re.ASCII)):
                break
            node -= int(match[2] or 1)
            if node < 0:
                return replace(topology, nproc_per_node=int(match[1]))
        raise SetupError(f"SLURM_STEP_TASKS_PER_NODE={counts[:40]!r} has no count for node {topology.node_rank}")

    def _is_interactive(self) -> bool:
        """Whether this was typed into `srun --pty bash`. The step's other shells had no terminal, and have exited."""
        if not (self.text("SLURM_PTY_PORT") and (task := self.number("SLURM_TASK_PID"))):
            return False
        try:
            program, *arguments = psutil.Process(task).cmdline()
        except (psutil.Error, ValueError):
            return False
        return program.endswith("sh") and all(argument.startswith("-") for argument in arguments)

    def meeting_place(self, topology: Topology) -> tuple[str | None, str | None]:
        first = re.match(r"(?:[^,\[\]]|\[[^\]]*\])*", self.text("SLURM_STEP_NODELIST"))  # Such as `n[010-012],m7`.
        host = re.sub(r"\[([^,\]-]*)[^\]]*\]", r"\1", first[0] if first else "")
        return host, f"{self.text('SLURM_JOB_ID')}.{self.text('SLURM_STEP_ID')}"


# An inner launcher comes before the one that may have started it.
LAUNCHERS = (Torchrun, Horovodrun, OpenMpi, Hydra, Srun)


def from_environment(environment: Environment = os.environ) -> Launch:
    """The launch that the environment describes."""
    launchers = [launcher(environment) for launcher in LAUNCHERS]
    # A size without a rank is an error only if no launcher is present: batch scripts often export `WORLD_SIZE`.
    found = [launcher for launcher in launchers if launcher.is_present()]
    found = found or [launcher for launcher in launchers if launcher.text(launcher.variables["world_size"])]
    return found[0].launch() if found else NO_LAUNCHER
