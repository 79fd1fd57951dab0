"""torch's `DistributedDataParallel` around a replica, and the DDPs that the program has made itself.

Our wrapper keeps DDP's forward pass and interface. Its C++ reducer is replaced, so that the averager sees every pass.
"""

import functools
import gc
import inspect
import itertools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from compmodel.api import assert_same, barrier
from compmodel.runtime import standalone
from compmodel.runtime.session import current
from compmodel.torch_private import IdleReducer, ddp_ignored_names, ddp_without_frozen_sync, never_compiled, store_of
from compmodel.training.gradients.autograd import accumulator_of, backward_communicates
from compmodel.training.gradients.averager import Averager
from compmodel.training.gradients.batchnorm import SyncBatchNorm
from compmodel.training.gradients.buckets import Reducer, capacities_of
from compmodel.training.gradients.join import JoinHook, join
from compmodel.training.gradients.parameters import ParameterState, state_of
from compmodel.training.gradients.reduction import SMALL_BYTES
from compmodel.training.gradients.replica import Replica
from compmodel.tree.walker import flatten

DDP_OPTIONS = tuple(inspect.signature(DistributedDataParallel).parameters)[1:]
# torch 2.13 renamed the option. The first is the one that this torch prefers.
BUFFER_OPTIONS = [name for name in ("forward_sync_buffers", "broadcast_buffers") if name in DDP_OPTIONS]


def wrap(module: nn.Module, averager: Averager, shares_buffers: bool, options: dict[str, Any]) -> nn.Module:
    """`module` in DDP, or as it is if DDP would refuse it for having nothing to learn."""
    ignored = ddp_ignored_names(module)
    learning = {name: p for name, p in module.named_parameters() if p.requires_grad and name not in ignored}
    shapes = {name: parameter.shape for name, parameter in learning.items()}
    assert_same(shapes, group=averager.world, tag="auto_model: the parameters with requires_grad")
    if not learning:
        Replica(module, averager, shares_buffers)
        return module
    # The replica shares the buffers.
    ddp = ddp_without_frozen_sync(module, **options, **{BUFFER_OPTIONS[0]: False})
    _Wrapper(ddp, Replica(module, averager, shares_buffers), list(learning.values()))
    return ddp


def _group_for_buckets(ddp: Any, averager: Averager) -> Any:
    """The wrapper's group, unless that is gloo's, where a wait would not end when a rank dies.

    Then all ranks make one on compmodel's backend. Some of the ranks cannot, so they get `None`.
    """
    group = ddp.process_group
    if f"{ddp.device_type}:gloo" not in dist.get_backend_config(group) or hasattr(group, "members"):
        return group
    if group is dist.group.WORLD and store_of(averager.process_group) is None:
        timeout = timedelta(seconds=min(averager.world.timeout, 1e8))
        averager.process_group = dist.new_group(timeout=timeout, backend="compmodel")
        standalone.end_with_session(averager.process_group)
    return averager.process_group


class _Accumulators(dict[ParameterState, Any]):
    """A dict that can be referred to weakly."""


