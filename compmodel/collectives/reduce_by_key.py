"""Reductions that pair the ranks' trees by key: when their layouts differ, and when `op` is a function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from compmodel import tree
from compmodel.collectives.channel import Channel
from compmodel.collectives.columns import SKIP, disagreement, fold_column, present
from compmodel.collectives.dense import DensePlan, Task
from compmodel.collectives.folds import dtypes_for
from compmodel.collectives.gather import all_gather
from compmodel.collectives.layouts import Dense, Layout, Stub
from compmodel.tensors.casting import cast_array
from compmodel.tree.pairing import Disagreement, Pairing, combine
from compmodel.tree.walker import Path
from compmodel.wire.buffers.memory import CPU
from compmodel.wire.copies import snapshot

_ALIKE = "A reduction needs one shape and dtype on every rank. To join different lengths, use all_gather_cat."


def reduce_outlines(
    channel: Channel, value: Any, weight: float | None, leaves: list[Any], layout: Layout, device: torch.device | None
) -> Any:
    """Gather the values without their tensors, check them, and only then move the tensors."""
    call, me = channel.call, channel.rank
    outlines, all_weights = zip(*all_gather(channel, (layout.outline(value, leaves), weight), device), strict=True)
    weights = all_weights if call.weighted else None
    tasks: list[Task] = []
    mine: list[Any] = []

    def merge(path: Path, column: dict[int, Any]) -> Any:
        if not any(isinstance(leaf, Stub) for leaf in column.values()):
            return fold_column(channel, path, column, weights)
        column = present(channel, path, column)
        dense = _common_form(channel, path, column)
        tasks.append(Task(dense, tuple(column)))
        own = column.get(me, 0)  # A rank that lacks the leaf sends zeros, which the fold passes over.
        place = CPU if dense.device == "mixed" else channel.place(dense.device)
        mine.append(cast_array(leaves[own.index], dense.dtype) if isinstance(own, Stub) else _filled(own, dense, place))
        return Stub(len(tasks) - 1, dense)

    outline = _combine(channel, outlines, merge)
    channel.settled = False
    plan = DensePlan(call, tasks, channel.size, channel.direct_kind)
    inputs, payload = plan.prepare(mine)
    results = plan.reduce(channel, mine, inputs, channel.agree(payload), weights, device)
    if call.root not in (None, me):
        return None
    channel.settled = True
    return tree.map_leaves(lambda leaf: results[leaf.index] if isinstance(leaf, Stub) else leaf, outline)


def reduce_by_function(channel: Channel, value: Any, device: torch.device | None) -> Any:
    """Gather the whole values, and fold each column with the user's function."""
    call = channel.call
    try:
        tree.flatten(value, [])
    except RecursionError as error:
        channel.refuse(error)
    values = all_gather(channel, value, device)
    # The function may write into its arguments.
    values[channel.rank] = snapshot(values[channel.rank])
    columns: list[list[Any]] = []

    def merge(path: Path, column: dict[int, Any]) -> int:
        columns.append(list(present(channel, path, column).values()) or [None])
        return len(columns) - 1

    # The function runs only once all has been checked, so that what it raises leaves the ranks in step.
    outline = _combine(channel, values, merge)
    if call.root not in (None, channel.rank):
        return None
    return tree.map_leaves(lambda index: functools.reduce(call.op, columns[index]), outline)


def _combine(channel: Channel, values: Sequence[Any], merge: Callable[[Path, dict[int, Any]], Any]) -> Any:
    skips, position = channel.call.missing == "skip", {rank: index for index, rank in enumerate(channel.ranks)}
    pairing = Pairing(
        lambda path, leaves: merge(path, {position[rank]: leaf for rank, leaf in leaves.items()}),
        is_absent=lambda node: skips and node is None,
        skip_missing=skips,
        missing_remedy=SKIP,
    )
    try:
        return combine(dict(zip(channel.ranks, values, strict=True)), pairing)
    except Disagreement as found:
        channel.disagree(found)


def _common_form(channel: Channel, path: Path, column: dict[int, Any]) -> Dense:
    """The form in which all ranks give a leaf. A number stands for a tensor full of it, as in `0 + tensor`."""
    stubs = [leaf for leaf in column.values() if isinstance(leaf, Stub)]
    others = [_builtin(leaf) for leaf in column.values() if not isinstance(leaf, Stub)]
    if len(set(map(str, stubs))) > 1 or not all(isinstance(leaf, int | float | complex) for leaf in others):
        raise disagreement(channel, path, column, _ALIKE)
    dtype, shape, device, _ = stubs[0].dense
    try:
        for number in others:
            dtype = (_filled(0, Dense(dtype, (1,), "cpu", False), CPU) + number).dtype
            _filled(number, Dense(dtype, (), "cpu", False), CPU)
        dtypes_for(channel.call.op, dtype, None)
    except (OverflowError, RuntimeError, ValueError) as error:
        raise disagreement(channel, path, column, f"These have no {channel.call.op}: {error}.") from None
    if channel.call.inplace and dtype != stubs[0].dense.dtype:
        raise disagreement(channel, path, column, f"The result is {dtype}, and cannot be written in place.")
    device = device if all(stub.dense.device == device for stub in stubs) else "mixed"
    return Dense(dtype, shape, device, any(stub.dense.differentiable for stub in stubs))


def _builtin(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


def _filled(number: Any, dense: Dense, device: torch.device) -> Any:
    if isinstance(dense.dtype, torch.dtype):
        return torch.full(dense.shape, _builtin(number), dtype=dense.dtype, device=device)
    return np.full(dense.shape, _builtin(number), dense.dtype)
