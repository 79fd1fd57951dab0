"""Reads a rank's place in the job from its launcher's environment variables."""

import contextlib
import multiprocessing
import os
import re
import sys
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import psutil

from compmodel.errors import SetupError
from compmodel.runtime import registry
from compmodel.topology import ALONE, Launch, Origin, Topology

Environment = Mapping[str, str]
NO_LAUNCHER = Launch("none", ALONE, ("serial",))
TORCH_BACKENDS = ("nccl", "gloo")
_MPI_BACKENDS = ("nccl", "mpi", "gloo")
_IMPORTER = os.getpid()
_LOOPBACK = "127.0.0.1"


class Launcher:
    """A launcher that speaks through environment variables."""

    name: ClassVar[str]
    origin: ClassVar[Origin] = Origin.OTHER
    backends: ClassVar[tuple[str, ...]] = TORCH_BACKENDS
    variables: ClassVar[dict[str, str]]
    """The variable for each field of `Topology` that the launcher gives."""
    alternatives: ClassVar[dict[str, str]] = {}
    """For some of those variables, another that is read if it is not set."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.names = {
            field: self.alternatives[name]
            if self.text(self.alternatives.get(name, "")) and not self.text(name)
            else name
            for field, name in self.variables.items()
        }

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
        fields = {field: self.number(variable) for field, variable in self.names.items()}
        if fields["world_size"] is None and fields["rank"] is not None and "mpi" in self.backends:
            fields["world_size"] = _size_by_mpi(fields["rank"])
        if fields["world_size"] == 1 and not fields["rank"]:
            return ALONE
        for index, count in (("rank", "world_size"), ("local_rank", "nproc_per_node"), ("node_rank", "nnodes")):
            position, total = fields.get(index), fields.get(count)
            if index == "rank" and (position is None or total is None):
                absent, given = (index, count) if position is None else (count, index)
                raise SetupError(
                    f"{self.names[absent]} is not set, though {self.names[given]} is. "
                    f"Start the job with {self.name}, set both, or unset both to run alone."
                )
            if position is not None and total is not None and position >= total:
                raise SetupError(f"{self.names[index]}={position} must be less than {self.names[count]}={total}")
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
    alternatives: ClassVar = {"LOCAL_WORLD_SIZE": "LOCAL_SIZE"}  # DeepSpeed's.


class Lightning(Launcher):
    """The ranks that Lightning's first process starts, which run the script from its top. They are given no `RANK`."""

    name = "Lightning"
    variables: ClassVar = {"rank": "LOCAL_RANK", "world_size": "WORLD_SIZE", "local_rank": "LOCAL_RANK"}

    def is_present(self) -> bool:
        """On later nodes the rank cannot be worked out."""
        return super().is_present() and self.text("NODE_RANK") == "0" and bool(self.text("WORLD_SIZE"))

    def launch(self) -> Launch:
        obstacle = (
            "Lightning's first process ran this line alone, before it started the other ranks. Make the call after "
            "Lightning has made its process group, as in a hook, or start the script with torchrun."
        )
        return replace(super().launch(), obstacle=obstacle if self.topology().world_size > 1 else None)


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
    backends = _MPI_BACKENDS
    variables: ClassVar = {
        "rank": "OMPI_COMM_WORLD_RANK",
        "world_size": "OMPI_COMM_WORLD_SIZE",
        "local_rank": "OMPI_COMM_WORLD_LOCAL_RANK",
        "nproc_per_node": "OMPI_COMM_WORLD_LOCAL_SIZE",
    }


