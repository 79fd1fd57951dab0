"""Gradients flow through every call that moves a tensor. Where one cannot, no part of it flows silently."""

import contextlib
import functools
import io
import re
import runpy
import types

import pytest
import torch
from support import ROOT
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import compmodel as cm

some_jobs = pytest.mark.parametrize("job", ["1-shm", "2-backend", "3-shm-tiny"], indirect=True)
on_one_host = pytest.mark.parametrize("pair", ["shm"], indirect=True)


def inputs(size):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size + 3, 2, generator=generator, dtype=torch.float64, requires_grad=True) for _ in range(size)]


def ragged(x, size):
    """Of different lengths, and the first is empty."""
    return [x[:rank] * (rank + 2) for rank in range(size)]


def in_place(x, rank, size):
    # The last rank's buffer is outside the graph, and the others' had a history of their own.
    buffer = torch.zeros_like(x) if 0 < rank == size - 1 else x.sin()
    assert cm.broadcast({"x": buffer, "step": rank}, inplace=True)["x"] is buffer
    return buffer


def long_value(x):
    return {
        "first": x * 2,
        "text": [str(number) * 50 for number in range(600)],
        "last": (x.sin().to_sparse(), x.cos()),
    }


def of_long_value(value):
    return value["first"] + value["last"][0].to_dense() * value["last"][1]


def on_last(rank, xs, function):
    return function() if rank == len(xs) - 1 else None


def joined(rows):
    return None if rows is None else torch.cat([row["x"] for row in rows])


# What a rank computes with the others, and what one process computes for that rank.
FORMS = {
    "all_to_all": (
        lambda x, r, n: torch.cat(cm.all_to_all(ragged(x, n))),
        lambda xs, r: torch.cat([ragged(x, len(xs))[r] for x in xs]),
    ),
    "all_to_all of objects": (
        lambda x, r, n: sum(got.a * got.b[0] for got in cm.all_to_all([types.SimpleNamespace(a=x, b=[x.exp()])] * n)),
        lambda xs, r: sum(x * x.exp() for x in xs),
    ),
    "all_to_all in a ring": (
        lambda x, r, n: cm.all_to_all([x * 3 if to == (r + 1) % n else None for to in range(n)])[r - 1],
        lambda xs, r: xs[r - 1] * 3,
    ),
    "scatter": (lambda x, r, n: cm.scatter(ragged(x, n), n - 1), lambda xs, r: ragged(xs[-1], len(xs))[r]),
    "gather": (
        lambda x, r, n: joined(cm.gather({"x": x[r:]}, n - 1)),
        lambda xs, r: on_last(r, xs, lambda: torch.cat([x[rank:] for rank, x in enumerate(xs)])),
    ),
    "broadcast": (lambda x, r, n: cm.broadcast(x, n - 1), lambda xs, r: xs[-1]),
    "broadcast in parts": (
        lambda x, r, n: of_long_value(cm.broadcast(long_value(x))),
        lambda xs, r: of_long_value(long_value(xs[0])),
    ),
    "broadcast in place": (in_place, lambda xs, r: xs[0].sin()),
    "reduce": (
        lambda x, r, n: cm.reduce(x * x, "mean", n - 1),
        lambda xs, r: on_last(r, xs, lambda: sum(x * x for x in xs) / len(xs)),
    ),
    "reduce by max": (
        lambda x, r, n: cm.reduce(x, "max", n - 1),
        lambda xs, r: on_last(r, xs, lambda: torch.stack(xs).amax(0)),
    ),
    "reduce by a function": (
        lambda x, r, n: cm.reduce(x, torch.hypot, n - 1),
        lambda xs, r: on_last(r, xs, lambda: functools.reduce(torch.hypot, xs)),
    ),
    "min in place": (
        lambda x, r, n: cm.all_reduce(x * 2, "min", inplace=True),
        lambda xs, r: 2 * torch.stack(xs).amin(0),
    ),
    "product": (
        lambda x, r, n: cm.all_reduce({"x": x.relu(), "n": 2}, "product")["x"],
        lambda xs, r: functools.reduce(torch.mul, [x.relu() for x in xs]),
    ),
    "reduce_scatter by max": (
        lambda x, r, n: cm.reduce_scatter(x, "max"),
        lambda xs, r: torch.stack(xs).amax(0).tensor_split(len(xs))[r],
    ),
    "async": (
        lambda x, r, n: sum(
            future.result()
            for future in [
                cm.broadcast(x * 2, async_op=True),
                cm.scatter([x.sin()] * n, async_op=True),
                cm.all_reduce(x, "max", async_op=True),
            ]
        ),
        lambda xs, r: xs[0] * 2 + xs[0].sin() + torch.stack(xs).amax(0),
    ),
}


