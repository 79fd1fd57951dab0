"""Averages gradients by the time `backward()` returns, in the same way on every backend.

A hook on each parameter records that it got a gradient. At the end of the pass the ranks meet in a checked round,
agree on which parameters any of them used, and average those. A parameter that no rank used keeps `grad=None`.

A bucket may leave earlier, but only after a meeting at which every rank proposed it. So a rank that skips a pass,
raises or dies leaves no transfer unanswered. All meetings are the same call: ranks that are at different points of a
pass learn that, and leave the remaining buckets for the end.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from compmodel.api import all_gather, all_reduce
from compmodel.collectives.call import profiled
from compmodel.collectives.group import Group
from compmodel.errors import MismatchError, UsageError
from compmodel.reporting import call_site
from compmodel.runtime import session
from compmodel.torch_private import current_graph_task, is_profiling
from compmodel.training.gradients.autograd import after_backward, after_node
from compmodel.training.gradients.checksums import digest, meet
from compmodel.training.gradients.drift import Drift
from compmodel.training.gradients.ending import Ending
from compmodel.training.gradients.parameters import Watched, nothing
from compmodel.training.gradients.replica import Replica
from compmodel.training.gradients.uneven import UnevenInputs

# What a rank says first at a meeting, unless that is the number of a replica whose next bucket is ready.
_AT_END, _HAS_JOINED = -1, -2

_averagers: dict[Group, "Averager"] = {}


def averager_of(group: Group) -> "Averager":
    """The one averager of a rank in a group."""
    if group not in _averagers:
        live_averagers()  # That drops those of closed groups.
        _averagers[group] = Averager(group)
    return _averagers[group]


def live_averagers() -> list["Averager"]:
    """This rank's. Ranks that are threads share the table."""
    found, own = [], session.current.session
    for group, averager in _averagers.copy().items():
        if group.is_closed:
            _averagers.pop(group, None)
        elif not averager.model.ranks_are_threads or (own and own.world is group):
            found.append(averager)
    return found


class Averager:
    """Watches all of a rank's replicas in one group, so that a pass is averaged in one order."""

    def __init__(self, group: Group) -> None:
        # Kept, because autograd may run hooks on a thread that knows nothing of this rank.
        self.group, self.model = group, group.comm.model
        self.replicas: weakref.WeakValueDictionary[int, Replica] = weakref.WeakValueDictionary()
        self.uneven = UnevenInputs(group)
        self.drift = Drift(group, self.replicas)
        self.ending = Ending(group, self.replicas, self.drift)
        self._numbers = itertools.count()
        self._is_due, self._overlaps = False, True

    def add(self, named: Mapping[str, torch.Tensor]) -> Replica:
        """Average these parameters from now on. All ranks pass theirs in the same order."""
        replica = Replica(self.group, next(self._numbers), named, self._on_gradient)
        self.replicas[replica.number] = replica
        return replica

    def _on_gradient(self, replica: Replica, watched: Watched, parameter: torch.Tensor) -> None:
        """The only Python call that a step makes for each parameter."""
        if watched.pauses or replica.is_paused:
            replica.accumulated.add(watched)
            watched.averaged = nothing
            return
        # By the number of the pass, since one that raised never reached its end.
        if replica.graph_task != current_graph_task():
            self._begin(replica)
        elif watched is replica.awaited:
            # After the node, since the program's own hook may yet change the gradient.
            after_node(functools.partial(self._launch_ready, replica))
        if not replica.reducer.buckets and watched in replica.arrived:
            replica.reducer.may_use_views = False  # A second gradient would be added to a buffer in flight.
        replica.arrived[watched] = None

    def _begin(self, replica: Replica) -> None:
        replica.graph_task, replica.graph_tasks, self._is_due = current_graph_task(), replica.graph_tasks + 1, True
        after_backward(self._end_pass)
        if replica.reducer.launched < replica.reducer.early and not self.group.is_closed:
            after_node(functools.partial(self._launch_ready, replica))

    def _launch_ready(self, replica: Replica) -> None:
        while self._overlaps and replica.is_next_ready():
            self._overlaps = len(self._meet([replica.number])) == 1
            if self._overlaps:
                replica.reducer.launch_next()

    def _end_pass(self) -> None:
        if not self._is_due:  # Another replica, or a nested pass, has queued this too.
            return
        self._is_due = False
        if not self.group.is_closed:
            with profiled("average_gradients") if is_profiling() else contextlib.nullcontext():
                self.average()
        elif (own := session.active()) and own.world.size > 1:
            # After its job a model is an ordinary one, but in a new job it must not silently go its own way.
            raise UsageError(
                f"at {call_site()}: this model was set up for a job that ended with cm.finalize(), or a closed group. "
                "Call cm.auto_model again, on cm.unwrap(model)."
            )

    def average(self, has_joined: bool = False) -> bool:
        """Average the gradients of a pass. A rank that `has_joined` adds zeros. Returns false if all ranks have."""
        self.model.flush()
        replicas, uneven = dict(self.replicas.items()), self.uneven
        reports = {n: replica.report(False) for n, replica in replicas.items() if not has_joined and replica.has_news()}
        status = [_HAS_JOINED if has_joined else _AT_END, digest(reports), *self.drift.evidence()]
        statuses = self._meet(status)
        while any(other[0] >= 0 for other in statuses):
            statuses = self._meet(status)
        self._overlaps, places = True, {other[0] for other in statuses}
        if places == {_HAS_JOINED}:
            return False
        uneven.update(all_gather(has_joined, group=self.group, tag="join") if _HAS_JOINED in places else ())
        if any(other[1] != status[1] for other in statuses):
            reports = self._merge(replicas, list(reports), has_joined)
        self.drift.weigh([] if uneven.joined else [other[2:] for other in statuses], reports)
        with torch.no_grad():
            for number, report in reports.items():
                replica = replicas[number]
                first = next(iter(replica.arrived), replica.watched[-1])
                uneven.record(replica.average(report, uneven.src, uneven.factor, has_joined))
                self.ending.after_pass(replica, first)
        for number, report in reports.items():
            replicas[number].check(report)
        if not uneven.joined:
            self.drift.after_pass()
        return True

    def _merge(self, replicas: dict[int, Replica], used: list[int], has_joined: bool) -> dict[int, bytes]:
        """The maximum of the ranks' reports. A model that one rank has freed is garbage on the others."""
        options: Any = {"group": self.group, "tag": "used parameters"}
        uses, holdings = zip(*all_gather((used, list(replicas)), **options), strict=True)
        held = set(replicas).intersection(*holdings)
        for number in replicas.keys() - held:
            replicas[number].give_up_pass()
            replicas[number].accumulated.clear()
        numbers = sorted(held & set().union(*uses))
        tables = [np.frombuffer(replicas[number].report(has_joined), np.uint8) for number in numbers]
        return dict(zip(numbers, map(bytes, all_reduce(tables, "max", **options)), strict=True))

    def catch_up(self) -> None:
        """All ranks have joined. Those that did so early have taken fewer steps, which is no drift."""
        self.uneven.catch_up()
        self.drift.steps = 0

    def _meet(self, status: list[int]) -> list[list[int]]:
        try:
            return meet(self.group, "backward", status)
        except MismatchError:
            self._overlaps = True
            for replica in list(self.replicas.values()):
                replica.give_up_pass()
            raise
