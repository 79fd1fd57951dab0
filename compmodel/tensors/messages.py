"""Tensors as strict JSON, for logs and for peers that are not Python. `docs/tensors.md` defines the format.

Users store these messages: whatever was once written must stay readable.
"""

import itertools
import json
import math
import operator
import re
import reprlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from compmodel import limits
from compmodel.reporting import name_type
from compmodel.wire.buffers.dtypes import TENSOR_TYPE_NAMES, types_guard
from compmodel.wire.buffers.placeholders import describe_buffer, read_buffer
from compmodel.wire.garbage import without_gc

MAX_VALUES = 1 << 25
MAX_LENGTH = 1 << 30
# For the commas outside `data`: the other fields, and a logger's own.
_SPARE_COMMAS = 1 << 16

_FIELDS = ("torch_type", "data", "shape", "id", "owners", "is_pointer")
# JSON has no numbers for these. `json.dumps` spells them so, and JavaScript's `Number` reads them.
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# Past this, a number written as 1e17 may have been rounded by the time it is parsed.
_EXACT_IN_FLOAT = 2**53
_MINUS_ZERO = re.compile(r"-0(?![.eE])")


class _UnknownTypeError(ValueError, TypeError):
    """A bad message, like any other, and also a refusal by `types_guard`."""


def to_message(
    tensor: torch.Tensor,
    *,
    id: int | str | None = None,  # noqa: A002
    owners: Sequence[int | str] | None = None,
) -> str:
    """One line of strict JSON, from which `from_message` rebuilds the tensor. `id` and `owners` are only labels."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"a message holds a tensor, not {name_type(type(tensor))}. Use torch.as_tensor first.")
    if tensor.dtype not in TENSOR_TYPE_NAMES:
        known = ", ".join(map(str, TENSOR_TYPE_NAMES))
        raise TypeError(f"a message cannot hold {tensor.dtype}. Cast the tensor to one of {known}.")
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no data for a message")
    _check_count(tensor.shape)
    message = {"torch_type": TENSOR_TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data": _nested(tensor)}
    labels = {"id": id, "owners": None if owners is None else list(owners)}
    text = json.dumps(message | {key: label for key, label in labels.items() if label is not None}, allow_nan=False)
    _check_length(text)
    return text


def from_message(message: str | bytes | Mapping[str, Any]) -> torch.Tensor:
    """A new CPU tensor, from a message's text or its parsed dict. A bad message is a `ValueError` that names the field.

    Without `shape`, the nesting of `data` gives it. The sender's `id` and `owners` are never adopted.
    """
    try:
        return without_gc(_read, message)
    except MemoryError:
        pass  # Raising outside the handler frees what had been parsed.
    raise ValueError("the message does not fit in this process's memory once it is parsed. Split the tensor.")


def _read(message: Any) -> torch.Tensor:
    is_text = isinstance(message, str | bytes | bytearray)
    fields: Any = _parse(message) if is_text else message
    _check_fields(fields)
    try:
        dtype = types_guard(fields["torch_type"]).dtype
    except TypeError as error:
        raise _UnknownTypeError(f"field 'torch_type': {error}") from None
    nesting = _nesting(fields["data"])
    shape = _checked_shape(fields.get("shape"), nesting, dtype)
    values = _flattened(fields["data"], nesting)
    tensor = _floats(values, dtype, is_text) if dtype.is_floating_point else _integers(values, dtype)
    if isinstance(tensor, int):
        kind = TENSOR_TYPE_NAMES[dtype]
        _refuse("data", f"{_place(tensor, nesting)} is {reprlib.repr(values[tensor])}, which does not fit a {kind}")
    return tensor.reshape(shape)


def _nested(tensor: torch.Tensor) -> Any:
    dense = tensor.detach().to_dense()
    return dense.tolist() if dense.flatten().isfinite().all() else _spelt_out(dense.tolist())


def _spelt_out(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(_spelt_out, data))
    return data if math.isfinite(data) else json.dumps(data)


def _refuse(field: str, problem: str) -> NoReturn:
    raise ValueError(f"field {field!r}: {problem}")


def _check_length(text: str | bytes) -> None:
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the message is {len(text)} long, past the limit of {MAX_LENGTH}. Split the tensor.")


def _check_count(shape: Sequence[int]) -> None:
    if len(shape) > limits.MAX_DIMENSIONS:
        _refuse("data", f"it is nested past the limit of {limits.MAX_DIMENSIONS} dimensions")
    # The widest level counts, since (n, 0) has no values but n lists.
    if max(itertools.accumulate(shape, operator.mul), default=1) > MAX_VALUES:
        _refuse("data", f"shape {list(shape)} is past the limit of {MAX_VALUES} values. Split the tensor.")


def _parse(text: Any) -> Any:
    _check_length(text)
    try:
        if not isinstance(text, str):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        # Parsed, a value takes up to thirty times its text. Each one but the last is followed by a comma.
        if text.count(",") > MAX_VALUES + _SPARE_COMMAS:
            raise ValueError(f"the message is past the limit of {MAX_VALUES} values. Split the tensor.")
        return json.loads(
            text.removeprefix("\ufeff"),
            # Python's own `json.dumps` writes a bare NaN. This reads it as the string that it should have been.
            parse_constant=str,
            parse_int=_signed_int if _MINUS_ZERO.search(text) else None,
            object_pairs_hook=_without_repeats,
        )
    except RecursionError:
        raise ValueError(f"the message is nested past the limit of {limits.MAX_DIMENSIONS} dimensions") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"the message is not text: {error}. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20]
        raise ValueError(
            f"the message is not one strict JSON document: {error}, at {repr(found) if found else 'its end'}"
        ) from None


def _signed_int(literal: str) -> float:
    """Go and C write a negative zero as `-0`, whose sign an integer would lose."""
    return -0.0 if literal == "-0" else int(literal)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers differ on which of two equal keys counts."""
    fields = {}
    for key, value in pairs:
        if key in fields and key in _FIELDS:
            _refuse(key, "it is given twice")
        fields[key] = value
    return fields


