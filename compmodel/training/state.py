"""Giving every rank the weights, or the optimizer state, of one."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn

from compmodel.api import all_reduce, assert_same, broadcast
from compmodel.reporting import name_type
from compmodel.runtime import getters
from compmodel.training.modules import become, is_dense, mesh_of, move, named_tensors, plain_parts, put_tensor, unwrap
from compmodel.tree.walker import flatten


class _TensorSpec(NamedTuple):
    """What it takes to allocate one of the source's tensors."""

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
    _check_unsharded(("a tensor of this state", leaf) for leaf in leaves)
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
    _check_unsharded(item for item in named_tensors(module).items() if item[0] not in skipped)
    is_source = getters.get_rank() == src
    specs, extra_states = broadcast(_describe(module) if is_source else None, src, tag="broadcast_parameters")
    if on_meta := [name for name, spec in specs.items() if spec.device_kind == "meta"]:
        raise ValueError(
            f"{on_meta[0]} is on the meta device on rank {src}, so there is nothing to send. Load the weights there."
        )
    _materialize(module, specs)
    if device is not None:
        move(module, device)
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in named_tensors(module).items():
        tensors |= {} if name in skipped else plain_parts(name, tensor)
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
    _check_unsharded(("a parameter of this optimizer", p) for group in optimizer.param_groups for p in group["params"])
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


def _check_unsharded(named: Iterable[tuple[str, Any]]) -> None:
    for name, tensor in named:
        if mesh_of(tensor) is not None:
            raise ValueError(
                f"{name} is a DTensor, so one rank's shard would overwrite the others. A model under fully_shard needs "
                "no cm.auto_model. To load one, use torch.distributed.checkpoint.state_dict with broadcast_from_rank0."
            )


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
