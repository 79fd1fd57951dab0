"""`auto_model`, `auto_optim` and `no_sync`: data-parallel training, the same on every backend."""

import contextlib
import gc
import inspect
import sys
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compmodel.api import assert_same, broadcast
from compmodel.collectives.signature import check_wire_dtype
from compmodel.runtime.session import joined
from compmodel.training.gradients.averager import Averager, averager_of
from compmodel.training.gradients.batchnorm import synchronize_batch_norms
from compmodel.training.gradients.replicas import DdpReplica, PlainReplica, ignored_names, is_ours
from compmodel.training.gradients.slots import can_learn, is_left_alone, release, slot_of
from compmodel.training.modules import layers, move
from compmodel.training.state import check_optimizer, share_module

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)

_DDP_OPTIONS = tuple(inspect.signature(DistributedDataParallel).parameters)[1:]
# torch 2.13 renamed the option. The first is the one that this torch prefers.
_BUFFER_OPTIONS: list[str] = [name for name in ("forward_sync_buffers", "broadcast_buffers") if name in _DDP_OPTIONS]
# With these the program arranges the reduction itself, perhaps over only some of the ranks.
_OWN_ARRANGEMENTS = ("process_group", "device_mesh", "delay_all_reduce_named_params", "mixed_precision")


def auto_model(model: nn.Module, sync_bn: bool = False, **ddp_options: Any) -> nn.Module:
    """The model on this rank's device, with rank 0's weights, and with gradients averaged when `backward()` returns.

    On gloo and NCCL it is wrapped in DDP, with `ddp_options`. On other backends, and on one rank, it is returned as it
    is: `unwrap` gives the same module either way. Ranks may leave different parameters unused, and all but rank 0 may
    build the model on the meta device. `sync_bn` makes batch norms use the statistics of all ranks.
    """
    if any(isinstance(layer, DistributedDataParallel) for layer in layers(model)):
        raise ValueError("this model is in DDP already. Pass cm.unwrap(model).")
    if unknown := [name for name in ddp_options if name not in _DDP_OPTIONS]:
        raise TypeError(f"{unknown[0]}= is not an option of DDP. Its options are: {', '.join(_DDP_OPTIONS)}.")
    session = joined()
    device, has_peers = session.model.device, session.world.size > 1
    uses_ddp = has_peers and session.model.start_process_group()
    arranged = [name for name in _OWN_ARRANGEMENTS if ddp_options.get(name) is not None]
    if arranged and has_peers and not uses_ddp:
        raise ValueError(f"{arranged[0]}= needs torch's DDP, which the {session.name} backend does not have")

    averager, released = averager_of(session), release(model.parameters())
    if ddp_options.get("init_sync", True) and not arranged:
        share_module(model, 0, ignored_names(model), device)
        if "init_sync" in inspect.signature(DistributedDataParallel).parameters:  # From torch 2.7.
            ddp_options["init_sync"] = False
    else:
        move(model, device)
    if not has_peers:
        return model
    if sync_bn:
        model = _with_sync_bn(model, uses_ddp and device.type == "cuda", ddp_options.get("process_group"))
    if uses_ddp and device.type == "cuda":
        torch.cuda.set_device(device)
        ddp_options.setdefault("device_ids", [device])
    if arranged:
        return DistributedDataParallel(model, **ddp_options)

    shares_buffers = False not in [ddp_options.pop(name, None) for name in _BUFFER_OPTIONS]
    if uses_ddp and any(parameter.requires_grad for parameter in model.parameters()):
        model = _in_ddp(model, ddp_options)
        DdpReplica(model, averager, shares_buffers)
    else:
        PlainReplica(model, averager, shares_buffers)
    for parameter, wire_dtype in released:
        if slot := slot_of(parameter):
            slot.wire_dtype = wire_dtype
    return model


def _with_sync_bn(model: nn.Module, uses_torchs: bool, process_group: Any) -> nn.Module:
    if uses_torchs:
        return nn.SyncBatchNorm.convert_sync_batchnorm(model, process_group)  # type: ignore[no-any-return]
    if process_group is not None:
        raise ValueError("sync_bn=True over a process_group needs a GPU. On the CPU it spans all ranks.")
    synchronize_batch_norms(model)
    return model


def _in_ddp(model: nn.Module, options: dict[str, Any]) -> DistributedDataParallel:
    # These decide how DDP lays out its buckets, which it would add up without a word if they differed.
    ignored = ignored_names(model)
    layouts = {name: p.requires_grad and p.stride() for name, p in model.named_parameters() if name not in ignored}
    assert_same(layouts, tag="auto_model: strides and requires_grad")
    options[_BUFFER_OPTIONS[0]] = False  # The replica shares the buffers.
    return DistributedDataParallel(model, **options)


def auto_optim(optimizer: _Optimizer, wire_dtype: torch.dtype | str | None = None) -> _Optimizer:
    """The same optimizer, whose parameters' gradients are averaged, once, when `backward()` returns.

    Parameters outside every `auto_model`, such as a loss's own, take rank 0's values and are averaged from now on.
    Those in the program's own DDP or FSDP are left to that. `wire_dtype` casts the gradients for the trip.
    """
    check_optimizer(optimizer)
    session = joined()
    cast_to = check_wire_dtype(wire_dtype)
    if session.world.size == 1:
        return optimizer
    averager, reference = averager_of(session), weakref.ref(optimizer)
    _adopt(averager, [parameter for group in optimizer.param_groups for parameter in group["params"]], cast_to)

    def add_param_group(param_group: dict[str, Any]) -> None:
        owner: Any = reference()
        type(owner).add_param_group(owner, param_group)
        _adopt(averager, owner.param_groups[-1]["params"], cast_to)

    optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
    return optimizer


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Let gradients accumulate on each rank. The first `backward()` after the block averages their sums.

    Put both the forward and the backward pass inside.
    """
    with contextlib.ExitStack() as stack:
        for layer in layers(model):
            if hasattr(type(layer), "no_sync"):
                stack.enter_context(layer.no_sync())  # type: ignore[operator]
        slots = [slot for slot in map(slot_of, model.parameters()) if slot]
        for slot in slots:
            slot.pauses += 1
        try:
            yield
        finally:
            for slot in slots:
                slot.pauses -= 1


def _adopt(averager: Averager, parameters: list[torch.Tensor], wire_dtype: torch.dtype | None) -> None:
    new = [
        p for p in parameters if can_learn(p) and not (averager.is_watching(p) or is_left_alone(p) or _is_sharded(p))
    ]
    if new and dist.is_available() and dist.is_initialized():
        taken = _in_the_programs_ddps()
        new = [parameter for parameter in new if id(parameter) not in taken]
    broadcast(new, 0, inplace=True, group=averager.world, tag="auto_optim")
    for slot in averager.watch([*new, *filter(averager.is_watching, parameters)]):
        slot.wire_dtype = wire_dtype


def _is_sharded(parameter: torch.Tensor) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    return bool(tensors and isinstance(parameter, tensors.DTensor)) or hasattr(parameter, "_fsdp_flattened")


def _in_the_programs_ddps() -> set[int]:
    """The ids of the parameters that some DDP holds. A parameter has no link to its DDP, so all of them are sought."""
    gc.collect()  # A discarded one averages nothing.
    ddps = [found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)]
    return {
        id(parameter) for ddp in ddps if hasattr(ddp, "reducer") and not is_ours(ddp) for parameter in ddp.parameters()
    }
