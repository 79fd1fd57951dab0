"""Finds this rank's launch: from arguments, a live library, or the environment. Nothing here communicates."""

import os
import sys
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from compmodel.runtime.launchers import LAUNCHERS, NO_LAUNCHER, TORCH_BACKENDS, Torchrun, from_environment
from compmodel.topology import ALONE, Launch, Origin, Topology


def from_arguments(rank: int | None, world_size: int | None, local_rank: int | None, init_method: str | None) -> Launch:
    """The launch that the arguments of `initialize` describe. What they leave out is detected."""
    if rank is None and world_size is None:
        launch = detect()
    elif not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
        raise ValueError(f"rank={rank!r} and world_size={world_size!r} go together, with 0 <= rank < world_size")
    else:
        given = {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
        given |= {name: os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT")}
        launch = replace(Torchrun(given).launch(), launcher="arguments", origin=Origin.ARGUMENTS)
    if local_rank is not None:
        launch = replace(launch, topology=replace(launch.topology, local_rank=local_rank))
    return launch if init_method in (None, "env://") else replace(launch, address=init_method)


def detect() -> Launch:
    """This rank's launch. A live runtime knows better than the environment."""
    return _from_xla_runtime() or _from_process_group() or _with_live_library(from_environment())


def _with_live_library(launch: Launch) -> Launch:
    """The environment's launch, with the backend first that the program is evidently using."""
    # `horovodrun --mpi` sets only MPI's variables. A Horovod that was built for another torch lacks this function.
    if getattr(sys.modules.get("horovod.torch"), "is_initialized", bool)():
        return replace(launch, backends=tuple(dict.fromkeys(("horovod", *launch.backends))))
    if launch is NO_LAUNCHER and (_live_xla() or os.environ.get("PJRT_DEVICE", "").upper() == "TPU"):
        return replace(launch, backends=("xla", *launch.backends))
    return launch


def _from_process_group() -> Launch | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    topology = Topology(dist.get_rank(), dist.get_world_size())
    # Lightning sets the local rank, but no `RANK`.
    environment = {"RANK": str(topology.rank), "WORLD_SIZE": str(topology.world_size)}
    described = [launcher(os.environ) for launcher in LAUNCHERS if launcher(os.environ).is_present()]
    for launcher in described or [Torchrun({**os.environ, **environment})]:
        if all(launcher.text(launcher.names[f]) == str(getattr(topology, f)) for f in ("rank", "world_size")):
            topology = launcher.topology()
            break
    topology = ALONE if topology.world_size == 1 else topology
    backends = TORCH_BACKENDS if "nccl" in dist.get_backend_config() else TORCH_BACKENDS[1:]
    return Launch("the program's process group", topology, backends, origin=Origin.PROCESS_GROUP)


def _from_xla_runtime() -> Launch | None:
    if not ((xla := _live_xla()) and (size := xla._XLAC._xla_get_replication_devices_count())):
        return None
    topology = Topology(xla.runtime.global_ordinal(), size, xla.runtime.local_ordinal())
    return Launch("torch_xla.launch", topology, ("xla",), origin=Origin.XLA_LAUNCH)


def _live_xla() -> Any:
    xla = sys.modules.get("torch_xla")
    return xla if xla and xla._XLAC._xla_runtime_is_initialized() else None
