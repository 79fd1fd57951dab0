"""The backend "compmodel", against gloo in the same processes."""

import concurrent.futures
import gc
import subprocess
import sys
import threading
import time
import warnings
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import gpu_ranks, needs_gpu
from training.helpers import mlp, noise

import compmodel as cm

OPS = [getattr(dist.ReduceOp, name) for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")]


def every_call(group, length, async_op, device="cpu"):
    """What each of torch's calls leaves in its tensors."""
    rank, size, last = group.rank(), group.size(), dist.get_process_group_ranks(group)[-1]
    results, options = [], {"group": group, "async_op": async_op}

    def mine(scale=1, dtype=torch.int64):
        return ((torch.arange(length * scale) + 3 * rank) % 7).to(device, dtype)

    def run(function, outputs, *arguments, **more):
        work = function(outputs, *arguments, **options, **more)
        assert work.wait() is not False if async_op else work is None
        results.append(outputs)

    def rooms():
        return [mine() for _ in range(size)]

    for op in OPS:
        run(dist.all_reduce, mine(), op)
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.uint8):
        run(dist.all_reduce, mine(dtype=dtype))
    run(dist.broadcast, mine(), last)
    run(dist.all_gather, rooms(), mine())
    run(dist.all_gather_single, mine(size), mine())
    run(dist.all_gather_single, whole := mine(size), whole[rank * length :][:length])
    run(dist.reduce_scatter_single, mine(), mine(size))
    run(dist.all_to_all_single, mine(size), mine(size) + rank)
    rows = [length * (rank + peer) for peer in range(size)]
    run(
        dist.all_to_all_single,
        torch.zeros(sum(rows), 2).to(device),
        noise(sum(rows), 2, seed=rank).to(device),
        rows,
        rows,
    )
    run(dist.scatter, mine(), [mine() + n for n in range(size)] if rank == size - 1 else None, last)
    run(dist.gather, mine(), gathered := rooms() if rank == size - 1 else None, last)
    run(dist.reduce, reduced := mine(), last)
    results[-1] = gathered, reduced if rank == size - 1 else None
    run(dist.all_reduce_coalesced, [mine(), mine(2)])
    run(dist.all_gather_coalesced, [[mine(), mine(2)] for _ in range(size)], [mine(), mine(2)])
    run(dist.all_reduce, (mine(dtype=torch.float32) - 3).relu().to_sparse())
    return results


@pytest.mark.parametrize("job", ["1-shm", "2-shm", "3-shm-tiny", "3-backend", "3-aba-tiny"], indirect=True)
def test_every_call_gives_what_gloo_gives(job):
    def check():
        warnings.simplefilter("ignore", FutureWarning)
        ours = dist.new_group(backend="compmodel")
        assert dist.get_backend(ours) == dist.get_backend_impl(ours).name() == "compmodel"
        large = 700 if cm.limits.INLINE_BYTES < 100 else 150_000
        for length, async_op in ((1, False), (9, True), (large, False), (large, True)):
            expected = every_call(dist.group.WORLD, length, False)
            torch.testing.assert_close(every_call(ours, length, async_op), expected, rtol=0, atol=0)

    job.run(check)


@pytest.mark.cuda
@needs_gpu
def test_cuda_tensors_go_through_the_host(rank_pools):
    def check():
        ours = dist.new_group(backend="compmodel")
        for length, async_op in ((9, False), (150_000, True)):
            on_host, on_gpu = (every_call(ours, length, async_op, device) for device in ("cpu", "cuda"))
            torch.testing.assert_close(on_gpu, on_host, check_device=False)

    gpu_ranks(rank_pools, 2, "gloo").run(check)


