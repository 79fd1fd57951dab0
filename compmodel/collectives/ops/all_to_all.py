"""`all_to_all`, in which each message has one receiver.

A sender's payload in the round is a header, then the length of its message to each receiver, then the messages
themselves if they cost nothing there. Longer messages, and then their buffers, go to their receivers alone.
"""

import struct
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from compmodel.collectives.buffers import NO_BUFFERS, Buffers, IncomingValue, data_paths, decoded, outgoing
from compmodel.collectives.call import Call
from compmodel.collectives.signature import Finish, Operation
from compmodel.transport import algorithms
from compmodel.tree.pairing import describe_node
from compmodel.wire.buffers.streams import Stream
from compmodel.wire.copies import to_device
from compmodel.wire.messages import TENSOR, Message

# The longest message that is not inline, the most bytes of buffers for one rank, and whether any is for a device path.
_HEADER = struct.Struct("<QQ?")
# Where a message starts and ends among the sender's messages.
_BOUNDS = struct.Struct("<QQ")
_OFFSET_BYTES = 8
_ALL_INLINE = _HEADER.pack(0, 0, False)


def all_to_all(call: Call, values: Any) -> Finish:
    """This rank's item of each rank's values."""
    return send_each(call, one_for_each(call, values), range(call.comm.size), None)


ALL_TO_ALL = Operation("all_to_all", all_to_all)


def one_for_each(call: Call, values: Any) -> list[Any]:
    """`values` as a list with an item for each rank, or else a refusal."""
    size = call.comm.size
    if type(values) is list and len(values) == size:
        return values
    is_sequence = isinstance(values, Sized) and hasattr(values, "__getitem__") and getattr(values, "ndim", 1) > 0
    # A mapping with a shape is indexed by its batch, as a TensorDict is.
    is_keyed = isinstance(values, Mapping) and not hasattr(values, "shape")
    if not is_sequence or is_keyed or isinstance(values, str | bytes) or len(values) != size:
        call.refuse(ValueError(f"values must be a list of {size}, one for each rank, not {describe_node(values)}"))
    return list(values)


def send_each(call: Call, values: list[Any], receivers: Sequence[int], root: int | None) -> Finish:
    """Send `values[i]` to `receivers[i]`, from `root` or from every rank. The result is what this rank received."""
    comm = call.comm
    me = comm.rank
    messages: dict[int, bytes] = {}
    sent: dict[int, Buffers] = {}
    held = []  # Sources point into these buffers without owning them.
    try:
        for receiver, value in zip(receivers, values, strict=False):
            # The rank's own item stays here. It is encoded all the same, so that what is refused is the same anywhere.
            message, attachments = comm.encoder.encode(value, inline=receiver != me)
            messages[receiver] = b"" if receiver == me else message
            if attachments and receiver != me:
                sent[receiver] = outgoing(message, attachments.sources)
                held.append(attachments)
    except Exception as error:
        call.refuse(error)

    payloads = call.agree(_announce(call, messages, sent, root) if messages else b"", root)
    senders = dict(enumerate(payloads, root or 0))
    longest = largest = has_direct = 0
    for payload in payloads:
        if payload[: _HEADER.size] != _ALL_INLINE:
            longest, largest, has_direct = map(max, (longest, largest, has_direct), _HEADER.unpack_from(payload))
    received = _exchange_messages(call, messages, senders, receivers, longest)

    incoming = {rank: IncomingValue(call, rank, arrived) for rank, arrived in received.items() if arrived[0] == TENSOR}
    if largest:
        sources = [sent.get(rank, NO_BUFFERS) for rank in range(comm.size)]
        sinks = [incoming[rank].buffers if rank in incoming else NO_BUFFERS for rank in range(comm.size)]
        call.line.nbytes += sum(buffers.nbytes for buffers in sources)
        for path, direct_type in data_paths(call, bool(has_direct)):
            outgoing_streams, incoming_streams = (
                [buffers.stream(path, direct_type) for buffers in side] for side in (sources, sinks)
            )
            algorithms.all_to_all(path, call, outgoing_streams, incoming_streams, largest)

    def finish() -> list[Any]:
        results = []
        for rank in senders if me in receivers else ():
            if rank == me:
                own = values[receivers.index(me)]
                results.append(own if call.device is None else to_device(own, call.device))
            else:
                results.append(incoming[rank].value() if rank in incoming else decoded(call, rank, received[rank]))
        return results

    return finish


def _announce(call: Call, messages: dict[int, bytes], buffers: dict[int, Buffers], root: int | None) -> bytes:
    offsets = [0]
    for message in messages.values():
        offsets.append(offsets[-1] + len(message))
    table = struct.pack(f"<{len(offsets)}Q", *offsets)
    inline = _HEADER.size + len(table) + offsets[-1] <= call.comm.transport.round.capacity(root)
    if inline and not buffers:
        return b"".join((_ALL_INLINE, table, *messages.values()))
    header = _HEADER.pack(
        0 if inline else max(map(len, messages.values())),
        max([each.nbytes for each in buffers.values()], default=0),
        any(each.holds(call.comm.direct_type) for each in buffers.values()),
    )
    return b"".join((header, table, *(messages.values() if inline else ())))


def _exchange_messages(
    call: Call, messages: dict[int, bytes], senders: dict[int, Message], receivers: Sequence[int], longest: int
) -> dict[int, Message]:
    me, path = call.comm.rank, call.comm.transport.host
    received: dict[int, Message] = {}
    awaited: dict[int, Message] = {}
    body = _HEADER.size + (len(receivers) + 1) * _OFFSET_BYTES
    for rank, payload in senders.items() if me in receivers else ():
        if rank != me:
            start, end = _BOUNDS.unpack_from(payload, _HEADER.size + receivers.index(me) * _OFFSET_BYTES)
            if len(payload) > body:
                received[rank] = payload[body + start : body + end]
            else:
                received[rank] = awaited[rank] = path.scratch(end - start)
    if longest:
        unsent = messages if me in senders and len(senders[me]) == body else {}
        sources, sinks = (
            [(Stream([memoryview(part.get(rank, b""))]), len(part.get(rank, b""))) for rank in range(path.size)]
            for part in (unsent, awaited)
        )
        call.line.nbytes += sum(map(len, unsent.values()))
        algorithms.all_to_all(path, call, sources, sinks, longest)
    return received
