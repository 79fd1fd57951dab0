"""What gradient averaging knows of each parameter."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from compmodel.collectives.group import Group


def nothing() -> None:
    """A weak reference that is dead from the start."""


@dataclass(eq=False, slots=True)
class Watched:
    """One parameter's part in the averaging. It holds the parameter weakly."""

    parameter: Callable[[], torch.Tensor | None]
    name: str
    group: Group
    replica: int
    index: int
    """Its replica's number, and its place in that. They are the same on every rank."""
    hook: RemovableHandle
    wire_dtype: torch.dtype | None = None
    optimizer: Callable[[], torch.optim.Optimizer | None] = nothing
    pauses: int = 0
    """How many `no_sync` blocks it is in."""
    averaged: Callable[[], torch.Tensor | None] = nothing
    """The last gradient that was known to be the same on all ranks, unless a pass has only added to it since."""
    averaged_version: int = -1


# By id, since every step looks up every parameter, and a weak key costs several times as much.
_watched: dict[int, Watched] = {}
ignored = WeakIdKeyDictionary()
"""The parameters that are meant to differ between the ranks."""


def watch(
    parameter: torch.Tensor,
    name: str,
    group: Group,
    place: tuple[int, int],
    hook: Callable[[Watched], Callable[..., None]],
) -> Watched:
    """Have `hook(watched)` called after each gradient, also if the parameter is frozen now."""
    release([parameter])
    key, was_learning, forget = id(parameter), parameter.requires_grad, _watched.pop
    reference = weakref.ref(parameter, lambda _: forget(key, None))
    watched = _watched[key] = Watched(reference, name, group, *place, None)  # type: ignore[arg-type]
    watched.hook = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook(watched))
    parameter.requires_grad_(was_learning)
    return watched


def look_up(parameters: Iterable[torch.Tensor]) -> list[Watched | None]:
    """The record of each parameter that is being averaged."""
    return list(map(_watched.get, map(id, parameters)))


def gradients_of(watched: Iterable[Watched]) -> list[Any]:
    """Each parameter's gradient, or `None`."""
    return [None if (parameter := record.parameter()) is None else parameter.grad for record in watched]


def release(parameters: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, Watched]]:
    """Stop watching parameters, and return each with the record that it had.

    A move to some devices swaps a parameter's insides, which torch refuses under a weak reference.
    """
    released = [(parameter, watched) for parameter in parameters if (watched := _watched.pop(id(parameter), None))]
    for _, watched in released:
        watched.hook.remove()
        watched.parameter = watched.averaged = nothing
    return released


def can_learn(parameter: torch.Tensor) -> bool:
    """Whether it may ever get a gradient. One that is frozen now may be unfrozen later."""
    return (parameter.is_floating_point() or parameter.is_complex()) and not parameter.is_inference()
