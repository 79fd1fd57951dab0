"""Many mixed calls and many restarts leave memory, descriptors and threads flat. `make soak` runs the full length."""

import contextlib
import gc
import os
import random

import psutil
import pytest
import torch

import compmodel as cm

pytestmark = pytest.mark.slow


IS_FULL = os.environ.get("COMPMODEL_SOAK") == "full"
CALLS = {True: 1_000_000, False: 50_000} if IS_FULL else {True: 5000, False: 600}
RESTARTS = 200 if IS_FULL else 20


def resources():
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, process.num_fds(), process.num_threads(), len(process.memory_maps())


def assert_flat(before, after):
    print(f"rank {cm.get_rank()}: (bytes, descriptors, threads, mappings) went from {before} to {after}")
    assert after[0] < before[0] + 24 * 2**20
    # gloo may be a moment late in closing a socket. A leak would be at least one for each restart.
    assert all(now <= then + 2 for now, then in zip(after[1:], before[1:], strict=True))


def pass_round(step, length):
    rank, size = cm.get_rank(), cm.get_world_size()
    taken = cm.recv((rank - step) % size, tag="ring", async_op=True)
    sent = cm.send(torch.full((length,), rank), (rank + step) % size, tag="ring", async_op=True)
    assert (taken.result(60)[-1], sent.result(60)) == ((rank - step) % size, None)


def one_call(rng, odd_ranks, torchs):
    rank, size = cm.get_rank(), cm.get_world_size()
    kind, root, number = rng.randrange(12), rng.randrange(size), rng.randrange(1000)
    length = rng.randrange(200_000 if rng.random() < 0.005 else 50) + 1
    if kind == 0:
        assert cm.broadcast(str(rank) * length, root) == str(root) * length
    elif kind == 1:
        assert cm.all_gather({"n": number + rank}) == [{"n": number + other} for other in range(size)]
    elif kind == 2:
        assert cm.all_reduce(torch.full((length,), number + rank))[-1] == size * number + sum(range(size))
    elif kind == 3:
        assert cm.all_to_all([(rank, to) for to in range(size)]) == [(by, rank) for by in range(size)]
    elif kind == 4:
        assert cm.scatter([torch.full((length,), to) for to in range(size)], root)[-1] == rank
    elif kind == 5:
        assert cm.all_gather_cat([rank] * (rank % 2), async_op=True).result() == list(odd_ranks.ranks)
    elif kind == 6 and odd_ranks.is_member:
        assert cm.all_reduce(number + rank, "max", group=odd_ranks) == number + odd_ranks.ranks[-1]
    elif kind == 7 and rank in (root, (root + 1) % size):
        assert (cm.send(number, (root + 1) % size) if rank == root else cm.recv(root)) == (
            None if rank == root else number
        )
    elif kind == 8 and number < 20:
        with contextlib.suppress(cm.MismatchError):
            cm.barrier(tag=int(rank == root))
            raise AssertionError("the ranks disagreed, and nothing was raised")
    elif kind == 8 and number < 40:
        assert cm.all_reduce(rank, group=cm.new_group(range(size))) == sum(range(size))
    elif kind == 8 and number < 60:
        assert cm.map(abs, range(-9, 0)) == list(range(9, 0, -1))
    elif kind == 8 and number < 65:
        assert len(cm.stats().delay_by_rank) == size
    elif kind == 10:
        pass_round(number % (size - 1) + 1, length)
    elif kind == 11:
        torch.distributed.all_reduce(total := torch.full((length,), rank), group=torchs, async_op=True).wait()
        assert total[-1] == sum(range(size))
    else:
        assert kind in (6, 7) or cm.reduce(1, dst=root) == (size if rank == root else None)


def soak(calls):
    rng, odd_ranks = random.Random(0), cm.new_group(range(1, cm.get_world_size(), 2))
    torchs = torch.distributed.new_group(backend="compmodel")
    cm.map(abs, range(9))  # Every pair of ranks meets, and each has had a large async message.
    for step in range(1, cm.get_world_size()):
        pass_round(step, 200_000)
    for _ in range(max(calls // 10, 400)):  # Caches fill.
        one_call(rng, odd_ranks, torchs)
    before = resources()
    for _ in range(calls):
        one_call(rng, odd_ranks, torchs)
    assert_flat(before, resources())


def restart(times):
    def once():
        cm.initialize("gloo")
        group = cm.new_group([0, 1])
        assert cm.all_reduce(1, async_op=True).result() == cm.get_world_size()
        if group.is_member:
            cm.send(1, 1, group=group) if cm.get_rank() == 0 else cm.recv(0, group=group)
        cm.barrier()
        cm.finalize()

    once()
    once()
    before = resources()
    for _ in range(times):
        once()
    assert_flat(before, resources())


@pytest.mark.parametrize("job", ["4-shm", "4-backend", "4-abaa"], indirect=True)
def test_resources_stay_flat(job):
    job.run(soak, CALLS[job.run(cm.get_transport)[0].startswith("shared memory")], timeout=3000)
    job.run(restart, RESTARTS, timeout=600)
