"""torch-xla. Its replicas may be threads of one process, and each new shape costs a compilation.

So everything is one program, an int32 maximum, padded to a few sizes. The base class builds the rest on that.
"""

import atexit
import functools
import importlib
import importlib.util
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from compmodel.errors import SetupError, UsageError
from compmodel.model import ComputationModel
from compmodel.topology import Launch, Origin, Topology
from compmodel.waiting import Task, pool

_SMALLEST_CELLS = 2048
_GROWTH = 4
_JOIN_SECONDS = 0.2
_MAYBE_XLA = (Origin.TORCHRUN, Origin.ARGUMENTS, Origin.SPAWN)


def _xla(submodule: str = "") -> Any:
    return importlib.import_module(f"torch_xla.{submodule}".rstrip("."))


class _Starts(threading.local):
    count = 0


_starts = _Starts()
_barriers: dict[int, threading.Barrier] = {}
"""Where the replicas of one process wait for each other. XLA's CPU runtime aborts it when a replica is 10 s late."""
_stuck: list[Task[None]] = []


class XlaModel(ComputationModel):
    """Every replica runs the same program, so there are no subgroups."""

    ranks_are_threads = shares_programs_queue = True

    def __init__(self, launch: Launch, timeout: float) -> None:
        xla, runtime = _xla(), _xla("runtime")
        _start_runtime(launch.topology)
        size = xla._XLAC._xla_get_replication_devices_count() or 1
        rank, replicas = (runtime.global_ordinal(), runtime.addressable_device_count()) if size > 1 else (0, 1)
        self.topology = launch.confirmed("XLA", rank, size, "torch_xla.launch")
        if size == 1 and runtime.process_count() > 1:
            raise SetupError(f"XLA has {runtime.process_count()} processes but no replicas, as under SPMD. Use gloo.")
        if replicas > 1 and not _running_replicas():
            raise SetupError(
                f"this process has {replicas} XLA devices, and one thread. Start it with torch_xla.launch."
            )
        if replicas > 1 and not _is_in_replica(sys._getframe()):  # torch-xla would take it for the first replica.
            raise UsageError(
                "XLA's replicas are threads here, and this thread is none of them. Call from the replica's own thread."
            )
        self._merging: Task[None] | None = None
        self.ranks_are_threads = replicas > 1
        self._device: torch.device = xla.device()
        self._all_started_by = time.monotonic() + 1
        _starts.count += 1
        self._barrier = _barriers.setdefault(_starts.count, threading.Barrier(replicas))
        _barriers.pop(_starts.count - 2, None)

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        if not importlib.util.find_spec("torch_xla"):
            return "torch-xla is not installed. Install it with: pip install torch-xla"
        # These launchers put XLA first only because it may be a TPU's job.
        if launch and launch.origin in _MAYBE_XLA:
            is_tpu = os.environ.get("PJRT_DEVICE", "").upper() == "TPU"
            return _why_not_one_for_each_chip(launch.topology) if is_tpu else "PJRT_DEVICE is not TPU"
        return None

    @classmethod
    def spawn_command(cls, worker: list[str], nproc: int) -> list[str]:
        return ["env", f"CPU_NUM_DEVICES={nproc}", *worker]

    @classmethod
    def run_ranks(cls, rank_main: Callable[[], None]) -> None:
        _xla().launch(_call, args=(rank_main,))

    @classmethod
    def device_for(cls, topology: Topology) -> torch.device:
        _start_runtime(topology)
        return _xla().device()  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        """Remembered, because torch-xla keeps the current device for each thread."""
        return self._device

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        """`summable` is empty, so `op` is always `max`."""
        cells, size = _SMALLEST_CELLS, self.topology.world_size
        while cells < len(tensor):
            cells *= _GROWTH
        with torch.inference_mode(False):  # The pool's thread is not in that mode.
            padded = torch.zeros(-(-cells // size) * size, dtype=tensor.dtype, device="cpu")
        padded[: len(tensor)] = tensor
        self._merging = pool.start(functools.partial(self._merge, padded))
        self._merging.result(self._check)
        tensor.copy_(padded[: len(tensor)])

    def _merge(self, padded: torch.Tensor) -> None:
        """On a thread of the pool, because another replica may never come."""
        self._barrier.wait()
        xla, model, size = _xla(), _xla("core.xla_model"), self.topology.world_size
        xla.device(self._device.index)
        # `xm.all_reduce` aborts on the CPU runtime when two replicas compile it at once. These two do not.
        # With one partition, a global device id is the replica's id on every runtime.
        ring = {"groups": [list(range(size))], "pin_layout": False, "use_global_device_ids": True}
        # The token chains collectives into one graph. With the program's own on it, those would run again here.
        token = xla._XLAC._get_all_reduce_token(str(self._device))
        xla._XLAC._set_all_reduce_token(str(self._device), None)
        try:
            part = model.reduce_scatter(model.REDUCE_MAX, padded.to(self._device), 1.0, 0, size, channel_id=1, **ring)
            padded.copy_(model.all_gather(part, channel_id=2, **ring).cpu())
        finally:
            xla._XLAC._set_all_reduce_token(str(self._device), token)

    def flush(self) -> None:
        _xla().device(self._device.index)
        _xla().sync(reset_scope=False)

    def interrupt(self) -> None:
        super().interrupt()
        self._barrier.abort()

    def _check(self) -> None:
        self._raise_if_interrupted()
        # No one tells of a replica that ends before it has joined, and torch-xla would wait for this one for ever.
        if time.monotonic() > self._all_started_by and 0 < _running_replicas() < self._barrier.parties:
            self._barrier.abort()

    def close(self, failed: bool) -> None:
        self._barrier.abort()
        if self._merging and not self._merging.has_ended(_JOIN_SECONDS) and self.interrupted:
            _stuck.append(self._merging)
            atexit.register(self.at_exit, True)  # So that it comes before torch-xla's own, if that is still possible.

    @classmethod
    def at_exit(cls, failed: bool) -> None:
        """torch-xla waits at exit for its devices, and so would wait for ever for a collective that was given up."""
        if not all(task.has_ended(_JOIN_SECONDS) for task in _stuck):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


def _why_not_one_for_each_chip(topology: Topology) -> str | None:
    """Known before the runtime starts, since that would wait for a process on every chip."""
    if topology.world_size > 1 and _xla("runtime").is_spmd():
        return "XLA runs as SPMD, which has no replicas. Use gloo."
    if not _will_share_chips(topology):
        return None
    if topology.nproc_per_node != (chips := _xla("_internal.tpu").num_local_processes()):
        return f"this host has {chips} TPU chips and {topology.nproc_per_node} ranks. Start one for each, or use gloo."
    return None


def _will_share_chips(topology: Topology) -> bool:
    return bool(topology.world_size > 1 and topology.nproc_per_node and not _xla()._XLAC._xla_runtime_is_initialized())


def _start_runtime(topology: Topology) -> None:
    """Under another launcher than its own, torch-xla must be told that the host's chips are shared."""
    if _will_share_chips(topology):
        _xla("_internal.pjrt").initialize_multiprocess(topology.local_rank, topology.nproc_per_node)


def _running_replicas() -> int:
    """How many threads are inside the function that `torch_xla.launch` runs for each replica."""
    return sum(map(_is_in_replica, sys._current_frames().values()))


def _is_in_replica(innermost: FrameType) -> bool:
    return any(frame.f_code.co_name == "_thread_fn" for frame, _ in traceback.walk_stack(innermost))


def _call(index: int, rank_main: Callable[[], None]) -> None:
    rank_main()
