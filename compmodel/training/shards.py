"""Broadcasts DTensors in place. Each rank takes its shard from a rank that holds the same one."""

from collections.abc import Mapping
from typing import Any

import torch

from compmodel.api import all_gather, all_to_all, assert_same
from compmodel.collectives.dtensors import Shard, local, shard_of
from compmodel.collectives.group import Group
from compmodel.wire.buffers.memory import copy_into


def broadcast_shards(tensors: Mapping[Any, torch.Tensor], src: int, group: Group, tag: str) -> None:
    """Give each DTensor the value that it has on the mesh of rank `src`."""
    own = {name: shard_of(tensor) for name, tensor in tensors.items()}
    assert_same({name: shard.layout for name, shard in own.items()}, group=group, tag=tag)
    if not own:
        return
    everyone: list[Any] = all_gather({name: tuple(shard) for name, shard in own.items()}, group=group, tag=tag)
    me, root = group.ranks.index(group.global_rank), group.ranks.index(src)
    for name in everyone[root]:
        sources = _sources([Shard(*theirs[name]) for theirs in everyone], root)
        if sources != list(range(group.size)):
            shard = local(tensors[name]).detach()
            sent = [shard if source == me != member else None for member, source in enumerate(sources)]
            if (received := all_to_all(sent, group=group, tag=tag)[sources[me]]) is not None:
                copy_into(shard, received)


def _sources(shards: list[Shard], root: int) -> list[int]:
    """For each member, the holder of its part that is most like the root."""
    best: dict[tuple[int, ...], int] = {}
    likeness = [(shard.mesh != shards[root].mesh, shard.copy != shards[root].copy) for shard in shards]
    for member in sorted(range(len(shards)), key=likeness.__getitem__):
        best.setdefault(shards[member].part, member)
    return [best[shard.part] for shard in shards]
