"""The MPI backend. Every call is a non-blocking one that is polled, so a wait can be ended."""

import functools
import importlib.util
import itertools
import os
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from compmodel import limits
from compmodel.errors import CollectiveTimeout, NotSupportedError, SetupError
from compmodel.model import ComputationModel, Wait
from compmodel.topology import Launch, Topology
from compmodel.waiting import Deadline
from compmodel.wire.buffers.memory import bytes_of

from ..launching import find_program, joining_within
from .mailbox import Mailbox

_MODULE = "mpi4py.MPI"
# mpi4py prefers an MPI in its own environment, which cannot run under another MPI's launcher.
_INSTALL = "Install it with: pip install mpi4py. If this machine has no MPI of its own, also: pip install mpich"
# Open MPI would pin each rank to one core, and refuse more ranks than cores. Versions 4 and 5 name these differently.
_AS_OTHER_LAUNCHERS = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
_FEW_RANKS, _SMALL_BYTES = 3, 64 * 1024
_TYPE_NAMES = {torch.int32: "INT32_T", torch.int64: "INT64_T", torch.float32: "FLOAT", torch.float64: "DOUBLE"}
_starts = itertools.count()
_given_up: list[Any] = []
"""Requests that MPI cannot cancel, with the buffers into which it may yet write."""


def _load(rank: int, timeout: float) -> Any:
    """mpi4py's module. The first import initializes MPI, which waits for every rank."""
    if _MODULE in sys.modules:
        return sys.modules[_MODULE]
    try:
        with joining_within(timeout, rank, "MPI_Init"):
            return importlib.import_module(_MODULE)
    except (ImportError, RuntimeError) as error:
        raise SetupError(f"mpi4py cannot load an MPI library ({error}). {_INSTALL}") from None


