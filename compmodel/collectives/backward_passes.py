"""Tells whether the backward passes that meet in a collective are each other's.

`torch.autograd.grad` runs only what leads to the inputs that it is given. So one rank's pass can skip a collective with
no sign of it, and its next pass would meet the others' first. The ranks therefore compare how many passes each has
begun since the call. Passes that run the whole graph skip nothing, so those need not agree.
"""

import collections
import threading
from collections.abc import Sequence

import torch

from compmodel.errors import MismatchError
from compmodel.torch_private import current_graph_task

_NOT_EACH_OTHERS = (
    "the backward passes that met in this call are not each other's, since the ranks have begun different numbers of "
    "passes since they made it. torch.autograd.grad skips a call that none of its inputs went into. Make the call "
    "inside `with cm.Tape() as tape:` and use tape.grad, or use backward()."
)


class _Probes:
    """torch numbers its passes, but tells the number only inside one. So an empty pass reads it."""

    def __init__(self) -> None:
        self._numbers: collections.deque[int] = collections.deque(maxlen=4096)
        self._total = 0

    def run(self) -> int:
        """The number of a new pass."""
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: self._numbers.append(current_graph_task()))
        torch.autograd.grad(leaf, leaf, leaf)
        self._total += 1
        return self._numbers[-1]

    def own_passes_before(self, number: int) -> int:
        """How many of the passes before that one were the program's."""
        later = next((count for count, probe in enumerate(reversed(self._numbers.copy())) if probe < number), None)
        return number - self._total + (len(self._numbers) if later is None else later)


_probes = _Probes()


def count() -> int | None:
    """How many passes the program has begun. `None` off the main thread, where other ranks' may be among them."""
    if threading.current_thread() is not threading.main_thread():
        return None
    return _probes.own_passes_before(_probes.run())


def tally(passes_at_call: int | None, is_partial: bool) -> list[int]:
    """Inside a pass: this rank's terms of the sums that `check` takes."""
    if passes_at_call is None:
        return [int(is_partial), 0, 0, 0]
    since = _probes.own_passes_before(current_graph_task()) - passes_at_call
    return [int(is_partial), 1, since, since * since]


def check(total: Sequence[int], ranks: Sequence[int], where: str) -> None:
    """Raise `MismatchError` if a pass may have skipped the call, and the ranks' counts vary."""
    partial, known, first_moment, second_moment = total
    if partial and known * second_moment != first_moment**2:
        raise MismatchError(f"{where}: {_NOT_EACH_OTHERS}", ranks=ranks)
