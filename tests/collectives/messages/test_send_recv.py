"""Messages: independent of each other and of collectives, in order for each tag, and never lost."""

import concurrent.futures
import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from exact import assert_exact
from support import BACKEND

import compmodel as cm
from compmodel.runtime.session import current

pytestmark = pytest.mark.every_backend
not_on_xla = pytest.mark.skipif(BACKEND == "xla", reason="XLA has no groups, and its ranks share a process")


def values(rank):
    """On both sides of each threshold: in a packet, in a slot, in one chunk, and in more than a window of them."""
    tensors = [torch.arange(length) + rank for length in (0, 5, 600, 5000, 30_000, 1_200_000)]
    mixed = {"view": tensors[4].view(100, 300)[::2, 1:], "array": np.arange(99_999.0)[::3], "rank": rank}
    return [None, rank, "é" * 5000, "模" * 400_000, [str(n) for n in range(60_000)], *tensors, mixed]


def is_at_rest():
    """Whether the engine holds nothing of any message."""
    engine = current.world.messages.engine
    cm.barrier()
    time.sleep(0.3)
    held = [engine._sends, engine._receives, engine._offers, engine._open_offers]
    slots = engine._inbox and len(engine._inbox.slots) // engine._inbox.slot_bytes - len(engine._inbox.free)
    return not (any(held) or slots or any(each.cost or each.held for each in engine.connections.values()))


def test_a_ring_of_async_sends(trio):
    def check():
        rank = cm.get_rank()
        for sent, expected in zip(values(rank), values((rank - 1) % 3), strict=True):
            future = cm.send(sent, (rank + 1) % 3, async_op=True)
            assert_exact(cm.recv((rank - 1) % 3), expected)
            assert future.result() is None
        return is_at_rest()

    assert all(trio.run(check))


@pytest.mark.parametrize("job", ["2-shm", "2-shm-tiny", "3-direct-tiny"], indirect=True)
def test_plain_sends_to_async_receives_in_both_directions(job):
    def check():
        if (rank := cm.get_rank()) < 2:
            count = 8 if cm.limits.INLINE_BYTES < 100 else 99
            sent, expected = (
                [v for v in values(r)[:count] if count > 8 or len(str(v)) < 9999] for r in (rank, 1 - rank)
            )
            futures = [cm.recv(1 - rank, async_op=True) for _ in sent]
            for value in sent:
                cm.send(value, 1 - rank)
            assert_exact([future.result(30) for future in futures], expected)
        return is_at_rest()

    assert all(job.run(check))


@not_on_xla
def test_tags_and_groups_select_and_each_keeps_its_order(pair):
    def check():
        group, count = cm.new_group([0, 1]), 1500  # More than a pipe holds, or than may be eager at once.
        addresses = [{"tag": None}, {"tag": "a"}, {"tag": 7}, {"tag": 7, "group": group}]
        if cm.get_rank():
            sends = [cm.send((n, "x" * (n % 9 * 200)), 0, async_op=True, **addresses[n % 4]) for n in range(count)]
            cm.barrier()  # They hold up no collective.
            concurrent.futures.wait(sends, 60)
            assert [future.result(0) for future in sends] == [None] * count
        else:
            cm.barrier()
            for first in (3, 1, 0, 2):
                numbers = range(first, count, 4)
                assert [cm.recv(1, **addresses[first])[0] for _ in numbers] == list(numbers)
        return is_at_rest()

    assert all(pair.run(check))


def test_an_async_send_copies_its_value(pair):
    def check():
        if cm.get_rank():
            cm.barrier()
            return [[int(leaf.sum()) for leaf in cm.recv(0)] for _ in range(2)]
        sent = [[torch.ones(n), np.ones(2 * n)[::2], torch.ones(2 * n)[::2]] for n in (3, 300_000)]
        futures = [cm.send(value, 1, async_op=True) for value in sent]
        for leaf in sent[0] + sent[1]:
            leaf[:] = 0
        cm.barrier()
        return [future.result() for future in futures]

    assert pair.run(check)[1] == [[3] * 3, [300_000] * 3]


def test_a_quick_sender_does_not_wait_behind_a_slow_one(trio):
    def check():
        if rank := cm.get_rank():
            if rank == 1:
                cm.recv(0)
            return cm.send(torch.full((200_000,), rank), 0)
        slow, quick = cm.recv(1, async_op=True), cm.recv(2, async_op=True)
        assert quick.result(30)[0] == 2 and not slow.done()
        cm.send("now", 1)
        assert slow.result()[0] == 1

    trio.run(check)


def test_recv_any_takes_the_oldest_and_starves_no_one(trio):
    def check():
        if rank := cm.get_rank():
            time.sleep(0.3 * (rank == 1))
            cm.send("first", 0)
            while cm.send(rank, 0) or not cm.recv(0):
                pass
            return None
        time.sleep(0.8)
        order = [cm.recv_any() for _ in range(2)]
        order = [entry for entry in order if entry[1] == "first"]
        assert order[0] == (2, "first")
        senders, stopped = [], set()
        while len(stopped) < 2:
            sender, value = cm.recv_any()
            if value != "first":
                time.sleep(0.005)
                senders.append(sender)
                cm.send(len(senders) > 40, sender)
                stopped |= {sender} if len(senders) > 40 else set()
        return min(senders.count(1), senders.count(2))

    assert trio.run(check)[0] > 10


