"""Reductions give what one process would get from the same data."""

import collections
import datetime
import decimal
import math
import sys
import types
from collections.abc import MutableMapping
from fractions import Fraction

import numpy as np
import pytest
import torch
from catalogue import Batch, Point
from exact import assert_exact

import compmodel as cm

ON_A_STACK = {
    "sum": lambda stack: stack.sum(0, dtype=torch.int64 if stack.dtype is torch.bool else stack.dtype),
    "product": lambda stack: stack.prod(0, dtype=torch.int64 if stack.dtype is torch.bool else stack.dtype),
    "mean": lambda stack: (
        stack.mean(0) if stack.dtype.is_floating_point or stack.is_complex() else stack.double().mean(0).float()
    ),
    "min": lambda stack: stack.amin(0),
    "max": lambda stack: stack.amax(0),
    "any": lambda stack: stack.bool().any(0),
    "all": lambda stack: stack.bool().all(0),
}
DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.complex128]


@pytest.mark.parametrize("length", [2, 3001])
def test_every_op_on_every_dtype(job, length):
    def check():
        rank, size = cm.get_rank(), cm.get_world_size()
        # Multiples of 6, whose means are exact.
        numbers = 6 * torch.randint(0, 2, (size, length), generator=torch.Generator().manual_seed(length))
        for op, reference in ON_A_STACK.items():
            stacks = {str(d): numbers.to(d) for d in DTYPES if not (d.is_complex and op in ("min", "max"))}
            expected = {name: reference(stack) for name, stack in stacks.items()}
            mine = {name: stack[rank] for name, stack in stacks.items()}
            assert_exact(cm.all_reduce(mine, op.upper()), expected, op)
            assert_exact(cm.reduce(mine, op, size - 1), expected if rank == size - 1 else None, op)
        assert_exact(cm.all_reduce(numbers.numpy()[rank], "mean"), numbers.numpy().mean(0))

    job.run(check)


def test_a_sum_longer_than_any_step_is_the_same_bits_everywhere(trio):
    def check():
        parts = [torch.randn(3_000_001, generator=torch.Generator().manual_seed(seed)) for seed in range(3)]
        total = cm.all_reduce(parts[cm.get_rank()])
        torch.testing.assert_close(total, sum(parts))
        cm.assert_same(total)

    trio.run(check)


@pytest.mark.parametrize(
    ("values", "op", "expected"),
    [
        ([2**62, 2**62], "sum", 2**63),
        ([1, 1.5], "sum", 2.5),
        ([True, True], "sum", 2),
        ([np.True_, np.True_], "sum", 2),
        ([0, np.float32(0.5)], "sum", 0 + np.float32(0.5)),
        ([np.float16(60000), np.float16(60000)], "mean", np.float16(60000)),
        ([1, 2], "mean", 1.5),
        ([Fraction(1, 3), 3], "product", Fraction(1)),
        ([decimal.Decimal("0.1"), 1], "sum", decimal.Decimal("1.1")),
        ([datetime.timedelta(1), datetime.timedelta(3)], "mean", datetime.timedelta(2)),
        ([1.0, math.nan], "max", math.nan),
        ([math.nan, 1.0], "min", math.nan),
        ([0, -1], "max", 0),
        ([0, 2.0], "any", True),
        ([0, 2.0], "all", False),
        ([None, None], "sum", None),
        ([{"a": 1, "b": 10}, {"b": 20, "a": 2}], "sum", {"a": 3, "b": 30}),
        ([{1: 1, "1": 10}, {"1": 20, 1.0: 2}], "sum", {1: 3, "1": 30}),
        ([0.5, torch.tensor([1, 2])], "sum", torch.tensor([1.5, 2.5])),
        ([np.ones(2, "f4"), 1], "sum", np.full(2, 2, "f4")),
        ([torch.tensor([1.0, math.nan]), torch.tensor([math.nan, 1.0])], "max", None),
        ([torch.tensor([60000.0]).half()] * 2, "mean", torch.tensor([60000.0]).half()),
        ([torch.tensor([2**62 + 1]), torch.tensor([1])], "sum", torch.tensor([2**62 + 2])),
        ([torch.tensor([3e38])] * 2, "sum", torch.tensor([math.inf])),
        ([[torch.empty(0, 3), {}]] * 2, "sum", [torch.empty(0, 3), {}]),
        ([torch.eye(2).to_sparse()] * 2, "sum", (2 * torch.eye(2)).to_sparse()),
    ],
)
def test_edge_values(pair, values, op, expected):
    def reduce():
        with np.errstate(all="raise"):
            return cm.all_reduce(values[cm.get_rank()], op)

    for result in pair.run(reduce):
        if expected is None and values[0] is not None:
            assert result.isnan().all()
        else:
            assert_exact(result, expected)


