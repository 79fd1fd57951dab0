"""A replica with the interface of torch's `DistributedDataParallel`, and the DDPs that the program has made itself."""

import contextlib
import functools
import gc
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from compmodel import limits, torch_private
from compmodel.api import all_reduce, barrier
from compmodel.errors import NotSupportedError
from compmodel.torch_private import current_graph_task, never_compiled
from compmodel.training.gradients.autograd import backward_communicates
from compmodel.training.gradients.averager import Averager
from compmodel.training.gradients.batchnorm import SyncBatchNorm
from compmodel.training.gradients.replica import Replica
from compmodel.tree.walker import flatten

_, *_PARAMETERS = inspect.signature(DistributedDataParallel).parameters.values()
DDP_OPTIONS = {parameter.name: parameter.default for parameter in _PARAMETERS}
_HOOK_ID = 0x636D02


class AveragedModel(DistributedDataParallel):
    """What `auto_model` returns where torch has a process group. It is a DDP without that one's reducer."""

    def __init__(self, module: nn.Module, averager: Averager, replica: Replica, options: dict[str, Any]) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        vars(self).update(DDP_OPTIONS | options)
        self.module, self._averager, self._replica, self._options = module, averager, replica, options
        self.process_group = cast("Any", options.get("process_group") or dist.group.WORLD)
        self.device = next(module.parameters()).device
        self.device_type, self.use_side_stream_for_tensor_copies = self.device.type, True
        self.device_ids = None if self.device_type == "cpu" or not self.device_ids else [self.device.index]
        self.output_device = self.device_ids[0] if self.device_ids else None
        self.broadcast_buffers = self.forward_sync_buffers = replica.buffers is not None
        self.parameters_to_ignore = set(torch_private.ddp_ignored_names(module))
        self.require_forward_param_sync = self._is_first_forward = True

        reducer = replica.reducer
        if megabytes := options.get("bucket_cap_mb_list") or list(filter(None, [options.get("bucket_cap_mb")])):
            reducer.capacities = [int(size * limits.MIB) for size in megabytes]
        elif self.device_type == "cpu":  # The pass stands still during a meeting, so a small first bucket is a loss.
            reducer.capacities = reducer.capacities[-1:]
        self.bucket_bytes_cap, reducer.uses_views = reducer.capacities[-1], self.gradient_as_bucket_view
        if self.device_type == "cuda" and "nccl" in dist.get_backend_config(self.process_group):
            reducer.nccl = self.process_group

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is no replica, so it is a plain DDP."""
        options: dict[str, Any] = self._options | {"init_sync": False}
        return functools.partial(DistributedDataParallel, **options), (self.module,)

    @property
    def require_backward_grad_sync(self) -> bool:
        """False in `no_sync`. Programs also set it."""
        return not self._replica.is_paused

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._replica.is_paused = not value

    @property
    def require_manual_backward_finalization(self) -> bool:
        """Always false."""
        return False

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        if required:
            self.finalize_backward()

    should_finalize_after_backward = False

    def finalize_backward(self) -> None:
        """Refused."""
        raise NotSupportedError(
            "cm.auto_model has averaged the gradients when backward() returns, so there is nothing to finalize. "
            "To finalize by hand, build DistributedDataParallel yourself."
        )

    def _set_static_graph(self) -> None:
        """Private, but many programs call it. It is never needed."""

    @torch_private.not_compiled_itself
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """The module's, with the inputs on its device."""
        inputs, kwargs = self._before_forward(inputs, kwargs)
        with torch_private.inside_ddp_forward(self):
            output = self.module(*inputs, **kwargs)
        if self._is_first_forward and torch.is_grad_enabled():
            self._study(output)
        return output

    @never_compiled
    def _before_forward(self, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
        replica = self._replica
        if torch_private.is_in_join(self):
            Join.notify_join_context(self)
            all_reduce(torch.is_grad_enabled() and not replica.is_paused, "any", group=replica.group, tag="Join")
        if replica.buffers:
            replica.buffers.take()
        # If the whole model has been replaced, no hook would run to say so.
        name, first = next(self.module.named_parameters())
        if first.requires_grad and torch.is_grad_enabled():
            replica.check_watched(name, first)
        if self.device_ids and (inputs or kwargs):
            (inputs,), (kwargs,) = self.to_kwargs(inputs, kwargs, self.device_ids[0])
        return inputs, kwargs

    @never_compiled
    def _study(self, output: Any) -> None:
        flatten(output, leaves := list[Any]())
        has_sync_bn = any(isinstance(part, nn.SyncBatchNorm | SyncBatchNorm) for part in self.modules())
        reducer, self._is_first_forward = self._replica.reducer, False
        if not reducer.buckets:
            reducer.may_overlap = not (has_sync_bn or backward_communicates(leaves))

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As DDP's."""
        reducer = self._replica.reducer
        if not callable(hook):
            raise TypeError("Communication hook must be callable.")
        if reducer.hook:
            raise RuntimeError("register_comm_hook can only be called once.")
        reducer.hook, reducer.is_outdated, reducer.early = functools.partial(hook, state), True, 0

    @contextlib.contextmanager
    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Iterator[None]:
        """As DDP's. A rank that has left the block waits in a checked call, which torch's would not."""
        if not enable:
            yield
            return
        averager = self._averager
        averager.uneven.start(divide_by_initial_world_size, throw_on_early_termination)
        try:
            yield
            while averager.average(has_joined=True):
                pass
            averager.catch_up()
        finally:
            averager.uneven.start()

    def join_hook(self, **options: Any) -> JoinHook:
        """The model's part in torch's own `Join`, which may hold other members such as `ZeroRedundancyOptimizer`."""
        self._averager.uneven.start(options.get("divide_by_initial_world_size", True))
        return _JoinHook(self._averager, self.process_group)


class _JoinHook(JoinHook):
    def __init__(self, averager: Averager, process_group: Any) -> None:
        self._averager, self._thread, self._is_answering = averager, threading.get_ident(), False
        if hasattr(process_group, "register_pre_hook"):  # Not in torch 2.9.
            process_group.register_pre_hook(_HOOK_ID, self._check_count)

    def _check_count(self, call: Any) -> None:
        """`Join` counts the ranks in an unchecked call, which would wait for ever on a rank in one of ours."""
        is_count = call.name.name == "ALLREDUCE" and [tensor.shape for tensor in call.input_tensors] == [(1,)]
        averager = self._averager
        # A communication hook's own calls come from a pass, or from another thread.
        is_programs = threading.get_ident() == self._thread and current_graph_task() < 0 and not self._is_answering
        if is_count and is_programs and not averager.group.is_closed:
            barrier(group=averager.group, tag="Join")

    def main_hook(self) -> None:
        """Answer one step of the ranks that still have batches."""
        if all_reduce(False, "any", group=self._averager.group, tag="Join"):
            self._is_answering = True
            try:
                self._averager.average(has_joined=True)
            finally:
                self._is_answering = False

    def post_hook(self, is_last_joiner: bool) -> None:
        """All ranks have run out of batches."""
        self._averager.catch_up()
        self._averager.uneven.start()


def outside_the_programs_ddps(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those parameters that no DDP of the program's own averages. A parameter has no link to its DDP."""

    def outside() -> list[torch.Tensor]:
        ddps = [item for item in gc.get_referrers(*_ddp_classes()) if issubclass(type(item), DistributedDataParallel)]
        taken = {id(parameter) for ddp in ddps if "reducer" in vars(ddp) for parameter in ddp.parameters()}
        return [parameter for parameter in parameters if id(parameter) not in taken]

    if not parameters or len(outside()) == len(parameters):
        return parameters
    gc.collect()  # A discarded DDP averages nothing, but a cycle may have kept it.
    return outside()


def _ddp_classes(base: type[Any] = DistributedDataParallel) -> list[type]:
    return [base, *(cls for subclass in base.__subclasses__() for cls in _ddp_classes(subclass))]
