"""Averages gradients by the time `backward()` returns, in the same way on every backend.

A hook on each parameter records that it got a gradient. At the end of the pass the ranks meet in a checked collective,
agree on which parameters any of them used, and average those. A parameter that no rank used keeps `grad=None`.

A bucket may leave earlier, but only after a meeting at which every rank proposed it. So a rank that skips a pass,
raises or dies leaves no transfer unanswered. All meetings are the same call: ranks that are at different points of a
pass learn that, and leave the remaining buckets for the end.
"""

import contextlib
import itertools
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from compmodel import torch_private
from compmodel.api import all_gather, all_reduce
from compmodel.collectives.call import profiled
from compmodel.collectives.dtensors import is_dtensor
from compmodel.collectives.group import Group
from compmodel.errors import MismatchError, UsageError
from compmodel.reporting import call_site
from compmodel.runtime.session import active, current
from compmodel.training.gradients.autograd import after_backward, after_node
from compmodel.training.gradients.buckets import Reducer
from compmodel.training.gradients.checksums import Checksums, digest
from compmodel.training.gradients.join import UnevenInputs
from compmodel.training.gradients.parameters import ParameterState, add_state, state_of
from compmodel.training.gradients.reduction import DENSE, SMALL_BYTES, average_gradients, usage_of

_NO_GRADIENTS = torch.empty(0, dtype=torch.float32, device="cpu")
_SEARCH_EVERY = 64


class _Status(NamedTuple):
    """What a rank says at a meeting. Its size does not grow with the model."""

    proposal: int | None
    """The reducer whose next bucket is ready, or `None` at the end of the pass."""
    usage: int | None = None
    """A digest of the usage table."""
    checksums: int | None = None
    """A digest of the parameters, if a step has taken their checksums."""
    has_joined: bool = False


_averagers: dict[Group, "Averager"] = {}


def averager_of(group: Group) -> "Averager":
    """The one averager of a rank in a group."""
    if group not in _averagers:
        live_averagers()  # That drops those of closed groups.
        _averagers[group] = Averager(group)
    return _averagers[group]


def live_averagers() -> list["Averager"]:
    """This rank's. Ranks that are threads share the table."""
    found, session = [], current.session
    for group, averager in _averagers.copy().items():
        if group.is_closed:
            _averagers.pop(group, None)
        elif not averager.model.ranks_are_threads or (session and session.world is group):
            found.append(averager)
    return found


