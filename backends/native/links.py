"""gloo's sends and receives, waited for so that a closed connection always ends the wait.

When a connection closes, gloo wakes the transfers that have not begun. It never wakes one that has: a receive that is
half read, or a send of any size whose write met the reset. Only a timeout ends such a wait, and that closes every
connection. So they wait on a helper thread, but for the job's own frames, whose latency that would double.

Subgroups and messages share a second mesh, each with a tag of its own. None of them may close it, so a subgroup's waits
are all on helpers.
"""

import collections
import contextlib
import copy
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch

from compmodel import limits, torch_private
from compmodel.model import PeerLost, Wait
from compmodel.waiting import Deadline, HelperThreads, wait

# compmodel's watchdog keeps the time. gloo's own timeout would close the connections without a word on who was late.
FOREVER = timedelta(days=365)
# A transfer up to this size is written to the socket at once, so the death of its sender cannot cut it in half.
WHOLE_BYTES = 48 * 1024
# For a frame whose receiver is ready. It was written as it was started, unless the connection is gone.
_WRITTEN = timedelta(seconds=1)
_PROBE_SECONDS, _JOIN_SECONDS = 0.25, 0.2
# A transfer that was complete when its connection closed has this many probes to be seen so.
_PROBES_AFTER_CLOSING = 4
_STUCK_SECONDS = 10.0
_UNUSED_TAG, _FRAME_TAG = 2**31 - 1, 2**30

PeerTensor = tuple[int, torch.Tensor]


class _Transfer(NamedTuple):
    peer: int
    work: Any


class _Control:
    """What the links of a model share with those of its subset."""

    waiter: int | None = None
    """The thread that waits in gloo itself, and not on a helper."""
    is_interrupted = False


class Mesh:
    """The connections of one gloo process group."""

    def __init__(self, group: Any) -> None:
        self.group, self.helpers = group, HelperThreads()
        self._tags_taken = [0] * group.size()
        self.next_frames: dict[int, tuple[torch.Tensor, Any]] = {}
        """For each rank that has been a child of this one: the memory for its next frame, and that receive."""

    def take_tags(self, ranks: Sequence[int]) -> list[int]:
        """A new tag for each rank. Two ranks count alike, as they make groups in one order."""
        tags = [self._tags_taken[rank] for rank in ranks]
        for rank in ranks:
            self._tags_taken[rank] += 1
        return tags

    def probe(self, rank: int, context: int = 0) -> Any:
        """A receive that no one answers. It fails as it starts if the connection has closed."""
        return self.group.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG - context)

    def cut(self) -> None:
        """From any thread: a receive that times out makes gloo close all its connections. `abort` does not."""
        if group := self.group:
            peers = set(range(group.size())) - {group.rank()}
            for rank, context in itertools.product(peers, range(torch_private.gloo_contexts(group))):
                with contextlib.suppress(AttributeError, RuntimeError):
                    self.probe(rank, context).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """Release the group. `cut` comes first, or gloo's reset would discard what a slow peer has yet to receive."""
        self.cut()
        self.helpers.close(_JOIN_SECONDS)
        self.group = None
        self.next_frames.clear()


