"""Formulas, `create_function`, and the example."""

import contextlib
import io
import math
import operator
import runpy

import numpy as np
import pytest
import torch
from support import ROOT, counting_steps

import compmodel as cm
from compmodel.collectives.signature import OPS
from compmodel.workspace import EagerTensor, Placeholder, Workspace, all_reduce, create_function

EXAMPLE = str(ROOT / "examples" / "workspace.py")
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and_", "or_", "xor"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.fixture(autouse=True)
def ws():
    with Workspace().as_default() as workspace:
        yield workspace


@pytest.mark.parametrize("name", BINARY + COMPARISONS)
def test_operators_agree_with_torch(name):
    function, a, b = getattr(operator, name), torch.tensor([7, 2]), torch.tensor([3, 2])
    x, y = Placeholder((2,), "int64"), Placeholder((2,), "int64")
    forms = [(x, y), (x, b), (a, y), (a.numpy(), y), (x, b.numpy()), (EagerTensor(a), y), (x, EagerTensor(b))]
    results = create_function([x, y], [function(*form) for form in forms])(a, b)
    torch.testing.assert_close(results, [function(a, b)] * len(forms))


def test_torch_functions_and_tensor_methods_are_formulas_too():
    def formulas(x):
        return {
            "unary": (abs(-x), 1 - x, x.T[0], x[x > 0], x[..., :1], x[:, : x.argmin() - 1]),
            "methods": [x.clamp(min=0).sum(dim=1), x.max(1).indices, x.max(1)[0], x.view(x.numel(), -1)],
            "functions": [torch.cat([x, x * 2], dim=1), torch.where(x > 0, x, 0), torch.nn.functional.relu(x)],
        }

    x, value = Placeholder((None, 2)), torch.tensor([[1.0, -2.0], [-3.0, 4.0]])
    torch.testing.assert_close(create_function(x, formulas(x))(value), formulas(value))


def test_state_is_read_at_each_call_and_never_changed():
    x, scale, offset = Placeholder.from_value([1.0]), EagerTensor(2.0), Placeholder.from_value([10.0])
    function = create_function([x], [x * scale + offset, offset, offset[:]])
    total, *copies = function([3])
    for copy in copies:
        copy.zero_()
    scale.set_value(3)
    assert (total.item(), function([3])[0].item(), float(x)) == (16, 19, 1)


def test_results_hold_no_graph():
    x = Placeholder(())
    assert not any(y.requires_grad for y in create_function(x, [x, x * 2])(torch.ones((), requires_grad=True)))


def test_givens_swap_at_once():
    a, b = Placeholder((), "int32").set_value(1), Placeholder((), "int32").set_value(5)
    assert int(create_function(outputs=a + 1, givens={a: b})()) == 6
    assert int(create_function(outputs=a - b, givens={a: b, b: a})()) == 4
    assert int(create_function(b, a + 1, givens={a: b})(9)) == 10


def test_deep_and_widely_shared_graphs_compile():
    x = doubled = Placeholder((), "float64")
    for _ in range(200):
        doubled = doubled + doubled
    assert [y.item() for y in create_function(x, [doubled, sum([x] * 5000)])(1)] == [2.0**200, 5000]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: create_function(outputs=x, optimizer=object()), ValueError, "exactly one"),
        (lambda x: create_function(), ValueError, "exactly one"),
        (lambda x: create_function(optimizer=object()), ValueError, "torch optimizer"),
        (lambda x: create_function(outputs={"a": EagerTensor(1)}), ValueError, r"outputs\['a'\] .* not symbolic"),
        (lambda x: create_function(outputs=x, givens={x: 1}), ValueError, "givens may hold only placeholders"),
        (lambda x: create_function(outputs=x, givens={x: x + 1}), ValueError, "givens may hold only placeholders"),
        (lambda x: create_function([x + 1], x), ValueError, "inputs may hold only placeholders"),
        (lambda x: create_function([x, x], x), ValueError, "twice"),
        (lambda x: create_function([x], x)(1, 2), ValueError, r"takes 1 arguments \(x\), but got 2"),
        (lambda x: create_function([x], x)([1]), ValueError, "'x' is declared with shape"),
        (lambda x: create_function([], x)(), KeyError, "'x' has no value"),
        (lambda x: create_function(x, x @ x)(1), ValueError, r"the formula at test_functions.py:\d+"),
        (lambda x: create_function(x, all_reduce(x[None].max(0)))(1), ValueError, "Pick one tensor"),
        (lambda x: all_reduce(1), TypeError, "not symbolic"),
        (lambda x: all_reduce(x, "median"), ValueError, "'mean'"),
        (lambda x: x.add_(1), TypeError, "in place"),
        (lambda x: torch.nn.functional.relu(x, inplace=True), TypeError, "in place"),
        (lambda x: max(x, 0), TypeError, "torch.where"),
        (lambda x: bool(x == 1), TypeError, "torch.where"),
        (lambda x: list(x), TypeError, "iterate"),
        (lambda x: x.summ(), AttributeError, "summ"),
    ],
)
def test_misuse_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(Placeholder((), name="x"))


