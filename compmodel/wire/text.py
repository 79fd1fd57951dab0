"""Strings on the wire. A long one travels in parts, which are written into a string made at its full size.

Joining the parts would hold the text twice, and so may `+=`. Python can fill a string only through its C API.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator

from compmodel import limits
from compmodel.wire.messages import LONG_TEXT, TEXT, WIDE_TEXT, Message

# Kind, the number of characters, and a bound on the largest.
_HEADER = struct.Struct("<BQI")
_LARGEST_BY_WIDTH = {1: 0xFF, 2: 0xFFFF, 4: 0x10FFFF}
_SAMPLE = 1 << 16

_size, _pointer = ctypes.c_ssize_t, ctypes.c_void_p
# The string is held as a bare pointer, because Python will write only into one that has a single reference.
_new = ctypes.PYFUNCTYPE(_pointer, _size, ctypes.c_uint32)(("PyUnicode_New", ctypes.pythonapi))
_copy = ctypes.PYFUNCTYPE(_size, _pointer, _size, ctypes.py_object, _size, _size)(
    ("PyUnicode_CopyCharacters", ctypes.pythonapi)
)
_release = ctypes.PYFUNCTYPE(None, _pointer)(("Py_DecRef", ctypes.pythonapi))


def encode_text(text: str, kind: bytes = bytes([TEXT])) -> bytes:
    """One message."""
    return kind + text.encode("utf-8", "surrogatepass")


def decode_text(message: Message) -> str:
    """The string in one message."""
    return str(message[1:] if len(message) < limits.KIB else memoryview(message)[1:], "utf-8", "surrogatepass")


def split_text(text: str, size: int) -> Iterator[bytes]:
    """The messages of a long string: a header, and parts of `size` characters."""
    largest = _largest_character(text)
    yield _HEADER.pack(LONG_TEXT, len(text), largest)
    for start in range(0, len(text), size):
        yield (_encode_wide if largest > 0xFF else encode_text)(text[start : start + size])


def _encode_wide(text: str) -> bytes:
    """UTF-16 is nearly how Python stores such text. But it would make two lone surrogates into one character."""
    try:
        return bytes([WIDE_TEXT]) + text.encode("utf-16-le")
    except UnicodeEncodeError:
        return encode_text(text)


def join_text(header: Message, more: Callable[[], Message]) -> str:
    """The string that `split_text` took apart. `more` fetches the next part."""
    _, length, largest = _HEADER.unpack(header)
    pointer, filled = _new(length, largest), 0
    try:
        while filled < length:
            message = more()
            part = str(message[1:], "utf-16-le") if message[0] == WIDE_TEXT else decode_text(message)
            filled += _copy(pointer, filled, part, 0, len(part))
        text: str = ctypes.cast(pointer, ctypes.py_object).value
        return text
    finally:
        _release(pointer)


def _largest_character(text: str) -> int:
    """Python stores a string in the narrowest form that holds it, and equal strings must have the same form."""
    if text.isascii():
        return 0x7F
    if len(text) <= _SAMPLE:
        return ord(max(text))
    # A slice's size shows its width, a hundred times sooner than `max` would.
    starts = (*range(0, len(text) - _SAMPLE, _SAMPLE), len(text) - _SAMPLE)
    return _LARGEST_BY_WIDTH[max(sys.getsizeof(text[start : start + _SAMPLE]) // _SAMPLE for start in starts)]
