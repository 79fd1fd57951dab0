"""Keeps `optimizer.step()` from moving the ranks' parameters apart. It covers every optimizer of watched parameters.

A gradient that is exactly as the averager left it needs no check, so the usual step does not communicate.
Any other gradient is compared between the ranks. Now and then the parameters are compared too, for all other causes.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from compmodel.api import all_reduce
from compmodel.collectives.dtensors import local
from compmodel.errors import MismatchError
from compmodel.reporting import call_site, name_ranks
from compmodel.torch_private import never_compiled, version
from compmodel.training.gradients.averager import Averager, live_averagers
from compmodel.training.gradients.checksums import Checksums, find_difference
from compmodel.training.gradients.parameters import ParameterState
from compmodel.training.modules import is_dense

# Parameters are compared after passes 1, 2, 4 and so on, and then at this interval.
_AUDIT_EVERY = 256

_UNAVERAGED = (
    "Only a backward() outside cm.no_sync averages gradients. If you set or change .grad yourself, give it the same "
    'value on every rank, as cm.all_reduce(gradient, "mean") does.'
)
_DRIFTED = (
    "Every rank must take the same steps with the same settings, and make the same changes to the weights. "
    "cm.broadcast_parameters and cm.broadcast_optimizer_state make the ranks equal again."
)

Watched = Mapping[ParameterState, torch.Tensor]


@dataclass
class _Checked:
    """What has been checked for one optimizer."""

    drifts: int
    period: int = 0
    unwatched: list[int] = field(default_factory=list)


@functools.cache
def install() -> None:
    """Check the steps of all optimizers from now on, since a program need not pass its own to `auto_optim`."""
    register_optimizer_step_pre_hook(never_compiled(_before_step))


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (averagers := live_averagers()):
        return None
    # The gradients that count are those that a closure leaves.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _checking(kwargs["closure"], averagers, optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _checking(args[1], averagers, optimizer), *args[2:]), kwargs
    for averager in averagers:
        _check(averager, optimizer)
    return None


def _checking(closure: Callable[..., Any], averagers: list[Averager], optimizer: Optimizer) -> Callable[..., Any]:
    @functools.wraps(closure)
    def checked(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        # LBFGS chooses its step, and how often to call the closure, by the loss.
        for averager in averagers:
            if _check(averager, optimizer) and isinstance(optimizer, LBFGS):
                loss = loss.detach() if isinstance(loss, torch.Tensor) else loss
                loss = all_reduce(loss, "mean", group=averager.world, tag="the loss of LBFGS")
        return loss

    return never_compiled(checked)


def _check(averager: Averager, optimizer: Optimizer) -> bool:
    """Raise unless the step will keep the ranks equal. Returns whether the optimizer has watched parameters."""
    if (checked := averager.checked.get(optimizer)) is None:
        checked = averager.checked[optimizer] = _Checked(averager.drifts)
    watched, unwatched, reference = {}, [], weakref.ref(optimizer)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if state := averager.state_of(parameter):
                watched[state], state.optimizer = parameter, reference
            elif parameter.grad is not None:
                unwatched.append(id(parameter))
    if unwatched != checked.unwatched:
        for replica in list(averager.replicas.values()):
            replica.check_parameters()
        checked.unwatched = unwatched
    # Ranks that have joined take no steps, so they could not answer.
    if watched and not averager.uneven.joined:
        _check_gradients(averager, watched)
        _audit_parameters(averager, watched, checked)
    return bool(watched)


def _check_gradients(averager: Averager, watched: Watched) -> None:
    unaveraged, changed = [], []
    for state, parameter in watched.items():
        if (gradient := parameter.grad) is None:
            continue
        if state.averaged() is not gradient:
            unaveraged.append(state)
        # Clipping changes them in every step, and to read them would wait for a GPU. There the audit must do.
        elif version(gradient) != state.averaged_version and gradient.is_cpu:
            changed.append(state)
    if suspects := [state for state in unaveraged or changed if _must_be_equal(state)]:
        gradients = {state: parameter.grad for state, parameter in watched.items()}
        _compare(averager, gradients, not unaveraged, "the gradient of {}", suspects[0], _UNAVERAGED)
        for state, gradient in gradients.items():
            if gradient is not None:
                state.mark_averaged(gradient)


def _audit_parameters(averager: Averager, watched: Watched, checked: _Checked) -> None:
    """The checksums travel with the next backward pass. Only if they differ does a step communicate."""
    passes = averager.passes
    period = min(passes, _AUDIT_EVERY).bit_length() + passes // _AUDIT_EVERY
    if (checked.drifts, checked.period) == (averager.drifts, period):
        return
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    learning = {s: local(p) for s, p in watched.items() if p.requires_grad and is_dense(local(p)) and _must_be_equal(s)}
    if checked.drifts != averager.drifts:
        checked.drifts = averager.drifts
        _compare(averager, learning, False, "{}", next(iter(watched)), _DRIFTED)
    else:
        checked.period = period
        averager.checksums.append(Checksums({state.number: parameter for state, parameter in learning.items()}))


def _must_be_equal(state: ParameterState) -> bool:
    """With a communication hook the program decides, and local SGD lets the ranks differ."""
    return not (state.replica and state.replica.reducer and state.replica.reducer.hook)


def _compare(
    averager: Averager,
    tensors: Mapping[ParameterState, torch.Tensor | None],
    by_norm: bool,
    subject: str,
    suspect: ParameterState,
    remedy: str,
) -> None:
    numbered = {state.number: local(tensor) for state, tensor in tensors.items() if _must_be_equal(state)}
    where = f"rank {averager.world.global_rank}, in optimizer.step() at {call_site()}"
    try:
        difference = find_difference(numbered, by_norm, averager.world, "optimizer.step")
    except MismatchError as error:
        raise MismatchError(
            f"{where}: {subject.format(suspect.name)} may differ between the ranks, and not all of them came to "
            f"compare it. {remedy}\n{error}",
            ranks=error.ranks,
        ) from None
    if difference:
        number, ranks = difference
        name = next((state.name for state in tensors if state.number == number), "another rank's parameter")
        raise MismatchError(f"{where}: {subject.format(name)} differs on {name_ranks(ranks)}. {remedy}", ranks=ranks)