class _Wrapper(IdleReducer):
    """Our side of a DDP. It is that DDP's `reducer`, which `copy.deepcopy` and `torch.save` leave out."""

    _join_handle: Any = None

    def __init__(self, ddp: Any, replica: Replica, learning: list[nn.Parameter]) -> None:
        super().__init__(ddp)
        averager = replica.averager
        self._replica, replica.ddp = replica, weakref.ref(ddp)
        self._accumulators = _Accumulators({s: accumulator_of(p) for p in learning if (s := state_of(p))})
        self._reducer = Reducer(
            averager.world,
            next(averager.reducer_numbers),
            capacities_of(ddp),
            ddp.gradient_as_bucket_view,
        )
        self._reducer.accumulators = weakref.ref(self._accumulators)
        if any(isinstance(part, nn.SyncBatchNorm | SyncBatchNorm) for part in ddp.modules()):
            self._reducer.may_overlap = False
        is_large = sum(parameter.nbytes for parameter in learning) > min(SMALL_BYTES, ddp.bucket_bytes_cap)
        if ddp.device_type != "cpu" or (is_large and not averager.world.uses_shared_memory):
            self._reducer.process_group = _group_for_buckets(ddp, averager)
        if self._reducer.process_group is not None:
            replica.reducer = self._reducer
        for name in ("register_comm_hook", "join", "join_hook"):
            setattr(ddp, name, _Method(ddp, name))
        ddp.register_forward_hook(_after_forward)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        if not callable(hook):
            raise TypeError("Communication hook must be callable.")
        if self._reducer.hook:
            raise RuntimeError("register_comm_hook can only be called once.")
        self._reducer.hook, self._replica.reducer = functools.partial(hook, state), self._reducer

    def join(self, *args: bool, **options: bool) -> Any:
        return join(self._replica.averager, *args, **options)

    def join_hook(self, **options: Any) -> JoinHook:
        ddp: Any = self._replica.ddp()
        self._join_handle = self._join_handle or ddp.register_forward_pre_hook(_before_forward)
        return JoinHook(ddp, self._replica.averager, **options)

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        self._replica.averager.uneven.check_count(ddp)

    @never_compiled
    def after_forward(self, module: nn.Module, output: Any) -> None:
        self._check_first_parameter(module)
        if (reducer := self._replica.reducer) and not reducer.buckets and reducer.may_overlap is not False:
            flatten(output, leaves := list[Any]())
            reducer.may_overlap = not backward_communicates(leaves)

    def _check_first_parameter(self, module: nn.Module) -> None:
        """If the whole model has changed, say so before the backward pass."""
        for name, parameter in itertools.islice(
            (pair for pair in module.named_parameters() if pair[1].requires_grad), 1
        ):
            self._replica.check_watched(name, parameter)
            accumulator = self._accumulators.get(state_of(parameter))  # type: ignore[arg-type]
            if accumulator is not None and accumulator is not accumulator_of(parameter):
                self._replica.refuse(
                    f"{name} was cast or moved after cm.auto_model, and DDP is set up for what it was. "
                    "Do that first, or call cm.auto_model on cm.unwrap(model)."
                )


class _Method:
    """Hides a method of one DDP behind its wrapper's. A copy of that DDP is an ordinary one, with torch's method."""

    def __init__(self, ddp: DistributedDataParallel, name: str) -> None:
        self._ddp, self._name = weakref.ref(ddp), name
        self._method = getattr(ddp.reducer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(DistributedDataParallel, self._name), self._ddp())


def _before_forward(ddp: Any, inputs: object) -> None:
    if isinstance(ddp.reducer, _Wrapper):
        ddp.reducer.before_forward(ddp)


def _after_forward(ddp: Any, inputs: object, output: Any) -> None:
    if torch.is_grad_enabled() and isinstance(ddp.reducer, _Wrapper):
        ddp.reducer.after_forward(ddp.module, output)


def check_sync_batch_norms(module: nn.Module) -> None:
    """Put a checked call before each collective of torch's `SyncBatchNorm`, which would hang without a rank."""
    for part in module.modules():
        if isinstance(part, nn.SyncBatchNorm) and part.process_group is None and not hasattr(part, "_is_checked"):
            part._is_checked = True  # type: ignore[assignment]
            part.register_forward_pre_hook(_before_batch_norm)
            part.register_forward_hook(_after_batch_norm)


def _before_batch_norm(norm: nn.Module, inputs: object) -> None:
    if norm.training and current.world:
        barrier(tag="SyncBatchNorm")


def _after_batch_norm(norm: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    if norm.training and current.world and output.requires_grad:
        output.register_hook(lambda _: barrier(tag="backward of SyncBatchNorm"))


# A parameter has no link to its DDP, so each DDP is recorded when it is given its module.
_ddps: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


@register_module_module_registration_hook
def _record_ddp(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if isinstance(module, DistributedDataParallel):
        _ddps.add(module)


def outside_the_programs_ddps(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those parameters that no DDP of the program's own averages."""

    def outside() -> list[torch.Tensor]:
        ddps = [ddp for ddp in _ddps if hasattr(ddp, "reducer") and not isinstance(ddp.reducer, _Wrapper)]
        taken = {id(parameter) for ddp in ddps for parameter in ddp.parameters()}
        return [parameter for parameter in parameters if id(parameter) not in taken]

    if len(outside()) < len(parameters):
        gc.collect()  # A discarded DDP averages nothing, but a cycle may have kept it.
    return outside()
