"""Giving every rank the weights, or the optimizer state, of one."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn

from compmodel import tree
from compmodel.api import GroupLike, all_reduce, assert_same, broadcast, group_of
from compmodel.collectives.dtensors import is_dtensor
from compmodel.collectives.group import Group
from compmodel.collectives.signature import check_member
from compmodel.reporting import name_type
from compmodel.runtime import getters
from compmodel.training.modules import become, is_dense, move, named_tensors, plain_parts, put_tensor, unwrap
from compmodel.training.shards import broadcast_shards


class _TensorSpec(NamedTuple):
    """What it takes to allocate one of the source's tensors."""

    first_name: str
    """Tied tensors have the same one."""
    dtype: torch.dtype
    device_kind: str


def broadcast_parameters(module_or_state: Any, src: int | None = None, *, group: GroupLike = None) -> None:
    """Overwrite a module's parameters and buffers, or the tensors of a `state_dict()`, with those of rank `src`.

    A module's non-persistent buffers and extra state go too. If it was built on the meta device, its tensors are
    first given memory, with the source's dtypes and ties. Names and shapes must agree on every rank.
    `src` defaults to the first member of `group`. Of a DTensor, each rank takes only the shard that it holds.
    """
    members = group_of(group)
    src = check_member("src", src, members.ranks)
    options: Any = {"group": members, "tag": "broadcast_parameters"}
    if isinstance(module_or_state, nn.Module):
        share_module(unwrap(module_or_state), src, members)
        return
    state = list(module_or_state) if isinstance(module_or_state, Iterator) else module_or_state
    if not isinstance(state, Mapping | list | tuple | torch.Tensor):
        raise TypeError(f"expected a module or its state_dict(), not a {name_type(type(state))}")
    leaves: list[Any] = []
    tree.flatten(state, leaves)
    if all_reduce(any(getattr(leaf, "is_meta", False) for leaf in leaves), "any", **options):
        raise ValueError("a state_dict() on the meta device cannot give its module memory. Pass the module itself.")
    sharded = dict(enumerate(filter(is_dtensor, leaves)))
    broadcast_shards(sharded, src, **options)
    plain = tree.rebuild(state, [None if is_dtensor(leaf) else leaf for leaf in leaves]) if sharded else state
    received = broadcast(plain, src, inplace=True, **options)
    if received is not plain and isinstance(state, MutableMapping):  # It has entries that are not tensors.
        tree.flatten(received, theirs := list[Any]())
        state.update(
            tree.rebuild(received, [a if is_dtensor(a) else b for a, b in zip(leaves, theirs, strict=True)])
            if sharded
            else received
        )


def share_module(
    module: nn.Module, src: int, group: Group, skipped: frozenset[str] = frozenset(), device: torch.device | None = None
) -> None:
    """`broadcast_parameters` for a module, but for the `skipped` names. It is first moved to `device`, if given."""
    if lazy := [name for name, tensor in named_tensors(module).items() if nn.parameter.is_lazy(tensor)]:
        raise ValueError(f"{lazy[0]} belongs to a lazy module, and has no shape yet. Run one batch through it first.")
    is_source = group.global_rank == src
    options: Any = {"group": group, "tag": "broadcast_parameters"}
    specs, extra_states = broadcast(_describe(module) if is_source else None, src, **options)
    if on_meta := [name for name, spec in specs.items() if spec.device_kind == "meta"]:
        raise ValueError(
            f"{on_meta[0]} is on the meta device on rank {src}, so there is nothing to send. Load the weights there."
        )
    _materialize(module, specs)
    if device is not None:
        move(module, device)
    tensors: dict[str, torch.Tensor] = {}
    sharded: dict[str, torch.Tensor] = {}
    for name, tensor in named_tensors(module).items():
        if name not in skipped:
            tensors |= {} if is_dtensor(tensor) else plain_parts(name, tensor)
            sharded |= {name: tensor} if is_dtensor(tensor) else {}
    broadcast_shards(sharded, src, **options)
    others = {name: tensors.pop(name) for name, tensor in list(tensors.items()) if not is_dense(tensor)}
    broadcast(tensors, src, inplace=True, **options)
    others = broadcast(others, src, **options)
    if not is_source:
        for name, tensor in others.items():
            put_tensor(module, name, tensor)
        for name, extra_state in extra_states.items():
            module.get_submodule(name).set_extra_state(extra_state)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, src: int | None = None, *, group: GroupLike = None
) -> None:
    """Give the optimizer the state and the `param_groups` settings that it has on rank `src`.

    It need not have taken a step on the other ranks. Its groups must hold parameters of the same shapes everywhere.
    """
    check_optimizer(optimizer)
    members = group_of(group)
    src, options = (
        check_member("src", src, members.ranks),
        dict[str, Any](group=members, tag="broadcast_optimizer_state"),
    )
    shapes = [[tuple(parameter.shape) for parameter in each["params"]] for each in optimizer.param_groups]
    assert_same({"class": name_type(type(optimizer)), "shapes": shapes}, **options)
    own, is_source = optimizer.state_dict(), members.global_rank == src
    plain = {n: {key: v for key, v in entries.items() if not is_dtensor(v)} for n, entries in own["state"].items()}
    places = [(n, key, v.dtype) for n, entries in own["state"].items() for key, v in entries.items() if is_dtensor(v)]
    state, places = broadcast(({**own, "state": plain}, places) if is_source else None, src, **options)

    parameters, sharded = [parameter for each in optimizer.param_groups for parameter in each["params"]], {}
    for number, key, dtype in places:  # A rank that has taken no step lays its own out as the parameter.
        held = own["state"].get(number, {}).get(key)
        held = torch.zeros_like(parameters[number], dtype=dtype) if held is None else held
        state["state"][number][key] = sharded[number, key] = held
    broadcast_shards(sharded, src, **options)
    if not is_source:
        optimizer.load_state_dict(state)


def check_optimizer(optimizer: object) -> None:
    """Raise `TypeError` unless this is an optimizer."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not a {name_type(type(optimizer))}")


def _describe(module: nn.Module) -> tuple[dict[str, _TensorSpec], dict[str, Any]]:
    first_names: dict[int, str] = {}
    specs = {
        name: _TensorSpec(first_names.setdefault(id(tensor), name), tensor.dtype, tensor.device.type)
        for name, tensor in named_tensors(module).items()
    }
    extra_states = {
        name: part.get_extra_state()
        for name, part in module.named_modules()
        if type(part).get_extra_state is not nn.Module.get_extra_state
    }
    return specs, extra_states


def _materialize(module: nn.Module, specs: dict[str, _TensorSpec]) -> None:
    tensors = named_tensors(module)
    for name in [name for name, tensor in tensors.items() if tensor.is_meta and name in specs]:
        first_name, dtype, device_kind = specs[name]
        tensor = tensors[name]
        if first_name != name and first_name in tensors and tensors[first_name].shape == tensor.shape:
            put_tensor(module, name, tensors[first_name])
        elif tensor.is_meta:
            own = getters.device()
            allocated = torch.empty_like(tensor, dtype=dtype, device=own if own.type == device_kind else device_kind)
            if isinstance(tensor, nn.Parameter):
                allocated = nn.Parameter(allocated, tensor.requires_grad)
            become(tensor, allocated)
