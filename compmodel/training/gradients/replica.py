"""The parameters of one model, or those that one optimizer adds, on one rank."""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from compmodel.collectives.group import Group
from compmodel.errors import UsageError
from compmodel.reporting import call_site
from compmodel.torch_private import version
from compmodel.training.gradients.autograd import will_get_gradient
from compmodel.training.gradients.buckets import Reducer
from compmodel.training.gradients.buffers import SharedBuffers
from compmodel.training.gradients.parameters import Watched, gradients_of, ignored, look_up, nothing, watch
from compmodel.training.gradients.reduction import DENSE, SPARSE, dense_gradient

_SEARCH_EVERY = 64


class Replica:
    """Knows which of its gradients have arrived, and averages them when told to. Its parameters' hooks hold it."""

    def __init__(self, group: Group, number: int, named: Mapping[str, torch.Tensor], hook: Callable[..., None]) -> None:
        """`hook` is called after each gradient, with the replica, the parameter's record and the parameter."""
        self.group, self.number = group, number
        self.watched = [
            watch(parameter, name, group, (number, index), functools.partial(functools.partial, hook, self))
            for index, (name, parameter) in enumerate(named.items())
        ]
        self.reducer = Reducer(group, self.watched)
        self.module: Callable[[], nn.Module | None] = nothing
        self.buffers: SharedBuffers | None = None
        self.is_paused = False
        """Whether the program has told DDP not to average."""
        self.arrived: dict[Watched, None] = {}
        """The parameters that have had a gradient in this pass, in order."""
        self.accumulated: set[Watched] = set()
        """Those that have had one in an earlier pass, which was not averaged."""
        self.awaited: Watched | None = None
        """The parameter after whose gradient the next bucket may be ready."""
        self.graph_task, self.graph_tasks = -1, 0
        self._is_reentrant = False
        self._gradients: list[Any] = []
        self._usage = b""
        """This rank's own, from its report until they are averaged."""
        self._passes, self._searched_for = 0, b""

    def is_next_ready(self) -> bool:
        """Whether a bucket that may leave during the pass has all the gradients that it will get."""
        reducer, arrived, self.awaited = self.reducer, self.arrived, None
        if reducer.launched >= reducer.early:
            return False
        missing = [watched for watched in reducer.buckets[reducer.launched].members if watched not in arrived]
        self.awaited = next(filter(self._is_expected, reversed(missing)), None)
        return self.awaited is None

    def _is_expected(self, watched: Watched) -> bool:
        """A wrong answer costs only time: a gradient that comes after its bucket has left is averaged at the end."""
        if (parameter := watched.parameter()) is None or not parameter.requires_grad or watched.pauses:
            return False
        # The parts of a graph that reentrant checkpointing builds later cannot be seen.
        return self._is_reentrant or will_get_gradient(parameter)

    def has_news(self) -> bool:
        """Whether it has had gradients that are to be averaged now."""
        if not self.arrived and self.accumulated:  # They may have been thrown away.
            pairs = ((watched, watched.parameter()) for watched in self.accumulated)
            self.accumulated = {watched for watched, p in pairs if p is not None and p.grad is not None}
        return not self.is_paused and bool(self.arrived or any(not watched.pauses for watched in self.accumulated))

    def report(self, has_joined: bool) -> bytes:
        """For each parameter: how this rank has used it, and the flags of `Bucket.report`."""
        reducer, count = self.reducer, len(self.watched)
        usage, stale, in_flight = bytearray(count), bytearray(count), bytearray(count)
        gradients = self._gradients = gradients_of(self.watched)
        for watched in () if has_joined or self.is_paused else (*self.arrived, *self.accumulated):
            if (gradient := gradients[watched.index]) is not None and not watched.pauses:
                usage[watched.index] = SPARSE if gradient.is_sparse else DENSE
        for bucket in reducer.buckets[: reducer.launched]:
            bucket.report(gradients, stale, in_flight)
        self._usage = bytes(usage)
        return bytes(usage + stale + in_flight)

    def average(self, report: bytes, src: int, factor: float, has_joined: bool) -> list[Watched]:
        """Average by the maximum of the ranks' reports, and multiply by `factor`. Returns what has been averaged."""
        count, gradients, self._gradients = len(self.watched), self._gradients, []
        usage, stale = report[:count], report[count : 2 * count]
        averaged = list(itertools.compress(self.watched, usage))
        for watched in averaged if usage != self._usage else ():
            parameter: Any = watched.parameter()
            if has_joined:
                parameter.grad = gradients[watched.index] = None
            if usage[watched.index] == DENSE:
                gradients[watched.index] = dense_gradient(parameter)
        self.reducer.average(gradients, usage, stale, self.arrived, src)
        if self.reducer.uses_views or SPARSE in usage:  # Some have been replaced.
            gradients = gradients_of(self.watched)
        for watched, gradient in zip(averaged, itertools.compress(gradients, usage), strict=True):
            if factor != 1:
                gradient.mul_(factor)
            watched.averaged, watched.averaged_version = weakref.ref(gradient), version(gradient)
        if self.buffers:
            self.buffers.share(src, self.group)
        self._is_reentrant, self._passes = self.graph_tasks > 1, self._passes + 1
        self.accumulated = {watched for watched in self.accumulated if watched.pauses or self.is_paused}
        self.arrived, self.awaited, self.graph_tasks = {}, None, 0
        return averaged

    def check(self, report: bytes) -> None:
        """After a pass: raise if it has left a gradient that is not the mean."""
        count = len(self.watched)
        usage, stale, in_flight = report[:count], report[count : 2 * count], report[2 * count :]
        # A stale gradient is averaged again, unless some rank's own has been overwritten by the first attempt.
        for watched, *flags in zip(self.watched, usage, stale, in_flight, strict=True) if 1 in stale else ():
            if all(flags):
                self.refuse(
                    f"the gradient of {watched.name} changed while it was being averaged. "
                    "Leave gradient_as_bucket_view=True out of cm.auto_model."
                )
        # A search costs too much for every step. A parameter that was replaced shows as a change in what is used.
        if usage != self._searched_for or self._passes % _SEARCH_EVERY == 0:
            self.check_parameters()
            self._searched_for = usage

    def give_up_pass(self) -> None:
        """Keep what has arrived for the next pass, and make it safe for the program to write to the gradients."""
        self.accumulated.update(self.arrived)
        self._gradients = []
        self.arrived, self.awaited, self.graph_tasks = {}, None, 0
        for bucket in self.reducer.buckets if self.reducer.uses_views else ():
            bucket.wait()

    def check_parameters(self) -> None:
        """Raise for a gradient of a parameter that was put in later, as by `load_state_dict(assign=True)`."""
        for name, parameter in module.named_parameters() if (module := self.module()) is not None else ():
            if parameter.grad is not None:
                self.check_watched(name, parameter)

    def check_watched(self, name: str, parameter: torch.Tensor) -> None:
        """Raise if nothing averages this parameter of the module."""
        if look_up([parameter]) == [None] and parameter not in ignored:
            self.refuse(
                f"{name} was put into the model after cm.auto_model, so its gradient is not averaged. "
                "Change the model first, or pass its optimizer to cm.auto_optim."
            )

    def refuse(self, reason: str) -> NoReturn:
        """Raise `UsageError` for something that the program has done to the model."""
        raise UsageError(f"rank {self.group.global_rank}, at {call_site()}: {reason}")
