"""Ends a job's NCCL communicators.

Ending one may wait for the other ranks of the node, and aborting one waits for the stuck kernels of any other. So all
are ended side by side, and not waited for long.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from compmodel.threads import attempt

_SECONDS = 10.0


class NcclTeardown:
    """Shared by the model of the whole job, `world`, and its subgroups."""

    def __init__(self, world: object) -> None:
        self.world = weakref.ref(world)
        self._groups: list[Any] = []
        self._has_failed = False

    def add(self, group: Any, failed: bool) -> None:
        """Take a model's process group, if it has made one."""
        self._groups += [group] * (group is not None)
        self._has_failed |= failed

    def run(self, with_default_group: bool) -> None:
        """Shut all down, or abort all: a shutdown waits for queued work, which a failed job would never finish."""
        tasks: list[Callable[[], object]]
        if self._has_failed:
            tasks = [group.abort for group in self._groups]
            # torch 2.6 must be given the group, or else it goes on reporting that it is initialized.
            end_default = functools.partial(dist.distributed_c10d._abort_process_group, dist.group.WORLD)
        else:  # It was private before torch 2.7.
            tasks = [getattr(group, "shutdown", None) or group._shutdown for group in self._groups]
            end_default = functools.partial(dist.destroy_process_group)
        self._groups = []
        attempt(tasks + [end_default] * with_default_group, _SECONDS, "nccl")
