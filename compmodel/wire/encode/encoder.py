"""Turns a value into messages."""

from collections.abc import Callable
from pathlib import Path
from pickle import PickleBuffer
from typing import Any

import torch

from compmodel import limits
from compmodel.recursion import require_stack
from compmodel.torch_private import dual_level, is_transforming
from compmodel.wire.buffers.streams import joined
from compmodel.wire.encode.pickler import Attachments, Pickler, TextPickler, holds_long_text
from compmodel.wire.encode.refusals import refusal_to_send
from compmodel.wire.encode.scan import TensorScan, check_no_tangents
from compmodel.wire.garbage import without_gc
from compmodel.wire.messages import (
    BUFFER_HEADER,
    FLOAT,
    INTEGER,
    NUMBER,
    PART,
    PATH,
    TENSOR,
)
from compmodel.wire.text import encode_text, split_text

_LOCAL_PATH = type(Path())
_PATH = bytes([PATH])
# Clearing the pickler's memo takes as long as its largest value needed, so a large one gets a new pickler.
_REUSED_UP_TO = 4 * limits.KIB
# The pickler writes whenever it has this much.
_PICKLE_FRAME = 64 * limits.KIB

Emit = Callable[[bytes, list[Any]], object]


class Encoder:
    """Encodes one value at a time. It is kept between calls, because a pickler costs more than a small value."""

    def __init__(self, part_bytes: int = limits.MIB, inline_factor: int = 1) -> None:
        self._part_bytes, self._inline_factor = part_bytes, inline_factor
        self._reset()

    def _reset(self) -> None:
        self._pickler = Pickler(self._write)
        self._chunks: list[Any] = []
        self._emit: Emit | None = None
        self._emit_error: BaseException | None = None
        self._emitted: int | None = None  # How many buffers have left in parts, once a part has.
        self._emitted_bytes = 0

    def encode(
        self, value: Any, emit: Emit | None = None, inline: bool = True, is_sent: bool = True
    ) -> tuple[bytes, Attachments | None]:
        """The message for `value`, and its buffers. Raises `UnsupportedValueError`.

        With `emit`, a long value leaves in parts while it is being encoded, each with the sources of its buffers.
        That bounds the memory, and lets the receiver decode meanwhile. The last part is returned.
        A value that is only copied or compared is not `is_sent`.
        """
        kind = type(value)
        if kind is str:
            if emit and len(value) > self._part_bytes:
                return self._emit_text(value, emit), None
            return encode_text(value), None
        if kind is float:
            return FLOAT.pack(NUMBER, b"f", value), None
        if kind is int and -(1 << 63) <= value < 1 << 63:
            return INTEGER.pack(NUMBER, b"i", value), None
        if kind is _LOCAL_PATH:
            return encode_text(str(value), _PATH), None

        pickler, chunks = self._pickler, self._chunks
        self._emit, pickler.is_sent = emit, is_sent
        try:
            if dual_level() >= 0 or is_transforming():
                (scan := TensorScan()).dump(value)
                check_no_tangents(scan.found.values())
            if kind is not torch.Tensor or value.__dict__ or pickler.attach_tensor(value) is None:
                if emit and holds_long_text(value):
                    pickler = self._pickler = TextPickler(self._write, self._send_text)
                    chunks.append(b"")
                    self._send(self._emit_chunks)  # An empty part, which says that a skeleton is to come.
                without_gc(pickler.dump, value)
            attachments = pickler.attachments
            if attachments is None and self._emitted is None:
                message = b"".join(chunks)
            else:
                message = self._pack(TENSOR, chunks, inline)
        except BaseException as error:
            is_ours = isinstance(error, Exception) and error is not self._emit_error
            self._reset()
            if is_ours:
                raise refusal_to_send(value, error) from None
            raise
        if len(message) > _REUSED_UP_TO or self._emitted is not None:
            self._reset()
        else:
            pickler.clear_memo()
            chunks.clear()
            pickler.stateful.clear()
            pickler.attachments = pickler.state = self._emit = None
        return message, attachments

    def _emit_text(self, text: str, emit: Emit) -> bytes:
        """Returns the last message, unsent."""
        messages = split_text(text, self._part_bytes)
        message = next(messages)
        for following in messages:
            emit(message, [])
            message = following
        return message

    def _write(self, chunk: Any) -> None:
        if type(chunk) is not bytes:
            chunk = chunk.raw() if type(chunk) is PickleBuffer else memoryview(chunk).cast("B")
        self._chunks.append(chunk)
        if len(chunk) >= _PICKLE_FRAME and self._emit and sum(map(len, self._chunks)) >= self._part_bytes // 4:
            self._send(self._emit_chunks)

    def _send_text(self, text: str) -> None:
        self._send(lambda emit: emit(self._emit_text(text, emit), []))

    def _send(self, send: Callable[[Emit], object]) -> None:
        """Send a part. An error in that comes back through the pickler, so it is noted as not caused by the value."""
        assert self._emit is not None
        require_stack()  # A `RecursionError` in the middle of a round would end the group.
        try:
            send(self._emit)
        except BaseException as error:
            self._emit_error = error
            raise

    def _emit_chunks(self, emit: Emit) -> None:
        # Buffers are attached before the pickler writes their numbers, so none is used before its part.
        *earlier, last = self._chunks
        self._chunks.clear()
        for start in range(0, len(last) or 1, self._part_bytes):
            message = self._pack(PART, [*earlier, memoryview(last)[start : start + self._part_bytes]], inline=True)
            attachments = self._pickler.attachments or Attachments()
            sources = attachments.sources[self._emitted :]
            earlier, self._emitted, self._emitted_bytes = [], len(attachments.lines), attachments.nbytes
            emit(message, sources)

    def _pack(self, kind: int, skeleton: list[Any], inline: bool) -> bytes:
        attachments = self._pickler.attachments or Attachments()
        nbytes = attachments.nbytes - self._emitted_bytes
        inline = not nbytes or (inline and attachments.on_host and nbytes <= limits.INLINE_BYTES * self._inline_factor)
        manifest = b"\n".join(attachments.lines[self._emitted :])
        data = joined(attachments.sources[self._emitted :], nbytes) if inline else b""
        header = BUFFER_HEADER.pack(kind, inline, attachments.flags, len(manifest), sum(map(len, skeleton)))
        return b"".join((header, manifest, *skeleton, data))
