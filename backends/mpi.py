"""MPI, through mpi4py. Every call is a non-blocking one that is polled, so a wait can be ended."""

import functools
import importlib.util
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch

from compmodel.errors import CollectiveTimeout, SetupError
from compmodel.model import ComputationModel
from compmodel.topology import Launch
from compmodel.wire.memory import bytes_of

from .programs import find_program

_INSTALL = "Install it with: pip install mpi4py mpich"
_COLLECTIVE_TAG, _PAIR_TAG = range(2)
_TYPE_NAMES = {torch.int32: "INT32_T", torch.int64: "INT64_T", torch.float32: "FLOAT", torch.float64: "DOUBLE"}
_starts = itertools.count()
# MPI cannot cancel a collective, and may yet write into its buffers.
_given_up: list[Any] = []


@functools.cache
def _mpi() -> Any:
    """Importing this initializes MPI."""
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise SetupError(f"mpi4py cannot load an MPI library ({error}). {_INSTALL}") from None


class _Mailbox:
    """The notes of every model in this process. Its communicator is never freed, as notes may still be on their way."""

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._lock = threading.Lock()
        self._sending: list[Any] = []
        self._notes: dict[Any, dict[int, bytes]] = {}

    def post(self, board: Any, rank: int, note: bytes, world_ranks: Sequence[int]) -> None:
        with self._lock:
            others = [peer for index, peer in enumerate(world_ranks) if index != rank]
            self._sending += [self._communicator.isend((board, rank, note), peer) for peer in others]

    def read(self, board: Any) -> dict[int, bytes]:
        with self._lock:
            self._sending = [request for request in self._sending if not request.Test()]
            while message := self._communicator.improbe():
                their_board, rank, note = message.recv()
                self._notes.setdefault(their_board, {})[rank] = note
            return dict(self._notes.get(board, {}))

    def forget_before(self, start: int) -> None:
        self.read(None)
        with self._lock:
            self._notes = {board: notes for board, notes in self._notes.items() if board[0] >= start}


class MpiModel(ComputationModel):
    """A communicator of compmodel's own. Steps are bounded, so no message nears MPI's limit of 2 GB."""

    summable = frozenset(_TYPE_NAMES)
    notes_are_cheap = True
    _mailbox: _Mailbox | None = None

    def __init__(self, launch: Launch, timeout: float) -> None:
        mpi = _mpi()
        self.topology = launch.confirmed("MPI", mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size, "mpiexec")
        self._world_ranks: Sequence[int] = range(self.topology.world_size)
        self._start = next(_starts)
        self._communicator = self._duplicate_world(timeout)
        # Notes are posted and read from the watchdog's thread.
        if MpiModel._mailbox is None and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            MpiModel._mailbox = _Mailbox(self._duplicate_world(timeout))
        if self._mailbox:
            self._mailbox.forget_before(self._start)
        self._types = {dtype: getattr(mpi, name) for dtype, name in _TYPE_NAMES.items()}
        self._ops = {"max": mpi.MAX, "sum": mpi.SUM}
        self._in_place = mpi.IN_PLACE

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        return None if importlib.util.find_spec("mpi4py") else f"mpi4py is not installed. {_INSTALL}"

    @classmethod
    def spawn_command(cls, worker: list[str], nproc: int) -> list[str]:
        return [find_program("mpiexec", _INSTALL), "-n", str(nproc), *worker]

    def _duplicate_world(self, timeout: float) -> Any:
        communicator, request = _mpi().COMM_WORLD.Idup()
        deadline = time.monotonic() + timeout
        self.wait_until(lambda: request.Test() or time.monotonic() > deadline)
        if request:
            _given_up.append((communicator, request))
            raise CollectiveTimeout(f"not every rank joined within {timeout:g} s. Each must call cm.initialize.")
        return communicator

    def subgroup(self, ranks: Sequence[int]) -> ComputationModel | None:
        if self.topology.rank not in ranks:
            return None
        model = self._copy_for(ranks)
        model._world_ranks = tuple(ranks)
        everyone = self._communicator.Get_group()
        members = everyone.Incl(ranks)
        model._communicator = self._communicator.Create_group(members)
        members.Free()
        everyone.Free()
        return model

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        buffer = [bytes_of(tensor), self._types[tensor.dtype]]
        self._finish([self._communicator.Iallreduce(self._in_place, buffer, self._ops[op])], tensor)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        self._finish([self._communicator.Ibcast(bytes_of(tensor), src)], tensor)

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> None:
        self.all_to_all(tensors, [tensors[self.topology.rank]] * len(tensors), 0)

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> None:
        # MPI's own wants all the parts in one buffer, which would cost a copy each way.
        requests = [
            start(bytes_of(tensor), peer, _COLLECTIVE_TAG)
            for start, tensors in ((self._communicator.Irecv, outputs), (self._communicator.Isend, inputs))
            for peer, tensor in enumerate(tensors)
            if peer != self.topology.rank and tensor.numel()
        ]
        self._finish(requests, (outputs, inputs))

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        self._finish([self._communicator.Isend(bytes_of(tensor), dst, _PAIR_TAG)], tensor)

    def recv(self, tensor: torch.Tensor, src: int) -> None:
        self._finish([self._communicator.Irecv(bytes_of(tensor), src, _PAIR_TAG)], tensor)

    def _finish(self, requests: list[Any], buffers: object) -> None:
        try:
            for request in requests:
                self.wait_until(request.Test)
        except BaseException:
            _given_up.append((requests, buffers))
            raise

    def post_note(self, note: bytes) -> None:
        if self._mailbox:
            self._mailbox.post((self._start, tuple(self._world_ranks)), self.topology.rank, note, self._world_ranks)

    def read_notes(self) -> dict[int, bytes] | None:
        return self._mailbox.read((self._start, tuple(self._world_ranks))) if self._mailbox else None

    def close(self, failed: bool) -> None:
        """MPI itself stays up, because it cannot be initialized twice. mpi4py finalizes it at exit."""
        if failed:  # Finalizing would wait for the other ranks, and hold up the launcher.
            importlib.import_module("mpi4py.run").set_abort_status(1)
        elif not self.interrupted and not _mpi().Is_finalized():
            self._communicator.Free()
