"""The plan of a reduction. Dense leaves of one dtype form a bucket, which travels as one run of bytes.

The first round carries the small buckets, the weight, and a message with all the other leaves.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from compmodel import limits
from compmodel.collectives.call import Call
from compmodel.collectives.layout import LeafSpec
from compmodel.collectives.ops.all_gather import Differentiable, receive_all
from compmodel.collectives.reduction.kernels import ReduceKernel, counted, dtypes_for, native, reduce_values
from compmodel.collectives.signature import Finish, LeafOps
from compmodel.reporting import name_path
from compmodel.tensors.casting import cast_array
from compmodel.tensors.shapes import shard_of
from compmodel.transport import algorithms
from compmodel.tree.pairing import Disagreement, describe_node
from compmodel.tree.walker import Path
from compmodel.wire.buffers.dtypes import WIDE_UNSIGNED, DType
from compmodel.wire.buffers.memory import CPU, allocate, bytes_at, bytes_of
from compmodel.wire.buffers.streams import Stream, fill, joined
from compmodel.wire.copies import snapshot
from compmodel.wire.garbage import MANY_OBJECTS, without_gc
from compmodel.wire.messages import Message

SKIP = "Give every rank the same entries, or pass missing='skip' to reduce each over the ranks that have it."
_WEIGHT = struct.Struct("<d")
# Columns whose sum cannot fail, and so needs none of the checks.
_ADDABLE = ({float}, {int})


class Column(NamedTuple):
    """What the ranks have at one path."""

    leaf: int
    """Its index among this rank's leaves."""
    path: Path
    spec: LeafSpec | None
    """`None` unless it is dense on every rank."""
    holders: tuple[int, ...]
    """The positions of the ranks that have it."""


class _Bucket(NamedTuple):
    op: str
    dtype: DType
    holders: tuple[int, ...]
    is_direct: bool
    start: int
    stop: int
    """Its leaves are these of the plan's dense ones."""
    nbytes: int
    host_kernel: ReduceKernel


class Work:
    """One call's use of a plan. The lists follow the plan's dense columns."""

    inputs: Sequence[Any] = ()
    """The dense leaves, in the dtypes that they travel in."""
    outputs: Sequence[Any] = ()
    """Where they are reduced to, on a rank that gets the result."""
    spans: Sequence[Any] = ()
    """The outputs' bytes, for those that lie in order on the host, and the others themselves."""
    weights: Sequence[float] | None = None
    values: Any = None
    attachments: Any = None
    has_differentiable_others = False


