"""What recent Pythons have added: value types, annotations, lazy imports and ways to run code."""

import builtins
import collections.abc
import dataclasses
import functools
import importlib
import sys
import textwrap
import typing

import numpy as np
import pytest
import torch
from support import write_script

import compmodel as cm
from compmodel.wire import guard

on_one_host = pytest.mark.parametrize("pair", ["shm"], indirect=True)
needs_3_14 = pytest.mark.skipif(sys.version_info < (3, 14), reason="new in Python 3.14")
needs_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="new in Python 3.15")

type Shape = tuple[int, ...]
type Pair[Item] = tuple[Item, Item]
Step = typing.NewType("Step", int)
frozendict = getattr(builtins, "frozendict", None)
UNSET = builtins.sentinel("UNSET") if frozendict else None


@on_one_host
def test_annotations_and_markers_arrive_as_themselves(pair):
    def check():
        from test_new_python import UNSET, Pair, Shape, Step

        markers = [UNSET, dataclasses.MISSING, dataclasses.KW_ONLY, Shape, Step, typing.Self, typing.NoDefault]
        markers.append(getattr(functools, "Placeholder", None))
        hints = [typing.Literal["a", 1], typing.Annotated[int, "metres"], Pair[int], Shape | None]
        hints += [collections.abc.Callable[[int], str], collections.abc.Sequence[int], typing.ClassVar[int]]
        hints.append(typing.Optional["Later"])  # noqa: F821
        got_markers, got_hints = cm.all_gather((markers, hints))[1 - cm.get_rank()]
        assert all(got is sent for got, sent in zip(got_markers, markers, strict=True))
        assert got_hints == hints
        cm.assert_same(
            [got_markers, got_hints, torch.ones(9000)] if cm.get_rank() else [markers, hints, torch.ones(9000)]
        )
        for differing in (markers[1:3], hints[:2], [typing.Literal[1], typing.Literal[2]], [Shape, Pair]):
            with pytest.raises(cm.MismatchError):
                cm.assert_same(differing[cm.get_rank()])

    pair.run(check)


@needs_3_14
@on_one_host
def test_a_template_string_travels(pair):
    def check():
        template = eval("t'loss {loss!r:>8}'", {"loss": torch.tensor(cm.get_rank())})
        got = cm.broadcast(template, 1)
        (field,) = got.interpolations
        assert (got.strings, field.value.item(), field.expression) == (("loss ", ""), 1, "loss")
        assert (field.conversion, field.format_spec) == ("r", ">8")
        cm.assert_same(got)
        with pytest.raises(cm.MismatchError):
            cm.assert_same(template)

    pair.run(check)


@needs_3_15
@on_one_host
def test_a_frozendict_is_a_container_and_a_key(pair):
    def check():
        rank = cm.get_rank()
        entries = [("a", torch.tensor([rank + 1])), ("b", [rank])]
        value = frozendict(entries[:: 1 if rank else -1])
        for got, a, b in [
            (cm.broadcast(value), [1], [0]),
            (cm.all_reduce(value), [3], [1]),
            (cm.all_gather_cat(value), [1, 2], [0, 1]),
        ]:
            assert (type(got), got["a"].tolist(), got["b"]) == (frozendict, a, b)
        key = frozendict([("x", 1), ("y", 2)][:: 1 if rank else -1])
        assert cm.all_reduce({key: 1, frozendict(): 2}) == {key: 2, frozendict(): 4}
        cm.assert_same({key: key})
        with pytest.raises(cm.MismatchError, match=r"value\['a'\]"):
            cm.assert_same(frozendict(a=rank))

    pair.run(check)


@on_one_host
def test_strings_of_any_length_are_joined_and_packed_numbers_are_not_reduced(pair):
    def check():
        rank, strings = cm.get_rank(), np.dtypes.StringDType()
        joined = cm.all_gather_cat(np.array([["a"], ["é" * 40, "b"]][rank], strings))
        assert (joined.dtype, joined.tolist()) == (strings, ["a", "é" * 40, "b"])
        assert cm.all_gather_cat(np.array([["x"] * (rank + 1)], strings), pad_value="").tolist() == [
            ["x", ""],
            ["x"] * 2,
        ]
        for dtype in (torch.float4_e2m1fn_x2, torch.uint4, torch.bits8):
            for length in (2, 100_000):
                packed = torch.full((length,), 7 + rank, dtype=torch.uint8).view(dtype)
                with pytest.raises(ValueError, match=f"no arithmetic for {dtype}"):
                    cm.all_reduce(packed)
                assert cm.broadcast(packed).view(torch.uint8)[-1] == 7
        with pytest.raises(ValueError, match="wire_dtype"):
            cm.all_reduce(torch.ones(2), wire_dtype=torch.float4_e2m1fn_x2)
        return cm.all_reduce(1)

    assert pair.run(check) == [2, 2]


