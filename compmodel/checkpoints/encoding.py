"""A state as JSON, with its tensors taken out by name. `docs/checkpoints.md` has the format."""

import base64
import copyreg
import math
import struct
import types
import zoneinfo
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, chain, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from compmodel import torch_private
from compmodel.checkpoints import names
from compmodel.checkpoints.members import Saved, Spread, is_stateful
from compmodel.checkpoints.parts import Place, name_dtype
from compmodel.checkpoints.shards import Split, boxes
from compmodel.collectives.dtensors import is_dtensor, local
from compmodel.errors import UnsupportedValueError
from compmodel.reporting import name_type
from compmodel.wire import guard
from compmodel.wire.buffers.memory import NULL_PAGES, address_of, check_not_freed, memory_order
from compmodel.wire.copies import snapshot

_TEXTS = frozenset({str, bool, type(None)})
_TENSORS = frozenset({torch.Tensor, Parameter})
_STRIDED = torch.strided
_TRAITS = attrgetter("__class__", "requires_grad", "is_cpu", "layout", "is_quantized", "is_nested")
_ORDINARY = {(torch.Tensor, False, True, _STRIDED, False, False)}
_ORDINARY_IN_MODULE = _ORDINARY | {(Parameter, learns, True, _STRIDED, False, False) for learns in (False, True)}
MANY = 32
"""From this many entries on, a dict's tensors are looked at together, which is quicker."""
_LONG_INTEGER = 1 << 64
_NEW = vars(copyreg)["__newobj__"]


