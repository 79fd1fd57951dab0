"""torch's own collectives, which write into tensors that the caller has. Every rank knows the sizes beforehand.

As on gloo, a tensor is a run of elements: the ranks must agree on its dtype and their number, and not on its shape.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compmodel import limits
from compmodel.collectives.call import Call
from compmodel.collectives.ops.all_gather import all_gather_now
from compmodel.collectives.reduction.kernels import ReduceKernel
from compmodel.collectives.signature import Finish, Operation, digest
from compmodel.transport import algorithms
from compmodel.tree.pairing import Disagreement
from compmodel.wire.buffers.memory import CPU, NO_BYTES, bytes_of, check_not_freed, copy_into
from compmodel.wire.buffers.streams import Stream, unpack
from compmodel.wire.messages import Message

Tensors = Sequence[torch.Tensor]
Spans = list[memoryview]
_REMEDY = "torch's collectives need the same dtype and number of elements on every rank."
# A sum of booleans saturates.
_ON_BOOLEANS = {"sum": "any", "product": "all"}
_key = functools.lru_cache(1024)(digest)


class _Memory:
    """The bytes of a call's tensors. One that is strided, or on a device, passes through a copy on the host."""

    def __init__(self) -> None:
        self.layout: list[tuple[torch.dtype, int]] = []
        self._held: list[torch.Tensor] = []
        self._copies: list[tuple[torch.Tensor | None, torch.Tensor]] = []

    def of(self, tensor: torch.Tensor, is_read: bool = True, is_written: bool = False) -> memoryview:
        """Its bytes, which count in the layout."""
        if (span := bytes_of(tensor) if tensor.layout is torch.strided else None) is None:
            if tensor.layout is not torch.strided:
                raise ValueError("only all_reduce takes a sparse tensor, and only one, as a sum")
            check_not_freed(tensor)
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
            if is_read:
                copy_into(copy, tensor)
            self._copies.append((tensor if is_written else None, copy))
            span = bytes_of(copy)
        self._held.append(tensor)  # Its bytes do not hold it.
        self.layout.append((tensor.dtype, len(span)))  # type: ignore[arg-type]
        return span  # type: ignore[return-value]

    def outputs(self, tensors: Tensors) -> Spans:
        """Of tensors that are only written."""
        return [self.of(tensor, False, True) for tensor in tensors]

    def scaled(self, tensor: torch.Tensor, factor: Any) -> torch.Tensor:
        """A copy of the tensor, times `factor`, which is held until the call ends."""
        product = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        self._held.append(product := torch.mul(tensor.detach(), factor, out=product).cpu())
        return product

    def finish(self) -> None:
        """Write the copies back."""
        for tensor, copy in self._copies:
            if tensor is not None:
                copy_into(tensor.data, copy)
                if tensor.is_cuda:  # Any stream may read it once the call is done.
                    torch.cuda.current_stream(tensor.device).synchronize()


def _operation(name: str, plan: Callable[..., Callable[[], None]], *parameters: str) -> Operation:
    """`plan` checks the tensors and finds their bytes. It returns what communicates."""

    def exchange(call: Call, operands: tuple[Any, ...]) -> Finish:
        memory = _Memory()
        try:
            communicate = plan(call, memory, *operands)
        except Exception as error:
            call.refuse(error)
        communicate()
        return memory.finish

    return Operation(name, exchange, parameters)


def _agree(call: Call, layout: object, shown: Tensors, payload: bytes, root: int | None = None) -> Sequence[Message]:
    payloads = call.agree_on_layout(_key(call.signature.key, layout), payload, root)
    if payloads is None:
        found = all_gather_now(call, _describe(shown))
        raise Disagreement("the tensors", dict(zip(call.comm.ranks, found, strict=True)), _REMEDY)
    return payloads


@functools.lru_cache(256)
def _kernel(op: str, dtype: torch.dtype, size: int) -> ReduceKernel:
    is_float = dtype.is_floating_point or dtype.is_complex
    if (op == "mean" and not is_float) or (op.startswith("b") and is_float):
        raise ValueError(f"there is no {op} of {dtype}")
    return ReduceKernel(
        _ON_BOOLEANS.get(op, op) if dtype is torch.bool else op, dtype, dict.fromkeys(range(size), 1), size
    )