class Plan:
    """How the columns of a call are reduced. All ranks make the same plan, from columns in the same order."""

    key: bytes
    """Set by whoever caches the plan."""

    def __init__(self, call: Call, columns: Sequence[Column], has_subclasses: bool) -> None:
        signature, comm = call.signature, call.comm
        self.signature, self.has_subclasses = signature, has_subclasses
        self.gets_result = signature.root in (None, comm.rank)
        self.others = [column for column in columns if not column.spec]
        self._holders = {tuple(range(comm.size)), *(column.holders for column in columns if column.spec)}
        self._other_indices = [column.leaf for column in self.others]
        by_bucket: dict[tuple[Any, ...], list[tuple[Column, DType, DType]]] = {}
        for column in columns:
            if column.spec:
                op = self._op_of(column)
                carrier, result = dtypes_for(op, column.spec.dtype, signature.wire_dtype)
                if signature.inplace and result != native(column.spec.dtype):
                    raise ValueError(
                        f"the {op} of {name_path(column.path)} is {result}, and cannot be written into "
                        f"{column.spec.dtype}. Drop inplace=True."
                    )
                if signature.scatters and (ndim := len(column.spec.shape)) and not -ndim <= signature.dim < ndim:
                    raise ValueError(
                        f"{name_path(column.path)}, of shape {column.spec.shape}, has no dim={signature.dim}"
                    )
                is_direct = column.spec.device == comm.direct_type and carrier not in WIDE_UNSIGNED
                # Wide dtypes first, so that every bucket is aligned within the bytes of a round.
                key = -carrier.itemsize, str(carrier), op, column.holders, is_direct
                by_bucket.setdefault(key, []).append((column, carrier, result))

        self.dense: list[Column] = []
        self.result_dtypes: list[DType] = []
        self._carriers: list[DType] = []
        self._sizes: list[int] = []
        self._buckets: list[_Bucket] = []
        for (*_, op, holders, is_direct), members in sorted(by_bucket.items(), key=operator.itemgetter(0)):
            start, dtype = len(self.dense), members[0][1]
            for column, carrier, result in members:
                self.dense.append(column)
                self.result_dtypes.append(result)
                self._carriers.append(carrier)
                self._sizes.append(math.prod(column.spec.shape) * carrier.itemsize)  # type: ignore[union-attr]
            if nbytes := sum(self._sizes[start:]):
                kernel = ReduceKernel(op, dtype, counted(holders, None), comm.size)
                self._buckets.append(_Bucket(op, dtype, holders, is_direct, start, len(self.dense), nbytes, kernel))

        specs: list[Any] = [column.spec for column in self.dense]
        self.indices = [column.leaf for column in self.dense]
        self.casts = has_subclasses or any(s.dtype != c for s, c in zip(specs, self._carriers, strict=True))
        self.differentiable = {
            position: op
            for position, spec in enumerate(specs)
            if spec.differentiable and (op := self._op_of(self.dense[position])) not in ("any", "all")
        }
        """The op of each dense column through which gradients flow, by its position."""
        self._has_direct = any(bucket.is_direct for bucket in self._buckets)
        # Inline data reaches every rank, so its cost grows with the ranks.
        fits = sum(self._sizes) * comm.size <= 2 * limits.INLINE_BYTES and not self._has_direct
        self.inline_bytes = sum(self._sizes) if fits else 0
        self._message_start = self.inline_bytes + _WEIGHT.size * signature.weighted
        self.scatters = (
            signature.scatters and not (self.inline_bytes or self.differentiable) and all(s.shape for s in specs)
        )
        """Whether only this rank's shards arrive. Otherwise a `reduce_scatter` cuts them from the whole results."""
        self._allocators: list[Callable[[], Any]] | None = None
        if not self.scatters and all(spec.device == "cpu" and isinstance(spec.dtype, torch.dtype) for spec in specs):
            self._allocators = list(map(_allocator, self._carriers, (spec.shape for spec in specs)))

    def prepare(self, call: Call, leaves: list[Any], weight: Any, outputs: list[Any] | None) -> tuple[bytes, Work]:
        """This rank's payload for the first round. Results go to `outputs` if given, and otherwise to new memory."""
        work, payload = Work(), b""
        if self.indices:
            work.inputs = inputs = list(map(leaves.__getitem__, self.indices))
            if self.casts:
                work.inputs = inputs = list(map(_as_carrier, inputs, self._carriers))
            if self.inline_bytes:
                payload = joined([bytes_of(array) or array for array in inputs], self.inline_bytes)
            if self.gets_result:
                if len(inputs) < MANY_OBJECTS:
                    self._allocate(call, work, outputs)
                else:
                    without_gc(self._allocate, call, work, outputs)
        if self.signature.weighted:
            payload += _WEIGHT.pack(weight)
        if self.others:
            values = list(map(leaves.__getitem__, self._other_indices))
            if self.signature.weighted:  # Once more, exactly, for numbers that are exact.
                values.append(weight)
            elif self.signature.has_function:  # It may write into its arguments, so none may be tied or the caller's.
                values = list(map(snapshot, values))
            work.values = values[0] if len(values) == 1 else values
            message, work.attachments = call.comm.encoder.encode(work.values)
            payload += message
        return payload, work

    def exchange(
        self, call: Call, work: Work, payloads: Sequence[Message], leaves: list[Any], function: Any
    ) -> Finish | None:
        """The rest of the communication. If there are leaves that are not dense, returns what puts their results."""
        finish = None
        if self.signature.weighted:
            work.weights = [_WEIGHT.unpack_from(payload, self.inline_bytes)[0] for payload in payloads]
            for holders in self._holders:
                if not any(map(work.weights.__getitem__, holders)):
                    call.refuse(ValueError("every rank's weight is 0, so there is no mean"))
        if self.others:
            start = self._message_start
            messages = [payload[start:] for payload in payloads] if start else payloads
            gathered = receive_all(call, work.values, work.attachments, messages, ", other leaves")
            work.has_differentiable_others = type(gathered) is Differentiable
            finish = functools.partial(self._reduce_others, call, gathered, leaves, function)
            if self.signature.inplace and self._buckets:  # They may disagree, and nothing is to be overwritten then.
                finish = finish()
        if self._buckets:
            self._reduce_buckets(call, work, payloads)
        return finish

    def _op_of(self, column: Column) -> str:
        op: Any = self.signature.op
        return op[column.path[0]] if isinstance(op, LeafOps) else op  # type: ignore[call-overload, no-any-return]

    def _allocate(self, call: Call, work: Work, outputs: list[Any] | None) -> None:
        device = call.device
        if outputs is None and self._allocators and device is None:
            work.outputs = outputs = [make() for make in self._allocators]
            work.spans = list(map(bytes_at, map(torch.Tensor.data_ptr, outputs), self._sizes))
            return
        if outputs is None or self.casts:
            outputs = [
                allocate(array.dtype, array.shape, device or (array.device if isinstance(array, torch.Tensor) else CPU))
                for array in (self._shards(call, work.inputs, call.comm.rank) if self.scatters else work.inputs)
            ]
        work.outputs, work.spans = outputs, [bytes_of(array) or array for array in outputs]

    def _shards(self, call: Call, arrays: Sequence[Any], rank: int) -> list[Any]:
        return [shard_of(array, self.signature.dim, rank, call.comm.size) for array in arrays]

    def _reduce_buckets(self, call: Call, work: Work, payloads: Sequence[Message]) -> None:
        direct = call.direct_path() if self._has_direct else None
        offset = 0
        if not self.inline_bytes:
            call.line.nbytes += sum(self._sizes)
        for op, dtype, holders, is_direct, start, stop, nbytes, kernel in self._buckets:
            path = direct if direct and is_direct else call.comm.transport.host
            if work.weights or path is direct:
                kernel = ReduceKernel(op, dtype, counted(holders, work.weights), path.size, path is direct)  # noqa: PLW2901
            if self.scatters:
                shards = [self._shards(call, work.inputs[start:stop], rank) for rank in range(path.size)]
                sources = [(Stream(parts, device=path.device), sum(part.nbytes for part in parts)) for parts in shards]
                own = Stream(work.outputs[start:stop], writing=True, device=path.device)
                algorithms.reduce_scatter(path, call, sources, own, kernel)
            elif not self.inline_bytes:
                source = Stream(work.inputs[start:stop], device=path.device)
                sink = Stream(work.outputs[start:stop], writing=True, device=path.device) if work.outputs else None
                algorithms.reduce(path, call, source, sink, nbytes, kernel, self.signature.root)
            elif work.outputs:
                is_whole = len(payloads[0]) == nbytes
                parts = payloads if is_whole else [payload[offset : offset + nbytes] for payload in payloads]
                offset += nbytes
                if stop - start == 1 and type(work.spans[start]) is memoryview:
                    kernel(parts, work.spans[start])
                else:
                    kernel(parts, total := memoryview(bytearray(nbytes)))
                    fill(work.spans[start:stop], total)  # type: ignore[arg-type]

    def _reduce_others(self, call: Call, gathered: Finish, leaves: list[Any], function: Any) -> None:
        signature, rows = self.signature, gathered()
        columns: list[Sequence[Any]] = (
            [rows] if len(self.others) + signature.weighted == 1 else list(zip(*rows, strict=True))
        )
        weights = columns.pop() if signature.weighted else None
        checked = []
        for column, values in zip(self.others, columns):  # noqa: B905
            if signature.op == "sum" and set(map(type, values)) in _ADDABLE:
                leaves[column.leaf] = functools.reduce(operator.add, values)
                continue
            present = [rank for rank in column.holders if values[rank] is not None]
            if 0 < len(present) < len(column.holders) and signature.missing != "skip":
                raise _disagreement(call, column, values, SKIP)
            if function or not present:
                checked.append((column.leaf, [values[rank] for rank in present] or [None]))
                continue
            op = self._op_of(column)
            try:
                chosen = counted(present, weights)
                result = reduce_values(op, [values[rank] for rank in chosen], [*chosen.values()] if weights else None)
            except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
                raise _disagreement(call, column, values, f"These have no {op}: {error}.") from None
            leaves[column.leaf] = result
        # The function runs only once all has been checked, since it runs on no rank but those that get the result.
        for index, arguments in checked if self.gets_result else ():
            leaves[index] = functools.reduce(function, arguments)


def _allocator(dtype: Any, shape: tuple[int, ...]) -> Callable[[], Any]:
    """What makes a host tensor. `empty_like` is torch's quickest, and its template needs only one element."""
    if math.prod(shape) * dtype.itemsize >= limits.MIB:
        return functools.partial(allocate, dtype, shape, CPU)
    with torch.inference_mode(False):
        return functools.partial(torch.empty_like, torch.empty((), dtype=dtype, device=CPU).expand(shape))


def _as_carrier(leaf: Any, dtype: DType) -> Any:
    """A leaf as a plain tensor or array of the dtype that it travels in."""
    plain = np.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf.detach().as_subclass(torch.Tensor)
    return cast_array(plain, dtype)


def _disagreement(call: Call, column: Column, values: Sequence[Any], remedy: str) -> Disagreement:
    return Disagreement(
        column.path, {call.comm.ranks[rank]: describe_node(values[rank]) for rank in column.holders}, remedy
    )
