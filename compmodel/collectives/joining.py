"""The rules by which `all_gather_cat` joins the ranks' values. Nothing here communicates."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from compmodel import tree
from compmodel.collectives.reduction.kernels import native
from compmodel.tensors.padding import pad_to
from compmodel.tree.pairing import Disagreement, Pairing, build, describe_node, pair
from compmodel.tree.walker import Path, branch_of
from compmodel.wire.buffers.memory import CPU, allocate

Leaves = dict[int, Any]
"""What the ranks have at one path, by global rank."""


def join(values: Leaves, own_rank: int, dim: int, pad_value: Any, pad_side: str) -> Any:
    """One value from those of all ranks, in containers like this rank's. Raises `Disagreement`."""
    rules = _Rules(dim, pad_value, pad_side)
    pairing = Pairing(rules.join, rules.is_nothing, is_leaf=lambda node: isinstance(node, list) or _is_batch(node))
    return build(pair(values, pairing), [values[own_rank], *values.values()])


class _Rules(NamedTuple):
    dim: int
    pad_value: Any
    pad_side: str

    def is_nothing(self, node: Any) -> bool:
        if _is_nested(node):
            return not node.size(0)
        if isinstance(node, torch.Tensor | np.ndarray) or _is_frame(node) or _is_batch(node):
            return bool(node.shape == (0,) or (-node.ndim <= self.dim < node.ndim and node.shape[self.dim] == 0))
        return node is None or (isinstance(node, list) and not node)

    def join(self, path: Path, leaves: Leaves) -> Any:
        present = {rank: leaf for rank, leaf in leaves.items() if not self.is_nothing(leaf)}
        if not present:
            return max(leaves.values(), key=lambda leaf: -1 if leaf is None else getattr(leaf, "ndim", 0))
        ways = set(map(self._way_to_join, present.values()))
        if len(ways) > 1:
            raise _disagreement(path, present, "These cannot be joined. A rank that has nothing passes None.")
        try:
            return ways.pop()(path, present)
        except torch.OutOfMemoryError:  # Only on this rank.
            raise
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise _disagreement(path, present, f"These cannot be joined: {str(error).splitlines()[0]}") from None

    def _way_to_join(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._join_nested if leaf.is_nested else self._join_tensors
        if isinstance(leaf, np.ndarray):
            return self._join_arrays
        if isinstance(leaf, list):
            return _extend
        return self._join_batches if _is_batch(leaf) else self._join_frames if _is_frame(leaf) else _collect

    def _join_tensors(self, path: Path, leaves: Leaves) -> torch.Tensor:
        if len(set(map(_quantization, leaves.values()))) > 1:
            raise _disagreement(path, leaves, "They are quantized differently. Join their dequantize().")
        tensors, dim = self._conformed(path, leaves)
        # If some ranks' tensors are on the host, the result is where the others are.
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        return torch.cat([tensor.to(device) for tensor in tensors] if device else tensors, dim)

    def _join_arrays(self, path: Path, leaves: Leaves) -> Any:
        arrays, dim = self._conformed(path, leaves)
        # numpy's plain function would drop the masks.
        return (np.ma if any(map(np.ma.isMaskedArray, arrays)) else np).concatenate(arrays, dim)

    def _join_nested(self, path: Path, leaves: Leaves) -> torch.Tensor:
        first = next(iter(leaves.values()))
        if self.dim % first.ndim:
            raise _disagreement(path, leaves, "Nested tensors are joined along their batch. Pass dim=0.")
        if len({(leaf.dtype, leaf.layout) for leaf in leaves.values()}) > 1:
            raise _disagreement(path, leaves, "Give them one dtype and one layout.")
        return torch.nested.as_nested_tensor(
            [row for leaf in leaves.values() for row in leaf.unbind()], layout=first.layout
        )

    def _join_frames(self, path: Path, leaves: Leaves) -> Any:
        frames, axis = list(leaves.values()), self.dim % next(iter(leaves.values())).ndim
        # pandas would fill gaps with NaN, and turn integers into floats for that.
        if axis == 0 and not all(_columns(frame) == _columns(frames[0]) for frame in frames):
            found = {rank: f"has the columns {_columns(frame)}" for rank, frame in leaves.items()}
            raise Disagreement(path, found, "Give every rank the same columns, of the same dtypes and categories.")
        if axis == 1 and not all(frame.index.equals(frames[0].index) for frame in frames):
            raise _disagreement(path, leaves, "Give every rank the same index.")
        return sys.modules["pandas"].concat(frames, axis=axis)

    def _join_batches(self, path: Path, leaves: Leaves) -> Any:
        """Only its own `cat` knows a container's batch size and what else it holds. That promotes, and does not pad."""
        entries: dict[int, dict[Path, Any]] = {}
        for rank, batch in leaves.items():
            found: list[Any] = []
            paths = [inner for inner, kind in tree.nodes(tree.flatten(batch, found)) if kind is None]
            entries[rank] = dict(zip(paths, found, strict=True))
        rules = self._replace(dim=self.dim % next(iter(leaves.values())).ndim)
        is_padded = False
        for inner in {inner: None for theirs in entries.values() for inner in theirs}:
            column = {rank: theirs[inner] for rank, theirs in entries.items() if inner in theirs}
            if all(isinstance(leaf, torch.Tensor) and not leaf.is_nested for leaf in column.values()):
                for rank, tensor in zip(column, rules._conformed((*path, *inner), column)[0], strict=True):
                    is_padded |= tensor is not column[rank]
                    entries[rank][inner] = tensor
        batches = [tree.rebuild(b, entries[rank].values()) if is_padded else b for rank, b in leaves.items()]
        return torch.cat(batches, rules.dim)

    def _conformed(self, path: Path, leaves: Leaves) -> tuple[list[Any], int]:
        """The tensors or arrays, checked and padded so that they can be concatenated, and the dimension for that."""
        arrays, dim = list(leaves.values()), self.dim
        # Arrays of strings differ in dtype by their longest string.
        if len({a.dtype.kind if getattr(a.dtype, "kind", "") in ("U", "S") else native(a.dtype) for a in arrays}) > 1:
            raise _disagreement(path, leaves, "Cast them to one dtype.")
        if max(array.ndim for array in arrays) == 0:
            dim = 0
        arrays = [array if array.ndim else array[None] for array in arrays]
        ndim = arrays[0].ndim
        if any(array.ndim != ndim for array in arrays) or not -ndim <= dim < ndim:
            raise _disagreement(path, leaves, f"They need the same number of dimensions, with dim={dim} among them.")
        dim %= ndim
        lengths = list(zip(*[array.shape for array in arrays], strict=True))
        if all(len(set(sizes)) == 1 for axis, sizes in enumerate(lengths) if axis != dim):
            return arrays, dim
        if (pad_value := _pad_value_at(path, self.pad_value)) is None:
            remedy = "pad_value has its key" if self.pad_value is not None else "you pass pad_value"
            raise _disagreement(path, leaves, f"Only dimension {dim} may differ, unless {remedy}.")
        if not _fits(pad_value, arrays[0]):
            raise _disagreement(path, leaves, f"pad_value={pad_value!r} does not fit their dtype.")
        widest = list(map(max, lengths))
        shapes = [[*widest[:dim], array.shape[dim], *widest[dim + 1 :]] for array in arrays]
        return [pad_to(a, shape, pad_value, self.pad_side) for a, shape in zip(arrays, shapes, strict=True)], dim


def _extend(path: Path, leaves: Leaves) -> list[Any]:
    return [item for leaf in leaves.values() for item in leaf]


def _collect(path: Path, leaves: Leaves) -> list[Any]:
    return list(leaves.values())


def _is_nested(node: Any) -> bool:
    return isinstance(node, torch.Tensor) and node.is_nested


def _is_batch(node: Any) -> bool:
    """Whether it is a container that torch's functions take as one tensor, as they do a TensorDict."""
    return hasattr(type(node), "__torch_function__") and bool(branch_of(type(node)) and getattr(node, "shape", None))


def _is_frame(node: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(node, pandas.DataFrame | pandas.Series)


def _columns(frame: Any) -> dict[Any, Any]:
    return dict(frame.dtypes.items()) if frame.ndim == 2 else {None: frame.dtype}


def _quantization(tensor: torch.Tensor) -> object:
    """`torch.cat` gives all the first one's scale."""
    is_per_tensor = tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine
    return (tensor.q_scale(), tensor.q_zero_point()) if is_per_tensor else tensor.is_quantized and id(tensor)


def _pad_value_at(path: Path, pad_value: Any) -> Any:
    """A mapping's value for the first key along `path` that it has. That value may be a mapping for the keys below."""
    if not isinstance(pad_value, Mapping):
        return pad_value
    found = (_pad_value_at(path[depth + 1 :], pad_value[key]) for depth, key in enumerate(path) if key in pad_value)
    return next((value for value in found if value is not None), None)


def _fits(value: Any, array: Any) -> bool:
    """torch would wrap -100 round to 156 in a uint8 tensor, and cut 0.5 to 0."""
    try:
        stored = pad_to(allocate(array.dtype, [0], CPU), [1], value).item()
    except (OverflowError, RuntimeError, TypeError, ValueError):
        return False
    return isinstance(stored, float | complex) or bool(stored == value)


def _disagreement(path: Path, leaves: Leaves, remedy: str) -> Disagreement:
    return Disagreement(path, {rank: describe_node(leaf) for rank, leaf in leaves.items()}, remedy)
