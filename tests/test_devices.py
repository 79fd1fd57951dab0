"""Tensors that a backend carries on their own device."""

from unittest import mock

import pytest
import torch
from exact import assert_exact

import compmodel as cm
from compmodel import limits
from compmodel.testing import check_backend
from compmodel.wire import streams


def use_every_call(device):
    """Every way of moving a tensor of `device`, beside data on the host."""
    rank, size, last = cm.get_rank(), cm.get_world_size(), cm.get_world_size() - 1

    def value(owner, device=device):
        grid = torch.arange(6000.0).reshape(60, 100).to(device) + owner
        return {"grid": grid, "view": grid[::2, 1:], "half": grid[0].half(), "flag": grid[0, 0] > 0, "number": owner}

    def check(got, expected):
        assert {leaf.device for leaf in got.values() if isinstance(leaf, torch.Tensor)} == {device}
        assert_exact(
            {key: leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf for key, leaf in got.items()}, expected
        )

    check(cm.broadcast(value(rank), last), value(last, "cpu"))
    check(cm.broadcast(value(rank), last, inplace=True), value(last, "cpu"))
    check(cm.all_gather(value(rank))[last], value(last, "cpu"))
    check(cm.all_to_all([value(rank + to) for to in range(size)])[last], value(last + rank, "cpu"))
    check(cm.scatter([value(to) for to in range(size)]), value(rank, "cpu"))
    check(cm.all_reduce(value(rank), "max"), value(last, "cpu"))
    check(cm.all_reduce(value(rank), "max", async_op=True).result(), value(last, "cpu"))
    assert_exact(cm.all_reduce(value(2 * rank)["view"], "mean", inplace=True).cpu(), value(last, "cpu")["view"])
    if rank == 0 and last:
        check(cm.recv(last), value(last, "cpu"))
    elif last == rank != 0:
        cm.send(value(rank), 0)


@pytest.mark.parametrize("job", ["2-shm", "3-shm-tiny", "3-backend"], indirect=True)
def test_the_device_lane_with_the_host_as_its_device(job):
    """NCCL's route through the core, over gloo. It proves nothing of NCCL itself."""

    def check():
        from compmodel.backends.native import GlooModel

        class Direct(GlooModel):
            direct_device = torch.device("cpu")

        spans = streams._spans

        def as_on_a_device(buffers, device, *rest):
            """Only host tensors are taken as memoryviews."""
            for span in spans(buffers, device, *rest):
                yield (
                    torch.frombuffer(span, dtype=torch.uint8)
                    if device and span.__class__ is memoryview and span
                    else span
                )

        cm.register_backend("direct", Direct)
        cm.finalize()
        cm.initialize("direct")
        lane = cm.runtime.session.joined().world._channels[None].transport.device_lane
        with (
            mock.patch.object(limits, "INLINE_BYTES", 0),
            mock.patch.object(streams, "_spans", as_on_a_device),
            mock.patch.object(lane, "_watched", wraps=lane._watched) as primitives,
        ):
            use_every_call(torch.device("cpu"))
            used = {call.args[0].__name__ for call in primitives.call_args_list}
            primitives.reset_mock()
            cm.all_gather(torch.ones(9), async_op=True).result() if cm.get_rank() else cm.all_gather(torch.ones(9))
            assert not primitives.called
        return used

    assert job.run(check)[0] == {"all_gather", "all_reduce", "all_to_all", "broadcast"}


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA devices")


@pytest.mark.cuda
@needs_gpus(1)
def test_cuda_tensors_on_gloo_where_ranks_may_share_a_gpu(trio):
    trio.run(lambda: use_every_call(cm.device()))


@pytest.mark.cuda
@pytest.mark.parametrize("size", [pytest.param(1, marks=needs_gpus(1)), pytest.param(2, marks=needs_gpus(2))])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_nccl(rank_pools, size, shared_memory):
    def check():
        assert cm.device() == torch.device("cuda", cm.get_rank())
        use_every_call(cm.device())
        contexts = [gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)]
        assert contexts == [cm.get_rank()]
        tensor = torch.ones(100000, device=cm.device())
        torch.cuda.set_sync_debug_mode("error")
        cm.all_gather({"host": 1, "device": tensor})
        cm.all_reduce(tensor)
        torch.cuda.set_sync_debug_mode("default")

    ranks = rank_pools(size, "nccl")
    ranks.restart(shared_memory)
    ranks.run(check)


@pytest.mark.cuda
@needs_gpus(2)
def test_nccl_conforms():
    check_backend("nccl", 2)
