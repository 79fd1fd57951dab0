"""One rule for a reduction's leaves, whatever their class, byte order, size, weight or ties."""

import enum
import gc
import math
import tracemalloc
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
from exact import assert_exact
from hypothesis import given, settings
from hypothesis import strategies as st

import compmodel as cm


class Tagged(torch.Tensor):
    pass


class Measured(np.ndarray):
    pass


def as_memmap(array, folder):
    mapped = np.memmap(folder / f"{cm.get_rank()}.bin", array.dtype, "w+", shape=array.shape)
    mapped[:] = array
    return mapped


# How to make each class of leaf from a plain array, and the class of its result.
CLASSES = {
    "array": (lambda a, _: a, np.ndarray),
    "swapped": (lambda a, _: a.astype(a.dtype.newbyteorder()), np.ndarray),
    "memmap": (as_memmap, np.ndarray),
    "matrix": (lambda a, _: a.view(np.matrix), np.matrix),
    "array subclass": (lambda a, _: a.view(Measured), Measured),
    "masked": (lambda a, _: np.ma.array(a), np.ma.MaskedArray),
    "tensor": (lambda a, _: torch.from_numpy(a), torch.Tensor),
    "tensor subclass": (lambda a, _: torch.from_numpy(a).as_subclass(Tagged), Tagged),
    "sparse": (lambda a, _: torch.from_numpy(a).to_sparse(), torch.Tensor),
}
REFERENCES = {"sum": np.sum, "product": np.prod, "min": np.min, "max": np.max, "any": np.any, "all": np.all}
WEIGHTS = st.sampled_from([0, 1, 3, 50000, 0.25, math.exp(-110), math.exp(90), 1e308, Fraction(1, 3)])


