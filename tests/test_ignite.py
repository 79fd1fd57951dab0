"""The Ignite plugin: Ignite's conventions stay, and its faults go."""

import inspect
import logging
import sys
from pathlib import Path

import pytest
import support
import torch
import torch.distributed as dist
from training.helpers import assert_same_state, mlp, noise, on_gloo, restart_without_ddp

import compmodel as cm

pytest.importorskip("ignite", reason="Ignite is not installed. It has no release for Python 3.15.")

import ignite.distributed as idist
from ignite import metrics
from ignite.distributed import all_gather, auto_dataloader, auto_model, auto_optim
from ignite.engine import DeterministicEngine, Engine, create_supervised_trainer
from ignite.exceptions import NotComputableError
from ignite.handlers import Checkpoint


def install():
    logging.disable(logging.INFO)
    cm.ignite.install()


def with_plugin(ranks):
    ranks.run(install)
    yield ranks
    ranks.run(lambda: (cm.ignite.uninstall(), logging.disable(logging.NOTSET)))


@pytest.fixture
def two(pair):
    yield from with_plugin(pair)


@pytest.fixture
def three(trio):
    yield from with_plugin(trio)


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist(), value.requires_grad
    return type(value), [*map(comparable, value)] if isinstance(value, list | tuple) else value


def ignites_conventions():
    """Calls that Ignite gets right, with what each gives or raises."""
    rank = idist.get_rank()
    seen = [idist.backend(), idist.model_name(), idist.device(), rank, idist.get_local_rank(), idist.get_world_size()]
    seen += [idist.get_nproc_per_node(), idist.get_nnodes(), idist.get_node_rank(), idist.barrier()]
    groups = [None]
    if idist.get_world_size() > 1:
        groups += [[1, 2], idist.new_group([0, 2]), dist.new_group([0, 1])]
        seen.append(isinstance(groups[2], dist.ProcessGroup))
    for group in groups:
        for op in ("SUM", "PRODUCT", "MIN", "MAX", "AND", "OR"):
            tensor = torch.tensor([rank + 5, 3])
            seen += [idist.all_reduce(tensor, op, group) is tensor, tensor, idist.all_reduce(rank + 5, op, group)]
        seen += [
            idist.all_reduce(0.1 * 2**rank, "MAX", group),
            idist.all_reduce(torch.tensor([rank == 1]), group=group),
        ]
        for value in (rank, 0.5 * rank, "ab" * rank + "c", torch.tensor(rank), torch.full((2, 1), rank), {"a": [rank]}):
            seen.append(all_gather(value, group))
    for value in (torch.full((2,), rank), rank + 0.5, f"from {rank}", Path(f"/{rank}")):
        src = idist.get_world_size() - 1
        seen += [
            idist.broadcast(value if rank == src else None, src, safe_mode=True),
            idist.broadcast(value, src),
            value,
        ]
    shapes = [[other + 1, 2] for other in range(idist.get_world_size())]
    seen.append(idist.all_gather_tensors_with_shapes(torch.ones(shapes[rank]), shapes))
    for bad in (
        lambda: idist.all_reduce("text"),
        lambda: idist.all_reduce(1, "MEDIAN"),
        lambda: idist.all_reduce(1, group="all"),
        lambda: idist.all_gather(1, group=["0"]),
        lambda: idist.new_group((0, 1)),
        lambda: idist.broadcast(None),
        lambda: idist.one_rank_first(7).__enter__(),
    ):
        try:
            seen.append(bad())
        except (TypeError, ValueError) as error:
            seen.append(repr(error))
    return comparable(seen)


def with_and_without_plugin():
    idist.sync()
    expected = ignites_conventions()
    cm.ignite.install()
    try:
        assert ignites_conventions() == expected
        assert "sync_bn" in inspect.signature(auto_model).parameters
    finally:
        cm.ignite.uninstall()


@on_gloo
def test_what_ignite_gets_right_stays_as_it_is(trio):
    trio.run(with_and_without_plugin)


def test_one_process_stays_as_it_is():
    with_and_without_plugin()


