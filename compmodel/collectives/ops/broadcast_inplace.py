"""`broadcast(inplace=True)`: the root's tensors are written into those that each rank passed."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from compmodel import limits, tree
from compmodel.collectives.autograd import link
from compmodel.collectives.buffers import data_paths
from compmodel.collectives.call import Call
from compmodel.collectives.inplace import aliasing, check_ties, check_writable, mark_written, write
from compmodel.collectives.layout import Layout, flatten, gather_outlines
from compmodel.collectives.ops.broadcast import broadcast, from_root
from compmodel.collectives.signature import Finish, Operation, digest
from compmodel.transport import algorithms
from compmodel.tree.pairing import Disagreement, Pairing, pair
from compmodel.tree.walker import Path
from compmodel.wire.buffers.streams import Stream, fill, joined

_SAME_LAYOUT = "inplace=True needs the same structure, shapes and dtypes on every rank. Without it, nothing need agree."
_key = lru_cache(64)(digest)


def broadcast_inplace(call: Call, value: Any) -> Finish:
    """`value`, holding the root's data. Leaves other than tensors and arrays are the root's, in a new container."""
    root = call.signature.root
    is_root = call.comm.rank == root
    try:
        if call.device is not None:
            raise ValueError("device= does not go with inplace=True, which leaves each tensor where it is")
        leaves, layout = flatten(value)
        for path, leaf, spec in zip(layout.paths, leaves, layout.specs, strict=True):
            check_writable(path, leaf, spec is not None)
        aliases = aliasing([leaves[index] for index in layout.dense])
    except Exception as error:
        call.refuse(error)

    twins = {layout.dense[position] for position, _, relation in aliases if not relation}
    dense, others = [index for index in layout.dense if index not in twins], layout.others
    devices: list[str | None] = [layout.specs[index].device for index in dense]  # type: ignore[union-attr]
    arrays = _plain(leaves, dense)
    nbytes = sum([array.nbytes for array in arrays])
    inline = (
        layout.is_canonical
        and (nbytes <= limits.INLINE_BYTES or nbytes <= call.comm.round.capacity(root))
        and devices.count("cpu") == len(devices)
    )
    key = _key(call.signature.key, layout.key, (aliases and digest(aliases)) or None)
    payloads = call.agree_on_layout(key, joined(arrays, nbytes) if inline and is_root else b"", root)
    followed = layout.differentiable
    if payloads is None or not layout.is_canonical:
        dense, devices, others, followed = _align(call, leaves, layout)
        _move(call, _plain(leaves, dense), devices)
    elif not inline:
        _move(call, arrays, devices)
    elif not is_root:
        fill(arrays, memoryview(payloads[0]))
    if not is_root:
        mark_written([leaves[index] for index in layout.dense])
    sent = [leaves[index] for index in others]
    received = broadcast(call, sent) if others else None

    def finish() -> Any:
        if (followed or layout.differentiable) and torch.is_grad_enabled():
            _follow_writes(call, leaves, followed, layout.differentiable)
        if not received or (new := received()) is sent:
            return value
        for index, leaf in zip(others, new, strict=True):
            leaves[index] = leaf
        return tree.rebuild(value, leaves)

    return finish


BROADCAST_INPLACE = Operation("broadcast", broadcast_inplace, ("src", "inplace"))


def _follow_writes(call: Call, leaves: list[Any], followed: list[int], differentiable: list[int]) -> None:
    """Tell autograd that the `followed` leaves now come from the root's, and that the others come from nothing."""
    is_root, targets = call.comm.rank == call.signature.root, [leaves[index] for index in followed]
    results = [target.detach().clone() for target in targets]
    if targets:
        results = link(call, targets if is_root else [], results, from_root(call, results), ", in place")
    for target, result in zip(targets, results, strict=True):
        write(target, result)
    for index in set(differentiable).difference(followed):
        write(leaves[index], leaves[index].detach().clone())


def _plain(leaves: list[Any], indices: list[int]) -> list[Any]:
    """A subclass such as `matrix` indexes in its own way."""
    return [np.asarray(leaf) if isinstance(leaf := leaves[index], np.ndarray) else leaf for index in indices]


def _move(call: Call, arrays: list[Any], devices: list[str | None]) -> None:
    comm, root = call.comm, call.signature.root
    for path, direct_type in data_paths(call, comm.direct_type is not None and comm.direct_type in devices):
        chosen = [
            array
            for array, device in zip(arrays, devices, strict=True)
            if (direct_type is not None and device == direct_type) == (path.device is not None)
        ]
        stream = Stream(chosen, writing=comm.rank != root, device=path.device)
        sizes = [sum([array.nbytes for array in chosen]) if rank == root else 0 for rank in range(comm.size)]
        call.line.nbytes += sizes[comm.rank]
        algorithms.all_gather(path, call, sizes, [stream if size else Stream(()) for size in sizes])


def _align(call: Call, leaves: list[Any], layout: Layout) -> tuple[list[int], list[str | None], list[int], list[int]]:
    """The layouts hash differently. Say where they differ, or go on if it is only in devices, ties or spelling.

    Returns, in an order that all ranks share, this rank's dense leaves, the device of each, its other leaves, and
    the dense ones that are differentiable on the root.
    """
    assert call.signature.root is not None
    me, root = call.comm.ranks[call.comm.rank], call.comm.ranks[call.signature.root]
    columns: list[tuple[Path, dict[int, Any]]] = []
    others: list[int] = []
    index_at = {path: index for index, path in enumerate(layout.paths)}

    def merge(path: Path, column: dict[int, Any]) -> None:
        found = {rank: leaf.description if leaf and leaf.spec else "no tensor" for rank, leaf in column.items()}
        if len(set(found.values())) > 1:
            raise Disagreement(path, found, _SAME_LAYOUT)
        if column[me] and column[me].spec:
            columns.append((path, column))
        else:
            others.append(index_at[path])

    pair(gather_outlines(call, leaves, layout)[0], Pairing(merge, missing_remedy=_SAME_LAYOUT))
    check_ties(columns, [root])
    devices = [{leaf.spec.device for leaf in column.values()} for _, column in columns]
    dense = [column[me].index for _, column in columns]
    followed = [column[me].index for _, column in columns if column[root].spec.differentiable]
    return dense, [d.pop() if len(d) == 1 else None for d in devices], others, followed
