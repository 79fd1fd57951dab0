"""Tensors that a backend carries on their own device."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch
from exact import assert_exact
from support import gpu_ranks, needs_gpu

import compmodel as cm
from compmodel import limits
from compmodel.backends.native import GlooModel, nccl
from compmodel.testing import check_backend
from compmodel.wire.buffers import streams
from compmodel.wire.buffers.staging import Batch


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
    on_host = cm.all_gather({"rows": value(rank)["grid"][: 9 * rank]}, device="cpu")[last]["rows"]
    assert_exact(on_host, value(last, "cpu")["grid"][: 9 * last])
    assert cm.all_reduce(torch.ones(20000, dtype=torch.int32).to(device).view(torch.uint32)).cpu()[0] == size
    weight = torch.ones(20000, device=device, requires_grad=True)
    torch.stack(cm.all_gather(weight.exp())).sum().backward()
    torch.testing.assert_close(weight.grad, size * weight.detach().exp())
    if rank == 0 and last:
        check(cm.recv(last), value(last, "cpu"))
    elif last == rank != 0:
        cm.send(value(rank), 0)


def direct_model():
    class Direct(GlooModel):
        def all_reduce(self, tensor, op):
            if op == "max":
                return super().all_reduce(tensor, op)
            self._links.mesh.group.allreduce([tensor]).wait()

        def send(self, tensor, dst):
            """Only a device's tensors come from the program's own thread, and they have a channel of their own."""
            is_direct = threading.current_thread() is threading.main_thread()
            return self._links.mesh.group.send([tensor], dst, 99).wait() if is_direct else super().send(tensor, dst)

        def recv(self, tensor, src):
            is_direct = threading.current_thread() is threading.main_thread()
            return self._links.mesh.group.recv([tensor], src, 99).wait() if is_direct else super().recv(tensor, src)

        @property
        def direct_device(self):
            assert self.topology.local_rank is not None  # NCCL's is chosen by it.
            return torch.device("cpu")

    return Direct


@pytest.mark.parametrize("job", ["2-shm", "3-shm-tiny", "3-backend"], indirect=True)
def test_the_device_path_with_the_host_as_its_device(job):
    """NCCL's route through the core, over gloo. It proves nothing of NCCL itself."""

    def check():
        cm.register_backend("direct", direct_model())
        cm.finalize()
        cm.initialize("direct")
        path = cm.runtime.session.joined().world.comm.transport.device
        with (
            mock.patch.object(limits, "INLINE_BYTES", 0),
            mock.patch.object(path, "link", wraps=path.link) as primitives,
        ):
            use_every_call(torch.device("cpu"))
            used = {call.args[1].__name__ for call in primitives.block.call_args_list} - {"<lambda>"}
            primitives.reset_mock()
            cm.all_gather(torch.ones(9), async_op=True).result() if cm.get_rank() else cm.all_gather(torch.ones(9))
            assert not primitives.block.called
        return used

    assert job.run(check)[0] == {"all_gather", "all_reduce", "all_to_all", "broadcast"}


def test_a_backend_may_copy_a_ranks_own_part_onto_itself():
    """NCCL's all_gather does, and autograd must not take that for a change."""
    saved = torch.ones(4, requires_grad=True).exp()
    span = streams.span_of(saved, saved.device)
    span.copy_(span.clone())
    saved.sum().backward()
    assert saved._version == 0


class Elsewhere(torch.Tensor):
    """Passes for a tensor on a device with memory of its own."""

    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize("step", [7, 64, 10_000])
