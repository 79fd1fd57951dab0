"""Uneven inputs, as in DDP's `join()`: a rank that has run out of batches adds zeros to the others' passes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from compmodel.api import barrier, broadcast
from compmodel.collectives.group import Group
from compmodel.errors import MismatchError
from compmodel.reporting import name_ranks
from compmodel.torch_private import announce_join_counts, join_expects_backward, leads_join
from compmodel.training.gradients.parameters import ParameterState

if TYPE_CHECKING:
    from compmodel.training.gradients.averager import Averager


class UnevenInputs:
    """Which ranks have joined, and which parameters they have not stepped since."""

    def __init__(self, world: Group) -> None:
        self.joined: list[int] = []
        self.src = world.ranks[0]
        """The first rank that still had a batch in the latest pass."""
        self._world = world
        self.start()

    def start(self, divide_by_initial_world_size: bool = True, throw_on_early_termination: bool = False) -> None:
        """Enter a `join` block, with torch's options."""
        self._keeps_divisor, self._throws = divide_by_initial_world_size, throw_on_early_termination
        self._missed: dict[ParameterState, torch.Tensor] = {}
        self.is_in_torchs_join = False

    def check_count(self, ddp: Any) -> None:
        """torch's `Join` counts the ranks in an unchecked call, which would wait for ever on a rank in one of ours."""
        if self.is_in_torchs_join and leads_join(ddp):
            barrier(group=self._world, tag="Join")

    def update(self, has_joined: Sequence[bool]) -> None:
        """Take each rank's answer for a pass, or no answers if none has joined."""
        joined = [rank for rank, answer in zip(self._world.ranks, has_joined, strict=False) if answer]
        if joined and self._throws:
            raise MismatchError(f"{name_ranks(joined)} exhausted all inputs, and the others did not", ranks=joined)
        self.joined, self.src = joined, self._world.ranks[has_joined.index(False) if joined else 0]

    def record(self, used: Mapping[ParameterState, torch.Tensor]) -> None:
        """After the gradients of a pass have been averaged over all ranks."""
        if self.joined:
            self._missed |= used
            for parameter in () if self._keeps_divisor else used.values():
                parameter.grad.mul_(self._world.size / (self._world.size - len(self.joined)))  # type: ignore[union-attr]

    def catch_up(self) -> None:
        """Give every rank the parameters, and their optimizers' state, of a rank that took all the steps."""
        missed, is_source = self._missed, self._world.global_rank == self.src
        if missed:
            broadcast(list(missed.values()), self.src, inplace=True, group=self._world, tag="join")
            optimizers = [state.optimizer() for state in missed]
            own = [o.state.get(p) if o else None for o, p in zip(optimizers, missed.values(), strict=True)]
            received = broadcast(own if is_source else None, self.src, group=self._world, tag="join")
            for optimizer, parameter, state in zip(optimizers, missed.values(), received, strict=True):
                if self._world.global_rank in self.joined:
                    parameter.grad = None
                    if optimizer and state:
                        optimizer.state[parameter] = state
        self.update(())
        self.start()


@contextlib.contextmanager
def join(
    averager: "Averager",
    divide_by_initial_world_size: bool = True,
    enable: bool = True,
    throw_on_early_termination: bool = False,
) -> Iterator[None]:
    """DDP's `join()`. A rank that has left the block waits in a checked call, which torch's would not."""
    if not enable:
        yield
        return
    averager.uneven.start(divide_by_initial_world_size, throw_on_early_termination)
    try:
        yield
        while averager.average(has_joined=True):
            pass
        averager.uneven.catch_up()
    finally:
        averager.uneven.start()


class JoinHook:
    """The model's part in torch's own `Join`, which may hold other members such as `ZeroRedundancyOptimizer`."""

    def __init__(self, ddp: Any, averager: "Averager", **options: Any) -> None:
        self._ddp, self._averager = ddp, averager
        averager.uneven.start(options.get("divide_by_initial_world_size", True))
        averager.uneven.is_in_torchs_join = True
        announce_join_counts()

    def before_count(self) -> None:
        """On a rank that has left the block."""
        self._averager.uneven.check_count(self._ddp)

    def main_hook(self) -> None:
        """Answer one step of the ranks that still have batches."""
        if join_expects_backward(self._ddp):
            self._averager.average(has_joined=True)

    def post_hook(self, is_last_joiner: bool) -> None:
        """All ranks have run out of batches."""
        self._averager.uneven.catch_up()
