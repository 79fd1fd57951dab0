"""`all_gather_cat`."""

import numpy as np
import pytest
import torch
from catalogue import Batch
from exact import assert_exact

import compmodel as cm


def test_uneven_results_are_joined_leaf_by_leaf(job):
    def part(rows):
        return {
            "logits": torch.tensor(rows)[:, None].expand(-1, 700) * 1.0,
            "ids": rows,
            "more": Batch(np.array(rows, int)),
        }

    def check():
        rank, size = cm.get_rank(), cm.get_world_size()
        shards = [[0, 1, 2], [], list(range(3, 40))][:size]
        assert_exact(cm.all_gather_cat(part(shards[rank])), part([row for shard in shards for row in shard]))
        scalars = cm.all_gather_cat((rank, str(rank), torch.tensor(rank), None))
        assert_exact(scalars, (list(range(size)), list("012"[:size]), torch.arange(size), None))

    job.run(check)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([torch.ones(0, 4), torch.ones(3, 4)], {}, torch.ones(3, 4)),
        ([None, {"a": torch.ones(2), "b": ["x"]}], {}, {"a": torch.ones(2), "b": ["x"]}),
        ([torch.empty(0), torch.ones(1, 2, dtype=torch.int8)], {}, torch.ones(1, 2, dtype=torch.int8)),
        ([torch.empty(0), {"a": 1}], {}, {"a": [1]}),
        ([None, torch.ones(0, 4)], {}, torch.ones(0, 4)),
        ([None, None], {}, None),
        ([[], []], {}, []),
        ([{"a": [1], "b": [2]}, {"b": [4], "a": [3]}], {}, {"a": [1, 3], "b": [2, 4]}),
        ([torch.zeros(2, 1), torch.ones(2, 2)], {"dim": -1}, torch.tensor([[0.0, 1, 1]] * 2)),
        ([torch.tensor([[1]]), torch.tensor([[2, 3]])], {"pad_value": 0}, torch.tensor([[1, 0], [2, 3]])),
        ([np.ones((1, 0)), np.ones((1, 1))], {"pad_value": -1}, np.array([[-1.0], [1.0]])),
        ([np.array(["a"]), np.array(["bcd"])], {}, np.array(["a", "bcd"])),
    ],
)
def test_rules(pair, values, options, expected):
    assert_exact(pair.run(lambda: cm.all_gather_cat(values[cm.get_rank()], **options)), [expected] * 2)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([torch.ones(1, 2), torch.ones(1, 3)], r"shape \(1, 2\).*shape \(1, 3\).*pad_value"),
        ([torch.ones(1), torch.ones(1).long()], "one dtype"),
        ([torch.ones(1), torch.ones(1, 1)], "same number of dimensions"),
        ([{"a": [1]}, {"b": [1]}], r"value\['a'\].*rank 1 +lacks this key"),
        ([[1], torch.ones(1)], "cannot be joined"),
    ],
)
def test_what_cannot_be_joined(pair, values, words):
    def check():
        with pytest.raises(cm.MismatchError, match=f"(?s){words}"):
            cm.all_gather_cat(values[cm.get_rank()])
        assert cm.all_reduce(1) == 2

    pair.run(check)


def test_a_pad_value_that_does_not_fit_leaves_the_group_usable(pair):
    def check():
        with pytest.raises(cm.MismatchError, match="pad_value=-100"):
            cm.all_gather_cat(torch.ones(1, cm.get_rank() + 1, dtype=torch.uint8), pad_value=-100)
        assert cm.all_reduce(1) == 2

    pair.run(check)


def test_large_tensors_are_joined_as_small_ones_are(pair):
    def part(rank):
        return torch.arange(600 * (500 + rank), dtype=torch.float32).view(600, -1) + rank

    def check():
        rank = cm.get_rank()
        assert torch.equal(cm.all_gather_cat(part(rank), -1), torch.cat([part(0), part(1)], -1))
        assert torch.equal(cm.all_gather_cat({"t": part(rank).T})["t"], torch.cat([part(0).T, part(1).T]))
        with pytest.raises(cm.MismatchError, match="Only dimension 0 may differ"):
            cm.all_gather_cat(part(rank))
        with pytest.raises(cm.MismatchError, match="one dtype"):
            cm.all_gather_cat(part(0).double() if rank else part(0))

    pair.run(check)


def test_masks_are_kept(pair):
    def check():
        rank = cm.get_rank()
        rows = np.ma.array([[1, 2, 3][: rank + 2]], mask=[[0, 1, 0][: rank + 2]])
        return cm.all_gather_cat(rows[0]).tolist(), cm.all_gather_cat(rows, pad_value=0).tolist()

    assert pair.run(check) == [([1, None, 1, None, 3], [[1, None, 0], [1, None, 3]])] * 2


def test_a_tensor_as_pad_value_is_read_at_each_call(pair):
    def check():
        pad, row = torch.tensor(0), torch.ones(1, cm.get_rank() + 1)
        return [cm.all_gather_cat(row, pad_value=pad.add_(1))[0, 1].item() for _ in range(2)]

    assert pair.run(check) == [[1, 2]] * 2
