"""What gradient averaging knows of each parameter, and the hook that tells it of a gradient."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from compmodel.training.gradients.autograd import unfrozen


class Listener(Protocol):
    """The averager, as a slot sees it."""

    def note(self, slot: "Slot") -> None:
        """A gradient has arrived."""


class Replica(Protocol):
    """A model's copy on this rank, as averaging sees it."""

    is_armed: bool
    """Whether DDP is going to average the next pass."""

    def is_paused(self) -> bool:
        """Whether the program has told DDP not to average."""

    def complete(self) -> dict["Slot", bool]:
        """Let DDP finish an armed pass. Returns the slots that it added zeros to, and whether each had a gradient."""

    def check_parameters(self) -> None:
        """Raise `UsageError` if the model has a gradient that nothing averages."""

    def end_step(self) -> None:
        """With all ranks: leave nothing for the next forward pass to communicate, as not every rank may make one."""


@dataclass(eq=False)
class Slot:
    """What is known of one parameter. It holds the parameter weakly, and the parameter's hook holds it."""

    parameter: Callable[[], torch.Tensor | None]
    averager: Listener
    number: int
    """The same on every rank."""
    hook: RemovableHandle | None = None
    replica: Replica | None = None
    is_ddps: bool = False
    """Whether it is in DDP's buckets."""
    wire_dtype: torch.dtype | None = None
    last_used_in: int = -1
    """The averager's `round` in which it last got a gradient."""
    pauses: int = 0
    """How many `no_sync` blocks it is in."""

    def is_paused(self) -> bool:
        """Whether its gradient is only to accumulate."""
        if self.replica is None:
            return self.pauses > 0
        return not self.replica.is_armed and (self.pauses > 0 or self.replica.is_paused())


_slots = WeakIdKeyDictionary()
_ranks_own = WeakIdKeyDictionary()


def add_slot(parameter: torch.Tensor, averager: Listener, number: int) -> Slot:
    """Start watching a parameter."""
    slot = _slots[parameter] = Slot(weakref.ref(parameter), averager, number)
    with unfrozen([parameter]):
        slot.hook = parameter.register_post_accumulate_grad_hook(lambda _: slot.averager.note(slot))
    return slot


def slot_of(parameter: torch.Tensor) -> Slot | None:
    """The slot of a parameter that is being averaged."""
    slot: Slot | None = _slots.get(parameter)
    return slot


def leave_alone(parameter: torch.Tensor) -> None:
    """Mark a parameter that is meant to differ between the ranks."""
    _ranks_own[parameter] = True


def is_left_alone(parameter: torch.Tensor) -> bool:
    """Whether `leave_alone` has had it."""
    return parameter in _ranks_own


def release(parameters: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, torch.dtype | None]]:
    """Stop watching those parameters that are in no model yet, and return each with its `wire_dtype`.

    A move to some devices swaps a parameter's insides, which torch refuses under a weak reference.
    """
    released = []
    for parameter in parameters:
        if (slot := slot_of(parameter)) and slot.hook and slot.replica is None:
            del _slots[parameter]
            slot.hook.remove()
            slot.parameter = lambda: None
            released.append((parameter, slot.wire_dtype))
    return released


def can_learn(parameter: torch.Tensor) -> bool:
    """Whether it may ever get a gradient. One that is frozen now may be unfrozen later."""
    return (parameter.is_floating_point() or parameter.is_complex()) and not parameter.is_inference()
