"""Subgroups, and async calls."""

import contextlib
import gc
import os
import resource
import threading
import time
import weakref
from concurrent.futures import Future

import psutil
import pytest
import torch
from exact import assert_exact
from support import BACKEND

import compmodel as cm


def on_backends_with_groups(test):
    return pytest.mark.every_backend(pytest.mark.skipif(BACKEND == "xla", reason="XLA has no groups")(test))


def test_overlapping_groups_and_one_without_rank_0(trio):
    def check():
        rank = cm.get_rank()
        low, high, single = cm.new_group([0, 1]), cm.new_group([2, 1]), cm.new_group([2])
        assert cm.new_group(range(1, 3)).ranks == high.ranks
        for group in (low, high, single):
            if not group.is_member:
                with pytest.raises(ValueError, match=f"rank {rank}, at test_groups.py.* not a member"):
                    cm.barrier(group=group)
                continue
            first, last = group.ranks[0], group.ranks[-1]
            assert cm.broadcast(rank, group=group) == first
            assert cm.broadcast(rank, last, group=group) == last
            assert cm.gather(rank, group=group) == (list(group.ranks) if rank == first else None)
            assert cm.scatter(group.ranks, group=group) == rank
            assert cm.all_reduce(torch.full((50000,), rank), group=group)[-1] == sum(group.ranks)
        if rank:
            with pytest.raises(ValueError, match="src=0 is not in this group.*ranks 1-2"):
                cm.broadcast(1, 0, group=high)
            with pytest.raises(cm.MismatchError, match=r"(?s)rank 1 +lacks this key.*rank 2 +has"):
                cm.all_reduce({"a": 1} if rank == 2 else {}, group=high)
            assert (cm.send("hi", 2, group=high) if rank == 1 else cm.recv(1, group=high)) == [None, "hi"][rank - 1]
        return cm.all_reduce(rank)

    assert trio.run(check) == [3] * 3


def test_bad_groups(trio):
    def check():
        for ranks in ([], [0, 0], [3], ["a"], 2):
            with pytest.raises(ValueError, match="different integers among ranks 0-2"):
                cm.new_group(ranks)
        with pytest.raises(cm.MismatchError, match=r"new_group\(ranks=\(1,\)\)"):
            cm.new_group([cm.get_rank()])
        with pytest.raises(ValueError, match="cm.new_group"):
            cm.barrier(group=[0, 1])
        for peer in (cm.get_rank(), 7, None):
            with pytest.raises(ValueError, match=f"dst={peer}"):
                cm.send(1, peer)
        group = cm.new_group([0, 1, 2])
        cm.finalize()
        with pytest.raises(cm.UsageError, match="ended with cm.finalize"):
            cm.barrier(group=group)

    trio.run(check)


def test_two_threads_may_each_use_a_group(trio):
    def check():
        groups = [group for group in (cm.new_group([0, 1]), cm.new_group([1, 2])) if group.is_member]
        sums = {}

        def work(group):
            sums[group.ranks] = {cm.all_reduce(cm.get_rank(), group=group) for _ in range(100)}

        threads = [threading.Thread(target=work, args=(group,)) for group in groups]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        return sums

    assert trio.run(check)[1] == {(0, 1): {1}, (1, 2): {3}}


def test_async_calls_run_in_order_and_a_plain_call_queues_behind_them(job):
    def check():
        rank, size = cm.get_rank(), cm.get_world_size()
        value, kept = {"t": torch.ones(20000), "l": [rank]}, torch.ones(3)
        futures = [
            cm.broadcast(value, async_op=True),
            cm.all_reduce(value, async_op=True),
            cm.all_gather_cat(value, async_op=True),
            cm.gather(rank, async_op=True),
            cm.reduce(1, async_op=True),
            cm.scatter(list(range(size)), async_op=True),
            cm.assert_same(1, async_op=True),
            cm.barrier(async_op=True),
            cm.all_reduce(kept, inplace=True, async_op=True),
        ]
        value["t"].zero_()
        value["l"].clear()
        assert all(isinstance(future, Future) and not future.cancel() for future in futures)
        assert cm.all_reduce(1) == size
        ranks = list(range(size))
        expected = [
            {"t": torch.ones(20000), "l": [0]},
            {"t": torch.full((20000,), float(size)), "l": [sum(ranks)]},
            {"t": torch.ones(20000 * size), "l": ranks},
            *((None, None) if rank else (ranks, size)),
            *(rank, None, None, torch.full((3,), float(size))),
        ]
        assert_exact([future.result() for future in futures], expected)
        assert futures[-1].result() is kept

    job.run(check)


