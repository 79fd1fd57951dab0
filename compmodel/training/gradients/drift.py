"""Finds replicas that have drifted apart, or are about to.

A step leaves evidence, which travels with the next backward pass: a digest of its settings, and checksums of some
parameters. Only if the ranks' evidence differs are the parameters compared, so the usual step does not communicate.
"""

import collections
import numbers
import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch.optim import Optimizer

from compmodel.api import all_gather
from compmodel.collectives.dtensors import local
from compmodel.collectives.group import Group
from compmodel.errors import MismatchError
from compmodel.reporting import call_site, name_ranks
from compmodel.torch_private import version
from compmodel.training.gradients.checksums import Checksums, digest, find_difference
from compmodel.training.gradients.parameters import Watched, nothing
from compmodel.training.gradients.replica import Replica
from compmodel.training.modules import is_dense

# All parameters are checked after passes 1, 2, 4 and so on, and then at this interval. Otherwise a piece of one is.
_AUDIT_EVERY, _PIECE_ELEMENTS = 256, 4096
# Parameters are checked in a step, since during a pass they may differ on purpose, as under SAM. After this many
# passes with no step, they are checked in the passes.
_PATIENCE = 64
_REMEMBERED = 1024
_is_cpu = operator.attrgetter("is_cpu")

_UNAVERAGED = (
    "Only a backward() outside cm.no_sync averages gradients. If you set or change .grad yourself, give it the same "
    'value on every rank, as cm.all_reduce(gradient, "mean") does.'
)
DRIFTED = (
    "Every rank must take the same steps with the same settings, and make the same changes to the weights. "
    "cm.broadcast_parameters and cm.broadcast_optimizer_state make the ranks equal again."
)


