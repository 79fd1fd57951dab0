"""Carries out independent reductions together, whatever their ops, dtypes and shapes."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from compmodel import api, limits
from compmodel.collectives.channel import Channel
from compmodel.collectives.folds import DenseFold, counted, dtypes_for
from compmodel.collectives.group import Group
from compmodel.runtime.session import joined
from compmodel.tensors.casting import cast_array
from compmodel.wire.buffers.memory import bytes_of

_TAG = "function"


class _Bundle(NamedTuple):
    """What travels as one tensor: a lone operand, or a stack of the scalars that have one op and dtype."""

    op: str
    positions: list[int]
    is_stack: bool


def reduce_together(ops: tuple[str, ...], operands: list[torch.Tensor], group: Group | None) -> list[torch.Tensor]:
    """Each operand reduced by its op, in one round if they are small."""
    bundles = _bundles(ops, tuple([tensor.ndim or (tensor.dtype, tensor.device) for tensor in operands]))
    # The keys are compared between the ranks, so functions that differ are never paired by accident.
    load = {
        key: torch.stack([operands[i] for i in bundle.positions]) if bundle.is_stack else operands[bundle.positions[0]]
        for key, bundle in bundles.items()
    }
    distinct = sorted({bundle.op for bundle in bundles.values()})
    if len(distinct) == 1:
        totals = api.all_reduce(load, distinct[0], group=group, tag=_TAG)
    elif sum(tensor.nbytes for tensor in load.values()) <= limits.INLINE_BYTES:
        # A reduction has one op. For several, each rank fetches the others' operands and folds them itself.
        rows = api.all_gather_cat({key: tensor[None] for key, tensor in load.items()}, group=group, tag=_TAG)
        totals = {key: _fold(bundle.op, rows[key]) for key, bundle in bundles.items()}
    else:
        # Gathering large tensors would cost each rank memory for all ranks', to save a round that hardly counts.
        totals = {}
        for op in distinct:
            totals |= api.all_reduce({k: load[k] for k in load if bundles[k].op == op}, op, group=group, tag=_TAG)

    results: list[Any] = [None] * len(operands)
    for key, (_, positions, is_stack) in bundles.items():
        for position, total in zip(positions, totals[key].unbind() if is_stack else [totals[key]], strict=True):
            results[position] = total
    return results


def tell_the_others(error: Exception, group: Group | None) -> None:
    """Join the round that the other ranks are in. They would otherwise wait, or pair it with this rank's next call."""

    def refuse(channel: Channel, value: None, device: None) -> NoReturn:
        channel.refuse(ValueError(str(error)))

    with contextlib.suppress(ValueError):
        (group or joined().world).run(refuse, ("function", None))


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


def _fold(op: str, rows: torch.Tensor) -> torch.Tensor:
    """The rows combined with the arithmetic of `cm.all_reduce`, which is numpy's on the host for most dtypes."""
    carrier, result = dtypes_for(op, rows.dtype, None)
    parts = cast_array(rows.cpu(), carrier).contiguous()
    total = torch.empty_like(parts[0])
    if total.numel():
        fold = DenseFold(op, carrier, counted(range(len(parts)), None), len(parts), on_device=False)
        fold([bytes_of(part) for part in parts], bytes_of(total))
    return cast_array(total, result).to(rows.device)  # type: ignore[no-any-return]
