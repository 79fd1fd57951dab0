"""The layout of a tree: its paths, and the dtype and shape of each tensor. Reductions and in-place calls need it.

Ranks whose layouts hash alike send raw bytes in a canonical order. Otherwise they gather outlines and pair by key.
"""

import enum
import numbers
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Parameter

from compmodel import limits, tree
from compmodel.collectives.call import Call
from compmodel.collectives.inplace import View, view_of
from compmodel.collectives.ops.all_gather import all_gather_now
from compmodel.collectives.signature import digest
from compmodel.errors import UnsupportedValueError
from compmodel.reporting import Attribute
from compmodel.torch_private import dual_level, is_transforming, is_wrapper_class
from compmodel.tree.pairing import describe_node, unflatten
from compmodel.tree.walker import Path, TreeSpec
from compmodel.wire.buffers.dtypes import QUANTIZED, DType
from compmodel.wire.buffers.memory import NULL_PAGES, check_not_freed
from compmodel.wire.buffers.placeholders import check_size
from compmodel.wire.encode.scan import check_no_tangents
from compmodel.wire.garbage import MANY_OBJECTS, without_gc
from compmodel.wire.guard import Refusal

_CACHE_BYTES, _NODE_BYTES = 8 * limits.MIB, 300
_LITERALS = frozenset({str, int, bytes, bool, type(None), Attribute, torch.dtype})
_SCALARS = frozenset({float, int, bool, type(None)})


class LeafSpec(NamedTuple):
    """A dense leaf: a plain block of numbers, of whatever class."""

    dtype: DType
    shape: tuple[int, ...]
    device: str
    differentiable: bool


class Layout:
    """What follows from a tree's spec and its leaves' descriptions. It is built once for a tree that repeats."""

    def __init__(self, spec: TreeSpec, descriptions: tuple[Any, ...]) -> None:
        nodes = list(tree.nodes(spec))
        self.spec = spec
        self.is_leaf, self.is_flat = spec == (None,), len(nodes) == len(descriptions) + 1
        self.paths: list[Path] = [path for path, kind in nodes if kind is None]
        self.classes: list[type] = [found if isinstance(found, type) else found[0] for found in descriptions]
        self.specs = list(map(_leaf_spec, descriptions))
        """For each leaf, `None` unless it is dense."""
        self.is_canonical = all(_are_literals(node[1]) for node in spec if node)
        """Whether the keys are such that equal spellings prove them equal. Only an outline can pair any others."""
        names = list(map(repr, self.paths)) if self.is_canonical else [""] * len(self.paths)
        self.order = sorted(range(len(names)), key=names.__getitem__)
        """The leaves, in an order that is the same on all ranks whose layouts match."""
        self.dense = [index for index in self.order if self.specs[index]]
        self.differentiable = [index for index in self.dense if self.specs[index].differentiable]  # type: ignore[union-attr]
        self.others = [index for index in self.order if not self.specs[index]]
        branches = sorted((repr(path), kind.family) for path, kind in nodes if kind) if self.is_canonical else None
        self.tree_key = digest(branches, branches is not None and sorted(names))
        self.key = digest(self.tree_key, self.is_canonical and [self.specs[index] for index in self.order])
        self.nbytes = _NODE_BYTES * len(nodes) + sum(map(len, names)) + sum(len(name) for name, _ in branches or ())
        self.plans: dict[object, Any] = {}
        """What calls have worked out for this layout, by their signatures."""


class _Layouts(dict[tuple[TreeSpec, tuple[Any, ...]], Layout]):
    """A cache that is bounded in bytes, and holds only keys that are literals, which hold nothing else alive."""

    def __init__(self) -> None:
        self._nbytes, self._lock = 0, threading.RLock()

    def __missing__(self, key: tuple[TreeSpec, tuple[Any, ...]]) -> Layout:
        layout = without_gc(Layout, *key)
        if layout.is_canonical and layout.nbytes < _CACHE_BYTES and self._lock.acquire(False):
            try:
                self._nbytes += layout.nbytes
                while self._nbytes > _CACHE_BYTES and self:
                    self._nbytes -= self.pop(next(iter(self))).nbytes
                self[key] = layout
            finally:
                self._lock.release()
        return layout