def test_an_async_call_returns_before_its_peers_arrive_and_reports_its_own_line(pair, tmp_path):
    def check():
        if cm.get_rank():
            while not (tmp_path / "returned").exists():
                pass
            with pytest.raises(cm.MismatchError):
                cm.all_reduce(1)
            return cm.all_reduce(1)
        future, later = cm.barrier(async_op=True), cm.all_reduce(1, async_op=True)
        assert not future.done()
        (tmp_path / "returned").touch()
        with pytest.raises(cm.MismatchError, match=r"rank 0 +barrier\(\) +test_groups.py:\d+ in check"):
            future.result()
        return later.result()

    assert pair.run(check) == [2, 2]


@on_backends_with_groups
def test_groups_of_the_same_ranks_are_independent(pair):
    def check():
        groups, sums = [cm.new_group([0, 1]), cm.new_group([0, 1]), None], {}

        def work(number):
            value = torch.full((30_000,), 10**number)
            sums[number] = {cm.all_reduce(value, group=groups[number])[-1].item() for _ in range(20)}

        threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
        [thread.start() for thread in threads[:: 1 if cm.get_rank() else -1]]
        [thread.join() for thread in threads]
        return sums

    assert pair.run(check) == [{0: {2}, 1: {20}, 2: {200}}] * 2


def held():
    process = psutil.Process()
    # The watchdog opens files of /proc for a moment, and on a busy host it may be caught with one.
    files = min(time.sleep(0.03) or process.num_fds() for _ in range(5))
    return files, process.num_threads(), sum("compmodel" in m.path for m in process.memory_maps(False))


@on_backends_with_groups
def test_a_group_holds_nothing_before_its_first_call_or_after_its_last(pair):
    def use(group):
        assert cm.all_reduce(1, group=group, async_op=True).result() == 2
        cm.send(1, 1, group=group) if cm.get_rank() == 0 else cm.recv(0, group=group)

    def growth_since(before):
        time.sleep(0.3)
        # The job starts a helper thread or two at its first long wait. A leak below would be five at least.
        return [max(now - then - spare, 0) for now, then, spare in zip(held(), before, (0, 2, 0), strict=True)]

    def check():
        cm.new_group([0])  # Horovod keeps one process set for each set of ranks that it has seen.
        use(cm.new_group([0, 1]))
        gc.collect()
        gc.disable()
        before = held()
        unused = [cm.new_group([0, 1]) for _ in range(100)]
        assert growth_since(before) == [0, 0, 0]
        for _ in range(5):
            use(cm.new_group([0, 1]))
            with cm.new_group([0, 1]) as scoped:
                use(scoped)
            use(closed := unused.pop())
            closed.close()
            closed.close()
        gc.enable()
        cm.new_group([0])
        assert growth_since(before) == [0, 0, 0]
        with pytest.raises(cm.UsageError, match=r"close\(\)"):
            cm.barrier(group=scoped)

    pair.run(check)


@pytest.mark.mpi
@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_dropped_groups_give_mpi_its_communicators_back(pair):
    """MPICH has about 2,000."""
    assert pair.run(lambda: [cm.new_group([0, 1]).size for _ in range(2500)][-1]) == [2, 2]


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_groups_leave_nothing_in_the_store(pair):
    def check():
        store, counts = cm.runtime.session.joined().model._store, []
        for _ in range(20):
            cm.barrier(group=cm.new_group([0, 1]))
            cm.barrier()
            counts.append(store.num_keys())
            cm.barrier()
        return counts[-1] - counts[4]

    assert max(pair.run(check)) <= 0


def test_closing_waits_for_the_groups_async_calls(pair):
    def check():
        with cm.new_group([0, 1]) as group:
            time.sleep(0.3 * cm.get_rank())
            future = cm.all_reduce(1, group=group, async_op=True)
        return future.result(0)

    assert pair.run(check) == [2, 2]


