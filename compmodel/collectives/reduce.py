"""`all_reduce` and `reduce` over trees.

When the layouts match, one round carries the numbers and any small tensors. Otherwise the ranks gather outlines of
their values and pair them by key, and only then move tensors.
"""

import datetime
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compmodel.collectives.calls import Call, digest
from compmodel.collectives.channel import Channel
from compmodel.collectives.deliveries import decoded
from compmodel.collectives.dense import DensePlan, Task, counted
from compmodel.collectives.folds import fold_leaves
from compmodel.collectives.gather import all_gather
from compmodel.collectives.gradients import link
from compmodel.collectives.layouts import Dense, Layout, Stub, survey
from compmodel.collectives.writing import check_writable
from compmodel.errors import UnsupportedValueError
from compmodel.reporting import name_path, name_type
from compmodel.tensors import tree
from compmodel.tensors.casting import cast_array
from compmodel.tensors.tree import Disagreement, Pairing, Path, describe_node
from compmodel.wire.copies import snapshot
from compmodel.wire.messages import Message

_NUMBERS = (numbers.Number, np.bool_, datetime.timedelta, type(None))
_SKIP = "Give every rank the same entries, or pass missing='skip' to reduce each over the ranks that have it."
_ALIKE = "A reduction needs one shape and dtype on every rank. To join different lengths, use all_gather_cat."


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
        self.dense = DensePlan(call, [Task(spec, tuple(range(size))) for spec in specs], size, direct_kind)
        for index, spec, result in zip(layout.dense, specs, self.dense.result_dtypes, strict=True):
            if call.inplace and result != spec.dtype:
                raise ValueError(
                    f"the {call.op} of {name_path(layout.paths[index])} is {result}, and cannot be written into "
                    f"{spec.dtype}. Drop inplace=True."
                )
        self.is_differentiable = _differentiable(call, self.dense) != []
        self.key = digest(call.key, layout.key, self.needs_outlines)


_plan = functools.lru_cache(64)(_Plan)


def reduce(channel: Channel, value: Any, device: torch.device | None) -> Any:
    """The reduction of the ranks' values, on the root if the call has one. If it is weighted, `value` is a pair."""
    call = channel.call
    if callable(call.op):
        return _reduce_by_function(channel, value, device)
    try:
        weight = None
        if call.weighted:
            value, weight = value[0], _check_weight(value[1])
        leaves, layout = survey(value)
        plan = _plan(call, layout, channel.size, channel.direct_kind)
        if call.inplace:
            check_writable(layout, leaves)
        dense, plain = [leaves[index] for index in layout.dense], [leaves[index] for index in layout.plain]
        payload = b""
        if not plan.needs_outlines:
            inputs = plan.dense.carried(dense)
            payload = plan.dense.inline(inputs) if dense else b""
            if call.weighted:
                plain.append(weight)
            if plain:
                payload += channel.encoder.encode(plain[0] if len(plain) == 1 else plain)[0]
    except Exception as error:
        channel.refuse(error)

    payloads = channel.agree_on_layout(plan.key, payload)
    if payloads is None or plan.needs_outlines:
        return _reduce_by_key(channel, value, weight, leaves, layout, device)

    weights = None
    if plain:
        columns = _columns(channel, plain, payloads, plan.dense.inline_bytes)
        weights = columns.pop() if call.weighted else None
        try:
            for index, column in zip(layout.plain, columns, strict=True):
                leaves[index] = _fold_plain(channel, layout.paths[index], dict(enumerate(column)), weights)
        except Disagreement as disagreement:
            channel.disagree(disagreement)
    if dense:
        results = _reduce_dense(channel, plan.dense, dense, inputs, payloads, weights, device, plan.is_differentiable)
        for index, result in zip(layout.dense, results, strict=False):
            leaves[index] = result
    if call.root is not None and call.root != channel.rank:
        return None
    channel.settled = True
    return value if call.inplace and not layout.plain else tree.rebuild(value, iter(leaves))


def _columns(channel: Channel, plain: list[Any], payloads: Sequence[Message], start: int) -> list[Sequence[Any]]:
    """For each plain leaf, what each rank has there."""
    me, is_single = channel.rank, len(plain) == 1
    own = plain[0] if is_single else plain
    rows = [own if rank == me else decoded(channel, rank, payload[start:]) for rank, payload in enumerate(payloads)]
    return [rows] if is_single else list(zip(*rows, strict=True))