def test_placeholders_can_be_looked_for_in_lists():
    a, b = Placeholder(()), Placeholder(())
    assert a != b and b in [a, b] and a not in [b]


def test_independent_reductions_share_one_round(pair):
    def body():
        def rounds(call):
            with counting_steps() as steps:
                result = call()
            return steps(), result

        x, many = Placeholder((None,)), [Placeholder((), "int64" if i % 2 else "float32") for i in range(20)]
        mean = all_reduce(x.sum()) / all_reduce(x.numel())
        functions = {
            "local": x.sum(),
            "ratio": mean,
            "mixed": mean + all_reduce(x.max(), "max") + all_reduce(x[:1], "MIN")[0],
            "dependent": all_reduce((x - mean).square().sum()) / all_reduce(x.numel()),
        }
        values = [[1.0], [2.0, 6.0]][cm.get_rank()]
        found = {name: rounds(lambda y=y: create_function(x, y)(values).item()) for name, y in functions.items()}
        twenty = create_function(many, list(map(all_reduce, many)))
        found["twenty"] = rounds(lambda: [total.item() for total in twenty(*range(20))])
        return found

    expected = {"ratio": (1, 3), "mixed": (1, 10), "dependent": (2, pytest.approx(14 / 3))}
    expected["twenty"] = 1, list(range(0, 40, 2))
    assert pair.run(body) == [{**expected, "local": (0, total)} for total in (1, 8)]


def test_reductions_give_what_all_reduce_gives(job):
    def body():
        torch.manual_seed(cm.get_rank())
        dtypes = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32]
        x = Placeholder(None, None)
        together = create_function(x, {op: all_reduce(x, op) for op in OPS})
        apart = {op: create_function(x, all_reduce(x, op)) for op in OPS}
        values = [(torch.rand(shape) * 200).to(dtype) for dtype in dtypes for shape in [(), (0,), (3, 2)]]
        for value in [*values, values[-1].T, torch.tensor(math.nan if cm.get_rank() else 1.0), torch.arange(5000)]:
            expected = {op: cm.all_reduce(value, op) for op in OPS}
            for results in (together(value), {op: function(value) for op, function in apart.items()}):
                torch.testing.assert_close(results, expected, equal_nan=True)
                cm.assert_same(results)
        return len(values)

    assert job.run(body) == [15] * job.size


def test_a_fault_on_one_rank_reaches_all_and_leaves_them_in_step(pair):
    def body():
        with Workspace().as_default():
            rank, x = cm.get_rank(), Placeholder((None,), name="x")
        total, both = create_function(x, all_reduce(x)), create_function(x, [all_reduce(x), all_reduce(x, "max")])
        swapped = create_function(x, [all_reduce(x, "max"), all_reduce(x)])
        errors = []
        for call in (
            lambda: total([1], 2) if rank else total([1]),
            lambda: total([[1]] if rank else [1]),
            lambda: total([1] * (rank + 1)),
            lambda: both([1] * rank),
            lambda: (swapped if rank else both)([1]),
        ):
            with pytest.raises((ValueError, cm.MismatchError)) as caught:
                call()
            errors.append(caught.value)
        assert "takes 1 arguments" in str(errors[0]) and "'x' is declared" in str(errors[1])
        return [type(error) for error in errors], total([rank + 1]).item()

    mismatch = [cm.MismatchError]
    assert pair.run(body) == [(mismatch * 5, 3), ([ValueError] * 2 + mismatch * 3, 3)]


def test_a_function_reduces_over_its_group(ranks):
    def body():
        groups, x = [cm.new_group([rank]) for rank in range(2)], Placeholder(())
        return create_function(x, all_reduce(x), group=groups[cm.get_rank()])(cm.get_rank() + 1).item()

    assert ranks.run(body) == [1, 2]


def test_an_optimizer_steps_on_the_mean_gradient(pair):
    def body():
        everywhere, once, never = (torch.nn.Parameter(torch.zeros(2)) for _ in range(3))
        table = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
        step = create_function(optimizer=torch.optim.SGD([everywhere, once, never, table.weight], lr=1))
        rank = cm.get_rank()
        (everywhere.sum() * (1 + 2 * rank) + (once.sum() if rank else 0) + table(torch.tensor(rank)).sum()).backward()
        step()
        return everywhere.tolist(), once.tolist(), never.grad, table.weight.flatten().tolist()

    assert pair.run(body) == [([-2, -2], [-0.5, -0.5], None, [-0.5, -0.5])] * 2


def test_the_example_ends_as_if_nothing_had_gone_wrong(ranks):
    def report(*options):
        with Workspace().as_default(), contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(EXAMPLE)["main"](options)
        return output.getvalue().splitlines()

    faulty, clean = ranks.run(report)[0], ranks.run(report, "--clean")[0]
    assert faulty.pop(1) == "epoch 2: a rank saw a non-finite loss, so all roll back"
    assert faulty == clean and len(clean) == 5
    assert np.isfinite(float(clean[-1].split()[-1]))
