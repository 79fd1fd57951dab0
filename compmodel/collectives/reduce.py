"""`all_reduce` and `reduce`. When the ranks' layouts match, one round carries the numbers and any small tensors."""

import datetime
import functools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compmodel import tree
from compmodel.collectives.calls import Call, digest
from compmodel.collectives.channel import Channel
from compmodel.collectives.columns import fold_column
from compmodel.collectives.deliveries import decoded
from compmodel.collectives.dense import DensePlan, Task
from compmodel.collectives.layouts import Layout, survey
from compmodel.collectives.reduce_by_key import reduce_by_function, reduce_outlines
from compmodel.collectives.writing import check_writable
from compmodel.errors import UnsupportedValueError
from compmodel.reporting import name_path, name_type
from compmodel.tree.pairing import Disagreement
from compmodel.wire.messages import Message

_NUMBERS = (numbers.Number, np.bool_, datetime.timedelta, type(None))
# Columns whose sum cannot fail, and so needs none of the checks.
_ADDABLE = ({float}, {int})


class _Plan:
    """What a call does with a layout. Building it checks that the leaves can be reduced."""

    def __init__(self, call: Call, layout: Layout, size: int, direct_kind: str | None) -> None:
        # Sparse tensors and their like travel whole, inside outlines.
        self.needs_outlines = not layout.is_canonical
        for index in layout.plain:
            kind: Any = layout.specs[index]
            is_array = issubclass(kind, torch.Tensor | np.ndarray)
            self.needs_outlines |= is_array
            if not (issubclass(kind, _NUMBERS) or (is_array and call.op in ("sum", "mean", "product"))):
                raise UnsupportedValueError(
                    f"cannot take the {call.op} of {name_path(layout.paths[index])}, a {name_type(kind)}. "
                    "Leave it out, or pass a function as op."
                )
        specs: list[Any] = [layout.specs[index] for index in layout.dense]
        everyone = tuple(range(size))
        self.dense = DensePlan(call, [Task(spec, everyone) for spec in specs], size, direct_kind)
        for index, spec, result in zip(layout.dense, specs, self.dense.result_dtypes, strict=True):
            if call.inplace and result != spec.dtype:
                raise ValueError(
                    f"the {call.op} of {name_path(layout.paths[index])} is {result}, and cannot be written into "
                    f"{spec.dtype}. Drop inplace=True."
                )
        self.key = digest(call.key, layout.key, self.needs_outlines)


_plan = functools.lru_cache(64)(_Plan)


def reduce(channel: Channel, value: Any, device: torch.device | None) -> Any:
    """The reduction of the ranks' values, on the root if the call has one. If it is weighted, `value` is a pair."""
    call = channel.call
    if callable(call.op):
        return reduce_by_function(channel, value, device)
    weight = weights = None
    try:
        if call.weighted:
            value, weight = value[0], _check_weight(value[1])
        leaves, layout = survey(value)
        plan = _plan(call, layout, channel.size, channel.direct_kind)
        if call.inplace:
            check_writable(layout, leaves)
        payload = b""
        if layout.dense:
            dense = list(map(leaves.__getitem__, layout.dense))
            inputs, payload = plan.dense.prepare(dense)
        if has_plain := (layout.plain or call.weighted) and not plan.needs_outlines:
            plain = list(map(leaves.__getitem__, layout.plain))
            if call.weighted:
                plain.append(weight)
            payload += channel.encoder.encode(plain[0] if len(plain) == 1 else plain)[0]
    except Exception as error:
        channel.refuse(error)

    payloads = channel.agree_on_layout(plan.key, payload)
    if payloads is None or plan.needs_outlines:
        return reduce_outlines(channel, value, weight, leaves, layout, device)
    if has_plain:
        weights = _reduce_plain(channel, leaves, layout, plain, payloads, plan.dense.inline_bytes)
    if layout.dense:
        for index, result in zip(layout.dense, plan.dense.reduce(channel, dense, inputs, payloads, weights, device)):  # noqa: B905
            leaves[index] = result
    channel.settled = True
    if call.root is not None and call.root != channel.rank:
        return None
    if layout.is_leaf:
        return leaves[0]
    if call.inplace and not layout.plain:
        return value
    return dict(zip(value, leaves)) if layout.is_flat and type(value) is dict else tree.rebuild(value, iter(leaves))  # noqa: B905


def _reduce_plain(
    channel: Channel, leaves: list[Any], layout: Layout, own: list[Any], payloads: Sequence[Message], start: int
) -> Sequence[float] | None:
    """Put the results for the numbers into `leaves`, and return the ranks' weights if the call has them."""
    call, me, rows = channel.call, channel.rank, []
    for rank, payload in enumerate(payloads):
        rows.append((own[0] if len(own) == 1 else own) if rank == me else decoded(channel, rank, payload[start:]))
    columns: list[Sequence[Any]] = [rows] if len(own) == 1 else list(zip(*rows, strict=True))
    weights = columns.pop() if call.weighted else None
    is_sum = call.op == "sum"
    try:
        for index, column in zip(layout.plain, columns):  # noqa: B905
            if is_sum and set(map(type, column)) in _ADDABLE:
                leaves[index] = functools.reduce(operator.add, column)
            else:
                leaves[index] = fold_column(channel, layout.paths[index], dict(enumerate(column)), weights)
    except Disagreement as disagreement:
        channel.disagree(disagreement)
    return weights


def _check_weight(weight: Any) -> float:
    number = weight.item() if getattr(weight, "shape", None) in ((), (1,)) else weight
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"weight={weight!r} is not a finite number of at least 0")
    return number  # type: ignore[return-value]