@pytest.mark.parametrize("length", [1, 100_000])
def test_timeouts_lose_and_repeat_nothing(pair, length):
    def check():
        count, timeouts = 60, 0
        for number in range(count):
            time.sleep(0.002 * ((number * (cm.get_rank() + 2)) % 3))
            while True:
                try:
                    if cm.get_rank():
                        cm.send(torch.full((length,), number), 0, timeout=0.002)
                    else:
                        assert cm.recv(1, timeout=0.001 * (number % 3))[-1] == number
                    break
                except cm.CollectiveTimeout as error:
                    assert error.ranks == (1 - cm.get_rank(),)
                    timeouts += 1
        assert is_at_rest()
        with pytest.raises(cm.CollectiveTimeout, match="no such message within 0 s"):
            cm.recv_any(timeout=0)
        assert isinstance(cm.recv(1 - cm.get_rank(), timeout=0.1, async_op=True).exception(), cm.CollectiveTimeout)
        return cm.all_reduce(timeouts)

    assert pair.run(check)[0] > 0


def test_a_send_that_timed_out_never_arrives(pair):
    def check():
        for value in ("unheard", "heard", torch.ones(99_999)):
            if cm.get_rank():
                with pytest.raises(cm.CollectiveTimeout, match="rank 0 did not take the message.*not sent"):
                    cm.send(value, 0, timeout=0.05)
            cm.barrier()
            assert (cm.send("next", 0) if cm.get_rank() else cm.recv(1)) in (None, "next")
        return is_at_rest()

    assert all(pair.run(check))


@not_on_xla
def test_any_thread_sends_and_receives_beside_collectives(pair):
    def check():
        rank = cm.get_rank()

        def talk(tag):
            for number in range(30):
                value = torch.full((1 + number % 3 * 40_000,), number + tag)
                if (number + rank) % 2:
                    cm.send(value, 1 - rank, tag=tag)
                else:
                    assert_exact(cm.recv(1 - rank, tag=tag), value)

        with concurrent.futures.ThreadPoolExecutor() as threads:
            talks = [threads.submit(talk, tag) for tag in range(4)]
            assert [cm.all_reduce(n) for n in range(50)] == list(range(0, 100, 2))
            return [future.result() for future in talks]

    pair.run(check)


def test_a_value_that_cannot_be_sent_leaves_the_receiver_waiting_for_the_next(pair):
    def check():
        if cm.get_rank() == 0:
            return cm.recv(1), is_at_rest()
        for value in (lambda: 1, [[str(n) for n in range(200_000)], lambda: 1]):
            with pytest.raises(cm.UnsupportedValueError):
                cm.send(value, 0)
            assert isinstance(cm.send(value, 0, async_op=True).exception(), cm.UnsupportedValueError)
        return cm.send("good", 0), is_at_rest()

    assert pair.run(check) == [("good", True), (None, True)]


@not_on_xla
def test_ctrl_c_in_a_wait_loses_nothing(pair):
    def check():
        if cm.get_rank() == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                cm.recv(1)
        cm.barrier()
        return cm.send("kept", 0) if cm.get_rank() else cm.recv(1)

    assert pair.run(check) == ["kept", None]


@not_on_xla
def test_members_that_leave(trio):
    def check():
        group = cm.new_group([0, 1, 2])
        if (rank := cm.get_rank()) == 1:
            return group.close()
        if rank == 2:
            time.sleep(1.5)
            cm.send("still here", 0, group=group)
            return group.close()
        with pytest.raises(cm.PeerError, match="rank 1 had already finished") as caught:
            cm.send(1, 1, group=group)
        assert caught.value.ranks == (1,)
        assert cm.recv_any(group=group) == (2, "still here")
        with pytest.raises(cm.PeerError, match="finished"):
            cm.recv_any(group=group)

    trio.run(check, timeout=30)


@not_on_xla
def test_messages_outlive_the_failure_of_another_group(pair, tmp_path):
    def check():
        group = cm.new_group([0, 1])
        if cm.get_rank():
            return cm.recv(0, group=group)
        pending = cm.recv(1, async_op=True)
        with pytest.raises(cm.CollectiveTimeout):
            cm.barrier(timeout=0.2)
        assert "failed earlier" in str(pending.exception(5))
        with pytest.raises(cm.CollectiveTimeout, match="failed earlier"):
            cm.send(1, 1)
        return cm.send("alive", 1, group=group)

    assert pair.run(check) == [None, "alive"]


@not_on_xla
def test_finalize_ends_pending_calls_and_leaves_nothing(pair):
    def check():
        def held():
            cm.finalize()
            gc.collect()
            time.sleep(0.1)  # gloo closes its sockets on its own thread.
            return psutil.Process().num_fds(), sorted(thread.name for thread in threading.enumerate())

        def use():
            cm.initialize(BACKEND)
            peer, value = 1 - cm.get_rank(), torch.ones(300_000)
            sent, reference = cm.send(value, peer, async_op=True), weakref.ref(received := cm.recv(peer))
            del received
            assert sent.result() is None and reference() is None
            pending = [cm.recv(peer, async_op=True), cm.send(value, peer, tag="unread", async_op=True)]
            cm.barrier()
            return pending

        before = held()
        pending = use()
        assert held() == before
        assert [type(future.exception(0)) for future in pending] == [cm.PeerError] * 2

    pair.run(check)
