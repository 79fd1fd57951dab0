"""`group=` as torch's groups and meshes, and DTensors. Four ranks: two replicas of a model that is split in two."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training.helpers import noise, start

import compmodel as cm


@pytest.fixture
def four(rank_pools):
    return start(rank_pools, 4, "shm")


def square_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def network(seed, with_norm=False):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3), (nn.BatchNorm1d if with_norm else nn.LayerNorm)(3)
    ).double()


def split(model, mesh):
    return parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


def whole(tensors):
    return [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.05, foreach=False)


def train(model, optimizer, batches):
    for (batch,) in batches:
        optimizer.zero_grad()
        model(batch).sin().mean().backward()
        optimizer.step()


DATA = torch.utils.data.TensorDataset(noise(24, 4).double())


@pytest.mark.parametrize("through", ["auto_model", "auto_optim"])
def test_replicas_of_a_tensor_parallel_model_train_as_one_process(four, through):
    def check():
        mesh, alone = square_mesh(), network(0)
        model = split(network(mesh["dp"].get_local_rank()), mesh)
        with pytest.raises(ValueError, match=r'DTensor on 2 of the 4 ranks.*group=mesh\["dp"\]'):
            cm.auto_model(model) if through == "auto_model" else cm.auto_optim(adam(model))
        if through == "auto_model":
            optimizer = cm.auto_optim(adam(model := cm.auto_model(model, group=mesh["dp"])))
        else:
            optimizer = cm.auto_optim(adam(model), group=mesh["dp"])
        train(model, optimizer, [*cm.auto_dataloader(DATA, batch_size=24, group=mesh["dp"])] * 3)
        train(alone, adam(alone), [DATA[:]] * 3)
        torch.testing.assert_close(whole(model.parameters()), list(alone.parameters()))
        cm.assert_same(model.state_dict())

    four.run(check)


@pytest.mark.parametrize("kind", ["gloo", "compmodel", "new_group"])
def test_a_model_on_some_ranks_while_the_others_do_nothing(four, kind):
    def check():
        group = cm.new_group([1, 3]) if kind == "new_group" else dist.new_group([1, 3], backend=kind)
        if cm.get_rank() % 2 == 0:
            with pytest.raises(ValueError, match="not a member"):
                cm.all_reduce(1, group=group)
            return
        model, alone = cm.auto_model(network(cm.get_rank(), True), sync_bn=True, group=group), network(1, True)
        train(model, optimizer := adam(model), [*cm.auto_dataloader(DATA, batch_size=24, group=group)] * 3)
        train(alone, adam(alone), [DATA[:]] * 3)
        torch.testing.assert_close(copy.deepcopy(cm.unwrap(model)).state_dict(), alone.state_dict())
        cm.broadcast_optimizer_state(optimizer, 3, group=group)
        assert cm.all_gather_cat(cm.shard([1, 2, 3], group=group), group=group) == [1, 2, 3]
        assert cm.loss_weight(cm.get_rank(), group=group) == cm.get_rank() / 2
        assert cm.map(abs, [-1, -2, -3], group=group) == [1, 2, 3]
        with cm.StopSignal(group=group) as stop:
            stop.request() if cm.get_rank() == 3 else None
            assert stop.agreed()

    four.run(check)


def test_what_is_no_group(four):
    def check():
        with pytest.raises(ValueError, match=r"mesh of 2 dimensions.*mesh\['dp'\]"):
            cm.barrier(group=square_mesh())
        dist.destroy_process_group(group := dist.new_group())
        with pytest.raises(ValueError, match="destroyed"):
            cm.barrier(group=group)
        return cm.all_reduce(1, group=dist.group.WORLD)

    assert four.run(check) == [4] * 4


def test_a_dtensor_in_a_reduction_is_its_whole_value(four):
    def check():
        model, alone, mesh = network(0), network(0), square_mesh()
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        for each in (model, alone):
            each(DATA[:][0]).sin().mean().backward()
        norm, expected = (nn.utils.get_total_norm([p.grad for p in each.parameters()]) for each in (model, alone))
        assert isinstance(norm, DTensor)
        torch.testing.assert_close(cm.all_reduce({"norm": norm}, "mean"), {"norm": expected})
        torch.testing.assert_close(cm.all_reduce(norm, "max"), expected)

        own = torch.tensor([float(cm.get_rank())])
        for placement, total in ((Partial(), [6]), (Shard(0), [2, 4])):
            assert cm.all_reduce(DTensor.from_local(own, mesh["tp"], [placement]), group=mesh["dp"]).tolist() == total
        with pytest.raises((ValueError, cm.MismatchError), match=r"full_tensor\(\)"):
            cm.all_reduce(DTensor.from_local(own, mesh["tp"], [Partial()]) if cm.get_rank() else own)
        with pytest.raises(ValueError, match=r"full_tensor\(\)"):
            cm.all_reduce(norm, inplace=True)

    four.run(check)


def test_assert_same_compares_the_ranks_that_hold_one_shard(four):
    def check():
        mesh, rank = square_mesh(), cm.get_rank()

        def value(own, placements):
            return {"step": 1, "w": DTensor.from_local(torch.tensor([own]), mesh, placements)}

        cm.assert_same(value(rank % 2, [Replicate(), Shard(0)]))
        cm.assert_same(value(rank, [Shard(0), Shard(0)]))
        with pytest.raises(cm.MismatchError, match=r"value\['w'\]"):
            cm.assert_same(value(rank, [Replicate(), Shard(0)]))
        with pytest.raises(cm.MismatchError, match=r"value\['w'\]"):
            cm.assert_same(value(0, [Shard(0) if rank else Replicate(), Shard(0)]))

    four.run(check)


def test_the_broadcasts_keep_each_ranks_shard(four):
    def check():
        mesh, alone = square_mesh(), network(1)
        replica = mesh["dp"].get_local_rank()
        for as_state in (False, True):
            model = split(network(replica), mesh)
            cm.broadcast_parameters(model.state_dict() if as_state else model, src=3)
            torch.testing.assert_close(whole(model.parameters()), list(alone.parameters()))

        optimizer, reference = adam(model), adam(alone)
        train(alone, reference, [DATA[:]])
        train(model, optimizer, [DATA[:]] * replica)
        cm.broadcast_optimizer_state(optimizer, src=2)
        for mine, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(whole(optimizer.state[mine].values()), whole(reference.state[theirs].values()))

        fully_shard(sharded := network(0), mesh=init_device_mesh("cpu", (4,)))
        cm.broadcast_parameters(sharded)
        torch.testing.assert_close(whole(sharded.parameters()), list(network(0).parameters()))

    four.run(check)
