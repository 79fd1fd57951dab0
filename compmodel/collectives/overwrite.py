"""`broadcast(inplace=True)`: the root's tensors are written into those that each rank passed."""

from functools import lru_cache
from typing import Any

import torch

from compmodel import limits, tree
from compmodel.collectives.broadcast import broadcast
from compmodel.collectives.calls import digest
from compmodel.collectives.channel import Channel
from compmodel.collectives.deliveries import lanes
from compmodel.collectives.gather import all_gather
from compmodel.collectives.layouts import Layout, Stub, survey
from compmodel.collectives.writing import check_writable, mark_written
from compmodel.transport import bulk
from compmodel.tree.pairing import Disagreement, Pairing, combine
from compmodel.tree.walker import Path
from compmodel.wire.buffers.memory import address_of
from compmodel.wire.buffers.streams import Stream, fill, joined
from compmodel.wire.encode.pickler import view_identity

_SAME_LAYOUT = "inplace=True needs the same structure, shapes and dtypes on every rank. Without it, nothing need agree."
_key = lru_cache(64)(digest)


def overwrite(channel: Channel, value: Any, device: torch.device | None) -> Any:
    """`value`, holding the root's data. Leaves other than tensors and arrays are the root's, in a new container."""
    root = channel.call.root
    assert root is not None
    is_root = channel.rank == root
    try:
        if device is not None:
            raise ValueError("device= does not go with inplace=True, which leaves each tensor where it is")
        leaves, layout = survey(value)
        check_writable(layout, leaves)
        twins = _twins(layout, leaves)
    except Exception as error:
        channel.refuse(error)

    arrays = [leaves[index] for index in layout.dense if index not in twins]
    devices = [layout.specs[index].device for index in layout.dense if index not in twins]  # type: ignore[union-attr]
    nbytes = sum([array.nbytes for array in arrays])
    inline = nbytes <= limits.INLINE_BYTES and devices.count("cpu") == len(devices)
    ties = [(layout.paths[index], layout.paths[twin]) for index, twin in twins.items()]
    key = _key(channel.call.key, layout.key, ascii(ties), layout.is_canonical or str(channel.rank))
    payloads = channel.agree_on_layout(key, joined(arrays, nbytes) if inline and is_root else b"", root)
    if payloads is None:
        return _overwrite_by_key(channel, value, leaves, layout, twins)

    if not inline:
        _move(channel, arrays, devices)
    elif not is_root:
        fill(arrays, memoryview(payloads[0]))
    return _finish(channel, value, leaves, layout, layout.plain)


def _finish(channel: Channel, value: Any, leaves: list[Any], layout: Layout, plain: list[int]) -> Any:
    """The other leaves travel last, so that the ranks stay in step if one of them cannot rebuild these."""
    is_root = channel.rank == channel.call.root
    if not is_root:
        mark_written([leaves[index] for index in layout.dense])
    if not plain:
        return value
    for index, leaf in zip(plain, broadcast(channel, [leaves[index] for index in plain], None), strict=True):
        leaves[index] = leaf
    return value if is_root else tree.rebuild(value, iter(leaves))


def _twins(layout: Layout, leaves: list[Any]) -> dict[int, int]:
    """For each tensor that is tied to one earlier in the canonical order, that one."""
    first: dict[Any, int] = {}
    tensors = [i for i in layout.dense if isinstance(leaves[i], torch.Tensor) and address_of(leaves[i])]
    if len({leaves[index].data_ptr() for index in tensors}) == len(tensors):
        return {}
    pairs = (
        (index, first.setdefault(view_identity(leaves[index]), index)) for index in tensors if leaves[index].numel()
    )
    return {index: twin for index, twin in pairs if twin != index}


def _move(channel: Channel, arrays: list[Any], devices: list[str | None]) -> None:
    root = channel.call.root
    for lane, direct_kind in lanes(channel, channel.direct_kind is not None and channel.direct_kind in devices):
        chosen = [
            array
            for array, device in zip(arrays, devices, strict=True)
            if (direct_kind is not None and device == direct_kind) == (lane.device is not None)
        ]
        stream = Stream(chosen, writing=channel.rank != root, device=lane.device)
        sizes = [sum([array.nbytes for array in chosen]) if rank == root else 0 for rank in range(channel.size)]
        bulk.share(lane, sizes, [stream if size else Stream(()) for size in sizes])


def _overwrite_by_key(channel: Channel, value: Any, leaves: list[Any], layout: Layout, twins: dict[int, int]) -> Any:
    """The layouts hash differently. Say where they differ, or go on if it is only in devices, ties or spelling."""
    assert channel.call.root is not None
    me, root = channel.ranks[channel.rank], channel.ranks[channel.call.root]
    gathered = all_gather(channel, (layout.outline(value, [None] * len(leaves)), twins), None)
    outlines = {rank: outline for rank, (outline, _) in zip(channel.ranks, gathered, strict=True)}
    all_twins = {rank: theirs for rank, (_, theirs) in zip(channel.ranks, gathered, strict=True)}
    order: list[int] = []
    devices: list[str | None] = []
    plain_paths: list[Path] = []
    written_from: dict[tuple[int, int], int] = {}

    def merge(path: Path, stubs: dict[int, Any]) -> None:
        found = {rank: str(stub) if isinstance(stub, Stub) else "no tensor" for rank, stub in stubs.items()}
        if len(set(found.values())) > 1:
            raise Disagreement(path, found, _SAME_LAYOUT)
        if stubs[me] is None:
            plain_paths.append(path)
            return
        memory = {rank: all_twins[rank].get(stub.index, stub.index) for rank, stub in stubs.items()}
        if tied := [
            rank for rank in stubs if written_from.setdefault((rank, memory[rank]), memory[root]) != memory[root]
        ]:
            found = {root: "has its own memory", **dict.fromkeys(tied, "is tied to another tensor")}
            raise Disagreement(path, found, "One tensor cannot take two values. Tie the same tensors on every rank.")
        order.append(stubs[me].index)
        kinds = {stub.dense.device for stub in stubs.values()}
        devices.append(kinds.pop() if len(kinds) == 1 else None)

    try:
        combine(outlines, Pairing(merge, missing_remedy=_SAME_LAYOUT))
    except Disagreement as disagreement:
        channel.disagree(disagreement)
    channel.settled = False
    _move(channel, [leaves[index] for index in order], devices)
    position = {path: index for index, path in enumerate(layout.paths)}
    return _finish(channel, value, leaves, layout, [position[path] for path in plain_paths])
