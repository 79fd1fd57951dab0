"""The record of one call, and the agreement that opens every exchange.

Whatever a rank is about to do, even refuse, its first round is the same. So ranks that disagree find out before
any of them has done something that the others do not expect, and they can go on afterwards.
"""

import contextlib
import functools
import json
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from compmodel.collectives.diagnostics import Report, error_from, error_from_values, where_lines_parted
from compmodel.collectives.signature import Signature, digest, sign
from compmodel.errors import CollectiveTimeout, DeadlockError, MismatchError, PeerError, UnsupportedValueError
from compmodel.model import ComputationModel
from compmodel.transport.backend.link import BackendLink
from compmodel.transport.connect import Transport, connect
from compmodel.transport.health.activity import Line, WaitReport
from compmodel.transport.health.monitor import PeerMonitor
from compmodel.transport.health.reports import RankReport
from compmodel.transport.path import DataPath, Round
from compmodel.tree.pairing import Disagreement
from compmodel.wire.encode.encoder import Encoder
from compmodel.wire.encode.refusals import too_deep
from compmodel.wire.messages import Message

_REFUSING, _REPORTING = digest("refusing"), digest("reporting")
LOSSES = (PeerError, CollectiveTimeout)
# Waits are passed on in milliseconds. Ranks leave a round that far apart even when none is late.
_NOISE_MS, _MOST_MS = 1, 2**31 - 1
# The ranks of a deadlock learn of it at slightly different times. None moves on before all have.
_DEADLOCK_SECONDS = 0.7


class Communicator:
    """A member's side of a group. The members meet at their first call."""

    transport: Transport
    round: Round
    encoder: Encoder
    direct_type: str | None
    """The type of device whose tensors have a path of their own."""

    def __init__(self, model: ComputationModel, monitor: PeerMonitor) -> None:
        self.model, self.monitor, self.rank = model, monitor, monitor.rank
        self.ranks, self.size = monitor.ranks, len(monitor.ranks)
        self.link = BackendLink(model, self.monitor)
        self.sign = functools.lru_cache(256, typed=True)(functools.partial(sign, self.ranks))
        self.activity, self.history = monitor.reporter.activity, monitor.history
        self.is_connected = self.shares_memory = False
        self.call_count = 0
        self.last_wait = 0
        """How long this rank waited in its last round. The next round tells it whether others waited longer."""

    @property
    def name(self) -> str:
        """The same on all members, and on no other group."""
        return self.monitor.name

    def close(self, traceback: str | None) -> None:
        """Leave the group, and release its transport."""
        self.monitor.close(traceback)
        self.link.close()
        if self.is_connected and self.transport.shm:
            self.transport.shm.close()

    def connect(self, call: "Call") -> None:
        """Meet the other ranks, within the timeout of `call`."""
        self.use(connect(self.link, call))

    def use(self, transport: Transport) -> None:
        """Make all calls over `transport`."""
        self.transport, self.encoder, self.is_connected = transport, Encoder(transport.part_bytes), True
        self.round, self.shares_memory = transport.round, transport.round is transport.shm
        self.direct_type = path.device.type if (path := transport.device) and path.device else None

    def add_to(self, report: RankReport) -> None:
        """For the search for deadlocks."""
        report.issued[self.name] = self.call_count

    def own_device(self, device_type: str) -> torch.device:
        """This rank's own device of a type."""
        own = self.model.device
        return own if own.type == device_type else torch.device(device_type)


