"""Containers that a reduction or a join rebuilds hold the results, their settings, and nothing that is stale."""

import collections
import dataclasses
import functools
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree

import compmodel as cm
from compmodel import limits


class Namespace(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    """It sets an attribute for each entry, and its constructor takes something else."""

    def __init__(self, prefix="", entries=()):
        super().__init__(entries)
        self.prefix = prefix + ""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        vars(self)[key] = value


class Totalled(collections.UserDict):
    def __init__(self, entries, window=1):
        super().__init__(entries)
        self.window, self.total = window, self["a"] + self["b"]


class Vector(tuple):
    def __new__(cls, *values):
        return super().__new__(cls, values)

    def __getnewargs__(self):
        return tuple(self)


class Labelled(list):
    def __init__(self, label, values):
        super().__init__(values)
        self.label = label


@dataclasses.dataclass
class Cached:
    a: object
    b: object

    @functools.cached_property
    def total(self):
        return self.a + self.b


@dataclasses.dataclass(frozen=True)
class Derived:
    a: object
    b: object

    def __post_init__(self):
        object.__setattr__(self, "total", self.a + self.b)


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object
    b: object


class Registered:
    def __init__(self, a, b):
        self.a, self.b, self.total = a, b, a + b


_pytree.register_pytree_node(Registered, lambda node: ([node.a, node.b], None), lambda values, _: Registered(*values))


class Forward(NamedTuple):
    a: object
    b: object


class Backward(NamedTuple):
    b: object
    a: object


def read(container):
    assert container.total is not None
    return container


def by_name(node):
    return node.a, node.b


def by_key(node):
    return node["a"], node["b"]


# How to make each container from two entries, and every way to read those two back.
CONTAINERS = {
    "namespace": (lambda a, b: Namespace(a=a, b=b), [by_key, by_name]),
    "mirrored": (lambda a, b: Mirrored("x", {"a": a, "b": b}), [by_key, by_name]),
    "totalled": (lambda a, b: Totalled({"a": a, "b": b}, window=7), [by_key]),
    "default": (lambda a, b: collections.defaultdict(list, a=a, b=b), [by_key]),
    "vector": (Vector, [tuple]),
    "labelled": (lambda a, b: Labelled("x", [a, b]), [tuple]),
    "cached": (lambda a, b: read(Cached(a, b)), [by_name]),
    "derived": (Derived, [by_name]),
    "slotted": (Slotted, [by_name]),
    "registered": (Registered, [by_name]),
    "named": (lambda a, b: (Backward if cm.get_rank() else Forward)(a=a, b=b), [by_name]),
    "struct": (lambda a, b: torch.return_types.max([a, b]), [tuple, lambda node: (node.values, node.indices)]),
}
CALLS = {
    "sum": (cm.all_reduce, sum),
    "function": (lambda value: cm.all_reduce(value, torch.add), sum),
    "cat": (cm.all_gather_cat, torch.cat),
    "skip": (
        lambda value: cm.all_reduce({"x": value, **({"y": 1} if cm.get_rank() else {})}, missing="skip")["x"],
        sum,
    ),
    "absent": (lambda value: cm.all_reduce(value if cm.get_rank() else None, missing="skip"), lambda parts: parts[1]),
}


@pytest.mark.parametrize("job", ["2-shm", "2-shm-tiny"], indirect=True)
def test_any_container_holds_the_result_however_it_is_read(job):
    def check(name, call, length, is_nested):
        (make, readers), (collective, combine) = CONTAINERS[name], CALLS[call]
        if name == "labelled" and call == "cat":  # A list is extended.
            return
        parts = [(torch.full((length,), rank + 1.0), torch.full((length,), rank + 10.0)) for rank in range(2)]
        a, b = (combine(column) for column in zip(*parts, strict=True))
        value = make(*parts[cm.get_rank()])
        result = collective({"in": value})["in"] if is_nested else collective(value)
        assert type(result) is type(value) or (name, call) == ("named", "absent")
        for reader in readers:
            torch.testing.assert_close(reader(result), (a, b))
            torch.testing.assert_close(reader(value), parts[cm.get_rank()])
        torch.testing.assert_close(getattr(result, "total", a + b), a + b)
        for setting in ("prefix", "window", "default_factory", "label"):
            assert getattr(result, setting, None) == getattr(value, setting, None)

    @settings(max_examples=200)
    @given(st.sampled_from(list(CONTAINERS)), st.sampled_from(list(CALLS)), st.sampled_from([1, 9000]), st.booleans())
    def run(name, call, length, is_nested):
        job.run(check, name, call, length, is_nested)

    run()


def test_numbers_that_follow_from_the_entries_are_worked_out_again(pair):
    def check():
        n = cm.get_rank() + 1
        totals = [cm.all_reduce(CONTAINERS[name][0](n, 10 * n)).total for name in ("totalled", "cached", "derived")]
        return totals, cm.all_reduce(Mirrored("x", {"a": n})).a

    assert pair.run(check) == [([33] * 3, 3)] * 2


def test_a_container_that_cannot_be_renewed_is_refused(pair):
    @dataclasses.dataclass
    class Scaled:
        loss: float
        scale: dataclasses.InitVar[float]

        def __post_init__(self, scale):
            self.scaled = self.loss * scale

    def check():
        with pytest.raises(cm.UnsupportedValueError, match="InitVars"):
            cm.all_reduce(Scaled(1.0, 2.0))
        return cm.all_reduce(1)

    assert pair.run(check) == [2, 2]


@dataclasses.dataclass
class Accuracy:
    correct: int
    seen: int

    def value(self):
        if not hasattr(self, "_value"):
            self._value = self.correct / self.seen
        return self._value

    def rename(self, name):
        self.name = name


@dataclasses.dataclass(frozen=True)
class MemoizedAccuracy:
    correct: int
    seen: int

    def __post_init__(self):
        object.__setattr__(self, "_memo", {})

    def value(self):
        return self._memo.setdefault("value", self.correct / self.seen)


class AccuracyDict(dict):
    cached = None

    def value(self):
        self.cached = self.cached or self["correct"] / self["seen"]
        return self.cached


@dataclasses.dataclass
class RunningAccuracy:
    correct: int
    seen: int

    def __post_init__(self):
        self.latest = 0.0

    def update(self):
        self.latest = self.correct / self.seen


@dataclasses.dataclass(slots=True)
class SlottedAccuracy:
    correct: int
    seen: int
    _value: float | None = dataclasses.field(default=None, init=False)
    _losses: float | None = dataclasses.field(default=None, init=False)

    def value(self):
        if self._value is None:
            self._value = self.correct / self.seen
        return self._value

    def add(self, loss):
        self._losses = loss if self._losses is None else self._losses + loss


def test_what_a_method_has_cached_is_forgotten_or_refused(pair):
    def check():
        counts = {"correct": [1, 9][cm.get_rank()], "seen": 10}
        for kind in (Accuracy, MemoizedAccuracy, AccuracyDict):
            own = kind(**counts)
            assert (own.value(), cm.all_reduce(own).value(), own.value()) == (own.value(), 0.5, counts["correct"] / 10)
        (named := Accuracy(**counts)).rename("top-1")
        assert cm.all_reduce(named).name == "top-1"
        (running := RunningAccuracy(**counts)).update()
        with pytest.raises(cm.UnsupportedValueError, match="its attribute latest"):
            cm.all_reduce(running)
        (slotted := SlottedAccuracy(**counts)).add(1.5)
        total = cm.all_reduce(slotted)
        assert (total.value(), total._losses) == (0.5, 3)
        slotted.value()
        with pytest.raises(cm.UnsupportedValueError, match="its field _value on demand"):
            cm.all_reduce(slotted)

    pair.run(check)


def test_nesting_is_walked_to_its_limit_and_refused_past_it(pair):
    def nested(depth, leaf):
        for _ in range(depth):
            leaf = {"in": leaf}
        return leaf

    def check():
        calls = [cm.all_reduce, cm.all_gather_cat, lambda value: cm.broadcast(value, inplace=True)]
        calls += [lambda value: cm.all_reduce(value, torch.add), lambda value: cm.all_reduce(value, missing="skip")]
        for call in calls:
            leaf = torch.ones(1, requires_grad=bool(cm.get_rank()))  # The layouts differ.
            result = call(nested(limits.MAX_NESTING, leaf))
            for _ in range(limits.MAX_NESTING):
                result = result["in"]
            assert result.sum() in (1, 2)
            for depth in (5000, 50_000):
                with pytest.raises(cm.UnsupportedValueError, match="nested"):
                    call(nested(depth, leaf))

    pair.run(check)
