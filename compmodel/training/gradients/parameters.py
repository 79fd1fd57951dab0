"""What gradient averaging knows of each parameter."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from compmodel.torch_private import version
from compmodel.training.gradients.autograd import unfrozen

if TYPE_CHECKING:
    from compmodel.training.gradients.averager import Averager
    from compmodel.training.gradients.buckets import Bucket
    from compmodel.training.gradients.replica import Replica


def _nothing() -> None:
    """A weak reference that is dead from the start."""


@dataclass(eq=False)
class ParameterState:
    """One parameter's part in the averaging. It holds the parameter weakly, and the parameter's hook holds it."""

    parameter: Callable[[], torch.Tensor | None]
    averager: "Averager"
    number: int
    """The same on every rank."""
    name: str
    hook: RemovableHandle | None = None
    replica: "Replica | None" = None
    bucket: "Bucket | None" = None
    wire_dtype: torch.dtype | None = None
    optimizer: Callable[[], torch.optim.Optimizer | None] = _nothing
    pauses: int = 0
    """How many `no_sync` blocks it is in."""
    averaged: Callable[[], torch.Tensor | None] = _nothing
    """The last gradient that was known to be the same on all ranks, unless a backward pass has added to it since."""
    averaged_version: int = -1

    def is_paused(self) -> bool:
        """Whether its gradient is only to accumulate."""
        return self.pauses > 0 or (self.replica is not None and self.replica.is_paused())

    def mark_averaged(self, gradient: torch.Tensor) -> None:
        """Record that all ranks hold this gradient."""
        self.averaged, self.averaged_version = weakref.ref(gradient), version(gradient)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self.averaged = _nothing
        self.averager.on_gradient(self)


# By the parameter's id, since every step looks up every parameter, and a weak key costs several times as much.
_states: "weakref.WeakValueDictionary[int, ParameterState]" = weakref.WeakValueDictionary()
_ignored = WeakIdKeyDictionary()


def add_state(parameter: torch.Tensor, averager: "Averager", number: int, name: str) -> ParameterState:
    """Start watching a parameter, in place of any earlier job's averager."""
    if (earlier := state_of(parameter)) and earlier.hook:
        earlier.hook.remove()
    state = _states[id(parameter)] = ParameterState(weakref.ref(parameter), averager, number, name)
    with unfrozen(parameter):
        state.hook = parameter.register_post_accumulate_grad_hook(state._on_gradient)
    return state


def state_of(parameter: torch.Tensor) -> ParameterState | None:
    """The state of a parameter that is being averaged."""
    state = _states.get(id(parameter))
    return state if state is not None and state.parameter() is parameter else None


def ignore(parameter: torch.Tensor) -> None:
    """Mark a parameter that is meant to differ between the ranks."""
    _ignored[parameter] = True


def is_ignored(parameter: torch.Tensor) -> bool:
    """Whether `ignore` has had it."""
    return parameter in _ignored


def release(parameters: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, ParameterState]]:
    """Stop watching those parameters that are in no model yet, and return each with the state that it had.

    A move to some devices swaps a parameter's insides, which torch refuses under a weak reference.
    """
    released = []
    for parameter in parameters:
        if (state := state_of(parameter)) and state.hook and state.replica is None:
            state.hook.remove()
            state.parameter = state.averaged = _nothing
            released.append((parameter, state))
    return released


def can_learn(parameter: torch.Tensor) -> bool:
    """Whether it may ever get a gradient. One that is frozen now may be unfrozen later."""
    return (parameter.is_floating_point() or parameter.is_complex()) and not parameter.is_inference()
