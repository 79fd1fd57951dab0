"""`all_gather`, in which every rank hears from every other. Reductions and joins are built on its two halves."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from compmodel.collectives.autograd import LinearMap, Tensors, link
from compmodel.collectives.buffers import NO_BUFFERS, IncomingValue, all_gather_buffers, decoded, outgoing
from compmodel.collectives.call import Call
from compmodel.collectives.ops.all_to_all import ALL_TO_ALL
from compmodel.collectives.signature import Finish, Operation
from compmodel.errors import UnsupportedValueError
from compmodel.wire.copies import to_device
from compmodel.wire.decode.decoder import assemble
from compmodel.wire.encode.pickler import Attachments
from compmodel.wire.messages import OUTSIDE_GRAPH, TENSOR, BufferMessage, Message, requires_grad

_OUTSIDE_GRAPH = (
    "a rank passed a tensor subclass that requires grad and has its own dispatch or pickle hooks, so no gradient could "
    "flow back to it. Pass its detach(), or a plain tensor."
)


def all_gather(call: Call, value: Any) -> Finish:
    """Each rank's value, in rank order."""
    try:
        message, attachments = call.comm.encoder.encode(value)
    except UnsupportedValueError as error:
        call.refuse(error)
    return receive_all(call, value, attachments, call.agree(message))


ALL_GATHER = Operation("all_gather", all_gather)


def all_gather_now(call: Call, value: Any) -> list[Any]:
    """`all_gather` in the middle of an exchange. A rank that cannot rebuild the values says so in the next round."""
    finish = all_gather(call, value)
    try:
        values: list[Any] = finish()
    except UnsupportedValueError as error:
        call.refuse(error)
    return values


def receive_all(call: Call, value: Any, attachments: Attachments | None, messages: Sequence[Message]) -> Finish:
    """The rest of an `all_gather`, after the round that carried the ranks' messages."""
    me = call.comm.rank
    incoming = {}
    for rank, message in enumerate(messages):
        if message[0] == TENSOR and rank != me:
            incoming[rank] = IncomingValue(call, rank, message)
    if incoming or attachments:
        by_rank = {rank: other.buffers for rank, other in incoming.items() if other.buffers is not NO_BUFFERS}
        if attachments and (buffers := outgoing(messages[me], attachments.sources)) is not NO_BUFFERS:
            by_rank[me] = buffers
        if by_rank:
            all_gather_buffers(call, by_rank)
    return functools.partial(_finish, call, value, attachments, messages, incoming)


def _finish(
    call: Call,
    value: Any,
    attachments: Attachments | None,
    messages: Sequence[Message],
    incoming: dict[int, IncomingValue],
) -> list[Any]:
    me = call.comm.rank
    if incoming or attachments:
        if torch.is_grad_enabled() and any(map(requires_grad, messages)):
            if any(requires_grad(message) & OUTSIDE_GRAPH for message in messages):
                raise UnsupportedValueError(f"{call.describe()}: {_OUTSIDE_GRAPH}")
            arrays = {rank: other.arrays for rank, other in incoming.items()}
            arrays[me] = attachments.arrays if attachments else []
            if me in _link(call, arrays):
                value = assemble(BufferMessage(messages[me]).skeleton, arrays[me])
        if call.device is not None:
            value = to_device(value, call.device)
    values = []
    for rank, message in enumerate(messages):
        values.append(
            value if rank == me else incoming[rank].value() if rank in incoming else decoded(call, rank, message)
        )
    return values


def _link(call: Call, arrays: dict[int, list[Any]]) -> set[int]:
    """Replace the tensors that require grad by ones whose gradients go back to their senders. Returns those senders."""
    places = [
        (rank, index)
        for rank in sorted(arrays)
        for index, array in enumerate(arrays[rank])
        if getattr(array, "requires_grad", False)
    ]
    if not places:
        return set()
    group, size = call.group, call.comm.size

    def gather(tensors: Tensors, tag: str) -> Tensors:
        return [tensor for theirs in group.run(ALL_GATHER, (tag,), tensors) for tensor in theirs]

    def sum_for_senders(gradients: Tensors, tag: str) -> Tensors:
        by_sender: list[list[torch.Tensor]] = [[] for _ in range(size)]
        for (rank, _), gradient in zip(places, gradients, strict=True):
            by_sender[rank].append(gradient)
        received = group.run(ALL_TO_ALL, (tag,), by_sender)
        return [functools.reduce(torch.add, parts) for parts in zip(*received, strict=True)]

    inputs = [arrays[rank][index] for rank, index in places if rank == call.comm.rank]
    linear = LinearMap(gather, sum_for_senders, f"collective {call.number}")
    for (rank, index), tensor in zip(places, link(inputs, [arrays[r][i] for r, i in places], linear), strict=True):
        arrays[rank][index] = tensor
    return {rank for rank, _ in places}
