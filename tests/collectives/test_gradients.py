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


FORMS = [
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
]


@pytest.mark.parametrize(("distributed", "alone"), FORMS)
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
        assert not cm.all_reduce(leaf, "any").requires_grad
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


def derivatives(loss, x):
    """The gradient of a loss, that of a penalty on it, and that of a penalty on the second."""
    found = []
    for _ in range(3):
        found.append(torch.autograd.grad(loss, x, create_graph=True, materialize_grads=True))
        loss = sum(gradient.square().sum() for gradient in found[-1])
    return found


# Not those in which a rank leaves its input out: `autograd.grad` runs only what leads to the inputs that it is given.
@pytest.mark.parametrize(("distributed", "alone"), FORMS[:3] + FORMS[4:8] + FORMS[9:])
@pytest.mark.parametrize("job", ["1-shm", "2-backend", "3-shm-tiny"], indirect=True)
def test_derivatives_of_any_order_are_those_of_one_process(job, distributed, alone):
    def loss(rank, result):
        # Rank 0's own gradient is a constant, so nothing of its own leads it into the second pass.
        return result.sum() if rank == 0 else (rank * result.cos()).sum()

    def check():
        rank, size = cm.get_rank(), cm.get_world_size()
        mine, everyone = shards(size)[rank], shards(size)
        # It keeps each penalty differentiable on a rank whose rows count for nothing.
        got = derivatives(loss(rank, distributed(mine)) + mine.exp().sum(), [mine])
        total = sum(loss(other, alone(everyone)) + everyone[other].exp().sum() for other in range(size))
        torch.testing.assert_close([own for (own,) in got], [each[rank] for each in derivatives(total, everyone)])

    job.run(check)


@pytest.mark.parametrize(
    "collective", [cm.all_reduce, lambda x: cm.all_reduce(x, "mean", weight=2 + cm.get_rank()), cm.all_gather_cat]
)
@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_gradcheck_and_gradgradcheck(pair, collective):
    class Copied(torch.autograd.Function):
        """An input that all ranks share. Its gradient is their mean, so the whole job is one function of it."""

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return Mean.apply(gradient)

    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return cm.all_reduce(x, "mean")

        @staticmethod
        def backward(ctx, gradient):
            return Copied.apply(gradient)

    def function(x):
        return collective((Copied.apply(x) * (cm.get_rank() + 1)).sin()).square()

    def check():
        x = shards(1)[0][0, :2].detach().requires_grad_()
        options = {"check_undefined_grad": False}
        return torch.autograd.gradcheck(function, x, **options) and torch.autograd.gradgradcheck(
            function, x, torch.ones_like(function(x)).requires_grad_(), **options
        )

    assert pair.run(check) == [True, True]


def test_a_gradient_penalty_through_sync_bn(pair):
    def penalties(wrap, batch, scale):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Tanh()).double()
        wrapped = wrap(model)
        (slope,) = torch.autograd.grad(wrapped(batch).square().sum(), batch, create_graph=True)
        (scale * slope.square().sum()).backward()
        return slope.detach(), [parameter.grad for parameter in model.parameters()]

    slopes, expected = penalties(lambda model: model, torch.cat(shards(2)), 1)
    found = pair.run(lambda: penalties(lambda model: cm.auto_model(model, sync_bn=True), shards(2)[cm.get_rank()], 2))
    torch.testing.assert_close(torch.cat([slope for slope, _ in found]), slopes)
    torch.testing.assert_close([gradients for _, gradients in found], [expected] * 2)


def test_a_rank_of_weight_zero_gets_no_nan(pair):
    def check():
        x = torch.ones(2, requires_grad=True)
        (cm.all_reduce(x, "mean", weight=cm.get_rank()) * torch.inf).sum().backward()
        return x.grad.tolist()

    assert pair.run(check) == [[0, 0], [torch.inf] * 2]


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("pack", "unpack", "collective"),
    [
        (torch.Tensor.to_sparse, torch.Tensor.to_dense, cm.all_reduce),
        (torch.Tensor.to_sparse, torch.Tensor.to_dense, lambda x: 2 * cm.all_reduce({"x": x, "n": 1}, "mean")["x"]),
        (torch.Tensor.to_sparse, torch.Tensor.to_dense, lambda x: torch.add(*cm.all_gather(x))),
        (torch.Tensor.to_sparse_csr, lambda xs: sum(x.to_dense() for x in xs), cm.all_gather),
        (lambda x: torch.nested.as_nested_tensor([x]), lambda xs: sum(x.unbind()[0] for x in xs), cm.all_gather),
        (
            lambda x: torch.nested.as_nested_tensor([x], layout=torch.jagged),
            lambda joined: sum(joined.unbind()),
            cm.all_gather_cat,
        ),
    ],
)
def test_gradients_flow_through_sparse_and_nested_tensors(pair, pack, unpack, collective):
    def check():
        x = torch.ones(2, 2, requires_grad=True)
        ((cm.get_rank() + 1) * unpack(collective(pack(x))).square()).sum().backward()
        return x.grad.tolist()

    assert pair.run(check) == [[[12, 12]] * 2] * 2


def test_a_tensor_that_no_gradient_could_reach_is_refused(pair):
    def check():
        from torch.testing._internal.two_tensor import TwoTensor

        wrapper = TwoTensor(torch.ones(2), torch.ones(2)).requires_grad_()
        for call in (cm.all_reduce, cm.all_gather):
            with pytest.raises(cm.UnsupportedValueError, match="detach"):
                call(wrapper)
        return cm.all_reduce(wrapper.detach()).b.tolist()

    assert pair.run(check) == [[2, 2]] * 2