_layouts = _Layouts()


def flatten(value: Any) -> tuple[list[Any], Layout]:
    """The leaves of `value`, and its layout."""
    leaves: list[Any] = []
    spec = tree.flatten(value, leaves)
    if dual_level() >= 0 or is_transforming():
        try:
            check_no_tangents(leaves)
        except Refusal as refusal:
            raise UnsupportedValueError(f"cannot send the value: {refusal}") from None
    descriptions = map(_describe, leaves)
    return leaves, _layouts[
        spec, tuple(descriptions) if len(leaves) < MANY_OBJECTS else without_gc(tuple, descriptions)
    ]


def _describe(leaf: Any) -> Any:
    """Runs for every leaf of every call, so it only collects. `_leaf_spec` draws the conclusions."""
    cls = type(leaf)
    if cls is torch.Tensor or (cls not in _SCALARS and isinstance(leaf, torch.Tensor)):
        if leaf.layout is not torch.strided or leaf.is_nested:
            return cls
        if leaf.is_cpu and leaf.data_ptr() < NULL_PAGES and (cls is torch.Tensor or not is_wrapper_class(cls)):
            check_not_freed(leaf)
        differentiable = leaf.requires_grad and torch.is_grad_enabled()
        return cls, leaf.dtype, leaf.shape, leaf.is_cpu or leaf.device.type, differentiable
    return (cls, leaf.dtype, leaf.shape, True, False) if cls not in _SCALARS and isinstance(leaf, np.ndarray) else cls


def _leaf_spec(description: Any) -> LeafSpec | None:
    """Subclasses that do their own arithmetic are not dense."""
    if isinstance(description, type):
        return None
    cls, dtype, shape, device, differentiable = description
    if issubclass(cls, np.ndarray):
        is_plain = cls.__array_ufunc__ is np.ndarray.__array_ufunc__ and not issubclass(cls, np.ma.MaskedArray)
        is_dense = is_plain and dtype.kind in "biufc"
    else:
        is_plain = not is_wrapper_class(cls)
        is_dense = is_plain and dtype not in QUANTIZED and device != "meta"
    if not is_dense:
        return None
    check_size(dtype, shape)
    differentiable = differentiable and not issubclass(cls, Parameter)
    return LeafSpec(dtype, tuple(shape), "cpu" if device is True else device, differentiable)


def _are_literals(keys: Any) -> bool:
    """Whether each key's `repr` is the same in two processes only for equal keys."""
    if type(keys) is range or _LITERALS.issuperset(map(type, keys)):
        return True
    return all(
        type(key) in _LITERALS
        or isinstance(key, enum.Enum)
        or (type(key) is float and key == key)
        or (type(key) is tuple and _are_literals(key))
        for key in keys
    )


class Leaf:
    """What the other ranks are told of a leaf. It is a leaf itself, which a named tuple would not be."""

    def __init__(self, index: int, spec: LeafSpec | None, leaf: Any, is_written: bool) -> None:
        self.index, self.spec, self.description = index, spec, describe_node(leaf)
        number = leaf.item() if isinstance(leaf, np.generic) else leaf
        self.number = number if isinstance(number, numbers.Number) and type(number).__module__ == "builtins" else None
        self.view: View | None = view_of(leaf) if spec and is_written else None


def gather_outlines(call: Call, leaves: list[Any], layout: Layout) -> tuple[dict[int, Any], list[TreeSpec]]:
    """By global rank, each rank's tree of `Node`s with a `Leaf` or `None` for each leaf. And the trees' specs."""
    is_written = call.signature.inplace
    described = [
        None if leaf is None else Leaf(index, spec, leaf, is_written)
        for index, (spec, leaf) in enumerate(zip(layout.specs, leaves, strict=True))
    ]
    gathered = all_gather_now(call, (layout.spec, described))
    outlines = (unflatten(spec, theirs) for spec, theirs in gathered)
    return dict(zip(call.comm.ranks, outlines, strict=True)), [spec for spec, _ in gathered]