def test_dtypes_that_torch_cannot_add(pair):
    def check():
        for dtype in (torch.uint32, torch.float8_e5m2):
            assert_exact(cm.all_reduce(torch.ones(2).to(dtype)), torch.full((2,), 2.0).to(dtype))

    pair.run(check)


class Registry(MutableMapping):
    """A shallow copy of it would share its entries, and it cannot be built from them."""

    def __init__(self, *, owner):
        self.owner, self.entries = owner, {}

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


def containers(n):
    registry = Registry(owner="me")
    registry["k"] = n
    mappings = [
        collections.defaultdict(list, a=n),
        collections.Counter(a=n),
        types.MappingProxyType({"a": n}),
        registry,
    ]
    return [*mappings, collections.OrderedDict(b=n, a=(n, None)), Point(n, [n]), Batch(torch.tensor(n), np.array([n]))]


def test_containers_keep_their_types_and_the_input_is_left_alone(job):
    def check():
        value = containers(1)
        total = cm.all_reduce(value)
        assert_exact(total, containers(cm.get_world_size()))
        assert (total[0].default_factory, total[3].owner) == (list, "me")
        assert_exact(value, containers(1))

    job.run(check)


def test_hugging_face_containers_are_walked_as_mappings(pair):
    def check():
        from transformers import BatchEncoding
        from transformers.modeling_outputs import CausalLMOutput

        output = cm.all_reduce(CausalLMOutput(logits=torch.ones(2)))
        assert_exact(output, CausalLMOutput(logits=torch.full((2,), 2.0)))
        assert output.logits is output["logits"]
        joined = cm.all_gather_cat(BatchEncoding({"input_ids": torch.full((1, 2), cm.get_rank())}))
        assert_exact(joined, BatchEncoding({"input_ids": torch.tensor([[0, 0], [1, 1]])}))

    pair.run(check)


@pytest.mark.parametrize("rows", [2, 5000])
def test_views_and_in_place(job, rows):
    def check():
        size = cm.get_world_size()
        original = torch.arange(rows * 6.0).reshape(rows, 6)
        x = original.clone()
        assert_exact(cm.all_reduce(x[:, ::2]), original[:, ::2] * size)
        assert_exact(x, original)
        view = x[:, ::2]
        assert cm.all_reduce(view, inplace=True) is view
        assert_exact(x, original * torch.tensor([size, 1] * 3))
        # Memory that is in the tree twice is still summed once.
        y, parameter, array = original.clone(), torch.nn.Parameter(original.clone()), np.ones((rows, 2))
        got = cm.all_reduce({"y": y, "again": y, "part": y[1:], "p": parameter, "a": array.T, "n": 1}, inplace=True)
        assert_exact(
            [y, parameter.data, array, got["n"]], [original * size] * 2 + [np.full((rows, 2), size * 1.0), size]
        )
        assert got["y"] is y

    job.run(check)


