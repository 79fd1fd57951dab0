"""The last check of a run, for drift that no later step could find. A rank that leaves waits for no other."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from compmodel.collectives.group import Group
from compmodel.errors import MismatchError
from compmodel.reporting import name_ranks
from compmodel.torch_private import version
from compmodel.training.gradients.checksums import Checksums, digest
from compmodel.training.gradients.drift import DRIFTED, Drift, learning
from compmodel.training.gradients.parameters import Watched
from compmodel.training.gradients.replica import Replica

# A rank's last word is short. It covers this many replicas, the latest, each with this many sums of norms.
_REPLICAS, _NORMS = 8, 8
_SAMPLE_ELEMENTS = 256
_ROUNDING = 1e-4


class _Mark:
    """A replica's parameters after their latest step or pass. It shows what the program has done to them since."""

    def __init__(self, replica: Replica, first: Watched, is_stepped: bool) -> None:
        self.first, self.is_stepped = first, is_stepped
        self.writes = _count_writes([watched.parameter() for watched in replica.watched])
        # An average of the weights is often put in through `data`, which only the values show.
        self.sample = _sample(learning([first]).get(first)) if is_stepped else None


def _count_writes(parameters: Iterable[Any]) -> int:
    return sum(map(version, [parameter for parameter in parameters if parameter is not None]))


def _sample(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    sample = tensor.detach()
    while sample.numel() > _SAMPLE_ELEMENTS:
        sample = sample[0] if sample.ndim > 1 else sample[:_SAMPLE_ELEMENTS]
    return sample.clone()


class Ending:
    """Sums up each replica as training left it. What the program then does to its weights is no drift."""

    def __init__(self, group: Group, replicas: Mapping[int, Replica], drift: Drift) -> None:
        self._group, self._replicas, self._drift, self._pid = group, replicas, drift, os.getpid()
        self._marks: dict[int, _Mark] = {}
        self._summaries: dict[int, Any] = {}

    def after_pass(self, replica: Replica, first: Watched) -> None:
        """`first` is the parameter whose gradient came first."""
        if not ((mark := self._marks.get(replica.number)) and mark.is_stepped):
            self._marks[replica.number] = _Mark(replica, first, is_stepped=False)

    def after_step(self, number: int) -> None:
        """An optimizer has stepped parameters of this replica."""
        if (mark := self._marks.get(number)) and (replica := self._replicas.get(number)):
            self._marks[number] = _Mark(replica, mark.first, is_stepped=True)

    def forget(self, number: int) -> None:
        """The replica's parameters have been given to another."""
        self._marks.pop(number, None)

    def sum_up(self, replica: Replica, parameters: Mapping[str, torch.Tensor] | None = None) -> None:
        """Before the job ends, or before the replica's `parameters` are freed."""
        mark = self._marks.pop(replica.number, None)
        if mark is None or self._group.is_closed or os.getpid() != self._pid or replica.number in self._drift.differing:
            return
        tensors = learning(replica.watched, parameters)
        now = (w.parameter() if parameters is None else parameters.get(w.name) for w in replica.watched)
        # With no optimizer the program makes the updates itself, so ranks that made equally many are compared.
        edits: int | None = _count_writes(now) - mark.writes
        if mark.is_stepped:
            sample, then = _sample(tensors.get(mark.first)), mark.sample
            is_same = sample is None or then is None or Checksums([sample]).values() == Checksums([then]).values()
            edits = 0 if is_same and not edits else None
        layout = [(record.index, str(tensor.dtype), tuple(tensor.shape)) for record, tensor in tensors.items()]
        norms, values = Checksums(list(tensors.values()), by_norm=True).values(), Checksums(list(tensors.values()))
        self._summaries[replica.number] = [
            digest((replica.number, layout, int(replica.reducer.hook_total))),
            edits,
            digest(values.values()),
            [float(f"{math.fsum(norms[start::_NORMS]):.7g}") for start in range(_NORMS)],
        ]
        if len(self._summaries) > _REPLICAS:
            del self._summaries[min(self._summaries)]

    def check(self) -> None:
        """As this rank leaves the job: raise if one that has left before it had other weights."""
        for replica in list(self._replicas.values()):
            self.sum_up(replica)
        summaries, self._summaries = self._summaries, {}
        if not summaries or self._drift.has_raised:
            return
        own = {key: rest for key, *rest in summaries.values()}
        words = self._group.part(json.dumps([self._drift.steps, list(summaries.values())], separators=(",", ":")))
        apart = []
        for rank, word in sorted(words.items()):
            steps, theirs = json.loads(word)
            if any(self._differ(own[key], rest, steps != self._drift.steps) for key, *rest in theirs if key in own):
                apart.append(rank)
        if apart:
            raise MismatchError(
                f"rank {self._group.global_rank}, at the end of the job: training has left other weights on "
                f"{name_ranks(apart)}. {DRIFTED}",
                ranks=apart,
            )

    def _differ(self, mine: list[Any], theirs: list[Any], has_cause: bool) -> bool:
        (edits, checksum, norms), (their_edits, their_checksum, their_norms) = mine, theirs
        if checksum == their_checksum or not (has_cause or (edits is not None and edits == their_edits)):
            return False
        # Ranks that have never differed by a rounding error have no reason to now.
        pairs = zip(norms, their_norms, strict=True)
        return has_cause or not self._drift.has_rounded or any(abs(a - b) > _ROUNDING * a for a, b in pairs)
