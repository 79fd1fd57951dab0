"""Ranks that are slow, late or finished. The processes live on, so these share the pools."""

import errno
import functools
import itertools
import logging.handlers
import os
import re
import signal
import sys
import time
from unittest import mock

import pytest
import torch
from support import leftovers

import compmodel as cm
from compmodel import limits
from compmodel.collectives.background import Background
from compmodel.collectives.futures import CallFuture
from compmodel.transport.health.activity import Activity
from compmodel.transport.two_level import TwoLevelPath


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.mark.every_backend
def test_a_slow_rank_gets_a_warning_then_success(trio):
    def check():
        limits.WARNING_SECONDS = 0.7
        handler, logger = logging.handlers.BufferingHandler(100), logging.getLogger("compmodel")
        cm.barrier()
        logger.addHandler(handler)
        if cm.get_rank() == 1:
            time.sleep(2)
        total = cm.all_reduce(1)
        logger.removeHandler(handler)
        return total, "\n".join(record.getMessage() for record in handler.buffer)

    results = trio.run(check)
    assert [total for total, _ in results] == [3] * 3
    for rank in (0, 2):
        assert re.search(rf"rank {rank} has waited 1 s at test_waiting.py:\d+ in check for rank 1", results[rank][1])


def test_a_waiting_rank_sleeps(pair):
    def check():
        cm.barrier()
        if cm.get_rank():
            time.sleep(2)
        before = time.process_time()
        cm.barrier()
        return time.process_time() - before

    assert pair.run(check)[0] < 0.05 * 2


@pytest.mark.every_backend
def test_a_late_rank_is_named_and_later_calls_fail_at_once(trio, tmp_path):
    def check():
        rank = cm.get_rank()
        cm.barrier()
        if rank == 1:
            wait_for(tmp_path / "0")
            wait_for(tmp_path / "2")
            with pytest.raises(cm.Error):
                cm.all_reduce(1)
            return
        with pytest.raises(cm.CollectiveTimeout, match=r"(?s)rank 1.* did not arrive within 1 s.*all_reduce.*py:\d+"):
            cm.all_reduce(1, timeout=1)
        with pytest.raises(TimeoutError, match="failed earlier"):
            cm.barrier()
        (tmp_path / str(rank)).touch()

    trio.run(check)


@pytest.mark.every_backend
def test_a_call_too_many_fails_at_once(trio):
    def check():
        assert cm.all_gather(torch.ones(2_000_000))[1].sum() == 2_000_000
        if cm.get_rank() == 1:
            return cm.finalize()
        with pytest.raises(cm.PeerError, match="rank 1 had already finished"):
            cm.barrier()
        with pytest.raises(cm.PeerError):
            cm.barrier()

    trio.run(check, timeout=30)


def test_a_recv_from_a_finished_rank_fails_at_once(pair):
    def check():
        if cm.get_rank():
            return cm.finalize()
        with pytest.raises(cm.PeerError, match=r"(?s)rank 1 had already finished.*recv\(src=1"):
            cm.recv(1)

    pair.run(check, timeout=30)


def test_finalizing_cuts_off_no_peer_that_is_still_reading(trio):
    def check():
        for _ in range(10):
            cm.initialize("gloo")
            total = cm.broadcast(torch.ones(3_000_000, dtype=torch.int8), src=2).sum()
            cm.finalize()
            assert total == 3_000_000

    trio.run(check)


def test_a_send_facing_a_collective_times_out(pair):
    def check():
        with pytest.raises(cm.CollectiveTimeout):
            cm.send(1, 0, timeout=0.5) if cm.get_rank() else cm.barrier(timeout=0.5)

    pair.run(check)


def test_ranks_waiting_on_different_groups_time_out(trio):
    def check():
        groups = [cm.new_group([rank, (rank + 1) % 3]) for rank in range(3)]
        with pytest.raises(cm.CollectiveTimeout, match=f"rank {(cm.get_rank() + 1) % 3}"):
            cm.barrier(group=groups[cm.get_rank()], timeout=0.5)

    trio.run(check)