def test_missing_entries(trio):
    def check():
        rank = cm.get_rank()
        value = {"all": torch.tensor(rank + 1.0), "none at 0": rank or None}
        value |= [{}, {"some": {"x": torch.ones(9000)}, "one": 5}, {"some": {"x": torch.full((9000,), 3.0)}}][rank]
        expected = {"all": torch.tensor(2.0), "none at 0": 1.5, "some": {"x": torch.full((9000,), 2.0)}, "one": 5.0}
        assert_exact(cm.all_reduce(value, "mean", missing="skip"), expected)
        assert_exact(cm.reduce(value, "mean", 1, missing="skip"), expected if rank == 1 else None)
        assert_exact(cm.all_reduce({"a": 1} if rank else None, missing="skip"), {"a": 2})
        with pytest.raises(cm.MismatchError, match=r"(?s)value\['none at 0'\].*rank 0 +None.*missing='skip'"):
            cm.all_reduce({"none at 0": rank or None})

    trio.run(check)


@pytest.mark.parametrize("length", [2, 30000])
def test_weighted_means_leave_out_ranks_of_weight_zero(trio, length):
    def check():
        number, weight = [(1.0, 3), (math.nan, 0), (5.0, torch.tensor(1))][cm.get_rank()]
        value = {
            "number": number,
            "tensor": torch.full((length,), number),
            "half": torch.full((length,), number).half(),
        }
        expected = {"number": 2.0, "tensor": torch.full((length,), 2.0), "half": torch.full((length,), 2.0).half()}
        assert_exact(cm.all_reduce(value, "mean", weight=weight), expected)
        assert_exact(
            cm.all_reduce({**value, cm.get_rank() % 2 * 2: None}, "mean", weight=weight, missing="skip")["half"],
            expected["half"],
        )
        for leaf in value.values():
            with pytest.raises(ValueError, match="every rank's weight is 0"):
                cm.all_reduce(leaf, "mean", weight=0)

    trio.run(check)


@pytest.mark.parametrize("inplace", [False, True])
def test_wire_dtype_casts_floats_only(job, inplace):
    def check():
        size = cm.get_world_size()
        value = [torch.full((30000,), 1.001), torch.tensor([1001])]
        got = cm.all_reduce(value, wire_dtype=torch.bfloat16, inplace=inplace)
        assert_exact(got, [torch.full((30000,), float(size)), torch.tensor([1001 * size])])
        assert (got[0] is value[0]) == inplace

    job.run(check)


def test_a_function_folds_in_rank_order_and_may_write_into_its_arguments(job):
    def extend(left, right):
        left += right
        return left

    def check():
        rank, size = cm.get_rank(), cm.get_world_size()
        value = {"text": str(rank), "tensor": torch.ones(2), "none": None}
        expected = {"text": "012"[:size], "tensor": torch.full((2,), float(size)), "none": None}
        assert_exact(cm.all_reduce(value, extend), expected)
        assert_exact(cm.reduce(value, extend), None if rank else expected)
        assert_exact(value["tensor"], torch.ones(2))
        if size > 1:
            with pytest.raises(ZeroDivisionError):
                cm.all_reduce(0, lambda a, b: a / b)
        assert cm.all_reduce(1) == size

    job.run(check)


