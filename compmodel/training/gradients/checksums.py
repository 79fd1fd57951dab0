"""Finds a tensor that differs between the ranks, without sending those that do not."""

import array
import hashlib
import marshal
import zlib
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from compmodel import torch_private
from compmodel.api import all_gather, broadcast
from compmodel.collectives.call import Call
from compmodel.collectives.group import Group
from compmodel.collectives.signature import Finish, Operation
from compmodel.wire.buffers.memory import bytes_at, bytes_of

_INTEGERS = {1: torch.int8, 2: torch.int16}
_BLOCK_ELEMENTS = 1 << 22
_SMALL_BYTES = 2048


class Checksums:
    """A number for each of some tensors. Taking them does not wait for a GPU.

    With `by_norm` it is the tensor's norm. That is several times quicker, but blind to signs and to order.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], by_norm: bool = False) -> None:
        self._values: list[Any] = []
        self._sums = self._arrival = None
        dense = [tensor.detach().coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
        if not by_norm and True not in [tensor.is_cuda for tensor in dense]:
            self._values = list(map(_crc, dense))
        elif dense:
            with torch.no_grad():
                sums = torch_private.norm_each(dense) if by_norm else list(map(_fletcher, dense))
                device = ([one for one in sums if one.is_cuda] or sums)[0].device
                joined = torch.stack([one if one.device == device else one.to(device) for one in sums])
            self._sums = joined.to("cpu", non_blocking=joined.is_cuda)
            self._arrival = torch.cuda.current_stream(device).record_event() if joined.is_cuda else None

    def has_arrived(self) -> bool:
        """Whether `values` would not wait."""
        return self._arrival is None or bool(self._arrival.query())

    def values(self) -> list[Any]:
        """The numbers, in order."""
        if self._arrival:
            self._arrival.synchronize()
        return self._values if self._sums is None else self._sums.tolist()


def _crc(tensor: torch.Tensor) -> int:
    if (span := bytes_of(tensor)) is None:
        span = bytes_of(tensor := tensor.detach().cpu().resolve_conj().resolve_neg().contiguous())
    return zlib.crc32(span or b"")


def _words(tensor: torch.Tensor) -> torch.Tensor:
    flat: torch.Tensor = tensor.detach().resolve_conj().contiguous().view(-1)
    if not len(flat):
        return flat.new_zeros(1, dtype=torch.int32)
    dtype: torch.dtype = _INTEGERS.get(flat.itemsize, torch.int32)
    return flat.view(dtype)


def _fletcher(tensor: torch.Tensor) -> torch.Tensor:
    """In blocks. It depends on the order of the elements."""
    sums = [block.cumsum(0, dtype=torch.int32).sum() for block in _words(tensor).split(_BLOCK_ELEMENTS)]
    return torch.stack(sums).sum()


def word_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The cheapest checksum, on the tensor's own device."""
    words = _words(tensor)
    return words.sum(dtype=words.dtype).long()


def digest(value: Any) -> int:
    """A number of 56 bits that is the same in every process, for a value made of builtins."""
    # Later versions of the format record which objects are shared.
    return int.from_bytes(hashlib.blake2b(marshal.dumps(value, 2), digest_size=7).digest(), "little")


def _meet(call: Call, numbers: Sequence[int]) -> Finish:
    payloads = call.agree(array.array("q", numbers).tobytes())
    return lambda: [array.array("q", payload).tolist() for payload in dict.fromkeys(map(bytes, payloads))]


_MEETING = Operation("average_gradients", _meet)


def meet(group: Group, tag: str, numbers: Sequence[int]) -> list[list[int]]:
    """The different lists that the ranks pass, in the order of the ranks. It takes one round."""
    return group.run(_MEETING, (tag,), numbers)  # type: ignore[no-any-return]


def find_difference(
    keys: list[int], listed: list[Any], group: Group, tag: str, by_norm: bool = False, is_exact: bool = False
) -> tuple[int, list[int]] | None:
    """The first key whose tensors differ, and the ranks that differ from its first holder. `None` if all are equal.

    A tensor may be `None`. Unless `is_exact`, rounding errors are passed over, and alone give no ranks.
    """
    is_present = [tensor is not None for tensor in listed]
    present, tensors = list(compress(keys, is_present)), list(compress(listed, is_present))
    quick = _quick_checksums(tensors) if by_norm else Checksums(tensors).values()
    if len(meet(group, tag, [digest((present, quick))])) == 1:
        return None
    values = map(repr, Checksums(tensors).values() if by_norm else quick)
    own, by_key = (
        dict.fromkeys(keys, "") | dict(zip(present, values, strict=True)),
        dict(zip(keys, listed, strict=True)),
    )
    gathered = dict(zip(group.ranks, all_gather(own, group=group, tag=tag), strict=True))
    found: tuple[int, list[int]] | None = None
    for key in sorted(set().union(*gathered.values())):
        holders = {rank: checksums[key] for rank, checksums in gathered.items() if key in checksums}
        if len(set(holders.values())) > 1:
            mine, found = by_key.get(key), (key, [])
            reference = broadcast(None if mine is None else mine.detach(), min(holders), group=group, tag=tag)
            answers = all_gather(key not in by_key or _is_close(mine, reference, is_exact), group=group, tag=tag)
            if not all(answers):
                return key, [rank for rank, is_close in zip(group.ranks, answers, strict=True) if not is_close]
    return found


def _quick_checksums(tensors: list[torch.Tensor]) -> tuple[int, list[Any]]:
    """Of the bytes of the small ones together, since a call of torch's costs more than those. Of the others, norms."""
    spans, others = [], []
    for tensor in tensors:
        is_small = not tensor.is_sparse and (size := tensor.nbytes) <= _SMALL_BYTES
        if is_small and tensor.is_cpu and tensor.is_contiguous():
            spans.append(bytes_at(tensor.data_ptr(), size))
        else:
            others.append(tensor)
    return zlib.crc32(b"".join(spans)), Checksums(others, by_norm=True).values()


def _is_close(tensor: torch.Tensor | None, reference: torch.Tensor | None, is_exact: bool) -> bool:
    """Ranks on unlike processors round differently. Half precision is computed in single, and so seldom differs."""
    if tensor is None or reference is None:
        return tensor is reference
    tensor, reference = tensor.detach().to_dense().cpu(), reference.to_dense().cpu()
    if (tensor.shape, tensor.dtype) != (reference.shape, reference.dtype):
        return False
    scale = reference.abs().nan_to_num(0, 0).max().item() if reference.numel() and not is_exact else 0
    if tensor.itemsize < 4 and (~torch.isclose(tensor, reference, 0, 0, True)).sum() > 1 + tensor.numel() // 100:
        return False
    return torch.allclose(tensor, reference, 0, scale * torch.finfo(tensor.dtype).eps ** 0.5 / 10, equal_nan=True)
