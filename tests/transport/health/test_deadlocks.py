"""Ranks that wait for each other, and ranks that only seem to."""

import concurrent.futures
import contextlib
import logging.handlers
import queue
import re
import signal
import threading
import time

import pytest
import torch.distributed as dist
from support import BACKEND

import compmodel as cm
from compmodel.transport.health.activity import WaitReport
from compmodel.transport.health.deadlock import choose_victims, find_stuck
from compmodel.transport.health.reports import RankReport

every_transport = pytest.mark.parametrize("trio", ["shm", "backend", "abb"], indirect=True)
across_hosts = pytest.mark.parametrize("pair", ["shm", "ab"], indirect=True)


def deadlocked(function):
    with pytest.raises(cm.DeadlockError) as caught:
        function()
    return str(caught.value), caught.value.ranks


@pytest.mark.every_backend
@every_transport
def test_a_ring_of_plain_sends(trio):
    def check():
        rank = cm.get_rank()
        found = deadlocked(lambda: cm.send(rank, (rank + 1) % 3))
        sent = cm.send("again", (rank + 1) % 3, async_op=True)
        assert (cm.recv((rank - 1) % 3), sent.result(), cm.all_reduce(1)) == ("again", None, 3)
        return found

    for text, ranks in trio.run(check, timeout=20):
        assert ranks == (0, 1, 2) and text.startswith("ranks 0-2 wait for each other")
        assert "rank 2   send(dst=0)   test_deadlocks.py:" in text and "waits for rank 0" in text


@pytest.mark.every_backend
@pytest.mark.skipif(BACKEND == "xla", reason="XLA has no groups")
@pytest.mark.parametrize("trio", ["shm", "abc"], indirect=True)
def test_different_groups_while_another_rank_works(trio, tmp_path):
    def check():
        groups, rank = [cm.new_group([1, 2]) for _ in range(2)], cm.get_rank()
        while rank == 0 and len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        if rank:
            text, ranks = deadlocked(lambda: cm.all_reduce(1, group=groups[rank - 1], async_op=rank == 2).result())
            assert ranks == (1, 2) and text.count("all_reduce(op=sum)") == 2
            (tmp_path / str(rank)).touch()
        return cm.all_reduce(1)

    assert trio.run(check, timeout=20) == [3] * 3


@across_hosts
def test_a_send_facing_a_collective(pair):
    def check():
        from tqdm import tqdm

        with tqdm(disable=False, leave=False):  # Its thread makes no call.
            return deadlocked(lambda: cm.send(1, 0) if cm.get_rank() else cm.barrier())[0]

    assert all("barrier()" in text and "send(dst=0)" in text for text in pair.run(check, timeout=20))


@across_hosts
def test_where_a_thread_may_make_the_call_it_is_only_logged(pair):
    def check():
        handler, logger, peer = logging.handlers.BufferingHandler(9), logging.getLogger("compmodel"), 1 - cm.get_rank()

        def rescue():
            while not handler.buffer:
                time.sleep(0.05)
            time.sleep(0.5)
            cm.send("late", peer)

        logger.addHandler(handler)
        (thread := threading.Thread(target=rescue)).start()
        value = cm.recv(peer)
        thread.join()
        logger.removeHandler(handler)
        return value, handler.buffer[0].getMessage()

    for value, logged in pair.run(check, timeout=20):
        assert value == "late" and "ranks 0-1 wait for each other" in logged and "unless another thread" in logged


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_a_poll_is_left_to_its_own_timeout(pair):
    def check():
        if cm.get_rank():
            with pytest.raises(cm.CollectiveTimeout) as caught:
                cm.recv(0, timeout=2.5)
            assert type(caught.value) is cm.CollectiveTimeout and "rank 0   in barrier for" in str(caught.value)
        cm.barrier()

    pair.run(check)


class SlowToRebuild:
    def __getstate__(self):
        return 2.5

    def __setstate__(self, seconds):
        time.sleep(seconds)


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_a_message_that_is_slow_to_rebuild_is_no_deadlock(pair):
    def check():
        cm.allow(SlowToRebuild)
        cm.recv(0) if cm.get_rank() else cm.send(SlowToRebuild(), 1)
        cm.barrier()

    pair.run(check)


def waiting(rank, name, ranks, number=0, timeout=None, **more):
    wait = WaitReport(name, name, "", "group", number, ranks, timeout, seen_at=rank)
    return RankReport(rank, "host", waits=[wait], is_blocked=True, **{"issued": {"group": number}, **more})


