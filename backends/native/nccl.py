"""NCCL, for CUDA tensors."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from compmodel import torch_private
from compmodel.model import Wait
from compmodel.topology import Launch, Origin
from compmodel.waiting import Deadline, Task, pool

from .gloo import GlooModel, duration

_TEARDOWN_SECONDS = 10.0


class NcclModel(GlooModel):
    """CUDA tensors go by NCCL, on the caller's stream. Rounds and host data go as under gloo, and never touch a GPU."""

    def __init__(self, launch: Launch, timeout: float) -> None:
        super().__init__(launch, timeout)
        self._teardown = Teardown()

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        if not (dist.is_available() and dist.is_nccl_available() and torch.cuda.is_available()):
            return "torch sees no CUDA device, or was built without NCCL. Use gloo."
        local_ranks, gpus = (launch and launch.topology.nproc_per_node) or 1, torch.cuda.device_count()
        # Other launchers may show each rank only its own GPU.
        if local_ranks > gpus and (gpus > 1 or (launch and launch.origin in (Origin.TORCHRUN, Origin.SPAWN))):
            return f"{local_ranks} ranks would share {gpus} GPUs, which NCCL does not allow."
        if launch and "mpi" in launch.backends and importlib.util.find_spec("mpi4py"):
            if launch.address is None:
                return f"{launch.missing} is not set, so only MPI can join the ranks. Set it to use NCCL."
            if local_ranks > gpus:
                return "the ranks may share a GPU. If each has its own, ask for nccl by name."
        return None

    @property
    def direct_device(self) -> torch.device:  # type: ignore[override]
        """This rank's GPU, as it was at the first CUDA tensor. Another would need all ranks to connect again."""
        return self._nccl_device or self.device

    def _open(self, store: dist.Store) -> None:
        super()._open(store)
        self._communicators: dict[tuple[int, ...], Any] = {}
        """By their members: all ranks for collectives, and two for messages, which the others do not attend."""
        self._nccl_device: torch.device | None = None

    def _communicator(self, peer: int | None) -> Any:
        """That of all ranks, or of this one and a peer. The first use waits for its other members."""
        rank = self.topology.rank
        key = () if peer is None else (min(rank, peer), max(rank, peer))
        if key not in self._communicators:
            members, name = key or range(self.topology.world_size), "-".join(map(str, (self._name, *key)))
            options = torch_private.nccl_options(duration(self.timeout), name, [self._links.ranks[n] for n in members])
            self._nccl_device = device = self.direct_device
            # Without a device, the NCCL that connects at once takes the GPU of the local rank.
            arguments = (options, device) if _connects_at_once() else (options,)
            store = dist.PrefixStore(f"nccl {name}", self._store)
            self._communicators[key] = dist.ProcessGroupNCCL(store, members.index(rank), len(members), *arguments)
        return self._communicators[key]

    def _launch(self, method: str, *arguments: Any, peer: int | None = None) -> Wait:
        """Queue one of NCCL's calls. Its `wait` only makes the current stream wait, and the host goes on."""
        # Some of torch's calls use the current device, and would create a context on GPU 0.
        with torch.cuda.device(self.direct_device):
            return getattr(self._communicator(peer), method)(*arguments).wait  # type: ignore[no-any-return]

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        if tensor.is_cuda:
            self._launch("allreduce", tensor, getattr(dist.ReduceOp, op.upper()))()
        else:
            super().all_reduce(tensor, op)

    def broadcast(self, tensor: torch.Tensor, src: int) -> Wait | None:
        return self._launch("broadcast", tensor, src) if tensor.is_cuda else super().broadcast(tensor, src)

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> Wait | None:
        if not tensors[0].is_cuda:
            return super().all_gather(tensors)
        # With unequal lengths torch makes this a group of broadcasts, one from each rank.
        return self._launch("allgather", [list(tensors)], [tensors[self.topology.rank]])

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> Wait | None:
        if not inputs[0].is_cuda:
            return super().all_to_all(outputs, inputs, width)
        return self._launch("alltoall", list(outputs), list(inputs), dist.AllToAllOptions())

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        """Of a CUDA tensor."""
        self._launch("send", [tensor], int(dst > self.topology.rank), 0, peer=dst)()

    def recv(self, tensor: torch.Tensor, src: int) -> None:
        """Of a CUDA tensor."""
        self._launch("recv", [tensor], int(src > self.topology.rank), 0, peer=src)()

    def start_process_group(self) -> bool:
        was_offered = self._is_default_offered and self._default_group is not None
        if was_offered and self._default_group.bound_device_id not in (None, device := self.device):
            # The program has selected another GPU since it joined, and NCCL has waited for its first call to connect.
            self._default_group.bound_device_id = self._default_group.get_backend(device).bound_device_id = device
        return super().start_process_group()

    def _default_group_options(self) -> dict[str, Any]:
        # What the program has not asked for must take any tensor, and put nothing on the GPU until it is used.
        options: dict[str, Any] = {"backend": "cpu:gloo,cuda:nccl" if self._is_default_offered else "nccl"}
        if torch.__version__ >= "2.15":  # From then on "nccl" is bound to a GPU, by default that of the local rank.
            options["device_id"] = self.device
        if self._is_default_offered and hasattr(dist.ProcessGroupNCCL.Options, "lazy_init"):
            options["pg_options"] = dist.ProcessGroupNCCL.Options()
            options["pg_options"].lazy_init = True
        return options

    def close(self, failed: bool) -> None:
        self._teardown.has_failed |= failed or self.interrupted
        while self._communicators:
            self._teardown.add(self._communicators.popitem()[1])
        if not self._is_subgroup:  # It is closed after its subgroups.
            self._teardown.finish(self._give_up_default_group())
        super().close(failed)


def _connects_at_once() -> bool:
    """Whether `ProcessGroupNCCL` is torch's rewritten one, whose constructor connects."""
    return dist.ProcessGroupNCCL.__name__ == "ProcessGroupNCCL2"


class Teardown:
    """Ends a job's communicators, each on a thread.

    Ending one may wait for the other ranks of the node, and aborting one waits for the stuck kernels of any other.
    """

    def __init__(self) -> None:
        self._tasks: list[Task[Any]] = []
        self.has_failed = False

    def add(self, communicator: Any) -> None:
        """Start to end it. A shutdown would wait for a failed job's work."""
        self._tasks.append(pool.start(communicator.abort if self.has_failed else communicator.shutdown))

    def finish(self, with_default_group: bool) -> None:
        """Wait for them all, but not for long."""
        if with_default_group:
            self._tasks.append(
                pool.start(torch_private.abort_default_group if self.has_failed else dist.destroy_process_group)
            )
        deadline = Deadline(_TEARDOWN_SECONDS)
        while self._tasks:
            self._tasks.pop().has_ended(deadline.timeout - deadline.waited)
