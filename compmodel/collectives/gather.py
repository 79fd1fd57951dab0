"""`barrier` and `all_gather`, in which every rank hears from every other."""

import functools
from typing import Any

import torch

from compmodel.collectives.channel import Channel
from compmodel.collectives.deal import all_to_all
from compmodel.collectives.deliveries import NO_LOAD, Delivery, decoded, outgoing, share_loads
from compmodel.collectives.gradients import link
from compmodel.errors import UnsupportedValueError
from compmodel.wire.copies import moved
from compmodel.wire.decode.decoder import assemble
from compmodel.wire.messages import TENSOR, Parcel, requires_grad


def barrier(channel: Channel, value: None, device: None) -> None:
    """The round alone."""
    channel.agree(b"")


def all_gather(channel: Channel, value: Any, device: torch.device | None) -> list[Any]:
    """Each rank's value, in rank order."""
    try:
        own, attachments = channel.encoder.encode(value)
    except UnsupportedValueError as error:
        channel.refuse(error)
    messages = channel.agree(own)
    me = channel.rank
    deliveries = {}
    for rank, message in enumerate(messages):
        if message[0] == TENSOR and rank != me:
            deliveries[rank] = delivery = Delivery(channel, rank, device)
            delivery.announce(message)

    if deliveries or attachments:
        loads = {rank: delivery.load for rank, delivery in deliveries.items() if delivery.load is not NO_LOAD}
        if attachments and (load := outgoing(own, attachments.sources)) is not NO_LOAD:
            loads[me] = load
        if loads:
            share_loads(channel, loads)
        channel.settled = True
        if torch.is_grad_enabled() and any(map(requires_grad, messages)):
            arrays = {rank: delivery.arrays for rank, delivery in deliveries.items()}
            arrays[me] = attachments.arrays if attachments else []
            if me in _link(channel, arrays):
                value = assemble(Parcel(own).skeleton, arrays[me])
        if device is not None:
            value = moved(value, device)

    channel.settled = True
    values = []
    for rank, message in enumerate(messages):
        values.append(
            value if rank == me else deliveries[rank].value() if rank in deliveries else decoded(channel, rank, message)
        )
    return values


def _link(channel: Channel, arrays: dict[int, list[Any]]) -> set[int]:
    """Replace the tensors that require grad by ones whose gradients go back to their senders. Returns those senders."""
    places = [
        (rank, index)
        for rank in sorted(arrays)
        for index, array in enumerate(arrays[rank])
        if getattr(array, "requires_grad", False)
    ]
    if not places:
        return set()
    signature = "all_to_all", f"backward of collective {channel.count}"

    def backward(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        by_sender: list[list[torch.Tensor]] = [[] for _ in range(channel.size)]
        for (rank, _), gradient in zip(places, gradients, strict=True):
            by_sender[rank].append(gradient)
        received = channel.run(all_to_all, signature, by_sender)
        return [functools.reduce(torch.add, parts) for parts in zip(*received, strict=True)]

    inputs = [arrays[rank][index] for rank, index in places if rank == channel.rank]
    linked = link(inputs, [arrays[rank][index] for rank, index in places], backward)
    for (rank, index), tensor in zip(places, linked, strict=True):
        arrays[rank][index] = tensor
    return {rank for rank, _ in places}