def verdict_on(folder, source):
    """The guard's objection to `apply` in an installed module. Nothing calls that function."""
    (packages := folder / "site-packages").mkdir(exist_ok=True)
    name = f"installed_{abs(hash(source))}"
    write_script(packages, source, f"{name}.py")
    sys.path.append(str(packages))
    importlib.invalidate_caches()
    try:
        guard.check(importlib.import_module(name).apply)
    except guard.Refusal as refusal:
        return str(refusal)
    finally:
        sys.path.remove(str(packages))


@pytest.mark.parametrize(
    ("top", "body", "used"),
    [
        ("", "import os.path; os.system(x)", "posix.system"),
        ("import cProfile", "cProfile.run(x)", "run"),
        ("from pathlib import Path", "Path(x).unlink()", "unlink"),
        ("import concurrent.futures", "concurrent.futures.ProcessPoolExecutor()", "ProcessPoolExecutor"),
        ("import types; T = types.MappingProxyType({1: eval})", "T[1](x)", "builtins.eval"),
        ("import math", "return map(math.sqrt, x)", None),
        pytest.param("import sys", "sys.remote_exec(x, x)", "sys.remote_exec", marks=needs_3_14),
        pytest.param(
            "", "from concurrent import interpreters; interpreters.create()", "interpreters", marks=needs_3_14
        ),
        pytest.param("from concurrent import interpreters", "interpreters.create()", "create", marks=needs_3_14),
        pytest.param("from annotationlib import ForwardRef", "ForwardRef(x).evaluate()", "evaluate", marks=needs_3_14),
        pytest.param("import pathlib; P = pathlib.Path()", "P.move(x)", "Path.move", marks=needs_3_14),
        pytest.param("lazy import subprocess", "subprocess.run(x)", "subprocess.run", marks=needs_3_15),
        pytest.param("lazy from timeit import timeit as t", "t(x)", "timeit.timeit", marks=needs_3_15),
        pytest.param("lazy import profiling.tracing", "profiling.tracing.runctx(x)", "runctx", marks=needs_3_15),
        pytest.param("T = frozendict(a=eval)", "T['a'](x)", "builtins.eval", marks=needs_3_15),
        pytest.param("lazy import colorsys", "colorsys.rgb_to_hsv(*x)", None, marks=needs_3_15),
    ],
)
def test_the_guard_sees_each_way_to_run_code(tmp_path, top, body, used):
    verdict = verdict_on(tmp_path, f"{top}\ndef apply(x): {body}\n")
    assert verdict is None if used is None else f"{used}, so a message may not call it" in str(verdict)


@needs_3_15
@on_one_host
def test_a_class_arrives_from_a_module_that_the_receiver_imported_lazily(pair, tmp_path):
    write_script(tmp_path, "class Thing: pass", "imported_lazily.py")

    def check():
        sys.path.append(str(tmp_path))
        exec("lazy import imported_lazily", {})
        thing = None if cm.get_rank() else importlib.import_module("imported_lazily").Thing()
        assert ("imported_lazily" in sys.modules) == (thing is not None)
        return type(cm.broadcast(thing)).__name__

    assert pair.run(check) == ["Thing"] * 2


@needs_3_14
@on_one_host
def test_a_closure_with_deferred_annotations_travels_under_allow_pickle(pair):
    source = """
        def make(factor):
            def scale(x: Missing) -> list[Missing]:
                return factor * x
            return scale
    """

    def check():
        exec(textwrap.dedent(source), namespace := {"__name__": "notebook"})
        cm.allow_pickle()
        try:
            return cm.broadcast(namespace["make"](3 + cm.get_rank()))(2)
        finally:
            cm.allow_pickle(False)

    assert pair.run(check) == [6, 6]
