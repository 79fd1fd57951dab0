"""`all_gather_cat`: the ranks' values, joined leaf by leaf."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from compmodel import tree
from compmodel.collectives.buffers import Buffers, all_gather_buffers
from compmodel.collectives.call import Call
from compmodel.collectives.deferred import in_callers_graph
from compmodel.collectives.inplace import aliasing, check_writable, mark_written
from compmodel.collectives.joining import join
from compmodel.collectives.ops.all_gather import Differentiable, receive_all
from compmodel.collectives.signature import Finish, Operation
from compmodel.tree.pairing import describe_node
from compmodel.wire.buffers.memory import address_of, allocate, bytes_of, copy_into
from compmodel.wire.buffers.streams import fill
from compmodel.wire.copies import snapshot
from compmodel.wire.encode.refusals import too_deep
from compmodel.wire.messages import PARAMETERS, TENSOR, BufferMessage, Message


class Into(NamedTuple):
    """A value, and the tensor that is to take the result."""

    value: Any
    out: Any


def all_gather_cat(call: Call, value: Any) -> Finish:
    """Every rank's value, joined in rank order. `value` may be an `Into`."""
    out = None
    try:
        if type(value) is Into:
            value, out = value
            if not isinstance(out, torch.Tensor) or call.device is not None:
                raise ValueError("out= must be a tensor, and does not go with device=")
            check_writable((), out, out.layout is torch.strided)
            if isinstance(value, torch.Tensor) and aliasing([value, out]):
                value = value.clone()
        message, attachments = call.comm.encoder.encode(value)
        if attachments and attachments.flags & PARAMETERS:
            message, attachments = call.comm.encoder.encode(value := _as_tensors(value))
    except Exception as error:
        call.refuse(error)
    messages = call.agree(message)
    if type(value) is torch.Tensor and (joined := _receive_in_place(call, value, messages, out)) is not None:
        return lambda: joined
    gathered = receive_all(call, value, attachments, messages)

    def finish() -> Any:
        comm, signature = call.comm, call.signature
        values = dict(zip(comm.ranks, gathered(), strict=True))
        try:
            result = join(values, comm.ranks[comm.rank], signature.dim, signature.pad_value, signature.pad_side)
        except RecursionError:
            raise too_deep() from None
        if out is None:
            return result
        if not isinstance(result, torch.Tensor) or (result.dtype, result.shape) != (out.dtype, out.shape):
            raise ValueError(f"{call.describe()}: out= must be {describe_node(result)}, and is {describe_node(out)}")
        return out.copy_(result)

    return in_callers_graph(call, finish) if type(gathered) is Differentiable and out is None else finish


def _as_tensors(value: Any) -> Any:
    """Joined Parameters are no copy of a model's, but a tensor that depends on them. So gradients must reach them."""
    return tree.map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, torch.nn.Parameter) else leaf, value)


def _snapshot(call: Call, value: Any) -> Any:
    if type(value) is Into:
        return Into(snapshot(value.value, _as_tensors), value.out)
    return snapshot(value, _as_tensors)


ALL_GATHER_CAT = Operation("all_gather_cat", all_gather_cat, ("dim", "pad_value", "pad_side"), _snapshot)


def _receive_in_place(call: Call, own: torch.Tensor, messages: Sequence[Message], out: Any) -> torch.Tensor | None:
    """Receive each rank's rows where they belong in the result. `None` unless all sent plain rows of one kind.

    The steps are those of any other `all_gather`, so each rank decides this for itself.
    """
    if call.signature.dim != 0 or any(message[0] != TENSOR for message in messages):
        return None
    headers = list(map(BufferMessage, messages))
    if any(header.skeleton for header in headers):
        return None
    if not address_of(own):  # On a device that computes on demand, each slice would be a compilation.
        return None
    entries = [header.entries[0] for header in headers]
    kinds = {(e.dtype, e.shape[1:], e.device, bool(e.grad), e.order, bool(e.shape and e.nbytes)) for e in entries}
    if kinds != {(own.dtype, own.shape[1:], entries[0].device, False, (), True)}:
        return None
    shape = sum([entry.shape[0] for entry in entries]), *own.shape[1:]
    if out is None:
        try:
            out = allocate(own.dtype, shape, call.device or own.device)
        except RuntimeError:  # The other way reports it, and stays in step.
            return None
    elif (out.dtype, out.shape, out.requires_grad) == (own.dtype, shape, False):
        mark_written([out])
    else:
        return None

    by_rank, row, start, span = {}, 0, 0, bytes_of(out)
    for rank, (header, entry) in enumerate(zip(headers, entries, strict=True)):
        rows = span[start : start + entry.nbytes] if span else out[row : row + entry.shape[0]]
        if header.data is not None:
            fill([rows], header.data)
        elif rank == call.comm.rank:
            copy_into(out[row : row + entry.shape[0]], own)
            by_rank[rank] = Buffers(header.entries, entry.nbytes, [own], False)
        else:
            by_rank[rank] = Buffers(header.entries, entry.nbytes, [rows], True)
        row, start = row + entry.shape[0], start + entry.nbytes
    if by_rank:
        all_gather_buffers(call, by_rank)
    return out  # type: ignore[no-any-return]
