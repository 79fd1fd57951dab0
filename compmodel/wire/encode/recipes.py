"""Pickle recipes for the values whose own would send too much, or bring back something else.

Each one says how to rebuild a value from plain tensors and arrays, which the encoder then takes out of band.
"""

import collections
import copyreg
import dataclasses
import datetime
import decimal
import fractions
import pathlib
import types
import typing
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn import Parameter

from compmodel import torch_private
from compmodel.wire.buffers.dtypes import dtype_named
from compmodel.wire.buffers.memory import check_not_freed
from compmodel.wire.guard import policy, rebuilder

Recipe = Any
_COMPRESSED_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}
# The recipes of these classes leave out the attributes of an instance, or of a subclass's.
_DROP_ATTRIBUTES = (
    *(collections.Counter, collections.defaultdict, datetime.date, datetime.datetime, datetime.time),
    *(datetime.timedelta, decimal.Decimal, fractions.Fraction, pathlib.PurePath),
)
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def reducer_for(kind: type) -> Callable[[Any], Recipe] | None:
    """The function that gives our recipe for instances of `kind`, or `None` if pickle's own is exact."""
    if kind in _BY_EXACT_TYPE:
        return _BY_EXACT_TYPE[kind]
    if issubclass(kind, torch.Tensor):
        return reduce_special_tensor
    if issubclass(kind, BaseException):
        return _reduce_exception
    if kind is not np.ndarray and _has_hooks_of(kind, np.ndarray, np.ma.MaskedArray):
        return _reduce_array_subclass
    if _has_hooks_of(kind, *_SCALARS):
        return _reduce_scalar_subclass
    if kind.__dictoffset__ and _has_hooks_of(kind, *_DROP_ATTRIBUTES):
        return _reduce_with_attributes
    return cloudpickle.Pickler.dispatch_table.get(kind) if policy.anything else None


def recipe_of(value: Any) -> Recipe:
    """The recipe by which an instance travels: ours, or else pickle's."""
    reducer = reducer_for(type(value))
    if reducer and (recipe := reducer(value)) is not NotImplemented:
        return recipe
    reducer = copyreg.dispatch_table.get(type(value))
    return reducer(value) if reducer else value.__reduce_ex__(4)


def _has_hooks_of(kind: type, *bases: type) -> bool:
    """Whether `kind` is pickled just as one of `bases` is, from which it derives."""
    return kind not in copyreg.dispatch_table and any(
        issubclass(kind, base) and all(getattr(kind, hook, None) is getattr(base, hook, None) for hook in _HOOKS)
        for base in bases
    )


def _state_of(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes in an object's `__dict__`, and those in its slots."""
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    return getattr(value, "__dict__", {}), {name: getattr(value, name) for name in slots if hasattr(value, name)}


def with_attributes(value: Any, function: Callable[..., Any], *arguments: Any) -> Recipe:
    """A recipe that also restores the attributes set on `value`."""
    state = _state_of(value)
    return (function, arguments, state, None, None, _set_state) if any(state) else (function, arguments)


def is_in_graph(tensor: torch.Tensor) -> bool:
    """Whether gradients should flow back to a tensor from a gather of it."""
    return tensor.requires_grad and torch.is_grad_enabled() and not isinstance(tensor, Parameter)


def reduce_special_tensor(tensor: torch.Tensor) -> Recipe:
    """The recipe for a subclass, or for a layout other than strided."""
    kind = type(tensor)
    if kind.__reduce_ex__ is Parameter.__reduce_ex__ and kind.__torch_dispatch__ is Parameter.__torch_dispatch__:
        if kind is Parameter and not tensor.__dict__:  # A model has hundreds, so they skip the search for slots.
            return _parameter, (kind, tensor.data, tensor.requires_grad)
        return with_attributes(tensor, _parameter, kind, tensor.data, tensor.requires_grad)
    # Its dense parts stay in the graph, so that a gather can pass their gradients back.
    is_followed = is_in_graph(tensor)
    if is_followed and tensor.layout is torch.jagged:
        return _jagged, (tensor.values(), tensor.offsets(), tensor.lengths(), torch_private.jagged_dim(tensor))  # type: ignore[attr-defined]
    if (
        kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__
        or kind.__torch_dispatch__ is not Parameter.__torch_dispatch__
    ):
        return NotImplemented
    if kind is not torch.Tensor:
        return with_attributes(tensor, _subclass, kind, tensor.as_subclass(torch.Tensor))
    data = tensor if is_followed else tensor.detach()
    if tensor.is_nested:
        return with_attributes(tensor, _nested, list(data.unbind()), tensor.requires_grad)
    if tensor.is_quantized:
        check_not_freed(data)
        function, arguments = data.clone().__reduce_ex__(5)
        return with_attributes(tensor, function, *arguments)
    if tensor.is_mkldnn:
        return with_attributes(tensor, _mkldnn, data.to_dense())
    if tensor.is_sparse:
        data = data.coalesce() if is_followed else data  # Only then does autograd give out the values.
        indices, values = (data.indices(), data.values()) if is_followed else torch_private.coo_parts(data)
        parts = indices, values, tuple(data.shape), data.is_coalesced()
        return with_attributes(tensor, _sparse_coo, *parts, tensor.requires_grad)
    compressed_indices = [getattr(data, part)() for part in _COMPRESSED_PARTS[data.layout]]
    compressed = *compressed_indices, data.values(), tuple(data.shape), data.layout
    return with_attributes(tensor, _sparse_compressed, *compressed, tensor.requires_grad)


def _reduce_storage(storage: Any) -> Recipe:
    """A storage's own recipe calls `torch.load`, which a message may not."""
    dtype = getattr(storage, "dtype", None)
    untyped = storage if dtype is None else torch_private.untyped_storage(storage)
    return _storage, (torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped), dtype)


