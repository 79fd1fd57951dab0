"""Turns messages back into values. Every name in them passes the type guard."""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from compmodel import limits
from compmodel.wire import guard
from compmodel.wire.encode.pickler import attached
from compmodel.wire.garbage import without_gc
from compmodel.wire.messages import FLOAT, INTEGER, NUMBER, PATH, PICKLE, TEXT, Message
from compmodel.wire.text import decode_text

_ATTACHED = guard.name_of(attached)
_resolved = guard.policy.resolved
_FLOAT_MARK = ord("f")
_LARGE_SKELETON = 16 * limits.KIB


class _Unpickler(pickle.Unpickler):
    arrays: Sequence[Any] = ()
    texts: Sequence[Any] = ()

    def persistent_load(self, number: int) -> Any:
        return self.texts[number]

    def find_class(self, module: str, name: str) -> Any:
        if (key := (module, name)) == _ATTACHED:
            return self.arrays.__getitem__
        # The name is looked up every time, since a notebook may have defined the class anew.
        found = getattr(sys.modules.get(module), name, None)
        return found if found is _resolved.get(key, key) else guard.resolve(module, name)


class _SkeletonReader:
    """A file for the unpickler, over a skeleton that may still be arriving."""

    def __init__(self, first: Message, more: Callable[[], Message] | None) -> None:
        self._rest = memoryview(first)
        self._more = more

    def read(self, size: int) -> Any:
        if size <= len(self._rest):
            data, self._rest = self._rest[:size], self._rest[size:]
            return data
        gathered = bytearray(size if self._more else 0)
        return memoryview(gathered)[: self.readinto(gathered)]

    def readinto(self, buffer: Any) -> int:
        filled, view = 0, memoryview(buffer)
        while filled < len(view):
            if not self._rest:
                if self._more is None:
                    break
                self._rest = memoryview(self._more())
            piece = self.read(min(len(view) - filled, len(self._rest)))
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
        return filled

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("a message holds a text pickle")


def decode(message: Message) -> Any:
    """The value in a message that has no buffers."""
    kind = message[0]
    if kind == PICKLE:
        if len(message) < _LARGE_SKELETON:
            return _Unpickler(io.BytesIO(message)).load()
        return assemble(message, ())
    if kind == NUMBER:
        return (FLOAT if message[1] == _FLOAT_MARK else INTEGER).unpack(message)[2]
    if kind == TEXT:
        return decode_text(message)
    if kind == PATH:
        return Path(decode_text(message))
    raise ValueError(f"a message is of the unknown kind {kind}")


def assemble(
    skeleton: Message, arrays: Sequence[Any], more: Callable[[], Message] | None = None, texts: Sequence[Any] = ()
) -> Any:
    """The value that a skeleton makes of its buffers and long strings. `more` fetches its next part, with theirs."""
    if more is None and not skeleton:
        return arrays[0]
    is_small = more is None and len(skeleton) < _LARGE_SKELETON
    unpickler = _Unpickler(io.BytesIO(skeleton) if is_small else _SkeletonReader(skeleton, more))
    unpickler.arrays, unpickler.texts = arrays, texts
    return unpickler.load() if is_small else without_gc(unpickler.load)
