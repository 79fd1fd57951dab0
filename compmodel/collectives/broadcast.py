"""`broadcast`, which is also `send` and `recv` in a group of two. A long value travels in parts, one round each."""

from functools import partial
from typing import Any

import torch

from compmodel.collectives.channel import Channel
from compmodel.collectives.deliveries import NO_LOAD, Delivery, decoded, outgoing, share_loads
from compmodel.errors import UnsupportedValueError
from compmodel.wire.copies import moved
from compmodel.wire.messages import LONG_TEXT, PART, TENSOR, Message
from compmodel.wire.text import join_text


def broadcast(channel: Channel, value: Any, device: torch.device | None) -> Any:
    """The root's value."""
    root = channel.call.root
    assert root is not None
    if root != channel.rank:
        message = channel.agree(b"", root)[0]
        kind = message[0]
        if kind in (TENSOR, PART):
            return _Receiver(channel, root, device).receive(message)
        if kind == LONG_TEXT:
            return join_text(message, partial(_fetch, channel, root))
        channel.settled = True
        return decoded(channel, root, message)

    try:
        message, attachments = channel.encoder.encode(value, partial(_publish, channel))
    except UnsupportedValueError as error:
        if channel.settled:  # The error of a round between two parts.
            raise
        channel.refuse(error)
    if attachments is None:
        channel.agree(message, root)
        return value
    _publish(channel, message, attachments.sources)
    channel.settled = True
    return value if device is None else moved(value, device)


def send(channel: Channel, value: Any, device: None) -> None:
    """The sender's half of a transfer."""
    broadcast(channel, value, None)


def _fetch(channel: Channel, root: int) -> Message:
    return channel.agree(b"", root)[0]


def _publish(channel: Channel, message: bytes, sources: list[Any]) -> None:
    channel.agree(message, channel.rank)
    if sources and (load := outgoing(message, sources)) is not NO_LOAD:
        # The last part is handed all the value's sources, of which its own are the last.
        load.buffers = sources[-len(load.entries) :]
        share_loads(channel, {channel.rank: load})


class _Receiver:
    """Fetches each part when the unpickler asks for it."""

    def __init__(self, channel: Channel, root: int, device: torch.device | None) -> None:
        self._channel, self._root = channel, root
        self._delivery = Delivery(channel, root, device)
        self._texts: list[str] = []
        self._broken_off: BaseException | None = None

    def receive(self, message: Message) -> Any:
        self._take(message)
        try:
            return self._delivery.value(None if self._delivery.parcel.is_last else self._next_part, self._texts)
        finally:
            if self._broken_off:  # Not the decoder's fault, though it came through the decoder.
                raise self._broken_off from None
            while not self._delivery.parcel.is_last:
                self._take_next()
            self._channel.settled = True

    def _take_next(self) -> None:
        fetch = partial(_fetch, self._channel, self._root)
        while (message := fetch())[0] == LONG_TEXT:
            self._texts.append(join_text(message, fetch))
        self._take(message)

    def _take(self, message: Message) -> None:
        self._delivery.announce(message)
        if self._delivery.load is not NO_LOAD:
            share_loads(self._channel, {self._root: self._delivery.load})

    def _next_part(self) -> Message:
        if self._delivery.parcel.is_last:
            raise EOFError("the skeleton is cut short")
        try:
            self._take_next()
        except BaseException as error:
            self._broken_off = error
            raise
        if self._delivery.error:
            raise self._delivery.error
        return self._delivery.parcel.skeleton
