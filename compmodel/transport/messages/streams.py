"""Packets between hosts, over a model's blocking `send` and `recv`. A thread reads from the peer, and one writes to it.

A transfer is a block of fixed size that starts with its length, and then the rest, if there is more.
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
_BLOCK_BYTES = 1024
_PAYLOAD_START = _LENGTH.size + HEADER.size


class StreamConnection(Connection):
    """`deliver` gets whole packets, or `None` once the connection has ended."""

    is_local = is_heard = False

    def __init__(self, peer: int, model: Any, deliver: Callable[[memoryview | None], None]) -> None:
        super().__init__(peer)
        self.chunk_bytes = self.inline_bytes = limits.CHUNK_BYTES // 4
        self.refusal: Error | None = None
        """The backend's own error, if it will not carry messages."""
        self._model, self._deliver = model, deliver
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
        return NO_SLOT, np.empty(_PAYLOAD_START + max(self.chunk_bytes, _BLOCK_BYTES), np.uint8).data[_PAYLOAD_START:][
            : self.chunk_bytes
        ]

    def post_reserved(self, header: bytes, memory: memoryview, size: int) -> None:
        whole = memoryview(memory.obj)
        whole[:_PAYLOAD_START] = _LENGTH.pack(HEADER.size + size) + header
        self.post(whole[: max(_PAYLOAD_START + size, _BLOCK_BYTES)])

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
            self._deliver(None)

    def _read(self) -> None:
        block = np.empty(_BLOCK_BYTES, np.uint8).data
        tensor = tensor_over(block, torch.uint8)
        while self.loss is None:
            self._model.recv(tensor, self.peer)
            data = np.empty(_LENGTH.size + _LENGTH.unpack_from(block)[0], np.uint8).data
            data[:_BLOCK_BYTES] = block[: len(data)]
            if len(data) > _BLOCK_BYTES:
                self._model.recv(tensor_over(data[_BLOCK_BYTES:], torch.uint8), self.peer)
            self.is_heard = True
            self._deliver(data[_LENGTH.size :])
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
        return memoryview(data.ljust(_BLOCK_BYTES, b"\0"))

    def _send(self, data: memoryview) -> None:
        for part in filter(None, (data[:_BLOCK_BYTES], data[_BLOCK_BYTES:])):
            self._model.send(tensor_over(part, torch.uint8), self.peer)
