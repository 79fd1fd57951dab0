"""Horovod. It sees only int32 frames, bytes, and sums of four dtypes, so the dtypes that it refuses are exact too."""

import contextlib
import importlib
import importlib.util
import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch

from compmodel import limits
from compmodel.errors import NotSupportedError, PeerError, SetupError
from compmodel.model import ComputationModel
from compmodel.topology import Launch

from .launching import find_program, joining_within

_INSTALL = "Install it with: HOROVOD_WITH_PYTORCH=1 pip install --no-build-isolation horovod (see docs/backends.md)"
# Seconds whose milliseconds still fit in an int32.
_LONGEST_WAIT = 2_000_000
_starts = itertools.count()
# The handles of last frames, which hold their memory until they are synchronized, each with a view of its frame.
# Dropping a tensor's last holder takes the interpreter lock. Horovod would do so as it shuts down, under a lock for
# which the next group's farewell waits.
_farewells: dict[int, torch.Tensor] = {}


class _NumberedCalls:
    """Horovod's extension, with the program's unnamed calls numbered apart from compmodel's.

    Horovod names such a call after a count of all the calls of the process, and pairs calls by name. Only a host's
    leader, or a group's members, make compmodel's, so the counts would differ and the program's next call would hang.
    """

    def __init__(self, extension: Any) -> None:
        self._extension, self._numbers = extension, itertools.count()

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._extension, name)

        def numbered(*arguments: Any) -> Any:
            # A name that the caller gave is bytes by now. Only a missing one is a string.
            return function(*[f"unnamed.{next(self._numbers)}" if type(a) is str else a for a in arguments])

        setattr(self, name, numbered if "async" in name else function)
        return getattr(self, name)


