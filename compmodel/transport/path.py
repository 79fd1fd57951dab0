"""The two interfaces of a transport: the round that opens every call, and the data path for its bulk steps."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

from compmodel.transport.health.monitor import CallInfo
from compmodel.wire.buffers.streams import Span, pack
from compmodel.wire.messages import Message

Outputs = Sequence[Sequence[Span]] | None
"""For each sender, the spans that its bytes fill. With `None`, the step lends its own memory until the next starts."""
Step = Callable[[], list[Span]]
"""Waits for a step that has been started. If the step lends its memory, this returns each rank's bytes."""
Answerer = Callable[[Sequence[Message] | None], bytes]
"""On a host's leader: turns the payloads of its ranks, or `None` if their keys differ, into an answer for them all."""

LENGTH_BYTES = 8
ALIGNMENT = 64
"""Steps and slices start at multiples of this, which no element straddles."""


def aligned_part(total: int, parts: int) -> int:
    """The aligned size of one of `parts` that fit in `total` bytes, if any do."""
    return max(total // parts // ALIGNMENT, 1) * ALIGNMENT


def join_payloads(payloads: Sequence[Message]) -> bytes:
    """Several payloads as one, for `split_payloads`."""
    return b"".join((struct.pack(f"<{len(payloads)}Q", *map(len, payloads)), *payloads))


def split_payloads(data: Message, count: int) -> tuple[list[Message], Message]:
    """The `count` payloads with which `data` starts, and the rest of it."""
    view, start, payloads = memoryview(data), LENGTH_BYTES * count, list[Message]()
    for length in struct.unpack_from(f"<{count}Q", view):
        payloads.append(view[start : start + length])
        start += length
    return payloads, view[start:]


class Round(Protocol):
    """A small, blocking exchange."""

    waited: float
    """The seconds that this rank has waited here. Whoever reads it sets it back."""
    longest_wait: int
    """A number that `agree` replaces by the ranks' greatest. `Call` passes how long its last round took."""

    def agree(self, call: CallInfo, key: bytes, payload: bytes, root: int | None) -> Sequence[Message] | None:
        """Compare the ranks' 8-byte keys, and return `None` on all if they differ.

        Otherwise returns every rank's payload or, with `root`, a list of just that rank's.
        """

    def capacity(self, root: int | None) -> int:
        """The size of a payload that costs `agree` no more than an empty one."""


class Kernel(Protocol):
    """Combines the ranks' parts of a reduction."""

    in_size: int
    out_size: int
    """The bytes of an element in the parts, and in the result."""
    summed_as: torch.dtype | None
    """The dtype in which a backend's own sum, followed by `finish_sum`, gives the same result, if there is one."""

    def __call__(self, parts: Sequence[Span], out: Span) -> None:
        """Write the result to `out`, which may be one of the parts."""

    def finish_sum(self, out: Span) -> None:
        """Turn a sum into the result."""

    def split(self, hosts: Sequence[Sequence[int]], host: int) -> "tuple[Kernel, Kernel]":
        """The kernel for the ranks of one `host`, and the one that combines the results of all `hosts`."""


class DataPath(ABC):
    """Moves one bounded step of bytes. All ranks start the same steps in the same order."""

    rank: int
    size: int
    device: torch.device | None = None
    """Where the spans lie. `None` is the host."""
    overlap_bytes: int | None = None
    """The size of steps that are worth running side by side. With `None`, a step must end before the next starts."""

    @abstractmethod
    def all_gather_bytes(self, senders: int, total: int) -> int:
        """How much each of `senders` ranks should give to one `all_gather`, of the `total` that the largest has."""

    @abstractmethod
    def all_to_all_bytes(self) -> int:
        """How much a rank may give to each other rank in one `all_to_all`."""

    @abstractmethod
    def all_gather(self, call: CallInfo, spans: Sequence[Span], sizes: Sequence[int], outputs: Outputs) -> Step:
        """Start to give `spans` to every rank, and to take `sizes[r]` bytes from each rank `r`."""

    @abstractmethod
    def all_to_all(
        self, call: CallInfo, inputs: Sequence[Sequence[Span]], sizes: Sequence[int], outputs: Outputs, width: int
    ) -> Step:
        """Start to give `inputs[r]` to rank `r`, and to take `sizes[r]` bytes from it. No part exceeds `width`."""

    def reduce_bytes(self) -> int:
        """How much one step of a reduction may take."""
        return self.all_to_all_bytes() * self.size

    def reduce(self, call: CallInfo, spans: list[Span], outputs: list[Span], kernel: Kernel, root: int | None) -> bool:
        """Reduce `spans` into `outputs` and return `True`, if this path has a better way than moving the parts."""
        return False

    def reduce_scatter(self, call: CallInfo, inputs: Sequence[list[Span]], outputs: list[Span], kernel: Kernel) -> bool:
        """The same, for the ranks' `r`-th inputs and the outputs of rank `r`."""
        return False

    def scratch(self, size: int) -> Span:
        """Uninitialised memory where this path's spans lie."""
        if self.device is None:
            return np.empty(size, np.uint8).data
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def contiguous(self, spans: Sequence[Span], copy: bool = True) -> Span:
        """`spans` as one span: itself if there is just one, or else scratch memory, filled from them if `copy`."""
        if len(spans) == 1:
            return spans[0]
        span = self.scratch(sum(map(len, spans)))
        if copy:
            pack(spans, span)
        return span
