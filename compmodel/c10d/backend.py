"""torch's `Backend` on a compmodel group. It translates torch's arguments, and gives threads their turns."""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from compmodel import torch_private
from compmodel.c10d.work import Work, completed
from compmodel.collectives.background import Background, in_callers_modes
from compmodel.collectives.call import profiled
from compmodel.collectives.futures import CallFuture
from compmodel.collectives.group import Group
from compmodel.collectives.messages.group_messages import RECV, RECV_ANY, GroupMessages
from compmodel.collectives.ops import reduce
from compmodel.collectives.ops import tensors as ops
from compmodel.collectives.ops.barrier import BARRIER
from compmodel.collectives.signature import BitwiseOp, Operation
from compmodel.runtime.standalone import group_from_store
from compmodel.torch_private import is_profiling, never_compiled
from compmodel.waiting import Deadline, wait
from compmodel.wire.buffers.cuda import on_own_stream

Tensors = list[torch.Tensor]
_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    **{name: BitwiseOp(name.lower()) for name in ("BAND", "BOR", "BXOR")},
}
_OP_NAMES = {getattr(dist.ReduceOp, name): op for name, op in _OPS.items()}
_PREMUL_SUM = dist.ReduceOp.PREMUL_SUM
_DRAINING_SECONDS = 10.0


def _methods_never_compiled[Class: type](cls: Class) -> Class:
    for member in vars(cls).values():
        if isinstance(member, types.FunctionType):
            never_compiled(member)
    return cls


