"""`loss_weight`: a mean over unequal numbers of tokens, as one process would take it."""

import math
import numbers
from collections.abc import Callable
from typing import Any, SupportsFloat

from compmodel.api import GroupLike, all_gather, ranks_of
from compmodel.reporting import call_site


def loss_weight(count: SupportsFloat, *, group: GroupLike = None) -> float:
    """The factor for a loss that is a mean over this rank's `count` tokens. Every member of `group` calls this.

    It is `count * ranks / (the sum of the counts)`, so the averaged gradients are those of the mean over all tokens.
    It is 0 if no rank has a token.
    """
    rows = gather_counts(lambda: [checked_count(count)], group, "loss_weight")
    total = math.fsum(number for (number,) in rows)
    return checked_count(count) * len(rows) / total if total else 0.0


def checked_count(count: Any) -> float:
    """A number, or a tensor of one element, as a float."""
    number = count.item() if math.prod(getattr(count, "shape", [0])) == 1 else count
    if not (isinstance(number, numbers.Real) and 0 <= float(number) < math.inf):
        raise ValueError(f"count={count!r} is not one finite number of at least 0. Pass one such as mask.sum().")
    return float(number)


def gather_counts(take: Callable[[], list[float]], group: GroupLike, name: str) -> list[list[float]]:
    """Each member's `take()`. If that raises `ValueError` on one, this does on all."""
    cause = None
    try:
        own: Any = take()
    except ValueError as error:
        own, cause = str(error), error
    rows = all_gather(own, group=group, tag=name)
    for rank, row in zip(ranks_of(group), rows, strict=True):
        if isinstance(row, str):
            raise ValueError(f"rank {rank}, in {name} at {call_site()}: {row}") from cause
    return rows
