"""Ragged batches, against item-by-item loops."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compmodel import tensors as ct
from compmodel.testing import random_tensor

DTYPES = [torch.bool, torch.uint8, torch.uint16, torch.int64, torch.bfloat16, torch.float32, torch.float64]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@st.composite
def batches(draw):
    ndim, width, dtype = draw(st.integers(0, 3)), draw(st.integers(0, 3)), draw(st.sampled_from(DTYPES))
    shapes = draw(st.lists(st.tuples(*[st.integers(0, 4)] * ndim), min_size=1, max_size=5))
    torch.manual_seed(0)
    batch = [random_tensor(0, 1 if dtype is torch.bool else 99, (*shape, width), dtype) for shape in shapes]
    return [item.transpose(0, -1).contiguous().transpose(0, -1) for item in batch] if draw(st.booleans()) else batch


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def padded_by_loop(batch, widest, value):
    padded = batch[0].new_full((len(batch), *widest, batch[0].shape[-1]), value)
    for target, item in zip(padded, batch, strict=True):
        target[tuple(map(slice, item.shape))] = item
    return padded


def check_every_direction(batch, slack):
    sizes = [list(item.shape[:-1]) for item in batch]
    widest = [max(column) + slack for column in zip(*sizes, strict=True)]
    max_shape = widest if slack else None
    packed, shapes = ct.list_to_packed(batch)
    first_idx = ct.get_first_idx(shapes.prod(1))
    padded, padded_shapes = ct.list_to_padded(batch, 1, max_shape)

    assert shapes.dtype is torch.int64 and shapes.tolist() == sizes
    assert_equal([padded_shapes, ct.get_shape_per_tensor(batch)], [shapes, shapes])
    assert_equal(packed, torch.cat([item.reshape(item.shape[:-1].numel(), item.shape[-1]) for item in batch]))
    assert_equal(padded, padded_by_loop(batch, widest, 1))
    assert_equal(ct.packed_to_list(packed, shapes, first_idx), batch)
    assert_equal(ct.padded_to_list(padded, shapes), batch)
    assert_equal(ct.padded_to_packed(padded, shapes), packed)
    assert_equal(ct.packed_to_padded(packed, shapes, first_idx, 1, max_shape), padded)


@given(batches(), st.integers(0, 2))
def test_every_direction_round_trips(batch, slack):
    check_every_direction(batch, slack)


def test_large_items_round_trip():
    check_every_direction([torch.randn(70, 60, 2), torch.randn(0, 3, 2), torch.randn(50, 90, 2)], 1)


@pytest.mark.cuda
@needs_cuda
def test_cuda_batches_round_trip():
    check_every_direction([torch.randn(2, 3, 2).cuda(), torch.randn(0, 4, 2).cuda()], 1)
    with pytest.raises(ValueError, match=r"type torch\.LongTensor but got torch\.cuda\.FloatTensor at index 1"):
        ct.list_to_packed([torch.zeros(1, 2).long(), torch.zeros(1, 2).cuda()])


def test_no_conversion_reads_the_device():
    batch = [torch.empty(2, 3, 4, device="meta"), torch.empty(1, 5, 4, device="meta")]
    padded, shapes = ct.list_to_padded(batch, 0)
    packed = ct.padded_to_packed(padded, shapes)
    assert padded.is_meta and padded.shape == (2, 2, 5, 4)
    assert [item.shape for item in ct.packed_to_list(packed, shapes)] == [item.shape for item in batch]
    assert ct.tile_to_packed(torch.empty(2, device="meta"), shapes.prod(1)).shape == (11, 1)


def test_an_empty_list_round_trips():
    packed, shapes = ct.list_to_packed([])
    first_idx = ct.get_first_idx(shapes.prod(1))
    padded, _ = ct.list_to_padded([], 0)
    assert (len(packed), len(shapes), len(padded), first_idx.tolist()) == (0, 0, 0, [0])
    assert ct.packed_to_list(packed, shapes, first_idx) == ct.padded_to_list(padded, shapes) == []
    assert_equal(ct.packed_to_padded(packed, shapes, first_idx, 0), padded)
    assert_equal(ct.padded_to_packed(padded, shapes), packed)
    padded, shapes = ct.list_to_padded([], 0, (4, -1))
    assert padded.shape == (0, 4, 0, 0) and ct.padded_to_list(padded, shapes) == []
    assert ct.packed_to_padded(packed, shapes, first_idx, 0, (4, -1)).shape == (0, 4, 0, 0)
    assert ct.tile_to_packed(torch.empty(0), []).shape == (0, 1)


@pytest.mark.parametrize("sizes", [[(2,), (0,), (3,)], [(2, 1), (0, 2), (1, 3)]])
def test_gradients_flow_in_every_direction(sizes):
    batch = [torch.randn(*size, 2, dtype=torch.float64, requires_grad=True) for size in sizes]

    def there_and_back(*items):
        packed, shapes = ct.list_to_packed(items)
        padded, _ = ct.list_to_padded(items, 7.0)
        return (
            ct.packed_to_padded(packed, shapes, None, -1.0),
            ct.padded_to_packed(padded, shapes),
            *ct.packed_to_list(packed, shapes),
            *ct.padded_to_list(padded, shapes),
            ct.tile_to_packed(torch.stack([item.sum() for item in items]), shapes.prod(1)),
        )

    assert torch.autograd.gradcheck(there_and_back, batch)


def test_gradients_flow_through_large_items():
    batch = [torch.randn(length, 1, requires_grad=True) for length in (3000, 10)]
    ct.list_to_padded(batch, 5)[0].square().sum().backward()
    assert_equal([item.grad for item in batch], [2 * item.detach() for item in batch])


def test_max_shape_infers_and_is_checked():
    batch = [torch.ones(2, 3, 1), torch.ones(4, 1, 1)]
    for max_shape in ([6, -1], (6, None), torch.tensor([6, -1])):
        assert ct.list_to_padded(batch, 0, max_shape)[0].shape == (2, 6, 3, 1)
    with pytest.raises(ValueError, match="dim 0 of max_shape to be at least 4 for the tensor at index 1 but got 3"):
        ct.list_to_padded(batch, 0, [3, -1])
    with pytest.raises(ValueError, match="max_shape to have 2 sizes"):
        ct.list_to_padded(batch, 0, [4, 3, 1])


def test_a_large_padding_value_is_exact():
    assert ct.list_to_padded([torch.zeros(0, 1).long()], 2**62 + 1, [1])[0].item() == 2**62 + 1


def test_first_idx_may_pick_a_run_of_the_batch():
    batch = [torch.randn(length, 2) for length in (1, 2, 3, 4)]
    packed, shapes = ct.list_to_packed(batch)
    first_idx = ct.get_first_idx(shapes[:, 0])
    assert first_idx.tolist() == [0, 1, 3, 6, 10]
    assert_equal(ct.packed_to_list(packed, shapes[1:3], first_idx[1:4]), batch[1:3])


def test_tile_repeats_each_value():
    tiled = ct.tile_to_packed(torch.tensor([4, 5, 6], dtype=torch.int16), torch.tensor([2, 0, 1]))
    assert_equal(tiled, torch.tensor([[4], [4], [6]], dtype=torch.int16))


@pytest.mark.parametrize("convert", [ct.list_to_packed, lambda batch: ct.list_to_padded(batch, 0)])
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (torch.zeros(1, 1, 2), torch.zeros(1, 1, 1, 2), "tensors to have 3 dimensions but got 4"),
        (torch.zeros(1, 2), torch.zeros(0), "tensors to have 2 dimensions but got 1"),
        (torch.zeros(1, 2), torch.zeros(1, 3), "tensor to have last dimension 2 but got 3"),
        (torch.zeros(1, 2), torch.zeros(0, 3), "tensor to have last dimension 2 but got 3"),
        (torch.zeros(1, 2).long(), torch.zeros(1, 2), "tensor to have type torch.LongTensor but got torch.FloatTensor"),
        (torch.zeros(1, 2), torch.zeros(1, 2, device="meta"), "tensor to have type torch.FloatTensor but got .*meta.*"),
    ],
)
def test_a_list_that_does_not_fit_names_the_item(convert, first, second, message):
    with pytest.raises(ValueError, match=f"^Expected all {message} at index 1"):
        convert([first, second])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ct.list_to_packed([torch.zeros(1, 2), [1, 2]]), TypeError, "got list at index 1"),
        (lambda: ct.list_to_packed([torch.tensor(1)]), ValueError, "scalars"),
        (lambda: ct.packed_to_list(torch.zeros(3, 1), [[1], [1]]), ValueError, "2 rows.*got 3"),
        (lambda: ct.packed_to_list(torch.zeros(3, 1), [[2], [2]], [0, 2, 4]), ValueError, "4 rows.*got 3"),
        (lambda: ct.packed_to_list(torch.zeros(3, 1), [[1], [2]], [0, 2, 3]), ValueError, "first_idx"),
        (lambda: ct.packed_to_list(torch.zeros(3), [[3]]), ValueError, r"\(total, C\)"),
        (lambda: ct.padded_to_list(torch.zeros(1, 2, 1), [[3]]), ValueError, "at least 3 for the tensor at index 0"),
        (lambda: ct.padded_to_packed(torch.zeros(2, 2, 1), [[1]]), ValueError, "1 items"),
        (lambda: ct.list_to_padded([torch.zeros(1, 1).long()], 0.5), ValueError, "whole number as padding_value"),
        (lambda: ct.get_first_idx([1, -1]), ValueError, "negative"),
        (lambda: ct.get_first_idx([1.5]), ValueError, "integers"),
        (lambda: ct.tile_to_packed(torch.zeros(2), [1]), ValueError, "one value per tensor"),
    ],
)
def test_inconsistent_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
