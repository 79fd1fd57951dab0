"""Averages gradients by the time `backward()` returns, in the same way on every backend.

A hook on each parameter records that it got a gradient. At the end of the pass the ranks meet in a checked collective,
agree on which parameters any of them used, and average those. A parameter that no rank used keeps `grad=None`.

A bucket may leave earlier, but only after a meeting at which every rank proposed it. So a rank that skips a pass,
raises or dies leaves no transfer unanswered. All meetings are the same call: ranks that are at different points of a
pass learn that, and leave the remaining buckets for the end.
"""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from compmodel.api import all_gather, all_reduce
from compmodel.errors import MismatchError, UsageError
from compmodel.reporting import call_site
from compmodel.runtime.session import Session, active
from compmodel.torch_private import current_graph_task
from compmodel.training.gradients.autograd import after_backward, after_node
from compmodel.training.gradients.buckets import Reducer
from compmodel.training.gradients.checksums import Checksums, digest
from compmodel.training.gradients.join import UnevenInputs
from compmodel.training.gradients.parameters import ParameterState, add_state, state_of
from compmodel.training.gradients.reduction import DENSE, average_gradients, usage_of

# The fields of a meeting. Each is a number of at least 0, or `None` on a rank that has nothing to say.
_PROPOSAL, _USAGE, _CHECKSUMS, _HAS_JOINED = range(4)
_END_OF_PASS = 0
_NOTHING = -(1 << 62)
_SEARCH_EVERY = 64

averagers: "weakref.WeakKeyDictionary[Session, Averager]" = weakref.WeakKeyDictionary()


def averager_of(session: Session) -> "Averager":
    """The one averager of a rank in a job."""
    if session not in averagers:
        averagers[session] = Averager(session)
    return averagers[session]


class Averager:
    """Watches the parameters of all of a rank's models, so that one backward pass is averaged in one order."""

    def __init__(self, session: Session) -> None:
        # Kept, because autograd may run hooks on a thread that knows nothing of this rank.
        self.world, self._model = session.world, session.model
        self.replicas = WeakIdKeyDictionary()
        """The replica of each module."""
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
        if self._graph_task != (graph_task := current_graph_task()):
            self._graph_task, self._is_due = graph_task, True
            after_backward(self._end_pass)
        if state.replica and (reducer := state.replica.reducer) and not self.world.is_closed:
            self._reducers.add(reducer)
            reducer.on_gradient(state, graph_task)
            if self._overlaps and reducer.is_next_ready():
                after_node(lambda: self._launch_ready(reducer))  # The program's own hook may yet change the gradient.

    def _launch_ready(self, reducer: Reducer) -> None:
        while self._overlaps and reducer.is_next_ready():
            self._overlaps = not self._meet([1 + reducer.number, None, None, None])[_PROPOSAL]
            if self._overlaps:
                reducer.launch_next()

    def _end_pass(self) -> None:
        if not self._is_due:  # A nested pass has queued this too.
            return
        self._is_due = False
        if not self.world.is_closed:
            self.average()
        elif (session := active()) and session.world.size > 1:
            # After its job a model is an ordinary one, but in a new job it must not silently go its own way.
            raise UsageError(
                f"at {call_site()}: this model was set up for a job that ended with cm.finalize(). "
                "Call cm.auto_model again, on cm.unwrap(model)."
            )

    def average(self, has_joined: bool = False) -> bool:
        """Average the gradients of a pass. A rank that `has_joined` adds zeros. Returns false if all ranks have."""
        self._model.flush()
        table = self._usage_table(has_joined)
        checksums = digest([taken.values() for taken in self.checksums]) if self.checksums else None
        fields = [_END_OF_PASS, digest(table.tobytes()), checksums, int(has_joined)]
        while (differs := self._meet(fields))[_PROPOSAL]:
            pass
        self._overlaps, self.checksums = True, []
        self.drifts += differs[_CHECKSUMS]
        if has_joined and not differs[_HAS_JOINED]:
            return False
        self.uneven.update(all_gather(has_joined, group=self.world, tag="join") if differs[_HAS_JOINED] else ())
        if differs[_USAGE]:
            all_reduce(table, "max", inplace=True, group=self.world, tag="used parameters")
        self._used = {state for state in self._used if state.is_paused()}
        self.passes += 1
        with torch.no_grad():
            self._reduce(table, has_joined)
        return True

    def _meet(self, fields: Sequence[int | None]) -> list[bool]:
        """For each field, whether it differs between the ranks. The call's size does not grow with the model."""
        cells = [_NOTHING if field is None else sign * field for field in fields for sign in (1, -1)]
        try:
            greatest = all_reduce(np.array(cells, np.int64), "max", group=self.world, tag="backward").tolist()
        except MismatchError:
            self._overlaps = True
            for reducer in self._reducers:
                reducer.restart()
            raise
        return [most > -least for most, least in zip(greatest[::2], greatest[1::2], strict=True)]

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

    def _reduce(self, table: np.ndarray, has_joined: bool) -> None:
        usage, stale, _ = table.tolist()
        states = [self._states[number] for number in np.flatnonzero(table[0]).tolist()]
        used = {state: parameter for state in states if (parameter := state.parameter()) is not None}
        replicas = dict.fromkeys(state.replica for state in used if state.replica)
        for parameter in used.values() if has_joined else ():
            parameter.grad = None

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
        if (pattern := hash(bytes(usage))) != self._searched_for or self.passes % _SEARCH_EVERY == 0:
            for replica in replicas:
                replica.check_parameters()
            self._searched_for = pattern
