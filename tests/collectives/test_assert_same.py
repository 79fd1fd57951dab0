"""`assert_same`."""

import collections
import dataclasses
import functools
import math
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from catalogue import KINDS, Colour, Config, Measured, Slotted, SlottedTensor, Tagged, Tally, labelled

import compmodel as cm


def test_equal_values_pass_however_they_were_built(job):
    def check():
        order = [1, -1][cm.get_rank() % 2]
        text = "ab" * 2
        cycle = [math.nan]
        cycle.append(cycle)
        grid = torch.arange(6.0).reshape(2, 3)
        cm.assert_same([make() for make in KINDS])
        cm.assert_same(
            {
                **dict([("x", 1), (frozenset("abc"), 2)][::order]),
                "set": set(["a", "b", "c", 0, 8][::order]),
                "shared or not": [text, text if order == 1 else "".join(["ab", "ab"])],
                "strides": grid if order == 1 else grid.T.contiguous().T,
                "object": Config(**dict([("p", 1), ("q", 2)][::order])),
                "cycle": cycle,
            }
        )

    job.run(check)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (
            [{"a": 1, "lr": [0.1], "z": 1}, {"a": 1, "lr": [0.2], "z": 2}],
            r"value\['lr'\]\[0\] in.*rank 0 +0.1.*rank 1 +0.2",
        ),
        ([1, 1.0], r"value in.*rank 1 +1.0"),
        ([0.0, -0.0], "-0.0"),
        ([{"a": 1}, {"a": 1, "b": None}], r"value\['b'\].*rank 0 +nothing"),
        ([Config(seed=1), Config(seed=2)], r"value\.seed"),
        ([[torch.zeros(9000)], [torch.eye(9000, 1)[:, 0]]], r"value\[0\].*float32 of shape \(9000,\)"),
        ([np.float32(1), np.float32(2)], "value"),
        ([{1, 2}, {1, 3}], "set of 2"),
        (["a" * 999, "a" * 998 + "b"], "of length 999"),
    ],
)
def test_the_first_difference_is_named(pair, values, words):
    def check():
        with pytest.raises(cm.MismatchError, match=f"(?s)disagree on .*{words}"):
            cm.assert_same(values[cm.get_rank()])
        assert cm.all_reduce(1) == 2

    pair.run(check)


@dataclasses.dataclass
class Run:
    name: str = "a"

    @functools.cached_property
    def seed(self):
        return cm.get_rank()


class Table(dict):
    pass


class Row(list):
    pass


class Names(set):
    pass


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def scale(self, number):
        return self.factor * number


def ring(labels):
    nodes = [types.SimpleNamespace(label=label) for label in labels]
    for index, node in enumerate(nodes):
        node.next = nodes[(index + 1) % len(nodes)]
    return nodes[0]


def clique(labels):
    nodes = list(map(Scaler, labels))
    for node in nodes:
        node.neighbours = set(nodes) - {node}
    return nodes[0]


def quantized(scale=0.5, last=0.0):
    return torch.quantize_per_tensor(torch.tensor([0.0] * 39999 + [last]), scale, 0, torch.qint8)


def over_noise(rank, dtype, values):
    """An array whose padding bytes depend on the rank."""
    array = np.full(len(values) * np.dtype(dtype).itemsize, rank, np.uint8).view(dtype)
    if array.dtype.names:
        for name, column in zip(array.dtype.names, zip(*values, strict=True), strict=True):
            array[name] = column
    else:
        array[:] = values
        if np.finfo(dtype).nmant == 63:
            array.view(np.uint8).reshape(-1, np.dtype("g").itemsize)[:, 10:] = rank
    return array


def sparse(indices, values):
    return torch.sparse_coo_tensor([indices], values, (3,), check_invariants=True)


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.ones(length, 2) for length in lengths], layout=torch.jagged)


