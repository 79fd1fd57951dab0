"""The base class of backends. Its parts hold the members that have defaults."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import torch

from compmodel import limits
from compmodel.model.devices import Devices
from compmodel.model.health import Health
from compmodel.model.primitives import Mail, Primitives
from compmodel.model.startup import Startup
from compmodel.model.vocabulary import Vocabulary
from compmodel.topology import ALONE, Launch, Topology


class ComputationModel(Primitives, Devices, Health, Startup, Vocabulary):
    """The base class of backends. A subclass needs only `all_reduce`, and `topology` if the launcher does not give it.

    The primitives take flat, contiguous tensors, and write their results in place. Ranks are numbered within the
    model. compmodel has checked that all ranks make the same call with the same sizes. A subclass may also define
    the methods of `Subgroups`, `Subsets` and `PointToPoint`.
    """

    summable: ClassVar[frozenset[torch.dtype]] = frozenset()
    """The dtypes of host tensors for which large sums should go to `all_reduce`."""
    direct_device: torch.device | None = None
    """A device whose tensors the primitives take as they are. Other tensors are staged through the host."""
    shares_programs_queue: ClassVar[bool] = False
    """Whether the primitives queue with the program's own collectives, as on XLA. Then no call runs beside it."""
    interface: str | None = None
    """The network interface that reaches the other hosts, if the backend knows it."""
    has_own_network: ClassVar[bool] = False
    """Whether its small calls may be quicker than TCP. Then it carries the rounds too."""
    mail: Mail | None = None
    """Carries messages between hosts in place of TCP, and all news if the ranks cannot connect."""
    timeout: float = limits.DEFAULT_TIMEOUT
    """The job's timeout, once it has started. The constructor's is for joining, and may be that of one call."""

    def __init__(self, launch: Launch, timeout: float) -> None:
        """Join the job. A subclass may take further keywords, which come from `cm.initialize`."""
        self.topology = launch.topology

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        """Reduce across the ranks. `op` is `"max"`, for int32, or `"sum"`, for the dtypes in `summable`."""

    def close(self, failed: bool) -> None:
        """Release what the model holds, without waiting for peers. `failed`: the process is ending by an exception."""

    def flush(self) -> None:
        """Run the work that a device such as XLA has only recorded so far. Training calls this once a step."""

    def _copy_for(self, ranks: Sequence[int]) -> Self:
        """The start of a member's `subgroup`: a shallow copy, numbered within `ranks`, on the same device."""
        model = copy.copy(self)
        model.interrupted = False
        model.topology = Topology(ranks.index(self.topology.rank), len(ranks), self.topology.local_rank)
        return model


class SerialModel(ComputationModel):
    """A job of one rank, so that a distributed script also runs alone."""

    def __init__(self, launch: Launch | None = None, timeout: float = 0.0) -> None:
        self.topology = ALONE

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        """One rank's tensor is its own reduction."""

    def subgroup(self, ranks: Sequence[int]) -> ComputationModel:
        """The only group that one rank can form."""
        return SerialModel()
