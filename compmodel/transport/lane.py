"""A lane moves one bounded step of bytes between the ranks of a group. Transfers of any size are loops over it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from compmodel.wire.buffers.streams import Span, pack

Targets = Sequence[Sequence[Span]] | None
"""For each sender, the spans that its bytes fill. With `None`, the step lends its own memory until the next step."""

ALIGNMENT = 64
"""Steps and slices start at multiples of this, which no element straddles."""


def aligned_part(total: int, parts: int) -> int:
    """The aligned size of one of `parts` that fit in `total` bytes, if any do."""
    return max(total // parts // ALIGNMENT, 1) * ALIGNMENT


class Lane(ABC):
    """All ranks take the same steps in the same order."""

    rank: int
    size: int
    device: torch.device | None = None
    """Where the spans lie. `None` is the host."""

    @abstractmethod
    def share_bytes(self, senders: int, total: int) -> int:
        """How much each of `senders` ranks should give to one `share_step`, of the `total` that the largest has."""

    @abstractmethod
    def deal_bytes(self) -> int:
        """How much a rank may give to each other rank in one `deal_step`."""

    @abstractmethod
    def share_step(self, spans: Sequence[Span], sizes: Sequence[int], targets: Targets) -> list[Span]:
        """Give `spans` to every rank, and take `sizes[r]` bytes from each rank `r`.

        When lending, returns each rank's bytes, this rank's own too.
        """

    @abstractmethod
    def deal_step(
        self, outgoing: Sequence[Sequence[Span]], sizes: Sequence[int], targets: Targets, width: int
    ) -> list[Span]:
        """Give `outgoing[r]` to rank `r`, and take `sizes[r]` bytes from it. No rank gives one more than `width`."""

    def can_sum(self, dtype: object) -> bool:
        """Whether `sum_step` takes this dtype, and beats moving the parts and adding them here."""
        return False

    def sum_step(self, span: Span, dtype: torch.dtype) -> None:
        """Replace `span` by its sum over the ranks."""
        raise NotImplementedError

    def scratch(self, size: int) -> Span:
        """Uninitialised memory where this lane's spans lie."""
        if self.device is None:
            return np.empty(size, np.uint8).data
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def whole(self, spans: Sequence[Span], copy: bool = True) -> Span:
        """`spans` as one span: itself if there is just one, or else scratch memory, filled from them if `copy`."""
        if len(spans) == 1:
            return spans[0]
        span = self.scratch(sum(map(len, spans)))
        if copy:
            pack(spans, span)
        return span
