"""Libraries that ask torch see the job, however it was joined."""

import concurrent.futures
import logging.handlers
import socket
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import BACKEND, mpiexec, run, torchrun, write_script

import compmodel as cm
from compmodel.runtime import default_group, session

pytestmark = pytest.mark.skipif(BACKEND == "xla", reason="XLA's replicas share a process")
on_one_host = pytest.mark.parametrize("pair", ["shm"], indirect=True)


@pytest.mark.every_backend
@on_one_host
def test_a_lazy_join_makes_one_that_gives_way_to_the_programs_own(pair, tmp_path):
    def total():
        dist.all_reduce(tensor := torch.ones(1))
        return tensor.item()

    def check():
        from torch.distributed import init_process_group

        cm.finalize()
        assert not dist.is_initialized()
        rank = cm.all_gather(cm.get_rank())[dist.get_rank()]
        assert (rank, total(), offered := dist.group.WORLD) == (cm.get_rank(), 2, offered)
        cm.barrier()
        init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=rank, world_size=2)
        assert (total(), cm.all_reduce(1), dist.group.WORLD is offered) == (2, 2, False)
        with pytest.raises(ValueError, match="twice"):
            init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        cm.finalize()
        assert total() == 2
        dist.destroy_process_group()

    pair.run(check)


@on_one_host
def test_one_that_a_model_uses_does_not_give_way(pair):
    def check():
        cm.finalize()
        model = cm.auto_model(torch.nn.Linear(2, 2))
        with pytest.raises(ValueError, match="twice"):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model(torch.ones(2)).sum().backward()

    pair.run(check)


@pytest.mark.mpi
@on_one_host
def test_if_one_rank_cannot_reach_the_store_all_go_on_and_it_is_said_once(pair):
    def check():
        cm.finalize()
        logging.getLogger("compmodel").addHandler(handler := logging.handlers.BufferingHandler(9))
        with mock.patch.object(socket, "create_connection", side_effect=ConnectionRefusedError("refused")):
            assert cm.all_reduce(1) == 2
        logging.getLogger("compmodel").removeHandler(handler)
        assert not dist.is_initialized()
        assert "on rank 1, refused" in default_group.obstacle()
        return len(handler.buffer)

    assert pair.run(check) == [1, 0]


LIBRARIES = """
    import sys, torch, torchmetrics, compmodel as cm

    cm.barrier()
    (mean := torchmetrics.MeanMetric()).update(float(cm.get_rank()))
    from accelerate import Accelerator
    from lightning_fabric import Fabric

    gathered = Accelerator(cpu=True).gather(torch.tensor([cm.get_rank()])).tolist()
    (fabric := Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    print(cm.backend(), mean.compute().item(), gathered, fabric.all_reduce(torch.ones(1), reduce_op="sum").item())
"""


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "backend"), [(torchrun(2), "gloo"), (mpiexec(2), "mpi")], ids=["gloo", "mpi"])
def test_torchmetrics_accelerate_and_lightning_after_a_lazy_join(tmp_path, launcher, backend):
    assert run([*launcher, write_script(tmp_path, LIBRARIES)]).count(f"{backend} 0.5 [0, 1] 2.0") == 2


def test_ranks_that_are_tasks_of_a_thread_pool_end_with_their_tasks():
    cells, turn = {}, threading.Barrier(2, timeout=60)

    class Threads(cm.ComputationModel):
        ranks_are_threads = True

        def all_reduce(self, tensor, op):
            cells[self.topology.rank] = tensor.clone()
            turn.wait()
            torch.maximum(cells[0], cells[1], out=tensor)
            turn.wait()

    def rank_main(rank):
        cm.initialize("pool threads", rank=rank, world_size=2)
        return cm.all_gather(rank), session.current.session.world

    cm.finalize()
    with mock.patch.dict(cm.runtime.registry._registered), concurrent.futures.ThreadPoolExecutor(2) as pool:
        cm.register_backend("pool threads", Threads)
        outcomes = [outcome for _ in range(2) for outcome in list(pool.map(rank_main, range(2)))]
    assert [(ranks, world.is_closed) for ranks, world in outcomes] == [([0, 1], True)] * 4