def _one_dtype(tensors: Tensors) -> torch.dtype:
    if len(tensors) != 1 and len(dtypes := {tensor.dtype for tensor in tensors}) != 1:
        raise ValueError(f"the tensors must have one dtype, and have {sorted(map(str, dtypes))}")
    return tensors[0].dtype


def _split(span: memoryview, sizes: Sequence[int]) -> Spans:
    return [span[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _one_for_each(call: Call, memory: _Memory, tensors: Any, like: torch.Tensor, is_output: bool) -> Spans:
    """The bytes of a list with a tensor for each rank, or of one tensor that holds them all. Each is as `like`."""
    size, dtype, nbytes, first = call.comm.size, like.dtype, like.nbytes, len(memory.layout)
    if isinstance(tensors, torch.Tensor):
        whole, wanted, tensors = memory.of(tensors, not is_output, is_output), [(dtype, nbytes * size)], [tensors]
        spans = [whole[rank * nbytes : (rank + 1) * nbytes] for rank in range(size)]
    else:
        spans, wanted = [memory.of(tensor, not is_output, is_output) for tensor in tensors], [(dtype, nbytes)] * size
    if memory.layout[first:] != wanted:
        raise ValueError(f"each of the {size} ranks has {_describe([like])}, which does not fit {_describe(tensors)}")
    return spans


def _describe(tensors: Tensors) -> str:
    return ", ".join(f"{tensor.dtype} of shape {tuple(tensor.shape)}" for tensor in tensors[:8]) or "no tensor"


def _fits(call: Call, nbytes: int, root: int | None = None) -> bool:
    """Whether bytes from `root`, or from each rank, should go in the round. In shared memory each copies them all."""
    if call.comm.shares_memory:
        return nbytes * (call.comm.size if root is None else 1) <= 4 * limits.INLINE_BYTES
    return nbytes <= call.comm.round.capacity(root)


def _reduce(call: Call, memory: _Memory, tensors: Tensors, factor: Any = None) -> Callable[[], None]:
    comm, root = call.comm, call.signature.root
    kernel = _kernel(call.signature.op, _one_dtype(tensors), comm.size)
    gets_result = root is None or root == comm.rank
    spans = [memory.of(tensor, True, gets_result) for tensor in tensors]
    sources: Any = spans if factor is None else [bytes_of(memory.scaled(tensor, factor)) for tensor in tensors]

    def communicate() -> None:
        nbytes = sum(map(len, spans))
        is_inline = _fits(call, nbytes)
        payloads = _agree(call, tuple(memory.layout), tensors, b"".join(sources) if is_inline else b"")
        if not is_inline:
            call.line.nbytes += nbytes
            sink = Stream(spans) if gets_result else None
            algorithms.reduce(comm.transport.host, call, Stream(sources), sink, nbytes, kernel, root)
        elif gets_result and nbytes:
            kernel(payloads, total := spans[0] if len(spans) == 1 else memoryview(bytearray(nbytes)))
            if len(spans) > 1:
                unpack(total, spans)

    return communicate


def _reduce_scatter(
    call: Call, memory: _Memory, outputs: Tensors, inputs: Sequence[Any], factor: Any = None
) -> Callable[[], None]:
    comm = call.comm
    kernel = _kernel(call.signature.op, _one_dtype(outputs), comm.size)
    sinks = memory.outputs(outputs)
    layout = tuple(memory.layout)
    if factor is not None:
        scaled = functools.partial(memory.scaled, factor=factor)
        inputs = [scaled(each) if isinstance(each, torch.Tensor) else list(map(scaled, each)) for each in inputs]
    parts = [
        _one_for_each(call, memory, _apart(each, out), out, False) for each, out in zip(inputs, outputs, strict=True)
    ]
    by_rank = [list(spans) for spans in zip(*parts, strict=True)]

    def communicate() -> None:
        nbytes = sum(map(len, sinks))
        is_inline = _fits(call, nbytes * comm.size)
        payloads = _agree(call, layout, outputs, b"".join(itertools.chain(*by_rank)) if is_inline else b"")
        if not is_inline:
            call.line.nbytes += nbytes * comm.size
            sources = [(Stream(spans), nbytes) for spans in by_rank]
            algorithms.reduce_scatter(comm.transport.host, call, sources, Stream(sinks), kernel)
        elif nbytes:
            mine = [payload[comm.rank * nbytes :][:nbytes] for payload in payloads]
            kernel(mine, total := memoryview(bytearray(nbytes)))
            unpack(total, sinks)

    return communicate


def _apart(inputs: Any, output: torch.Tensor) -> Any:
    """`inputs`, copied if writing the output could change what has yet to be read."""
    if not isinstance(inputs, torch.Tensor):
        return [_apart(tensor, output) for tensor in inputs]
    start, other = inputs.data_ptr(), output.data_ptr()
    return inputs.clone() if start < other + output.nbytes and other < start + inputs.nbytes else inputs


def _broadcast(call: Call, memory: _Memory, tensors: Tensors) -> Callable[[], None]:
    comm, root = call.comm, call.signature.root
    is_root = comm.rank == root
    spans = [memory.of(tensor, is_root, not is_root) for tensor in tensors]

    def communicate() -> None:
        nbytes = sum(map(len, spans))
        is_inline = _fits(call, nbytes, root)
        payloads = _agree(call, tuple(memory.layout), tensors, b"".join(spans) if is_inline and is_root else b"", root)
        if not is_inline:
            call.line.nbytes += nbytes * is_root
            sizes = [nbytes * (rank == root) for rank in range(comm.size)]
            algorithms.all_gather(comm.transport.host, call, sizes, [Stream(spans if size else ()) for size in sizes])
        elif not is_root:
            unpack(payloads[0], spans)

    return communicate


def _all_gather(call: Call, memory: _Memory, outputs: Sequence[Any], inputs: Tensors) -> Callable[[], None]:
    """`outputs` has an entry for each input."""
    comm = call.comm
    own = list(map(memory.of, inputs))
    layout = tuple(memory.layout)
    parts = [_one_for_each(call, memory, each, tensor, True) for each, tensor in zip(outputs, inputs, strict=True)]
    by_rank = [list(spans) for spans in zip(*parts, strict=True)]

    def communicate() -> None:
        nbytes = sum(map(len, own))
        is_inline = _fits(call, nbytes)
        payloads = _agree(call, layout, inputs, b"".join(own) if is_inline else b"")
        if is_inline:
            for payload, spans in zip(payloads, by_rank, strict=True):
                unpack(payload, spans)
            return
        call.line.nbytes += nbytes
        for source, sink in zip(own, by_rank[comm.rank], strict=True):
            sink[:] = source  # First, since the input may lie anywhere in the output.
        algorithms.all_gather(comm.transport.host, call, [nbytes] * comm.size, list(map(Stream, by_rank)))

    return communicate


def _gather(call: Call, memory: _Memory, outputs: Tensors, tensor: torch.Tensor) -> Callable[[], None]:
    comm, root, own = call.comm, call.signature.root, memory.of(tensor)
    sinks = _one_for_each(call, memory, outputs, tensor, True) if comm.rank == root else []

    def communicate() -> None:
        is_inline = _fits(call, len(own))
        payloads = _agree(call, memory.layout[0], [tensor], bytes(own) if is_inline else b"")
        if not is_inline:
            _exchange(call, {root: own}, dict(enumerate(sinks)), len(own))  # type: ignore[dict-item]
        for payload, sink in zip(payloads, sinks if is_inline else (), strict=False):
            sink[:] = payload

    return communicate


def _scatter(call: Call, memory: _Memory, tensor: torch.Tensor, inputs: Tensors) -> Callable[[], None]:
    comm, root, own = call.comm, call.signature.root, memory.of(tensor, False, True)
    sources = _one_for_each(call, memory, inputs, tensor, False) if comm.rank == root else []

    def communicate() -> None:
        is_inline = _fits(call, len(own) * comm.size, root)
        payloads = _agree(call, memory.layout[0], [tensor], b"".join(sources) if is_inline else b"", root)
        if is_inline:
            own[:] = payloads[0][comm.rank * len(own) :][: len(own)]
        else:
            _exchange(call, dict(enumerate(sources)), {root: own}, len(own))  # type: ignore[dict-item]

    return communicate


def _all_to_all(
    call: Call, memory: _Memory, outputs: Any, inputs: Any, output_rows: Sequence[int], input_rows: Sequence[int]
) -> Callable[[], None]:
    """A payload has the bytes that a rank sends to each rank and expects of it, and then its data if that is small."""
    comm, size = call.comm, call.comm.size
    if isinstance(inputs, torch.Tensor):
        shown, dtype = [inputs], _one_dtype([inputs, outputs])
        sources = _split(memory.of(_apart(inputs, outputs)), _part_bytes(inputs, input_rows, size))
        sinks = _split(memory.of(outputs, False, True), _part_bytes(outputs, output_rows, size))
    elif len(inputs) == len(outputs) == size:
        shown, dtype = inputs, _one_dtype([*inputs, *outputs])
        written = {tensor.data_ptr() for tensor in outputs}
        sources = [memory.of(tensor.clone() if tensor.data_ptr() in written else tensor) for tensor in inputs]
        sinks = memory.outputs(outputs)
    else:
        raise ValueError(f"both lists must have {size} tensors, and have {len(outputs)} and {len(inputs)}")

    def communicate() -> None:
        table = _table(size)
        is_inline = _fits(call, table.size + sum(map(len, sources)))
        payload = b"".join((table.pack(is_inline, *map(len, sources), *map(len, sinks)), *(sources * is_inline)))
        payloads = _agree(call, dtype, shown, payload)
        rows = list(map(table.unpack_from, payloads))
        sent = [row[1 : 1 + size] for row in rows]
        if sent != (wanted := list(zip(*(row[1 + size :] for row in rows), strict=True))):
            raise _uneven(call, sent, wanted, dtype)
        if not all(row[0] for row in rows):
            _exchange(call, dict(enumerate(sources)), dict(enumerate(sinks)), max(map(max, sent)))
            return
        for theirs, sizes, sink in zip(payloads, sent, sinks, strict=True):
            sink[:] = theirs[table.size + sum(sizes[: comm.rank]) :][: len(sink)]

    return communicate


@functools.lru_cache(16)
def _table(size: int) -> struct.Struct:
    return struct.Struct(f"<?{2 * size}Q")


def _part_bytes(tensor: torch.Tensor, rows: Sequence[int], size: int) -> list[int]:
    length = tensor.shape[0] if tensor.ndim else 1
    rows = rows or [length // size] * size
    if len(rows) != size or sum(rows) != length or min(rows) < 0:
        raise ValueError(f"{length} rows cannot be split among {size} ranks as {list(rows)}")
    return [count * tensor.nbytes // (length or 1) for count in rows]


def _uneven(call: Call, sent: list[Any], wanted: list[Any], dtype: torch.dtype) -> Disagreement:
    ranks = call.comm.ranks
    source, sink = next((s, r) for s, r in itertools.product(range(len(ranks)), repeat=2) if sent[s][r] != wanted[s][r])
    found = {ranks[source]: f"sends {sent[source][sink] // dtype.itemsize} elements to rank {ranks[sink]}"}
    expects = f"expects {wanted[source][sink] // dtype.itemsize} from rank {ranks[source]}"
    found[ranks[sink]] = f"{found[ranks[sink]]}, and {expects}" if source == sink else expects
    return Disagreement("the split sizes", found, "Each rank must expect as much as it is sent.")


def _exchange(call: Call, sources: dict[int, memoryview], sinks: dict[int, memoryview], largest: int) -> None:
    me = call.comm.rank
    own = (sources.pop(me), sinks.pop(me)) if me in sources else None
    call.line.nbytes += sum(map(len, sources.values()))
    outgoing, incoming = (
        [(Stream([side.get(rank, NO_BYTES)]), len(side.get(rank, NO_BYTES))) for rank in range(call.comm.size)]
        for side in (sources, sinks)
    )
    algorithms.all_to_all(call.comm.transport.host, call, outgoing, incoming, largest)
    if own:  # Last, so that no other rank waits for it, and it overwrites nothing that is still to be sent.
        own[1][:] = own[0]


ALL_REDUCE = _operation("all_reduce", _reduce, "op")
REDUCE = _operation("reduce", _reduce, "op", "dst")
REDUCE_SCATTER = _operation("reduce_scatter", _reduce_scatter, "op")
BROADCAST = _operation("broadcast", _broadcast, "src")
ALL_GATHER = _operation("all_gather", _all_gather)
GATHER = _operation("gather", _gather, "dst")
SCATTER = _operation("scatter", _scatter, "src")
ALL_TO_ALL = _operation("all_to_all", _all_to_all)
