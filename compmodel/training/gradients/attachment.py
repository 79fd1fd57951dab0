"""Makes a module a replica. What is put on the module for that is left out of its copies."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from compmodel.torch_private import ddp_ignored_names, never_compiled, same_contents
from compmodel.training.gradients.averager import Averager
from compmodel.training.gradients.buffers import SharedBuffers
from compmodel.training.gradients.parameters import can_learn, ignored
from compmodel.training.gradients.replica import Replica

_attached = WeakIdKeyDictionary()
"""For each module: what undoes `attach`."""


class Keeper:
    """Belongs to a module or an optimizer, and sums up its replica as that is freed, which is often before the end."""

    def __init__(
        self, averager: Averager, replica: Replica, named: Callable[[], Iterable[tuple[str, torch.Tensor]]]
    ) -> None:
        self._ending, self._replica, self._named = averager.ending, replica, named

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._ending.sum_up(self._replica, dict(self._named()))


class _StateDictHook(Keeper):
    @never_compiled
    def __call__(self, *args: object) -> None:
        if self._replica.buffers:
            self._replica.buffers.take()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ("", "format")  # It takes any arguments, does nothing, and loads without compmodel.


class _ForwardHook:
    def __init__(self, buffers: SharedBuffers) -> None:
        self._buffers = buffers

    @never_compiled
    def __call__(self, *args: object) -> None:
        self._buffers.take()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # Likewise. It returns the inputs as they are.


def attach(module: nn.Module, averager: Averager, shares_buffers: bool, is_wrapped: bool) -> Replica:
    """Average the module's gradients from now on. A wrapper takes the shared buffers before a forward pass itself."""
    skipped, named = ddp_ignored_names(module), dict(module.named_parameters())
    ignored.update({named[name]: True for name in skipped & named.keys()})
    replica = averager.add({name: p for name, p in named.items() if name not in skipped and can_learn(p)})
    replica.module = weakref.ref(module)
    keeper = _StateDictHook(averager, replica, same_contents(module).named_parameters)
    undo: list[Callable[[], None]] = [
        functools.partial(averager.ending.forget, replica.number),
        module.register_state_dict_pre_hook(keeper).remove,
    ]
    _attached[module] = undo
    if shares_buffers and (buffers := SharedBuffers(module, skipped)).places:
        replica.buffers = buffers
        if not is_wrapped:
            undo.append(module.register_forward_pre_hook(_ForwardHook(buffers), prepend=True).remove)
    return replica


def detach(module: nn.Module) -> None:
    """Undo `attach`, for the module and those in it."""
    for part in module.modules():
        for undo in _attached.pop(part, ()):
            undo()
