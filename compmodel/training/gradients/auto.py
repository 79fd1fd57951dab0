"""`auto_model`, `auto_optim` and `no_sync`: data-parallel training, the same on every backend."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compmodel.api import GroupLike, assert_same, broadcast, group_of
from compmodel.collectives.dtensors import is_dtensor, local, shard_of
from compmodel.collectives.group import Group
from compmodel.collectives.signature import check_wire_dtype
from compmodel.runtime.getters import backend
from compmodel.runtime.session import current
from compmodel.runtime.standalone import process_group_of
from compmodel.torch_private import ddp_ignored_names, is_fsdp1_parameter
from compmodel.training.gradients import steps
from compmodel.training.gradients.attachment import Keeper, attach, detach
from compmodel.training.gradients.averager import Averager, averager_of
from compmodel.training.gradients.batchnorm import check_sync_batch_norms, synchronize_batch_norms
from compmodel.training.gradients.buffers import follow_collectives
from compmodel.training.gradients.ddp import DDP_OPTIONS, AveragedModel, outside_the_programs_ddps
from compmodel.training.gradients.parameters import can_learn, ignored, look_up, release
from compmodel.training.modules import layers, move
from compmodel.training.state import check_optimizer, share_module

# With these the program arranges the reduction itself, perhaps over only some of the ranks.
_OWN_ARRANGEMENTS = ("process_group", "device_mesh", "delay_all_reduce_named_params", "mixed_precision")

# torch 2.13 renamed the option.
_BUFFER_OPTIONS = ("forward_sync_buffers", "broadcast_buffers")

# The FSDP2 modules that are in a `no_sync` block.
_paused_fsdp: set[int] = set()


def auto_model(model: nn.Module, sync_bn: bool = False, *, group: GroupLike = None, **ddp_options: Any) -> nn.Module:
    """The model on this rank's device, with rank 0's weights, and with gradients averaged when `backward()` returns.

    On gloo and NCCL it is wrapped in DDP, with `ddp_options`. On other backends, and on one rank, it is returned as it
    is: `unwrap` gives the same module either way. Ranks may leave different parameters unused, and all but rank 0 may
    build the model on the meta device. `sync_bn` makes batch norms use the statistics of all ranks.
    With `group`, such as `mesh["dp"]`, its members are the replicas, and the model may hold DTensors.
    """
    if any(isinstance(layer, DistributedDataParallel) for layer in layers(model)):
        raise ValueError("this model is in DDP already. Pass cm.unwrap(model).")
    if unknown := [name for name in ddp_options if name not in DDP_OPTIONS]:
        raise TypeError(f"{unknown[0]}= is not an option of DDP. Its options are: {', '.join(DDP_OPTIONS)}.")
    members = group_of(group)
    device, has_peers = _device_of(members), members.size > 1
    dtensors = {name: parameter for name, parameter in model.named_parameters() if is_dtensor(parameter)}
    for name, parameter in dtensors.items():
        if has_peers and _is_sharded(name, parameter, members):
            raise ValueError(
                f"{name} is a DTensor whose mesh holds all these ranks, so they have no replicas of it to average. "
                "A model under fully_shard needs no cm.auto_model."
            )
    # DDP takes no DTensor and nothing on MPS, and a group from `cm.new_group` has no process group.
    is_world = current.session is not None and members is current.session.world
    has_process_group = has_peers and (members.comm.model.start_process_group() if is_world else members is not group)
    uses_ddp = has_process_group and not dtensors and device.type != "mps"
    if uses_ddp and ddp_options.get("process_group") is dist.group.WORLD:
        del ddp_options["process_group"]
    arranged = [name for name in _OWN_ARRANGEMENTS if ddp_options.get(name) is not None]
    if arranged and has_peers and not (uses_ddp and is_world):
        reason = f"which the {backend()} backend does not have" if is_world else "and does not go with group="
        raise ValueError(f"{arranged[0]}= needs torch's DDP, {reason}")
    if has_peers:
        _check_embeddings(model)

    detach(model)
    released = release(model.parameters())
    if ddp_options.get("init_sync", True) and not arranged:
        share_module(model, members.ranks[0], members, ddp_ignored_names(model), device)
    else:
        move(model, device)
    if not has_peers:
        return model
    if uses_ddp and not is_world:
        ddp_options["process_group"] = process_group_of(group)
    if sync_bn and uses_ddp and device.type == "cuda":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model, ddp_options.get("process_group"))
    elif sync_bn:
        if "process_group" in arranged:
            raise ValueError("sync_bn=True over a process_group needs a GPU. On the CPU, pass it as group=.")
        synchronize_batch_norms(model, None if is_world else members)
    if uses_ddp and device.type != "cpu":
        members.comm.model.select_device()
        ddp_options.setdefault("device_ids", [device])
    if arranged:
        return DistributedDataParallel(model, **ddp_options)

    skipped = ddp_ignored_names(model)
    shapes = {name: p.shape for name, p in model.named_parameters() if p.requires_grad and name not in skipped}
    if uses_ddp:
        assert_same(shapes, group=members, tag="auto_model: the parameters with requires_grad")
        check_sync_batch_norms(model)
    is_wrapped = uses_ddp and bool(shapes)  # DDP takes no model that has nothing to learn.
    steps.install()
    averager = averager_of(members)
    shares_buffers = False not in [ddp_options.get(name) for name in _BUFFER_OPTIONS]
    replica = attach(model, averager, shares_buffers, is_wrapped)
    if replica.buffers and dist.is_available() and dist.is_initialized():
        for process_group in (dist.group.WORLD, ddp_options.get("process_group")):
            follow_collectives(process_group)
    for (_, earlier), watched in zip(released, look_up(tensor for tensor, _ in released), strict=True):
        if watched:
            watched.wire_dtype, watched.optimizer = earlier.wire_dtype, earlier.optimizer
    return AveragedModel(model, averager, replica, ddp_options) if is_wrapped else model


def _device_of(members: Group) -> torch.device:
    if not members.comm:
        members.refuse()
    return members.comm.model.device  # type: ignore[no-any-return]


def _check_embeddings(model: nn.Module) -> None:
    ignored = ddp_ignored_names(model)
    for path, part in model.named_modules():
        name = f"{path}.weight".lstrip(".")
        is_rescaled = isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None
        if is_rescaled and part.weight.requires_grad and name not in ignored:
            raise ValueError(
                f"{name} has max_norm={part.max_norm}, so each rank would rescale only the rows that it looks up, and "
                "the ranks would drift apart. Leave max_norm out, and after each optimizer step call "
                f"weight.detach().renorm_({part.norm_type}, 0, {part.max_norm})."
            )


def auto_optim[Optimizer: torch.optim.Optimizer](
    optimizer: Optimizer, wire_dtype: torch.dtype | str | None = None, *, group: GroupLike = None
) -> Optimizer:
    """The same optimizer, whose parameters' gradients are averaged, once, when `backward()` returns.

    Parameters outside every `auto_model`, such as a loss's own, take rank 0's values and are averaged from now on.
    Those in the program's own DDP or FSDP are left to that. `wire_dtype` casts the gradients for the trip.
    """
    check_optimizer(optimizer)
    members, cast_to = group_of(group), check_wire_dtype(wire_dtype)
    _device_of(members)
    if members.size == 1:
        return optimizer
    steps.install()
    averager, reference = averager_of(members), weakref.ref(optimizer)
    keepers = _adopt(averager, optimizer, 0, cast_to)  # The optimizer holds them, through its new method.

    def add_param_group(param_group: dict[str, Any]) -> None:
        owner: Any = reference()
        type(owner).add_param_group(owner, param_group)
        keepers.extend(_adopt(averager, owner, len(owner.param_groups) - 1, cast_to))

    optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
    return optimizer


def _adopt(
    averager: Averager, optimizer: torch.optim.Optimizer, first: int, wire_dtype: torch.dtype | None
) -> list[Keeper]:
    """Watch the parameters of the optimizer's groups, from the `first` on."""
    named = {
        group["param_names"][place] if "param_names" in group else f"param_groups[{number}]['params'][{place}]": p
        for number, group in enumerate(optimizer.param_groups[first:], first)
        for place, p in enumerate(group["params"])
    }
    members, keepers = averager.group, []
    free = [
        parameter
        for (name, parameter), watched in zip(named.items(), look_up(named.values()), strict=True)
        if can_learn(parameter)
        and (watched is None or watched.group.is_closed)
        and not (parameter in ignored or _is_sharded(name, parameter, members))
    ]
    free = outside_the_programs_ddps(free)
    broadcast(list(map(local, free)), inplace=True, group=members, tag="auto_optim")
    if chosen := set(map(id, free)):
        new = {name: parameter for name, parameter in named.items() if id(parameter) in chosen}
        keepers.append(Keeper(averager, averager.add(new), new.items))
    for watched in look_up(named.values()):
        if watched and not watched.group.is_closed:
            watched.optimizer = weakref.ref(optimizer)
            if watched.wire_dtype != wire_dtype:
                watched.wire_dtype = wire_dtype
                averager_of(watched.group).replicas[watched.replica].reducer.is_outdated = True
    return keepers


