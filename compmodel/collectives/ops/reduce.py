"""`all_reduce`, `reduce` and `reduce_scatter`.

When the ranks' layouts match, one round carries the numbers and any small tensors.
"""

import datetime
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from compmodel import tree
from compmodel.collectives.call import Call
from compmodel.collectives.deferred import in_callers_graph
from compmodel.collectives.dtensors import completed, is_dtensor, is_dtensor_class, is_replicated
from compmodel.collectives.inplace import aliasing, check_writable, mark_written, write
from compmodel.collectives.layout import Layout, flatten
from compmodel.collectives.reduction.alignment import align
from compmodel.collectives.reduction.gradients import follow
from compmodel.collectives.reduction.plan import Column, Plan
from compmodel.collectives.signature import Finish, Operation, digest
from compmodel.errors import UnsupportedValueError
from compmodel.reporting import name_path, name_type
from compmodel.tensors.casting import cast_array
from compmodel.tensors.shapes import block, shard_of
from compmodel.tree.pairing import describe_node
from compmodel.wire.buffers.memory import copy_into
from compmodel.wire.copies import snapshot

_NUMBERS = (numbers.Number, np.bool_, datetime.timedelta, type(None))
_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter, np.ndarray)
# How many leaves the plans of one layout may cover between them.
_PLANNED_LEAVES = 256


class Operands(NamedTuple):
    """A value with the arguments that the ranks need not agree on."""

    value: Any
    weight: Any = None
    out: Any = None
    function: Callable[[Any, Any], Any] | None = None


class _HasDTensors(Exception):
    """Leaves the usual path."""


def reduce(call: Call, value: Any) -> Finish:
    """The reduction of the ranks' values, on the root if the call has one. `value` may be `Operands`."""
    signature = call.signature
    weight = out = function = rebuild = targets = outputs = None
    try:
        if type(value) is Operands:
            value, weight, out, function = value
            weight = _check_weight(weight) if signature.weighted else None
        leaves, layout = flatten(value)
        if (plan := layout.plans.get(signature)) is None:
            if not signature.inplace and any(map(is_dtensor_class, layout.classes)):
                raise _HasDTensors
            plan = _plan_for(call, layout)
        key = plan.key
        if signature.inplace or out is not None:
            targets, aliases = _targets(call, plan, leaves, layout, out)
            key = digest(key, aliases) if aliases and out is None else key
            # A target that shares memory with another leaf would be read after it is written.
            is_in_graph = plan.differentiable or getattr(out, "grad_fn", None)
            outputs = None if is_in_graph or (aliases and not plan.inline_bytes) else targets
        payload, work = plan.prepare(call, leaves, weight, outputs)
    except _HasDTensors:
        return _reduce_full_tensors(call, Operands(value, weight, out, function), leaves)
    except Exception as error:
        call.refuse(error)

    payloads = call.agree_on_layout(key, payload)
    if payloads is None or not layout.is_canonical:
        columns, leaves, rebuild = align(call, value, leaves, layout)
        try:
            plan = Plan(call, columns, has_subclasses=True)
            if out is not None and [column.spec[:2] for column in plan.dense] != [layout.specs[0][:2]]:  # type: ignore[index]
                raise ValueError("out= needs a tensor of one shape and dtype on every rank")
            targets = [leaves[index] for index in plan.indices] if signature.inplace else targets
            payload, work = plan.prepare(call, leaves, weight, None)
        except Exception as error:
            call.refuse(error)
        payloads = call.agree(payload)
    reduce_others = plan.exchange(call, work, payloads, leaves, function)
    put_in_graph = follow(call, ALL_REDUCE, plan, work, leaves) if plan.differentiable else None

    def finish() -> Any:
        if reduce_others:
            reduce_others()
        results: Any = list(map(cast_array, work.outputs, plan.result_dtypes)) if plan.casts else work.outputs
        if put_in_graph:
            results = put_in_graph(list(results))
        if not plan.gets_result:
            return None
        if plan.has_subclasses or targets:
            results = _delivered(plan, results, leaves, targets)
        for index, result in zip(plan.indices, results):  # noqa: B905
            leaves[index] = result
        if signature.scatters:
            for index in set(range(len(leaves))).difference(plan.indices if plan.scatters else ()):
                leaves[index] = _own_shard(call, leaves[index])
        if rebuild:
            return rebuild(leaves)
        if layout.is_leaf:
            return leaves[0]
        if signature.inplace and not plan.others:
            return value
        return dict(zip(value, leaves)) if layout.is_flat and type(value) is dict else tree.rebuild(value, leaves)  # noqa: B905

    is_differentiable = put_in_graph or work.has_differentiable_others
    return in_callers_graph(call, finish) if is_differentiable and out is None else finish


def _reduce_full_tensors(call: Call, operands: Operands, leaves: list[Any]) -> Finish:
    """A DTensor counts as its whole value. Making that is a collective of torch's, so the ranks meet first."""
    if not all(is_replicated(leaf) for leaf in leaves if is_dtensor(leaf)):
        key = digest(call.signature.key, sum(map(is_dtensor, leaves)))
        if call.agree_on_layout(key, b"") is None:
            call.refuse(ValueError("this rank passes DTensors that others do not. Pass their full_tensor()."))
    whole = [completed(leaf.full_tensor()) if is_dtensor(leaf) else leaf for leaf in leaves]
    return reduce(call, operands._replace(value=tree.rebuild(operands.value, whole)))


