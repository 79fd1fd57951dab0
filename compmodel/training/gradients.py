"""Averages gradients when `backward()` ends, on any backend.

A hook on each parameter notes that it got a gradient. At the end of the pass the ranks agree on which parameters any
of them used, and average those that DDP has not. A parameter that no rank used keeps `grad=None`, as in one process.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from compmodel.api import all_gather, all_reduce
from compmodel.collectives.group import Group
from compmodel.errors import MismatchError, UsageError
from compmodel.reporting import call_site
from compmodel.runtime.session import Session, active
from compmodel.training.autograd import after_backward, current_pass, unfrozen, zero_gradient

# How a rank used a parameter. The greatest over the ranks counts.
_UNUSED, _SPARSE, _DENSE = range(3)
_OUT_OF_ORDER = (
    "this backward pass went through several DDP models, and the ranks left different parameters unused, so DDP may "
    "have mixed up their gradients. Pass find_unused_parameters=True to cm.auto_model."
)


class Replica(Protocol):
    """A model's copy on this rank, as averaging sees it."""

    is_armed: bool
    """Whether DDP is going to average the next pass."""

    def is_paused(self) -> bool:
        """Whether the program has told DDP not to average."""

    def complete(self) -> dict["Slot", bool]:
        """Let DDP finish an armed pass. Returns the slots that it added zeros to, and whether each had a gradient."""

    def end_step(self) -> None:
        """With all ranks: leave nothing for the next forward pass to communicate, as not every rank may make one."""


@dataclass(eq=False)
class Slot:
    """What is known of one parameter. It holds the parameter weakly, and the parameter's hook holds it."""

    parameter: Callable[[], torch.Tensor | None]
    averager: "Averager"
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
_averagers: "weakref.WeakKeyDictionary[Session, Averager]" = weakref.WeakKeyDictionary()


def averager_of(session: Session) -> "Averager":
    """The one averager of a rank in a job."""
    if session not in _averagers:
        _averagers[session] = Averager(session)
    return _averagers[session]


def slot_of(parameter: torch.Tensor) -> Slot | None:
    """The slot of a parameter that is being averaged."""
    slot: Slot | None = _slots.get(parameter)
    return slot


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


def average(
    gradients: Sequence[torch.Tensor], group: Group, wire_dtype: torch.dtype | None, tag: str = "gradients"
) -> list[torch.Tensor]:
    """The means over the ranks. Dense gradients are fused into buckets and written in place. Sparse ones are new."""
    dense = [gradient for gradient in gradients if not gradient.is_sparse]
    sparse = [gradient.coalesce() for gradient in gradients if gradient.is_sparse]
    with torch.no_grad():
        if dense:
            all_reduce(dense, "mean", inplace=True, wire_dtype=wire_dtype, group=group, tag=tag)
        means = iter(all_reduce(sparse, "mean", group=group, tag=f"sparse {tag}") if sparse else ())
    return [next(means) if gradient.is_sparse else gradient for gradient in gradients]