@on_backends_with_groups
@pytest.mark.parametrize("is_used", [False, True])
def test_a_call_on_a_group_that_a_member_has_closed_names_it_and_spares_the_rest(trio, is_used):
    def check():
        group, other = cm.new_group([1, 2]), cm.new_group([1, 2])
        if is_used and group.is_member:
            cm.barrier(group=group)
        if cm.get_rank() == 1:
            with pytest.raises(cm.PeerError, match="rank 2 had already finished") as caught:
                cm.barrier(group=group)
            assert caught.value.ranks == (2,)
        group.close()
        return cm.all_reduce(other.is_member and cm.all_reduce(1, group=other))

    assert trio.run(check, timeout=30) == [4] * 3


def test_a_timeout_ends_only_its_own_group(trio):
    def check():
        group, other = cm.new_group([0, 1, 2]), cm.new_group([0, 2])
        if cm.get_rank() != 1:
            with pytest.raises(cm.CollectiveTimeout) as caught:
                cm.barrier(group=group, timeout=0.5)
            assert caught.value.ranks == (1,)
        assert cm.all_reduce(1) == 3
        if cm.get_rank() != 1:
            with pytest.raises(cm.CollectiveTimeout):
                cm.barrier(timeout=0.3)
            with pytest.raises(cm.CollectiveTimeout, match="failed earlier") as caught:
                cm.barrier()
            assert caught.value.ranks == (1,)
            assert cm.all_reduce(torch.ones(50_000), group=other)[0] == 2

    trio.run(check)


def test_a_mismatch_lists_the_ranks_that_differ_from_the_rest(trio):
    def check():
        rank, found = cm.get_rank(), []
        for call in (
            lambda: cm.barrier(tag=int(rank == 1)),
            lambda: cm.all_reduce(torch.ones(1 + (rank == 2))),
            lambda: cm.assert_same(rank),
            lambda: cm.broadcast(1, src=0 if rank else 9),
        ):
            with pytest.raises((cm.MismatchError, ValueError)) as caught:
                call()
            found.append(getattr(caught.value, "ranks", None))
        return found

    assert trio.run(check)[1] == [(1,), (2,), (0, 1, 2), (0,)]


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_a_group_can_be_made_from_a_store_with_no_job(pair, tmp_path):
    def check():
        rank, session = cm.get_rank(), cm.runtime.session
        cm.finalize()
        store = torch.distributed.FileStore(str(tmp_path / "store"), -1)
        with cm.runtime.standalone.group_from_store(store, rank, (4, 7), "gloo", 30) as group:
            assert cm.broadcast(rank, 7, group=group) == 1
        return session.active()

    assert pair.run(check) == [None, None]


def test_an_async_call_copies_no_value_that_it_does_not_send(pair):
    def check():
        rank = cm.get_rank()
        value = threading.Lock() if rank else ["a", "b"]
        return [call(value, async_op=True).result() for call in (cm.broadcast, cm.scatter)]

    assert pair.run(check) == [[["a", "b"], "a"], [["a", "b"], "b"]]


@pytest.mark.parametrize("pair", ["backend"], indirect=True)
def test_a_timeout_is_kept_with_more_than_1024_files_open(pair):
    def check():
        rank, (soft, hard) = cm.get_rank(), resource.getrlimit(resource.RLIMIT_NOFILE)
        cm.finalize()
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
        try:
            cm.initialize("gloo")
            if rank == 0:
                with pytest.raises(cm.CollectiveTimeout, match="rank 1 did not arrive"):
                    cm.barrier(timeout=0.5)
        finally:
            [os.close(file) for file in files]

    pair.run(check)


def test_groups_that_time_out_and_are_closed_hold_nothing(pair):
    def check():
        groups, values = [], []
        cm.barrier(group=cm.new_group([0, 1]))
        before = held()[0]
        for _ in range(10):
            groups.append(group := cm.new_group([0, 1]))
            cm.barrier(group=group)
            if cm.get_rank() == 0:
                values.append(weakref.ref(value := torch.ones(2_500_000)))
                with contextlib.suppress(cm.CollectiveTimeout):
                    cm.all_reduce(value, group=group, timeout=0.02)
                del value
            cm.barrier()
            group.close()
        gc.collect()
        return held()[0] - before <= 2, [value() for value in values]  # The first wait opens a pipe.

    assert pair.run(check) == [(True, [None] * 10), (True, [])]