@pytest.mark.every_backend
def test_ignites_faults_are_gone(two):
    def check():
        rank = idist.get_rank()
        for value in (16777217, 0.1, True, 2**70 + 1, "naïve 模型", "", {"lr": [0.1]}, torch.ones(2).bfloat16()):
            assert comparable(idist.broadcast(None if rank else value, safe_mode=True)) == comparable(value)
        assert comparable(idist.broadcast(0 if rank else 16777217)) == (int, 16777217)
        assert all_gather(["café", ""][rank]) == ["café", ""]
        assert comparable(all_gather([1, 1.5][rank])) == comparable([1, 1.5])
        assert all_gather(torch.ones(3 * rank, 4, requires_grad=True)).shape == (3, 4)
        assert idist.all_reduce(2**62) == 2**63
        assert idist.all_reduce(rank, "AVERAGE") == 0.5
        whole = torch.ones(2, 4, device=idist.device())
        assert idist.all_reduce(whole[:, ::2]).tolist() == [[2, 2]] * 2
        assert whole.tolist() == [[1, 1, 1, 1] if support.BACKEND == "horovod" else [2, 1, 2, 1]] * 2
        with pytest.raises(cm.MismatchError, match=r"test_ignite\.py"):
            idist.barrier() if rank else idist.all_reduce(1)

    two.run(check)


@on_gloo
def test_a_mismatch_on_the_programs_own_group_is_detected(three):
    def check():
        group = dist.new_group([1, 2])
        if rank := idist.get_rank():
            with pytest.raises(cm.MismatchError):
                idist.all_gather(1, group) if rank == 1 else idist.all_reduce(1, group=group)
        return idist.all_reduce(1, group=idist.new_group([1, 2]))

    assert three.run(check) == [1, 2, 2]


@pytest.mark.horovod
def test_on_horovod_inputs_stay_as_they_are_and_gradients_flow(pair):
    def conventions():
        seen, rank = [], idist.get_rank()
        for call in (idist.all_reduce, all_gather):
            weight = torch.nn.Parameter(torch.full((2,), rank + 1.0))
            result = call(weight)
            (result.square().sum() * (rank + 1)).backward()
            seen += [weight, result, weight.grad]
        mine = torch.full((2,), rank)
        return comparable([*seen, idist.broadcast(mine), mine])

    def check():
        dist.destroy_process_group()  # Without the plugin, Ignite prefers torch's default group to Horovod.
        idist.sync()
        assert idist.model_name() == "horovod-dist"
        expected = conventions()
        cm.ignite.install()
        assert conventions() == expected
        optimizer = auto_optim(torch.optim.SGD(mlp().parameters(), 0.1))
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            optimizer.step()
        cm.ignite.uninstall()

    pair.run(check)


@on_gloo
def test_initialize_exports_the_ranks_place_until_finalize(tmp_path):
    script = """
        import os, compmodel as cm, ignite.distributed as idist

        cm.ignite.install()
        idist.initialize("gloo")
        print("place", *(os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")))
        idist.barrier()
        idist.finalize()
        assert "RANK" not in os.environ
    """
    output = support.run([*support.mpiexec(2), support.write_script(tmp_path, script)])
    assert "place 0 0 2" in output and "place 1 1 2" in output


def score(bounds):
    """Metrics over this rank's rows of one table."""
    scores, labels = noise(23).sigmoid(), (noise(23, seed=1) > 0).long()
    rows = slice(*bounds[idist.get_rank() :][:2])
    ranked = [
        metrics.ROC_AUC(),
        metrics.RocCurve(),
        metrics.PrecisionRecallCurve(),
        metrics.EpochMetric(lambda predicted, target: (predicted.double() @ torch.arange(23.0).double()).item()),
    ]
    counted = [metrics.Accuracy(), metrics.MeanSquaredError()]
    for metric in ranked + counted:
        metric._check_compute_fn = False
        if len(scores[rows]):
            metric.update((scores[rows] if metric in ranked else scores[rows].round(), labels[rows]))
    return comparable([metric.compute() for metric in ranked + counted])


@pytest.mark.parametrize("bounds", [(0, 8, 16, 23), (0, 0, 22, 23)], ids=["uneven", "one empty"])
def test_metrics_on_uneven_shards_are_those_of_one_process(three, bounds):
    assert three.run(score, bounds) == [score((0, 23))] * 3


def test_a_metric_with_no_data_anywhere_raises_everywhere(two):
    def check():
        with pytest.raises(NotComputableError):
            metrics.ROC_AUC().compute()
        idist.barrier()

    two.run(check)


