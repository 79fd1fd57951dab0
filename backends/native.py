"""torch's own backends: gloo, and NCCL with gloo beside it for everything on the host.

The process groups here are not registered with `torch.distributed`. Their traffic never interleaves with DDP's,
and `destroy_process_group` does not end them.
"""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from compmodel.model import ComputationModel
from compmodel.topology import Launch

from .links import COLLECTIVE_TAG, FOREVER, PAIR_TAG, Links
from .rendezvous import meet
from .teardown import NcclTeardown

_WATCHDOG_SECONDS = 3.0
_OPS: dict[str, Any] = {"max": dist.ReduceOp.MAX, "sum": dist.ReduceOp.SUM} if dist.is_available() else {}


class GlooModel(ComputationModel):
    """gloo, through its sends: one up a tree and one down cost a fraction of its own small collectives."""

    torch_backend: ClassVar[str] = "gloo"

    def __init__(self, launch: Launch, timeout: float) -> None:
        super().__init__(launch, timeout)
        self._default_group: Any = None
        self._connect(meet(launch, timeout), timeout)

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        return None if dist.is_available() and dist.is_gloo_available() else "this build of torch has no gloo"

    def _connect(self, store: dist.Store, timeout: float) -> None:
        rank, size = self.topology.rank, self.topology.world_size
        self._store = store
        self._links = Links(dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, _duration(timeout)))
        self._parent, self._children = _tree(rank, size)

    def subgroup(self, ranks: Sequence[int]) -> ComputationModel | None:
        if self.topology.rank not in ranks:
            return None
        model = self._copy_for(ranks)
        model._default_group = None
        model._connect(dist.PrefixStore(f"group {list(ranks)}", self._store), self.timeout)
        return model

    def merge_frame(self, frame: torch.Tensor) -> None:
        self._links.merge(frame, self._parent, self._children, COLLECTIVE_TAG)

    def merge_frame_with(self, frame: torch.Tensor, peer: int) -> None:
        parent, children = (peer, []) if peer < self.topology.rank else (None, [peer])
        self._links.merge(frame, parent, children, PAIR_TAG)

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = _OPS[op], FOREVER
        self._links.group.allreduce([tensor], options).wait()

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        size = self.topology.world_size
        parent, children = _tree((self.topology.rank - src) % size, size)
        if parent is not None:
            self._links.transfer([((parent + src) % size, tensor)], [])
        for child in reversed(children):
            self._links.transfer([], [((child + src) % size, tensor)])

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> None:
        self.all_to_all(tensors, [tensors[self.topology.rank]] * len(tensors), 0)

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> None:
        rank, size = self.topology.rank, self.topology.world_size
        # Each rank starts with its neighbour, so that they do not all send to one at once.
        peers = [(rank + step) % size for step in range(1, size)]
        incoming = [(peer, outputs[peer]) for peer in peers if outputs[peer].numel()]
        self._links.transfer(incoming, [(peer, inputs[peer]) for peer in peers if inputs[peer].numel()])

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        self._links.transfer([], [(dst, tensor)], PAIR_TAG)

    def recv(self, tensor: torch.Tensor, src: int) -> None:
        self._links.transfer([(src, tensor)], [], PAIR_TAG)

    def set_timeout(self, seconds: float) -> None:
        # The watchdog acts first, and names the rank.
        self._links.last_resort = _duration(seconds + _WATCHDOG_SECONDS)

    def interrupt(self) -> None:
        super().interrupt()
        self._links.cut()

    def post_note(self, note: bytes) -> None:
        self._store.set(f"note/{self.topology.rank}", note)  # type: ignore[arg-type]

    def read_notes(self) -> dict[int, bytes]:
        keys = {rank: f"note/{rank}" for rank in range(self.topology.world_size)}
        return {rank: self._store.get(key) for rank, key in keys.items() if self._store.check([key])}

    def start_process_group(self) -> bool:
        if not dist.is_initialized():
            rank, size = self.topology.rank, self.topology.world_size
            # The program may destroy the group, and have it made again.
            store = dist.PrefixStore(f"default {self._store.add(f'defaults/{rank}', 1)}", self._store)
            dist.init_process_group(
                self.torch_backend, store=store, rank=rank, world_size=size, timeout=_duration(self.timeout)
            )
            self._default_group = dist.group.WORLD
        return True

    def close(self, failed: bool) -> None:
        if self._give_up_default_group():
            dist.destroy_process_group()
        self.interrupt()
        self._links.close()

    def _give_up_default_group(self) -> bool:
        """Whether torch's default group is the one that this model made. It says so once."""
        made, self._default_group = self._default_group, None
        return made is not None and made is dist.group.WORLD