def loss_of(result, x, rank):
    return x.exp().sum() + (0 if result is None else ((rank + 1) * result.cos()).sum())


@some_jobs
def test_derivatives_of_any_order_are_those_of_one_process(job):
    def check():
        rank, size = cm.get_rank(), cm.get_world_size()
        for name, (distributed, alone) in FORMS.items():
            x, xs = inputs(size)[rank], inputs(size)
            with cm.Tape() as tape:
                result = distributed(x, rank, size)
            torch.testing.assert_close(result, alone(xs, rank), msg=name)
            loss = tape.attach(loss_of(result, x, rank))
            total = sum(loss_of(alone(xs, other), xs[other], other) for other in range(size))
            loss.backward(retain_graph=True)
            torch.testing.assert_close(x.grad, torch.autograd.grad(total, xs, retain_graph=True)[rank], msg=name)
            # torch has no second derivative of `to_sparse`.
            for _ in range(0 if name == "broadcast in parts" else 3):
                (slope,), slopes = (
                    tape.grad(loss, x, create_graph=True),
                    torch.autograd.grad(total, xs, create_graph=True),
                )
                torch.testing.assert_close(slope, slopes[rank], msg=name)
                loss, total = slope.square().sum(), sum(each.square().sum() for each in slopes)

    job.run(check)


def test_second_derivatives_of_routed_rows_need_no_tape(pair):
    def check():
        x = torch.ones(2, requires_grad=True)
        (slope,) = torch.autograd.grad(torch.cat(cm.all_to_all(x.chunk(2))).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0].tolist()

    assert pair.run(check) == [[6, 6]] * 2


@pytest.mark.every_backend
def test_routed_rows_get_all_of_their_gradient(pair):
    def check():
        x = torch.zeros(2, requires_grad=True)
        torch.cat(cm.all_to_all(x.chunk(2))).sum().backward()
        return x.grad.tolist()

    assert pair.run(check) == [[1, 1]] * 2


@on_one_host
def test_equal_gradients_do_not_share_memory(pair):
    def check():
        a, b = torch.zeros(3, requires_grad=True), torch.zeros(3, requires_grad=True)
        got = cm.all_to_all([None, (a, b)][:: -1 if cm.get_rank() else 1])[1 - cm.get_rank()]
        ((got[0] + got[1]) * torch.arange(3.0)).sum().backward()
        a.sum().backward()
        return a.grad.tolist(), b.grad.tolist()

    assert pair.run(check) == [([1, 2, 3], [0, 1, 2])] * 2


@on_one_host
def test_async_calls_run_backward_in_one_order_whichever_thread_ran_them(pair):
    def check():
        x = torch.ones(2, requires_grad=True)
        before, future = cm.all_reduce(x * 2), cm.all_gather_cat(x * 3, async_op=True)
        if cm.get_rank():
            future.exception(timeout=60)  # With a timeout, the helper thread does the work.
        assert future.result() is future.result()
        (before.sum() + future.result().sum() + cm.all_reduce(x * 5).sum()).backward()
        with pytest.raises(cm.MismatchError, match="Only dimension 0 may differ"):
            cm.all_gather_cat(x.expand(1 + cm.get_rank(), 2).T, async_op=True).result()
        return x.grad.tolist()

    assert pair.run(check) == [[20, 20]] * 2


