"""Compares values by type and bits. It shares no code with the product, whose results it judges."""

import dataclasses
import struct
from collections import OrderedDict, deque
from collections.abc import Mapping
from datetime import date

import numpy as np
import torch


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().resolve_conj().resolve_neg())
    return bytes(dense.reshape(-1).view(torch.uint8).tolist())


def attributes(value):
    """The public ones, in its `__dict__` or its slots."""
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return [(name, getattr(value, name, "unset")) for name in sorted(names) if not name.startswith("_")]


def assert_exact(actual, expected, path="value"):
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if expected is np.ma.masked:
        return
    if isinstance(expected, np.ma.MaskedArray):
        parts = [(a.data, np.ma.getmaskarray(a), a.fill_value, a.hardmask) for a in (actual, expected)]
        assert_exact(*parts, path)
        return
    if isinstance(expected, torch.Tensor | np.ndarray | dict | date | BaseException):
        assert_exact(attributes(actual), attributes(expected), f"the attributes of {path}")
    if isinstance(expected, torch.Tensor):
        facts = [(t.dtype, t.shape, t.layout, t.requires_grad) for t in (actual, expected)]
        assert facts[0] == facts[1], f"{path}: {facts[0]} is not {facts[1]}"
        if not expected.is_meta:
            assert bits(actual.to_dense()) == bits(expected.to_dense()), f"{path}: {actual} is not {expected}"
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        same = (
            actual.tolist() == expected.tolist() if expected.dtype.hasobject else actual.tobytes() == expected.tobytes()
        )
        assert same, f"{path}: {actual} is not {expected}"
    elif isinstance(expected, float | complex):
        packed = [struct.pack("dd", number.real, number.imag) for number in (actual, expected)]
        assert packed[0] == packed[1], f"{path}: {actual} is not {expected}"
    elif isinstance(expected, Mapping):
        in_order = list if isinstance(expected, OrderedDict) else set
        assert in_order(actual) == in_order(expected), f"{path}: the keys {list(actual)} are not {list(expected)}"
        for key in expected:
            assert_exact(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), f"{path}: length {len(actual)} is not {len(expected)}"
        for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            assert_exact(got, wanted, f"{path}[{index}]")
    elif isinstance(expected, BaseException):
        assert_exact((actual.args, vars(actual), str(actual)), (expected.args, vars(expected), str(expected)), path)
    elif dataclasses.is_dataclass(expected) and not isinstance(expected, type):
        for field in dataclasses.fields(expected):
            assert_exact(getattr(actual, field.name), getattr(expected, field.name), f"{path}.{field.name}")
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"
