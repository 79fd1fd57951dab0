"""`gather`, `scatter` and `all_to_all`, in which each message has one receiver.

A sender's payload in the round is a header, then the length of its message to each receiver, then the messages
themselves if they cost nothing there. Longer messages, and then their buffers, go to their receivers alone.
"""

import struct
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch

from compmodel.collectives.channel import Channel
from compmodel.collectives.deliveries import NO_LOAD, Delivery, Load, decoded, lanes, outgoing
from compmodel.transport import bulk
from compmodel.tree.pairing import describe_node
from compmodel.wire.buffers.streams import Stream
from compmodel.wire.copies import moved
from compmodel.wire.messages import TENSOR, Message

# The longest message that is not inline, the largest load, and whether a load has tensors for the device's lane.
_HEADER = struct.Struct("<QQ?")
# Where a message starts and ends among the sender's messages.
_BOUNDS = struct.Struct("<QQ")
_OFFSET_BYTES = 8
_ALL_INLINE = _HEADER.pack(0, 0, False)


def gather(channel: Channel, value: Any, device: torch.device | None) -> list[Any] | None:
    """Each rank's value on the root."""
    assert channel.call.root is not None
    return _deal(channel, [value], [channel.call.root], None, device) or None


def scatter(channel: Channel, values: Any, device: torch.device | None) -> Any:
    """This rank's item of the root's values."""
    root = channel.call.root
    return _deal(
        channel, _one_each(channel, values) if channel.rank == root else [], range(channel.size), root, device
    )[0]


def all_to_all(channel: Channel, values: Any, device: torch.device | None) -> list[Any]:
    """This rank's item of each rank's values."""
    return _deal(channel, _one_each(channel, values), range(channel.size), None, device)


def _one_each(channel: Channel, values: Any) -> list[Any]:
    if type(values) is list and len(values) == channel.size:
        return values
    is_sequence = isinstance(values, Sized) and hasattr(values, "__getitem__") and getattr(values, "ndim", 1) > 0
    if not is_sequence or isinstance(values, Mapping | str | bytes) or len(values) != channel.size:
        channel.refuse(
            ValueError(f"values must be a list of {channel.size}, one for each rank, not {describe_node(values)}")
        )
    return list(values)


def _deal(
    channel: Channel, values: list[Any], receivers: Sequence[int], speaker: int | None, device: torch.device | None
) -> list[Any]:
    """Send `values[i]` to `receivers[i]`, from `speaker` or from every rank. Returns what this rank received."""
    me = channel.rank
    messages: dict[int, bytes] = {}
    loads: dict[int, Load] = {}
    held = []  # Sources point into these buffers without owning them.
    try:
        for receiver, value in zip(receivers, values, strict=False):
            # The rank's own item stays here. It is encoded all the same, so that what is refused is the same anywhere.
            message, attachments = channel.encoder.encode(value, inline=receiver != me)
            messages[receiver] = b"" if receiver == me else message
            if attachments and receiver != me:
                loads[receiver] = outgoing(message, attachments.sources)
                held.append(attachments)
    except Exception as error:
        channel.refuse(error)

    payloads = channel.agree(_announce(channel, messages, loads, speaker) if messages else b"", speaker)
    senders = dict(enumerate(payloads, speaker or 0))
    longest = largest = has_direct = 0
    for payload in payloads:
        if payload[: _HEADER.size] != _ALL_INLINE:
            longest, largest, has_direct = map(max, (longest, largest, has_direct), _HEADER.unpack_from(payload))
    received = _exchange_messages(channel, messages, senders, receivers, longest)

    deliveries = {}
    for rank, arrived in received.items():
        if arrived[0] == TENSOR:
            deliveries[rank] = Delivery(channel, rank, device)
            deliveries[rank].announce(arrived)
    if largest:
        ranks = range(channel.size)
        for lane, direct_kind in lanes(channel, bool(has_direct)):
            sources = [loads.get(rank, NO_LOAD).stream(lane, direct_kind) for rank in ranks]
            sinks = [(deliveries[r].load if r in deliveries else NO_LOAD).stream(lane, direct_kind) for r in ranks]
            bulk.deal(lane, sources, sinks, largest)

    channel.settled = True
    results = []
    for rank in senders if me in receivers else ():
        if rank == me:
            own = values[receivers.index(me)]
            results.append(own if device is None else moved(own, device))
        else:
            results.append(deliveries[rank].value() if rank in deliveries else decoded(channel, rank, received[rank]))
    return results


def _announce(channel: Channel, messages: dict[int, bytes], loads: dict[int, Load], speaker: int | None) -> bytes:
    offsets = [0]
    for message in messages.values():
        offsets.append(offsets[-1] + len(message))
    table = struct.pack(f"<{len(offsets)}Q", *offsets)
    inline = _HEADER.size + len(table) + offsets[-1] <= channel.transport.capacity(speaker)
    if inline and not loads:
        return b"".join((_ALL_INLINE, table, *messages.values()))
    header = _HEADER.pack(
        0 if inline else max(map(len, messages.values())),
        max([load.nbytes for load in loads.values()], default=0),
        any(load.holds(channel.direct_kind) for load in loads.values()),
    )
    return b"".join((header, table, *(messages.values() if inline else ())))


def _exchange_messages(
    channel: Channel, messages: dict[int, bytes], senders: dict[int, Message], receivers: Sequence[int], longest: int
) -> dict[int, Message]:
    me, transport = channel.rank, channel.transport
    received: dict[int, Message] = {}
    awaited: dict[int, Message] = {}
    body = _HEADER.size + (len(receivers) + 1) * _OFFSET_BYTES
    for rank, payload in senders.items() if me in receivers else ():
        if rank != me:
            start, end = _BOUNDS.unpack_from(payload, _HEADER.size + receivers.index(me) * _OFFSET_BYTES)
            if len(payload) > body:
                received[rank] = payload[body + start : body + end]
            else:
                received[rank] = awaited[rank] = transport.scratch(end - start)
    if longest:
        unsent = messages if me in senders and len(senders[me]) == body else {}
        sources, sinks = (
            [(Stream([memoryview(part.get(rank, b""))]), len(part.get(rank, b""))) for rank in range(channel.size)]
            for part in (unsent, awaited)
        )
        bulk.deal(transport, sources, sinks, longest)
    return received
