"""Shows each `optimizer.step()` of watched parameters, and the end of the job, to the checks for drift."""

import functools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from compmodel.api import all_reduce
from compmodel.runtime import session
from compmodel.torch_private import never_compiled
from compmodel.training.gradients.averager import Averager, live_averagers
from compmodel.training.gradients.parameters import look_up


@dataclass
class _Seen:
    """What an optimizer held at its latest step."""

    unwatched: list[int] = field(default_factory=list)
    replicas: list[tuple[Averager, int]] = field(default_factory=list)


_seen: "weakref.WeakKeyDictionary[Optimizer, _Seen]" = weakref.WeakKeyDictionary()

_gradient_of = operator.attrgetter("grad")


@functools.cache
def install() -> None:
    """Check the steps of all optimizers from now on, since a program need not pass its own to `auto_optim`."""
    register_optimizer_step_pre_hook(never_compiled(_before_step))
    register_optimizer_step_post_hook(never_compiled(_after_step))
    session.last_checks.append(_before_leaving)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (averagers := live_averagers()):
        return None
    # The gradients that count are those that a closure leaves.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _checking(kwargs["closure"], averagers, optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _checking(args[1], averagers, optimizer), *args[2:]), kwargs
    _check(averagers, optimizer)
    return None


def _checking(closure: Callable[..., Any], averagers: list[Averager], optimizer: Optimizer) -> Callable[..., Any]:
    @functools.wraps(closure)
    def checked(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        for averager in _check(averagers, optimizer):
            if isinstance(optimizer, LBFGS):  # It chooses its step, and how often to call the closure, by the loss.
                loss = loss.detach() if isinstance(loss, torch.Tensor) else loss
                loss = all_reduce(loss, "mean", group=averager.group, tag="the loss of LBFGS")
        return loss

    return never_compiled(checked)


def _check(averagers: list[Averager], optimizer: Optimizer) -> list[Averager]:
    """Raise unless the step will keep the ranks equal. Returns the averagers that watch some of its parameters."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    records: list[Any] = look_up(parameters)
    seen, reference, concerned = (
        _seen.get(optimizer) or _seen.setdefault(optimizer, _Seen()),
        weakref.ref(optimizer),
        [],
    )
    others = () if all(records) else compress(parameters, map(operator.not_, records))
    unwatched = [id(parameter) for parameter in others if parameter.grad is not None]
    if unwatched != seen.unwatched:
        for replica in [replica for averager in averagers for replica in averager.replicas.values()]:
            replica.check_parameters()
        seen.unwatched = unwatched
    seen.replicas = []
    for averager in averagers:
        group = averager.group
        is_ours = [record is not None and record.group is group for record in records]
        if watched := list(compress(records, is_ours)):
            concerned.append(averager)
            for record in watched:
                record.optimizer = reference
            seen.replicas += [(averager, number) for number in {record.replica for record in watched}]
            if not averager.uneven.joined:  # Ranks that have joined take no steps, so they could not answer.
                averager.drift.before_step(optimizer, watched, list(map(_gradient_of, compress(parameters, is_ours))))
    return concerned


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if seen := _seen.get(optimizer):
        while seen.replicas:
            averager, number = seen.replicas.pop()
            averager.ending.after_step(number)


def _before_leaving() -> None:
    for averager in live_averagers():
        averager.ending.check()
