"""Seeds, random tensors and checks."""

import random

import numpy as np
import pytest
import torch

from compmodel.testing import check_packed_tensor, check_tensor, manual_seed, random_shape_per_tensor, random_tensor


def test_one_seed_fixes_every_generator():
    def draws(seed):
        manual_seed(seed)
        return torch.rand(1).item(), np.random.rand(), random.random(), random_tensor(0, 2**40, (), "int64").item()

    assert draws(2**40) == draws(2**40)
    assert all(first != second for first, second in zip(draws(1), draws(2), strict=True))


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 1, torch.bool), (253, 255, torch.uint8), (-2, 2, torch.int16), (2**63 - 3, 2**63 - 1, torch.int64)],
)
def test_integers_include_both_ends(low, high, dtype):
    manual_seed(0)
    tensor = random_tensor(low, high, (10, 20), dtype)
    assert check_tensor(tensor, (10, 20), dtype, "cpu")
    assert set(tensor.flatten().tolist()) == set(range(low, high + 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.1, 0.11), (-60000, 60000)])
def test_floats_fill_the_range_and_stay_inside_it(low, high, dtype):
    manual_seed(0)
    tensor = random_tensor(low, high, (5000,), dtype)
    tenth = (high - low) / 10
    assert tensor.dtype is dtype
    assert low <= tensor.min().item() < low + tenth and high - tenth < tensor.max().item() < high


def test_a_range_may_be_one_value_and_a_tensor_empty():
    assert random_tensor(0.5, 0.5, (2,)).tolist() == [0.5, 0.5]
    assert check_tensor(random_tensor(0, 1, (0, 3), device="meta"), (0, 3), torch.float32, "meta")


@pytest.mark.parametrize(
    "arguments", [(2, 1, "float32"), (0, 256, "uint8"), (0.2, 0.8, "int32"), (0, 1e9, "half"), (1001, 1002, "bfloat16")]
)
def test_an_impossible_range_is_refused(arguments):
    low, high, dtype = arguments
    with pytest.raises(ValueError, match=f"low={low}"):
        random_tensor(low, high, (1,), dtype)


def test_random_shapes_reach_both_bounds():
    manual_seed(0)
    shapes = random_shape_per_tensor(100, (0, 3), torch.tensor([2, 3]))
    assert check_tensor(shapes, (100, 2), torch.int64)
    assert (shapes.amin(0).tolist(), shapes.amax(0).tolist()) == ([0, 3], [2, 3])
    assert random_shape_per_tensor(50, max_shape=(2,)).unique().tolist() == [1, 2]
    with pytest.raises(ValueError, match="one length"):
        random_shape_per_tensor(1, (1,), (2, 2))


@pytest.mark.parametrize(
    ("check", "wanted", "error", "message"),
    [
        (check_tensor, {"shape": (None, 4)}, ValueError, r"\[2, 3\].*should be \(None, 4\)"),
        (check_tensor, {"shape": (None,)}, ValueError, "2 dimensions"),
        (check_tensor, {"dtype": "int64"}, TypeError, "float32, should be torch.int64"),
        (check_tensor, {"device": "cuda"}, TypeError, "cpu, should be cuda"),
        (check_packed_tensor, {"total_numel": 3}, ValueError, r"should be \(3, None\)"),
        (check_packed_tensor, {"last_dim": 2}, ValueError, r"should be \(None, 2\)"),
        (check_packed_tensor, {"dtype": torch.half}, TypeError, "float16"),
    ],
)
def test_checks_raise_or_answer(check, wanted, error, message):
    tensor = torch.zeros(2, 3)
    assert check_tensor(tensor, (2, None), torch.float32, torch.device("cpu")) and check_packed_tensor(tensor, 2, 3)
    assert check(tensor, **wanted, throw=False) is False
    with pytest.raises(error, match=message):
        check(tensor, **wanted)
