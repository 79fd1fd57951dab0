"""`cast` against numpy, and `types_guard`."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from compmodel.tensors import cast, types_guard

CAFFE2 = {1: "f4", 2: "i4", 5: "?", 6: "u1", 7: "i1", 8: "u2", 9: "i2", 10: "i8", 12: "f2", 13: "f8"}
shapes = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)


@st.composite
def arrays(draw):
    dtype = np.dtype(draw(st.sampled_from(list(CAFFE2.values()))))
    # A float that is out of an integer's range has no defined cast.
    return draw(hnp.arrays(dtype, shapes, elements=st.floats(0, 127, width=16) if dtype.kind == "f" else None))


@given(arrays(), st.sampled_from(list(CAFFE2)))
def test_casts_agree_with_numpy(array, number):
    with np.errstate(over="ignore"):
        expected = array.astype(CAFFE2[number])
        from_array, from_tensor = cast([array, torch.from_numpy(array)], number)
    assert type(from_array) is np.ndarray and type(from_tensor) is torch.Tensor
    np.testing.assert_array_equal(from_array, expected, strict=True)
    np.testing.assert_array_equal(from_tensor.numpy(), expected, strict=True)


@given(arrays(), st.sampled_from([str, "str", "STRING", 4, np.str_]))
def test_strings_keep_the_shape_and_read_back(array, to):
    for strings in cast([array, torch.from_numpy(array)], to):
        np.testing.assert_array_equal(strings, array.astype(str), strict=True)
        if array.dtype != bool:
            np.testing.assert_array_equal(cast(strings, array.dtype), array, strict=True)


@pytest.mark.parametrize(
    "to",
    [
        torch.float32,
        np.float32,
        np.dtype("f4"),
        torch.FloatTensor,
        1,
        np.int64(1),
        "float32",
        "float",
        " FLOAT ",
        "torch.float32",
        "torch.FloatTensor",
    ],
    ids=str,
)
def test_spellings_of_a_dtype(to):
    assert cast(torch.ones(1).long(), to).dtype is torch.float32


def test_python_types_mean_what_they_do_in_torch():
    assert [cast(torch.ones(1), to).dtype for to in (float, int, bool)] == [torch.float64, torch.int64, torch.bool]


def test_containers_and_other_leaves_are_kept():
    Pair = collections.namedtuple("Pair", "left right")
    Batch = dataclasses.make_dataclass("Batch", ["pair", "name"], frozen=True)
    value = collections.OrderedDict(batch=Batch(Pair(torch.ones(1), [np.ones(1), 1.5, None]), "a"))
    result = cast(value, "int32")
    left, (array, number, nothing) = result["batch"].pair
    assert type(result) is collections.OrderedDict and type(result["batch"].pair) is Pair
    assert (left.dtype, array.dtype, number, nothing, result["batch"].name) == (torch.int32, np.int32, 1.5, None, "a")
    assert value["batch"].pair.left.dtype is torch.float32


@pytest.mark.parametrize("shape", [(0,), (2, 0), (3,)])
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("target", ["float16", "float64"])
def test_gradients_come_back_in_the_inputs_dtype(shape, source, target):
    x = torch.ones(shape, dtype=source, requires_grad=True)
    (cast({"x": x}, target)["x"] * 3).sum().backward()
    torch.testing.assert_close(x.grad, torch.full(shape, 3, dtype=source))


def test_gradients_match_finite_differences():
    x = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: cast(cast(x, "float32").square(), "float64"), x, eps=1e-2, atol=1e-3)


def test_integers_and_strings_have_no_gradient():
    x = torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True)
    assert not cast(cast(x, "int64"), "float32").requires_grad
    assert cast(x, str).tolist() == ["1.5"]


@pytest.mark.parametrize(
    ("to", "error"),
    [
        (3, ValueError),
        ("flaot", ValueError),
        ("qint8", ValueError),
        (True, TypeError),
        (None, TypeError),
        (dict, TypeError),
        (np.dtype("M8[s]"), TypeError),
        ("bfloat16", TypeError),
    ],
    ids=str,
)
def test_bad_targets_are_refused(to, error):
    with pytest.raises(error, match=r"Pass|Use|Turn"):
        cast(np.ones(1), to)


@pytest.mark.parametrize(
    "kind", ["Float", "Double", "Half", "Byte", "Char", "Short", "Int", "Long", "Bool", "BFloat16"]
)
def test_types_guard_gives_the_class(kind):
    assert types_guard(f"torch.{kind}Tensor") is getattr(torch, f"{kind}Tensor")


@pytest.mark.parametrize("name", [3, "asdf", None, [], "torch.Tensor", "torch.cuda.FloatTensor", "torch.load"])
def test_types_guard_refuses_all_else(name):
    with pytest.raises(TypeError, match="not the name of a tensor type"):
        types_guard(name)
