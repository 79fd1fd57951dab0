"""How NCCL's communicators are made."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import gpu_ranks, needs_gpu

import compmodel as cm
from compmodel.backends.native import NcclModel


@pytest.mark.skipif(not hasattr(dist, "BackendBase") or not dist.is_nccl_available(), reason="needs torch 2.16's NCCL")
@pytest.mark.parametrize("trio", ["shm"], indirect=True)
def test_only_the_two_ranks_of_a_message_connect_and_each_on_its_own_gpu(trio):
    """gloo stands in for NCCL, since its constructor too waits for all members. That proves nothing of NCCL itself."""

    def check():
        rank, devices, real = cm.get_rank(), [], dist.ProcessGroupNCCL

        def ProcessGroupNCCL2(store, position, size, options, device):
            devices.append((device, options.global_ranks_in_group))
            return dist.ProcessGroupGloo(store, position, size)

        ProcessGroupNCCL2.Options = real.Options
        store = dist.PrefixStore("stand-in", dist.group.WORLD.get_group_store())
        model = NcclModel(cm.Launch("a store", cm.Topology(rank, 3, rank), (), store=store), 30)
        tensor, own = torch.full((2,), rank), torch.device("cuda", 5 - rank)
        with (
            mock.patch.object(dist, "ProcessGroupNCCL", ProcessGroupNCCL2),
            mock.patch.object(NcclModel, "device", own),
            mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
            mock.patch.object(torch.Tensor, "is_cuda", True),
        ):
            if rank:
                (model.send if rank == 2 else model.recv)(tensor, 3 - rank)
            model.all_reduce(tensor, "sum")
        cm.barrier()
        model.close(False)
        assert devices == [(own, [1, 2])] * bool(rank) + [(own, [0, 1, 2])]
        return tensor.tolist()

    assert trio.run(check) == [[4, 4]] * 3


@pytest.mark.cuda
@needs_gpu
def test_a_first_message_among_three_ranks_on_gpus_in_reverse_order(rank_pools):
    def check():
        rank = cm.get_rank()
        torch.cuda.set_device((2 - rank) % torch.cuda.device_count())
        tensor = torch.full((100_000,), float(rank), device=cm.device())
        if rank:
            tensor = cm.send(tensor, 1) or tensor if rank == 2 else cm.recv(2)
        return cm.all_reduce(tensor).unique().item()

    assert gpu_ranks(rank_pools, 3, "nccl").run(check) == [4] * 3
