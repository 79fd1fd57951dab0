"""A `ProcessGroup` on a compmodel group. It translates torch's arguments, and gives threads their turns."""

# torch's stubs give each method several overloads, which one method serves here.
# mypy: disable-error-code="assignment, no-any-return, override"

import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from compmodel.c10d.work import Work, completed
from compmodel.collectives import dtensors
from compmodel.collectives.background import Background, CallFuture, in_callers_modes
from compmodel.collectives.call import profiled
from compmodel.collectives.group import Group
from compmodel.collectives.messages.group_messages import RECV, RECV_ANY, GroupMessages
from compmodel.collectives.ops import reduce
from compmodel.collectives.ops import tensors as ops
from compmodel.collectives.ops.barrier import BARRIER
from compmodel.collectives.signature import BitwiseOp, Operation
from compmodel.torch_private import is_profiling, lasting, never_compiled
from compmodel.waiting import Deadline, wait
from compmodel.wire.buffers.cuda import on_own_stream

NAME = "compmodel"
_OPS = {
    "SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    **{name: BitwiseOp(name.lower()) for name in ("BAND", "BOR", "BXOR")},
}
_OP_NAMES = {getattr(dist.ReduceOp, name): op for name, op in _OPS.items()}
_DRAINING_SECONDS = 10.0
_DONE = completed([])


