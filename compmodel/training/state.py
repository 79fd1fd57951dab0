"""Giving every rank the weights, or the optimizer state, of one."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn

from compmodel.api import all_reduce, assert_same, broadcast
from compmodel.reporting import name_type
from compmodel.runtime import getters
from compmodel.training.modules import become, is_dense, move, named_tensors, put_tensor, unwrap
from compmodel.tree.walker import flatten


class _Blueprint(NamedTuple):
    """What it takes to make room for one of the source's tensors."""

    first_name: str
    """Tied tensors have the same one."""
    dtype: torch.dtype
    device_kind: str


def broadcast_parameters(module_or_state: Any, src: int = 0) -> None:
    """Overwrite a module's parameters and buffers, or the tensors of a `state_dict()`, with those of rank `src`.

    A module's non-persistent buffers and extra state go too. If it was built on the meta device, its tensors are
    first given memory, with the source's dtypes and ties. Names and shapes must agree on every rank.
    """
    if isinstance(module_or_state, nn.Module):
        share_module(unwrap(module_or_state), src)
        return
    state = list(module_or_state) if isinstance(module_or_state, Iterator) else module_or_state
    if not isinstance(state, Mapping | list | tuple | torch.Tensor):
        raise TypeError(f"expected a module or its state_dict(), not a {name_type(type(state))}")
    leaves: list[Any] = []
    flatten(state, leaves)
    if all_reduce(any(getattr(leaf, "is_meta", False) for leaf in leaves), "any", tag="broadcast_parameters"):
        raise ValueError("a state_dict() on the meta device cannot give its module memory. Pass the module itself.")
    received = broadcast(state, src, inplace=True, tag="broadcast_parameters")
    if received is not state and isinstance(state, MutableMapping):  # It has entries that are not tensors.
        state.update(received)


def share_module(
    module: nn.Module, src: int, skipped: frozenset[str] = frozenset(), device: torch.device | None = None
) -> None:
    """`broadcast_parameters` for a module, but for the `skipped` names. It is first moved to `device`, if given."""
    if lazy := [name for name, tensor in named_tensors(module).items() if nn.parameter.is_lazy(tensor)]:
        raise ValueError(f"{lazy[0]} belongs to a lazy module, and has no shape yet. Run one batch through it first.")
    is_source = getters.get_rank() == src
    blueprints, extra_states = broadcast(_describe(module) if is_source else None, src, tag="broadcast_parameters")
    if hollow := [name for name, blueprint in blueprints.items() if blueprint.device_kind == "meta"]:
        raise ValueError(
            f"{hollow[0]} is on the meta device on rank {src}, so there is nothing to send. Load the weights there."
        )
    _materialize(module, blueprints)
    if device is not None:
        move(module, device)
    tensors = {name: tensor for name, tensor in named_tensors(module).items() if name not in skipped}
    others = {name: tensors.pop(name) for name, tensor in list(tensors.items()) if not is_dense(tensor)}
    broadcast(tensors, src, inplace=True, tag="broadcast_parameters")
    others = broadcast(others, src, tag="broadcast_parameters")
    if not is_source:
        for name, tensor in others.items():
            put_tensor(module, name, tensor)
        for name, extra_state in extra_states.items():
            module.get_submodule(name).set_extra_state(extra_state)


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, src: int = 0) -> None:
    """Give the optimizer the state and the `param_groups` settings that it has on rank `src`.

    It need not have taken a step on the other ranks. Its groups must hold parameters of the same shapes everywhere.
    """
    check_optimizer(optimizer)
    shapes = [[tuple(parameter.shape) for parameter in group["params"]] for group in optimizer.param_groups]
    assert_same({"class": name_type(type(optimizer)), "shapes": shapes}, tag="broadcast_optimizer_state")
    is_source = getters.get_rank() == src
    state = broadcast(optimizer.state_dict() if is_source else None, src, tag="broadcast_optimizer_state")
    if not is_source:
        optimizer.load_state_dict(state)


def check_optimizer(optimizer: object) -> None:
    """Raise `TypeError` unless this is an optimizer."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not a {name_type(type(optimizer))}")


def _describe(module: nn.Module) -> tuple[dict[str, _Blueprint], dict[str, Any]]:
    first_names: dict[int, str] = {}
    blueprints = {
        name: _Blueprint(first_names.setdefault(id(tensor), name), tensor.dtype, tensor.device.type)
        for name, tensor in named_tensors(module).items()
    }
    extra_states = {
        name: part.get_extra_state()
        for name, part in module.named_modules()
        if type(part).get_extra_state is not nn.Module.get_extra_state
    }
    return blueprints, extra_states


def _materialize(module: nn.Module, blueprints: dict[str, _Blueprint]) -> None:
    tensors = named_tensors(module)
    for name in [name for name, tensor in tensors.items() if tensor.is_meta and name in blueprints]:
        first_name, dtype, device_kind = blueprints[name]
        tensor = tensors[name]
        if first_name != name and first_name in tensors and tensors[first_name].shape == tensor.shape:
            put_tensor(module, name, tensors[first_name])
        elif tensor.is_meta:
            own = getters.device()
            room = torch.empty_like(tensor, dtype=dtype, device=own if own.type == device_kind else device_kind)
            if isinstance(tensor, nn.Parameter):
                room = nn.Parameter(room, tensor.requires_grad)
            become(tensor, room)
