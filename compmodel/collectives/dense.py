"""Reduces a list of tensors and arrays. Those of one dtype form a bucket, which travels as one run of bytes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from compmodel import limits
from compmodel.collectives.calls import Call
from compmodel.collectives.channel import Channel
from compmodel.collectives.columns import counted_or_refused
from compmodel.collectives.folds import DenseFold, counted, dtypes_for
from compmodel.collectives.gradients import link
from compmodel.collectives.layouts import Dense
from compmodel.collectives.writing import mark_written, overlap
from compmodel.tensors.casting import cast_array
from compmodel.transport import bulk
from compmodel.wire.buffers.dtypes import WIDE_UNSIGNED, DType
from compmodel.wire.buffers.memory import CPU, allocate, bytes_at, bytes_of, copy_into
from compmodel.wire.buffers.streams import Stream, fill, joined
from compmodel.wire.garbage import uncollected
from compmodel.wire.messages import Message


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


class DensePlan:
    """How a list of leaves is reduced. All ranks make the same plan."""

    def __init__(self, call: Call, tasks: Sequence[Task], size: int, direct_kind: str | None) -> None:
        self._tasks = tasks
        self._call = call
        dtypes = [dtypes_for(call.op, task.dense.dtype, call.wire_dtype) for task in tasks]
        self._carriers = [carrier for carrier, _ in dtypes]
        self.result_dtypes = [result for _, result in dtypes]
        self._casts = any(task.dense.dtype != carrier for task, carrier in zip(tasks, self._carriers, strict=True))
        self._sizes = [
            math.prod(task.dense.shape) * dtype.itemsize for task, dtype in zip(tasks, self._carriers, strict=True)
        ]
        self._buckets = self._sort_into_buckets(size, direct_kind)
        self._order = [index for bucket in self._buckets for index in bucket.indices]
        self._has_direct = any(bucket.is_direct for bucket in self._buckets)
        flows = call.op in ("sum", "mean") and call.root is None
        self._differentiable = [index for index, task in enumerate(tasks) if flows and task.dense.differentiable]
        # Inline data reaches every rank, so its cost grows with the ranks.
        fits = sum(self._sizes) * size <= 2 * limits.INLINE_BYTES and not self._has_direct
        self.inline_bytes = sum(self._sizes) if fits else 0
        on_host = all(task.dense.device == "cpu" and isinstance(task.dense.dtype, torch.dtype) for task in tasks)
        is_simple = on_host and len(self._buckets) == 1 and not (self._casts or self._differentiable or call.weighted)
        self._is_small_and_simple = bool(self.inline_bytes) and is_simple

    def _sort_into_buckets(self, size: int, direct_kind: str | None) -> list[_Bucket]:
        members: dict[tuple[Any, ...], list[int]] = {}
        for index, task in enumerate(self._tasks):
            if self._sizes[index]:
                is_direct = task.dense.device == direct_kind and self._carriers[index] not in WIDE_UNSIGNED
                key = str(self._carriers[index]), task.holders, is_direct
                members.setdefault(key, []).append(index)
        buckets = []
        for (_, holders, is_direct), indices in members.items():
            dtype, nbytes = self._carriers[indices[0]], sum(self._sizes[index] for index in indices)
            fold = DenseFold(self._call.op, dtype, counted(holders, None), size, on_device=False)
            buckets.append(_Bucket(dtype, holders, is_direct, indices, nbytes, fold))
        # Wide dtypes first, so that every bucket is aligned within the bytes of a round.
        return sorted(buckets, key=lambda bucket: -bucket.dtype.itemsize)

    def prepare(self, leaves: list[Any]) -> tuple[list[Any], bytes]:
        """The leaves in the dtypes that they travel in, and the data for the first round, which is all or none."""
        if self._casts:
            with torch.no_grad():
                leaves = list(map(cast_array, leaves, self._carriers))
        if not self.inline_bytes:
            return leaves, b""
        return leaves, joined([bytes_of(leaves[index]) or leaves[index] for index in self._order], self.inline_bytes)

    def reduce(
        self,
        channel: Channel,
        leaves: list[Any],
        inputs: list[Any],
        payloads: Sequence[Message],
        weights: Sequence[float] | None,
        device: torch.device | None,
    ) -> list[Any]:
        """After the round: the results, or no results on a rank that is not the call's root."""
        call = self._call
        is_wanted = call.root is None or call.root == channel.rank
        if self._is_small_and_simple and is_wanted and device is None:
            if not call.inplace:
                fresh = [
                    torch.empty_like(leaf) if leaf.is_contiguous() else leaf.new_empty(leaf.shape) for leaf in leaves
                ]
                return self._reduce_small(payloads, fresh)
            if None not in map(bytes_of, leaves):
                return _written_back(leaves, self._reduce_small(payloads, leaves))
        for bucket in self._buckets if weights else ():
            counted_or_refused(channel, bucket.holders, weights)
        inplace = call.inplace and not self._differentiable
        rooms = uncollected(self._rooms, leaves, inputs, inplace, device) if is_wanted else None
        self._fold(channel, inputs, rooms, payloads, weights)
        if rooms is None:
            return []
        if inplace:
            return _written_back(leaves, rooms)
        results = list(map(cast_array, rooms, self.result_dtypes)) if self._casts else rooms
        return self._linked(channel, leaves, results, weights) if self._differentiable else results

    def _reduce_small(self, payloads: Sequence[Message], results: list[Any]) -> list[Any]:
        """A step's metrics. They take a few microseconds, of which the general path's bookkeeping would be most."""
        fold, nbytes, sizes = self._buckets[0].host_fold, self.inline_bytes, self._sizes
        parts = payloads if len(payloads[0]) == nbytes else [payload[:nbytes] for payload in payloads]
        if len(results) == 1:
            fold(parts, bytes_at(results[0].data_ptr(), nbytes))
            return results
        fold(parts, total := memoryview(bytearray(nbytes)))
        start = 0
        for index in self._order:
            size = sizes[index]
            bytes_at(results[index].data_ptr(), size)[:] = total[start : start + size]
            start += size
        return results

    def _rooms(self, leaves: list[Any], inputs: list[Any], inplace: bool, device: torch.device | None) -> list[Any]:
        """Where the results are folded. A leaf that shares memory with another would be read after it is written."""
        if inplace and (len(leaves) == 1 or self.inline_bytes or not overlap(leaves)):
            return inputs
        return [
            allocate(array.dtype, array.shape, device or (array.device if isinstance(array, torch.Tensor) else CPU))
            for array in inputs
        ]

    def _fold(
        self,
        channel: Channel,
        inputs: list[Any],
        rooms: list[Any] | None,
        payloads: Sequence[Message],
        weights: Sequence[float] | None,
    ) -> None:
        direct = channel.direct_lane() if self._has_direct else None
        start = 0
        for dtype, holders, is_direct, indices, nbytes, host_fold in self._buckets:
            lane, fold = direct if direct and is_direct else channel.transport, host_fold
            if weights or lane is direct:
                fold = DenseFold(self._call.op, dtype, counted(holders, weights), channel.size, lane is direct)
            if not self.inline_bytes:
                source = Stream([inputs[index] for index in indices], device=lane.device)
                sink = Stream([rooms[index] for index in indices], writing=True, device=lane.device) if rooms else None
                bulk.reduce(lane, source, sink, nbytes, fold, self._call.root)
            elif rooms:
                fold([memoryview(payload)[start : start + nbytes] for payload in payloads], out := lane.scratch(nbytes))
                fill([bytes_of(rooms[index]) or rooms[index] for index in indices], out)
                start += nbytes

    def _linked(self, channel: Channel, leaves: list[Any], results: list[Any], weights: Any) -> list[Any]:
        """Make the results differentiable. A leaf's gradient is the sum of its result's gradients, times its share."""
        channel.settled = True
        indices, shares = self._differentiable, []
        for index in indices:
            chosen = counted(self._tasks[index].holders, weights)
            shares.append(chosen.get(channel.rank, 0.0) / (sum(chosen.values()) if self._call.op == "mean" else 1))
        signature = "all_reduce", f"backward of collective {channel.count}", "sum", False, "error", None, False
        operation = channel.operation

        def backward(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
            totals = channel.run(operation, signature, gradients)
            return [total * share for total, share in zip(totals, shares, strict=True)]

        linked = link([leaves[index] for index in indices], [results[index] for index in indices], backward)
        for index, result in zip(indices, linked, strict=True):
            # Autograd follows a write into a tensor that it computed. A leaf of its graph only takes the data.
            is_followed = self._call.inplace and leaves[index].grad_fn is not None
            results[index] = leaves[index].copy_(result) if is_followed else result
        return _written_back(leaves, results) if self._call.inplace else results


def _written_back(leaves: list[Any], results: list[Any]) -> list[Any]:
    if results is not leaves:
        for leaf, result in zip(leaves, results, strict=True):
            if result is not leaf:
                copy_into(leaf, result)
    mark_written(leaves)
    return leaves
