"""The layout of a tree: its paths, and the dtype and shape of each tensor. Reductions and in-place calls need it.

Ranks whose layouts hash alike send raw bytes in a canonical order. Otherwise they gather outlines and pair by key.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Parameter

from compmodel import tree
from compmodel.collectives.calls import digest
from compmodel.tree.walker import Path, Structure
from compmodel.wire.buffers.dtypes import QUANTIZED, DType
from compmodel.wire.buffers.placeholders import check_size
from compmodel.wire.garbage import uncollected

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
# Fewer leaves are unlikely to set off a garbage collection.
_MANY = 100


class Dense(NamedTuple):
    """A leaf that is a plain block of numbers."""

    dtype: DType
    shape: tuple[int, ...]
    device: str
    differentiable: bool


class Stub:
    """Stands for a dense leaf in an outline. It is a leaf itself, which a dataclass would not be."""

    def __init__(self, index: int, dense: Dense) -> None:
        self.index, self.dense = index, dense

    def __str__(self) -> str:
        return f"{self.dense.dtype} of shape {tuple(self.dense.shape)}"


class Layout:
    """What follows from a tree's structure and its leaves' descriptions. It is built once for a tree that repeats."""

    def __init__(self, structure: Structure, descriptions: tuple[Any, ...]) -> None:
        self.is_leaf = structure is None
        nodes = list(tree.nodes(structure))
        self.paths: list[Path] = [path for path, kind in nodes if kind is None]
        self.is_flat = len(nodes) == len(self.paths) + 1
        """Whether the tree is one branch with leaves, as a step's metrics are."""
        self.specs: list[Dense | type] = list(map(_spec, descriptions))
        """For each leaf, a `Dense`, or else its type."""
        names = list(map(repr, self.paths))
        order = sorted(range(len(names)), key=names.__getitem__)
        self.dense = [index for index in order if isinstance(self.specs[index], Dense)]
        self.plain = [index for index in order if not isinstance(self.specs[index], Dense)]
        self.is_canonical = len(set(names)) == len(names)
        """False if different keys print alike, so that only an outline can pair them."""
        branches = sorted((repr(path), kind) for path, kind in nodes if kind)
        self.key = digest(branches, [names[i] for i in self.plain], [(names[i], self.specs[i]) for i in self.dense])

    def outline(self, value: Any, leaves: list[Any]) -> Any:
        """`value`, with a stub for each dense leaf, and `leaves` for the others."""
        stubs = (Stub(i, spec) if isinstance(spec, Dense) else leaves[i] for i, spec in enumerate(self.specs))
        return tree.rebuild(value, stubs)


_layout = lru_cache(64)(Layout)


def survey(value: Any) -> tuple[list[Any], Layout]:
    """The leaves of `value`, and its layout."""
    leaves: list[Any] = []
    if (structure := tree.flatten(value, leaves)) is None:
        return leaves, _layout(None, (_describe(value),))
    descriptions = map(_describe, leaves)
    return leaves, _layout(structure, tuple(descriptions) if len(leaves) < _MANY else uncollected(tuple, descriptions))


def _describe(leaf: Any) -> Any:
    """Runs for every leaf of every call, so it only collects. `_spec` draws the conclusions."""
    kind = type(leaf)
    if kind is torch.Tensor or (kind is not float and isinstance(leaf, torch.Tensor)):
        differentiable = leaf.requires_grad and torch.is_grad_enabled()
        return kind, leaf.dtype, leaf.shape, leaf.is_cpu or leaf.device.type, differentiable, leaf.layout
    return (kind, leaf.dtype, leaf.shape, True, False, None) if kind is np.ndarray else kind


def _spec(description: Any) -> Dense | type:
    if isinstance(description, type):
        return description
    kind, dtype, shape, device, differentiable, layout = description
    if kind is np.ndarray:
        is_dense = dtype.kind in "biufc" and dtype.isnative
    else:
        is_strided = layout is torch.strided and dtype not in QUANTIZED
        is_dense = is_strided and device != "meta" and kind.__torch_dispatch__ is _PLAIN_DISPATCH
    if not is_dense:
        return kind  # type: ignore[no-any-return]
    check_size(dtype, shape)
    differentiable = differentiable and not issubclass(kind, Parameter)
    return Dense(dtype, tuple(shape), "cpu" if device is True else device, differentiable)
