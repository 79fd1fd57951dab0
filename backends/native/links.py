"""gloo's sends and receives, each waited for on a thread of the pool, so that the caller can walk away.

gloo cannot end one wait. When a connection closes, it does not even wake a transfer that has begun: a receive that is
half read, or a send whose write met the reset. Its timeout would, but that closes every connection, and would end a job
that was only suspended. A job's groups share one mesh, each with a tag of its own.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch

from compmodel import torch_private
from compmodel.model import PeerLost, Wait
from compmodel.waiting import pool

FOREVER = timedelta(days=365)
_UNUSED_TAG = 2**31 - 1

PeerTensor = tuple[int, torch.Tensor]


class _Transfer(NamedTuple):
    peer: int
    work: Any


class Mesh:
    """The connections of one gloo process group."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self._tags_taken = [0] * group.size()

    def take_tags(self, ranks: Sequence[int]) -> list[int]:
        """A new tag for each rank. Two ranks count alike, as they make groups in one order."""
        tags = [self._tags_taken[rank] for rank in ranks]
        for rank in ranks:
            self._tags_taken[rank] += 1
        return tags

    def close(self) -> None:
        """A receive that times out makes gloo close gently. Its reset would discard what a slow peer has yet to get."""
        group, self.group = self.group, None
        peers = set(range(group.size())) - {group.rank()} if group else ()
        for rank, context in itertools.product(peers, range(torch_private.gloo_contexts(group) if peers else 0)):
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG - context).wait(timedelta(milliseconds=1))


class Links:
    """One model's use of a mesh, between those of its `ranks`. A failed transfer raises `PeerLost`.

    `check` ends a wait by raising.
    """

    def __init__(self, mesh: Mesh, ranks: Sequence[int], check: Callable[[], object]) -> None:
        self.mesh, self.ranks, self._tags, self._check = mesh, ranks, mesh.take_tags(ranks), check

    def among(self, peers: Sequence[int]) -> "Links":
        """The links between some of the ranks, numbered anew. They keep their tags, so their transfers take turns."""
        links = copy.copy(self)
        links.ranks, links._tags = [self.ranks[peer] for peer in peers], [self._tags[peer] for peer in peers]
        return links

    def merge(self, frame: torch.Tensor, parent: int | None, children: Sequence[int]) -> None:
        """This rank's part in passing a maximum up a tree, and down again."""
        pool.start(partial(self._merge, frame, parent, children)).result(self._check)

    def start(self, incoming: Sequence[PeerTensor], outgoing: Sequence[PeerTensor]) -> Wait:
        """Start to receive and to send, all at once. Empty tensors are left out."""
        transfers = []
        for method, parts in (("recv", incoming), ("send", outgoing)):
            for peer, tensor in parts:  # If one fails, the traceback keeps the others, which gloo may yet complete.
                if len(tensor):
                    transfers.append(self._start(method, tensor, peer))
        return lambda: pool.start(partial(_wait, *transfers)).result(self._check)

    def _merge(self, frame: torch.Tensor, parent: int | None, children: Sequence[int]) -> None:
        for child in children:
            _wait(self._start("recv", incoming := torch.empty_like(frame), child))
            torch.maximum(frame, incoming, out=frame)
        if parent is not None:
            # The answer cannot overwrite the frame early, because the parent makes it from the frame.
            _wait(self._start("recv", frame, parent), self._start("send", frame, parent))
        _wait(*[self._start("send", frame, child) for child in reversed(children)])

    def _start(self, method: str, tensor: torch.Tensor, peer: int) -> _Transfer:
        self._check()
        try:
            return _Transfer(peer, getattr(self.mesh.group, method)([tensor], self.ranks[peer], self._tags[peer]))
        except RuntimeError as error:
            raise PeerLost(peer) from error


def _wait(*transfers: _Transfer) -> None:
    for peer, work in transfers:
        try:
            work.wait(FOREVER)
        except RuntimeError as error:
            raise PeerLost(peer) from error