@on_one_host
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_repeats_the_call(pair, is_reentrant):
    def check():
        x, block = torch.ones(2, requires_grad=True), lambda x: torch.cat(cm.all_to_all(x.square().chunk(2))).square()
        with cm.Tape() as tape:
            for _ in range(2):
                tape.attach(checkpoint(block, x, use_reentrant=is_reentrant).sum()).backward()
        return x.grad.tolist()

    assert pair.run(check) == [[8, 8]] * 2


@on_one_host
def test_a_model_and_its_optimizer_travel_as_copies(pair):
    def check():
        model, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
        model.temperature, model.mask = torch.ones((), requires_grad=True), torch.eye(2).to_sparse().requires_grad_()
        optimizer = torch.optim.SGD([*model.parameters(), model.temperature], lr=1)
        got = cm.broadcast({"model": model, "optimizer": optimizer, "x": x * 2})
        assert (got["model"] is model, got["optimizer"] is optimizer) == (cm.get_rank() == 0,) * 2
        assert cm.broadcast(model, 1, async_op=True).result().temperature.is_leaf
        assert got["model"].temperature is got["optimizer"].param_groups[0]["params"][2] and got["model"].mask.is_leaf
        (got["model"](got["x"].detach()).sum() * got["model"].temperature + got["x"].sum()).backward()
        got["optimizer"].step()
        assert got["model"].bias.grad.tolist() == [1, 1]
        other = cm.all_gather(model)[1 - cm.get_rank()]
        other(x.detach()).sum().backward()
        cm.broadcast([*model.parameters(), model.temperature], inplace=True)
        cm.broadcast(model.bias[:1], inplace=True)
        assert model.temperature.is_leaf and model.bias.is_leaf
        return x.grad

    assert [grad if grad is None else grad.tolist() for grad in pair.run(check)] == [[4, 4], None]


@on_one_host
def test_gathered_parameters_are_joined_with_their_gradients_or_refuse_a_backward_pass(pair):
    def check():
        weight = nn.Parameter(torch.ones(2))
        cm.all_gather_cat({"w": weight})["w"].sum().backward()
        cm.all_gather_cat(weight, async_op=True).result().sum().backward()
        assert weight.grad.tolist() == [4, 4]
        for copies in (cm.all_gather(weight), cm.all_to_all([weight] * 2)):
            with pytest.raises(cm.UsageError, match=r"view_as"):
                torch.cat(copies).sum().backward()
        with torch.no_grad():
            copy = cm.all_gather(weight)[1 - cm.get_rank()]
        (copy + cm.broadcast(weight)).sum().backward()

    pair.run(check)


@on_one_host
def test_a_result_that_only_one_rank_has_needs_a_tape(pair):
    def check():
        x = torch.ones(2, requires_grad=True)
        for result in (cm.gather(x), cm.reduce([x]), cm.reduce([x], "max")):
            if result is not None:
                with pytest.raises(cm.UsageError, match=r"cm.Tape\(\)"):
                    sum(result).sum().backward()
        assert x.grad is None
        with cm.Tape() as tape:
            total = cm.reduce(x.sum())
        tape.attach(total).backward()
        return x.grad.tolist()

    assert pair.run(check) == [[1, 1]] * 2


@pytest.mark.parametrize("padding", [0, 9000])
def test_no_gradient_flows_silently_through_a_message(pair, padding):
    def check():
        x = torch.ones(2, requires_grad=True)
        if cm.get_rank() == 0:
            cm.send([x * 2, [str(number) * 50 for number in range(padding)]], 1)
            cm.send((hidden := x * 2).detach(), 1)
            hidden.backward(cm.recv(1))
            return x.grad.tolist()
        with pytest.raises(cm.UsageError, match=r"recv\(src=0\).*detach\(\)"):
            cm.recv(0)[0].sum().backward()
        (hidden := cm.recv(0).requires_grad_()).square().sum().backward()
        cm.send(hidden.grad, 0)

    assert pair.run(check) == [[8, 8], None]


