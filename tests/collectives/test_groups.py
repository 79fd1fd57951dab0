"""Subgroups, and async calls."""

import threading
from concurrent.futures import Future

import pytest
import torch
from exact import assert_exact

import compmodel as cm


def test_overlapping_groups_and_one_without_rank_0(trio):
    def check():
        rank = cm.get_rank()
        low, high, single = cm.new_group([0, 1]), cm.new_group([2, 1]), cm.new_group([2])
        assert cm.new_group(range(1, 3)) is high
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