def _is_sharded(name: str, parameter: torch.Tensor, members: Group) -> bool:
    """Whether FSDP or a DTensor's mesh reduces the gradient over the members. If not, each must hold a replica."""
    if not is_dtensor(parameter):
        return is_fsdp1_parameter(parameter)
    shared = set(shard_of(parameter).mesh).intersection(members.ranks)
    if 1 < len(shared) < members.size:
        raise ValueError(
            f"{name} is a DTensor on {len(shared)} of the {members.size} ranks, so they hold different shards. "
            'Pass the data-parallel dimension of the mesh, as in group=mesh["dp"], or apply fully_shard over it.'
        )
    return len(shared) > 1


def group_averaging(model: nn.Module) -> GroupLike:
    """The group over which a model's gradients are averaged, or `None` for the whole job."""
    wrappers = [layer.process_group for layer in layers(model) if isinstance(layer, DistributedDataParallel)]
    groups: list[GroupLike] = [watched.group for watched in look_up(model.parameters()) if watched]
    return next(iter(groups or wrappers), None)


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Let gradients accumulate on each rank. The first `backward()` after the block averages their sums.

    Put both the forward and the backward pass inside.
    """
    with contextlib.ExitStack() as stack:
        for layer in layers(model):
            if hasattr(type(layer), "no_sync"):
                stack.enter_context(layer.no_sync())  # type: ignore[operator]
        for part in model.modules():
            if hasattr(type(part), "set_requires_gradient_sync") and id(part) not in _paused_fsdp:
                stack.enter_context(_pausing_fsdp(part))
        paused = [watched for watched in look_up(model.parameters()) if watched]
        for watched in paused:
            watched.pauses += 1
        try:
            yield
        finally:
            for watched in paused:
                watched.pauses -= 1


@contextlib.contextmanager
def _pausing_fsdp(module: Any) -> Iterator[None]:
    module.set_requires_gradient_sync(False, recurse=False)
    _paused_fsdp.add(id(module))
    try:
        yield
    finally:
        _paused_fsdp.remove(id(module))
        module.set_requires_gradient_sync(True, recurse=False)
