"""A window's gradient is that of one process's mean over all its samples or tokens, in float64."""

import itertools

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from training.helpers import calls_made, mlp, noise, on_gloo, start

import compmodel as cm

EXACT = {"rtol": 1e-10, "atol": 1e-12}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def one_process(steps):
    """Each step is a tensor with all the rows that count in it."""
    model = mlp().double()
    optimizer = sgd(model)
    for rows in steps:
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


def train(model, optimizer, windows, rows_of=lambda batch: batch):
    counts = []
    for window in windows:
        for batch, weight in window:
            (model(rows_of(batch).to(cm.device())).square().mean() * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        counts.append(window.count)
    return counts


def assert_trained_on(model, steps):
    found = [p.full_tensor() if hasattr(p, "full_tensor") else p.cpu() for p in model.parameters()]
    torch.testing.assert_close(found, one_process(steps), **EXACT)


@pytest.mark.every_backend
def test_samples_in_unequal_batches_with_a_short_last_window_and_a_resume(two):
    def check():
        data = noise(48, 4).double()
        whole = list(cm.auto_dataloader(data, 5, shuffle=True, seed=3))
        steps = [cm.all_gather_cat(torch.cat(part)) for part in itertools.batched(whole, 4, strict=False)]
        model, loader = cm.auto_model(mlp().double()), cm.auto_dataloader(data, 5, shuffle=True, seed=3)
        optimizer = sgd(model)
        assert train(model, optimizer, itertools.islice(cm.accumulate(loader, model, 4), 1)) == [20]
        resumed = cm.auto_dataloader(data, 5, shuffle=True, seed=3)
        resumed.load_state_dict(loader.state_dict())
        assert train(model, optimizer, cm.accumulate(resumed, model, 4)) == [20, 8]
        assert resumed.epoch == 1
        assert [resumed.epoch for _ in cm.accumulate(resumed, model, 4)] == [1, 1, 1]
        assert_trained_on(model, steps)

    two.run(check)


def tokens(wrap):
    """Some batches have no token, rank 0 has none in the second window, and rank 1 runs out of batches."""
    lengths = [[3, 0, 5, 0, 0, 0, 2, 1, 4, 6], [1, 7, 2, 4, 0, 3, 5]]

    def rows_of(batch):
        return batch["rows"][batch["mask"]]

    batches = [
        [{"rows": noise(8, 4, seed=20 * r + n).double(), "mask": torch.arange(8) < k} for n, k in enumerate(row)]
        for r, row in enumerate(lengths)
    ]
    model = wrap(mlp().double())
    windows = cm.accumulate(iter(batches[cm.get_rank()]), model, 3, count=lambda batch: batch["mask"].sum())
    assert train(model, sgd(model), windows, rows_of) == [18, 7, 12, 6]
    steps = [[rows_of(batch) for own in batches for batch in own[first : first + 3]] for first in range(0, 10, 3)]
    assert_trained_on(model, map(torch.cat, steps))


@pytest.mark.every_backend
def test_tokens(two):
    two.run(tokens, cm.auto_model)


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@on_gloo
@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
def test_tokens_under_torchs_wrappers(rank_pools, wrap):
    start(rank_pools, 2, "shm").run(tokens, wrap)


@on_gloo
def test_the_group_is_the_models(rank_pools):
    def check():
        if (group := cm.new_group([0, 2])).is_member:
            model, data = cm.auto_model(mlp().double(), group=group), noise(9, 4).double()
            train(model, sgd(model), cm.accumulate(cm.shard(data, group=group).split(2), model, 8))
            assert_trained_on(model, [data])

    start(rank_pools, 3, "shm").run(check)


def test_only_the_last_pass_communicates_and_a_loop_may_be_left(pair):
    def check():
        model, made = cm.auto_model(mlp()), []
        for window in cm.accumulate(noise(6, 4).split(2), model, 3):
            for batch, _ in window:
                before = calls_made()
                model(batch).sum().backward()
                made.append(calls_made() > before)
        assert made == [False, False, True]
        for window in cm.accumulate(noise(6, 4).split(2), model, 3):
            kept = iter(window)
            next(kept)
        model(noise(2, 4, seed=cm.get_rank())).sum().backward()
        cm.assert_same([parameter.grad for parameter in model.parameters()])

    pair.run(check)


def test_what_cannot_be_counted_is_an_error_on_every_rank(pair):
    def check():
        model, is_odd = cm.auto_model(mlp()), cm.get_rank() == 1
        with pytest.raises(ValueError, match=r"rank 1, in accumulate.*lengths \[2, 3\].*count="):
            next(cm.accumulate([(noise(2, 4), noise(2 + is_odd))], model, 2))
        with pytest.raises(ValueError, match="rank 1, in accumulate.*count=-1 is not"):
            next(cm.accumulate([0], model, 2, count=lambda batch: -1 if is_odd else 1))

    pair.run(check)


def test_one_process():
    model, data = mlp().double().to(cm.device()), noise(7, 4).double()
    assert train(model, sgd(model), cm.accumulate(data.split(2), model, 3)) == [6, 1]
    assert_trained_on(model, data.split(6))
    assert [list(window) for window in cm.accumulate([["a"], ["b", "c", "d"], []], model, 2)] == [
        [(["a"], 0.25), (["b", "c", "d"], 0.75)],
        [],
    ]
    for size in (0, 1.5, True):
        with pytest.raises(ValueError, match="not a positive integer"):
            cm.accumulate([], model, size)
    with pytest.raises(TypeError, match="not a function"):
        cm.accumulate([], model, 2, count=3)
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        cm.accumulate([], 4, 2)
