"""`assert_same`."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from catalogue import KINDS, Config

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