@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])])
def test_a_devices_small_tensors_cross_to_the_host_together(device, step):
    def placed(tensor):
        return tensor.as_subclass(Elsewhere) if device == "stand-in" else tensor.cuda()

    def buffers(fill):
        small = [fill(torch.arange(n + 1).to(dtype)) for n in range(9) for dtype in (torch.bfloat16, torch.complex64)]
        with torch.inference_mode():
            inference = placed(fill(torch.arange(3)))
        odd = [placed(fill(torch.arange(8.0)))[::2], placed(fill(torch.arange(99))), fill(torch.arange(4))]
        return [*map(placed, small), inference, placed(fill(torch.tensor(True))), *odd, placed(fill(torch.ones(2)))]

    sent, received = buffers(torch.clone), buffers(torch.zeros_like)
    source, sink, left = streams.Stream(sent), streams.Stream(received, writing=True), sum(t.nbytes for t in sent)
    with (
        mock.patch.object(limits, "STAGE_BYTES", 300),
        mock.patch.object(Batch, "on_host", autospec=True, side_effect=Batch.on_host) as crossings,
    ):
        while size := min(step, left):
            streams.unpack(b"".join(source.take(size)), sink.take(size))
            left -= size
        sink.close()
    assert [tensor.tolist() for tensor in received] == [tensor.tolist() for tensor in sent]
    assert crossings.call_count == 2 * 3  # Two for the first twenty tensors, and one for the last.


def test_a_lone_rank_keeps_its_tensors_on_the_device_path(rank_pools):
    def check():
        cm.finalize()
        cm.register_backend("direct", direct_model())
        cm.initialize("direct")
        path = cm.runtime.session.joined().world.comm.transport.device
        with mock.patch.object(path, "all_gather", wraps=path.all_gather) as steps:
            use_every_call(torch.device("cpu"))
        return steps.called

    assert rank_pools(1, "gloo").run(check) == [True]


def test_a_device_may_follow_from_a_local_rank_that_no_launcher_gives(pair, tmp_path):
    def check():
        rank = cm.get_rank()
        cm.finalize()
        cm.register_backend("direct", direct_model())
        cm.initialize("direct", rank=rank, world_size=2, init_method=(tmp_path / "store").as_uri())
        return cm.all_reduce(torch.ones(1)).item()

    assert pair.run(check) == [2, 2]


def test_ranks_that_start_different_backends_are_refused(pair):
    def check():
        rank = cm.get_rank()
        cm.finalize()
        cm.register_backend("direct", direct_model())
        with pytest.raises(cm.SetupError, match=r"(?s)different backends.*rank 0 +GlooModel.*rank 1 +Direct on cpu"):
            cm.initialize(["gloo", "direct"][rank])

    pair.run(check)


@contextlib.contextmanager
def pretended_devices(kind, current):
    """torch's answers on a host with two devices. They test the choice of one, and nothing of the devices."""
    state = {"current": current}
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "is_initialized": lambda: state["current"] is not None,
        "current_device": lambda: state["current"],
        "init": lambda: None,
        "set_device": lambda device: state.update(current=getattr(device, "index", device)),
    }
    with mock.patch.multiple(getattr(torch, kind), **answers):
        yield getattr(torch, kind)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends to have devices")
@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize(("before", "chosen"), [((None, None), (0, 1)), ((0, 0), (0, 1)), ((1, 0), (1, 0))])
@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_each_rank_gets_the_device_that_it_has_selected(pair, kind, before, chosen):
    def check():
        rank = cm.get_rank()
        cm.finalize()
        with pretended_devices(kind, before[rank]) as devices:
            cm.initialize("gloo")
            first = cm.device()
            devices.set_device(1 - first.index)
            return first, cm.device().index

    assert pair.run(check) == [(torch.device(kind, index), 1 - index) for index in chosen]


@pytest.mark.parametrize("pair", ["backend"], indirect=True)
def test_running_out_of_memory_is_not_blamed_on_a_peer(pair):
    def check():
        if cm.get_rank():
            with pytest.raises(cm.PeerError, match="rank 0 gave up: OutOfMemoryError"):
                cm.barrier()
            return
        failing = mock.patch.object(GlooModel, "merge_frame", side_effect=torch.OutOfMemoryError("no room"))
        with failing, pytest.raises(torch.OutOfMemoryError, match="no room"):
            cm.barrier()

    pair.run(check)


def test_a_stuck_communicator_holds_up_neither_the_others_nor_the_exit(monkeypatch):
    """With stand-ins for NCCL's groups."""
    monkeypatch.setattr(nccl, "_TEARDOWN_SECONDS", 0.2)
    never = threading.Event()
    stuck, healthy = mock.Mock(abort=never.wait), mock.Mock()
    ending = nccl.Teardown()
    ending.has_failed = True
    ending.add(stuck)
    ending.add(healthy)
    ending.finish(with_default_group=False)
    never.set()
    assert (healthy.abort.call_count, healthy.shutdown.call_count) == (1, 0)


