"""Times contenders side by side: in the same processes, in turns, with the slowest rank counting."""

import gc
import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import psutil

import compmodel as cm
from compmodel.collectives.fingerprint import labels_by_path as account

SAMPLES = 5
SAMPLE_SECONDS = 0.04


def compare(
    contenders: dict[str, Callable[[int], object]], samples: int = SAMPLES, seconds: float = SAMPLE_SECONDS
) -> dict[str, float]:
    """The median seconds per call of each contender. Every rank calls this, and gets the same figures.

    A contender is called with the number of the call, by which a broadcast rotates its source.
    """
    size = cm.get_world_size()
    counts = {}
    for name, contender in contenders.items():
        contender(0)
        # Whole rotations, so that every rank is the source equally often.
        counts[name] = size * math.ceil(seconds / _seconds_per_call(contender, size) / size)
    times = {name: [] for name in contenders}
    for _ in range(samples):
        for name, contender in contenders.items():
            times[name].append(_seconds_per_call(contender, counts[name]))
    return {name: statistics.median(found) for name, found in times.items()}


def traffic(contender):
    """The bytes and packets that one call puts on all the hosts' links."""

    def sent():
        cm.barrier()
        counters = psutil.net_io_counters(pernic=True)["eth0"]
        return np.array([counters.bytes_sent, counters.packets_sent]) * (cm.get_local_rank() == 0)

    start, idle = sent(), sent()
    for call in range(count := cm.get_world_size()):
        contender(call)
    return cm.all_reduce(sent() - idle - (idle - start)) / count


def check_equal(case, contenders):
    """Every contender must give what compmodel gives."""
    results = {name: _comparable(contender(1)) for name, contender in contenders.items()}
    for name, result in results.items():
        if result != results["compmodel"]:
            raise AssertionError(f"{case}: {name} and compmodel give different results")


def _comparable(result):
    if hasattr(result, "columns"):
        return result.to_dict("list")
    return account(dict(result) if isinstance(result, dict) else result)


def _seconds_per_call(contender, count):
    gc.collect(1)
    cm.barrier()
    cm.barrier()  # The first may have put a rank to sleep.
    start = time.perf_counter()
    for call in range(count):
        contender(call)
    return cm.all_reduce((time.perf_counter() - start) / count, "max")


def show(*columns, widths=(44, 12)):
    """Print one row of a table, on rank 0. Floats are seconds, shown as microseconds."""
    cells = [f"{cell * 1e6:,.1f}" if isinstance(cell, float) else str(cell) for cell in columns]
    if cm.get_rank() == 0:
        print(cells[0].ljust(widths[0]) + "".join(cell.rjust(widths[1]) for cell in cells[1:]), flush=True)
