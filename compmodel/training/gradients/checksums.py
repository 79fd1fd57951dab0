"""Finds a tensor that differs between the ranks, without sending those that do not."""

import functools
import hashlib
import marshal
from collections.abc import Mapping
from typing import Any

import torch

from compmodel import torch_private
from compmodel.api import all_gather, all_reduce, broadcast
from compmodel.collectives.group import Group

_INTEGERS = {1: torch.int8, 2: torch.int16}
_BLOCK_ELEMENTS = 1 << 22


class Checksums:
    """A number for each of some tensors, by their keys. Taking them does not wait for a GPU.

    With `by_norm` it is the tensor's norm. That is several times quicker, but blind to signs and to order.
    """

    def __init__(self, tensors: Mapping[int, torch.Tensor | None], by_norm: bool = False) -> None:
        self._missing = [key for key, tensor in tensors.items() if tensor is None]
        by_kind: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            if tensor is not None:
                by_kind.setdefault((tensor.device, tensor.dtype), {})[key] = tensor
        self._parts: list[tuple[list[int], torch.Tensor, Any]] = []
        for (device, _), alike in by_kind.items():
            with torch.no_grad():
                dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in alike.values()]
                sums = torch.stack(list(torch_private.norm_each(dense) if by_norm else map(_checksum, dense)))
            sums = sums.to("cpu", non_blocking=sums.is_cuda)
            arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
            self._parts.append((list(alike), sums, arrival))

    def values(self) -> dict[int, str]:
        """The checksums as text, in which NaN equals NaN."""
        values = dict.fromkeys(self._missing, "")
        for keys, sums, arrival in self._parts:
            if arrival:
                arrival.synchronize()
            values.update(zip(keys, map(repr, sums.tolist()), strict=True))
        return values


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Fletcher's, in blocks. It depends on the order of the elements, and integers add up the same on every device."""
    flat = (tensor if tensor.is_cuda else tensor.cpu()).detach().resolve_conj().contiguous().view(-1)
    words = flat.view(_INTEGERS.get(flat.itemsize, torch.int32)) if len(flat) else flat.new_zeros(1, dtype=torch.int32)
    sums: list[torch.Tensor] = [block.cumsum(0, dtype=torch.int32).sum() for block in words.split(_BLOCK_ELEMENTS)]
    return functools.reduce(torch.add, sums)


def digest(value: Any) -> int:
    """A number of 56 bits that is the same in every process, for a value made of builtins."""
    # Later versions of the format record which objects are shared.
    return int.from_bytes(hashlib.blake2b(marshal.dumps(value, 2), digest_size=7).digest(), "little")


def find_difference(
    tensors: Mapping[int, torch.Tensor | None], by_norm: bool, group: Group, tag: str
) -> tuple[int, list[int]] | None:
    """The first key whose tensors differ by more than rounding, and the ranks that differ from its first holder."""
    own = Checksums(tensors, by_norm).values()
    if len(all_reduce({digest(own): torch.empty(0, device="cpu")}, missing="skip", group=group, tag=tag)) == 1:
        return None
    gathered = dict(zip(group.ranks, all_gather(own, group=group, tag=tag), strict=True))
    for key in sorted(set().union(*gathered.values())):
        holders = {rank: checksums[key] for rank, checksums in gathered.items() if key in checksums}
        if len(set(holders.values())) > 1:
            mine = tensors.get(key)
            reference = broadcast(None if mine is None else mine.detach(), min(holders), group=group, tag=tag)
            answers = all_gather(key not in tensors or _is_close(mine, reference), group=group, tag=tag)
            if not all(answers):
                return key, [rank for rank, is_close in zip(group.ranks, answers, strict=True) if not is_close]
    return None


def _is_close(tensor: torch.Tensor | None, reference: torch.Tensor | None) -> bool:
    """Ranks on unlike processors round differently."""
    if tensor is None or reference is None:
        return tensor is reference
    tensor, reference = tensor.detach().to_dense().cpu(), reference.to_dense().cpu()
    if (tensor.shape, tensor.dtype) != (reference.shape, reference.dtype):
        return False
    scale = reference.abs().nan_to_num(0, 0).max().item() if reference.numel() else 0
    return torch.allclose(tensor, reference, 0, scale * torch.finfo(tensor.dtype).eps ** 0.5 / 10, equal_nan=True)
