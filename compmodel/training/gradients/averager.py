"""Averages gradients when `backward()` ends, on any backend.

A hook on each parameter notes that it got a gradient. At the end of the pass the ranks agree on which parameters any
of them used, and average those that DDP has not. A parameter that no rank used keeps `grad=None`, as in one process.
"""

import weakref
from collections.abc import Iterable

import numpy as np
import torch

from compmodel.api import all_gather, all_reduce
from compmodel.errors import MismatchError, UsageError
from compmodel.reporting import call_site
from compmodel.runtime.session import Session, active
from compmodel.training.gradients.autograd import after_backward, current_pass
from compmodel.training.gradients.means import UNUSED, average_gradients, usage_of
from compmodel.training.gradients.slots import Replica, Slot, add_slot, slot_of

_SEARCH_EVERY = 64
_OUT_OF_ORDER = (
    "this backward pass went through several DDP models, and the ranks left different parameters unused, so DDP may "
    "have mixed up their gradients. Pass find_unused_parameters=True to cm.auto_model."
)


_averagers: "weakref.WeakKeyDictionary[Session, Averager]" = weakref.WeakKeyDictionary()


def averager_of(session: Session) -> "Averager":
    """The one averager of a rank in a job."""
    if session not in _averagers:
        _averagers[session] = Averager(session)
    return _averagers[session]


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
        self._searched_for = b""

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
            slot = add_slot(parameter, self, self._count)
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
        usage = np.full(self._count, UNUSED, np.int8)
        used, self._used = self._used, set()
        for slot in used:
            if slot.is_paused():
                self._used.add(slot)
            elif (parameter := slot.parameter()) is not None:
                usage[slot.number] = usage_of(parameter)
        return usage

    def _average(self, usage: np.ndarray, armed: list[Replica]) -> None:
        by_wire_dtype: dict[torch.dtype | None, list[tuple[torch.Tensor, int]]] = {}
        replicas: dict[Replica | None, None] = {}
        for number in np.flatnonzero(usage).tolist():
            slot = self._slots[number]
            replicas[slot.replica] = None
            if not (slot.is_ddps and slot.replica in armed) and (parameter := slot.parameter()) is not None:
                by_wire_dtype.setdefault(slot.wire_dtype, []).append((parameter, usage[number]))
        for wire_dtype, used in by_wire_dtype.items():
            average_gradients(used, self.world, wire_dtype)
        for replica in filter(None, replicas):
            replica.end_step()
        # A search costs too much for every step. A parameter that was replaced shows as a change in what is used.
        if usage.tobytes() != self._searched_for or self.round % _SEARCH_EVERY == 0:
            for replica in filter(None, replicas):
                replica.check_parameters()
            self._searched_for = usage.tobytes()


def _check_alone() -> None:
    """After its job a model is an ordinary one, but in a new job it must not silently go its own way."""
    if (session := active()) and session.world.size > 1:
        raise UsageError(
            f"at {call_site()}: this model was set up for a job that ended with cm.finalize(). "
            "Call cm.auto_model again, on cm.unwrap(model)."
        )