class NcclModel(GlooModel):
    """CUDA tensors go by NCCL, on the caller's stream. Frames and host data go by gloo, and never touch a GPU."""

    torch_backend = "nccl"

    def __init__(self, launch: Launch, timeout: float) -> None:
        super().__init__(launch, timeout)
        self._teardown = NcclTeardown(self)

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        if not (dist.is_available() and dist.is_nccl_available() and torch.cuda.is_available()):
            return "torch sees no CUDA device, or was built without NCCL. Use gloo."
        local_ranks, gpus = (launch and launch.topology.nproc_per_node) or 1, torch.cuda.device_count()
        # Other launchers may show each rank only its own GPU.
        if local_ranks > gpus and (gpus > 1 or (launch and launch.launcher in ("torchrun", "cm.spawn"))):
            return f"{local_ranks} ranks would share {gpus} GPUs, which NCCL does not allow."
        return None

    @property
    def direct_device(self) -> torch.device:  # type: ignore[override]
        """This rank's GPU."""
        return self.device

    def _connect(self, store: dist.Store, timeout: float) -> None:
        super()._connect(store, timeout)
        self._nccl_group: Any = None

    @property
    def _nccl(self) -> Any:
        """Made at the first CUDA tensor. NCCL connects at its first call, so the ranks need not be in step here."""
        if self._nccl_group is None:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _duration(self.timeout)
            store = dist.PrefixStore("nccl", self._store)
            self._nccl_group = dist.ProcessGroupNCCL(store, self.topology.rank, self.topology.world_size, options)
        return self._nccl_group

    # NCCL's `wait` only makes the current stream wait. The host goes on.

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        if tensor.is_cuda:
            self._nccl.allreduce(tensor, _OPS[op]).wait()
        else:
            super().all_reduce(tensor, op)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        if tensor.is_cuda:
            self._nccl.broadcast(tensor, src).wait()
        else:
            super().broadcast(tensor, src)

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> None:
        if tensors[0].is_cuda:
            # With unequal lengths torch makes this a group of broadcasts, one from each rank.
            self._nccl.allgather([list(tensors)], [tensors[self.topology.rank]]).wait()
        else:
            super().all_gather(tensors)

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> None:
        if inputs[0].is_cuda:
            self._nccl.alltoall(list(outputs), list(inputs), dist.AllToAllOptions()).wait()
        else:
            super().all_to_all(outputs, inputs, width)

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        if tensor.is_cuda:
            self._nccl.send([tensor], dst, 0).wait()
        else:
            super().send(tensor, dst)

    def recv(self, tensor: torch.Tensor, src: int) -> None:
        if tensor.is_cuda:
            self._nccl.recv([tensor], src, 0).wait()
        else:
            super().recv(tensor, src)

    def close(self, failed: bool) -> None:
        self._teardown.add(self._nccl_group, failed or self.interrupted)
        self._nccl_group = None
        if self._teardown.world() is self:  # It is closed after its subgroups.
            self._teardown.run(self._give_up_default_group())
        super().close(failed)


@functools.lru_cache(16)
def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, FOREVER.total_seconds()))


def _tree(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children in the binomial tree with root 0. The child with the smallest subtree is first."""
    lowest_bit = rank & -rank or size
    children = [rank + (1 << bit) for bit in range(size.bit_length()) if 1 << bit < min(lowest_bit, size - rank)]
    return (rank - lowest_bit if rank else None), children
