"""`broadcast`. A long value travels in parts, one round each."""

from collections.abc import Callable
from functools import partial
from typing import Any

from compmodel.collectives.buffers import NO_BUFFERS, Buffers, IncomingValue, all_gather_buffers, decoded, outgoing
from compmodel.collectives.call import Call
from compmodel.collectives.signature import Finish, Operation
from compmodel.errors import UnsupportedValueError
from compmodel.wire.copies import snapshot, to_device
from compmodel.wire.messages import LONG_TEXT, PART, TENSOR, Message
from compmodel.wire.text import join_text

_LONG = (TENSOR, PART, LONG_TEXT)


def broadcast(call: Call, value: Any) -> Finish:
    """The root's value."""
    root = call.signature.root
    assert root is not None
    if root != call.comm.rank:
        if (message := call.agree(b"", root)[0])[0] not in _LONG:
            return partial(decoded, call, root, message)
        return receive_value(
            call, root, message, lambda: call.agree(b"", root)[0], lambda sinks: all_gather_buffers(call, {root: sinks})
        )

    try:
        message, attachments = call.comm.encoder.encode(value, partial(_publish, call))
    except UnsupportedValueError as error:
        call.refuse(error)
    if attachments is None:
        call.agree(message, root)
    else:
        _publish(call, message, attachments.sources)
        if call.device is not None:
            return partial(to_device, value, call.device)
    return lambda: value


def snapshot_on_root(call: Call, value: Any) -> Any:
    """The other ranks' values are never looked at."""
    return snapshot(value) if call.comm.rank == call.signature.root else None


BROADCAST = Operation("broadcast", broadcast, ("src",), snapshot_on_root)


def receive_value(call: Call, sender: int, message: Message, fetch: Any, fill: Any) -> Finish:
    """The value that starts with `message`. `fetch()` returns its next message, and `fill` fills a part's `Buffers`."""
    if message[0] not in _LONG:
        return partial(decoded, call, sender, message)
    if message[0] == LONG_TEXT:
        text = join_text(message, fetch)
        return lambda: text
    return _Receiver(IncomingValue(call, sender, message), fetch, fill).receive()


def _publish(call: Call, message: bytes, sources: list[Any]) -> None:
    call.agree(message, call.comm.rank)
    if sources and (buffers := outgoing(message, sources)) is not NO_BUFFERS:
        all_gather_buffers(call, {call.comm.rank: buffers})


class _Receiver:
    """Fetches each part when the unpickler asks for it."""

    def __init__(self, incoming: IncomingValue, fetch: Callable[[], Message], fill: Callable[[Buffers], None]) -> None:
        self._incoming, self._fetch, self._fill = incoming, fetch, fill
        self._texts: list[str] = []
        self._broken_off: BaseException | None = None
        self._receive_buffers()

    def receive(self) -> Finish:
        if self._incoming.header.is_last:
            return self._incoming.value
        try:
            value = self._incoming.value(self._next_part, self._texts)
        except UnsupportedValueError as error:
            if self._broken_off:  # Not the decoder's fault, though it came through the decoder.
                raise self._broken_off from None
            finish = partial(_raise, error)
        else:
            finish = partial(lambda: value)
        while not self._incoming.header.is_last:
            self._take_next()
        return finish

    def _take_next(self) -> None:
        while (message := self._fetch())[0] == LONG_TEXT:
            self._texts.append(join_text(message, self._fetch))
        self._incoming.take(message)
        self._receive_buffers()

    def _receive_buffers(self) -> None:
        if self._incoming.buffers is not NO_BUFFERS:
            self._fill(self._incoming.buffers)

    def _next_part(self) -> Message:
        if self._incoming.header.is_last:
            raise EOFError("the skeleton is cut short")
        try:
            self._take_next()
        except BaseException as error:
            self._broken_off = error
            raise
        if self._incoming.error:
            raise self._incoming.error
        return self._incoming.header.skeleton


def _raise(error: Exception) -> None:
    raise error