DATED = np.dtype([("flag", "u1"), ("day", "M8[D]")], align=True)
# Each makes a value from a rank, with the place at which two ranks' values differ.
DIFFERENT = [
    (lambda r: labelled(Run(), extra=r), r"value\.extra"),
    (lambda r: labelled(run := Run(), read=run.seed * 0), r"value\.seed"),
    *(
        (lambda r, make=make: labelled(make(), unit=r), r"value\.unit")
        for make in (Table, Row, Names, Tally, collections.Counter, collections.OrderedDict, quantized)
    ),
    (lambda r: labelled(torch.ones(2), unit=r), r"value\.unit"),
    (lambda r: labelled(torch.ones(2).as_subclass(SlottedTensor), unit=r), r"value\.unit"),
    (lambda r: labelled(np.ones(2).view(Measured), unit=r), r"value\.unit"),
    (lambda r: labelled(np.ma.ones(2), unit=r), r"value\.unit"),
    (Slotted, r"value\.code"),
    (lambda r: torch.ones(2).as_subclass([torch.Tensor, Tagged][r]), "value"),
    (lambda r: torch.nn.Parameter(torch.ones(2), requires_grad=bool(r)), "value.*"),
    (lambda r: collections.defaultdict([list, set][r]), "value.*"),
    (lambda r: collections.OrderedDict([("a", 1), ("b", 2)][:: 1 - 2 * r]), r"value\.keys\(\)\[0\]"),
    (lambda r: {Colour.RED: r}, r"value\.<entries>\[1\]"),
    (lambda r: {(1, "a"): r}, r"value\[\(1, 'a'\)\]"),
    (lambda r: Scaler(r).scale, r"value\.__self__\.factor"),
    (lambda r: functools.partial([min, max][r]), "value.*"),
    (lambda r: math.copysign(math.nan, r - 0.5), "value"),
    (lambda r: ring([0] * 30 + [r]), r"value(\.next){30}\.label"),
    (lambda r: clique([*range(20), 20 + r]), r"value\.neighbours.*"),
    (lambda r: quantized(scale=1 + r), r"value\.q_scale\(\)"),
    (lambda r: quantized(last=r), r"value\.int_repr\(\)"),
    (lambda r: np.longdouble(1) + r * np.finfo("g").eps, "value"),
    (lambda r: over_noise(0, DATED, [(1, r)]), r"value\['day'\]"),
    (lambda r: np.ma.masked_array([1, 2], [0, r]), r"value\.mask"),
    (lambda r: sparse([r], [1.0]), r"value\.indices\(\)"),
    (lambda r: jagged(1 + r, 2 - r), r"value\[0\]"),
]
SAME = [
    lambda r: quantized(),
    lambda r: [over_noise(r, dtype, [1, 2]) for dtype in (np.longdouble, np.clongdouble)],
    lambda r: [array := over_noise(r, DATED, [(1, 5), (2, 6)]), array[0]],
    lambda r: sparse([0, 2], [3.0, 4.0]).coalesce() if r else sparse([2, 0, 0], [4.0, 1.0, 2.0]),
    lambda r: np.ma.masked_array([1, 2], [0, 0] if r else np.ma.nomask),
    lambda r: (tensor := jagged(1, 2), r and tensor.to_padded_tensor(0) is None)[0],
    lambda r: (run := Run(), r and run.seed)[0],
    lambda r: Names([0, 8][:: 1 - 2 * r]),
    lambda r: collections.Counter(["ab", "ba"][r]),
    lambda r: clique([0, *range(1, 20)[:: 1 - 2 * r]]),
    lambda r: functools.reduce(lambda inner, _: [inner, inner[:] if r else inner], range(60), []),
]


def test_every_part_of_a_value_counts(pair):
    def check():
        warnings.simplefilter("ignore")
        for make, place in DIFFERENT:
            cm.assert_same([make(0), torch.ones(9000)] if "seed" not in place else None)
            with pytest.raises(cm.MismatchError, match=f"disagree on {place} in"):
                cm.assert_same(make(cm.get_rank()))

    pair.run(check)


def test_how_a_value_is_stored_does_not_count(pair):
    def check():
        warnings.simplefilter("ignore")
        for index, make in enumerate(SAME):
            cm.assert_same(make(cm.get_rank()), tag=index)

    pair.run(check)


def test_tables_are_compared_by_their_contents(pair):
    for package in ("pandas", "pyarrow", "scipy"):
        pytest.importorskip(package)

    def check():
        import pandas as pd
        import pyarrow as pa
        import scipy.sparse

        rank = cm.get_rank()

        def frame(last=3):
            made = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, last]} if rank else {"a": [1.0, 2.0]})
            if not rank:
                made["b"] = [3.0, last]
            made["n"] = pd.arrays.IntegerArray(np.array([1, rank]), np.array([False, True]))
            made["s"] = pd.Series(["-"] * rank + ["x", None], dtype="string").array[rank:]
            made["c"] = pd.Categorical(["x", "y"])
            return made.set_axis(pd.date_range("2020", periods=2, tz="UTC"))

        def table(last=3):
            return pa.table({"a": pa.chunked_array([[1, None], [last]] if rank else [[1, None, last]])})

        def matrix(last=3):
            places = ([0, 0], [0, 1] if rank else [1, 0])
            return scipy.sparse.coo_array(([1, last] if rank else [last, 1], places))

        cm.assert_same([frame(), frame()["n"], frame().set_index(["s", "c"]), table(), matrix()])
        renamed = frame().rename(columns={"a": "az"[rank]}), frame().rename_axis("az"[rank]), frame()["a"].rename(rank)
        retyped = frame().astype({"c": pd.CategoricalDtype(["x", "y"], ordered=bool(rank))})
        for value in (frame(rank), table(rank), matrix(rank), retyped, *renamed):
            with pytest.raises(cm.MismatchError):
                cm.assert_same(value)

    pair.run(check)


def test_closures_are_compared_by_what_they_hold(pair):
    def check():
        def scaling(factor):
            return lambda number: factor * number

        cm.allow_pickle()
        try:
            cm.assert_same([scaling(2), {1, 9} if cm.get_rank() else {9, 1}, torch.ones(9000)])
            for value in (scaling(cm.get_rank()), [lambda: 1, lambda: 2][cm.get_rank()]):
                with pytest.raises(cm.MismatchError):
                    cm.assert_same(value)
        finally:
            cm.allow_pickle(False)

    pair.run(check)


def test_paths_are_the_same_however_they_were_joined(pair):
    def check():
        cm.assert_same(Path("runs", "7") if cm.get_rank() else Path("runs/7"))
        with pytest.raises(cm.MismatchError, match="runs/1"):
            cm.assert_same(Path("runs", str(cm.get_rank())))

    pair.run(check)


def test_entries_whose_keys_print_alike_are_all_compared(pair):
    def check():
        with pytest.raises(cm.MismatchError, match=r"value\[nan\]"):
            cm.assert_same({float("nan"): cm.get_rank(), float("nan"): 0})

    pair.run(check)


def test_a_partial_is_its_function_and_arguments(pair):
    def check():
        cm.assert_same(cm.broadcast(functools.partial(max, 1, key=abs)))
        with pytest.raises(cm.MismatchError, match=r"value.keywords\['default'\]"):
            cm.assert_same(functools.partial(max, default=cm.get_rank()))

    pair.run(check)
