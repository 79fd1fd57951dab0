"""`ComputationModel`: what a backend gives, which is a topology and a few primitives on flat tensors."""

import copy
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from compmodel import limits
from compmodel.errors import NotSupportedError, SetupError
from compmodel.topology import ALONE, Launch, Topology
from compmodel.wire import rows
from compmodel.wire.buffers import placeholders
from compmodel.wire.buffers.memory import CPU
from compmodel.wire.frames import LEAST

_HEADER_CELLS = 512
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


class PeerLost(ConnectionError):
    """What a primitive raises when it knows whose connection failed."""

    def __init__(self, rank: int) -> None:
        super().__init__("the connection closed")
        self.rank = rank


class ComputationModel(ABC):
    """The base class of backends. A subclass needs only `all_reduce`, and `topology` if the launcher does not give it.

    The primitives take flat, contiguous tensors, write their results in place, and block until they are done.
    Ranks are numbered within the model. compmodel has checked that all ranks make the same call with the same sizes.
    """

    topology: Topology
    summable: ClassVar[frozenset[torch.dtype]] = frozenset()
    """The dtypes of host tensors for which large sums should go to `all_reduce`."""
    ranks_are_threads: bool = False
    """Whether several ranks live in this process, one on each thread."""
    direct_device: torch.device | None = None
    """A device whose tensors the primitives take as they are. Other tensors are staged through the host."""
    notes_are_cheap: bool = False
    """Whether `read_notes` is local and quick, so that it may be called several times a second."""
    timeout: float = limits.DEFAULT_TIMEOUT
    """The job's timeout, once it has started. The constructor's is for joining, and may be that of one call."""
    interrupted: bool = False

    def __init__(self, launch: Launch, timeout: float) -> None:
        """Join the job. A subclass may take further keywords, which come from `cm.initialize`."""
        self.topology = launch.topology

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        """Reduce across the ranks. `op` is `"max"`, for int32, or `"sum"`, for the dtypes in `summable`."""

    @property
    def device(self) -> torch.device:
        """The device on which this rank computes."""
        return self.device_for(self.topology)

    @classmethod
    def device_for(cls, topology: Topology) -> torch.device:
        """The device of a rank: the GPU that the program has selected, or else one by its local rank, or the CPU."""
        if not torch.cuda.is_available():
            return CPU
        count = torch.cuda.device_count()
        # Asking for the current device would create a context on GPU 0, so only if there is a context already.
        selected = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        if selected or count == 1:
            return torch.device("cuda", selected)
        if topology.local_rank is None:
            raise SetupError("this rank's GPU is not known yet. Set LOCAL_RANK, or call cm.initialize() first.")
        return torch.device("cuda", topology.local_rank % count)

    # Primitives with defaults, to override for speed. All but the frame take uint8 tensors.

    def merge_frame(self, frame: torch.Tensor) -> None:
        """The maximum of a small int32 tensor of fixed size. Every call opens with this."""
        self.all_reduce(frame, "max")

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        """Copy the tensor of rank `src` to every rank."""
        self.all_gather([tensor if rank == src else tensor[:0] for rank in range(self.topology.world_size)])

    def all_gather(self, tensors: Sequence[torch.Tensor]) -> None:
        """Copy `tensors[r]` from each rank `r` to every rank. Lengths differ, and may be 0."""
        spans = [-(-len(tensor) // 4) for tensor in tensors]
        cells = torch.full((sum(spans),), LEAST, dtype=torch.int32, device=CPU)
        stripes = [part.view(torch.uint8)[: len(t)] for part, t in zip(cells.split(spans), tensors, strict=True)]
        stripes[self.topology.rank].copy_(tensors[self.topology.rank])
        self.all_reduce(cells, "max")
        for rank, (tensor, stripe) in enumerate(zip(tensors, stripes, strict=True)):
            if rank != self.topology.rank:
                tensor.copy_(stripe)

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> None:
        """Send `inputs[r]` to rank `r`, and receive `outputs[r]` from it. No tensor on any rank is longer than `width`.

        A rank's own two are empty.
        """
        rank, size = self.topology.rank, self.topology.world_size
        table = torch.zeros(size, width, dtype=torch.uint8, device=CPU)
        for sender, output in enumerate(outputs):
            for row, tensor in zip(table, inputs if sender == rank else (), strict=False):
                row[: len(tensor)] = tensor
            self.broadcast(table.view(-1), sender)
            output.copy_(table[rank, : len(output)])

    # Optional abilities.

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        """Send to one rank. Without this and `recv`, `cm.send` and `cm.recv` raise."""
        raise NotSupportedError(f"{type(self).__name__} has no point-to-point calls. Use broadcast or scatter.")

    def recv(self, tensor: torch.Tensor, src: int) -> None:
        """Receive what `send` sent."""
        self.send(tensor, src)

    def merge_frame_with(self, frame: torch.Tensor, peer: int) -> None:
        """As `merge_frame`, with one `peer`. Every `cm.send` and `cm.recv` opens with this."""
        if peer < self.topology.rank:
            self.send(frame, peer)
            self.recv(frame, peer)
        else:
            self.recv(theirs := torch.empty_like(frame), peer)
            self.send(torch.maximum(frame, theirs, out=frame), peer)

    def subgroup(self, ranks: Sequence[int]) -> "ComputationModel | None":
        """A model of the sorted `ranks`, or `None` on other ranks. Called on every rank."""
        raise NotSupportedError(f"{type(self).__name__} has no subgroups. Make the call on all ranks.")

    def _copy_for(self, ranks: Sequence[int]) -> Self:
        """The start of a member's `subgroup`: a shallow copy, numbered within `ranks`, on the same device."""
        model = copy.copy(self)
        model.topology = Topology(ranks.index(self.topology.rank), len(ranks), self.topology.local_rank)
        return model

    def start_process_group(self) -> bool:
        """Create torch's default process group if this backend has one, and say whether it has."""
        return False

    def flush(self) -> None:
        """Run the work that a device such as XLA has only recorded so far. Training calls this once a step."""

    def close(self, failed: bool) -> None:
        """Release what the model holds, without waiting for peers. `failed`: the process is ending by an exception."""

    @classmethod
    def at_exit(cls, failed: bool) -> None:
        """Release what outlives a job. Called as the process ends, after `close`, if the backend was ever started."""

    # How a wait that must end is ended, and how the rank to blame is found.

    def interrupt(self) -> None:
        """From another thread: make the primitive that is blocked raise. The model is not used again."""
        self.interrupted = True

    def set_timeout(self, seconds: float) -> None:
        """The timeout of the calls to come, for a backend whose waits `interrupt` cannot always end."""

    def wait_until(self, done: Callable[[], object]) -> None:
        """For backends whose calls can be polled: wait at little cost, until `done()` or `interrupt`."""
        start = time.perf_counter()
        while not done():
            if self.interrupted:
                raise InterruptedError("the wait was interrupted")
            if (waited := time.perf_counter() - start) > 5e-3:
                time.sleep(min(waited / 50, 5e-3))
            elif waited > 1e-4:
                _yield_core()

    def post_note(self, note: bytes) -> None:
        """Replace the note that this rank leaves for the others. May be called from another thread, during a wait."""

    def read_notes(self) -> dict[int, bytes] | None:
        """The latest note of each rank that has left one, or `None` if the backend cannot pass notes."""
        return None

    # How the backend is chosen and started.

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        """Why the backend cannot start here (for `launch`, if given), with the remedy. `None` if it can."""
        return None

    @classmethod
    def spawn_command(cls, worker: list[str], nproc: int) -> list[str] | None:
        """The command by which `cm.spawn` starts `nproc` ranks of `worker`. `None` starts them as torchrun would."""
        return None

    @classmethod
    def run_ranks(cls, rank_main: Callable[[], None]) -> None:
        """Inside a worker of `cm.spawn`: call `rank_main`, which can be pickled, once for each rank that it holds."""
        rank_main()

    # The wire's vocabulary.

    @staticmethod
    def _encode_str(text: str, device: torch.device | str, size: int = 1024) -> torch.Tensor:
        """`text` as an integer tensor of shape `(1, size + 1)`, whose last cell is its length in bytes."""
        return rows.text_to_row(text, size).to(device)

    @staticmethod
    def _decode_str(tensor: torch.Tensor) -> list[str]:
        """The string in each row of a tensor made of `_encode_str`'s rows."""
        return rows.texts_from_rows(tensor)

    @staticmethod
    def _encode_input_data(value: Any, is_src: bool) -> list[int]:
        """The description of `value` in 512 cells, padded with -1."""
        cells = placeholders.describe(value) if is_src else []
        return cells + [-1] * (_HEADER_CELLS - len(cells))

    @staticmethod
    def _decode_as_placeholder(header: Sequence[int], device: torch.device | str) -> Any:
        """An empty value of the kind that `header` describes."""
        return placeholders.placeholder(header, torch.device(device))


class SerialModel(ComputationModel):
    """A job of one rank, so that a distributed script also runs alone."""

    def __init__(self, launch: Launch | None = None, timeout: float = 0.0) -> None:
        self.topology = ALONE

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        """One rank's tensor is its own reduction."""

    def subgroup(self, ranks: Sequence[int]) -> ComputationModel:
        """The only group that one rank can form."""
        return self