def _check_fields(fields: Any) -> None:
    if not isinstance(fields, Mapping):
        raise ValueError(f"a message is a JSON object with 'torch_type' and 'data', not {reprlib.repr(fields)}")
    # Unknown fields are passed over, as a logger adds its own. A misspelt "Shape" must not be.
    for key in fields:
        if key not in _FIELDS and isinstance(key, str):
            for field in _FIELDS:
                if field not in fields and _letters(key) == _letters(field):
                    _refuse(field, f"it is spelt {key!r}, and must be spelt exactly")
    if not isinstance(fields.get("is_pointer"), bool | None):
        _refuse("is_pointer", f"it is {reprlib.repr(fields['is_pointer'])}, and must be true or false")
    if fields.get("is_pointer") and fields.get("data") is None:
        _refuse("data", "it is missing, since 'is_pointer' is true. Ask the owner for the tensor itself.")
    for field in ("torch_type", "data"):
        if fields.get(field) is None:
            _refuse(field, "it is missing")


def _letters(key: str) -> str:
    return "".join(filter(str.isalpha, key)).lower()


def _nesting(data: Any) -> list[int]:
    """The shape that `data` has, if it is as regular as its first entries promise."""
    lengths: list[int] = []
    while isinstance(data, list | tuple) and len(lengths) <= limits.MAX_DIMENSIONS:
        lengths.append(len(data))
        data = data[0] if data else None
    _check_count(lengths)
    return lengths


def _checked_shape(shape: Any, nesting: list[int], dtype: torch.dtype) -> Sequence[int]:
    if shape is None:
        return nesting
    if not isinstance(shape, list | tuple) or not all(map(_is_whole, shape)):
        _refuse("shape", f"it is {reprlib.repr(shape)}, and must be a list of integers")
    shape = list(map(int, shape))
    # An empty list cannot show the sizes that lie within it.
    if (shape[: len(nesting)] if 0 in nesting else shape) != nesting:
        _refuse("shape", f"it is {reprlib.repr(shape)}, but 'data' is nested as {nesting}")
    try:
        return read_buffer(describe_buffer(dtype, shape))[1]
    except ValueError as error:
        _refuse("shape", str(error))


def _flattened(data: Any, nesting: list[int]) -> list[Any]:
    level = [data]
    for depth, length in enumerate(nesting):
        for index, row in enumerate(level):
            if not isinstance(row, list | tuple) or len(row) != length:
                place = _place(index, nesting[:depth])
                _refuse("data", f"it is ragged: {place} is {reprlib.repr(row)}, and must be a list of {length}")
        level = list(itertools.chain.from_iterable(level))
    return level


def _place(index: int, nesting: list[int]) -> str:
    """`data[1][0]`, for an index into the flattened data."""
    steps = []
    for length in reversed(nesting):
        index, step = divmod(index, length)
        steps.append(f"[{step}]")
    return "data" + "".join(reversed(steps))


def _is_whole(value: Any) -> bool:
    """JSON has one kind of number, so 2.0 is an integer too."""
    return type(value) is int or (isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_IN_FLOAT)


def _integers(values: list[Any], dtype: torch.dtype) -> torch.Tensor | int:
    """The values as a flat tensor, or the index of the first that does not fit."""
    is_bool = dtype is torch.bool
    low, high = (0, 1) if is_bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for index, value in enumerate(values):
        if not (_is_whole(value) or (is_bool and type(value) is bool)) or not low <= value <= high:
            return index
    return torch.tensor(list(map(int, values)), dtype=dtype, device="cpu")


def _floats(values: list[Any], dtype: torch.dtype, is_text: bool) -> torch.Tensor | int:
    """As `_integers`. A number may be rounded, but not to an infinity."""
    numbers = []
    for index, value in enumerate(values):
        if isinstance(value, str) and value in _NON_FINITE:
            numbers.append(_NON_FINITE[value])
        # In text, only a literal such as 1e999 is parsed as an infinite float.
        elif isinstance(value, float) and not (is_text and math.isinf(value)):
            numbers.append(value)
        elif type(value) is int and abs(value) <= sys.float_info.max:
            numbers.append(float(value))
        else:
            return index
    wide = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    tensor = wide.to(dtype)
    overflows = (tensor.isinf() & wide.isfinite()).nonzero()
    # Which NaN a cast gives depends on the processor.
    return int(overflows[0]) if len(overflows) else tensor.masked_fill_(wide.isnan(), math.nan)