@pytest.mark.cuda
@needs_gpu
def test_cuda_tensors_on_gloo_where_ranks_may_share_a_gpu(trio):
    trio.run(lambda: use_every_call(cm.device()))


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_nccl(rank_pools, size, shared_memory):
    def check():
        own = cm.get_rank() % torch.cuda.device_count()
        assert cm.device() == torch.device("cuda", own)
        use_every_call(cm.device())
        contexts = [gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)]
        assert contexts == [own]
        tensor = torch.ones(100000, device=cm.device())
        torch.cuda.set_sync_debug_mode("error")
        cm.all_gather({"host": 1, "device": tensor})
        cm.all_reduce(tensor)
        torch.cuda.set_sync_debug_mode("default")

    gpu_ranks(rank_pools, size, "nccl", shared_memory).run(check)


@pytest.mark.cuda
@needs_gpu
def test_nccls_primitives_on_one_gpu(rank_pools):
    """A lone rank's collectives never reach the backend, so these are called directly."""

    def check():
        model = cm.runtime.session.joined().model
        data = torch.arange(8, dtype=torch.uint8, device=cm.device())
        copy = torch.zeros_like(data)
        model.broadcast(data, 0)()
        model.all_gather([data])()
        model.all_reduce(data.view(torch.int32), "sum")
        model.all_to_all([copy], [data], len(data))()
        assert copy.tolist() == list(range(8))
        cm.finalize()

    ranks = rank_pools(1, "nccl")
    ranks.restart()
    ranks.run(check)


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_torchs_sync_bn_beside_a_parameter_that_one_rank_leaves_out(rank_pools, backend):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Linear(4, 600), torch.nn.BatchNorm1d(600))
            self.head = torch.nn.Linear(600, 600)

        def forward(self, batch):
            return self.head(self.body(batch)) if cm.get_rank() else self.body(batch)

    def check():
        model = cm.auto_model(Model(), sync_bn=True, bucket_cap_mb=1)
        for _ in range(3):
            model(torch.randn(5, 4, device=cm.device())).square().sum().backward()
        cm.assert_same([parameter.grad for parameter in model.parameters()])

    gpu_ranks(rank_pools, 2, backend).run(check)


@pytest.mark.cuda
@needs_gpu
def test_nccl_conforms(rank_pools):
    gpu_ranks(rank_pools, 2, "nccl").run(check_backend, "nccl")


@pytest.mark.cuda
@needs_gpu
def test_messages_of_cuda_tensors(rank_pools):
    def check():
        rank = cm.get_rank()

        def value(owner, length):
            return {"data": torch.arange(length, device=cm.device()) + owner, "view": torch.ones(9, 9).cuda()[::2]}

        for length in (3, 5_000_000):
            sent = cm.send(value(rank, length), 1 - rank, async_op=True)
            torch.testing.assert_close(cm.recv_any(), (1 - rank, value(1 - rank, length)))
            received = cm.recv(0, async_op=True).result() if rank else cm.send(value(0, length), 1)
            torch.testing.assert_close(received, value(0, length) if rank else sent.result())

    gpu_ranks(rank_pools, 2, "nccl").run(check)


@pytest.mark.cuda
@needs_gpu
def test_an_async_call_that_one_rank_awaits_is_not_queued_behind_nccl(rank_pools):
    def check():
        value, other = (torch.ones(100_000, device=cm.device()) for _ in range(2))
        torch.distributed.all_reduce(other)
        torch.cuda.synchronize()
        time.sleep(0.5 * cm.get_rank())  # So that rank 0 has queued NCCL's work before its second async call starts.
        blocker, future = cm.barrier(async_op=True), cm.all_reduce(value, async_op=True)
        if cm.get_rank():
            future.result()
        torch.distributed.all_reduce(other)
        return blocker.result(), future.result().sum().item(), other[0].item()

    assert gpu_ranks(rank_pools, 2, "nccl").run(check, timeout=30) == [(None, 200_000, 4)] * 2
