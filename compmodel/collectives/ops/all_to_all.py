"""`all_to_all`, in which each message has one receiver.

A sender's payload in the round is a header, then the length of its message to each receiver, then the messages
themselves if they cost nothing there. Longer messages, and then their buffers, go to their receivers alone.
"""

import struct
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch

from compmodel.collectives.autograd import guard_parameters, link_values
from compmodel.collectives.buffers import NO_BUFFERS, Buffers, IncomingValue, data_paths, decoded, outgoing
from compmodel.collectives.call import Call
from compmodel.collectives.deferred import in_callers_graph
from compmodel.collectives.linear_maps import routing
from compmodel.collectives.signature import Finish, Operation
from compmodel.transport import algorithms
from compmodel.tree.pairing import describe_node
from compmodel.wire.buffers.streams import Stream
from compmodel.wire.copies import take_apart, to_device
from compmodel.wire.encode.pickler import Attachments
from compmodel.wire.messages import PARAMETERS, TENSOR, Message

# The longest message that is not inline, the most bytes of buffers for one rank, whether any is for a device path, and
# whether gradients are to flow back from another rank.
_HEADER = struct.Struct("<QQ??")
# Where a message starts and ends among the sender's messages.
_BOUNDS = struct.Struct("<QQ")
_OFFSET_BYTES = 8
_ALL_INLINE = _HEADER.pack(0, 0, False, False)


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
    """Send `values[i]` to `receivers[i]`, from `root` or from every rank.

    The result is what this rank received: the root's one value, or a list, or `None` if this rank is no receiver.
    """
    comm = call.comm
    me = comm.rank
    messages: dict[int, bytes] = {}
    sent: dict[int, Buffers] = {}
    held: dict[int, Attachments] = {}  # Sources point into these buffers without owning them.
    flows: Any = False
    try:
        for receiver, value in zip(receivers, values, strict=False):
            # The rank's own item stays here. It is encoded all the same, so that what is refused is the same anywhere.
            message, attachments = comm.encoder.encode(value, inline=receiver != me)
            messages[receiver] = b"" if receiver == me else message
            if attachments and receiver != me:
                sent[receiver], held[receiver] = outgoing(message, attachments.sources), attachments
            # A job of one rank has the results and refusals of a larger one.
            if attachments and attachments.followed and (receiver != me or comm.size == 1):
                flows = True
    except Exception as error:
        call.refuse(error)

    payloads = call.agree(_announce(call, messages, sent, root, flows) if messages else b"", root)
    senders = dict(enumerate(payloads, root or 0))
    longest = largest = has_direct = 0
    for payload in payloads:
        if payload[: _HEADER.size] != _ALL_INLINE:
            so_far = longest, largest, has_direct, flows
            longest, largest, has_direct, flows = map(max, so_far, _HEADER.unpack_from(payload))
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

    is_grad_mode = torch.is_grad_enabled()

    def finish() -> Any:
        own = {me: values[receivers.index(me)]} if me in senders and me in receivers else {}
        ready = _linked(call, own, held, incoming) if flows and is_grad_mode else own
        results = []
        for rank in senders if me in receivers else ():
            if rank == me:
                results.append(ready[me] if call.device is None else to_device(ready[me], call.device))
            elif rank in incoming:
                results.append(ready[rank] if rank in ready else incoming[rank].value())
                if incoming[rank].header.flags & PARAMETERS and is_grad_mode and root is None:
                    guard_parameters(call, results[-1])
            else:
                results.append(decoded(call, rank, received[rank]))
        return (results or None) if root is None else results[0]

    return in_callers_graph(call, finish) if flows else finish


def _linked(
    call: Call, own: dict[int, Any], outgoing: dict[int, Attachments], incoming: dict[int, IncomingValue]
) -> dict[int, Any]:
    """This rank's own item and the received ones that have tensors, with gradients that go back to their senders."""
    values = {rank: take_apart(value) for rank, value in own.items()}
    by_receiver = {rank: each.tensors for rank, each in values.items()}
    by_receiver |= {rank: [each.arrays[index] for index in each.followed] for rank, each in outgoing.items()}
    inputs: list[torch.Tensor] = []
    sent = {}
    for receiver, tensors in by_receiver.items():
        sent[receiver] = range(len(inputs), len(inputs) + len(tensors))
        inputs += tensors
    values |= {rank: other.take_apart() for rank, other in incoming.items()}
    linear = routing(call.group, ALL_TO_ALL, sent, {rank: len(each.tensors) for rank, each in values.items()})
    return link_values(call, inputs, dict(sorted(values.items())), linear)


def _announce(
    call: Call, messages: dict[int, bytes], buffers: dict[int, Buffers], root: int | None, flows: bool
) -> bytes:
    offsets = [0]
    for message in messages.values():
        offsets.append(offsets[-1] + len(message))
    table = struct.pack(f"<{len(offsets)}Q", *offsets)
    inline = _HEADER.size + len(table) + offsets[-1] <= call.comm.transport.round.capacity(root)
    if inline and not (buffers or flows):
        return b"".join((_ALL_INLINE, table, *messages.values()))
    header = _HEADER.pack(
        0 if inline else max(map(len, messages.values())),
        max([each.nbytes for each in buffers.values()], default=0),
        any(each.holds(call.comm.direct_type) for each in buffers.values()),
        flows,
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