def test_what_gloo_lacks_and_the_short_forms(trio):
    def check():
        group, rank = dist.new_group(backend="compmodel"), cm.get_rank()
        dist.all_reduce(mean := torch.full((2, 4), float(rank))[:, ::2], dist.ReduceOp.AVG, group)
        dist.all_reduce(flags := torch.tensor([rank == 1, False]), group=group)
        dist.reduce_scatter(part := torch.empty(1), list(torch.arange(3.0).split(1)), group=group)
        dist.all_to_all(
            dealt := [torch.empty(rank + 1) for _ in range(3)], [torch.ones(n + 1) for n in range(3)], group
        )
        dist.gather_single(torch.tensor([rank]), gathered := torch.zeros(3, dtype=torch.int64), 1, group)
        assert gathered.tolist() == ([0, 1, 2] if rank == 1 else [0, 0, 0])
        for length in (3, 90_000):
            premul = dist.ReduceOp.PREMUL_SUM(0.5 + rank)
            dist.reduce_scatter_single(share := torch.empty(length // 3), ones := torch.ones(length), premul, group)
            dist.reduce(ones, 0, premul, group)
            assert (share.unique(), ones.unique()) == (4.5, 1 if rank else 4.5)
        group.allreduce(most := torch.tensor(rank), dist.ReduceOp.MAX).wait()
        group.broadcast(first := torch.tensor(rank), 1).wait()
        dist.broadcast(same_elements := torch.full([(), (1,)][rank > 0], rank), 2, group)
        assert (mean.unique(), flags.tolist(), part, most, first, same_elements) == (
            1,
            [True, False],
            3 * rank,
            2,
            1,
            2,
        )
        assert torch.cat(dealt).sum() == 3 * rank + 3
        assert functional.all_gather_tensor(torch.ones(1) * rank, 0, group).tolist() == [0, 1, 2]
        assert functional.reduce_scatter_tensor(torch.ones(3), "sum", 0, group).tolist() == [3]
        assert functional.all_to_all_single(torch.ones(3) * rank, None, None, group).tolist() == [0, 1, 2]
        dist.all_reduce(pending := functional.all_reduce(torch.ones(1), "sum", group), group=group)
        assert pending.item() == 9
        dist.all_gather_object(objects := [None] * 3, {"rank": rank}, group)
        assert objects == [{"rank": n} for n in range(3)]
        saved = torch.ones(2, requires_grad=True).exp()
        dist.broadcast(saved, 0, group)
        saved.sum().backward()  # As on gloo, autograd is not told of the write.

    trio.run(check)


@pytest.mark.parametrize("length", [3, 400_000])
def test_sends_and_receives(trio, length):
    def check():
        group, rank = dist.new_group([1, 2, 0], backend="compmodel"), cm.get_rank()
        taken, strided = torch.zeros(length), torch.zeros(length, 2)[:, 0]
        ring = [
            dist.P2POp(dist.isend, torch.full((length,), float(rank)), (rank + 1) % 3, group),
            dist.P2POp(dist.irecv, taken, (rank - 1) % 3, group),
        ]
        assert all(work.wait() for work in dist.batch_isend_irecv(ring))
        assert taken.unique().tolist() == [(rank - 1) % 3]
        if rank:
            dist.send(torch.full((length, 2), float(rank))[:, 1], 0, group, tag=5)
            return dist.send(torch.ones(length + 1), 0, group) if rank == 1 else None
        assert sorted((dist.recv(strided, None, group, tag=5), strided.mean().item()) for _ in "ab") == [(1, 1), (2, 2)]
        with pytest.raises(cm.MismatchError, match=rf"test_backend.py:\d+.*rank 1 sent {length + 1} elements"):
            dist.recv(taken, 1, group)

    trio.run(check)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda r, g: dist.all_reduce(torch.ones(3 + r), group=g), r"shape \(3,\).*shape \(4,\)"),
        (lambda r, g: dist.broadcast(torch.ones(9999).to([torch.int32, torch.float32][r]), 0, g), "int32.*float32"),
        (lambda r, g: dist.barrier(g) if r else dist.all_reduce(torch.ones(1), group=g), r"all_reduce.*barrier\(\)"),
        (lambda r, g: dist.broadcast(torch.ones(1), r, g, async_op=True).wait(), r"src=0.*src=1"),
        (lambda r, g: dist.all_gather([torch.ones(1 + r)] * 2, torch.ones(1 + r), g), r"\(1,\).*\(2,\)"),
        (lambda r, g: dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 2], [1, 2], g), "sends 2.*expects 1"),
        (lambda r, g: dist.all_reduce(torch.ones(1).to_sparse() if r else torch.ones(1), group=g), "sparse"),
    ],
)
@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_where_gloo_aborts_or_hangs_the_line_is_named_and_the_group_goes_on(pair, call, expected):
    def check():
        group = dist.new_group(backend="compmodel")
        with pytest.raises(cm.MismatchError, match=f"(?s){expected}") as caught:
            call(cm.get_rank(), group)
        assert "test_backend.py" in str(caught.value)
        dist.all_reduce(total := torch.ones(1), group=group)
        return total.item()

    assert pair.run(check) == [2, 2]