class Encoder:
    """Encodes the values of one part. Sharded ones go to the encoder `shards`, and are refused without one.

    What `is_stored` is for a later run too, which must find each class and function by its name.
    """

    def __init__(self, is_stored: bool, shards: "Encoder | None" = None, ranks: Sequence[int] = ()) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.addresses: dict[str, int] = {}
        """Of those that are known to be rows of numbers on the host."""
        self.places: dict[str, Place] = {}
        self.spread: dict[str, list[Any]] = {}
        """Of an encoder of shards: the entries that this rank has of each `Spread`."""
        self.splits: dict[str, Split] = {}
        """Of each DTensor."""
        self.saved: dict[str, Saved] = {}
        self.named: dict[str, Any] = {}
        """The classes and functions that were named."""
        self._shards, self._ranks, self._whole = shards, ranks, set[Split]()
        self._is_stored, self._in_module = is_stored, False
        self._seen: dict[int, tuple[int, Any]] = {}
        self._first_at: dict[int, str] = {}

    def apart(self, value: Any, path: str, in_module: bool = False) -> Any:
        """Encode a value that shares nothing with those around it."""
        outer = self._seen, self._first_at, self._in_module
        self._seen, self._first_at, self._in_module = {}, {}, in_module
        try:
            return self._encode(value, path)
        finally:
            self._seen, self._first_at, self._in_module = outer

    def _encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is dict:
            return self._earlier(value) or {"dict": self._entries(value, path)}
        if kind in _TEXTS:
            return value
        if kind is int:
            return value if -_LONG_INTEGER < value < _LONG_INTEGER else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind in _TENSORS:
            return self._tensor(value, path)
        if kind is list:
            return self._earlier(value) or self._items(value, path)
        return _explained(self._other, value, path)

    def _earlier(self, value: Any) -> Any:
        """Lists, dicts and objects are numbered as they are met. The entry also keeps an id from being used again."""
        if id(value) in self._seen:
            return {"same": self._seen[id(value)][0]}
        self._seen[id(value)] = len(self._seen), value
        return None

    def _items(self, items: Collection[Any], path: str) -> list[Any]:
        if _are_own_nodes(items):
            return list(items)
        return [self._encode(item, f"{path}.{index}") for index, item in enumerate(items)]

    def _entries(self, mapping: dict[Any, Any], path: str) -> list[Any]:
        keys = labels = list(mapping)
        if not _TEXTS.issuperset(map(type, keys)):
            labels = [key if type(key) in (str, int) else index for index, key in enumerate(keys)]
            keys = self._items(keys, path)
        paths, items = [f"{path}.{label}" for label in labels], list(mapping.values())
        return [keys, (len(items) >= MANY and self._in_bulk(items, paths)) or list(map(self._encode, items, paths))]

    def _in_bulk(self, items: list[Any], paths: list[str]) -> list[Any] | None:
        """The nodes of ordinary tensors, or of flat dicts, as modules and optimizers have thousands. Or `None`."""
        if set(map(type, items)) != {dict}:
            return self._tensors_in_bulk(items, paths)
        identities, inner = list(map(id, items)), list(chain.from_iterable(map(dict.values, items)))
        are_new = len(set(identities)) == len(items) and self._seen.keys().isdisjoint(identities)
        if not are_new or set(map(type, chain.from_iterable(items))) != {str}:
            return None
        names = (f"{path}.{key}" for path, item in zip(paths, items, strict=True) for key in item)
        if (nodes := inner if _are_own_nodes(inner) else self._tensors_in_bulk(inner, list(names))) is None:
            return None
        self._seen.update(zip(identities, enumerate(items, len(self._seen)), strict=True))
        edges = pairwise(accumulate(map(len, items), initial=0))
        return [{"dict": [list(item), nodes[start:stop]]} for item, (start, stop) in zip(items, edges, strict=True)]

    def _tensors_in_bulk(self, tensors: list[Any], paths: list[str]) -> list[Any] | None:
        if not (addresses := _ordinary_addresses(tensors, self._in_module)):
            return None
        first_at, named = dict(zip(addresses, paths, strict=True)), dict(zip(paths, tensors, strict=True))
        is_taken = self._first_at.keys() & first_at.keys() or any(map(named.__contains__, self.splits))
        if (
            is_taken
            or not self.tensors.keys().isdisjoint(named.keys())
            or not len(first_at) == len(named) == len(paths)
        ):
            return None
        self._first_at |= first_at
        self.tensors |= named
        self.addresses.update(zip(paths, addresses, strict=True))
        return [{"tensor": path} for path in paths]

    def _other(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is tuple:
            return {"tuple": self._items(value, path)}
        if kind is Saved:
            self.saved[path] = value
            return {"state": self.apart(value.state, path, value.is_module)}
        if kind is Spread:
            shards = self._shards_of(set(value.ranks) <= set(self._ranks))
            shards.spread[path] = [[key, shards.apart(item, f"{path}.{key}")] for key, item in value.entries.items()]
            return {"spread": path}
        if kind is set or kind is frozenset:  # In an order that does not depend on this process's hashes.
            return {kind.__name__: self._items(sorted(value, key=repr), path)}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is torch.dtype:
            return {"dtype": name_dtype(value)}
        if torch.nn.parameter.is_lazy(value):
            raise ValueError("it is uninitialized. Run one batch through its lazy module first")
        if isinstance(value, torch.Tensor) and not torch_private.is_wrapper_class(kind):
            node = self._tensor(value.as_subclass(torch.Tensor), path, vars(value))
            return node if self._in_module else node | {"class": self._name(kind)}
        if is_dtensor(value):
            return self._dtensor(value, path)
        if kind is np.ndarray or (isinstance(value, np.generic) and kind.__module__ == "numpy"):
            return self._array(value, path)
        if isinstance(value, type | types.FunctionType) or (
            hasattr(value, "__qualname__") and guard.is_importable(value)
        ):
            return {"name": self._name(value)}
        return self._earlier(value) or self._object(value, path)

    def _name(self, named: Any) -> str:
        if self._is_stored:
            names.check_findable(named)
        name = names.name_of(named)
        while self.named.setdefault(name, named) is not named:  # Closures share a name.
            name += "'"
        return name

    def _object(self, value: Any, path: str) -> Any:
        """An instance, by the recipe that pickle would follow."""
        kind = type(value)
        if is_stateful(value):
            raise ValueError("inside another object, it could not be loaded in place. Make it a member of its own")
        guard.check_not_rank_bound(kind)
        reducer = copyreg.dispatch_table.get(kind)
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(recipe, str):
            self.named[name := f"{getattr(value, '__module__', kind.__module__)}:{recipe}"] = value
            return {"name": name, "object": None}
        padded: list[Any] = [*recipe, None, None, None, None]
        function, arguments, state, items, entries, setter = padded[:6]
        if kind is zoneinfo.ZoneInfo:  # Its own recipe calls a method.
            function, arguments = kind, (value.key,)
        if setter is not None:
            raise ValueError("its __reduce__ has a function that sets its state")
        node: dict[str, Any] = {"object": self._name(arguments[0] if function is _NEW else function)}
        node["new" if function is _NEW else "call"] = self._items(arguments[function is _NEW :], path)
        if items is not None:
            node["items"] = self._items(list(items), path)
        if entries is not None:
            node["entries"] = self._entries(dict(entries), path)
        if state is not None:
            node["attributes"] = self._encode(state, path)
        return node

    def _array(self, value: Any, path: str) -> Any:
        array = np.asarray(value)
        if array.dtype.hasobject:
            if array.dtype.names:
                raise ValueError("it has fields that hold objects")
            return {"objects": self._items(array.ravel().tolist(), path), "of": array.dtype.char, "shape": array.shape}
        dtype = self._encode(np.lib.format.dtype_to_descr(array.dtype), path)
        if array is not value:
            return {"scalar": value.tobytes().hex(), "of": dtype}
        data = array.reshape(-1) if array.flags.c_contiguous else array.flatten()
        name = self.add(path, torch.from_numpy(data.view(np.uint8) if data.flags.writeable else data.view("B").copy()))
        return {"array": name, "of": dtype, "shape": array.shape}

    def _tensor(self, tensor: torch.Tensor, path: str, attributes: Any = None) -> dict[str, Any]:
        if tensor.layout is not _STRIDED or tensor.is_quantized or tensor.is_nested:
            return _explained(self._sparse, tensor, path)
        is_cpu = tensor.is_cpu
        if (address := tensor.data_ptr() if is_cpu else address_of(tensor)) < NULL_PAGES:
            _explained(_check_has_data, tensor, path)
        name = self._first_at.get(address) if address else None
        if name is None or not _is_same_view(self.tensors[name], tensor):
            name = self._first_at[address] = self.add(path, tensor)
        if self._in_module and type(tensor) is Parameter:  # The module has it already, and only copies into it.
            return {"tensor": name}
        node: dict[str, Any] = {"tensor": name}
        if not is_cpu:
            node["device"] = tensor.device.type
        if not tensor.is_contiguous() and (order := memory_order(tensor)):
            node["order"] = order
        if type(tensor) is Parameter:
            node["parameter"] = True
        if tensor.requires_grad:
            node["requires_grad"] = True
        if not self._in_module and (attributes := attributes or tensor.__dict__):
            node["attributes"] = self._entries(attributes, path)
        return node

    def _sparse(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        data, node = tensor.detach(), dict[str, Any](layout=str(tensor.layout).removeprefix("torch."))
        if tensor.is_sparse:
            parts, node["coalesced"] = list(torch_private.coo_parts(data)), tensor.is_coalesced()
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [data.crow_indices(), data.col_indices(), data.values()]
        elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            parts = [data.ccol_indices(), data.row_indices(), data.values()]
        elif not self._is_stored:  # A copy that stays in this process can be any that a message could carry.
            self._earlier(kept := snapshot(data))
            return {"object": self._name(lambda: snapshot(kept)), "call": []}
        else:
            raise ValueError("it is neither dense nor sparse. Store the dense tensors that it is made of")
        return node | {"sparse": self._items(parts, path), "shape": tuple(tensor.shape)}

    def _dtensor(self, tensor: Any, path: str) -> dict[str, Any]:
        split, shard = Split.of(tensor), local(tensor).detach()
        if any(placement.is_partial() for placement in split.placements):
            raise ValueError("the ranks hold terms of it that are yet to be summed. Store its full_tensor()")
        if shard.is_meta or type(shard) is not torch.Tensor:
            raise ValueError("its shard is on the meta device, or is not a plain tensor")
        shards = self._shards_of(split in self._whole or split.is_held_by(self._ranks))
        self._whole.add(split)
        name = self._unused(path)
        self.splits[name] = split
        if all(dim is None for dim in split.dims) and shard.shape == tensor.shape:
            self.tensors[name] = shard
        else:
            for offsets, box in boxes(shard, split.runs(tensor.shape)):
                shards.places[shards.add(name, box)] = Place(name, offsets)
        return {"tensor": name, "split": split.dims, "shape": tuple(tensor.shape), "of": name_dtype(tensor.dtype)}

    def _shards_of(self, is_whole: bool) -> "Encoder":
        if self._shards is None:
            raise ValueError("it is sharded, and so belongs among the members, where it can be split anew")
        if not is_whole:
            raise ValueError("some of its shards are on ranks outside the State's group. Leave out group=")
        return self._shards

    def add(self, path: str, tensor: torch.Tensor) -> str:
        """Take a tensor, and return its name."""
        name = self._unused(path) if path in self.tensors or path in self.splits else path
        self.tensors[name] = tensor
        return name

    def _unused(self, path: str) -> str:
        name, number = path, 0
        while name in self.tensors or name in self.splits:
            name = f"{path}#{(number := number + 1)}"
        return name


def _are_own_nodes(items: Collection[Any]) -> bool:
    """Whether JSON takes all these values as they are."""
    kinds = set(map(type, items))
    return (
        kinds <= _TEXTS
        or (kinds == {int} and min(items) > -_LONG_INTEGER and max(items) < _LONG_INTEGER)
        or (kinds == {float} and all(map(math.isfinite, items)))
    )


def _ordinary_addresses(tensors: list[Any], in_module: bool) -> list[int] | None:
    """Where the tensors lie, if each is rows of numbers on the host, and its node is only its name."""
    if not _TENSORS.issuperset(map(type, tensors)) or (not in_module and any(map(vars, tensors))):
        return None
    if not (_ORDINARY_IN_MODULE if in_module else _ORDINARY).issuperset(map(_TRAITS, tensors)):
        return None
    methods = torch.Tensor
    if not all(map(methods.is_contiguous, tensors)) or any(map(methods.is_neg, tensors)):
        return None
    addresses = list(map(methods.data_ptr, tensors))
    return addresses if min(addresses) >= NULL_PAGES and not any(map(methods.is_conj, tensors)) else None


def _explained[Node](encode: Callable[[Any, str], Node], value: Any, path: str) -> Node:
    try:
        return encode(value, path)
    except (UnsupportedValueError, RecursionError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedValueError(f"cannot store {path}, a {name_type(type(value))}: {error}") from error


def _check_has_data(tensor: torch.Tensor, path: str) -> None:
    if tensor.is_meta:
        raise ValueError("it is on the meta device. Give it memory first, as to_empty() does")
    check_not_freed(tensor)


def _is_same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Of two tensors at one address."""
    first, second = ((t.device, t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()) for t in (one, other))
    return first == second and one.numel() > 0
