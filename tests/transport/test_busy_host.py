"""Shared memory where ranks must wait for a core."""

import os
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from exact import assert_exact
from forked import run_job

import compmodel as cm
from compmodel.runtime.session import current
from compmodel.transport.shm import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/schedstat"), reason="this kernel keeps no such count")
def test_a_thread_that_shares_its_core_knows_it():
    cores, meter = os.sched_getaffinity(0), load.LoadMeter()
    os.sched_setaffinity(0, {min(cores)})
    rival = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
    try:
        deadline = time.monotonic() + 20
        while not meter.is_busy():
            assert time.monotonic() < deadline
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, cores)


def test_a_host_counts_as_idle_again_after_some_calm_windows():
    with mock.patch.object(load, "time") as clock, mock.patch.object(load, "_seconds_queued") as queued:
        clock.thread_time.return_value = queued.return_value = 0
        meter, answers = load.LoadMeter(), []
        for waited in (0.05, 1, 0, 0, 0, 0, 0.05):
            clock.thread_time.return_value += 1
            queued.return_value += waited
            answers.append(meter.is_busy())
    assert answers == [False, True, True, True, True, True, False]


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu.max": "max 100000\n"}, float("inf")),
        ({"cpu.cfs_quota_us": "50000\n", "cpu.cfs_period_us": "100000\n"}, 0.5),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, float("inf")),
    ],
)
def test_a_quota_is_read_from_either_version_of_control_groups(tmp_path, files, quota):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert load._quota_of(tmp_path) == quota


def with_changing_load():
    rank, size = cm.get_rank(), cm.get_world_size()
    cm.barrier()
    link, base, widths = current.session.world.comm.transport.round, torch.arange(2_400_003), set()
    link.meter = None
    for turn in range(size + 2):
        link._is_busy = turn == rank
        assert_exact(cm.all_reduce(base + rank), size * base + sum(range(size)))
        widths.add(link.all_to_all_bytes())
        assert_exact(cm.broadcast(base + rank, turn % size), base + turn % size)
        assert_exact(cm.all_to_all([base * to + rank for to in range(size)]), [base * rank + r for r in range(size)])
    return widths


@pytest.mark.slow
def test_all_ranks_take_long_steps_while_any_is_busy(tmp_path):
    first, *others = run_job(3, tmp_path, "aaa", with_changing_load)
    assert len(first) == 2
    assert others == [first, first]
