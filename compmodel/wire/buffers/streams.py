"""A list of buffers, read or written as one run of bytes, a bounded piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from compmodel.wire.buffers.dtypes import Array
from compmodel.wire.buffers.memory import CPU, blocks, bytes_of, copy_into, device_bytes_of, staging_for, tensor_over
from compmodel.wire.buffers.staging import Batch

# A memoryview on the host, or a flat uint8 tensor on a device. Both have a length, slices and slice assignment.
type Span = Any
# Each holds a temporary copy, and would write it to its buffer.
type _Copies = list[Callable[[], None]]


def span_of(array: Array, device: torch.device | None) -> Span | None:
    """The bytes of `array` on the host (`device=None`) or on `device`, if they can be had without a copy."""
    if device is None:
        return bytes_of(array)
    assert isinstance(array, torch.Tensor)
    return device_bytes_of(array) if array.device == device else None


class Stream:
    """Hands out the bytes of `buffers` in order. A buffer that is strided or elsewhere passes through a small copy."""

    def __init__(
        self, buffers: Iterable[Array | memoryview], *, writing: bool = False, device: torch.device | None = None
    ) -> None:
        self._writing = writing
        self._copies: _Copies = []
        self._spans = _spans(buffers, device, writing, self._copies)
        self._rest: Span = b""

    def take(self, size: int) -> list[Span]:
        """The next `size` bytes. They are to be read, or written, before the next call."""
        if self._copies:
            self._flush(keep=1 if len(self._rest) else 0)
        spans, span = [], self._rest
        while (length := len(span)) < size:
            if length:
                spans.append(span)
                size -= length
            span = next(self._spans)
        if size:
            spans.append(span[:size])
        self._rest = span[size:]
        return spans

    def close(self) -> None:
        """Finish the last write."""
        self._flush(keep=0)

    def _flush(self, keep: int) -> None:
        while len(self._copies) > keep:
            write = self._copies.pop(0)
            if self._writing:
                write()


def _spans(buffers: Iterable[Any], device: torch.device | None, writing: bool, copies: _Copies) -> Iterator[Span]:
    """Not a method of `Stream`: that would be a cycle, and would keep the buffers until the next garbage collection."""
    batch = None
    for buffer in buffers:
        if batch:
            if batch.add(buffer):
                continue
            yield from _spans_of_batch(batch, copies)
            batch = None
        if type(buffer) is memoryview:
            if device is None:
                yield buffer
            elif buffer:  # A device's tensor that is received on the host.
                yield from _spans([tensor_over(buffer, torch.uint8)], device, writing, copies)
        elif (span := span_of(buffer, device)) is not None:
            yield span
        elif device is None and (started := Batch(writing)).add(buffer):
            batch = started
        else:
            for block in blocks(buffer):
                copy = staging_for(block, device or CPU)
                if not writing:
                    copy_into(copy, block)
                copies.append(partial(copy_into, block, copy))
                yield span_of(copy, device)
    if batch:
        yield from _spans_of_batch(batch, copies)


def _spans_of_batch(batch: Batch, copies: _Copies) -> Iterator[Span]:
    for tensor in batch.on_host():
        copies.append(batch.write)
        yield bytes_of(tensor)


def pack(spans: Iterable[Span], into: Span, start: int = 0) -> None:
    """Copy `spans` one after another into `into`, from `start`."""
    for span in spans:
        end = start + len(span)
        into[start:end] = span
        start = end


def unpack(data: Span, spans: Iterable[Span]) -> None:
    """Fill `spans` one after another from `data`."""
    start = 0
    for span in spans:
        end = start + len(span)
        span[:] = data[start:end]
        start = end


def joined(buffers: list[Any], size: int) -> bytes:
    """All `size` bytes of small `buffers`."""
    if _are_spans(buffers):
        return b"".join(buffers)
    stream = Stream(buffers)  # It owns the copies until they are joined.
    return b"".join(stream.take(size))


def fill(buffers: list[Any], data: memoryview) -> None:
    """Write all of `data` into `buffers`."""
    if _are_spans(buffers):
        unpack(data, buffers)
    else:
        stream = Stream(buffers, writing=True)
        unpack(data, stream.take(len(data)))
        stream.close()


def _are_spans(buffers: list[Any]) -> bool:
    return {memoryview}.issuperset(map(type, buffers))
