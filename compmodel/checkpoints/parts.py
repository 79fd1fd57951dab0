"""A part of a state: named tensors and one JSON value, laid out as a safetensors file.

A kept copy holds these very bytes, so saving one is a plain write, and memory and disk have one reader.
"""

import bisect
import json
import math
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import xxhash

from compmodel.checkpoints.errors import Damaged
from compmodel.wire.buffers.memory import CPU, blocks, bytes_at, bytes_of, tensor_over

_CODES = {
    torch.bool: "BOOL", torch.uint8: "U8", torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64",
    torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64", torch.complex64: "C64",
    torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
# Where torch.distributed.checkpoint looks for the places of shards in safetensors files.
_PLACES = "DCP_SHARDING_INFO"
_MEMORY = bytes_at(1, sys.maxsize - 1)
_LENGTH_BYTES, ALIGNMENT = 8, 64


class Place(NamedTuple):
    """Where a piece lies in a larger tensor."""

    name: str
    offsets: tuple[int, ...]


def dump_json(value: Any) -> bytes:
    """Compact JSON that keeps every string exactly."""
    text = json.dumps(value, ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":"))
    return text.encode("utf-8", "surrogatepass")


def name_dtype(dtype: torch.dtype) -> str:
    """`float32`."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """The inverse of `name_dtype`."""
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"this torch has no dtype {name!r}")
    return dtype


class Table:
    """Where each tensor of a part lies. It is used again while their names, dtypes and shapes stay the same."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], places: Mapping[str, Place]) -> None:
        self._signature = _signature(tensors, places)
        # Wider dtypes first, which aligns them all with no gaps.
        self.names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
        self.sizes, self.edges = [tensors[name].nbytes for name in self.names], [0]
        entries, self.dtypes, self.places = {}, {}, {}
        for name in self.names:
            tensor, start = tensors[name], self.edges[-1]
            self.edges.append(start + tensor.nbytes)
            code, shape = _CODES.get(tensor.dtype), list(tensor.shape)
            if code is None:
                code, shape, self.dtypes[name] = "U8", [*shape, tensor.itemsize], name_dtype(tensor.dtype)
            entries[name] = {"dtype": code, "shape": shape, "data_offsets": self.edges[-2:]}
            if places:
                of, offsets = places.get(name) or (name, [0] * tensor.ndim)
                self.places[name] = {"saved_offsets": offsets, "of": of}
        self.text = json.dumps(entries, separators=(",", ":")).encode()[1:-1]
        self.digest = xxhash.xxh3_128_digest(self.text + dump_json([self.dtypes, self.places]))

    def fits(self, tensors: Mapping[str, torch.Tensor], places: Mapping[str, Place]) -> bool:
        """Whether it describes these."""
        return self._signature == _signature(tensors, places)


def _signature(tensors: Mapping[str, torch.Tensor], places: Mapping[str, Place]) -> list[Any]:
    return [list(tensors), list(map(attrgetter("dtype", "shape"), tensors.values())), places]