def _fold_plain(channel: Channel, path: Path, column: dict[int, Any], weights: Sequence[float] | None) -> Any:
    column = _present(channel, path, column)
    if not column:
        return None
    leaves, factors = list(column.values()), None
    if weights:
        chosen = _counted(channel, list(column), weights)
        leaves, factors = [column[rank] for rank in chosen], list(chosen.values())
    try:
        if len({tuple(leaf.shape) for leaf in leaves if getattr(leaf, "ndim", 0)}) > 1:
            raise ValueError("the shapes differ")
        return fold_leaves(channel.call.op, leaves, factors)
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        raise _disagreement(channel, path, column, f"These have no {channel.call.op}: {error}.") from None


def _present(channel: Channel, path: Path, column: dict[int, Any]) -> dict[int, Any]:
    present = {rank: leaf for rank, leaf in column.items() if leaf is not None}
    if 0 < len(present) < len(column) and channel.call.missing != "skip":
        raise _disagreement(channel, path, column, _SKIP)
    return present


def _counted(channel: Channel, holders: Sequence[int], weights: Sequence[float] | None) -> dict[int, float]:
    try:
        return counted(holders, weights)
    except ValueError as error:  # Every rank has all the weights, so all raise here.
        channel.refuse(error)


def _disagreement(channel: Channel, path: Path, column: dict[int, Any], remedy: str) -> Disagreement:
    found = {
        channel.ranks[r]: str(leaf) if isinstance(leaf, Stub) else describe_node(leaf) for r, leaf in column.items()
    }
    return Disagreement(path, found, remedy)


def _reduce_dense(
    channel: Channel,
    plan: DensePlan,
    leaves: list[Any],
    inputs: list[Any],
    payloads: Sequence[Message] | None,
    weights: Sequence[float] | None,
    device: torch.device | None,
    is_differentiable: bool,
) -> list[Any]:
    call = channel.call
    for holders in {task.holders for task in plan.tasks} if weights else ():
        _counted(channel, holders, weights)
    inplace = call.inplace and not is_differentiable
    rooms = plan.rooms(leaves, inputs, inplace, device) if call.root in (None, channel.rank) else None
    plan.fold(channel, inputs, rooms, payloads, weights)
    if rooms is None:
        return []
    results = plan.results(leaves, rooms, inplace)
    return _link(channel, plan, leaves, results, weights) if is_differentiable else results


def _differentiable(call: Call, plan: DensePlan) -> list[int]:
    flows = call.op in ("sum", "mean") and call.root is None
    return [index for index, task in enumerate(plan.tasks) if flows and task.dense.differentiable]