class Call:
    """One call on one rank. It is made by the group, and passed down to the transport."""

    signature: Signature
    line: Line
    number = 0
    """Its place among the group's collectives."""
    seen_at: float | None = None
    device: torch.device | None = None
    """Where received tensors are to land."""
    out: torch.Tensor | None = None
    """The tensor that is to take a received one of its dtype and size."""
    is_async = False
    exchange: Any = None
    """In place of its operation's."""
    bad_argument: Exception | None = None
    """Why this rank will take part only to refuse."""
    verdict: Exception | None = None
    """The error that the ranks have agreed on. Any other that ends the exchange leaves them out of step."""

    def __init__(self, group: Any, comm: Communicator, timeout: float) -> None:
        self.group, self.comm, self.timeout = group, comm, timeout

    def report(self) -> WaitReport:
        """What other ranks are told of it."""
        comm, timeout = self.comm, None if self.timeout == self.group.timeout else self.timeout
        return WaitReport(
            self.line.name, self.signature.text, self.line.site, comm.name, self.number, list(comm.ranks), timeout
        )

    def deadlock(self, error: DeadlockError) -> None:
        """From any thread: end the call, and the group with it."""
        self.group.abandon(error)

    def agree(self, payload: bytes, root: int | None = None) -> Sequence[Message]:
        """A round of the call. Returns the payloads as `Round.agree` does, or raises on every rank."""
        over = self.comm.round
        payloads = over.agree(self, self.signature.key, payload, root)
        self.line.nbytes += len(payload)
        if over.waited or over.longest_wait:
            self._count_waits(over)
        if payloads is None:
            self._raise_if_calls_differ()
            raise PeerError("the ranks are in different stages of one call. Was one of them interrupted in it?")
        return payloads

    def agree_on_layout(self, key: bytes, payload: bytes, root: int | None = None) -> Sequence[Message] | None:
        """As `agree`, with a `key` that also covers the layout of the value. `None` if only the layouts differ."""
        over = self.comm.round
        payloads = over.agree(self, key, payload, root)
        self.line.nbytes += len(payload)
        if over.waited or over.longest_wait:
            self._count_waits(over)
        if payloads is None:
            self._raise_if_calls_differ()
        return payloads

    def refuse(self, error: Exception) -> NoReturn:
        """Take part in the round that the others are in, only to tell them that this rank cannot go on."""
        if error is self.verdict:  # They know.
            raise error
        error = too_deep() if isinstance(error, RecursionError) else error
        self.comm.round.agree(self, _REFUSING, b"", None)
        if isinstance(error, UnsupportedValueError):
            reports = self._reports(unsendable=str(error))
            self._raise(error_from(reports, self.number) or error, reports)
        self._raise(ValueError(f"{self.describe()}: {error}"), self._reports(bad_argument=str(error) or repr(error)))

    def disagree(self, disagreement: Disagreement) -> NoReturn:
        """Raise for values that every rank has seen not to fit together."""
        self.comm.round.agree(self, _REFUSING, b"", None)
        reports, number = self._reports(), self.number
        self._raise(error_from(reports, number) or error_from_values(reports, number, disagreement), reports)

    def describe(self) -> str:
        """The start of an error that only this rank raises."""
        return f"rank {self.comm.ranks[self.comm.rank]}, in {self.signature.text} at {self.line.site}"

    def direct_path(self) -> DataPath | None:
        """The path for device tensors, unless some rank is in an async call. All ranks ask together.

        Device work that is not issued in program order can deadlock against DDP's, so async calls go by the host.
        """
        if any(self.agree(b"!" if self.is_async else b"")) or not (path := self.comm.transport.device):
            return None
        path.device = self.comm.model.direct_device  # The program may have selected another since the ranks met.
        return path

    def _count_waits(self, over: Round) -> None:
        """The first rank to arrive waits longest. So a rank was late by as much as it waited less than that one."""
        comm = self.comm
        comm.activity.delay += lateness(over.longest_wait, comm.last_wait)
        self.line.waited += over.waited
        over.longest_wait = comm.last_wait = min(round(over.waited * 1000), _MOST_MS)
        over.waited = 0.0

    def _raise_if_calls_differ(self) -> None:
        reports = self._reports()
        if error := error_from(reports, self.number):
            self._raise(error, reports)

    def _raise(self, verdict: Exception, reports: dict[int, Report]) -> NoReturn:
        if isinstance(verdict, MismatchError) and not any(report.bad_argument for report in reports.values()):
            sites: dict[str, int] = {}
            mine = [sites.setdefault(line.site, len(sites)) for line in self.comm.history], list(sites)
            histories = {rank: [names[n] for n in places] for rank, (places, names) in self._gather(mine).items()}
            verdict = MismatchError(f"{verdict}{where_lines_parted(histories, self.number)}", ranks=verdict.ranks)
        self.comm.history.clear()  # The ranks start afresh from here.
        self.verdict = verdict
        raise verdict from None

    def _reports(self, **failure: str) -> dict[int, Report]:
        mine = Report(self.signature.text, self.signature.key.hex(), self.line.site, **failure)
        return {rank: Report(*fields) for rank, fields in self._gather(mine).items()}

    def _gather(self, mine: object) -> dict[int, Any]:
        payloads = self.comm.round.agree(self, _REPORTING, json.dumps(mine).encode(), None)
        if payloads is None:
            raise PeerError("another rank gave up this call before this rank arrived. Its own error says why.")
        return {rank: json.loads(bytes(data)) for rank, data in zip(self.comm.ranks, payloads, strict=True)}


def lateness(longest_wait: int, own_wait: int) -> float:
    """The seconds by which a rank came after the first, from their waits in milliseconds."""
    return (longest_wait - own_wait) / 1000 if longest_wait - own_wait > _NOISE_MS else 0.0


def check_device(comm: Communicator, name: Any) -> torch.device:
    """The device that `device=` names. Raises `ValueError`."""
    try:
        device = torch.device(name)
        return torch.empty(0, device=comm.own_device(device.type) if device.index is None else device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={name!r} is not a device of this rank: {str(error).splitlines()[0]}") from None


def profiled(name: str) -> contextlib.ExitStack:
    """A range in torch's profiler, which has begun."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch.profiler.record_function(f"compmodel::{name}"))
    return stack


def located(error: BaseException, where: str) -> BaseException:
    """`error`, which also says where this rank was if it is about another rank."""
    if isinstance(error, DeadlockError):
        time.sleep(_DEADLOCK_SECONDS)
    if isinstance(error, LOSSES):
        error = type(error)(
            str(error) if isinstance(error, DeadlockError) else f"{error}\n  {where}", ranks=error.ranks
        )
        error.__suppress_context__ = True
    return error
