"""Reduces a list of tensors and arrays. Those of one dtype form a bucket, which travels as one run of bytes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from compmodel import limits
from compmodel.collectives.calls import Call
from compmodel.collectives.channel import Channel
from compmodel.collectives.folds import DenseFold, Weights, dtypes_for
from compmodel.collectives.layouts import Dense
from compmodel.collectives.writing import mark_written, overlap
from compmodel.tensors.casting import cast_array
from compmodel.transport import bulk
from compmodel.wire.dtypes import DType
from compmodel.wire.memory import CPU, allocate, bytes_of, copy_into
from compmodel.wire.messages import Message
from compmodel.wire.streams import Stream, fill, joined


class Task(NamedTuple):
    """One leaf to reduce."""

    dense: Dense
    holders: tuple[int, ...]
    """The positions of the ranks that have it."""


class _Bucket(NamedTuple):
    dtype: DType
    holders: tuple[int, ...]
    is_direct: bool
    indices: list[int]
    nbytes: int
    host_fold: DenseFold


def counted(holders: Sequence[int], weights: Sequence[float] | None) -> Weights:
    """The ranks that count among `holders`, with their weights."""
    chosen = {rank: weights[rank] for rank in holders if weights[rank]} if weights else dict.fromkeys(holders, 1.0)
    if not chosen:
        raise ValueError("every rank's weight is 0, so there is no mean")
    return chosen


class DensePlan:
    """How a list of leaves is reduced. All ranks make the same plan."""

    def __init__(self, call: Call, tasks: Sequence[Task], size: int, direct_kind: str | None) -> None:
        self.tasks = tasks
        self._call = call
        dtypes = [dtypes_for(call.op, task.dense.dtype, call.wire_dtype) for task in tasks]
        self._carriers = [carrier for carrier, _ in dtypes]
        self.result_dtypes = [result for _, result in dtypes]
        self._casts = any(task.dense.dtype != carrier for task, carrier in zip(tasks, self._carriers, strict=True))
        members: dict[tuple[Any, ...], list[int]] = {}
        for index, (task, carrier) in enumerate(zip(tasks, self._carriers, strict=True)):
            if math.prod(task.dense.shape):
                members.setdefault((str(carrier), task.holders, task.dense.device == direct_kind), []).append(index)
        self._buckets = []
        # Wide dtypes first, so that every bucket is aligned within the bytes of a round.
        for (_, holders, is_direct), indices in sorted(
            members.items(), key=lambda m: -self._carriers[m[1][0]].itemsize
        ):
            dtype = self._carriers[indices[0]]
            nbytes = sum(math.prod(tasks[index].dense.shape) for index in indices) * dtype.itemsize
            fold = DenseFold(call.op, dtype, counted(holders, None), size, on_device=False)
            self._buckets.append(_Bucket(dtype, holders, is_direct, indices, nbytes, fold))
        self._order = [index for bucket in self._buckets for index in bucket.indices]
        self._has_direct = any(bucket.is_direct for bucket in self._buckets)
        nbytes = sum(bucket.nbytes for bucket in self._buckets)
        # Inline data reaches every rank, so its cost grows with the ranks.
        fits = nbytes * size <= 2 * limits.INLINE_BYTES and not self._has_direct
        self.inline_bytes = nbytes if fits else 0

    def carried(self, leaves: list[Any]) -> list[Any]:
        """The leaves in the dtypes that they travel in."""
        if not self._casts:
            return leaves
        with torch.no_grad():
            return list(map(cast_array, leaves, self._carriers))

    def inline(self, inputs: list[Any]) -> bytes:
        """The data to send within the first round, which is all of it or none."""
        return joined([inputs[index] for index in self._order], self.inline_bytes) if self.inline_bytes else b""

    def rooms(self, leaves: list[Any], inputs: list[Any], inplace: bool, device: torch.device | None) -> list[Any]:
        """Where the results are folded. A leaf that shares memory with another would be read after it is written."""
        if inplace and (len(leaves) == 1 or self.inline_bytes or not overlap(leaves)):
            return inputs
        return [
            allocate(
                array.dtype,
                array.shape,
                CPU if device is None and task.dense.device == "cpu" else device or _device(array),
            )
            for array, task in zip(inputs, self.tasks, strict=True)
        ]

    def fold(
        self,
        channel: Channel,
        inputs: list[Any],
        rooms: list[Any] | None,
        payloads: Sequence[Message] | None,
        weights: Sequence[float] | None,
    ) -> None:
        """Fill `rooms`, from the inline data in `payloads` if there is any, or else by a bulk step."""
        is_inline = payloads is not None and self.inline_bytes
        direct = channel.direct_lane() if self._has_direct else None
        start = 0
        for dtype, holders, is_direct, indices, nbytes, fold in self._buckets:
            lane = direct if direct and is_direct else channel.transport
            if weights or lane is direct:
                fold = DenseFold(self._call.op, dtype, counted(holders, weights), channel.size, lane is direct)  # noqa: PLW2901
            if not is_inline:
                source = Stream([inputs[index] for index in indices], device=lane.device)
                sink = Stream([rooms[index] for index in indices], writing=True, device=lane.device) if rooms else None
                bulk.reduce(lane, source, sink, nbytes, fold, self._call.root)
            elif rooms and payloads:
                parts = [memoryview(payload)[start : start + nbytes] for payload in payloads]
                start += nbytes
                if len(indices) == 1 and (out := bytes_of(rooms[indices[0]])) is not None:
                    fold(parts, out)
                else:
                    fold(parts, out := lane.scratch(nbytes))
                    fill([rooms[index] for index in indices], out)

    def results(self, leaves: list[Any], rooms: list[Any], inplace: bool) -> list[Any]:
        """The results in their own dtypes. In place, those are the leaves."""
        if not inplace:
            return list(map(cast_array, rooms, self.result_dtypes)) if self._casts else rooms
        if rooms is not leaves:
            for leaf, room in zip(leaves, rooms, strict=True):
                if room is not leaf:
                    copy_into(leaf, room)
        mark_written(leaves)
        return leaves


def _device(array: Any) -> torch.device:
    return array.device if isinstance(array, torch.Tensor) else CPU
