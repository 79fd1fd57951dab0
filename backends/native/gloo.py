"""gloo, through its sends: one up a tree and one down cost a fraction of its own small collectives."""

import functools
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from compmodel.model import ComputationModel, Wait
from compmodel.topology import Launch

from .links import COLLECTIVE, FOREVER, PAIR, Links, Mesh
from .notes import Notes
from .rendezvous import meet

_WATCHDOG_SECONDS = 3.0
# How many notes a waiting member of a subgroup reads in a second, at most.
_NOTES_A_SECOND = 100


class GlooModel(ComputationModel):
    """The job has one mesh of connections, and all its subgroups share a second, so that neither fails the other."""

    torch_backend: ClassVar[str] = "gloo"
    overlaps = True

    def __init__(self, launch: Launch, timeout: float) -> None:
        super().__init__(launch, timeout)
        self._meshes: list[Mesh] = []
        self._subgroups = itertools.count()
        self._closed_notes: list[Notes] = []
        """Of subgroups. They are released when the next is made, at which time the store is known to be there."""
        self._is_subgroup = False
        self._open(meet(launch, timeout))
        self._links = Links(self._connect(timeout), range(self.topology.world_size), is_shared=False)

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        return None if dist.is_available() and dist.is_gloo_available() else "this build of torch has no gloo"

    def _open(self, store: dist.Store) -> None:
        """Set up what each model has for itself."""
        rank, size = self.topology.rank, self.topology.world_size
        self._store, self._notes = store, Notes(store, rank, size)
        self._parent, self._children = _tree(rank, size)
        self._default_group: Any = None

    def _connect(self, timeout: float) -> Mesh:
        store = dist.PrefixStore(f"gloo {len(self._meshes)}", self._store)
        group = dist.ProcessGroupGloo(store, self.topology.rank, self.topology.world_size, duration(timeout))
        self._meshes.append(Mesh(group))
        return self._meshes[-1]

    def subgroup(self, ranks: Sequence[int]) -> ComputationModel | None:
        number, mesh = next(self._subgroups), self._meshes[1] if self._meshes[1:] else self._connect(self.timeout)
        while self._closed_notes:
            self._closed_notes.pop().release()
        if self.topology.rank not in ranks:
            return None
        model = self._copy_for(ranks)
        model._open(dist.PrefixStore(f"group {number}", self._store))
        model._links, model._is_subgroup = Links(mesh, ranks, is_shared=True), True
        # A member that leaves closes no connection, so the others must read that it has.
        model.notes_interval = max(len(ranks) / _NOTES_A_SECOND, 0.5)
        return model

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        """`summable` is empty, so `op` is always `max`."""
        self._links.merge(tensor, self._parent, self._children, COLLECTIVE)

    def merge_frame_with(self, frame: torch.Tensor, peer: int) -> None:
        parent, children = (peer, []) if peer < self.topology.rank else (None, [peer])
        self._links.merge(frame, parent, children, PAIR)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        size = self.topology.world_size
        parent, children = _tree((self.topology.rank - src) % size, size)
        if parent is not None:
            self._links.start([((parent + src) % size, tensor)], [])()
        for child in reversed(children):
            self._links.start([], [((child + src) % size, tensor)])()

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> Wait | None:
        return self.all_to_all(tensors, [tensors[self.topology.rank]] * len(tensors), 0)

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> Wait | None:
        rank, size = self.topology.rank, self.topology.world_size
        # Each rank starts with its neighbour, so that they do not all send to one at once.
        peers = [(rank + step) % size for step in range(1, size)]
        incoming = [(peer, outputs[peer]) for peer in peers if outputs[peer].numel()]
        return self._links.start(incoming, [(peer, inputs[peer]) for peer in peers if inputs[peer].numel()])

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        self._links.start([], [(dst, tensor)], PAIR)()

    def recv(self, tensor: torch.Tensor, src: int) -> None:
        self._links.start([(src, tensor)], [], PAIR)()

    def set_timeout(self, seconds: float) -> None:
        # The watchdog acts first, and names the rank.
        self._links.last_resort = duration(seconds + _WATCHDOG_SECONDS)

    def interrupt(self) -> None:
        super().interrupt()
        self._links.interrupt()

    def post_note(self, note: bytes) -> None:
        self._notes.post(note)

    def read_notes(self) -> dict[int, bytes] | None:
        return self._notes.read()

    def start_process_group(self) -> bool:
        if not dist.is_initialized():
            rank, size = self.topology.rank, self.topology.world_size
            # The program may destroy the group, and have it made again.
            store = dist.PrefixStore(f"default {self._store.add(f'defaults/{rank}', 1)}", self._store)
            dist.init_process_group(
                self.torch_backend, store=store, rank=rank, world_size=size, timeout=duration(self.timeout)
            )
            self._default_group = dist.group.WORLD
        return True

    def close(self, failed: bool) -> None:
        if self._give_up_default_group():
            dist.destroy_process_group()
        self.interrupt()
        if self._is_subgroup:
            self._closed_notes.append(self._notes)
        else:
            for mesh in self._meshes:
                mesh.close()

    def _give_up_default_group(self) -> bool:
        """Whether torch's default group is the one that this model made. It says so once."""
        made, self._default_group = self._default_group, None
        return made is not None and made is dist.group.WORLD


@functools.lru_cache(16)
def duration(seconds: float) -> timedelta:
    """A timeout as torch takes it."""
    return timedelta(seconds=min(seconds, FOREVER.total_seconds()))


def _tree(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children in the binomial tree with root 0. The child with the smallest subtree is first."""
    lowest_bit = rank & -rank or size
    children = [rank + (1 << bit) for bit in range(size.bit_length()) if 1 << bit < min(lowest_bit, size - rank)]
    return (rank - lowest_bit if rank else None), children