def _link(channel: Channel, plan: DensePlan, leaves: list[Any], results: list[Any], weights: Any) -> list[Any]:
    """Make the results differentiable. A leaf's gradient is the sum of its result's gradients, times its share."""
    call, me = channel.call, channel.rank
    channel.settled = True
    indices = _differentiable(call, plan)
    shares = []
    for index in indices:
        chosen = counted(plan.tasks[index].holders, weights)
        shares.append(chosen.get(me, 0.0) / (sum(chosen.values()) if call.op == "mean" else 1))
    signature = "all_reduce", f"backward of collective {channel.count}", "sum", False, "error", None, False

    def backward(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        return [total * share for total, share in zip(channel.run(reduce, signature, gradients), shares, strict=True)]

    for index, linked in zip(
        indices, link([leaves[i] for i in indices], [results[i] for i in indices], backward), strict=True
    ):
        results[index] = linked
    if not call.inplace:
        return results
    # Autograd follows a write into a tensor that it computed. It allows none into a leaf, which only takes the data.
    computed = [index for index in indices if leaves[index].grad_fn is not None]
    for index in computed:
        leaves[index].copy_(results[index])
    plan.results(leaves, [leaves[i] if i in computed else result for i, result in enumerate(results)], inplace=True)
    return leaves


def _reduce_by_key(
    channel: Channel, value: Any, weight: float | None, leaves: list[Any], layout: Layout, device: torch.device | None
) -> Any:
    call, me = channel.call, channel.rank
    outlines, all_weights = zip(*all_gather(channel, (layout.outline(value, leaves), weight), device), strict=True)
    weights = all_weights if call.weighted else None
    tasks: list[Task] = []
    mine: list[Any] = []

    def merge(path: Path, by_rank: dict[int, Any]) -> Any:
        column = {channel.ranks.index(rank): leaf for rank, leaf in by_rank.items()}
        if not any(isinstance(leaf, Stub) for leaf in column.values()):
            return _fold_plain(channel, path, column, weights)
        column = _present(channel, path, column)
        dense = _common(channel, path, column)
        tasks.append(Task(dense, tuple(column)))
        mine.append(_as_dense(channel, column.get(me, 0), leaves, dense))
        return Stub(len(tasks) - 1, dense)

    outline = _combine(channel, outlines, merge)
    channel.settled = False
    plan = DensePlan(call, tasks, channel.size, channel.direct_kind)
    is_differentiable = _differentiable(call, plan) != []
    inputs = plan.carried(mine)
    payloads = channel.agree(plan.inline(inputs))
    results = _reduce_dense(channel, plan, mine, inputs, payloads, weights, device, is_differentiable)
    if call.root not in (None, me):
        return None
    channel.settled = True
    return tree.map_leaves(lambda leaf: results[leaf.index] if isinstance(leaf, Stub) else leaf, outline)


def _combine(channel: Channel, values: Sequence[Any], merge: Any) -> Any:
    skips = channel.call.missing == "skip"
    pairing = Pairing(merge, lambda node: skips and node is None, skips, missing_remedy=_SKIP)
    try:
        return tree.combine(dict(zip(channel.ranks, values, strict=True)), pairing)
    except Disagreement as disagreement:
        channel.disagree(disagreement)


def _common(channel: Channel, path: Path, column: dict[int, Any]) -> Dense:
    """The form in which all ranks give a leaf. A number stands for a tensor full of it, as in `0 + tensor`."""
    stubs = [leaf for leaf in column.values() if isinstance(leaf, Stub)]
    others = [
        leaf.item() if isinstance(leaf, np.generic) else leaf for leaf in column.values() if not isinstance(leaf, Stub)
    ]
    if len(set(map(str, stubs))) > 1 or not all(isinstance(leaf, int | float | complex) for leaf in others):
        raise _disagreement(channel, path, column, _ALIKE)
    dtype, shape, device, _ = stubs[0].dense
    try:
        for number in others:
            like = torch.empty(1, dtype=dtype, device="cpu") if isinstance(dtype, torch.dtype) else np.empty(1, dtype)
            with np.errstate(all="ignore"):
                dtype = (like + number).dtype
            _filled((), number, dtype, torch.device("cpu"))
        DensePlan(channel.call, [Task(Dense(dtype, (), "cpu", False), (0,))], 1, None)
    except (OverflowError, RuntimeError, ValueError) as error:
        raise _disagreement(channel, path, column, f"These have no {channel.call.op}: {error}.") from None
    if channel.call.inplace and dtype != stubs[0].dense.dtype:
        raise _disagreement(channel, path, column, f"The result is {dtype}, and cannot be written in place.")
    device = device if all(stub.dense.device == device for stub in stubs) else "mixed"
    return Dense(dtype, shape, device, any(stub.dense.differentiable for stub in stubs))


def _as_dense(channel: Channel, leaf: Any, leaves: list[Any], dense: Dense) -> Any:
    if not isinstance(leaf, Stub):
        number = leaf.item() if isinstance(leaf, np.generic) else leaf
        return _filled(
            dense.shape, number, dense.dtype, channel.place("cpu" if dense.device == "mixed" else dense.device)
        )
    return cast_array(leaves[leaf.index], dense.dtype)


def _filled(shape: tuple[int, ...], number: Any, dtype: Any, device: torch.device) -> Any:
    if isinstance(dtype, torch.dtype):
        return torch.full(shape, number, dtype=dtype, device=device)
    return np.full(shape, number, dtype)


def _reduce_by_function(channel: Channel, value: Any, device: torch.device | None) -> Any:
    call = channel.call
    try:
        tree.flatten(value, [])
    except RecursionError as error:
        channel.refuse(error)
    values = all_gather(channel, value, device)
    # The function may write into its arguments.
    values[channel.rank] = snapshot(values[channel.rank])
    columns: list[list[Any]] = []

    def merge(path: Path, by_rank: dict[int, Any]) -> Any:
        column = _present(channel, path, {channel.ranks.index(rank): leaf for rank, leaf in by_rank.items()})
        columns.append(list(column.values()) or [None])
        return len(columns) - 1

    # The function runs only once all has been checked, so that what it raises leaves the ranks in step.
    outline = _combine(channel, values, merge)
    if call.root not in (None, channel.rank):
        return None
    return tree.map_leaves(lambda index: functools.reduce(call.op, columns[index]), outline)


def _check_weight(weight: Any) -> float:
    number = weight.item() if getattr(weight, "shape", None) in ((), (1,)) else weight
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"weight={weight!r} is not a finite number of at least 0")
    return number  # type: ignore[return-value]