def test_work_is_really_async_and_a_callback_may_make_a_call(pair):
    def check():
        group, tensors = dist.new_group(backend="compmodel"), [torch.ones(1) for _ in range(3)]
        if cm.get_rank():
            cm.barrier()

        def again(future):
            return dist.all_reduce(future.value()[0], group=group, async_op=True).get_future().wait()[0] + 1

        work = dist.all_reduce(tensors[0], group=group, async_op=True)
        chained = work.get_future().then(again)
        if cm.get_rank() == 0:
            with pytest.raises(cm.CollectiveTimeout):
                work.wait(timedelta(milliseconds=50))
            assert not (work.is_completed() or chained.done())
            cm.barrier()
        dist.all_reduce(tensors[1], dist.ReduceOp.MAX, group)
        failing = dist.all_reduce(torch.ones(1 + cm.get_rank()), group=group, async_op=True)
        with pytest.raises(RuntimeError, match="MismatchError"):
            failing.get_future().wait()
        assert [each.get_future_result().wait() for each in (work, failing)] == [0, 2]
        return chained.wait().item(), work.result()[0] is tensors[0]

    assert pair.run(check) == [(5, True)] * 2


def test_threads_take_turns(pair):
    def check():
        group = dist.new_group(backend="compmodel")

        def total(_):
            dist.all_reduce(tensor := torch.ones(20_000), group=group)
            return tensor.unique().item()

        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            return set(threads.map(total, range(100)))

    assert pair.run(check) == [{2}, {2}]


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_ranks_that_wait_on_different_groups(pair):
    def check():
        groups = [dist.new_group(backend="compmodel") for _ in range(2)]
        with pytest.raises(cm.DeadlockError, match="all_reduce.*test_backend.py"):
            dist.all_reduce(torch.ones(1), group=groups[cm.get_rank()], async_op=True).wait()

    pair.run(check, timeout=20)


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_a_deadlock_is_found_though_one_rank_still_has_a_group_of_an_earlier_job(pair):
    def check():
        rank, kept = cm.get_rank(), dist.new_group(backend="compmodel")
        with mock.patch.object(type(dist.get_backend_impl(kept)), "shutdown"):
            dist.destroy_process_group(kept)
        if rank:
            kept.abort()
        cm.finalize()
        cm.initialize("gloo")
        with pytest.raises(cm.DeadlockError):
            cm.recv(1 - rank)
        kept.abort()

    pair.run(check, timeout=20)


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_as_the_default_group_with_each_store_and_nothing_is_left(pair, tmp_path):
    def held():
        time.sleep(0.1)
        gc.collect()
        return psutil.Process().num_fds(), threading.active_count()

    def check():
        rank, alone = cm.get_rank(), mlp()
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        client = dist.TCPStore("127.0.0.1", cm.broadcast(server.port))
        cm.finalize()
        counts = []
        for turn, way in enumerate(["file", "store"] * 2):
            store = dist.PrefixStore(str(turn), client) if way == "store" else None
            method = (tmp_path / str(turn)).as_uri() if way == "file" else None
            dist.init_process_group("compmodel", method, rank=rank, world_size=2, store=store)
            model = torch.nn.parallel.DistributedDataParallel(mlp(), find_unused_parameters=bool(turn % 2))
            model(noise(4, 4)[rank::2]).mean().backward()
            gradients = [parameter.grad for parameter in model.parameters()]
            torch.testing.assert_close(gradients, torch.autograd.grad(alone(noise(4, 4)).mean(), alone.parameters()))
            assert cm.all_reduce(1) == 2
            cm.finalize()
            dist.destroy_process_group()
            del model, store
            client.set(f"ended {turn} {rank}", "")
            client.wait([f"ended {turn} {1 - rank}"])
            counts.append(min(held() for _ in range(3)))
        # The first turn loads modules, and some of torch's keep that turn's group as an argument's default.
        assert all(later <= earlier for earlier, later in zip(counts[1], counts[3], strict=True)), counts
        assert not (tmp_path / "2").exists()
        for backend in ("cpu:gloo", None):  # torch's own choices stay as they were.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            assert type(dist.get_backend_impl()) is dist.ProcessGroupGloo
            dist.destroy_process_group()

    pair.run(check)


