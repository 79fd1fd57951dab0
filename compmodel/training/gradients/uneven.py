"""Uneven inputs, as in DDP's `join()`: a rank that has run out of batches adds zeros to the others' passes."""

from collections.abc import Iterable, Sequence
from typing import Any

from compmodel.api import broadcast
from compmodel.collectives.group import Group
from compmodel.errors import MismatchError
from compmodel.reporting import name_ranks
from compmodel.training.gradients.parameters import Watched


class UnevenInputs:
    """Which ranks have joined, and which parameters they have not stepped since."""

    def __init__(self, group: Group) -> None:
        self.joined: list[int] = []
        self.src = group.ranks[0]
        """The first rank that still had a batch in the latest pass."""
        self._group = group
        self.start()

    @property
    def factor(self) -> float:
        """What the mean over all ranks is to be multiplied by."""
        return 1 if self._keeps_divisor else self._group.size / (self._group.size - len(self.joined))

    def start(self, divide_by_initial_world_size: bool = True, throw_on_early_termination: bool = False) -> None:
        """Enter a `join` block, with torch's options."""
        self._keeps_divisor, self._throws = divide_by_initial_world_size, throw_on_early_termination
        self._missed: dict[Watched, None] = {}

    def update(self, has_joined: Sequence[bool]) -> None:
        """Take each rank's answer for a pass, or no answers if none has joined."""
        joined = [rank for rank, answer in zip(self._group.ranks, has_joined, strict=False) if answer]
        if joined and self._throws:
            raise MismatchError(f"{name_ranks(joined)} exhausted all inputs, and the others did not", ranks=joined)
        self.joined, self.src = joined, self._group.ranks[has_joined.index(False) if joined else 0]

    def record(self, averaged: Iterable[Watched]) -> None:
        """After the gradients of a pass have been averaged."""
        if self.joined:
            self._missed |= dict.fromkeys(averaged)

    def catch_up(self) -> None:
        """Give every rank the parameters, and their optimizers' state, of a rank that took all the steps."""
        missed, self._missed, group = self._missed, {}, self._group
        if missed:
            parameters: list[Any] = [watched.parameter() for watched in missed]
            broadcast(parameters, self.src, inplace=True, group=group, tag="join")
            optimizers = [watched.optimizer() for watched in missed]
            own = [o.state.get(p) if o else None for o, p in zip(optimizers, parameters, strict=True)]
            received = broadcast(own if group.global_rank == self.src else None, self.src, group=group, tag="join")
            for optimizer, parameter, state in zip(optimizers, parameters, received, strict=True):
                if group.global_rank in self.joined:
                    parameter.grad = None
                    if optimizer and state:
                        optimizer.state[parameter] = state
        self.update(())
