"""Tells whether a rank has a core to itself. Spinning and short steps pay only if it does."""

import contextlib
import functools
import math
import operator
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from compmodel.transport import features

# A thread that shares its core waits about as long as it runs. The kernel's own threads cost it a few percent.
_BUSY_SHARE = 0.5
_WINDOW_CPU_SECONDS = 0.02
# Calm windows after which the host counts as idle again. A rank that sleeps seldom waits for a core.
_CALM_WINDOWS = 5


def usable_cores() -> int:
    """The cores that this process may run on, as a mask."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.process_cpu_count() or 1)
    return sum(1 << core for core in cores)


def cpu_quota() -> float:
    """How many cores' worth of time this process's control groups allow it, which its affinity does not show."""
    quota = math.inf
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path("/sys/fs/cgroup", controllers, path.lstrip("/"))
                quota = min(quota, *map(_quota_of, (own, *own.parents)))
    return quota


def _quota_of(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Versions 2 and 1.
        with contextlib.suppress(OSError, ValueError):
            allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            return allowed / period if allowed > 0 else math.inf
    return math.inf


def has_own_core(cores: Sequence[int], quotas: Sequence[float], processes: int) -> bool:
    """For the ranks of one host. A spinning one must not take the core, or the interpreter lock, from another."""
    return min(functools.reduce(operator.or_, cores).bit_count(), *quotas) >= len(cores) == processes


class LoadMeter:
    """Measures how long the thread that asks has had to wait for a core."""

    def __init__(self) -> None:
        self._start = time.thread_time(), _seconds_queued()
        self._calm_windows = _CALM_WINDOWS

    def is_busy(self) -> bool:
        """Whether other work has lately competed for this rank's core."""
        if not 0 <= (spent := time.thread_time() - self._start[0]) < _WINDOW_CPU_SECONDS:
            queued, self._start = self._start[1], (time.thread_time(), _seconds_queued())
            is_calm = spent < 0 or self._start[1] - queued <= spent * _BUSY_SHARE
            self._calm_windows = self._calm_windows + 1 if is_calm else 0
        return self._calm_windows < _CALM_WINDOWS


def _seconds_queued() -> float:
    """A kernel that keeps no such count is taken for idle."""
    with features.noting_failure("sensing a busy host"):
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0
