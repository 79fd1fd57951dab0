"""gloo, through its sends: one up a tree and one down cost a fraction of its own small collectives."""

import functools
import itertools
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from compmodel import torch_private
from compmodel.model import ComputationModel, Wait
from compmodel.topology import Launch

from .links import FOREVER, Links, Mesh
from .network import INTERFACE_VARIABLE, connect, reaching_seconds
from .rendezvous import meet

# Among more ranks than this, a small all-gather costs its messages and not its bytes.
_FEW_RANKS, _SMALL_BYTES = 3, 64 * 1024


class GlooModel(ComputationModel):
    """The job and its subgroups share one mesh of connections."""

    overlaps = True

    def __init__(self, launch: Launch, timeout: float) -> None:
        super().__init__(launch, timeout)
        self._subgroups = itertools.count()
        self._is_subgroup, self._name = False, "compmodel"
        store, self._interface = meet(launch, timeout)
        self.interface = self._interface or os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0].strip() or None
        self._open(store)
        seconds = min(timeout, reaching_seconds(self.topology))
        mesh = Mesh(connect(dist.PrefixStore("gloo", store), self.topology, self._interface, seconds))
        self._links = Links(mesh, range(self.topology.world_size), self._raise_if_interrupted)

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        return None if dist.is_available() and dist.is_gloo_available() else "this build of torch has no gloo"

    def _open(self, store: dist.Store) -> None:
        """Set up what each model has for itself."""
        rank, size = self.topology.rank, self.topology.world_size
        self._store = store
        self._parent, self._children = _tree(rank, size)
        self._default_group: Any = None
        self._is_default_offered = False

    def subgroup(self, ranks: Sequence[int]) -> ComputationModel | None:
        number = next(self._subgroups)
        if self.topology.rank not in ranks:
            return None
        model = self._copy_for(ranks)
        model._open(dist.PrefixStore(f"group {number}", self._store))
        model._name = f"compmodel.{number}"
        model._links, model._is_subgroup = Links(self._links.mesh, ranks, model._raise_if_interrupted), True
        return model

    def subset(self, ranks: Sequence[int]) -> ComputationModel | None:
        if self.topology.rank not in ranks:
            return None
        model = self._copy_for(ranks)
        model._links = self._links.among(ranks)
        model._parent, model._children = _tree(model.topology.rank, len(ranks))
        return model

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        """`summable` is empty, so `op` is always `max`."""
        self._links.merge(tensor, self._parent, self._children)

    def broadcast(self, tensor: torch.Tensor, src: int) -> Wait | None:
        size = self.topology.world_size
        parent, children = _tree((self.topology.rank - src) % size, size)
        forward = functools.partial(
            self._links.start, [], [((child + src) % size, tensor) for child in reversed(children)]
        )
        if parent is None:
            return forward()
        received = self._links.start([((parent + src) % size, tensor)], [])
        return lambda: (received(), children and forward()())

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> Wait | None:
        rank, size = self.topology.rank, self.topology.world_size
        if size <= _FEW_RANKS or max(map(len, tensors)) > _SMALL_BYTES:
            return self.all_to_all(tensors, [tensors[rank]] * size, 0)
        # Bruck's algorithm: each round doubles what a rank has, so it sends log2(size) messages and not size - 1.
        rotated = [*tensors[rank:], *tensors[:rank]]
        ends = [0, *itertools.accumulate(map(len, rotated))]
        held = torch.cat([rotated[0], rotated[0].new_empty(ends[-1] - ends[1])])
        for distance in (1 << bit for bit in range((size - 1).bit_length())):
            count = min(distance, size - distance)
            incoming, outgoing = held[ends[distance] : ends[distance + count]], held[: ends[count]]
            self._links.start([((rank + distance) % size, incoming)], [((rank - distance) % size, outgoing)])()
        torch_private.copy_each(rotated[1:], held.split(list(map(len, rotated)))[1:])
        return None

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> Wait | None:
        rank, size = self.topology.rank, self.topology.world_size
        # Each rank starts with its neighbour, so that they do not all send to one at once.
        peers = [(rank + step) % size for step in range(1, size)]
        return self._links.start([(peer, outputs[peer]) for peer in peers], [(peer, inputs[peer]) for peer in peers])

    def start_process_group(self) -> bool:
        self._is_default_offered = False
        self._make_default_group()
        return True

    def offer_process_group(self) -> bool:
        self._is_default_offered = True
        self._make_default_group()
        return True

    def withdraw_process_group(self) -> None:
        if self._is_default_offered and self._give_up_default_group():
            dist.destroy_process_group()

    def _make_default_group(self) -> None:
        if not dist.is_initialized():
            rank, size = self.topology.rank, self.topology.world_size
            # The program may destroy the group, and have it made again.
            store = dist.PrefixStore(f"default {self._store.add(f'defaults/{rank}', 1)}", self._store)
            # For good, since the groups that the program makes later must find the same interface.
            os.environ |= {INTERFACE_VARIABLE: self._interface} if self._interface else {}
            options = {"timeout": duration(self.timeout), **self._default_group_options()}
            dist.init_process_group(store=store, rank=rank, world_size=size, **options)
            self._default_group = dist.group.WORLD

    def close(self, failed: bool) -> None:
        if self._give_up_default_group():
            dist.destroy_process_group()
        self.interrupt()
        if not self._is_subgroup:
            self._links.mesh.close()
            if self._interface and os.environ.get(INTERFACE_VARIABLE) == self._interface:
                del os.environ[INTERFACE_VARIABLE]

    def _default_group_options(self) -> dict[str, Any]:
        return {"backend": "gloo"}

    def _give_up_default_group(self) -> bool:
        """Whether torch's default group is the one that this model made. It says so once."""
        made, self._default_group = self._default_group, None
        return made is not None and made is dist.group.WORLD


def duration(seconds: float) -> timedelta:
    """A timeout as torch takes it."""
    return timedelta(seconds=min(seconds, FOREVER.total_seconds()))


def _tree(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children in the binomial tree with root 0. The child with the smallest subtree is first."""
    lowest_bit = rank & -rank or size
    children = [rank + (1 << bit) for bit in range(size.bit_length()) if 1 << bit < min(lowest_bit, size - rank)]
    return (rank - lowest_bit if rank else None), children
