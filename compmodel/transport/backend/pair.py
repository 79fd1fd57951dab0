"""Two ranks as a model of their own, so that `send` and `recv` are a broadcast in a group of two."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compmodel.model import ComputationModel, PeerLost
from compmodel.topology import Topology


class PairModel(ComputationModel):
    """The primitives of this rank and `peer`, built on the point-to-point calls of `parent`."""

    def __init__(self, parent: Any, peer: int) -> None:
        self.topology = Topology(int(parent.topology.rank > peer), 2)
        self.direct_device = parent.direct_device
        self.notes_interval = parent.notes_interval
        self._parent = parent
        self._peer = peer

    @property
    def device(self) -> torch.device:
        device: torch.device = self._parent.device
        return device

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        """Only frames are reduced in a pair, so `op` is always `max`."""
        self._with_peer(self._parent.merge_frame_with, tensor)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        self._with_peer(self._parent.send if src == self.topology.rank else self._parent.recv, tensor)

    def _with_peer(self, primitive: Callable[[torch.Tensor, int], None], tensor: torch.Tensor) -> None:
        try:
            primitive(tensor, self._peer)
        except PeerLost as error:
            raise PeerLost(1 - self.topology.rank) from error

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> None:
        for src, tensor in enumerate(tensors):
            if len(tensor):
                self.broadcast(tensor, src)

    def interrupt(self) -> None:
        self._parent.interrupt()

    def set_timeout(self, seconds: float) -> None:
        self._parent.set_timeout(seconds)

    def post_note(self, note: bytes) -> None:
        self._parent.post_note(note)

    def read_notes(self) -> dict[int, bytes] | None:
        notes = self._parent.read_notes()
        return None if notes is None else {1 - self.topology.rank: notes.get(self._peer, b"")}