class CompmodelGroup(dist.ProcessGroup):
    """Methods take lists of tensors and an options object, as torch passes them. Some also take torch's short forms."""

    def __init__(self, group: Group) -> None:
        self._rank, self._size = group.ranks.index(group.global_rank), group.size
        super().__init__(self._rank, self._size)  # type: ignore[call-arg]
        self.members, self._activity, self._queue = group, group.comm.activity, Background()
        self.backend_name, self._name, self._description = NAME, "", ""
        self._end = weakref.finalize(self, _end, group, self._queue)
        self._end.atexit = False

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors, op = _listed(tensors), _op_name(opts, op)
        if tensors[0].is_sparse and len(tensors) == 1 and op == "sum":
            return self._start(reduce.ALL_REDUCE, ("sparse", op), tensors[0].detach().coalesce(), tensors, opts)
        return self._start(ops.ALL_REDUCE, (None, op), (tensors,), tensors, opts)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, root: int = 0) -> Work:
        tensors, arguments = _listed(tensors), (None, _op_name(opts, op), self._root(opts, root))
        return self._start(ops.REDUCE, arguments, (tensors,), tensors, opts)

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        tensors = _listed(tensors)
        return self._start(ops.BROADCAST, (None, self._root(opts, root)), (tensors,), tensors, opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs = list(map(_listed, [outputs] if isinstance(inputs, torch.Tensor) else outputs))
        flat = [tensor for each in outputs for tensor in each]
        return self._start(ops.ALL_GATHER, (None,), (outputs, _listed(inputs)), flat, opts)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        by_input = [[each[index] for each in outputs if len(each) == len(inputs)] for index in range(len(inputs))]
        return self.allgather(by_input, inputs, opts)

    def all_gather_single(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs = _listed(outputs)
        return self._start(ops.ALL_GATHER, (None,), (outputs, _listed(inputs)), outputs, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, op: Any = None) -> Work:
        inputs = list(map(_listed, [inputs] if isinstance(outputs, torch.Tensor) else inputs))
        outputs = _listed(outputs)
        return self._start(ops.REDUCE_SCATTER, (None, _op_name(opts, op)), (outputs, inputs), outputs, opts)

    def reduce_scatter_single(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs = _listed(outputs)
        return self._start(ops.REDUCE_SCATTER, (None, _op_name(opts, None)), (outputs, _listed(inputs)), outputs, opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Work:
        outputs = _listed(outputs if isinstance(inputs, torch.Tensor) else outputs and outputs[0])
        return self._start(ops.GATHER, (None, self._root(opts, root)), (outputs, _listed(inputs)[0]), outputs, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Work:
        inputs = _listed(inputs if isinstance(outputs, torch.Tensor) else inputs and inputs[0])
        outputs = _listed(outputs)
        return self._start(ops.SCATTER, (None, self._root(opts, root)), (outputs[0], inputs), outputs, opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs = _listed(outputs)
        return self._start(ops.ALL_TO_ALL, (None,), (outputs, _listed(inputs), (), ()), outputs, opts)

    def all_to_all_single(self, output: Any, tensor: Any, output_rows: Any, rows: Any, opts: Any = None) -> Work:
        output, tensor = _listed([output, tensor])
        return self._start(ops.ALL_TO_ALL, (None,), (output, tensor, list(output_rows), list(rows)), [output], opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._start(BARRIER, (None,), None, [], opts)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are late."""
        self._queue.call(lambda: self.members.run(BARRIER, (None,), None, None, timeout))

    # The names differ between torch's versions.
    allreduce_coalesced = allreduce
    _allgather_base = allgather_into_tensor_coalesced = all_gather_single_coalesced = all_gather_single
    _reduce_scatter_base = reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = reduce_scatter_single
    alltoall_base = all_to_all_single

    def send(self, tensors: Any, dst: int, tag: int = 0) -> Work:
        tensor, group = _one_dense(tensors).contiguous(), self.members
        return Work(self._messages().send(group, tensor, self._global(dst), tag, None, True, is_lent=True), tensors)

    def recv(self, tensors: Any, src: int, tag: int = 0) -> Work:
        future = self._messages().recv(
            self.members, RECV, self._global(src), tag, None, True, None, _one_dense(tensors)
        )
        return Work(future, tensors, src)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        future = self._messages().recv(self.members, RECV_ANY, None, tag, None, True, None, _one_dense(tensors))
        return Work(future, tensors, self.members.ranks)

    def shutdown(self) -> None:
        deadline = Deadline(_DRAINING_SECONDS)
        wait(lambda: not self._queue.pending or deadline.has_passed())
        self._end()

    def abort(self) -> None:
        self._end()

    def set_timeout(self, timeout: timedelta) -> None:
        self.members.timeout = timeout.total_seconds()

    # torch keeps all that follows in a backend written in C++, of which this group has none.

    def getBackendName(self) -> str:
        return NAME  # Never gloo's: torch's C++ would look for gloo's own object.

    def name(self) -> str:
        return self.backend_name

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _get_backend_name = name
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_sequence_number_for_group(self) -> int:
        return int(self.members.comm.call_count)

    def _set_sequence_number_for_group(self) -> None:
        """The ranks' counts are equal from the start."""

    supports_splitting = supports_coalescing = False

    @never_compiled
    def _start(self, operation: Operation, arguments: tuple[Any, ...], value: Any, outputs: Any, opts: Any) -> Any:
        if outputs and outputs[0].is_meta:
            return lasting(completed(outputs))
        timeout = getattr(opts, "timeout", None)
        timeout = timeout if timeout and timeout.days >= 0 else None  # It is negative unless it has been set.
        line = self._activity.record(operation.name)
        job: Callable[[], Any] = functools.partial(
            self.members.run, operation, arguments, value, None, timeout, False, line
        )
        if operation is reduce.ALL_REDUCE:
            job = functools.partial(_copy_result, job, outputs[0])
        if not getattr(opts, "asyncOp", True):
            self._queue.call(job)
            return _DONE
        if self._queue.is_current_thread():  # In a future's callback, as in PowerSGD. All ranks are at the same point.
            job()
            return lasting(completed(outputs))
        if is_profiling():  # The profiler does not follow it to another thread.
            profiled(operation.name).close()
        future = CallFuture(None, self._activity, self._queue.run)
        self._queue.submit(in_callers_modes(on_own_stream(job)), future)
        return lasting(Work(future, outputs))

    def _root(self, opts: Any, root: int) -> Any:
        return self._global(opts if type(opts) is int else getattr(opts, "rootRank", root))

    def _global(self, rank: int) -> Any:
        return self.members.ranks[rank] if 0 <= rank < self._size else f"{rank}, in a group of {self._size}"

    def _messages(self) -> GroupMessages:
        return self.members.messages or self.members.refuse()


def _end(group: Group, queue: Background) -> None:
    group.end(None)
    queue.stop(2)


def _listed(tensors: Any) -> Sequence[torch.Tensor]:
    """A copy of a list of tensors. The result of a functional collective, which may be pending, is awaited."""
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    return [tensor if type(tensor) is torch.Tensor else _plain(tensor) for tensor in tensors]


def _plain(tensor: Any) -> Any:
    if dtensors.is_dtensor(tensor):
        raise ValueError("torch's collectives take no DTensor. Pass its to_local() or its full_tensor().")
    return dtensors.completed(tensor).as_subclass(torch.Tensor)


def _one_dense(tensors: Any) -> torch.Tensor:
    if len(tensors := _listed(tensors)) != 1 or tensors[0].layout is not torch.strided:
        raise ValueError("send and recv take one dense tensor")
    return tensors[0].data


def _op_name(opts: Any, op: Any) -> str:
    op = getattr(opts, "reduceOp", opts if op is None and type(opts) is not int else op)
    op = getattr(op, "op", op)
    return "sum" if op is None else _OP_NAMES.get(op) or str(op)


def _copy_result(job: Callable[[], torch.Tensor], sparse: torch.Tensor) -> None:
    with torch.no_grad():
        sparse.copy_(job())