@pytest.mark.parametrize(
    ("reports", "stuck"),
    [
        ([waiting(0, "recv", [1]), waiting(1, "recv", [0]), waiting(2, "recv_any", None)], {0, 1, 2}),
        ([waiting(0, "recv", [1]), waiting(1, "recv_any", None), RankReport(2, "host")], set()),
        ([waiting(0, "recv", [1]), waiting(1, "recv", [0], pending=["send group 0"])], set()),
        ([waiting(0, "send", [1]), waiting(1, "barrier", None, 1, pending=["recv group None"])], set()),
        ([waiting(0, "send", [1]), waiting(1, "barrier", None, 1, acks={"0": [1, 0]})], set()),
        ([waiting(0, "send", [1]), waiting(1, "barrier", None, 1)], {0, 1}),
        ([waiting(0, "barrier", None, 5), waiting(1, "barrier", None, 5)], set()),
        ([waiting(0, "barrier", None, 5), waiting(1, "recv", [0], issued={"group": 5})], set()),
        ([waiting(0, "recv", [1]), waiting(1, "recv", [0], is_in_doubt=True)], set()),
    ],
)
def test_whatever_is_on_its_way_or_in_doubt_can_go_on(reports, stuck):
    assert find_stuck(dict(enumerate(reports)), range(len(reports)), despite_doubt=False) == stuck


def test_the_call_that_would_time_out_first_raises_alone():
    reports = {0: waiting(0, "recv", [1], timeout=600), 1: waiting(1, "recv", [0], timeout=60)}
    assert choose_victims(reports, {0, 1}) == {1: [1]}


def logged_by(wait, rescue):
    """What `wait` returns, and the report that is logged during it. `rescue` runs on hearing that."""
    logged, logger = [], logging.getLogger("compmodel")
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage()) or threading.Thread(target=rescue).start()
    logger.addHandler(handler)
    try:
        return wait(), logged[0]
    finally:
        logger.removeHandler(handler)


@pytest.mark.parametrize("how", ["result", "wait"])
@pytest.mark.parametrize("pair", ["ab"], indirect=True)
def test_a_deadlock_under_a_timed_wait_is_reported(pair, how):
    def check():
        future = cm.recv(peer := 1 - cm.get_rank(), async_op=True)
        wait = (lambda: future.result(600)) if how == "result" else lambda: concurrent.futures.wait([future], 600)
        return logged_by(wait, lambda: time.sleep(0.5) or cm.send("late", peer))[1], future.result(), cm.barrier()

    for logged, value, _ in pair.run(check, timeout=20):
        assert "ranks 0-1 wait for each other" in logged and "recv(src=1)" in logged and value == "late"


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_a_deadlock_against_torchs_own_barrier_is_reported(pair):
    def rescued():
        if cm.get_rank():
            return logged_by(lambda: cm.barrier(), dist.barrier)[1]
        dist.barrier()
        return cm.barrier()

    logged = pair.run(rescued, timeout=20)[1]
    assert re.search(
        r"rank 0 +torch.distributed.barrier\(\) +test_deadlocks.py:\d+ in rescued +waits for rank 1", logged
    )


@pytest.mark.parametrize("sender", ["callback", "torch's then", "logging listener", "signal handler"])
@pytest.mark.parametrize("trio", ["shm"], indirect=True)
def test_whatever_may_yet_send_keeps_a_job_going(trio, sender):
    def check():
        rank, logger, heard = cm.get_rank(), logging.getLogger("compmodel"), logging.handlers.BufferingHandler(9)
        group = dist.new_group(backend="compmodel") if sender == "torch's then" else None
        logger.addHandler(heard)

        def send(*_):
            cm.send("late", 1 - rank, async_op=True)

        with contextlib.ExitStack() as stack:
            stack.callback(logger.removeHandler, heard)
            if rank == 2:
                time.sleep(3)
            if sender == "callback":
                cm.barrier(async_op=True).add_done_callback(send if rank < 2 else id)
            elif sender == "torch's then":
                dist.barrier(group, async_op=True).get_future().then(send if rank < 2 else id)
            elif rank < 2 and sender == "signal handler":
                stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, send))
                signal.setitimer(signal.ITIMER_REAL, 3)
            elif rank < 2:
                (handler := logging.Handler()).emit = lambda _: time.sleep(3) or send()
                listener = logging.handlers.QueueListener(records := queue.Queue(), handler)
                listener.start()
                stack.callback(listener.stop)
                records.put(logging.makeLogRecord({}))
            return rank == 2 or cm.recv(1 - rank), cm.barrier()

    assert [value for value, _ in trio.run(check, timeout=30)] == ["late", "late", True]


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_ranks_whose_numbers_are_not_their_positions_get_a_report_too(pair, tmp_path):
    def check():
        position = cm.get_rank()
        cm.finalize()
        store = dist.FileStore(str(tmp_path / "store"), -1)
        with cm.runtime.standalone.group_from_store(store, position, (0, 2), "gloo", 30) as group:
            return deadlocked(lambda: cm.recv(2 - 2 * position, group=group))[1]

    assert pair.run(check, timeout=20) == [(0, 2)] * 2
