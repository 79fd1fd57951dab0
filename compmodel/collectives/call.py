"""The record of one call, and the agreement that opens every exchange.

Whatever a rank is about to do, even refuse, its first round is the same. So ranks that disagree find out before
any of them has done something that the others do not expect, and they can go on afterwards.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from compmodel.collectives.diagnostics import Report, error_from, error_from_values
from compmodel.collectives.signature import Signature, digest, sign
from compmodel.errors import PeerError, UnsupportedValueError
from compmodel.model import ComputationModel
from compmodel.reporting import call_site
from compmodel.transport.backend.link import BackendLink
from compmodel.transport.connect import Transport, connect
from compmodel.transport.health.monitor import PeerMonitor
from compmodel.transport.path import DataPath
from compmodel.tree.pairing import Disagreement
from compmodel.wire.encode.encoder import Encoder
from compmodel.wire.encode.refusals import too_deep
from compmodel.wire.messages import Message

_REFUSING, _REPORTING = digest("refusing"), digest("reporting")


class Communicator:
    """Ranks that make calls together: a whole group, or two of its members. They meet at their first call."""

    transport: Transport
    encoder: Encoder
    direct_type: str | None
    """The type of device whose tensors have a path of their own."""

    def __init__(self, model: ComputationModel, ranks: Sequence[int], scope: str = "") -> None:
        self.model, self.ranks, self.rank, self.size = model, ranks, model.topology.rank, len(ranks)
        self.monitor = PeerMonitor(ranks, self.rank)
        self.link = BackendLink(model, self.monitor, scope)
        self.sign = functools.lru_cache(256, typed=True)(functools.partial(sign, ranks))
        self.is_connected = False
        self.call_count = 0

    def connect(self, call: "Call") -> None:
        """Meet the other ranks, within the timeout of `call`."""
        self.use(connect(self.link, call))

    def use(self, transport: Transport) -> None:
        """Make all calls over `transport`."""
        self.transport, self.encoder, self.is_connected = transport, Encoder(transport.part_bytes), True
        self.direct_type = path.device.type if (path := transport.device) and path.device else None

    def own_device(self, device_type: str) -> torch.device:
        """This rank's own device of a type."""
        own = self.model.device
        return own if own.type == device_type else torch.device(device_type)


class Call:
    """One call on one rank. It is made by the group, and passed down to the transport."""

    signature: Signature
    device: torch.device | None = None
    """Where received tensors are to land."""
    queued_at: str | None = None
    """The user's line, if the call is an async one."""
    bad_argument: Exception | None = None
    """Why this rank will take part only to refuse."""
    verdict: Exception | None = None
    """The error that the ranks have agreed on. Any other that ends the exchange leaves them out of step."""

    def __init__(self, group: Any, comm: Communicator, timeout: float) -> None:
        self.group, self.comm, self.timeout = group, comm, timeout

    def site(self) -> str:
        """The user's line."""
        return self.queued_at or call_site()

    def agree(self, payload: bytes, root: int | None = None) -> Sequence[Message]:
        """A round of the call. Returns the payloads as `Round.agree` does, or raises on every rank."""
        payloads = self.comm.transport.round.agree(self, self.signature.key, payload, root)
        if payloads is None:
            self._raise_if_calls_differ()
            raise PeerError("the ranks are in different stages of one call. Was one of them interrupted in it?")
        return payloads

    def agree_on_layout(self, key: bytes, payload: bytes, root: int | None = None) -> Sequence[Message] | None:
        """As `agree`, with a `key` that also covers the layout of the value. `None` if only the layouts differ."""
        payloads = self.comm.transport.round.agree(self, key, payload, root)
        if payloads is None:
            self._raise_if_calls_differ()
        return payloads

    def refuse(self, error: Exception) -> NoReturn:
        """Take part in the round that the others are in, only to tell them that this rank cannot go on."""
        if error is self.verdict:  # They know.
            raise error
        error = too_deep() if isinstance(error, RecursionError) else error
        self.comm.transport.round.agree(self, _REFUSING, b"", None)
        if isinstance(error, UnsupportedValueError):
            self._raise(error_from(self._reports(unsendable=str(error)), self.comm.call_count) or error)
        self._reports(bad_argument=str(error) or repr(error))
        self._raise(ValueError(f"{self.describe()}: {error}"))

    def disagree(self, disagreement: Disagreement) -> NoReturn:
        """Raise for values that every rank has seen not to fit together."""
        self.comm.transport.round.agree(self, _REFUSING, b"", None)
        reports, number = self._reports(), self.comm.call_count
        self._raise(error_from(reports, number) or error_from_values(reports, number, disagreement))

    def describe(self) -> str:
        """The start of an error that only this rank raises."""
        return f"rank {self.comm.ranks[self.comm.rank]}, in {self.signature.text} at {self.site()}"

    def direct_path(self) -> DataPath | None:
        """The path for device tensors, unless some rank is in an async call. All ranks ask together.

        Device work that is not issued in program order can deadlock against DDP's, so async calls go by the host.
        """
        return None if any(self.agree(b"!" if self.queued_at else b"")) else self.comm.transport.device

    def _raise_if_calls_differ(self) -> None:
        if error := error_from(self._reports(), self.comm.call_count):
            self._raise(error)

    def _raise(self, verdict: Exception) -> NoReturn:
        self.verdict = verdict
        raise verdict from None

    def _reports(self, **failure: str) -> dict[int, Report]:
        mine = Report(self.signature.text, self.signature.key.hex(), self.site(), **failure)
        payloads = self.comm.transport.round.agree(self, _REPORTING, json.dumps(mine).encode(), None)
        if payloads is None:
            raise PeerError("another rank gave up this call before this rank arrived. Its own error says why.")
        return {rank: Report(*json.loads(bytes(data))) for rank, data in zip(self.comm.ranks, payloads, strict=True)}