@pytest.mark.parametrize("has_ddp", [True, False] if support.BACKEND == "gloo" else [False])
@pytest.mark.every_backend
def test_training_and_checkpoints(two, has_ddp, tmp_path):
    def train(model, optimizer, loader):
        trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
        trainer.run(loader, max_epochs=2)
        return trainer

    def check():
        if cm.backend() == "gloo" and not has_ddp:
            restart_without_ddp()
        x, y, alone = noise(8, 4), noise(8, 2, seed=1), mlp()
        train(alone, torch.optim.Adam(alone.parameters(), 0.1), list(zip(x.split(4), y.split(4), strict=True)))

        model = auto_model(mlp(seed=idist.get_rank()))
        optimizer = auto_optim(torch.optim.Adam(model.parameters(), 0.1))
        trainer = train(model, optimizer, auto_dataloader(list(zip(x, y, strict=True)), batch_size=4, shuffle=False))
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel) == has_ddp
        assert_same_state(model, alone)

        accuracy, restored = metrics.Accuracy(), {"model": mlp(seed=9), "accuracy": metrics.Accuracy()}
        accuracy.update((torch.ones(1 + idist.get_rank()), torch.ones(1 + idist.get_rank())))
        Checkpoint({"model": model, "accuracy": accuracy}, tmp_path, save_on_rank=1)(trainer)
        idist.barrier()
        Checkpoint.load_objects(restored, next(tmp_path.glob("*.pt")))
        assert_same_state(restored["model"], alone)
        assert restored["accuracy"]._num_examples == 1 + idist.get_rank()

    two.run(check)


@pytest.mark.every_backend
def test_evaluation_is_not_padded(two):
    def check():
        for kind in (Engine, DeterministicEngine):
            loader, seen = auto_dataloader(range(19), batch_size=6, shuffle=False), []
            loader.sampler.set_epoch(0)
            kind(lambda engine, batch, seen=seen: seen.append(batch)).run(loader)
            assert all_gather(torch.cat(seen)).tolist() == list(range(19))
            assert len(seen) == len(loader) == 4 and max(map(len, seen)) == 3
        assert type(auto_dataloader(range(19), batch_size=6).sampler) is torch.utils.data.DistributedSampler

    two.run(check)


@on_gloo
def test_parallel_spawns_ranks_that_have_the_plugin(tmp_path):
    def main(local_rank, text, *, folder):
        (folder / str(local_rank)).write_text(
            " ".join([idist.backend(), *all_gather(text * (local_rank + 1))]), "utf-8"
        )

    cm.ignite.install()
    try:
        with pytest.raises(ValueError, match="Backend should be one of"):
            idist.initialize("glue")
        with idist.Parallel("gloo", nproc_per_node=2, start_method="spawn") as parallel:
            parallel.run(main, "é", folder=tmp_path)
        assert idist.backend() is None
    finally:
        cm.ignite.uninstall()
    assert [(tmp_path / name).read_text("utf-8") for name in "01"] == ["gloo é éé"] * 2


@on_gloo
def test_every_way_to_start_and_end_under_a_launcher(tmp_path):
    script = """
        import torch.distributed as dist
        import ignite.distributed as idist
        from ignite.distributed import all_gather
        import compmodel as cm

        def check(local_rank=None):
            assert all_gather("é" * idist.get_rank()) == ["", "é"]
            assert (idist.backend(), idist.get_nproc_per_node(), dist.is_initialized()) == ("gloo", 2, True)

        def check_alone():
            assert (idist.backend(), idist.get_world_size(), idist.all_reduce(1)) == (None, 1, 1)
            assert not dist.is_initialized()

        dist.init_process_group("gloo")
        assert idist.get_world_size() == 2
        cm.ignite.install()
        check()
        dist.destroy_process_group()
        idist.sync()
        check_alone()

        idist.initialize("gloo")
        check()
        idist.finalize()
        check_alone()

        with idist.Parallel("gloo") as parallel:
            parallel.run(check)
        check_alone()
        print("all done")
    """
    assert support.run([*support.torchrun(2), support.write_script(tmp_path, script)]).count("all done") == 2


def test_ignite_is_optional():
    script = """if True:
        import sys, compmodel as cm
        assert "ignite" not in sys.modules
        sys.modules["ignite"] = None
        cm.ignite
    """
    code, output = support.run([sys.executable, "-c", script], check=False)
    assert code and "pip install 'compmodel[ignite]'" in output