def _reduce_exception(error: BaseException) -> Recipe:
    """Pickle would call the class with `error.args`, which few classes with their own `__init__` accept."""
    kind: Any = type(error)
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    if kind.__reduce__ is not builtin.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return NotImplemented
    _, arguments, *state = kind.__reduce__(error)
    if kind.__setstate__ is not BaseException.__setstate__:
        return _exception, (kind, builtin, arguments), *state
    attributes, slots = _state_of(error)
    # The rest of the builtin's state, such as an `ImportError`'s name, is set as slots are.
    slots |= {name: part for name, part in (state[0] if state else {}).items() if name not in attributes}
    return _exception, (kind, builtin, arguments), (attributes, slots), None, None, _set_state


def _reduce_array_subclass(array: Any) -> Recipe:
    """numpy's recipe drops a subclass's attributes, and changes the byte order."""
    arguments = type(array), np.ndarray.view(array, np.ndarray)
    if isinstance(array, np.memmap):  # Its attributes describe the file, to which the copy is not mapped.
        return _array_subclass, arguments
    return with_attributes(array, _array_subclass, *arguments)


def _reduce_with_attributes(value: Any) -> Recipe:
    if not value.__dict__:
        return NotImplemented
    function, arguments, _, items, entries = (*value.__reduce_ex__(5), None, None, None)[:5]
    return function, arguments, (value.__dict__, {}), items, entries, _set_state


def _reduce_scalar(scalar: np.generic) -> Recipe:
    """Several times quicker than numpy's recipe, which pickles a whole dtype."""
    return _scalar, (scalar.dtype.char, scalar.tobytes())


def _reduce_scalar_subclass(scalar: np.generic) -> Recipe:
    """numpy's recipe brings back the base class."""
    return with_attributes(scalar, _scalar_subclass, type(scalar), _scalar(scalar.dtype.char, scalar.tobytes()))


def _reduce_mapping_proxy(proxy: "types.MappingProxyType[Any, Any]") -> Recipe:
    """Pickle has no recipe for it."""
    return _mapping_proxy, (dict(proxy),)


def _reduce_forward_reference(reference: Any) -> Recipe:
    """Pickle's own recipe would take the namespace in which it was written."""
    return _forward_reference, (reference.__forward_arg__, reference.__forward_module__)


def _reduce_marker(marker: Any) -> Recipe:
    """By name. Before Python 3.15 made sentinels of them, pickle would make a second `dataclasses.MISSING`."""
    return next((name for name in ("MISSING", "KW_ONLY") if getattr(dataclasses, name) is marker), NotImplemented)


