"""The two linear maps that all collectives come down to: sums, and moves from rank to rank."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from compmodel.collectives.signature import Operation

Tensors = Sequence[torch.Tensor]
Tally = Sequence[int]
Step = Callable[[Tensors, Tally, str], tuple[Tensors, Tally]]
"""One collective, from this rank's tensors and a tag. It also sums a few integers over the ranks."""


class LinearMap(NamedTuple):
    """A collective on lists of tensors, and its transpose."""

    group: Any
    apply: Step
    transpose: Step

    def transposed(self) -> "LinearMap":
        """The map of the backward pass."""
        return LinearMap(self.group, self.transpose, self.apply)


def summing(group: Any, all_reduce: Operation, like: Tensors, shares: Sequence[float] | None, gets: bool) -> LinearMap:
    """Each result is the sum over the ranks of an input times that rank's share.

    A rank with no `shares` has no inputs, and one that does not `get` has no results. All are shaped `like` these.
    """
    makers = [functools.partial(torch.zeros, each.shape, dtype=each.dtype, device=each.device) for each in like]

    def weighed(tensors: Tensors) -> Tensors:
        # A rank that does not count passes on no NaN.
        pairs = zip(tensors, shares, strict=True) if shares else ()
        return [tensor * share if share else torch.zeros_like(tensor) for tensor, share in pairs]

    def summed(tensors: Tensors, tally: Tally, tag: str) -> Any:
        return group.run(all_reduce, (tag, "sum"), (list(tensors) or [make() for make in makers], tally))

    def apply(inputs: Tensors, tally: Tally, tag: str) -> tuple[Tensors, Tally]:
        totals, tally = summed(weighed(inputs), tally, tag)
        return totals if gets else [], tally

    def transpose(gradients: Tensors, tally: Tally, tag: str) -> tuple[Tensors, Tally]:
        totals, tally = summed(gradients, tally, tag)
        return weighed(totals), tally

    return LinearMap(group, apply, transpose)


def routing(group: Any, all_to_all: Operation, sent: Mapping[int, range], counts: Mapping[int, int]) -> LinearMap:
    """The member at each position gets those inputs that `sent` has for it. The results are `counts` from each."""
    members = range(group.size)

    def moved(lists: list[list[torch.Tensor]], tally: Tally, tag: str) -> tuple[Sequence[Tensors], Tally]:
        received, tallies = zip(*group.run(all_to_all, (tag,), [(each, tally) for each in lists]), strict=True)
        return received, list(map(sum, zip(*tallies, strict=True)))

    def apply(inputs: Tensors, tally: Tally, tag: str) -> tuple[Tensors, Tally]:
        received, tally = moved([[inputs[index] for index in sent.get(rank, ())] for rank in members], tally, tag)
        return [tensor.clone() for theirs in received for tensor in theirs], tally

    def transpose(gradients: Tensors, tally: Tally, tag: str) -> tuple[Tensors, Tally]:
        rest = iter(gradients)
        received, tally = moved([[next(rest) for _ in range(counts.get(rank, 0))] for rank in members], tally, tag)
        totals: dict[int, torch.Tensor] = {}
        for rank, theirs in enumerate(received):
            for index, gradient in zip(sent.get(rank, ()), theirs, strict=True):
                # Each in memory of its own: equal gradients arrive tied, and autograd may keep one to add to later.
                totals[index] = (
                    totals[index] + gradient.to(totals[index].device) if index in totals else gradient.clone()
                )
        return [totals[index] for index in range(len(totals))], tally

    return LinearMap(group, apply, transpose)