class Draft:
    """A part that is about to be written. Its tensors are still the program's."""

    def __init__(
        self, values: Any, tensors: dict[str, torch.Tensor], table: Table, addresses: Mapping[str, int] = {}
    ) -> None:
        self.tensors, self.table = tensors, table
        self.text = dump_json(values)
        self._spans = [
            _MEMORY[start - 1 : start - 1 + size] if (start := addresses.get(name)) else bytes_of(tensors[name])
            for name, size in zip(table.names, table.sizes, strict=True)
        ]

    def replace(self, others: Mapping[str, torch.Tensor]) -> None:
        """Take other tensors of the same dtypes and shapes."""
        for index, name in enumerate(self.table.names if others else ()):
            if name in others:
                self.tensors[name], self._spans[index] = others[name], bytes_of(others[name])

    def _header(self, label: str) -> list[bytes]:
        """In pieces. The label names the tensor of values, which readers that join files want to differ in each."""
        table, key = self.table, f"<{label}>"
        start, size = table.edges[-1], len(self.text)
        metadata = {"format": "pt", "values": key}
        if table.dtypes:
            metadata["dtypes"] = json.dumps(table.dtypes)
        if table.places:
            metadata[_PLACES] = json.dumps(table.places | {key: {"saved_offsets": [0], "of": key}})
        rest = {"__metadata__": metadata, key: {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}}
        pieces = [dump_json(rest)[:-1], b"," * bool(table.text), table.text, b"}"]
        pieces.append(b" " * (-(_LENGTH_BYTES + sum(map(len, pieces))) % ALIGNMENT))
        return [sum(map(len, pieces)).to_bytes(_LENGTH_BYTES, "little"), *pieces]

    def size(self, label: str) -> int:
        """That of its image."""
        return sum(map(len, self._header(label))) + self.table.edges[-1] + len(self.text)

    def digest(self, skipped: Collection[str] = ()) -> bytes:
        """Equal for equal parts, leaving out the contents of the `skipped` tensors."""
        hashed = xxhash.xxh3_128(self.table.digest + self.text)
        for name, span in zip(self.table.names, self._spans, strict=True):
            if name not in skipped:
                feed(hashed, self.tensors[name]) if span is None else hashed.update(span)
        return hashed.digest()

    def write(self, label: str, image: memoryview, stripe: int = 0, stripes: int = 1) -> None:
        """Fill one of the `stripes` of the part's `image`. Ranks that hold equal parts do one each."""
        names, edges, data = self.table.names, self.table.edges, image
        for piece in self._header(label):
            if stripe == 0:
                data[: len(piece)] = piece
            data = data[len(piece) :]
        if stripe == 0:
            data[edges[-1] :] = self.text
        first, last = (bisect.bisect_left(edges, edges[-1] * cut // stripes) for cut in (stripe, stripe + 1))
        for name, span, start, stop in zip(
            names[first:last], self._spans[first:], edges[first:], edges[first + 1 :], strict=False
        ):
            if span is not None:
                data[start:stop] = span
            elif stop > start:
                tensor = self.tensors[name]
                target, filled = tensor_over(data[start:stop], tensor.dtype), 0
                for block in blocks(tensor.detach()):  # A device would first make all of a strided tensor contiguous.
                    target[filled : (filled := filled + block.numel())].view(block.shape).copy_(block)

    def image(self, label: str) -> bytearray:
        """The whole part, in memory of its own."""
        self.write(label, memoryview(image := bytearray(self.size(label))))
        return image


def feed(hashed: xxhash.xxh3_128, tensor: torch.Tensor) -> None:
    """Add a tensor's elements to a hash."""
    if (span := bytes_of(tensor)) is not None:
        hashed.update(span)
    elif tensor.numel():
        for block in blocks(tensor.detach()):
            feed(hashed, torch.empty(block.shape, dtype=block.dtype, device=CPU).copy_(block))


class Part:
    """Reads the image of a part. Its tensors are views of that."""

    def __init__(self, image: memoryview) -> None:
        self.image = image
        start = _LENGTH_BYTES + int.from_bytes(image[:_LENGTH_BYTES], "little")
        self._entries, self._data = json.loads(bytes(image[_LENGTH_BYTES:start])), image[start:]
        metadata = self._entries.pop("__metadata__")
        self._values = self._span(self._entries.pop(metadata["values"]))
        self._dtypes = json.loads(metadata.get("dtypes", "{}"))
        self._places = json.loads(metadata.get(_PLACES, "{}"))

    def __contains__(self, key: str) -> bool:
        return key in self._entries and not self._places

    @cached_property
    def values(self) -> Any:
        """Its JSON value."""
        return json.loads(bytes(self._values))

    def places(self) -> Iterator[tuple[str, Place]]:
        """The key of each piece of a larger tensor, and where it lies."""
        for key, place in self._places.items():
            yield key, Place(place["of"], tuple(place["saved_offsets"]))

    def tensor(self, key: str) -> torch.Tensor:
        """The tensor or piece under a key."""
        entry = self._entries[key]
        dtype, shape, span = _DTYPES[entry["dtype"]], entry["shape"], self._span(entry)
        if key in self._dtypes:
            dtype, shape = dtype_named(self._dtypes[key]), shape[:-1]
        if len(span) != math.prod(shape) * dtype.itemsize:
            raise Damaged(f"the bytes of {key} are not those of its shape")
        if not span:
            return torch.empty(shape, dtype=dtype, device=CPU)
        flat = torch.frombuffer(span, dtype=dtype)
        return flat if len(shape) == 1 else flat.view(shape)

    def _span(self, entry: Mapping[str, Any]) -> memoryview:
        start, stop = entry["data_offsets"]
        return self._data[start:stop]
