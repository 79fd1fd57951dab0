"""`loss_weight`: a mean over unequal numbers of tokens, as one process would take it."""

import math
import numbers
from typing import SupportsFloat

from compmodel.api import GroupLike, all_gather, ranks_of
from compmodel.reporting import call_site


def loss_weight(count: SupportsFloat, *, group: GroupLike = None) -> float:
    """The factor for a loss that is a mean over this rank's `count` tokens. Every member of `group` calls this.

    It is `count * ranks / (the sum of the counts)`, so the averaged gradients are those of the mean over all tokens.
    It is 0 if no rank has a token.
    """
    number = count.item() if math.prod(getattr(count, "shape", [0])) == 1 else count  # type: ignore[attr-defined]
    is_valid = isinstance(number, numbers.Real) and 0 <= float(number) < math.inf
    # A bad count is sent as text, so that every rank raises.
    counts = all_gather(float(number) if is_valid else repr(count), group=group, tag="loss_weight")
    for position, theirs in enumerate(counts):
        if isinstance(theirs, str):
            raise ValueError(
                f"rank {ranks_of(group)[position]}, in loss_weight at {call_site()}: "
                f"count={theirs} is not one finite number of at least 0. Pass one such as mask.sum()."
            )
    total = math.fsum(counts)  # type: ignore[arg-type]
    return float(number) * len(counts) / total if total else 0.0
