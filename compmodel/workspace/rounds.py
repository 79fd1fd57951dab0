"""Carries out independent reductions together, whatever their ops, dtypes and shapes."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from compmodel.api import GroupLike, group_of
from compmodel.collectives.call import Call
from compmodel.collectives.ops.reduce import ALL_REDUCE
from compmodel.collectives.signature import LeafOps, Operation

_TAG = "function"
_REFUSAL = Operation(_TAG, Call.refuse)


class _Bundle(NamedTuple):
    """What travels as one tensor: a lone operand, or a stack of the scalars that have one op and dtype."""

    op: str
    positions: list[int]
    is_stack: bool


def reduce_together(ops: tuple[str, ...], operands: list[torch.Tensor], group: GroupLike) -> list[torch.Tensor]:
    """Each operand reduced by its op, in one round if they are small."""
    bundles = _bundles(ops, tuple([tensor.ndim or (tensor.dtype, tensor.device) for tensor in operands]))
    load = [
        torch.stack([operands[i] for i in bundle.positions]) if bundle.is_stack else operands[bundle.positions[0]]
        for bundle in bundles.values()
    ]
    # The tag is compared between the ranks, so functions that differ are never paired by accident.
    tag, leaf_ops = f"{_TAG} of {', '.join(bundles)}", LeafOps(bundle.op for bundle in bundles.values())
    totals = group_of(group).run(ALL_REDUCE, (tag, leaf_ops), load)

    results: list[Any] = [None] * len(operands)
    for (_, positions, is_stack), stack in zip(bundles.values(), totals, strict=True):
        for position, total in zip(positions, stack.unbind() if is_stack else [stack], strict=True):
            results[position] = total
    return results


def tell_the_others(error: Exception, group: GroupLike) -> None:
    """Join the round that the other ranks are in. They would otherwise wait, or pair it with this rank's next call."""
    with contextlib.suppress(ValueError):
        group_of(group).run(_REFUSAL, (), ValueError(str(error)))


@functools.lru_cache(256)
def _bundles(ops: tuple[str, ...], kinds: Sequence[Any]) -> dict[str, _Bundle]:
    """`kinds` has a scalar's dtype and device, and any other operand's number of dimensions."""
    members: dict[tuple[Any, ...], list[int]] = {}
    for position, (op, kind) in enumerate(zip(ops, kinds, strict=True)):
        is_stack = isinstance(kind, tuple)
        members.setdefault((op, is_stack, kind if is_stack else position), []).append(position)
    return {
        f"{op} of {'scalars' if is_stack else 'operand'} {positions}": _Bundle(op, positions, is_stack)
        for (op, is_stack, _), positions in members.items()
    }
