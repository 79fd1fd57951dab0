"""Brings the ranks of a reduction to one list of columns, when their layouts differ."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from compmodel.collectives.call import Call
from compmodel.collectives.inplace import check_ties
from compmodel.collectives.layout import Layout, Leaf, LeafSpec, gather_outlines
from compmodel.collectives.ops.all_gather import all_gather_now
from compmodel.collectives.reduction.kernels import dtypes_for, native
from compmodel.collectives.reduction.plan import SKIP, Column
from compmodel.tensors.casting import cast_array
from compmodel.tree.pairing import Disagreement, Pairing, build, describe_node, has_own_containers, pair
from compmodel.tree.walker import Path, nodes
from compmodel.wire.buffers.memory import CPU

_ALIKE = "A reduction needs one shape and dtype on every rank. To join different lengths, use all_gather_cat."


def align(
    call: Call, value: Any, leaves: list[Any], layout: Layout
) -> tuple[list[Column], list[Any], Callable[[list[Any]], Any]]:
    """The columns of all the ranks' trees, this rank's leaf for each, and what builds the value from their results."""
    comm, signature = call.comm, call.signature
    me, skips = comm.ranks[comm.rank], signature.missing == "skip"
    position_of = {rank: position for position, rank in enumerate(comm.ranks)}
    columns: list[Column] = []
    mine: list[Any] = []
    written: list[tuple[Path, dict[int, Leaf]]] = []

    def merge(path: Path, found: dict[int, Leaf | None]) -> int:
        own = found.get(me)
        leaf, spec = own and leaves[own.index], None
        present = {rank: theirs for rank, theirs in found.items() if theirs}
        is_dense = any(theirs.spec for theirs in present.values()) and not signature.has_function
        if is_dense and all(theirs.spec or theirs.number is not None for theirs in present.values()):
            if len(present) < len(found) and not skips:
                raise _disagreement(path, found, SKIP)
            spec, found = _common_spec(call, path, present), dict(present)
            if not (own and own.spec):  # A rank that lacks the leaf sends zeros, which the kernel passes over.
                leaf = _filled(own.number if own else 0, spec, comm.own_device(spec.device or "cpu"))
            elif native(own.spec.dtype) != spec.dtype:
                leaf = cast_array(leaf, spec.dtype)
            written.append((path, present))
        columns.append(Column(len(columns), path, spec, tuple(map(position_of.__getitem__, found))))
        mine.append(leaf)
        return len(columns) - 1

    outlines, specs = gather_outlines(call, leaves, layout)
    paired = pair(outlines, Pairing(merge, lambda node: skips and node is None, skips, missing_remedy=SKIP))
    check_ties(written, comm.ranks if signature.inplace else ())
    templates = [value]
    if skips and any(map(has_own_containers, specs)):
        # A container that this rank lacks is built like another rank's. One rank of each structure sends its own.
        first_with = {spec: position for position, spec in reversed(list(enumerate(map(_containers, specs))))}
        if len(first_with) > 1:
            templates += all_gather_now(call, value if comm.rank in first_with.values() else None)
    return columns, mine, lambda results: build(paired, templates, results.__getitem__)


def _containers(spec: Any) -> frozenset[Path]:
    """The paths of a tree's branches."""
    return frozenset(path for path, kind in nodes(spec) if kind)


def _common_spec(call: Call, path: Path, column: dict[int, Leaf]) -> LeafSpec:
    """The form in which all ranks give a leaf. A number stands for a tensor full of it, as in `0 + tensor`."""
    op, specs = call.signature.op, [leaf.spec for leaf in column.values() if leaf.spec]
    if len({(str(native(spec.dtype)), spec.shape) for spec in specs}) > 1:
        raise _disagreement(path, column, _ALIKE)
    dtype = own_dtype = native(specs[0].dtype)
    try:
        for number in (leaf.number for leaf in column.values() if not leaf.spec):
            dtype = (_filled(0, LeafSpec(dtype, (1,), "cpu", False), CPU) + number).dtype
            _filled(number, LeafSpec(dtype, (), "cpu", False), CPU)
        dtypes_for(op, dtype, None)
    except (OverflowError, RuntimeError, ValueError) as error:
        raise _disagreement(path, column, f"These have no {op}: {error}.") from None
    if call.signature.inplace and dtype != own_dtype:
        raise _disagreement(path, column, f"The result is {dtype}, and cannot be written in place.")
    devices = {spec.device for spec in specs}
    return LeafSpec(
        dtype, specs[0].shape, devices.pop() if len(devices) == 1 else "", any(s.differentiable for s in specs)
    )


def _filled(number: Any, spec: LeafSpec, device: torch.device) -> Any:
    if isinstance(spec.dtype, torch.dtype):
        return torch.full(spec.shape, number, dtype=spec.dtype, device=device)
    return np.full(spec.shape, number, spec.dtype)


def _disagreement(path: Path, column: dict[int, Any], remedy: str) -> Disagreement:
    return Disagreement(path, {rank: describe_node(leaf) for rank, leaf in column.items()}, remedy)
