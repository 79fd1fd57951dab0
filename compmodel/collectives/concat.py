"""`all_gather_cat`: the ranks' values, joined leaf by leaf."""

from typing import Any

import numpy as np
import torch

from compmodel import limits
from compmodel.collectives.channel import Channel
from compmodel.collectives.gather import all_gather
from compmodel.tensors.padding import pad_to
from compmodel.tree.pairing import Disagreement, Pairing, combine, describe_node
from compmodel.tree.walker import Path
from compmodel.wire.buffers.memory import CPU, allocate


def all_gather_cat(channel: Channel, value: Any, device: torch.device | None) -> Any:
    """Every rank's value, joined in rank order."""
    gathered = all_gather(channel, value, device)
    dim, pad_value = channel.call.dim, channel.call.pad_value
    if type(value) is torch.Tensor and (joined := _joined_as_they_are(gathered, dim)) is not None:
        return joined
    values = dict(zip(channel.ranks, gathered, strict=True))

    def is_nothing(node: Any) -> bool:
        if isinstance(node, (torch.Tensor, np.ndarray)):
            return node.shape == (0,) or (-node.ndim <= dim < node.ndim and node.shape[dim] == 0)
        return node is None or (isinstance(node, list) and not node)

    def join(path: Path, leaves: dict[int, Any]) -> Any:
        present = {rank: leaf for rank, leaf in leaves.items() if not is_nothing(leaf)}
        if not present:
            return max(leaves.values(), key=lambda leaf: -1 if leaf is None else getattr(leaf, "ndim", 0))
        kinds = {_kind(leaf) for leaf in present.values()}
        if len(kinds) > 1:
            raise _disagreement(path, present, "These cannot be joined. A rank that has nothing passes None.")
        if kinds == {list}:
            return [item for leaf in present.values() for item in leaf]
        if kinds == {object}:
            return list(present.values())
        return _concatenate(path, present, dim, pad_value)

    try:
        return combine(values, Pairing(join, is_nothing, lists_are_leaves=True))
    except Disagreement as disagreement:
        channel.disagree(disagreement)
    except RecursionError as error:
        channel.refuse(error)


def _joined_as_they_are(values: list[Any], dim: int) -> torch.Tensor | None:
    """The usual case, in which `torch.cat` does the checking. `None` sends any other the long way."""
    # `cat` would promote dtypes, and has rules of its own for empty tensors.
    kinds = {type(value) is torch.Tensor and value.numel() and value.dtype for value in values}
    try:
        return _cat(values, dim) if len(kinds) == 1 and kinds.pop() else None
    except (IndexError, RuntimeError):
        return None


def _cat(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    first = tensors[0]
    is_large = type(first) is torch.Tensor and first.layout is torch.strided and first.nbytes >= limits.MIB
    if not (
        is_large and all(t.is_cpu and t.is_contiguous() and not (t.requires_grad or t.is_quantized) for t in tensors)
    ):
        return torch.cat(tensors, dim)
    shape = list(first.shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    room: Any = allocate(first.dtype, shape, CPU)  # In huge pages.
    return torch.cat(tensors, dim, out=room)


def _kind(leaf: Any) -> type:
    for kind in (torch.Tensor, np.ndarray, list):
        if isinstance(leaf, kind):
            return kind
    return object


def _concatenate(path: Path, leaves: dict[int, Any], dim: int, pad_value: Any) -> Any:
    arrays = list(leaves.values())
    # Arrays of strings differ in dtype by their longest string.
    if (
        len({array.dtype.kind if getattr(array.dtype, "kind", "") in ("U", "S") else array.dtype for array in arrays})
        > 1
    ):
        raise _disagreement(path, leaves, "Cast them to one dtype.")
    if max(array.ndim for array in arrays) == 0:
        dim = 0
    arrays = [array if array.ndim else array[None] for array in arrays]
    ndim = arrays[0].ndim
    if any(array.ndim != ndim for array in arrays) or not -ndim <= dim < ndim:
        raise _disagreement(path, leaves, f"They need the same number of dimensions, with dim={dim} among them.")
    dim %= ndim
    lengths = list(zip(*[array.shape for array in arrays], strict=True))
    if any(len(set(sizes)) > 1 for axis, sizes in enumerate(lengths) if axis != dim):
        if pad_value is None:
            raise _disagreement(path, leaves, f"Only dimension {dim} may differ, unless you pass pad_value.")
        if not _fits(pad_value, arrays[0]):
            raise _disagreement(path, leaves, f"pad_value={pad_value!r} does not fit their dtype.")
        widest = list(map(max, lengths))
        arrays = [pad_to(array, [*widest[:dim], array.shape[dim], *widest[dim + 1 :]], pad_value) for array in arrays]
    if isinstance(arrays[0], np.ndarray):
        # numpy's plain function would drop the masks.
        return (np.ma if any(map(np.ma.isMaskedArray, arrays)) else np).concatenate(arrays, dim)
    # If some ranks' tensors are on the host, the result is where the others are.
    device = next((array.device for array in arrays if not array.is_cpu), None)
    return _cat([array.to(device) for array in arrays] if device else arrays, dim)


def _fits(value: Any, array: Any) -> bool:
    """torch would wrap -100 round to 156 in a uint8 tensor, and cut 0.5 to 0."""
    try:
        stored = pad_to(allocate(array.dtype, [0], CPU), [1], value).item()
    except (OverflowError, RuntimeError, TypeError, ValueError):
        return False
    return isinstance(stored, float | complex) or bool(stored == value)


def _disagreement(path: Path, leaves: dict[int, Any], remedy: str) -> Disagreement:
    return Disagreement(path, {rank: describe_node(leaf) for rank, leaf in leaves.items()}, remedy)