class Links:
    """One model's use of a mesh, between those of its `ranks`. A failed transfer raises `PeerLost`."""

    def __init__(self, mesh: Mesh, ranks: Sequence[int], is_shared: bool) -> None:
        self.mesh, self._ranks, self._tags, self._is_shared = mesh, ranks, mesh.take_tags(ranks), is_shared
        self.control = _Control()
        self._awaited, self._frame_bytes = 0, limits.FRAME_BYTES

    @property
    def ranks(self) -> Sequence[int]:
        """The members' numbers in the mesh."""
        return self._ranks

    def among(self, peers: Sequence[int]) -> "Links":
        """The links between some of the ranks, numbered anew. They keep their tags, so their transfers take turns."""
        links = copy.copy(self)
        links._ranks, links._tags = [self._ranks[peer] for peer in peers], [self._tags[peer] for peer in peers]
        return links

    def merge(self, frame: torch.Tensor, parent: int | None, children: Sequence[int]) -> None:
        """This rank's part in passing a maximum up a tree, and down again."""
        if self._is_shared or frame.nbytes > WHOLE_BYTES:
            self._on_helper(partial(self._merge, frame, parent, children, FOREVER, None))
        else:
            tag = _FRAME_TAG if frame.nbytes == self._frame_bytes else None
            self._directly(self._merge, frame, parent, children, _WRITTEN, tag)

    def start(self, incoming: Sequence[PeerTensor], outgoing: Sequence[PeerTensor]) -> Wait:
        """Start to receive and to send, all at once. Empty tensors are left out."""
        transfers, group = [], self.mesh.group
        for begin, parts in ((group.recv, incoming), (group.send, outgoing)):
            for peer, tensor in parts:  # If one fails, the traceback keeps the others, which gloo may yet complete.
                if len(tensor):
                    transfers.append(self._start(begin, tensor, peer))
        if self._is_shared or any(len(t) for _, t in outgoing) or any(t.nbytes > WHOLE_BYTES for _, t in incoming):
            return partial(self._on_helper, partial(self._wait, FOREVER, *transfers))
        return partial(self._directly, self._wait, FOREVER, *transfers)

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        """For a thread that nothing waits for, and that may stay behind if the connection is reset."""
        self._wait(FOREVER, self._start(self.mesh.group.send, tensor, dst))

    def recv(self, tensor: torch.Tensor, src: int) -> None:
        """Several threads may be here, each with its own peer."""
        receive = partial(self._wait, FOREVER, self._start(self.mesh.group.recv, tensor, src))
        receive() if tensor.nbytes <= WHOLE_BYTES else self._on_helper(receive, src)

    def interrupt(self) -> None:
        """From any thread: make the wait raise."""
        self.control.is_interrupted = True
        if not self._is_shared:
            self.mesh.cut()
            deadline, free = Deadline(_STUCK_SECONDS), (None, threading.get_ident())  # This may be a signal handler.
            wait(lambda: self.control.waiter in free or deadline.has_passed())
            if self.control.waiter not in free:
                # A timeout in gloo would end the wait, but it would also end a job that was only suspended.
                logging.getLogger("compmodel").critical(
                    "compmodel: the network failed in the middle of a message, and gloo cannot end its wait. Exiting."
                )
                os._exit(1)

    def _directly(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            self.control.waiter = threading.get_ident()
            function(*arguments)
        finally:
            self.control.waiter = None

    def _merge(
        self, frame: torch.Tensor, parent: int | None, children: Sequence[int], sending: timedelta, tag: int | None
    ) -> None:
        """If frames have a `tag` of their own, a parent says with each answer that it is ready for the next.

        gloo sends only once the receiver has said so, which would cost a round trip whenever the parent comes last.
        The two then also take turns to write. When both do at once, gloo's thread may spin for a whole time slice.
        """
        send, recv, next_frames, taken = self.mesh.group.send, self.mesh.group.recv, self.mesh.next_frames, []
        for child in children:
            incoming, work = (tag and next_frames.get(self._ranks[child])) or (torch.empty_like(frame), None)
            self._wait(FOREVER, _Transfer(child, work) if work else self._start(recv, incoming, child, tag))
            torch.maximum(frame, incoming, out=frame)
            taken.append((child, incoming))
        if parent is not None:
            # The answer cannot overwrite the frame early, because the parent makes it from the frame.
            answer, question = self._start(recv, frame, parent, tag), self._start(send, frame, parent, tag)
            # The answer first: a closed connection wakes that wait, and an answer proves that the question has left.
            self._wait(FOREVER, answer)
            self._wait(sending, question)
        for child, incoming in reversed(taken):  # Each said that it was ready before it sent its frame.
            if tag:
                next_frames[self._ranks[child]] = incoming, self._start(recv, incoming, child, tag).work
            self._wait(sending, self._start(send, frame, child, tag))

    def _start(self, begin: Any, tensor: torch.Tensor, peer: int, tag: int | None = None) -> _Transfer:
        self._raise_if_interrupted()
        try:
            return _Transfer(peer, begin([tensor], self._ranks[peer], tag or self._tags[peer]))
        except RuntimeError as error:
            raise PeerLost(peer) from error

    def _wait(self, timeout: timedelta, *transfers: _Transfer) -> None:
        for peer, work in transfers:
            self._awaited = peer
            try:
                work.wait(timeout)
            except RuntimeError as error:
                raise PeerLost(peer) from error

    def _on_helper(self, task: Callable[[], None], only_peer: int | None = None) -> None:
        failed_probes: collections.Counter[int] = collections.Counter()
        probed_at = time.monotonic()

        def check() -> None:
            nonlocal probed_at
            self._raise_if_interrupted()
            if time.monotonic() - probed_at >= _PROBE_SECONDS:
                peer, probed_at = self._awaited if only_peer is None else only_peer, time.monotonic()
                try:
                    self.mesh.probe(self._ranks[peer])
                except RuntimeError as error:
                    failed_probes[peer] += 1
                    if failed_probes[peer] > _PROBES_AFTER_CLOSING:
                        raise PeerLost(peer) from error

        self.mesh.helpers.run(task, check)

    def _raise_if_interrupted(self) -> None:
        if self.control.is_interrupted:
            raise InterruptedError("the wait was interrupted")