@_methods_never_compiled
class Backend(dist.BackendBase):
    """torch's C++ calls these methods, by these names. A call that is not async returns no `Work`."""

    supports_splitting = True

    def __init__(self, name: str, store: dist.Store, position: int, ranks: Sequence[int], timeout: timedelta) -> None:
        super().__init__(position, len(ranks))
        self.members = group = group_from_store(store, position, ranks, "gloo", timeout.total_seconds())
        self._name, self._activity, self._queue = name, group.comm.activity, Background()
        self._end = weakref.finalize(self, _end, group, self._queue)
        self._end.atexit = False

    def getBackendName(self) -> str:
        return self._name

    @property
    def options(self) -> Any:
        options = dist.BackendBase.Options(self._name, timedelta(seconds=min(self.members.timeout, 1e8)))
        options.global_ranks_in_group = list(self.members.ranks)
        return options

    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        tensors, (op, factor) = _plain(tensors), _reduction(opts)
        if tensors[0].is_sparse and len(tensors) == 1 and op == "sum" and factor is None:
            return self._start(reduce.ALL_REDUCE, ("sparse", op), tensors[0].detach().coalesce(), tensors, opts)
        return self._start(ops.ALL_REDUCE, (None, op), (tensors, factor), tensors, opts)

    allreduce_coalesced = allreduce_sparse = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        tensors, (op, factor) = _plain(tensors), _reduction(opts)
        return self._start(ops.REDUCE, (None, op, self._global(opts.rootRank)), (tensors, factor), tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        tensors = _plain(tensors)
        return self._start(ops.BROADCAST, (None, self._global(opts.rootRank)), (tensors,), tensors, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        outputs = list(map(_plain, outputs))
        flat = [tensor for each in outputs for tensor in each]
        return self._start(ops.ALL_GATHER, (None,), (outputs, _plain(inputs)), flat, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        by_input = [[each[index] for each in outputs if len(each) == len(inputs)] for index in range(len(inputs))]
        return self.allgather(by_input, inputs, opts)

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Work | None:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        outputs = _plain(outputs)
        return self._start(ops.ALL_GATHER, (None,), (outputs, _plain(inputs)), outputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work | None:
        outputs, (op, factor) = _plain(outputs), _reduction(opts)
        return self._start(ops.REDUCE_SCATTER, (None, op), (outputs, list(map(_plain, inputs)), factor), outputs, opts)

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        outputs, (op, factor) = _plain(outputs), _reduction(opts)
        return self._start(ops.REDUCE_SCATTER, (None, op), (outputs, _plain(inputs), factor), outputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        rooms = _plain(outputs[0]) if outputs else []
        return self._start(ops.GATHER, (None, self._global(opts.rootRank)), (rooms, _plain(inputs)[0]), rooms, opts)

    def gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Work | None:
        output, tensor = _plain([output, tensor])
        return self._start(ops.GATHER, (None, self._global(opts.rootRank)), (output, tensor), [output], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work | None:
        outputs, parts = _plain(outputs), _plain(inputs[0]) if inputs else []
        return self._start(ops.SCATTER, (None, self._global(opts.rootRank)), (outputs[0], parts), outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        outputs = _plain(outputs)
        return self._start(ops.ALL_TO_ALL, (None,), (outputs, _plain(inputs), (), ()), outputs, opts)

    def all_to_all_single(
        self, output: torch.Tensor, tensor: torch.Tensor, output_rows: list[int], rows: list[int], opts: Any
    ) -> Work | None:
        output, tensor = _plain([output, tensor])
        return self._start(ops.ALL_TO_ALL, (None,), (output, tensor, output_rows, rows), [output], opts)

    def barrier(self, opts: Any) -> Work | None:
        return self._start(BARRIER, (None,), None, [], opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Every barrier names all the ranks that are late."""
        opts.asyncOp, opts.timeout = False, opts.timeout or timedelta(milliseconds=1)
        self.barrier(opts)

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        tensor, group = _one_dense(tensors).contiguous(), self.members
        return Work(self._messages().send(group, tensor, self._global(dst), tag, None, True, is_lent=True), tensors)

    def recv(self, tensors: Tensors, src: int, tag: int) -> Work:
        future = self._messages().recv(
            self.members, RECV, self._global(src), tag, None, True, None, _one_dense(tensors)
        )
        return Work(future, tensors, src)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        future = self._messages().recv(self.members, RECV_ANY, None, tag, None, True, None, _one_dense(tensors))
        return Work(future, tensors, self.members.ranks)

    def split(self, store: dist.Store, positions: list[int], opts: Any) -> "Backend | None":
        if self.rank() not in positions:
            return None
        ranks = [self.members.ranks[position] for position in positions]
        return Backend(self._name, store, positions.index(self.rank()), ranks, torch_private.timeout_of(opts))

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Only a new group's members meet, so the others have nothing to do."""

    def shutdown(self) -> None:
        deadline = Deadline(_DRAINING_SECONDS)
        wait(lambda: not self._queue.pending or deadline.has_passed())
        self._end()

    def abort(self) -> None:
        self._end()

    def set_timeout(self, timeout: timedelta) -> None:
        self.members.timeout = timeout.total_seconds()

    def _get_sequence_number_for_group(self) -> int:
        return int(self.members.comm.call_count) if self.members.comm else 0

    def _start(
        self, operation: Operation, arguments: tuple[Any, ...], value: Any, outputs: Any, opts: Any
    ) -> Work | None:
        timeout = opts.timeout
        timeout = timeout if timeout and timeout.days >= 0 else None  # It is negative unless it has been set.
        line = self._activity.record(operation.name)
        job: Callable[[], Any] = functools.partial(
            self.members.run, operation, arguments, value, None, timeout, False, line
        )
        if operation is reduce.ALL_REDUCE:
            job = functools.partial(_copy_result, job, outputs[0])
        if not opts.asyncOp:
            self._queue.call(job)
            return None
        if self._queue.is_current_thread():  # In a future's callback, as in PowerSGD. All ranks are at the same point.
            job()
            return completed(outputs)
        if is_profiling():  # The profiler does not follow it to another thread.
            profiled(operation.name).close()
        future = CallFuture(None, self._activity, self._queue.run)
        self._queue.submit(in_callers_modes(on_own_stream(job)), future)
        return Work(future, outputs)

    def _global(self, position: int) -> Any:
        ranks = self.members.ranks
        return ranks[position] if 0 <= position < len(ranks) else f"{position}, in a group of {len(ranks)}"

    def _messages(self) -> GroupMessages:
        return self.members.messages or self.members.refuse()


def _end(group: Group, queue: Background) -> None:
    group.end(None)
    queue.stop(2)


def _plain(tensors: Tensors) -> Tensors:
    return [tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor) for tensor in tensors]


def _one_dense(tensors: Tensors) -> torch.Tensor:
    if len(tensors) != 1 or tensors[0].layout is not torch.strided:
        raise ValueError("send and recv take one dense tensor")
    return _plain(tensors)[0].data


def _reduction(opts: Any) -> tuple[str, Any]:
    """The op's name, and the factor by which this rank first multiplies its tensors, if there is one."""
    op = opts.reduceOp
    kind = op.op
    return _OP_NAMES.get(kind) or str(kind), op.factor if kind == _PREMUL_SUM else None


def _copy_result(job: Callable[[], torch.Tensor], sparse: torch.Tensor) -> None:
    with torch.no_grad():
        sparse.copy_(job())