class Hydra(_ChildOfAgent):
    """The `mpiexec` of MPICH and Intel MPI."""

    name = "Hydra"
    backends = _MPI_BACKENDS
    variables: ClassVar = {
        "rank": "PMI_RANK",
        "world_size": "PMI_SIZE",
        "local_rank": "MPI_LOCALRANKID",
        "nproc_per_node": "MPI_LOCALNRANKS",
    }
    alternatives: ClassVar = {"MPI_LOCALRANKID": "PMI_LOCAL_RANK", "MPI_LOCALNRANKS": "PMI_LOCAL_SIZE"}  # Cray's.

    def is_present(self) -> bool:
        """Others set the `PMI_` variables too, but not Hydra's own."""
        others = (launcher(self.environment) for launcher in (Mvapich, Jsrun, Pals, Flux, Srun))
        return super().is_present() and (bool(self.text("MPI_LOCALRANKID")) or not any(o.is_present() for o in others))


class Mvapich(_ChildOfAgent):
    """MVAPICH's `mpirun_rsh`."""

    name = "MVAPICH"
    backends = _MPI_BACKENDS
    variables: ClassVar = {
        "rank": "MV2_COMM_WORLD_RANK",
        "world_size": "MV2_COMM_WORLD_SIZE",
        "local_rank": "MV2_COMM_WORLD_LOCAL_RANK",
        "nproc_per_node": "MV2_COMM_WORLD_LOCAL_SIZE",
    }


class Jsrun(_ChildOfAgent):
    """LSF's `jsrun`."""

    name = "jsrun"
    backends = _MPI_BACKENDS
    variables: ClassVar = {
        "rank": "JSM_NAMESPACE_RANK",
        "world_size": "JSM_NAMESPACE_SIZE",
        "local_rank": "JSM_NAMESPACE_LOCAL_RANK",
        "nproc_per_node": "JSM_NAMESPACE_LOCAL_SIZE",
    }


class Pals(_ChildOfAgent):
    """The `mpiexec` of HPE Cray systems."""

    name = "PALS"
    backends = _MPI_BACKENDS
    variables: ClassVar = {
        "rank": "PALS_RANKID",
        "world_size": "PMI_SIZE",
        "local_rank": "PALS_LOCAL_RANKID",
        "nproc_per_node": "PALS_LOCAL_SIZE",
    }
    alternatives: ClassVar = {"PMI_SIZE": "WORLD_SIZE"}


class Flux(_ChildOfAgent):
    """`flux run`."""

    name = "Flux"
    backends = _MPI_BACKENDS
    variables: ClassVar = {
        "rank": "FLUX_TASK_RANK",
        "world_size": "FLUX_JOB_SIZE",
        "local_rank": "FLUX_TASK_LOCAL_ID",
        "nnodes": "FLUX_JOB_NNODES",
    }


class Pmix(Launcher):
    """Any other launcher that speaks PMIx, which gives only the rank."""

    name = "a PMIx launcher"
    backends = _MPI_BACKENDS
    variables: ClassVar = {"rank": "PMIX_RANK", "world_size": "WORLD_SIZE"}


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
LAUNCHERS = (Torchrun, Horovodrun, OpenMpi, Hydra, Mvapich, Jsrun, Pals, Flux, Srun, Pmix, Lightning)


def _size_by_mpi(rank: int) -> int | None:
    """It starts MPI. One that does not belong to the launcher would find every rank alone, and is not believed."""
    is_child = os.getpid() != _IMPORTER or multiprocessing.parent_process() is not None
    if is_child and "mpi4py.MPI" not in sys.modules:  # It would join in its rank's place.
        return None
    with contextlib.suppress(ImportError, KeyError, SetupError):
        found = registry.load("mpi").ask_topology()
        return found.world_size if found and found.rank == rank and found.world_size > 1 else None
    return None


def from_environment(environment: Environment = os.environ) -> Launch:
    """The launch that the environment describes."""
    launchers = [launcher(environment) for launcher in LAUNCHERS]
    # A size without a rank is an error only if no launcher is present: batch scripts often export `WORLD_SIZE`.
    found = [launcher for launcher in launchers if launcher.is_present()]
    found = found or [launcher for launcher in launchers if launcher.text(launcher.variables["world_size"])]
    return found[0].launch() if found else NO_LAUNCHER