def result_dtype(op, dtype, is_tensor):
    if op in ("any", "all"):
        return np.dtype(bool)
    if op == "mean" and dtype.kind != "f":
        return np.dtype("f4" if is_tensor else "f8")
    return np.dtype("i8") if op in ("sum", "product") and dtype.kind == "b" else dtype


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("job", ["2-shm", "3-shm-tiny", "3-backend-tiny"], indirect=True)
def test_any_leaf_gives_what_one_process_gets_in_float64(job, tmp_path):
    @settings(max_examples=150)
    @given(
        name=st.sampled_from(list(CLASSES)),
        dtype=st.sampled_from(["?", "u1", "i2", "i4", "f2", "f4", "f8"]).map(np.dtype),
        op=st.sampled_from([*REFERENCES, "mean", "mean", "mean"]),
        # Either side of what travels in the first round, in one step, and in one chunk.
        length=st.sampled_from([1, 3, 40, 700, 9000]),
        weights=st.none() | st.tuples(*[WEIGHTS] * job.size).filter(any),
    )
    def check(name, dtype, op, length, weights):
        if name == "sparse" and op not in ("sum", "mean", "product"):
            op = "sum"
        # A mean's values fill their dtype, so that their sum would overflow it.
        top = (
            1
            if dtype.kind == "b"
            else 5
            if op != "mean"
            else {"u1": 255, "i2": 30000, "f2": 60000}.get(dtype.str[1:], 10**5)
        )
        stack = np.random.default_rng(length).integers(top // 2, top + 1, (job.size, 1, length)).astype(dtype)
        weights, (convert, kind) = weights if op == "mean" else None, CLASSES[name]

        def reduce():
            result = cm.all_reduce(
                convert(stack[cm.get_rank()], tmp_path), op, weight=weights and weights[cm.get_rank()]
            )
            assert type(result) is kind
            return result.to_dense().numpy() if isinstance(result, torch.Tensor) else np.asarray(result)

        shares = weights and [float(Fraction(weight) / sum(map(Fraction, weights))) for weight in weights]
        wide = stack.astype("f8")
        expected = np.average(wide, 0, shares) if op == "mean" else REFERENCES[op](wide, axis=0)
        first, *others = job.run(reduce)
        assert_exact(others, [first] * len(others))
        assert first.dtype == result_dtype(op, dtype, issubclass(kind, torch.Tensor))
        precision = np.finfo(first.dtype if first.dtype.kind == "f" else "f8")
        np.testing.assert_allclose(first, expected, 4 * precision.eps, precision.tiny)

    check()


@pytest.mark.parametrize(
    ("values", "weights", "expected"),
    [
        ([np.int32(100000)] * 2, [50000, 50001], np.float64(100000)),
        ([np.uint8(200), np.uint8(100)], None, np.float64(150)),
        ([np.float32(0.1)] * 2, [math.exp(-110), math.exp(-111)], np.float32(0.1)),
        ([1e300, 1e300], [1e308, 1e308], 1e300),
        ([1, 4], [Fraction(2, 3), Fraction(1, 3)], 2.0),
        ([Fraction(1), Fraction(2)], [Fraction(2, 3), Fraction(1, 3)], Fraction(4, 3)),
        ([np.array([2], ">i2"), np.array([4], "<i2")], None, np.array([3.0])),
        ([np.timedelta64(2, "s"), np.timedelta64(4, "s")], None, np.timedelta64(3, "s")),
    ],
)
def test_means_of_scalars_and_of_unlike_leaves(pair, values, weights, expected):
    got = pair.run(lambda: cm.all_reduce(values[cm.get_rank()], "mean", weight=weights and weights[cm.get_rank()]))
    assert_exact(got, [expected] * 2)


def test_an_element_that_any_rank_masks_is_masked(pair):
    def check():
        mine = np.ma.array([True, True], mask=[False, True]) if cm.get_rank() else np.array([True, True])
        return cm.all_reduce(mine).tolist()

    assert pair.run(check) == [[2, None]] * 2


@pytest.mark.parametrize("length", [4, 100_000])
def test_a_tensor_subclass_keeps_its_class_and_attributes_at_any_size(pair, length):
    def check():
        leaf = torch.ones(length).as_subclass(Tagged)
        leaf.unit = "m"
        for total in (cm.all_reduce(leaf), cm.all_reduce([leaf, 1], "mean", weight=2)[0]):
            assert (type(total), total.unit) == (Tagged, "m")
        assert cm.all_reduce(leaf, inplace=True) is leaf and leaf[0] == 2

    pair.run(check)


# Two leaves cut from a square, and whether they share memory.
TIES = {
    "apart": (lambda a: [a, a + 0], False),
    "interleaved": (lambda a: (lambda wide: [wide[:, ::2], wide[:, 1::2]])(np.repeat(a, 2, 1)), False),
    "same": (lambda a: [a, a], True),
    "transposed": (lambda a: [a, a.T], True),
    "shifted": (lambda a: (lambda tall: [tall[:-1], tall[1:]])(np.concatenate([a, a[:1]])), True),
}


def tied(name, rank, side, as_tensors):
    square = np.arange(side * side, dtype="f8").reshape(side, side) * (rank + 1)
    arrays = TIES[name][0](square)
    return list(map(torch.from_numpy, arrays)) if as_tensors else arrays


@pytest.mark.parametrize("job", ["2-shm", "3-backend-tiny"], indirect=True)
def test_leaves_that_are_tied_in_any_way_are_written_rightly_or_not_at_all(job):
    @settings(max_examples=120)
    @given(st.tuples(*[st.sampled_from(list(TIES))] * job.size), st.sampled_from([2, 70]), st.booleans(), st.booleans())
    def check(names, side, as_tensors, is_broadcast):
        def write():
            leaves = tied(names[cm.get_rank()], cm.get_rank(), side, as_tensors)
            try:
                (cm.broadcast if is_broadcast else cm.all_reduce)(leaves, inplace=True)
            except cm.MismatchError as error:
                assert "Tie the same tensors" in str(error)
                return False, list(map(np.asarray, leaves))
            return True, list(map(np.asarray, leaves))

        before = [tied(name, rank, side, False) for rank, name in enumerate(names)]
        sources = names[:1] if is_broadcast else names
        is_possible = all(name == source for name in names if TIES[name][1] for source in sources)
        expected = before[0] if is_broadcast else list(np.sum(before, 0))
        for rank, (is_written, leaves) in enumerate(job.run(write)):
            assert is_written == is_possible
            np.testing.assert_array_equal(leaves, expected if is_possible else before[rank])

    check()


def test_memory_that_would_be_written_twice_is_refused(pair):
    def check():
        x = torch.ones(6)
        for value, words in (([x, x.view(torch.int32)], "another dtype"), (x.unfold(0, 3, 1), "expanded")):
            with pytest.raises(ValueError, match=words):
                cm.all_reduce(value, inplace=True)
        with pytest.raises(cm.MismatchError):
            cm.all_reduce([x, None if cm.get_rank() else 1], inplace=True)
        return x.tolist()

    assert pair.run(check) == [[1] * 6] * 2


def test_a_function_may_write_into_tied_leaves(pair):
    def check():
        x = torch.tensor([cm.get_rank() + 1])
        return [leaf.item() for leaf in cm.all_reduce([x, x, x[:]], torch.Tensor.add_)]

    assert pair.run(check) == [[3] * 3] * 2


@pytest.mark.parametrize("length", [3, 40_000])
def test_out_takes_the_result(job, length):
    def check():
        size, x = cm.get_world_size(), torch.arange(length + 1.0)
        out = torch.zeros(length, 2)[:, 0]
        assert cm.all_reduce(x[1:], out=out) is out and torch.equal(out, x[1:] * size)
        expected = x[1:] * size
        assert torch.equal(cm.all_reduce(x[1:], out=x[:-1], async_op=True).result(), expected)
        assert torch.equal(cm.all_reduce(x[:-1], "mean", out=x[1:]), expected)
        with pytest.raises(ValueError, match="out= must be torch.float32"):
            cm.all_reduce(x.long(), "mean", out=x.long())

    job.run(check)


class Key:
    """All print alike."""

    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return "Key"

    def __eq__(self, other):
        return self.name == other.name

    def __hash__(self):
        return hash(self.name)


class Split(enum.Enum):
    TRAIN, TEST = 1, 2


def test_keys_pair_by_equality_and_not_by_how_they_print(pair):
    def check():
        rank = cm.get_rank()
        with pytest.raises(cm.MismatchError, match="lacks this key"):
            cm.all_reduce({Key(rank): 1})
        with pytest.raises(cm.MismatchError, match="lacks this key"):
            cm.broadcast({Key(rank): torch.ones(1)}, inplace=True)
        entries = [(Key("a"), torch.tensor(1)), (Key("b"), torch.tensor(10)), (Split.TEST, 100), ((1, "x"), 1000)]
        value = dict(entries[:: 1 if rank else -1])
        assert cm.all_reduce(value) == {key: 2 * number for key, number in entries}
        assert cm.broadcast(value, inplace=True) == dict(entries)

    pair.run(check)


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_the_caches_keep_neither_memory_nor_objects(pair):
    def check():
        key, function = Key("a"), lambda a, b: a + b
        references = [weakref.ref(key), weakref.ref(function)]
        cm.all_reduce({key: 1})
        cm.all_reduce(1, function)
        del key, function
        tracemalloc.start()
        for call in range(6):
            cm.all_reduce({f"{call}/{index}": 1 for index in range(10_000)})
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert [reference() for reference in references] == [None, None]
        assert kept < 12 * 2**20

    pair.run(check)


def test_a_tensor_whose_storage_was_freed_is_refused(pair):
    def check():
        tensor = torch.ones(9)[2:]
        tensor.untyped_storage().resize_(0)
        for call in (cm.all_reduce, lambda value: cm.broadcast(value, inplace=True)):
            with pytest.raises(ValueError, match="freed"):
                call([tensor])

    pair.run(check)