def _snapshot(call: Call, value: Any) -> Any:
    if type(value) is Operands:
        return value._replace(value=snapshot(value.value), weight=snapshot(value.weight))
    return snapshot(value)


_PARAMETERS = "op", "inplace", "missing", "wire_dtype", "weighted"
ALL_REDUCE = Operation("all_reduce", reduce, _PARAMETERS, _snapshot)
REDUCE = Operation("reduce", reduce, (*_PARAMETERS, "dst"), _snapshot)
REDUCE_SCATTER = Operation("reduce_scatter", reduce, (*_PARAMETERS, "dim"), _snapshot)


def _plan_for(call: Call, layout: Layout) -> Plan:
    """Check that the leaves can be reduced, and cache their plan."""
    signature, everyone = call.signature, tuple(range(call.comm.size))
    for index in () if signature.has_function else layout.others:
        cls = layout.classes[index]
        has_arithmetic = issubclass(cls, torch.Tensor) and signature.op in ("sum", "mean", "product")
        if not (has_arithmetic or issubclass(cls, (*_NUMBERS, np.ndarray))):
            raise UnsupportedValueError(
                f"cannot take the {signature.op} of {name_path(layout.paths[index])}, a {name_type(cls)}. "
                "Leave it out, or pass a function as op."
            )
    specs = [None] * len(layout.specs) if signature.has_function else layout.specs
    columns = [Column(index, layout.paths[index], specs[index], everyone) for index in layout.order]
    plan = Plan(call, columns, any(layout.classes[index] not in _PLAIN_CLASSES for index in layout.dense))
    plan.key = digest(signature.key, layout.tree_key if signature.has_function else layout.key)
    if len(layout.plans) > max(_PLANNED_LEAVES // len(layout.spec), 2):
        layout.plans.clear()
    layout.plans[signature] = plan
    return plan


def _targets(call: Call, plan: Plan, leaves: list[Any], layout: Layout, out: Any) -> tuple[list[Any], list[Any]]:
    """The caller's tensors that take the results, and how they share memory with each other or with the value."""
    if out is None:
        for path, leaf, spec in zip(layout.paths, leaves, layout.specs):  # noqa: B905
            check_writable(path, leaf, spec is not None)
        targets = list(map(leaves.__getitem__, plan.indices))
        aliases = aliasing(targets)
        for position, _, relation in aliases:
            if relation and (relation[1][1:] != relation[2][1:] or relation[0] % relation[1][1]):  # type: ignore[index]
                raise ValueError(
                    f"inplace=True cannot write into {name_path(plan.dense[position].path)}, which shares memory with "
                    "a leaf of another dtype. Pass a copy."
                )
        return targets, aliases
    if call.signature.inplace or call.device is not None or not (layout.is_leaf and plan.dense):
        raise ValueError("out= goes with one tensor or array as the value, and with neither inplace= nor device=")
    wanted, found = (plan.result_dtypes[0], tuple(leaves[0].shape)), flatten(out)[1]
    if not (found.is_leaf and found.specs[0] and found.specs[0][:2] == wanted):
        raise ValueError(f"out= must be {wanted[0]} of shape {wanted[1]}, and is {describe_node(out)}")
    check_writable((), out, True)
    return [out], aliasing([out, leaves[0]])


def _delivered(plan: Plan, results: list[Any], leaves: list[Any], targets: list[Any] | None) -> list[Any]:
    """The dense results as the caller gets them: in their classes, and in their targets."""
    if targets is None:
        return list(map(_like, map(leaves.__getitem__, plan.indices), results)) if plan.has_subclasses else results
    for position, (target, result) in enumerate(zip(targets, results)):  # noqa: B905
        if result is not target:
            is_in_graph = position in plan.differentiable or getattr(target, "grad_fn", None)
            (write if is_in_graph else copy_into)(target, result)
    mark_written(targets)
    return targets


def _own_shard(call: Call, whole: Any) -> Any:
    """In memory of its own. A number, or a tensor with no dimensions, stays whole."""
    if not getattr(whole, "ndim", 0):
        return whole
    dim, comm = call.signature.dim, call.comm
    if not isinstance(whole, torch.Tensor):
        return shard_of(whole, dim, comm.rank, comm.size).copy()
    rows = block(whole.shape[dim], comm.rank, comm.size)
    return (
        whole.narrow_copy(dim, rows.start, len(rows))
        if whole.is_sparse
        else whole.narrow(dim, rows.start, len(rows)).clone()
    )


def _like(leaf: Any, result: Any) -> Any:
    """A plain result in the class of its leaf, with that one's attributes. A result is no `Parameter`."""
    if isinstance(leaf, np.ndarray):
        return result if type(leaf) is np.ndarray else leaf.__array_wrap__(result)
    if type(leaf) is torch.Tensor or isinstance(leaf, torch.nn.Parameter):
        return result
    result = result.as_subclass(type(leaf))
    vars(result).update(vars(leaf))
    return result


def _check_weight(weight: Any) -> Any:
    if getattr(weight, "requires_grad", False) and torch.is_grad_enabled():
        raise ValueError(
            "no gradient flows to weight=. Pass its detach(), or sum weight * value and weight, and divide the two."
        )
    number = weight.item() if getattr(weight, "shape", None) in ((), (1,)) else weight
    try:
        is_valid = isinstance(number, numbers.Real) and (number == 0 or 0 < float(number) < math.inf)
    except OverflowError:
        is_valid = False
    if not is_valid:
        raise ValueError(f"weight={weight!r} is not a finite number of at least 0, within the range of a float")
    return number if isinstance(number, numbers.Rational) else float(number)