class Drift:
    """The evidence of one rank in one group. All that it concludes, every rank does."""

    def __init__(self, group: Group, replicas: Mapping[int, Replica]) -> None:
        self.steps = 0
        """A digest of the steps since the last pass, or 0 for none."""
        self.interval = 1
        """The passes between two checksums. It grows if rounding errors make them differ."""
        self.has_rounded = self.has_raised = False
        self.differing: set[int] = set()
        """The replicas whose hooks let the ranks differ."""
        self._group, self._replicas = group, replicas
        self._passes, self._idle, self._patience = 0, 0, 1
        self._spans: dict[int, list[int]] = {}
        """For each replica: its first and its latest pass, and the period of its latest audit."""
        self._probed_at = 0
        self._probes: collections.deque[tuple[int, Checksums]] = collections.deque()
        self._heard: dict[int, int] = {}
        """The digests that ranks have given, by key. From a GPU they come in different passes."""
        self._is_suspect = self._has_cause = False

    def evidence(self) -> list[int]:
        """For the meeting at the end of a pass: the steps, and then pairs of a key and a digest."""
        if not self.steps and self._idle >= self._patience:
            self._probe_parameters()
        found = [self.steps]
        while self._probes and self._probes[0][1].has_arrived():
            key, checksums = self._probes.popleft()
            found += key, digest(checksums.values())
        return found

    def weigh(self, evidence: Sequence[Sequence[int]], replicas: Iterable[int]) -> None:
        """Take the ranks' evidence, which is none if a rank has joined, and the replicas that their pass has used."""
        self._passes, self.steps, self.has_raised = self._passes + 1, 0, False
        for number in replicas:
            self._spans.setdefault(number, [self._passes, 0, 0])[1] = self._passes
        steps = {row[0] for row in evidence}
        self._idle, self._patience = (0, _PATIENCE) if any(steps) else (self._idle + 1, self._patience)
        self._has_cause |= len(steps) > 1
        for row in evidence:
            for key, value in zip(row[1::2], row[2::2], strict=True):
                self._is_suspect |= self._heard.setdefault(key, value) != value
        while len(self._heard) > _REMEMBERED:
            del self._heard[next(iter(self._heard))]

    def after_pass(self) -> None:
        """Raise if the replicas are apart, and no optimizer will say so."""
        if self._idle > self._patience:
            self._compare_parameters("backward()")

    def before_step(self, optimizer: Optimizer, watched: list[Watched], gradients: list[Any]) -> None:
        """Raise unless the replicas are equal, and a step with these gradients will keep them so."""
        self._compare_parameters("optimizer.step()")
        if self.differing:
            is_checked = [record.replica not in self.differing for record in watched]
            if not any(is_checked):
                return
            watched, gradients = list(compress(watched, is_checked)), list(compress(gradients, is_checked))
        unaveraged, changed, dropped, deferred = list[Watched](), list[Watched](), 0, 0
        for record, gradient in zip(watched, gradients, strict=True):
            if gradient is None:
                dropped += record.averaged is not nothing and record.index + 1
                record.averaged = nothing
            elif record.averaged() is not gradient:
                unaveraged.append(record)
            elif version(gradient) != record.averaged_version:  # type: ignore[arg-type]
                changed.append(record)
        if suspects := unaveraged or changed:
            deferred = self._check_gradients(watched, gradients, suspects[0], by_norm=not unaveraged) * len(suspects)
        settings = [_numbers_in(group) for group in optimizer.param_groups]
        self.steps = digest((self.steps, settings, dropped, deferred)) or 1
        self._probe_parameters()

    def _check_gradients(self, watched: list[Watched], gradients: list[Any], suspect: Watched, by_norm: bool) -> bool:
        """Compare them now, or else leave evidence and return true."""
        present = [gradient for gradient in gradients if gradient is not None]
        has_hook = any(self._replicas[number].reducer.hook for number in {record.replica for record in watched})
        # Clipping changes them in every step, and to read them would wait for a GPU. A hook may mean them to differ.
        if is_deferred := has_hook or (by_norm and not all(map(_is_cpu, present))):
            if present[0].device.type in ("cpu", "cuda") and self._may_probe():
                key = digest((self._passes, self.steps, suspect.replica, suspect.index, len(present)))
                self._probes.append((key, Checksums(_local(present), by_norm=True)))
        else:
            self._compare(watched, gradients, "optimizer.step()", suspect, _UNAVERAGED, by_norm=by_norm)
        for record, gradient in zip(watched, gradients, strict=True):
            if gradient is not None:
                record.averaged, record.averaged_version = weakref.ref(gradient), version(gradient)
        return is_deferred

    def _may_probe(self) -> bool:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return self._passes % self.interval == 0 and not is_capturing

    def _probe_parameters(self) -> None:
        if self._probed_at == self._passes or not self._may_probe():
            return
        since, self._probed_at = self._probed_at, self._passes
        for number, span in list(self._spans.items()):
            if (replica := self._replicas.get(number)) is None or number in self.differing:
                del self._spans[number]
            elif span[1] > since and replica.watched:
                age = self._passes - span[0] + 1
                period = min(age, _AUDIT_EVERY).bit_length() + age // _AUDIT_EVERY
                if is_audit := period != span[2]:
                    span[2], tensors = period, list(learning(replica.watched).values())
                else:
                    turn, index = divmod(age, len(replica.watched))
                    tensors = [_piece(t, turn) for t in learning([replica.watched[index]]).values() if t.is_cpu]
                if tensors:
                    self._probes.append((digest((self._passes, number, is_audit)), Checksums(tensors)))

    def _compare_parameters(self, place: str) -> None:
        if not (self._is_suspect or self._has_cause):
            return
        is_exact, self._is_suspect, self._has_cause = self._has_cause, False, False
        recent = [number for number, span in self._spans.items() if span[1] > self._passes - _AUDIT_EVERY]
        replicas = [replica for number in recent if (replica := self._replicas.get(number))]
        totals = {replica.number: int(replica.reducer.hook_total) for replica in replicas if replica.reducer.hook}
        everyone = self._checked(
            lambda: all_gather(totals, group=self._group, tag=place), place, "the weights", DRIFTED
        )
        self.differing |= {number for theirs in everyone for number in totals if theirs.get(number) != totals[number]}
        watched = [record for replica in replicas if replica.number not in self.differing for record in replica.watched]
        tensors = learning(watched)
        if self._compare(list(tensors), list(tensors.values()), place, None, DRIFTED, is_exact=is_exact):
            self.interval = min(2 * self.interval, _AUDIT_EVERY)

    def _compare(
        self, watched: list[Watched], tensors: list[Any], place: str, suspect: Watched | None, remedy: str, **how: bool
    ) -> bool:
        """Raise if the gradients, given a `suspect`, or else the parameters differ. Says if only by rounding."""
        keys, tensors = [record.replica << 32 | record.index for record in watched], _local(tensors)
        subject = "the gradient of " if suspect else ""
        name = subject + (suspect.name if suspect else "the weights")
        found = self._checked(lambda: find_difference(keys, tensors, self._group, place, **how), place, name, remedy)
        if found and found[1]:
            key, ranks = found
            name = watched[keys.index(key)].name if key in keys else "another rank's parameter"
            self.has_raised = True
            raise MismatchError(
                f"{self._where(place)}: {subject}{name} differs on {name_ranks(ranks)}. {remedy}", ranks=ranks
            )
        self.has_rounded |= bool(found)
        return bool(found)

    def _checked(self, collective: Any, place: str, subject: str, remedy: str) -> Any:
        try:
            return collective()
        except MismatchError as error:
            self.has_raised = True
            raise MismatchError(
                f"{self._where(place)}: {subject} may differ between the ranks, and not all of them came to "
                f"compare. {remedy}\n{error}",
                ranks=error.ranks,
            ) from None

    def _where(self, place: str) -> str:
        return f"rank {self._group.global_rank}, in {place} at {call_site()}"


def learning(watched: Iterable[Watched], parameters: Mapping[str, Any] | None = None) -> dict[Watched, torch.Tensor]:
    """This rank's part of the parameters that learn, or have learned. They may be given by name."""
    found = {w: w.parameter() if parameters is None else parameters.get(w.name) for w in watched}
    chosen = {w: local(p) for w, p in found.items() if p is not None and (p.requires_grad or w.averaged_version >= 0)}
    return {record: tensor for record, tensor in chosen.items() if is_dense(tensor) and not tensor.is_meta}


def _local(tensors: list[Any]) -> list[Any]:
    return [tensor if type(tensor) is torch.Tensor else local(tensor) for tensor in tensors]


def _piece(tensor: torch.Tensor, turn: int) -> torch.Tensor:
    if tensor.numel() <= _PIECE_ELEMENTS:
        return tensor
    rows = max(_PIECE_ELEMENTS * len(tensor) // tensor.numel(), 1)
    start = turn * rows % len(tensor)
    piece = tensor.detach()[start : start + rows]
    return piece if len(piece) > 1 else _piece(piece[0], turn)


def _numbers_in(settings: Any) -> list[Any]:
    """Of a group of parameters, those settings that can be read at no cost, and are the same in every process."""
    found: list[Any] = []
    for value in [v for k, v in settings.items() if k != "params"] if isinstance(settings, dict) else settings:
        if value is None or type(value) in (float, int, bool):
            found.append(value)
        elif isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.is_cpu and not value.ndim):
            found.append(float(value.detach() if isinstance(value, torch.Tensor) else value))
        elif isinstance(value, tuple | list) and len(value) < 8:
            found.append(_numbers_in(value))
    return found
