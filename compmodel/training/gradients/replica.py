"""A model's copy on one rank."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import nn

from compmodel.api import broadcast
from compmodel.errors import UsageError
from compmodel.reporting import call_site
from compmodel.torch_private import ddp_ignored_names
from compmodel.training.gradients.parameters import can_learn, ignore, is_ignored, state_of
from compmodel.training.gradients.reduction import fused
from compmodel.training.modules import is_dense, place_of

if TYPE_CHECKING:
    from compmodel.training.gradients.averager import Averager
    from compmodel.training.gradients.buckets import Reducer


class Replica:
    """Gives a module's parameters to the averager, keeps its buffers equal, and notices parameters that come later."""

    def __init__(self, module: nn.Module, averager: "Averager", shares_buffers: bool) -> None:
        self.averager, self._module = averager, weakref.ref(module)
        self.ddp: Callable[[], nn.parallel.DistributedDataParallel | None] = lambda: None
        """The wrapper, held weakly."""
        self.reducer: Reducer | None = None
        """Set if the gradients go in buckets over one of torch's process groups."""
        ignored = ddp_ignored_names(module)
        for name, parameter in module.named_parameters():
            if name in ignored:
                ignore(parameter)
            elif can_learn(parameter):
                state = averager.watch(parameter, name)
                state.name, state.replica, state.bucket = name, self, None
        # Buffers that are not saved are caches, which may well differ in size between the ranks.
        saved = module.state_dict(keep_vars=True).keys() - ignored if shares_buffers else ()
        places = [
            place_of(module, name) for name, buffer in module.named_buffers() if name in saved and is_dense(buffer)
        ]
        self._buffers = [(weakref.ref(owner), attribute) for owner, attribute in places]
        averager.replicas[module] = self

    def is_paused(self) -> bool:
        """Whether the program has told DDP not to average."""
        return (ddp := self.ddp()) is not None and not ddp.require_backward_grad_sync

    def broadcast_buffers(self, src: int) -> None:
        """Give every rank the buffers of rank `src`."""
        buffers = [getattr(owner(), attribute, None) for owner, attribute in self._buffers]
        if buffers:
            # Through `data`, so that a graph that has saved a buffer can still be differentiated.
            with fused([buffer.data for buffer in buffers if buffer is not None]) as tensors:
                broadcast(tensors, src, inplace=True, group=self.averager.world, tag="buffers")

    def check_parameters(self) -> None:
        """Raise for a gradient of a parameter that was put in later, as by `load_state_dict(assign=True)`."""
        for name, parameter in module.named_parameters() if (module := self._module()) is not None else ():
            if parameter.grad is not None:
                self.check_watched(name, parameter)

    def check_watched(self, name: str, parameter: torch.Tensor) -> None:
        """Raise if nothing averages this parameter of the module."""
        if state_of(parameter) is None and not is_ignored(parameter):
            self.refuse(
                f"{name} was put into the model after cm.auto_model, so its gradient is not averaged. "
                "Change the model first, or pass its optimizer to cm.auto_optim."
            )

    def refuse(self, reason: str) -> NoReturn:
        """Raise `UsageError` for something that the program has done to the model."""
        raise UsageError(f"rank {self.averager.world.global_rank}, at {call_site()}: {reason}")
