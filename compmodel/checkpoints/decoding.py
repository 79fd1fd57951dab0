"""The inverse of `encoding`. It calls nothing that `names` does not let pass."""

import base64
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from compmodel import torch_private
from compmodel.checkpoints import shards
from compmodel.checkpoints.errors import CheckpointError
from compmodel.checkpoints.members import Saved
from compmodel.checkpoints.parts import Part, dtype_named
from compmodel.checkpoints.shards import Box, Split
from compmodel.wire.buffers.memory import CPU, allocate


class Wanted:
    """What the program that loads a state wants of it. As it is, that is everything, whole, on the CPU."""

    def device(self, kind: str) -> torch.device:
        """For a tensor that was on this kind of device."""
        return CPU

    def split(self, name: str, shape: list[int], dims: list[int | None] | None) -> Split | None:
        """For a tensor that was split along `dims`, or was no DTensor."""
        return None

    def key(self, name: str) -> str:
        """Under which the tensor to load is stored."""
        return name

    def is_only_copied(self, name: str) -> bool:
        """Whether a view of the stored bytes will do."""
        return False

    def has_entry(self, path: str, key: Any) -> bool:
        """Whether this rank needs an entry of a dict that was spread over the ranks."""
        return True


class Decoder:
    """Decodes values whose tensors lie in `parts`."""

    def __init__(self, parts: Iterable[Part], find: Callable[[str], Any], wanted: Wanted) -> None:
        self._parts, self._find, self._wanted = list(parts), find, wanted
        self._seen: list[Any] = []
        self._tensors: dict[str, torch.Tensor] = {}

    def apart(self, node: Any) -> Any:
        """The value of a node that shares nothing with those around it."""
        outer = self._seen, self._tensors
        self._seen, self._tensors = [], {}
        try:
            return self._decode(node)
        finally:
            self._seen, self._tensors = outer

    def _decode(self, node: Any) -> Any:
        if type(node) is list:
            self._seen.append(items := list[Any]())
            items += self._items(node)
            return items
        if type(node) is not dict:
            return node
        if "tensor" in node:
            return self._tensor(node)
        match node:
            case {"dict": entries}:
                self._seen.append(mapping := dict[Any, Any]())
                mapping.update(self._entries(entries))
                return mapping
            case {"tuple": items}:
                return tuple(self._items(items))
            case {"state": state}:
                return Saved(self.apart(state))
            case {"same": number}:
                return self._seen[number]
            case {"name": name}:
                self._seen += [found := self._find(name)] * ("object" in node)
                return found
            case {"object": name}:
                return self._object(self._find(name), node)
            case {"spread": path}:
                entries = {
                    key: item for part in self._parts for key, item in part.values.get("spread", {}).get(path, ())
                }
                return {key: self.apart(entries[key]) for key in sorted(entries) if self._wanted.has_entry(path, key)}
            case {"set": items}:
                return set(self._items(items))
            case {"frozenset": items}:
                return frozenset(self._items(items))
            case {"int": digits}:
                return int(digits, 16)
            case {"float": bits}:
                return struct.unpack(">d", bytes.fromhex(bits))[0]
            case {"bytes": text}:
                return base64.b64decode(text)
            case {"dtype": name}:
                return dtype_named(name)
            case {"sparse": parts, "shape": shape, "coalesced": is_coalesced}:
                indices, values = self._items(parts)
                return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)
            case {"sparse": parts, "shape": shape, "layout": layout}:
                outer, inner, values = self._items(parts)
                options = {"layout": vars(torch)[layout], "device": values.device, "check_invariants": True}
                return torch.sparse_compressed_tensor(outer, inner, values, shape, **options)
            case {"objects": items, "of": "O" | "T" as code, "shape": shape}:
                return np.fromiter(self._items(items), object, len(items)).astype(code).reshape(shape)
            case {"scalar": data, "of": dtype}:
                return self._array(bytes.fromhex(data), dtype, [])[()]
            case {"array": name, "of": dtype, "shape": shape}:
                return self._array(self._pieces(name)[0][1].numpy(), dtype, shape)
        raise ValueError(f"a value with the keys {list(node)} is of no known kind")

    def _items(self, nodes: list[Any]) -> list[Any]:
        return [self._decode(node) if type(node) in (dict, list) else node for node in nodes]

    def _entries(self, entries: list[Any]) -> Iterable[tuple[Any, Any]]:
        return zip(*map(self._items, entries), strict=True)

    def _object(self, function: Any, node: Mapping[str, Any]) -> Any:
        number = len(self._seen)
        self._seen.append(None)
        if "new" in node:
            value = function.__new__(function, *self._items(node["new"]))
        else:
            value = function(*self._items(node["call"]))
        self._seen[number] = value
        if "items" in node:
            type(value).extend(value, self._items(node["items"]))
        for key, item in self._entries(node.get("entries", [])):
            value[key] = item
        if "attributes" in node:
            _set_attributes(value, self._decode(node["attributes"]))
        return value

    def _array(self, data: Any, description: Any, shape: list[int]) -> Any:
        dtype = np.lib.format.descr_to_dtype(self._decode(description))
        if dtype.hasobject:  # Its bytes would be taken for pointers.
            raise ValueError("an array of objects is stored as bytes")
        return (
            np.ndarray(shape, dtype, data if len(data) else None).copy() if dtype.itemsize else np.zeros(shape, dtype)
        )

    def _tensor(self, node: Mapping[str, Any]) -> torch.Tensor:
        name = node["tensor"]
        if (tensor := self._tensors.get(name)) is None:
            tensor = self._tensors[name] = self._data(name, node)
        if len(node) == 1:
            return tensor
        kind = self._find(node["class"]) if "class" in node else Parameter if "parameter" in node else None
        if kind is not None:
            tensor = torch_private.make_subclass(kind, tensor, "requires_grad" in node)
        elif "requires_grad" in node:
            tensor = tensor.detach().requires_grad_()
        vars(tensor).update(self._entries(node.get("attributes", [])))
        return tensor

    def _data(self, name: str, node: Mapping[str, Any]) -> torch.Tensor:
        pieces, is_split = self._pieces(self._wanted.key(name)), "split" in node
        shape = node["shape"] if is_split else list(pieces[0][1].shape)
        dtype = dtype_named(node["of"]) if is_split else pieces[0][1].dtype
        if split := self._wanted.split(name, shape, node.get("split")):
            return shards.distribute(pieces, shape, dtype, split, name)  # type: ignore[no-any-return]
        if not is_split and len(node) == 1 and self._wanted.is_only_copied(name):
            return pieces[0][1]
        device = self._wanted.device(node["device"]) if "device" in node else CPU
        if not is_split:
            return allocate(dtype, shape, device, node.get("order", ())).copy_(pieces[0][1])  # type: ignore[union-attr]
        whole = torch.empty(shape, dtype=dtype, device=device)
        shards.fill([((0,) * len(shape), whole)], pieces, name)
        return whole

    def _pieces(self, name: str) -> list[Box]:
        if places := self._places.get(name):
            return [(offsets, part.tensor(key)) for offsets, (part, key) in places.items()]
        for part in self._parts:
            if name in part:
                tensor = part.tensor(name)
                return [((0,) * tensor.ndim, tensor)]
        return []

    @cached_property
    def _places(self) -> dict[str, dict[tuple[int, ...], tuple[Part, str]]]:
        """Several ranks may have stored the same piece."""
        found: dict[str, dict[tuple[int, ...], tuple[Part, str]]] = {}
        for part in self._parts:
            for key, (name, offsets) in part.places():
                found.setdefault(name, {}).setdefault(offsets, (part, key))
        return found


def _set_attributes(value: Any, state: Any) -> None:
    if callable(value) and hasattr(value, "__qualname__"):
        raise CheckpointError(f"it would change {value.__qualname__} itself")
    if hasattr(type(value), "__setstate__"):
        type(value).__setstate__(value, state)
        return
    attributes, slots = state if type(state) is tuple else (state, None)
    if attributes:
        vars(value).update(attributes)
    for name, item in (slots or {}).items():
        object.__setattr__(value, name, item)
