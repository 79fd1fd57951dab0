"""Gradients flow through gathers and sums, and match those of one process."""

import pytest
import torch
from torch.nn import functional

import compmodel as cm

ROWS = [3, 1, 2]


def shards(size):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, 4, generator=generator, dtype=torch.float64, requires_grad=True) for rows in ROWS[:size]]


def pooled(tensor):
    return tensor.sin().sum(0)


@pytest.mark.parametrize(
    ("distributed", "alone"),
    [
        (lambda x: cm.all_gather_cat({"x": x * 2})["x"], lambda xs: torch.cat(xs) * 2),
        (lambda x: cm.all_gather([x * x])[0][0], lambda xs: xs[0] * xs[0]),
        (
            lambda x: cm.all_gather_cat(x.T, pad_value=0),
            lambda xs: torch.cat([functional.pad(x.T, (0, 3 - len(x))) for x in xs]),
        ),
        (lambda x: cm.all_gather_cat(None if cm.get_rank() == 1 else x), lambda xs: torch.cat(xs[::2])),
        (lambda x: cm.all_reduce(pooled(x)), lambda xs: sum(map(pooled, xs))),
        (lambda x: cm.all_reduce([pooled(x), 1], "mean")[0], lambda xs: sum(map(pooled, xs)) / len(xs)),
        (
            lambda x: cm.all_reduce(pooled(x), "mean", weight=len(x)),
            lambda xs: sum(pooled(x) * len(x) for x in xs) / sum(map(len, xs)),
        ),
        (lambda x: cm.all_reduce(pooled(x), inplace=True), lambda xs: sum(map(pooled, xs))),
        (lambda x: cm.all_reduce(0 if cm.get_rank() == 1 else pooled(x)), lambda xs: sum(map(pooled, xs[::2]))),
        (lambda x: cm.all_reduce(pooled(x), async_op=True).result(), lambda xs: sum(map(pooled, xs))),
    ],
)
def test_backward_sums_over_the_ranks(job, distributed, alone):
    def check():
        rank, size = cm.get_rank(), cm.get_world_size()
        mine, everyone = shards(size)[rank], shards(size)
        ((rank + 1) * distributed(mine).cos()).sum().backward()
        sum(((other + 1) * alone(everyone).cos()).sum() for other in range(size)).backward()
        torch.testing.assert_close(*(torch.zeros_like(x) if x.grad is None else x.grad for x in (mine, everyone[rank])))

    job.run(check)


def test_parameters_and_no_grad_stay_out_of_the_graph(pair):
    def check():
        parameter, leaf = torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)
        assert all(type(p) is torch.nn.Parameter and p.is_leaf for p in cm.all_gather(parameter))
        assert not cm.all_reduce(parameter).requires_grad
        assert not cm.all_reduce(leaf, "max").requires_grad
        with torch.no_grad():
            assert all(tensor.requires_grad and tensor.is_leaf for tensor in cm.all_gather(leaf))
            assert not cm.all_reduce(leaf).requires_grad

    pair.run(check)


def test_a_backward_pass_that_one_rank_skips_is_a_mismatch(pair):
    def check():
        total = cm.all_reduce(torch.ones((), requires_grad=True))
        with pytest.raises(cm.MismatchError, match="backward of collective"):
            cm.barrier() if cm.get_rank() else total.backward()

    pair.run(check)


def test_a_contrastive_loss_under_ddp_has_the_gradient_of_one_process(pair):
    def gradient(wrap, gather, batch):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3).double()
        wrapped = wrap(model)
        embeddings = gather(wrapped(batch))
        functional.cross_entropy(embeddings @ embeddings.T, torch.arange(len(embeddings))).backward()
        return model.weight.grad

    ddp = torch.nn.parallel.DistributedDataParallel
    expected = gradient(lambda model: model, lambda x: x, torch.cat(shards(2)))
    torch.testing.assert_close(
        pair.run(lambda: gradient(ddp, cm.all_gather_cat, shards(2)[cm.get_rank()])), [expected] * 2
    )