class HorovodModel(ComputationModel):
    """Groups are process sets."""

    summable = frozenset({torch.int32, torch.int64, torch.float32, torch.float64})

    def __init__(self, launch: Launch, timeout: float) -> None:
        try:
            hvd = self._hvd = importlib.import_module("horovod.torch")
            is_running = hvd.is_initialized()
        except (AttributeError, ImportError) as error:
            raise SetupError(f"Horovod was not built for this torch ({error}). {_INSTALL}") from None
        if os.environ.get("HOROVOD_ELASTIC") == "1":
            raise SetupError("compmodel cannot follow an elastic Horovod job, whose ranks change. Give -np alone.")
        if not is_running:
            # Horovod would abort the process when a rank is 30 s late.
            os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(int(min(timeout, _LONGEST_WAIT)) + 30))
            with joining_within(timeout, launch.topology.rank, "hvd.init"):
                hvd.init(process_sets="dynamic")
        if not isinstance(hvd.mpi_ops.mpi_lib, _NumberedCalls):
            hvd.mpi_ops.mpi_lib = _NumberedCalls(hvd.mpi_ops.mpi_lib)
        self.topology = launch.confirmed("Horovod", hvd.rank(), hvd.size(), "horovodrun")
        self._set = hvd.global_process_set
        self._world_ranks: Sequence[int] = range(hvd.size())
        self._name, self._subgroups = f"compmodel.{next(_starts)}", itertools.count()
        self._cells = _blank_cells()
        self._leaders: ComputationModel | None = None
        self._collect_farewells()

    def _collect_farewells(self) -> None:
        for handle in [handle for handle in _farewells if self._hvd.poll(handle)]:
            del _farewells[handle]
            with contextlib.suppress(RuntimeError, ValueError):
                self._hvd.synchronize(handle)

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        return None if importlib.util.find_spec("horovod") else f"Horovod is not installed. {_INSTALL}"

    @classmethod
    def spawn_command(cls, worker: list[str], nproc: int) -> list[str]:
        hosts = ["-H", f"localhost:{nproc}", "--network-interface", "lo"]
        return [find_program("horovodrun", _INSTALL), "--gloo", "-np", str(nproc), *hosts, *worker]

    def subgroup(self, ranks: Sequence[int]) -> ComputationModel | None:
        self._collect_farewells()
        process_set, number = self._process_set(list(ranks)), next(self._subgroups)
        if self.topology.rank not in ranks:
            return None
        model = self._copy_for(ranks)
        model._set, model._world_ranks, model._cells = process_set, ranks, _blank_cells()
        model._name, model._leaders = f"{self._name}.{number}", None
        return model

    def subset(self, ranks: Sequence[int]) -> ComputationModel | None:
        if self._set is not self._hvd.global_process_set:
            raise NotSupportedError("Horovod adds a process set only with all the job's ranks")
        if model := self.subgroup(ranks):
            model.wait_until = self.wait_until  # type: ignore[method-assign]
            self._leaders = model
        return model

    def _process_set(self, ranks: list[int]) -> Any:
        """Horovod refuses a set that the program, or an earlier job, has added already."""
        process_set = self._hvd.ProcessSet(ranks)
        for number, members in self._hvd.mpi_ops._basics._get_process_set_ids_and_ranks().items():
            if list(members) == ranks:
                process_set.process_set_id = number
                return process_set
        try:
            return self._hvd.add_process_set(process_set)
        except ValueError as error:
            raise NotSupportedError(
                f"Horovod cannot add this process set ({error}). If the program calls hvd.init itself, pass "
                "process_sets='dynamic'."
            ) from None

    def merge_frame(self, frame: torch.Tensor) -> None:
        # A name of its own, with a size that never changes, keeps it in Horovod's response cache.
        self._cells[:-1] = frame
        self._finish(self._hvd.allreduce_async_, "frame", self._cells, op=self._hvd.Max)
        if finished := int(self._cells[-1]):
            raise PeerError(f"rank {finished - 1} had already finished", ranks=[finished - 1])
        frame.copy_(self._cells[:-1])

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        self._finish(self._hvd.allreduce_async_, op, tensor, op=self._hvd.Max if op == "max" else self._hvd.Sum)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        self._finish(self._hvd.broadcast_async_, "broadcast", tensor, self._world_ranks[src])

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> None:
        self._distribute(self._finish(self._hvd.allgather_async, "gather", tensors[self.topology.rank]), tensors)

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> None:
        splits = [len(tensor) for tensor in inputs]
        received, _ = self._finish(self._hvd.alltoall_async, "deal", torch.cat(list(inputs)), splits)
        self._distribute(received, outputs)

    def _distribute(self, received: torch.Tensor, outputs: Sequence[torch.Tensor]) -> None:
        parts = received.split([len(tensor) for tensor in outputs])
        for rank, (output, part) in enumerate(zip(outputs, parts, strict=True)):
            if rank != self.topology.rank:
                output.copy_(part)

    @torch.inference_mode(False)  # Horovod makes a result here, and resizes it on a thread that is not in that mode.
    def _begin(self, start: Any, name: str, *arguments: Any, **options: Any) -> Any:
        # Horovod pairs calls by their names, and groups of the same ranks have one process set.
        name = f"{self._name}.{name}"
        try:
            return start(*arguments, name=name, process_set=self._set, **options)
        except (RuntimeError, ValueError) as error:  # Another rank is shutting Horovod down, or has done so.
            raise ConnectionError(str(error)) from None

    def _finish(self, start: Any, name: str, *arguments: Any, **options: Any) -> Any:
        handle = self._begin(start, name, *arguments, **options)
        self.wait_until(lambda: self._hvd.poll(handle))
        return self._hvd.synchronize(handle)

    def close(self, failed: bool) -> None:
        """Answer a call that a peer may yet make.

        Horovod itself stays up until exit. Its server can keep a rank's old address, and a second start then aborts.
        """
        if self._leaders and not self.interrupted:
            self._leaders.close(failed)
        if not self.interrupted:
            self._cells[-1] = self._world_ranks[self.topology.rank] + 1
            with contextlib.suppress(ConnectionError):
                view = self._cells[:]
                _farewells[self._begin(self._hvd.allreduce_async_, "frame", self._cells, op=self._hvd.Max)] = view


@torch.inference_mode(False)  # Later calls write to it outside that mode.
def _blank_cells() -> torch.Tensor:
    """The frame, and one cell more. A rank that has finalized puts its number there, counted from 1."""
    return torch.zeros(limits.FRAME_BYTES // 4 + 1, dtype=torch.int32, device="cpu")
