"""`all_gather`, in which every rank hears from every other. Reductions and joins are built on its two halves."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from compmodel.collectives.autograd import guard_parameters, link_values
from compmodel.collectives.buffers import NO_BUFFERS, IncomingValue, all_gather_buffers, decoded, outgoing
from compmodel.collectives.call import Call
from compmodel.collectives.deferred import in_callers_graph
from compmodel.collectives.linear_maps import routing
from compmodel.collectives.ops.all_to_all import ALL_TO_ALL
from compmodel.collectives.signature import Finish, Operation
from compmodel.errors import UnsupportedValueError
from compmodel.wire.copies import take_apart, to_device
from compmodel.wire.encode.pickler import Attachments
from compmodel.wire.messages import FLAGS, FOLLOWED, PARAMETERS, TENSOR, Message


class Differentiable(functools.partial[Any]):
    """A `Finish` that puts tensors into the autograd graph."""


def all_gather(call: Call, value: Any, part: str | None = None) -> Finish:
    """Each rank's value, in rank order. If this is a `part` of another call, that names it."""
    try:
        message, attachments = call.comm.encoder.encode(value)
    except UnsupportedValueError as error:
        call.refuse(error)
    finish = receive_all(call, value, attachments, call.agree(message), part or "")
    return in_callers_graph(call, finish) if type(finish) is Differentiable and part is None else finish


ALL_GATHER = Operation("all_gather", all_gather)


def all_gather_now(call: Call, value: Any) -> list[Any]:
    """`all_gather` in the middle of an exchange. A rank that cannot rebuild the values says so in the next round."""
    finish = all_gather(call, value, ", outlines")
    try:
        values: list[Any] = finish()
    except UnsupportedValueError as error:
        call.refuse(error)
    return values


def receive_all(
    call: Call, value: Any, attachments: Attachments | None, messages: Sequence[Message], part: str = ""
) -> Finish:
    """The rest of an `all_gather`, after the round that carried the ranks' messages."""
    me, flags = call.comm.rank, 0
    incoming = {}
    for rank, message in enumerate(messages):
        if message[0] == TENSOR:
            flags |= message[FLAGS]
            if rank != me:
                incoming[rank] = IncomingValue(call, rank, message)
    if incoming or attachments:
        by_rank = {rank: other.buffers for rank, other in incoming.items() if other.buffers is not NO_BUFFERS}
        if attachments and (buffers := outgoing(messages[me], attachments.sources)) is not NO_BUFFERS:
            by_rank[me] = buffers
        if by_rank:
            all_gather_buffers(call, by_rank)
    flags = flags if torch.is_grad_enabled() else 0
    bind = Differentiable if flags & FOLLOWED else functools.partial
    return bind(_finish, call, value, attachments, messages, incoming, flags, part)


def _finish(
    call: Call,
    value: Any,
    attachments: Attachments | None,
    messages: Sequence[Message],
    incoming: dict[int, IncomingValue],
    flags: int,
    part: str,
) -> list[Any]:
    me = call.comm.rank
    linked = _linked(call, value, attachments, incoming, part) if flags & FOLLOWED else {}
    value = linked.get(me, value)
    if (incoming or attachments) and call.device is not None:
        value = to_device(value, call.device)
    values = []
    for rank, message in enumerate(messages):
        if rank == me:
            values.append(value)
        elif rank in incoming:
            values.append(linked[rank] if rank in linked else incoming[rank].value())
            if flags & message[FLAGS] & PARAMETERS:
                guard_parameters(call, values[-1])
        else:
            values.append(decoded(call, rank, message))
    return values


def _linked(
    call: Call, value: Any, attachments: Attachments | None, incoming: dict[int, IncomingValue], part: str
) -> dict[int, Any]:
    """The values that have tensors, with gradients that go back to their senders."""
    me, values = call.comm.rank, {rank: other.take_apart() for rank, other in incoming.items()}
    if attachments and attachments.followed:
        values[me] = take_apart(value)
    inputs = values[me].tensors if me in values else []
    sent = dict.fromkeys(range(call.comm.size), range(len(inputs)))
    linear = routing(call.group, ALL_TO_ALL, sent, {rank: len(each.tensors) for rank, each in values.items()})
    return link_values(call, inputs, dict(sorted(values.items())), linear, part)
