"""Groups that need no session: their members meet in one of torch's stores, and no other rank takes part."""

import contextlib
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from compmodel import torch_private
from compmodel.collectives.group import Group
from compmodel.errors import SetupError
from compmodel.runtime import detection, registry
from compmodel.topology import Launch, Topology

groups: "weakref.WeakSet[Group]" = weakref.WeakSet()
"""All of them, for the process's exit and its forks."""
_twins: dict[Any, Group] = {}
"""For each of torch's groups that has been a `group=`."""


def group_from_store(store: Any, position: int, ranks: Sequence[int], backend: str, timeout: float) -> Group:
    """A group in which this rank has a `position`. `ranks` are the members' global ranks."""
    local_rank = None
    with contextlib.suppress(SetupError):  # It chooses the GPU.
        local_rank = detection.detect().topology.local_rank
    model = registry.load(backend)(
        Launch("a store", Topology(position, len(ranks), local_rank), (), store=store), timeout
    )
    model.timeout = timeout
    group = Group(ranks, ranks[position], model, timeout)
    try:
        group.join(timeout)
    except BaseException:
        group.end(None)
        raise
    groups.add(group)
    return group


def process_group_of(group: Any) -> Any:
    """The `ProcessGroup` that a `group=` other than compmodel's own stands for."""
    meshes = sys.modules.get("torch.distributed.device_mesh")
    if meshes and isinstance(group, meshes.DeviceMesh):
        if group.ndim != 1:
            name = (group.mesh_dim_names or ["dp"])[0]
            raise ValueError(f"group= is a mesh of {group.ndim} dimensions. Pass one of them, such as mesh[{name!r}].")
        group = dist.GroupMember.NON_GROUP_MEMBER if group.get_coordinate() is None else group.get_group()
    if type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of this group or mesh. Only members make the call.")
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"group={group!r} is not a group. Pass one from cm.new_group(ranks), one of torch's, or a mesh's dimension."
        )
    if torch_private.store_of(group) is None:
        raise ValueError("group= is a process group that has been destroyed")
    return group


def twin_of(process_group: Any, timeout: float) -> Group:
    """compmodel's group of the same ranks. They meet when it is first asked for."""
    if (twin := _twins.get(process_group)) is None or twin.is_closed:
        for destroyed in [other for other in _twins if torch_private.store_of(other) is None]:
            _twins.pop(destroyed).end(None)
        store = dist.PrefixStore("compmodel's twin", torch_private.store_of(process_group))
        backend = "nccl" if "nccl" in dist.get_backend_config(process_group) else "gloo"
        ranks = dist.get_process_group_ranks(process_group)
        twin = _twins[process_group] = group_from_store(store, process_group.rank(), ranks, backend, timeout)
    return twin


def end_own(failure: str | None) -> None:
    """End the groups that the program has not made itself."""
    while _twins:
        _twins.popitem()[1].end(failure)