class Averager:
    """Watches the parameters of all of a rank's models in one group, so that a pass is averaged in one order."""

    def __init__(self, group: Group) -> None:
        # Kept, because autograd may run hooks on a thread that knows nothing of this rank.
        self.world, self.model = group, group.comm.model
        self.replicas = WeakIdKeyDictionary()
        """The replica of each module."""
        self.checked = WeakIdKeyDictionary()
        """What has been checked for each optimizer."""
        self.process_group: Any = None
        """The one that has been made for the buckets of its DDPs."""
        self.uneven = UnevenInputs(self.world)
        self.passes = 0
        """How many backward passes have been averaged."""
        self.reducer_numbers = itertools.count()
        self.count = 0
        """How many parameters have been watched."""
        self.checksums: list[Checksums] = []
        """Of parameters, for the next meeting to compare."""
        self.drifts = 0
        """How often those have differed between the ranks."""
        self._states: weakref.WeakValueDictionary[int, ParameterState] = weakref.WeakValueDictionary()
        self._used: set[ParameterState] = set()
        self._reducers: set[Reducer] = set()
        """Those that have had a gradient since the last pass that was averaged."""
        self._graph_task = -1
        self._is_due = False
        self._overlaps = True
        self._searched_for = 0

    def watch(self, parameter: torch.Tensor, name: str) -> ParameterState:
        """The state of a parameter, which is averaged from now on. All ranks pass theirs in the same order."""
        if (state := self.state_of(parameter)) is None:
            state = self._states[self.count] = add_state(parameter, self, self.count, name)
            self.count += 1
        return state

    def state_of(self, parameter: torch.Tensor) -> ParameterState | None:
        """The state of a parameter that `watch` has had."""
        state = state_of(parameter)
        return state if state is not None and state.averager is self else None

    def on_gradient(self, state: ParameterState) -> None:
        """A gradient has arrived. This runs for every parameter in every step."""
        self._used.add(state)
        if state.is_paused():
            return
        # By the number of the pass, since one that raised never reached its end.
        if self._graph_task != (graph_task := torch_private.current_graph_task()):
            self._graph_task, self._is_due = graph_task, True
            after_backward(self._end_pass)
        if state.replica and (reducer := state.replica.reducer) and not self.world.is_closed:
            self._reducers.add(reducer)
            reducer.on_gradient(state, graph_task)
            if self._overlaps and reducer.is_next_ready():
                after_node(lambda: self._launch_ready(reducer))  # The program's own hook may yet change the gradient.

    def _launch_ready(self, reducer: Reducer) -> None:
        while self._overlaps and reducer.is_next_ready():
            self._overlaps = len(self._meet(_Status(reducer.number))) == 1
            if self._overlaps:
                reducer.launch_next()

    def _end_pass(self) -> None:
        if not self._is_due:  # A nested pass has queued this too.
            return
        self._is_due = False
        if not self.world.is_closed:
            with profiled("average_gradients") if torch_private.is_profiling() else contextlib.nullcontext():
                self.average()
        elif (session := active()) and session.world.size > 1:
            # After its job a model is an ordinary one, but in a new job it must not silently go its own way.
            raise UsageError(
                f"at {call_site()}: this model was set up for a job that ended with cm.finalize(), or a closed group. "
                "Call cm.auto_model again, on cm.unwrap(model)."
            )

    def average(self, has_joined: bool = False) -> bool:
        """Average the gradients of a pass. A rank that `has_joined` adds zeros. Returns false if all ranks have."""
        self.model.flush()
        table = self._usage_table(has_joined)
        used = self._used_parameters(table)
        small = self._small_gradients(used)
        checksums = digest([taken.values() for taken in self.checksums]) if self.checksums else None
        status = _Status(None, digest(table.tobytes()), checksums, has_joined)
        with torch.no_grad():
            flat = torch_private.flatten(small) if small else _NO_GRADIENTS
            means = self._meet(status, flat)
            while any(other.proposal is not None for other in means):
                means = self._meet(status, flat)
            self._overlaps, self.checksums = True, []
            self.drifts += len({other.checksums for other in means} - {None}) > 1
            if all(other.has_joined for other in means):
                return False
            is_uneven = any(other.has_joined for other in means)
            self.uneven.update(all_gather(has_joined, group=self.world, tag="join") if is_uneven else ())
            if any(other.usage != status.usage for other in means):
                all_reduce(table, "max", inplace=True, group=self.world, tag="used parameters")
                used = self._used_parameters(table)
            self._used = {state for state in self._used if state.is_paused()}
            self.passes += 1
            for parameter in used.values() if has_joined else ():
                parameter.grad = None
            if small and len(means) == 1:
                torch_private.copy_each(small, torch_private.unflatten(means[status], small))
            else:
                self._reduce(used, table)
            self._complete(used, table)
        return True

    def _meet(self, status: _Status, gradients: torch.Tensor = _NO_GRADIENTS) -> dict[_Status, torch.Tensor]:
        """Each status that some rank has, with the mean of those ranks' gradients. It is quickest if all have one."""
        own: dict[Any, torch.Tensor] = {tuple(status): gradients}
        try:
            means = all_reduce(own, "mean", missing="skip", group=self.world, tag="backward")
        except MismatchError:
            self._overlaps = True
            for reducer in self._reducers:
                reducer.restart()
            raise
        return {_Status(*key): mean for key, mean in means.items()}

    def _used_parameters(self, table: np.ndarray) -> dict[ParameterState, torch.Tensor]:
        states = [self._states[number] for number in np.flatnonzero(table[0]).tolist()]
        return {state: parameter for state in states if (parameter := state.parameter()) is not None}

    def _small_gradients(self, used: dict[ParameterState, torch.Tensor]) -> list[torch.Tensor]:
        """All the gradients, if they are few and plain enough to travel with the meeting, which saves a call."""
        gradients: list[Any] = [parameter.grad for parameter in used.values()]
        if any(state.wire_dtype or (state.replica and state.replica.reducer) for state in used):
            return []
        kinds = {
            (gradient.dtype, gradient.is_cpu and not (gradient.is_sparse or is_dtensor(gradient)))
            for gradient in gradients
        }
        is_plain = len(kinds) == 1 and kinds.pop()[1]
        return gradients if is_plain and sum([gradient.nbytes for gradient in gradients]) <= SMALL_BYTES else []

    def _usage_table(self, has_joined: bool) -> np.ndarray:
        """For each parameter: how this rank has used it, and the two flags of `Bucket.report`."""
        usage, stale, in_flight = (bytearray(self.count) for _ in range(3))
        for state in () if has_joined else self._used:
            if not state.is_paused() and (parameter := state.parameter()) is not None:
                usage[state.number] = usage_of(parameter)
        for reducer in self._reducers:
            for bucket in reducer.buckets[: reducer.launched]:
                bucket.report(stale, in_flight)
        return np.frombuffer(usage + stale + in_flight, np.int8).reshape(3, self.count)

    def _reduce(self, used: dict[ParameterState, torch.Tensor], table: np.ndarray) -> None:
        usage, stale, _ = table.tolist()
        bucketed: dict[Reducer, dict[ParameterState, torch.Tensor]] = {reducer: {} for reducer in self._reducers}
        unbucketed: dict[torch.dtype | None, list[tuple[torch.Tensor, int]]] = {}
        for state, parameter in used.items():
            reducer = state.replica and state.replica.reducer
            if reducer and usage[state.number] == DENSE and not stale[state.number]:
                bucketed.setdefault(reducer, {})[state] = parameter
            else:
                unbucketed.setdefault(state.wire_dtype, []).append((parameter, usage[state.number]))
        for reducer in sorted(bucketed, key=lambda reducer: reducer.number):
            reducer.launch_rest(bucketed[reducer], self.uneven.src)
            reducer.finish(bucketed[reducer])
        self._reducers = set()
        for wire_dtype, parameters in unbucketed.items():
            average_gradients(parameters, self.world, wire_dtype)

    def _complete(self, used: dict[ParameterState, torch.Tensor], table: np.ndarray) -> None:
        replicas = dict.fromkeys(state.replica for state in used if state.replica)
        for replica in replicas:
            replica.broadcast_buffers(self.uneven.src)
        self.uneven.record(used)
        for state, parameter in used.items():
            state.mark_averaged(parameter.grad)  # type: ignore[arg-type]

        # A stale gradient is averaged again, unless some rank's own has been overwritten by the first attempt.
        if lost := np.flatnonzero(table.all(0)).tolist():
            raise UsageError(
                f"rank {self.world.global_rank}, at {call_site()}: the gradient of "
                f"{self._states[lost[0]].name} changed while it was being averaged. "
                "Leave gradient_as_bucket_view=True out of cm.auto_model."
            )
        # A search costs too much for every step. A parameter that was replaced shows as a change in what is used.
        if (pattern := hash(table[0].tobytes())) != self._searched_for or self.passes % _SEARCH_EVERY == 0:
            for replica in replicas:
                replica.check_parameters()
            self._searched_for = pattern