def test_finalize_does_not_wait_for_an_async_call(pair, tmp_path):
    def check():
        if cm.get_rank():
            return wait_for(tmp_path / "finalized")
        future = cm.barrier(async_op=True)
        cm.finalize()
        (tmp_path / "finalized").touch()
        assert isinstance(future.exception(0), cm.PeerError)

    pair.run(check, timeout=30)


def test_ctrl_c_on_any_line_that_queues_an_async_call_leaves_the_queue_working():
    def interrupt_after(lines):
        def trace(frame, event, argument):
            if event == "line" and frame.f_code.co_name == "submit" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        return trace

    for count in itertools.count():
        background, done, previous = Background(), [], sys.gettrace()
        time.sleep(0.01)
        sys.settrace(interrupt_after(iter(range(count))))
        try:
            background.submit(functools.partial(done.append, "ran"), CallFuture(None, Activity(), background.run))
            break
        except KeyboardInterrupt:
            queued = len(background.pending)
        finally:
            sys.settrace(previous)
            background.drain()
            assert background.stop(5)
        assert done == ["ran"] * queued
    assert count > 1 and done == ["ran"]


def test_ctrl_c_ends_a_wait(pair, tmp_path):
    def check():
        pids = cm.all_gather(os.getpid())
        if cm.get_rank():
            time.sleep(0.3)
            os.kill(pids[0], signal.SIGINT)
            wait_for(tmp_path / "interrupted")
            with pytest.raises(cm.PeerError, match="KeyboardInterrupt|gave up"):
                cm.barrier()
            return
        with pytest.raises(KeyboardInterrupt):
            cm.barrier()
        (tmp_path / "interrupted").touch()

    pair.run(check, timeout=30)


@pytest.mark.parametrize("trio", ["abb"], indirect=True)
def test_a_rank_that_comes_late_to_a_later_round_of_a_call_is_told_who_gave_it_up(trio, tmp_path):
    def check():
        rank, pids, stages = cm.get_rank(), cm.all_gather(os.getpid()), TwoLevelPath._all_to_all

        def late(*arguments):
            time.sleep(0.3)
            os.kill(pids[1], signal.SIGINT)
            wait_for(tmp_path / "interrupted")
            return stages(*arguments)

        with (
            mock.patch.object(TwoLevelPath, "_all_to_all", late if rank == 2 else stages),
            pytest.raises(KeyboardInterrupt if rank == 1 else cm.PeerError) as caught,
        ):
            cm.all_to_all([torch.ones(20_000)] * 3)
        (tmp_path / "interrupted").touch()
        return getattr(caught.value, "ranks", None)

    assert trio.run(check, timeout=30) == [(1,), None, (1,)]


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_what_a_signal_handler_raises_is_not_lost(pair):
    def check():
        if cm.get_rank() == 0:
            signal.signal(signal.SIGALRM, lambda *_: sys.exit(3))
            signal.setitimer(signal.ITIMER_REAL, 0.25)
            with pytest.raises(SystemExit):
                cm.barrier()

    pair.run(check, timeout=30)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("os.posix_fallocate", OSError(errno.ENOSPC, "No space left on device")),
        ("compmodel.transport.shm.segment._SemLock", OSError(errno.EROFS, "Read-only file system")),
    ],
)
@pytest.mark.parametrize("trio", ["shm"], indirect=True)
def test_when_one_rank_cannot_use_shared_memory_all_fall_back(trio, culprit, target, error):
    def check():
        cm.finalize()
        failing = mock.Mock(side_effect=error, _rebuild=mock.Mock(side_effect=error))
        with mock.patch(target, failing) if cm.get_rank() == culprit else mock.MagicMock():
            total = cm.all_reduce(1)
        return total, cm.get_transport()

    before = leftovers()
    assert trio.run(check) == [(3, f"direct (/dev/shm cannot be used ({error}) on rank {culprit})")] * 3
    assert leftovers() <= before
