"""The bulk step of a call: making room for the buffers that messages announce, and filling it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from compmodel.collectives.channel import Channel
from compmodel.errors import UnsupportedValueError
from compmodel.transport import bulk
from compmodel.transport.lane import Lane
from compmodel.wire.buffers.manifest import Entry
from compmodel.wire.buffers.streams import Stream, fill
from compmodel.wire.decode.allocation import land
from compmodel.wire.decode.decoder import assemble, decode
from compmodel.wire.encode.refusals import refusal_to_rebuild
from compmodel.wire.garbage import uncollected
from compmodel.wire.messages import Message, Parcel, is_inline


class Load:
    """Buffers that are still to travel: where they are read from or written to, and what each one is."""

    __slots__ = ("buffers", "entries", "nbytes", "writing")

    def __init__(self, entries: Sequence[Entry], nbytes: int, buffers: Sequence[Any] | None, writing: bool) -> None:
        self.entries, self.nbytes, self.writing = entries, nbytes, writing
        self.buffers = buffers
        """`None` if this rank could not make room, and drops the bytes."""

    def holds(self, kind: str | None) -> bool:
        """Whether it has data for this kind of device."""
        return kind is not None and any(entry.device == kind and entry.nbytes for entry in self.entries)

    def stream(self, lane: Lane, direct_kind: str | None) -> tuple[Stream, int]:
        """The part that goes by `lane`, and its size, when `direct_kind` of tensors have a lane of their own."""
        buffers, nbytes = self.buffers, self.nbytes
        if direct_kind:
            chosen = [i for i, e in enumerate(self.entries) if (e.device == direct_kind) == (lane.device is not None)]
            nbytes = sum(self.entries[index].nbytes for index in chosen)
            buffers = buffers and [buffers[index] for index in chosen]
        if buffers is None:
            return bulk.discarding(lane), nbytes
        return Stream(buffers, writing=self.writing, device=lane.device), nbytes


NO_LOAD = Load((), 0, (), False)


def outgoing(message: Message, sources: Sequence[Any]) -> Load:
    """What must follow a parcel that this rank sends."""
    if is_inline(message):
        return NO_LOAD
    parcel = Parcel(message)
    return Load(parcel.entries, parcel.nbytes, sources, False)


class Delivery:
    """A value that is arriving from one rank. If it cannot be taken, the error waits until the ranks are in step."""

    __slots__ = ("_channel", "_device", "_sender", "arrays", "error", "load", "parcel")

    def __init__(self, channel: Channel, sender: int, device: torch.device | None) -> None:
        self._channel, self._sender, self._device = channel, sender, device
        self.arrays: list[Any] = []
        self.error: Exception | None = None

    def announce(self, message: Message) -> None:
        """Take the value's next parcel. Its inline data is put in place, and the rest becomes `load`."""
        parcel = self.parcel = Parcel(message)
        sinks = None
        try:
            if self.error is None:
                sinks = uncollected(land, parcel.entries, self.arrays, self._channel.place, self._device)
                if parcel.data:
                    fill(sinks, parcel.data)
        except Exception as error:  # No such device here, or no room on it.
            self.error = error
        self.load = NO_LOAD if parcel.data is not None else Load(parcel.entries, parcel.nbytes, sinks, True)

    def value(self, more: Callable[[], Message] | None = None, texts: Sequence[str] = ()) -> Any:
        """The value, once its buffers are filled."""
        try:
            if self.error:
                raise self.error
            return assemble(self.parcel.skeleton, self.arrays, more, texts)
        except Exception as error:
            raise _cannot_rebuild(self._channel, self._sender, error) from error


def decoded(channel: Channel, sender: int, message: Message) -> Any:
    """The value in a message that has no buffers."""
    try:
        return decode(message)
    except Exception as error:
        raise _cannot_rebuild(channel, sender, error) from error


def share_loads(channel: Channel, loads: Mapping[int, Load]) -> None:
    """Move each rank's load to all the others. `loads` holds this rank's sources, and its sinks for the others."""
    everyone = [loads.get(rank, NO_LOAD) for rank in range(channel.size)]
    for lane, direct_kind in lanes(channel, any(load.holds(channel.direct_kind) for load in loads.values())):
        streams, sizes = zip(*[load.stream(lane, direct_kind) for load in everyone], strict=True)
        bulk.share(lane, sizes, streams)


def lanes(channel: Channel, has_direct_tensors: bool) -> Iterator[tuple[Lane, str | None]]:
    """The lanes of a bulk step, each with the kind of device whose tensors go by their own."""
    direct = channel.direct_lane() if has_direct_tensors else None
    yield channel.transport, channel.direct_kind if direct else None
    if direct:
        yield direct, channel.direct_kind


def _cannot_rebuild(channel: Channel, sender: int, error: Exception) -> UnsupportedValueError:
    where = f"rank {channel.ranks[channel.rank]}, in {channel.call.text} at {channel.site()}"
    return UnsupportedValueError(f"{where}: {refusal_to_rebuild(channel.ranks[sender], error)}")
