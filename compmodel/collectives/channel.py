"""What an operation works with: a transport, an encoder, and the agreement that opens every exchange.

Whatever a rank is about to do, even refuse, its first round is the same. So ranks that disagree find out before
any of them has done something that the others do not expect, and they can go on afterwards.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from compmodel.collectives.calls import Call, digest, sign
from compmodel.collectives.reports import Report, error_from, error_from_values
from compmodel.errors import PeerError, UnsupportedValueError
from compmodel.model import ComputationModel
from compmodel.reporting import call_site
from compmodel.transport.base import Transport
from compmodel.transport.lane import Lane
from compmodel.tree.pairing import Disagreement
from compmodel.wire.encode.encoder import Encoder
from compmodel.wire.encode.refusals import too_deep
from compmodel.wire.messages import Message

_REFUSING, _REPORTING = digest("refusing"), digest("reporting")


class Channel:
    """The state of one group's calls, one call at a time."""

    call: Call
    operation: Callable[..., Any]
    """The function that carries out the call."""

    def __init__(self, model: ComputationModel, transport: Transport, run: Callable[..., Any]) -> None:
        self.transport = transport
        self.ranks, self.rank, self.size = transport.roll.ranks, transport.rank, transport.size
        self.encoder = Encoder(transport.part_bytes)
        self.direct_kind = lane.device.type if (lane := transport.device_lane) and lane.device else None
        self.sign = functools.lru_cache(256, typed=True)(functools.partial(sign, self.ranks))
        self.run = run
        """Makes a new call on the group, as a backward pass must."""
        self.count = 0
        self.settled = False
        """Whether the call has done all its communication, so that an exception leaves the ranks in step."""
        self.queued_at: str | None = None
        """The user's line, while an async call runs on the group's thread."""
        self._model = model

    def site(self) -> str:
        """The user's line."""
        return self.queued_at or call_site()

    def place(self, kind: str) -> torch.device:
        """This rank's own device of a kind."""
        own = self._model.device
        return own if own.type == kind else torch.device(kind)

    def agree(self, payload: bytes, speaker: int | None = None, key: bytes | None = None) -> Sequence[Message]:
        """A round of the call. Returns the payloads as `Transport.agree` does, or raises on every rank."""
        payloads = self.transport.agree(key or self.call.key, payload, speaker)
        if payloads is None:
            self._raise_if_calls_differ()
            raise PeerError("the ranks are in different stages of one call. Was one of them interrupted in it?")
        return payloads

    def agree_on_layout(self, key: bytes, payload: bytes, speaker: int | None = None) -> Sequence[Message] | None:
        """As `agree`, with a `key` that also covers the layout of the value. `None` if only the layouts differ."""
        payloads = self.transport.agree(key, payload, speaker)
        if payloads is None:
            self._raise_if_calls_differ()
        return payloads

    def refuse(self, error: Exception) -> NoReturn:
        """Take part in the round that the others are in, only to tell them that this rank cannot go on."""
        error = too_deep() if isinstance(error, RecursionError) else error
        self.transport.agree(_REFUSING, b"")
        is_unsendable = isinstance(error, UnsupportedValueError)
        reports = self._reports(**{"unsendable" if is_unsendable else "bad_argument": str(error) or repr(error)})
        if is_unsendable:
            raise error_from(reports, self.count) or error from None
        raise ValueError(f"rank {self.ranks[self.rank]}, in {self.call.text} at {self.site()}: {error}") from None

    def disagree(self, disagreement: Disagreement) -> NoReturn:
        """Raise for values that every rank has seen not to fit together."""
        raise error_from_values(self._reports(), self.count, disagreement) from None

    def direct_lane(self) -> Lane | None:
        """The lane for device tensors, unless some rank is in an async call. All ranks ask together.

        Device work that is not issued in program order can deadlock against DDP's, so async calls go by the host.
        """
        in_background = self.agree(b"!" if self.queued_at else b"")
        return None if any(in_background) else self.transport.device_lane

    def _raise_if_calls_differ(self) -> None:
        if error := error_from(self._reports(), self.count):
            raise error
        self.settled = False

    def _reports(self, **failure: str) -> dict[int, Report]:
        mine = Report(self.call.text, self.call.key.hex(), self.site(), **failure)
        payloads = self.transport.agree(_REPORTING, json.dumps(mine).encode())
        if payloads is None:
            raise PeerError("another rank gave up this call before this rank arrived. Its own error says why.")
        self.settled = True
        return {rank: Report(*json.loads(bytes(payload))) for rank, payload in zip(self.ranks, payloads, strict=True)}