class MpiModel(ComputationModel):
    """A communicator of compmodel's own. Steps are bounded, so no message nears MPI's limit of 2 GB."""

    summable = frozenset(_TYPE_NAMES)
    overlaps = True
    has_own_network = True
    _mailbox: ClassVar[Mailbox | None] = None
    _must_abort: ClassVar[bool] = False

    def __init__(self, launch: Launch, timeout: float) -> None:
        mpi = self._mpi = _load(launch.topology.rank, timeout)
        if mpi.Is_finalized() or not mpi.Is_initialized():
            raise SetupError("the program has finalized MPI, or has told mpi4py not to initialize it. Use gloo.")
        self.topology = launch.confirmed("MPI", mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size, "mpiexec")
        self._world_ranks: Sequence[int] = range(self.topology.world_size)
        self._board, self._subgroups = (next(_starts), 0), itertools.count(1)
        self._communicator = self._duplicate_world(timeout)
        self._communicators = [self._communicator]
        """Its own, and its subset's."""
        # Any thread may post and collect. Without that, messages go over TCP.
        if MpiModel._mailbox is None and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            MpiModel._mailbox = Mailbox(mpi, self._duplicate_world(timeout))
        if self._mailbox:
            self._mailbox.start_job(self._board[0])
            self.mail = self._mailbox
        self._types = {dtype: getattr(mpi, name) for dtype, name in _TYPE_NAMES.items()}
        self._ops = {"max": mpi.MAX, "sum": mpi.SUM}
        self._in_place = mpi.IN_PLACE

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        return None if importlib.util.find_spec("mpi4py") else f"mpi4py is not installed. {_INSTALL}"

    @classmethod
    def ask_topology(cls) -> Topology | None:
        if cls.obstacle() or (mpi := _load(0, limits.DEFAULT_TIMEOUT)).Is_finalized() or not mpi.Is_initialized():
            return None
        return Topology(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size)

    @classmethod
    def spawn_command(cls, worker: list[str], nproc: int) -> list[str]:
        settings = [f"{name}={os.environ.get(name, value)}" for name, value in _AS_OTHER_LAUNCHERS.items()]
        return ["env", *settings, find_program("mpiexec", _INSTALL), "-n", str(nproc), *worker]

    def _duplicate_world(self, timeout: float) -> Any:
        communicator, request = self._mpi.COMM_WORLD.Idup()
        deadline = Deadline(timeout)
        self.wait_until(lambda: request.Test() or deadline.has_passed())
        if request:
            _given_up.append((communicator, request))
            raise CollectiveTimeout(f"not every rank joined within {timeout:g} s. Each must call cm.initialize.")
        return communicator

    def subgroup(self, ranks: Sequence[int]) -> ComputationModel | None:
        board = self._board[0], next(self._subgroups)
        if model := self._of(ranks):
            model._board = board
        return model

    def subset(self, ranks: Sequence[int]) -> ComputationModel | None:
        if model := self._of(ranks):
            model.wait_until = self.wait_until  # type: ignore[method-assign]
            self._communicators.append(model._communicator)
        return model

    def _of(self, ranks: Sequence[int]) -> "MpiModel | None":
        if self.topology.rank not in ranks:
            return None
        model = self._copy_for(ranks)
        model._world_ranks = [self._world_ranks[rank] for rank in ranks]
        everyone = self._communicator.Get_group()
        members = everyone.Incl(ranks)
        try:
            model._communicator = self._communicator.Create_group(members)
        except self._mpi.Exception as error:
            raise NotSupportedError(f"MPI cannot make another group. Close some first. ({error})") from None
        finally:
            members.Free()
            everyone.Free()
        model._communicators = [model._communicator]
        return model

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        buffer = [bytes_of(tensor), self._types[tensor.dtype]]
        self._finish([self._communicator.Iallreduce(self._in_place, buffer, self._ops[op])], tensor)

    def broadcast(self, tensor: torch.Tensor, src: int) -> Wait:
        return functools.partial(self._finish, [self._communicator.Ibcast(bytes_of(tensor), src)], tensor)

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> Wait | None:
        own, lengths = tensors[self.topology.rank], list(map(len, tensors))
        if len(tensors) <= _FEW_RANKS or max(lengths) > _SMALL_BYTES:
            return self.all_to_all(tensors, [own] * len(tensors), 0)
        # MPI's own takes log2(size) messages, which is worth a copy of small parts.
        joined = own.new_empty(sum(lengths))
        self._finish([self._communicator.Iallgatherv(bytes_of(own), [bytes_of(joined), lengths])], (own, joined))
        for tensor, part in zip(tensors, joined.split(lengths), strict=True):
            if tensor is not own:
                tensor.copy_(part)
        return None

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> Wait:
        # MPI's own wants all the parts in one buffer, which would cost a copy each way.
        requests = [
            start(bytes_of(tensor), peer, 0)
            for start, tensors in ((self._communicator.Irecv, outputs), (self._communicator.Isend, inputs))
            for peer, tensor in enumerate(tensors)
            if peer != self.topology.rank and tensor.numel()
        ]
        return functools.partial(self._finish, requests, (outputs, inputs))

    def _finish(self, requests: list[Any], buffers: object) -> None:
        try:
            for request in requests:
                self.wait_until(request.Test)
        except BaseException:
            _given_up.append((requests, buffers))
            raise

    def close(self, failed: bool) -> None:
        """MPI itself stays up, because it cannot be initialized twice."""
        MpiModel._must_abort = failed
        if failed or self.interrupted or self._mpi.Is_finalized():
            return
        communicators = self._communicators

        def free() -> None:
            for communicator in communicators:
                communicator.Free()

        if self._mailbox:
            # Not yet: MPI would give its context to a new group, which could then get a late member's message.
            self._mailbox.release(self._board, self._world_ranks, free)
        else:
            free()

    @classmethod
    def at_exit(cls, failed: bool) -> None:
        """mpi4py finalizes MPI next. That waits for every rank, so after a failure it would hold up the launcher."""
        if failed or MpiModel._must_abort:
            importlib.import_module("mpi4py.run").set_abort_status(1)
        elif cls._mailbox:
            cls._mailbox.close()
