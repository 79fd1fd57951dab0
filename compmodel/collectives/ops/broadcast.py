"""`broadcast`. A long value travels in parts, one round each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from compmodel.collectives.autograd import dead_end, link_values
from compmodel.collectives.buffers import NO_BUFFERS, Buffers, IncomingValue, all_gather_buffers, decoded, outgoing
from compmodel.collectives.call import Call
from compmodel.collectives.deferred import in_callers_graph
from compmodel.collectives.linear_maps import LinearMap, Tensors, summing
from compmodel.collectives.ops.reduce import ALL_REDUCE
from compmodel.collectives.signature import Finish, Operation
from compmodel.errors import UnsupportedValueError
from compmodel.wire.copies import Parts, snapshot, take_apart, to_device
from compmodel.wire.messages import FOLLOWED, LONG_TEXT, PART, TENSOR, Message
from compmodel.wire.text import join_text

_LONG = (TENSOR, PART, LONG_TEXT)

Follow = Callable[[Call, Callable[[], Parts]], Finish]
"""Makes the `Finish` of a value to whose sender gradients should flow back, from what takes that value apart."""


def broadcast(call: Call, value: Any) -> Finish:
    """The root's value."""
    root = call.signature.root
    assert root is not None
    if root != call.comm.rank:
        if (message := call.agree(b"", root)[0])[0] not in _LONG:
            return partial(decoded, call, root, message)
        return receive_value(
            call,
            root,
            message,
            lambda: call.agree(b"", root)[0],
            lambda sinks: all_gather_buffers(call, {root: sinks}),
            _follow,
        )

    try:
        message, attachments = call.comm.encoder.encode(value, partial(_publish, call))
    except UnsupportedValueError as error:
        call.refuse(error)
    if attachments is None:
        call.agree(message, root)
    else:
        _publish(call, message, attachments.sources)
        if attachments.followed:
            return _follow(call, partial(take_apart, value))
        if call.device is not None:
            return partial(to_device, value, call.device)
    return lambda: value


def from_root(call: Call, like: Tensors) -> LinearMap:
    """A broadcast is a sum to which only the root gives."""
    shares = [1.0] * len(like) if call.comm.rank == call.signature.root else None
    return summing(call.group, ALL_REDUCE, like, shares, gets=True)


def _follow(call: Call, get_parts: Callable[[], Parts]) -> Finish:
    def finish() -> Any:
        parts, is_root = get_parts(), call.comm.rank == call.signature.root
        inputs = parts.tensors if is_root else []
        value = link_values(call, inputs, {0: parts}, from_root(call, parts.tensors))[0]
        return to_device(value, call.device) if is_root and call.device is not None else value

    return in_callers_graph(call, finish)


def _refuse_to_follow(call: Call, get_parts: Callable[[], Parts]) -> Finish:
    return lambda: dead_end(call, get_parts())


def snapshot_on_root(call: Call, value: Any) -> Any:
    """The other ranks' values are never looked at."""
    return snapshot(value) if call.comm.rank == call.signature.root else None


BROADCAST = Operation("broadcast", broadcast, ("src",), snapshot_on_root)


def receive_value(
    call: Call, sender: int, message: Message, fetch: Any, fill: Any, follow: Follow = _refuse_to_follow
) -> Finish:
    """The value that starts with `message`. `fetch()` returns its next message, and `fill` fills a part's `Buffers`."""
    if message[0] not in _LONG:
        return partial(decoded, call, sender, message)
    if message[0] == LONG_TEXT:
        text = join_text(message, fetch)
        return lambda: text
    return _Receiver(IncomingValue(call, sender, message), fetch, fill).receive(call, follow)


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

    def receive(self, call: Call, follow: Follow) -> Finish:
        incoming, may_follow = self._incoming, torch.is_grad_enabled() and call.out is None
        if incoming.header.is_last:
            return (
                follow(call, incoming.take_apart) if may_follow and incoming.header.flags & FOLLOWED else incoming.value
            )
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
        # A value of many parts is built as it arrives, so it has to be taken apart again.
        return follow(call, lambda: take_apart(finish())) if may_follow and incoming.header.flags & FOLLOWED else finish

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
