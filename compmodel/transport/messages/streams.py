"""Packets between hosts, over a model's blocking `send` and `recv`. A thread reads from the peer, and one writes to it.

A transfer is a block that starts with its length, and then the rest, if there is more. A short one is padded to a whole
block, unless the model's `recv` takes it as it is.
"""

import collections
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from compmodel import limits
from compmodel.errors import Error
from compmodel.transport.messages.packets import HEADER, NO_SLOT, Connection
from compmodel.wire.buffers.memory import tensor_over

_LENGTH = struct.Struct("<Q")
_PADDED_BYTES = 1024
_PAYLOAD_START = _LENGTH.size + HEADER.size


class StreamConnection(Connection):
    """`deliver` gets the connection and whole packets. It marks the connection as heard."""

    is_local = is_heard = False

    def __init__(self, peer: int, model: Any, deliver: Callable[[Connection, memoryview], None]) -> None:
        super().__init__(peer)
        self.chunk_bytes = self.inline_bytes = limits.CHUNK_BYTES // 4
        self.refusal: Error | None = None
        """The backend's own error, if it will not carry messages."""
        self._model, self._deliver = model, deliver
        self._block_bytes = model.short_message_bytes or _PADDED_BYTES
        self._least_bytes = 0 if model.short_message_bytes else _PADDED_BYTES
        self._outgoing: collections.deque[bytes | memoryview] = collections.deque()
        self._has_work, self._is_writing = threading.Event(), False
        self.threads = [
            threading.Thread(target=self._run, args=(task,), name="compmodel-messages", daemon=True)
            for task in (self._read, self._write)
        ]
        for thread in self.threads:
            thread.start()

    def post(self, packet: bytes | memoryview) -> None:
        if self.loss is None:
            self._outgoing.append(packet)
            self._has_work.set()

    def reserve(self) -> tuple[int, memoryview]:
        whole = np.empty(max(_PAYLOAD_START + self.chunk_bytes, self._least_bytes), np.uint8).data
        return NO_SLOT, whole[_PAYLOAD_START : _PAYLOAD_START + self.chunk_bytes]

    def post_reserved(self, header: bytes, memory: memoryview, size: int) -> None:
        whole = memoryview(memory.obj)
        whole[:_PAYLOAD_START] = _LENGTH.pack(HEADER.size + size) + header
        self.post(whole[: max(_PAYLOAD_START + size, self._least_bytes)])

    def is_flushed(self) -> bool:
        """Whether all that the peer will read has been written."""
        return not (self.is_heard and self.loss is None and (self._outgoing or self._is_writing))

    def close(self) -> None:
        """The reading thread ends when the model is closed."""
        self.loss = self.loss or "this rank has finalized"
        self._outgoing.clear()
        self._has_work.set()

    def _run(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            self.loss, self.refusal = self.loss or str(error), error if isinstance(error, Error) else None
            self._has_work.set()

    def _read(self) -> None:
        block = np.empty(self._block_bytes, np.uint8).data
        tensor = tensor_over(block, torch.uint8)
        while self.loss is None:
            self._model.recv(tensor, self.peer)
            data = np.empty(_LENGTH.size + _LENGTH.unpack_from(block)[0], np.uint8).data
            data[: self._block_bytes] = block[: len(data)]
            if len(data) > self._block_bytes:
                self._model.recv(tensor_over(data[self._block_bytes :], torch.uint8), self.peer)
            self._deliver(self, data[_LENGTH.size :])
            del data

    def _write(self) -> None:
        while self._has_work.wait() and self.loss is None:
            self._has_work.clear()
            self._is_writing = True
            while self._outgoing and self.loss is None:
                self._send(self._next_transfer())
            self._is_writing = False
            if self.loss is not None:
                return

    def _next_transfer(self) -> memoryview:
        if isinstance(first := self._outgoing.popleft(), memoryview):
            return first
        data = bytearray(_LENGTH.size) + first
        while self._outgoing and isinstance(self._outgoing[0], bytes) and len(data) < self.chunk_bytes:
            data += self._outgoing.popleft()
        _LENGTH.pack_into(data, 0, len(data) - _LENGTH.size)
        data += bytes(max(self._least_bytes - len(data), 0))  # `ljust` would copy it all, even with nothing to add.
        return memoryview(data)

    def _send(self, data: memoryview) -> None:
        for part in filter(None, (data[: self._block_bytes], data[self._block_bytes :])):
            self._model.send(tensor_over(part, torch.uint8), self.peer)
