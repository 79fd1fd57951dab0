"""The rules for writing into the caller's tensors, as `inplace=True` and `out=` do."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.graph import increment_version

from compmodel.reporting import name_path, name_type
from compmodel.torch_private import view_base
from compmodel.tree.pairing import Disagreement
from compmodel.tree.walker import Path
from compmodel.wire.buffers.memory import address_of, copy_into


class View(NamedTuple):
    """Where a leaf's elements lie, in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    reading: str
    """How the bytes are read: the dtype, and whether as conjugates or negatives."""

    def extent(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return self.address + sum(min(r, 0) for r in reaches), self.address + sum(
            max(r, 0) for r in reaches
        ) + self.itemsize

    def relative_to(self, other: "View") -> tuple[object, ...]:
        """Equal for two pairs of views whose elements coincide alike."""
        return () if self == other else (self.address - other.address, self[2:], other[2:])

    def overlaps(self, other: "View") -> bool:
        """Exactly. numpy reads no memory for this."""
        interfaces = (
            {
                "version": 3,
                "data": (v.address, True),
                "shape": v.shape,
                "strides": v.strides,
                "typestr": f"|V{v.itemsize}",
            }
            for v in (self, other)
        )
        first, second = (np.asarray(SimpleNamespace(__array_interface__=interface)) for interface in interfaces)
        return bool(np.shares_memory(first, second))


def view_of(array: Any) -> View | None:
    """`None` for an array or tensor that has no memory."""
    if isinstance(array, np.ndarray):
        address, strides, reading = array.size and array.ctypes.data, array.strides, array.dtype.name
    else:
        address, strides = array.numel() and address_of(array), tuple(s * array.itemsize for s in array.stride())
        reading = str(array.dtype).removeprefix("torch.") + "*" * array.is_conj() + "-" * array.is_neg()
    return View(address, tuple(array.shape), strides, array.itemsize, reading) if address else None


def check_writable(path: Path, leaf: Any, is_dense: bool) -> None:
    """Raise `ValueError` if a leaf holds data that an in-place call would leave as it is, or would write twice."""
    if not is_dense:
        if isinstance(leaf, torch.Tensor | np.ndarray | torch.nn.Module | torch.optim.Optimizer):
            remedy = "Pass its state_dict()." if hasattr(leaf, "state_dict") else "Only dense numbers can be written."
            remedy = "Use its to_local() or its full_tensor()." if hasattr(leaf, "full_tensor") else remedy
            raise ValueError(f"inplace=True cannot write into {name_path(path)}, a {name_type(type(leaf))}. {remedy}")
    elif (
        not leaf.flags.writeable or (not leaf.flags.forc and _overlaps_itself(leaf))
        if isinstance(leaf, np.ndarray)
        else not leaf.is_contiguous() and _overlaps_itself(leaf)
    ):
        raise ValueError(
            f"inplace=True cannot write into {name_path(path)}, which is read-only or expanded. Pass a copy."
        )


def write(target: Any, result: Any) -> None:
    """Copy a result into the caller's array or tensor. Autograd follows the write, unless it updates state."""
    if isinstance(target, torch.Tensor) and not target.is_inference():
        base = view_base(target)
        if not (isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.requires_grad)):
            target.copy_(result)
            return
    copy_into(target, result)


def mark_written(arrays: Iterable[Any]) -> None:
    """Tell autograd, which cannot see writes made through raw memory."""
    for array in arrays:
        if isinstance(array, torch.Tensor) and not array.is_inference():
            increment_version(array)


def aliasing(arrays: Sequence[Any]) -> list[tuple[int, int, tuple[object, ...]]]:
    """For each array that may share memory with an earlier one: its position, that one's, and how the two lie.

    It is equal on two ranks only if their arrays share memory in the same way.
    """
    if len(arrays) < 2:
        return []
    extents = sorted(filter(None, map(_extent, arrays)))
    if all(end <= start for (_, end), (start, _) in itertools.pairwise(extents)):
        return []
    views = {position: view for position, view in enumerate(map(view_of, arrays)) if view}
    found = []
    for first, *rest in _clusters(views):
        found += [(position, first, views[position].relative_to(views[first])) for position in rest]
    return sorted(found)


def check_ties(columns: Sequence[tuple[Path, Mapping[int, Any]]], sources: Iterable[int]) -> None:
    """Raise `Disagreement` if some rank's leaves share memory where those of a source do not: it would get two values.

    A column holds, for one path, each rank's `Leaf`.
    """
    views: dict[int, dict[int, View]] = {}
    for position, (_, column) in enumerate(columns):
        for rank, leaf in column.items():
            if leaf.view:
                views.setdefault(rank, {})[position] = leaf.view
    for (rank, own), source in itertools.product(views.items(), list(sources)):
        theirs = views.get(source, {})

        def lie_alike(first: int, second: int) -> bool:
            if first not in theirs or second not in theirs:  # noqa: B023
                return first not in theirs and second not in theirs and source not in columns[first][1]  # noqa: B023
            return own[second].relative_to(own[first]) == theirs[second].relative_to(theirs[first])  # noqa: B023

        for cluster in _clusters(own) if rank != source else ():
            if not all(lie_alike(cluster[0], position) for position in cluster[1:]):
                for first, second in itertools.combinations(cluster, 2):
                    if not lie_alike(first, second) and own[first].overlaps(own[second]):
                        other = name_path(columns[first][0])
                        found = {source: "has its own memory", rank: f"is tied to another tensor, {other}"}
                        remedy = "One tensor cannot take two values. Tie the same tensors on every rank."
                        raise Disagreement(columns[second][0], found, remedy)


def _clusters(views: Mapping[int, View]) -> list[list[int]]:
    """The positions of views whose extents run into each other, for each run of two or more."""
    clusters: list[list[int]] = []
    reach = 0
    for (start, end), position in sorted((view.extent(), position) for position, view in views.items()):
        if start >= reach:
            clusters.append([])
        clusters[-1].append(position)
        reach = max(reach, end)
    return [sorted(cluster) for cluster in clusters if len(cluster) > 1]


def _extent(array: Any) -> tuple[int, int] | None:
    if type(array) is torch.Tensor and array.is_cpu and array.is_contiguous():
        start = array.data_ptr()
        return start, start + array.nbytes
    view = view_of(array)
    return view and view.extent()


def _overlaps_itself(array: Any) -> bool:
    """Whether some dimension steps within the reach of those with smaller strides, as `expand` and `unfold` do."""
    if (view := view_of(array)) is None:
        return False
    reach = view.itemsize
    for stride, length in sorted(
        (abs(stride), length) for stride, length in zip(view.strides, view.shape, strict=True)
    ):
        if length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False
