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


def test_each_key_has_its_own_pad_value_on_either_side(pair):
    def check(side):
        ids = torch.arange(1, 2 + cm.get_rank())[None]
        batch = {"ids": ids, "mask": torch.ones_like(ids), "more": {"ids": ids.numpy()}, "label": ids[:, 0]}
        with pytest.raises(cm.MismatchError, match=r"(?s)value\['mask'\].*pad_value has its key"):
            cm.all_gather_cat(batch, pad_value={"ids": 9})
        pads = (
            {"ids": 9, "mask": 0, "more": {"ids": -1}} if cm.get_rank() else {"more": {"ids": -1}, "mask": 0, "ids": 9}
        )
        joined = cm.all_gather_cat(batch, pad_value=pads, pad_side=side)
        return [joined["ids"][0].tolist(), joined["mask"][0].tolist(), joined["more"]["ids"][0].tolist()]

    assert pair.run(check, "right") == [[[1, 9], [1, 0], [1, -1]]] * 2
    assert pair.run(check, " Left") == [[[9, 1], [0, 1], [-1, 1]]] * 2


def test_pad_values_that_compare_equal_stay_apart(pair):
    def check():
        row = torch.ones(1, cm.get_rank() + 1)
        return [cm.all_gather_cat(row, pad_value=zero)[0, 1].signbit().item() for zero in (0.0, -0.0)]

    assert pair.run(check) == [[False, True]] * 2


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantized_tensors_are_joined_only_at_one_scale(pair):
    def check():
        def quantized(scale):
            return torch.quantize_per_tensor(torch.tensor([1.0]), scale, 0, torch.quint8)

        with pytest.raises(cm.MismatchError, match="dequantize"):
            cm.all_gather_cat(quantized([0.01, 1.0][cm.get_rank()]))
        return cm.all_gather_cat(quantized(0.5)).dequantize().tolist()

    assert pair.run(check) == [[1, 1]] * 2


def test_jagged_tensors_are_joined_along_their_batch(pair):
    def rows(rank):
        return [torch.full((length, 2), float(rank)) for length in range(1, rank + 3)]

    def check():
        jagged = torch.nested.nested_tensor(rows(cm.get_rank()), layout=torch.jagged)
        joined = cm.all_gather_cat({"tokens": jagged})["tokens"]
        assert joined.layout is torch.jagged
        assert_exact(list(joined.unbind()), rows(0) + rows(1))
        with pytest.raises(cm.MismatchError, match="dim=0"):
            cm.all_gather_cat(jagged, 1)

    pair.run(check)


def test_the_shards_of_a_data_frame_join_to_the_whole(trio):
    def check():
        import pandas as pd

        for length in (2, 7):
            frame = pd.DataFrame({"n": range(length), "kind": pd.Categorical(["a", "b"] * 4)[:length]})
            pd.testing.assert_frame_equal(cm.all_gather_cat(cm.shard(frame)), frame)
            pd.testing.assert_series_equal(cm.all_gather_cat({"n": cm.shard(frame["n"])})["n"], frame["n"])
        for odd in (frame[["n"]], frame.astype({"n": float})):
            with pytest.raises(cm.MismatchError, match="same columns"):
                cm.all_gather_cat(odd if cm.get_rank() == 1 else frame)

    trio.run(check)


def test_a_tensordict_is_walked_and_keeps_its_batch_size_right(pair):
    def check():
        from tensordict import TensorDict

        def batch(rank, rows, width=2):
            # Rows and columns are equally many, which makes the batch size ambiguous from the shapes alone.
            inner = TensorDict({"mask": torch.ones(rows, width)}, [rows])
            entries = {"x": torch.full((rows, width), float(rank)), "inner": inner}
            return TensorDict(dict(reversed(entries.items())) if rank else entries, [rows])

        rank = cm.get_rank()
        total = cm.all_reduce(batch(rank, 2))
        assert (type(total), total.batch_size, total["x"][0, 0], total["inner", "mask"][0, 0]) == (
            TensorDict,
            (2,),
            1,
            2,
        )
        assert cm.broadcast(batch(rank, 2), 1, inplace=True)["x"][0, 0] == 1
        named = batch(rank, 2 + rank).set_non_tensor("name", f"rank {rank}")
        joined = cm.all_gather_cat(named)
        assert (joined.batch_size, joined["inner"].batch_size, joined["x"][:, 0].tolist()) == (
            (5,),
            (5,),
            [0, 0, 1, 1, 1],
        )
        assert (joined[0]["name"], joined[-1]["name"]) == ("rank 0", "rank 1")
        assert cm.all_gather_cat([None, batch(1, 2)][rank]).batch_size == (2,)
        padded = cm.all_gather_cat(batch(rank, 2, 2 + rank), pad_value={"x": 7, "mask": 0})
        assert (padded.batch_size, padded["x"][0].tolist()) == ((4,), [0, 0, 7])
        assert cm.scatter(batch(0, 2)).batch_size == ()
        with pytest.raises(cm.MismatchError, match="one dtype"):
            cm.all_gather_cat(batch(rank, 2).to([torch.float32, torch.int64][rank]))

    pair.run(check)


@pytest.mark.parametrize("rows", [2, 9000])
def test_out_takes_the_result_even_if_it_holds_the_value(job, rows):
    def check():
        rank, size = cm.get_rank(), cm.get_world_size()
        expected = torch.arange(size).repeat_interleave(rows)[:, None].expand(-1, 2)
        for out in (torch.zeros(size * rows, 2, dtype=torch.int64), torch.zeros(2, size * rows, dtype=torch.int64).T):
            assert cm.all_gather_cat(out[-rows:].fill_(rank), out=out) is out
            assert torch.equal(out, expected)
        with pytest.raises(ValueError, match="out= must be torch.int64 of shape"):
            cm.all_gather_cat(torch.full((rows, 2), rank), out=torch.zeros(1))
        assert cm.all_reduce(1) == size

    job.run(check)
