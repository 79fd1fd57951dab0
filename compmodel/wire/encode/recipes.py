"""Pickle recipes for the values whose own would send too much, or bring back something else.

Each one says how to rebuild a value from plain tensors and arrays, which the encoder then takes out of band.
"""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from compmodel.wire.guard import rebuilder

Recipe = Any
_COMPRESSED_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def with_attributes(tensor: torch.Tensor, function: Callable[..., Any], *arguments: Any) -> Recipe:
    """A recipe that also restores the attributes set on `tensor`."""
    if not tensor.__dict__:
        return function, arguments
    return function, arguments, tensor.__dict__, None, None, _set_attributes


def reduce_special_tensor(tensor: torch.Tensor) -> Recipe:
    """The recipe for a subclass, or for a layout other than strided."""
    kind = type(tensor)
    if kind.__reduce_ex__ is Parameter.__reduce_ex__ and kind.__torch_dispatch__ is Parameter.__torch_dispatch__:
        return with_attributes(tensor, _parameter, kind, tensor.data, tensor.requires_grad)
    if (
        kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__
        or kind.__torch_dispatch__ is not Parameter.__torch_dispatch__
    ):
        return NotImplemented
    if kind is not torch.Tensor:
        return with_attributes(tensor, _subclass, kind, tensor.as_subclass(torch.Tensor))
    data = tensor.detach()
    if tensor.is_nested:
        return with_attributes(tensor, _nested, list(data.unbind()), tensor.requires_grad)
    if tensor.is_quantized:
        return data.clone().__reduce_ex__(5)
    if tensor.is_mkldnn:
        return _mkldnn, (data.to_dense(),)
    if tensor.is_sparse:
        parts = data._indices(), data._values(), tuple(data.shape), data.is_coalesced()
        return with_attributes(tensor, _sparse_coo, *parts, tensor.requires_grad)
    indices = [getattr(data, part)() for part in _COMPRESSED_PARTS[data.layout]]
    compressed = *indices, data.values(), tuple(data.shape), data.layout
    return with_attributes(tensor, _sparse_compressed, *compressed, tensor.requires_grad)


def reduce_storage(storage: Any) -> Recipe:
    """A storage's own recipe calls `torch.load`, which a message may not."""
    dtype = getattr(storage, "dtype", None)
    untyped = storage if dtype is None else storage._untyped_storage
    return _storage, (torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped), dtype)


def reduce_exception(error: BaseException) -> Recipe:
    """Pickle would call the class with `error.args`, which few classes with their own `__init__` accept."""
    kind: Any = type(error)
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    if kind.__reduce__ is not builtin.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return NotImplemented
    _, arguments, *state = kind.__reduce__(error)
    return _exception, (kind, builtin, arguments), *state


def reduce_scalar(scalar: np.generic) -> Recipe:
    """Several times quicker than numpy's recipe, which pickles a whole dtype."""
    return _scalar, (scalar.dtype.char, scalar.tobytes())


def reduce_mapping_proxy(proxy: "types.MappingProxyType[Any, Any]") -> Recipe:
    """Pickle has no recipe for it."""
    return _mapping_proxy, (dict(proxy),)


@rebuilder
def retyped(array: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """An array whose dtype has more to it than a manifest holds, such as fields."""
    return array.view(dtype)


@rebuilder
def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


@rebuilder
def _parameter(kind: type[Parameter], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch.Tensor._make_subclass(kind, data, requires_grad)


@rebuilder
def _subclass(kind: type[torch.Tensor], data: torch.Tensor) -> torch.Tensor:
    if data.grad_fn is None:
        return torch.Tensor._make_subclass(kind, data, data.requires_grad)
    return data.as_subclass(kind)


@rebuilder
def _nested(parts: list[torch.Tensor], requires_grad: bool) -> torch.Tensor:
    return torch.nested.nested_tensor(parts, requires_grad=requires_grad)


@rebuilder
def _mkldnn(dense: torch.Tensor) -> torch.Tensor:
    return dense.to_mkldnn()


@rebuilder
def _sparse_coo(indices: torch.Tensor, values: torch.Tensor, shape: Any, coalesced: bool, grad: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=coalesced, requires_grad=grad, check_invariants=False
    )


@rebuilder
def _sparse_compressed(
    outer: torch.Tensor, inner: torch.Tensor, values: torch.Tensor, shape: Any, layout: torch.layout, grad: bool
) -> torch.Tensor:
    return torch.sparse_compressed_tensor(
        outer, inner, values, shape, layout=layout, device=values.device, requires_grad=grad, check_invariants=False
    )


@rebuilder
def _storage(data: torch.Tensor, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return data.untyped_storage()
    return torch.storage.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)


@rebuilder
def _exception(kind: type[BaseException], builtin: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    error = builtin.__new__(kind, *arguments)
    builtin.__init__(error, *arguments)
    return error


@rebuilder
def _scalar(code: str, data: bytes) -> Any:
    return np.frombuffer(data, code)[0]


@rebuilder
def _mapping_proxy(items: dict[Any, Any]) -> "types.MappingProxyType[Any, Any]":
    return types.MappingProxyType(items)
