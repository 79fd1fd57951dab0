"""gloo's sends and receives, waited for so that a closed connection always ends the wait.

When a connection closes, gloo wakes the transfers that have not begun. It never wakes one that has: a receive that is
half read, or a send of any size whose write met the reset. Only a timeout ends such a wait, and that closes every
connection. So they wait on another thread, but for the frames, whose latency that would double.
"""

import collections
import contextlib
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from compmodel.model import PeerLost

from .waiter import Waiter

# compmodel's watchdog keeps the time. gloo's own timeout would close the connections without a word on who was late.
FOREVER = timedelta(days=365)
# A transfer up to this size is written to the socket at once, so the death of its sender cannot cut it in half.
_WHOLE_BYTES = 48 * 1024
# For a frame whose receiver is ready. It was written as it was started, unless the connection is gone.
_WRITTEN = timedelta(seconds=1)
# A transfer that was complete when its connection closed has this many looks to be seen so.
_LOOKS_AFTER_CLOSING = 4
COLLECTIVE_TAG, PAIR_TAG, _UNUSED_TAG = range(3)

Parcel = tuple[int, torch.Tensor]
"""A peer, and the tensor that goes to it or comes from it."""


class _Transfer(NamedTuple):
    peer: int
    work: Any


class Links:
    """The connections of one gloo process group. A failed transfer raises `PeerLost`."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.last_resort = FOREVER
        """The timeout of a small receive, which a cut link can split all the same."""
        self._waiter = Waiter()
        self._incoming: torch.Tensor | None = None

    def merge(self, frame: torch.Tensor, parent: int | None, children: Sequence[int], tag: int) -> None:
        """This rank's part in passing a maximum up a tree, and down again."""
        if self._incoming is None:
            with torch.inference_mode(False):
                self._incoming = torch.empty_like(frame)
        send, recv = self.group.send, self.group.recv
        for child in children:
            _wait(_start(recv, self._incoming, child, tag), self.last_resort)
            torch.maximum(frame, self._incoming, out=frame)
        if parent is not None:
            # gloo sends only once the receiver has said that it is ready, so that is said first. The answer cannot
            # overwrite the frame early, because the parent makes it from the frame.
            answer, question = _start(recv, frame, parent, tag), _start(send, frame, parent, tag)
            # The answer first: a closed connection wakes that wait, and an answer proves that the question has left.
            _wait(answer, self.last_resort)
            _wait(question, _WRITTEN)
        for child in reversed(children):  # Each said that it was ready before it sent its frame.
            _wait(_start(send, frame, child, tag), _WRITTEN)

    def transfer(self, incoming: Sequence[Parcel], outgoing: Iterable[Parcel], tag: int = COLLECTIVE_TAG) -> None:
        """Receive and send, all at once."""
        receives = [_start(self.group.recv, tensor, peer, tag) for peer, tensor in incoming]
        sends = [_start(self.group.send, tensor, peer, tag) for peer, tensor in outgoing]
        if sends or any(tensor.nbytes > _WHOLE_BYTES for _, tensor in incoming):
            self._hand_over(collections.deque(receives + sends))
        else:
            for receive in receives:
                _wait(receive, self.last_resort)

    def cut(self) -> None:
        """From any thread: a receive that times out makes gloo close all its connections. `abort` does not."""
        self._waiter.release()
        if group := self.group:
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(PeerLost):
                    _wait(_ask_for_nothing(group, peer), timedelta(milliseconds=1))

    def close(self) -> None:
        """Release the group. `cut` comes first, or gloo's reset would discard what a slow peer has yet to receive."""
        self._waiter.close()
        self.group = None

    def _hand_over(self, transfers: collections.deque[_Transfer]) -> None:
        looks_since_closing: collections.Counter[int] = collections.Counter()

        def wait() -> None:
            while transfers:
                _wait(transfers[0], FOREVER)
                transfers.popleft()

        def look() -> None:
            with contextlib.suppress(IndexError):  # All have just ended.
                peer = transfers[0].peer
                try:
                    _ask_for_nothing(self.group, peer)
                except PeerLost:
                    looks_since_closing[peer] += 1
                    if looks_since_closing[peer] > _LOOKS_AFTER_CLOSING:
                        raise

        self._waiter.run(wait, look)


def _start(start: Any, tensor: torch.Tensor, peer: int, tag: int) -> _Transfer:
    try:
        return _Transfer(peer, start([tensor], peer, tag))
    except RuntimeError as error:
        raise PeerLost(peer) from error


def _wait(transfer: _Transfer, timeout: timedelta) -> None:
    try:
        transfer.work.wait(timeout)
    except RuntimeError as error:
        raise PeerLost(transfer.peer) from error


def _ask_for_nothing(group: Any, peer: int) -> _Transfer:
    """A receive that no one answers. It fails as it starts if the connection has closed."""
    return _start(group.recv, torch.empty(1, device="cpu"), peer, _UNUSED_TAG)