class Averager:
    """Watches the parameters of all of a rank's models, so that one backward pass is averaged in one order."""

    def __init__(self, session: Session) -> None:
        # Kept, because autograd may run hooks on a thread that knows nothing of this rank.
        self.world, self._model = session.world, session.model
        self.round = 0
        """How many passes have been averaged."""
        self._slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
        self._count = 0
        self._used: set[Slot] = set()
        self._due: dict[Replica | None, None] = {}
        self._queued_in = -1
        self._is_finishing = False

    def watch(self, parameters: Iterable[torch.Tensor]) -> list[Slot]:
        """The slots of the parameters, which are averaged from now on. All ranks pass theirs in the same order."""
        return [self._slot_for(parameter) for parameter in parameters]

    def is_watching(self, parameter: torch.Tensor) -> bool:
        """Whether `watch` has had the parameter."""
        slot = slot_of(parameter)
        return slot is not None and slot.averager is self

    def _slot_for(self, parameter: torch.Tensor) -> Slot:
        slot = slot_of(parameter)
        if slot and slot.averager is self:
            return slot
        if slot:  # From a job that has ended. Its hook now serves this one.
            slot.averager, slot.number, slot.replica, slot.last_used_in = self, self._count, None, -1
        else:
            slot = _slots[parameter] = Slot(weakref.ref(parameter), self, self._count)
            with unfrozen([parameter]):
                slot.hook = parameter.register_post_accumulate_grad_hook(functools.partial(_on_gradient, slot))
        self._slots[slot.number] = slot
        self._count += 1
        return slot

    def note(self, slot: Slot) -> None:
        """A gradient has arrived. This runs for every parameter in every step."""
        if self._is_finishing:
            return
        self._used.add(slot)
        if slot.is_paused():
            return
        slot.last_used_in = self.round
        self._due[slot.replica] = None
        # By the number of the pass, since one that raised never reached its end.
        if self._queued_in != (running := current_pass()):
            self._queued_in = running
            after_backward(self._finish)

    def _finish(self) -> None:
        if not self._due:  # A nested pass has queued this too.
            return
        due, self._due, self._is_finishing = self._due, {}, True
        try:
            if self.world.is_closed:
                _check_alone()
                return
            self._model.flush()
            usage = self._take_usage()
            armed = [replica for replica in due if replica and replica.is_armed]
            filled = {slot: had for replica in armed for slot, had in replica.complete().items()}
            all_reduce(usage, "max", inplace=True, group=self.world, tag="end of backward")
            if len(armed) > 1:
                self._check_order(filled)
            for slot, had_gradient in filled.items():
                if not (had_gradient or usage[slot.number]) and (parameter := slot.parameter()) is not None:
                    parameter.grad = None
            self._average(usage, armed)
        finally:
            self.round += 1
            self._is_finishing = False

    def _check_order(self, filled: Iterable[Slot]) -> None:
        """A model with gaps finishes last, so ranks with different gaps may finish their models in different orders."""
        gaps = all_gather(frozenset(slot.number for slot in filled), group=self.world, tag="unused parameters")
        if len(set(gaps)) > 1:
            raise MismatchError(f"rank {self.world.global_rank}, at {call_site()}: {_OUT_OF_ORDER}")

    def _take_usage(self) -> np.ndarray:
        """How this rank has used each parameter since it was last averaged. Those under `no_sync` wait."""
        usage = np.full(self._count, _UNUSED, np.int8)
        used, self._used = self._used, set()
        for slot in used:
            if slot.is_paused():
                self._used.add(slot)
            elif (parameter := slot.parameter()) is not None and parameter.grad is not None:
                usage[slot.number] = _SPARSE if parameter.grad.is_sparse else _DENSE
        return usage

    def _average(self, usage: np.ndarray, armed: list[Replica]) -> None:
        by_wire_dtype: dict[torch.dtype | None, list[torch.Tensor]] = {}
        replicas: dict[Replica | None, None] = {}
        for number in np.flatnonzero(usage).tolist():
            slot = self._slots[number]
            replicas[slot.replica] = None
            if not (slot.is_ddps and slot.replica in armed) and (parameter := slot.parameter()) is not None:
                if parameter.grad is None:
                    parameter.grad = zero_gradient(parameter, usage[number] == _SPARSE)
                elif parameter.grad.is_sparse and usage[number] == _DENSE:
                    parameter.grad = parameter.grad.to_dense()
                by_wire_dtype.setdefault(slot.wire_dtype, []).append(parameter)
        for wire_dtype, parameters in by_wire_dtype.items():
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            for parameter, mean in zip(parameters, average(gradients, self.world, wire_dtype), strict=True):
                if mean.is_sparse:
                    parameter.grad = mean
        for replica in filter(None, replicas):
            replica.end_step()


def _check_alone() -> None:
    """After its job a model is an ordinary one, but in a new job it must not silently go its own way."""
    if (session := active()) and session.world.size > 1:
        raise UsageError(
            f"at {call_site()}: this model was set up for a job that ended with cm.finalize(). "
            "Call cm.auto_model again, on cm.unwrap(model)."
        )


def _on_gradient(slot: Slot, parameter: torch.Tensor) -> None:
    slot.averager.note(slot)
