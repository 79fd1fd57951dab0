"""FSDP2, tensor-parallel and ZeRO state is split anew."""

import pytest
import torch
from forked import run_job
from support import BACKEND, restore_limits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import compmodel as cm

pytestmark = pytest.mark.skipif(BACKEND != "gloo", reason="meshes need torch's process groups")


def build(kind):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    # Sizes that no number of ranks divides, and a bias of which some ranks hold nothing.
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 7), nn.Linear(7, 1))
    model, size, plan = model.double(), cm.get_world_size(), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if kind == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    if kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    elif kind == "tp":
        parallelize_module(model, init_device_mesh("cpu", (size,)), plan)
    elif kind != "plain":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        fully_shard(model, mesh=mesh) if kind == "hsdp" else fully_shard(
            parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"]
        )
    return model, torch.optim.Adam(model.parameters(), 0.01, foreach=False)


def train(kind, folder, steps):
    """Every rank has the same batch, so every layout takes the same steps. Returns the whole weights."""
    model, optimizer = build(kind)
    with cm.State({"model": model, "optimizer": optimizer, "step": 0}, folder) as state:
        for number in range(steps + 1):
            if number == steps:
                state.commit(force=True)
            model(torch.arange(15.0).double().view(3, 5).cos() + state["step"]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
        state.restore()
    return {name: getattr(tensor, "full_tensor", tensor.clone)() for name, tensor in model.state_dict().items()}


@pytest.fixture
def on(rank_pools):
    def run(size, *arguments):
        (ranks := rank_pools(size, BACKEND)).run(restore_limits)
        ranks.restart(timeout=60)
        return ranks.run(*arguments)[-1]

    return run


@pytest.mark.parametrize("kind", ["fsdp", "tp", "zero"])
def test_shards_resume_exactly_and_are_split_anew(on, tmp_path, kind):
    train("plain", tmp_path, 1)
    on(2, train, kind, tmp_path / "same", 1)
    torch.testing.assert_close(on(2, train, kind, tmp_path / "same", 2), on(2, train, kind, None, 3), rtol=0, atol=0)
    on(2, train, kind, tmp_path, 1)
    weights = on(3, train, kind, tmp_path, 1)
    assert list(tmp_path.glob("checkpoint-000003/shards-*"))
    torch.testing.assert_close(dict(cm.load_checkpoint(tmp_path, "model")["model"]), weights, rtol=0, atol=0)
    torch.testing.assert_close(train("plain", tmp_path, 2), train("plain", None, 5))


def through_meshes(folder):
    for kind in ("2d", "hsdp", "2d"):
        weights = train(kind, folder, 1)
    return weights


@pytest.mark.slow
def test_meshes_of_two_dimensions(tmp_path):
    weights, *_ = run_job(4, tmp_path, None, through_meshes, tmp_path / "run")
    torch.testing.assert_close(weights, train("plain", None, 3))
    assert [len(list(path.glob("shards-*"))) for path in sorted(tmp_path.glob("run/checkpoint-*"))] == [4, 2, 4]
    torch.testing.assert_close(train("plain", tmp_path / "run", 1), train("plain", None, 4))


def test_torchs_own_loader_reads_the_shards(on, tmp_path):
    pytest.importorskip("safetensors")
    import torch.distributed.checkpoint as dcp

    weights, target = on(2, train, "fsdp", tmp_path, 1), build("plain")[0].state_dict()
    reader = dcp.HuggingFaceStorageReader(str(tmp_path / "checkpoint-000001"))
    with pytest.warns(UserWarning, match="single process"):
        dcp.load({"model": target}, storage_reader=reader, no_dist=True)
    torch.testing.assert_close(dict(target), weights, rtol=0, atol=0)


def test_shards_that_could_not_be_put_together_are_refused(on, tmp_path):
    def body():
        from torch.distributed.tensor import DTensor, Partial

        model, rank = build("fsdp")[0], cm.get_rank()
        with pytest.raises(cm.CheckpointError, match="a folder that all hosts share"):
            cm.State({"model": model}, tmp_path / str(rank))
        with pytest.raises(cm.UnsupportedValueError, match="outside the State's group"):
            cm.State({"model": model}, group=[cm.new_group([0]), cm.new_group([1])][rank])
        with pytest.raises(cm.UnsupportedValueError, match="belongs among the members"):
            cm.State({}, own={"model": model})
        with pytest.raises(cm.UnsupportedValueError, match="yet to be summed"):
            cm.State({"sum": DTensor.from_local(torch.ones(1), model[0].weight.device_mesh, [Partial()])})

    on(2, body)