@on_one_host
def test_a_tensor_that_is_overwritten_loses_its_history(pair):
    def check():
        x = torch.ones(2, requires_grad=True)
        received, out = x * 2 if cm.get_rank() else torch.zeros(2), x * 3
        cm.broadcast(received, inplace=True)
        cm.all_reduce(torch.ones(2), out=out)
        (received + out + x).sum().backward()
        with pytest.raises(ValueError, match="no gradient flows to weight="):
            cm.all_reduce(x, "mean", weight=x.sum())
        return x.grad.tolist(), out.tolist()

    assert pair.run(check) == [([1, 1], [2, 2])] * 2


@pytest.mark.filterwarnings("ignore")
def test_tangents_and_transforms_are_refused_on_every_rank(pair):
    calls = [
        cm.all_reduce,
        lambda x: cm.all_reduce(x, async_op=True).result(),
        lambda x: cm.broadcast(x, inplace=True),
        lambda x: cm.broadcast(types.SimpleNamespace(x=x)),
        lambda x: cm.all_to_all([x, x]),
        cm.all_gather_cat,
    ]

    def check():
        x = torch.ones(2)
        for call in calls:
            with forward_ad.dual_level():
                with pytest.raises(cm.UnsupportedValueError, match=r"has a tangent.*unpack_dual"):
                    call(x if cm.get_rank() else forward_ad.make_dual(x.clone(), x))
                assert cm.all_reduce(x).tolist() == [2, 2]
            for transformed in (
                lambda f: torch.func.jvp(f, (x,), (x,)),
                lambda f: torch.func.grad(f)(x),
                lambda f: torch.vmap(f)(x),
            ):
                with pytest.raises(cm.UnsupportedValueError, match="transform of torch.func"):
                    transformed(call)
        return cm.all_reduce(1)

    assert pair.run(check) == [2, 2]


@on_one_host
def test_passes_that_are_not_each_others_do_not_pair_up(pair):
    def check():
        a, b = (torch.ones((), requires_grad=True) for _ in range(2))
        for call in (
            cm.all_reduce,
            lambda x: sum(cm.all_gather(x)),
            lambda x: cm.all_reduce(x, async_op=True).result(),
        ):
            y = call(b if cm.get_rank() else a)
            with pytest.raises(cm.MismatchError, match="not each other's"):
                torch.autograd.grad(y + 0 * a, a, retain_graph=True)
                torch.autograd.grad(100 * y + 0 * b, b)
        # As the error advises.
        with cm.Tape() as tape:
            y = cm.all_reduce(b if cm.get_rank() else a)
        slopes = [tape.grad(y + 0 * a, a, retain_graph=True)[0], tape.grad(100 * y + 0 * b, b)[0]]
        # Neither a rank's own pass before a whole one, nor its calls in another group, are an alarm.
        y, alone = cm.all_reduce(a), cm.new_group([0])
        if alone.is_member:
            cm.all_reduce(b, group=alone)
        torch.autograd.grad(y, a, retain_graph=True)
        if alone.is_member:
            torch.autograd.grad(b * 2, b)
        y.backward()
        return [slope.item() for slope in slopes], a.grad.item()

    assert pair.run(check) == [([2, 0], 2), ([0, 200], 2)]


@pytest.mark.parametrize("job", ["3-shm"], indirect=True)
def test_the_example_of_experts_trains_as_one_process(job):
    def losses():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(ROOT / "examples" / "experts.py"), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output.getvalue())]

    first, _, last = job.run(losses)[0]
    assert last < 0.8 * first
