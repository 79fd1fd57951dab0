"""Notices a commit in the middle of an optimizer's step, between the backward passes whose gradients it adds up."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from compmodel import torch_private
from compmodel.checkpoints.members import parameters_of

# No step has more parts. A program that gets this far changes its weights in a way of its own.
_LONGEST_STEP = 1024


class Steps:
    """Follows the gradients of the first and the last learning parameter of each optimizer."""

    def __init__(self, members: Iterable[Any]) -> None:
        optimizers = [member for member in members if isinstance(member, torch.optim.Optimizer)]
        learning = [[one for one in parameters_of(optimizer) if one.requires_grad] for optimizer in optimizers]
        self._probes = [one for parameters in learning for one in parameters[:1] + parameters[-1:]]
        self._seen = self._gradients()
        self._parts = 0
        self._stepped: set[int] = set()
        """The threads that have taken a step since the last commit, since ranks may be threads."""
        stepped = self._stepped
        note = torch_private.never_compiled(lambda *_: stepped.add(threading.get_ident()))
        self.close = weakref.finalize(self, register_optimizer_step_post_hook(note).remove)

    def is_midway(self) -> bool:
        """Whether there has been a backward pass, and no step, since the last commit at which this was false."""
        before, self._seen = self._seen, self._gradients()
        has_stepped = threading.get_ident() in self._stepped
        self._stepped.clear()
        if has_stepped or not any(self._seen):
            self._parts = 0
        elif self._parts or any(map(_is_new, self._seen, before)):
            self._parts += 1
        return 0 < self._parts <= _LONGEST_STEP

    def _gradients(self) -> list[Any]:
        gradients = (probe.grad for probe in self._probes)
        return [None if one is None else (weakref.ref(one), torch_private.version(one)) for one in gradients]


def _is_new(now: Any, before: Any) -> bool:
    return now is not None and (before is None or now[0]() is not before[0]() or now[1] != before[1])