_MARKERS = {type(dataclasses.MISSING), type(dataclasses.KW_ONLY), type(typing.NoDefault)}
_SCALARS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
_BY_EXACT_TYPE: dict[type, Callable[[Any], Recipe]] = {
    torch.storage.TypedStorage: _reduce_storage,
    torch.UntypedStorage: _reduce_storage,
    types.MappingProxyType: _reduce_mapping_proxy,
    typing.ForwardRef: _reduce_forward_reference,
    **dict.fromkeys(_SCALARS, _reduce_scalar),
    **dict.fromkeys(_MARKERS, _reduce_marker),
}
NEVER_NAMED = frozenset({types.MappingProxyType, typing.ForwardRef, *_MARKERS})
"""The classes whose instances travel without the class's name, which a message may not call."""


@rebuilder
def small_array(data: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    """An array that lay in the skeleton, in memory of its own."""
    return np.frombuffer(data, dtype_named(dtype)).reshape(shape).copy()  # type: ignore[arg-type]


@rebuilder
def retyped(array: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """An array whose dtype has more to it than a manifest holds, such as fields."""
    return array.view(dtype)


@rebuilder
def _set_state(value: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, slots = state
    if attributes:
        value.__dict__.update(attributes)
    for name, part in slots.items():
        object.__setattr__(value, name, part)  # The class's own `__setattr__` may refuse, as a frozen one's does.


@rebuilder
def _array_subclass(kind: type[np.ndarray[Any, Any]], data: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return data.view(kind)


@rebuilder
def _parameter(kind: type[Parameter], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch_private.make_subclass(kind, data, requires_grad)


@rebuilder
def _subclass(kind: type[torch.Tensor], data: torch.Tensor) -> torch.Tensor:
    if data.grad_fn is None:
        return torch_private.make_subclass(kind, data, data.requires_grad)
    return data.as_subclass(kind)


@rebuilder
def _nested(parts: list[torch.Tensor], requires_grad: bool) -> torch.Tensor:
    if any(part.grad_fn for part in parts):
        return torch.nested.as_nested_tensor(parts)
    return torch.nested.nested_tensor([part.detach() for part in parts], requires_grad=requires_grad)


@rebuilder
def _jagged(values: torch.Tensor, offsets: torch.Tensor, lengths: torch.Tensor | None, dim: int) -> torch.Tensor:
    return _around(lambda data: torch.nested.nested_tensor_from_jagged(data, offsets, lengths, dim), values, True)


@rebuilder
def _mkldnn(dense: torch.Tensor) -> torch.Tensor:
    return dense.to_mkldnn()


@rebuilder
def _sparse_coo(indices: torch.Tensor, values: torch.Tensor, shape: Any, coalesced: bool, grad: bool) -> torch.Tensor:
    options: dict[str, Any] = {"device": values.device, "is_coalesced": coalesced, "check_invariants": False}
    return _around(lambda data: torch.sparse_coo_tensor(indices, data, shape, **options), values, grad)


@rebuilder
def _sparse_compressed(
    outer: torch.Tensor, inner: torch.Tensor, values: torch.Tensor, shape: Any, layout: torch.layout, grad: bool
) -> torch.Tensor:
    options: dict[str, Any] = {"layout": layout, "device": values.device, "check_invariants": False}
    return _around(lambda data: torch.sparse_compressed_tensor(outer, inner, data, shape, **options), values, grad)


def _around(build: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor, grad: bool) -> torch.Tensor:
    """A tensor built around its values. It is in the graph if they are, and otherwise a leaf."""
    return build(values) if values.grad_fn else build(values.detach()).detach().requires_grad_(grad)


@rebuilder
def _storage(data: torch.Tensor, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return data.untyped_storage()
    return torch_private.typed_storage(data.untyped_storage(), dtype)


@rebuilder
def _exception(kind: type[BaseException], builtin: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    error = builtin.__new__(kind, *arguments)
    builtin.__init__(error, *arguments)
    return error


@rebuilder
def _scalar(code: str, data: bytes) -> Any:
    return np.frombuffer(data, code)[0]


@rebuilder
def _scalar_subclass(kind: Any, scalar: Any) -> Any:
    return type(scalar).__new__(kind, scalar)


@rebuilder
def _forward_reference(text: str, module: str | None) -> Any:
    return typing.ForwardRef(text, module=module)


@rebuilder
def _mapping_proxy(items: dict[Any, Any]) -> "types.MappingProxyType[Any, Any]":
    return types.MappingProxyType(items)