def test_one_string_is_enough_and_until_then_torch_loads_nothing_of_compmodel():
    program = """if True:
        import sys, torch.distributed as dist
        assert not any(name.startswith("compmodel") for name in sys.modules)
        dist.init_process_group("compmodel", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.get_backend_impl().members.size == 1
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_it_serves_half_of_a_group_and_a_monitored_barrier_names_who_is_late(pair):
    def check():
        dist.Backend.register_backend("plugin", dist.ProcessGroupGloo, devices=["cuda"])
        group = dist.new_group(backend="cpu:compmodel,cuda:plugin")
        assert type(group.get_backend(torch.device("cuda"))) is dist.ProcessGroupGloo
        with pytest.raises(cm.MismatchError):
            dist.all_reduce(torch.ones(1 + cm.get_rank()), group=group)
        dist.monitored_barrier(group)
        if cm.get_rank() == 0:
            with pytest.raises(cm.CollectiveTimeout, match="rank 1"):
                dist.monitored_barrier(group, timedelta(milliseconds=200))
        cm.barrier()

    pair.run(check)


@pytest.mark.parametrize("trio", ["shm"], indirect=True)
def test_ddp_is_finalized_by_hand(trio):
    def check():
        group, alone = dist.new_group(backend="compmodel"), mlp()
        model = torch.nn.parallel.DistributedDataParallel(mlp(), process_group=group)
        model.require_manual_backward_finalization = True
        model(noise(6, 4)[cm.get_rank() :: 3]).mean().backward()
        model.finalize_backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        torch.testing.assert_close(gradients, torch.autograd.grad(alone(noise(6, 4)).mean(), alone.parameters()))

    trio.run(check)


@pytest.mark.parametrize("trio", ["shm"], indirect=True)
def test_a_group_is_split(trio):
    def check():
        parent = dist.new_group(backend="compmodel")
        part = dist.split_group(parent, [[2, 0]], timedelta(seconds=77))
        if cm.get_rank() == 1:
            return part
        dist.all_gather_single(found := torch.zeros(2), torch.tensor([float(cm.get_rank())]), part)
        assert found.tolist() == dist.get_process_group_ranks(part)
        return sorted(found.tolist()), dist.get_backend_impl(part).members.timeout

    assert trio.run(check) == [([0, 2], 77), dist.GroupMember.NON_GROUP_MEMBER, ([0, 2], 77)]
