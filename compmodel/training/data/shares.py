"""The arithmetic of dividing samples among steps and ranks. Nothing here communicates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from compmodel.reporting import name_type
from compmodel.runtime.getters import get_rank, get_world_size


def shard(sequence: Any) -> Any:
    """This rank's contiguous part of a sequence, array, tensor, data frame or dataset, with no padding.

    Lengths differ by at most one, and `all_gather_cat` of the parts is the whole. A dataset gives a `Subset`.
    """
    kind = type(sequence)
    if isinstance(sequence, Mapping) or not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        raise TypeError(
            f"shard needs something with a length and an order that all ranks share, which a {name_type(kind)} is not. "
            "Pass a sorted list."
        )
    part = block(len(sequence), get_rank(), get_world_size())
    if hasattr(kind, "iloc"):
        return sequence.iloc[part.start : part.stop]
    if isinstance(sequence, list | tuple | range | str | bytes | np.ndarray | torch.Tensor):
        return sequence[part.start : part.stop]
    return Subset(sequence, part)


def block(length: int, part: int, parts: int) -> range:
    """One of `parts` contiguous blocks that cover `range(length)`. The first blocks are the longer ones."""
    size, extra = divmod(length, parts)
    start = part * size + min(part, extra)
    return range(start, start + size + (part < extra))


def dealt(start: int, stop: int, rank: int, ranks: int) -> range:
    """The positions from `start` to `stop` that fall to `rank`, when all positions are dealt out like cards.

    Over a whole epoch a rank gets as many as its `block` holds.
    """
    return range(start + (rank - start) % ranks, stop, ranks)


def step_sizes(length: int, batch_size: int, ranks: int, *, drop_last: bool, in_lockstep: bool) -> list[int]:
    """The number of samples in each step of an epoch, over all ranks.

    `in_lockstep` leaves out a last step that cannot give every rank a sample.
    """
    full, rest = divmod(length, batch_size)
    sizes = evened([batch_size] * full + [rest] * bool(rest and not drop_last), ranks)
    return sizes[:-1] if in_lockstep and sizes and sizes[-1] < ranks else sizes


def evened(sizes: Sequence[int], ranks: int) -> list[int]:
    """`sizes`, with as few of the last ones evened out as give every rank a sample. Unchanged if none do."""
    total = 0
    for count, size in enumerate(reversed(sizes), 1):
        total += size
        if total >= count * ranks:
            return [*sizes[:-count], *(len(block(total, step, count)) for step in range(count))]
    return list(sizes)


def most_evened(batch_size: int, ranks: int) -> int:
    """How many full steps `evened` may take samples from."""
    return -(-(ranks - 1) // (batch_size - ranks)) if batch_size > ranks else 0