@pytest.mark.parametrize(
    ("value", "options", "error", "words"),
    [
        ({"name": "text"}, {}, cm.UnsupportedValueError, r"cannot take the sum of value\['name'\], a str"),
        (torch.ones(1, dtype=torch.complex64), {"op": "max"}, ValueError, "complex numbers have no max"),
        (torch.tensor([1]), {"op": "mean", "inplace": True}, ValueError, "cannot be written into torch.int64"),
        (1, {"op": "average"}, ValueError, "op='average' is unknown. Pass one of 'sum', 'mean'"),
        (1, {"weight": 2}, ValueError, "goes with op='mean'"),
        (1, {"op": "mean", "weight": -1}, ValueError, "weight=-1"),
        (1, {"missing": "ignore"}, ValueError, "missing='ignore'"),
        (1, {"wire_dtype": torch.int8}, ValueError, "not a floating dtype"),
    ],
)
def test_bad_input_names_its_cause_and_the_group_goes_on(job, value, options, error, words):
    def check():
        with pytest.raises(error, match=words):
            cm.all_reduce(value, **options)
        assert cm.all_reduce(1) == cm.get_world_size()

    job.run(check)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([{"a": 1}, {"a": 1, "extra": 2}], r"value\['extra'\].*rank 0 +lacks this key +test_reductions.py:\d+"),
        (
            [torch.ones(2), torch.ones(3)],
            r"rank 0 +torch.float32 of shape \(2,\).*rank 1 +torch.float32 of shape \(3,\)",
        ),
        ([torch.ones(2), torch.ones(2).double()], "torch.float64"),
        ([torch.ones(2), np.ones(2, "f4")], "rank 1 +float32"),
        ([[1], [1, 2]], "list of length 1.*list of length 2"),
        ([{"a": [1]}, {"a": 1}], r"value\['a'\].*list of length 1.*int"),
        ([decimal.Decimal(1), 0.5], "These have no sum"),
        ([torch.ones(1, dtype=torch.uint8), 300], "These have no sum"),
    ],
)
def test_values_that_do_not_fit_together(pair, values, words):
    def check():
        for reduce in (cm.all_reduce, cm.reduce):
            with pytest.raises(cm.MismatchError, match=f"(?s){words}"):
                reduce(values[cm.get_rank()])
        assert cm.all_reduce(1) == 2

    pair.run(check)


@pytest.mark.parametrize("rows", [1, 7, 4001])
def test_reduce_scatter_gives_each_rank_its_shard(job, rows):
    def check():
        rank, size = cm.get_rank(), cm.get_world_size()
        grid = torch.arange(rows * 5.0).view(rows, 5)

        def value(factor):
            return {"grid": grid * factor, "half": grid[:9].half() * factor, "array": grid.numpy().astype(int) * factor}

        total = sum(range(1, size + 1))
        assert_exact(cm.reduce_scatter(value(rank + 1)), {key: cm.shard(leaf) for key, leaf in value(total).items()})
        columns = cm.reduce_scatter([grid + rank, None], "max", -1, async_op=True).result()
        assert_exact(columns, [(grid + size - 1).tensor_split(size, 1)[rank], None])
        mixed = cm.reduce_scatter((grid, torch.tensor(1), 2, grid.to_sparse()), "mean", weight=rank + 1)
        assert_exact(mixed, (cm.shard(grid), torch.tensor(1.0), 2.0, cm.shard(grid).to_sparse()))
        (cm.reduce_scatter(grid.requires_grad_()).sum() * (rank + 1)).backward()
        owners = torch.cat([torch.full_like(part, owner + 1) for owner, part in enumerate(grid.tensor_split(size))])
        assert torch.equal(grid.grad, owners)
        with pytest.raises(ValueError, match="has no dim=2"):
            cm.reduce_scatter(grid, dim=2)

    job.run(check)


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_the_ops_of_torch_and_mpi_are_taken_or_refused_with_the_way_to_do_it(pair):
    def check():
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI

        ops, own = torch.distributed.ReduceOp, torch.tensor(3 + 3 * cm.get_rank())
        taken = [ops.SUM, ops(ops.AVG), ops.PRODUCT, ops.MAX, ops.BAND, MPI.SUM, MPI.MIN, MPI.BXOR]
        assert [cm.all_reduce(own, op).item() for op in taken] == [9, 4.5, 18, 6, 2, 9, 3, 5]
        assert cm.all_reduce(own, ops.SUM if cm.get_rank() else "sum", inplace=True) is own
        for op, words in [(MPI.MAXLOC, r"MPI.MAXLOC .*max\(cm.all_gather"), (ops.PREMUL_SUM, "Multiply the value")]:
            with pytest.raises(ValueError, match=words):
                cm.all_reduce((1.0, cm.get_rank()), op)
        del sys.modules["mpi4py.MPI"], sys.modules["mpi4py"]  # Later tests share the ranks.
        return own.item()

    assert pair.run(check) == [9, 9]
