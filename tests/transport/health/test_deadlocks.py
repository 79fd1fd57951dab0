"""Ranks that wait for each other, and ranks that only seem to."""

import logging.handlers
import threading
import time

import pytest
from support import BACKEND

import compmodel as cm
from compmodel.transport.health.activity import WaitReport
from compmodel.transport.health.deadlock import choose_victims, find_stuck
from compmodel.transport.health.reports import RankReport

pytestmark = pytest.mark.skipif(BACKEND in ("horovod", "xla"), reason="this backend has no messages")
every_transport = pytest.mark.parametrize("trio", ["shm", "backend", "abb", "abc"], indirect=True)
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
        ([waiting(0, "recv", [1]), waiting(1, "recv", [0], has_free_thread=True)], set()),
    ],
)
def test_whatever_is_on_its_way_or_in_doubt_can_go_on(reports, stuck):
    assert find_stuck(dict(enumerate(reports)), len(reports), despite_threads=False) == stuck


def test_the_call_that_would_time_out_first_raises_alone():
    reports = {0: waiting(0, "recv", [1], timeout=600), 1: waiting(1, "recv", [0], timeout=60)}
    assert choose_victims(reports, {0, 1}) == {1: [1]}
