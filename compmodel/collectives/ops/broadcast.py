"""`broadcast`. A long value travels in parts, one round each."""

from functools import partial
from typing import Any

from compmodel.collectives.buffers import NO_BUFFERS, IncomingValue, all_gather_buffers, decoded, outgoing
from compmodel.collectives.call import Call
from compmodel.collectives.signature import Finish, Operation
from compmodel.errors import UnsupportedValueError
from compmodel.wire.copies import snapshot, to_device
from compmodel.wire.messages import LONG_TEXT, PART, TENSOR, Message
from compmodel.wire.text import join_text


def broadcast(call: Call, value: Any) -> Finish:
    """The root's value."""
    root = call.signature.root
    assert root is not None
    if root != call.comm.rank:
        message = call.agree(b"", root)[0]
        kind = message[0]
        if kind in (TENSOR, PART):
            return _Receiver(call, root, message).receive()
        if kind == LONG_TEXT:
            text = join_text(message, partial(_fetch, call, root))
            return lambda: text
        return partial(decoded, call, root, message)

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


def _fetch(call: Call, root: int) -> Message:
    return call.agree(b"", root)[0]


def _publish(call: Call, message: bytes, sources: list[Any]) -> None:
    call.agree(message, call.comm.rank)
    if sources and (buffers := outgoing(message, sources)) is not NO_BUFFERS:
        all_gather_buffers(call, {call.comm.rank: buffers})


class _Receiver:
    """Fetches each part when the unpickler asks for it."""

    def __init__(self, call: Call, root: int, message: Message) -> None:
        self._call, self._root = call, root
        self._incoming = IncomingValue(call, root, message)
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
        fetch = partial(_fetch, self._call, self._root)
        while (message := fetch())[0] == LONG_TEXT:
            self._texts.append(join_text(message, fetch))
        self._incoming.take(message)
        self._receive_buffers()

    def _receive_buffers(self) -> None:
        if self._incoming.buffers is not NO_BUFFERS:
            all_gather_buffers(self._call, {self._root: self._incoming.buffers})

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
