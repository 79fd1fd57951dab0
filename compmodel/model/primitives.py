"""The primitives that a backend may override for speed, and the abilities that it may add."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch

from compmodel import limits
from compmodel.topology import Topology
from compmodel.wire.buffers.memory import CPU
from compmodel.wire.frames import LEAST

Wait = Callable[[], object]
"""Blocks until a primitive that was only started is done."""


def complete(started: Wait | None) -> None:
    """Wait for a primitive, if it has returned before it was done."""
    if callable(started):
        started()


class Primitives(ABC):
    """Defaults that are built on `all_reduce`. All but the frames take uint8 tensors."""

    topology: Topology
    overlaps: bool = False
    """Whether `broadcast`, `all_gather` and `all_to_all` return a `Wait`, and make progress before it is called."""

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor, op: str) -> None: ...

    def merge_frame(self, frame: torch.Tensor) -> None:
        """The maximum of a small int32 tensor of fixed size. Every call opens with this."""
        self.all_reduce(frame, "max")

    def broadcast(self, tensor: torch.Tensor, src: int) -> Wait | None:
        """Copy the tensor of rank `src` to every rank."""
        return self.all_gather([tensor if rank == src else tensor[:0] for rank in range(self.topology.world_size)])

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> Wait | None:
        """Copy `tensors[r]` from each rank `r` to every rank. Lengths differ, and may be 0."""
        spans = [-(-len(tensor) // 4) for tensor in tensors]
        cells = torch.full((sum(spans),), LEAST, dtype=torch.int32, device=CPU)
        stripes = [part.view(torch.uint8)[: len(t)] for part, t in zip(cells.split(spans), tensors, strict=True)]
        stripes[self.topology.rank].copy_(tensors[self.topology.rank])
        self.all_reduce(cells, "max")
        for rank, (tensor, stripe) in enumerate(zip(tensors, stripes, strict=True)):
            if rank != self.topology.rank:
                tensor.copy_(stripe)
        return None

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> Wait | None:
        """Send `inputs[r]` to rank `r`, and receive `outputs[r]` from it. No tensor on any rank is longer than `width`.

        A rank's own two are empty.
        """
        rank, size = self.topology.rank, self.topology.world_size
        # Every rank gets each sender's whole table, so a step takes as many senders as fit in a chunk.
        at_once = max(limits.CHUNK_BYTES // (size * width or 1), 1)
        for first in range(0, size, at_once):
            senders = range(first, min(first + at_once, size))
            tables = [torch.zeros(size * (s in senders), width, dtype=torch.uint8, device=CPU) for s in range(size)]
            for row, tensor in zip(tables[rank], inputs, strict=False):
                row[: len(tensor)] = tensor
            complete(self.all_gather([table.view(-1) for table in tables]))
            for sender in senders:
                outputs[sender].copy_(tables[sender][rank, : len(outputs[sender])])
        return None


@runtime_checkable
class PointToPoint(Protocol):
    """What lets `cm.send` move tensors of the `direct_device` as they are. Both ranks call it on their main threads."""

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        """Send to one rank."""

    def recv(self, tensor: torch.Tensor, src: int) -> None:
        """Receive what `send` sent."""


class Mail(Protocol):
    """Bytes between the job's ranks, in order for each pair. Any thread may call it, and it never waits."""

    def post(self, data: bytes, dst: int) -> None:
        """Start to send."""

    def collect(self) -> tuple[int, memoryview] | None:
        """The sender and the bytes of the next `post` that has arrived, if one has."""


@runtime_checkable
class Subgroups(Protocol):
    """What `cm.new_group` needs of a model."""

    def subgroup(self, ranks: Sequence[int]) -> Any:
        """A new model of the sorted `ranks`, or `None` on other ranks. Called on every rank, in one order.

        Its calls must not pair with those of any other model, even one of the same ranks.
        """


@runtime_checkable
class Subsets(Protocol):
    """What a model needs so that only one rank of each host uses the network."""

    def subset(self, ranks: Sequence[int]) -> Any:
        """A model of the sorted `ranks`, or `None` on other ranks. Called on every rank of this model.

        It is used in turn with this one, never beside it, and is interrupted, timed and closed through this one.
        """
