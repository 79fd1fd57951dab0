"""What can be a member, in one process: each comes back exactly, and in place."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import random
import struct
import threading
import typing
import uuid
import zoneinfo
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import linear
from torch import nn
from torch.optim import lr_scheduler

import compmodel as cm
from compmodel.checkpoints.capture import Drafter, Members
from compmodel.collectives.fingerprint import labels_by_path
from compmodel.workspace import EagerTensor, Workspace


@dataclasses.dataclass
class Progress:
    best: float = 0.0
    history: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    weights: torch.Tensor


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


class Pair(typing.NamedTuple):
    left: int
    right: object


class Meter:
    def __init__(self, total=0):
        self.total = total


class Tagged(torch.Tensor):
    pass


def cycle():
    value = {"shared": (shared := [1]), "again": shared}
    value["itself"] = value
    return value


def with_attribute(tensor):
    tensor.note = "kept"
    return tensor


GRID = torch.arange(24.0).view(2, 3, 2, 2)
VALUES = {
    "atoms": [None, True, -0.0, 2**64, -(10**5000), "\ud83d\ude00 é\n", b"\0\xff", 1 + 2j, bytearray(b"a")],
    "nan": [struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0], float("inf"), 1.0],
    "keys": {1: torch.ones(1), "1": torch.zeros(1), (1, 2): 3, None: 4, "a.b": torch.ones(2), "a": {"b": GRID}},
    "looks like a node": {"tensor": "x", "same": 0},
    "containers": [(), {3, "a"}, frozenset({(1, 2)}), collections.deque([1], 5), collections.Counter("aab"), range(3)],
    "ordered": [collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])],
    "library": [Path("a/b"), datetime.datetime(2030, 1, 2, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")), uuid.UUID(int=5)],
    "settings": [argparse.Namespace(rate=decimal.Decimal("0.1")), torch.bfloat16, torch.device("cpu"), GRID.shape],
    "records": [Progress(1.0, [2]), Frozen(torch.ones(2)), Phase.MAIN, Pair(1, Phase.WARM)],
    "cycle": cycle(),
    "dtypes": [GRID.to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.complex128, torch.float8_e5m2fnuz)],
    "views": [GRID[:, 1], GRID.mT, torch.tensor(1).expand(3), torch.ones(0, 3), torch.tensor(1j).conj(), GRID[0, 0, 0, 1]],
    "kinds of tensor": [nn.Parameter(torch.ones(2)), with_attribute(torch.ones(1)), torch.ones(2, requires_grad=True)],
    "sparse": [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
    "arrays": [np.arange(6).reshape(2, 3).T, np.array(["é", "bc"]), np.zeros((0, 2)), np.array(3.0), np.frombuffer(b"ab", "u1")],
    "other arrays": [np.array([(1, 2.0)], "i2,>f8"), np.array([None, [1]], object), np.array(["2030"], "M8[D]")],
    "scalars": [np.float32(1.5), np.bool_(True), np.str_("ab"), np.str_(""), np.datetime64("2030-01-01")],
}  # fmt: skip


def resumed(folder, saved, fresh):
    """A State of the `fresh` members that has gone on from one of the `saved`."""
    cm.State(saved, folder).close()
    with cm.State(fresh, folder) as state:
        return state


@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_with_its_types_and_bits(tmp_path, name):
    state = resumed(tmp_path, {"value": VALUES[name]}, {"value": None})
    assert labels_by_path(state["value"]) == labels_by_path(VALUES[name])


atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
trees = st.recursive(atoms, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(atoms, inner))


@settings(max_examples=60)
@given(trees)
def test_any_plain_value_is_restored(value):
    expected, state = labels_by_path(value), cm.State({"value": value})
    state["value"] = object
    state.restore()
    assert labels_by_path(state["value"]) == expected


@pytest.mark.parametrize(
    "odd", [None, *VALUES["views"], *VALUES["kinds of tensor"], *VALUES["sparse"], "tied", "twice"]
)
def test_many_tensors_are_encoded_together_as_they_are_one_by_one(monkeypatch, odd):
    flat, nested = (
        {str(n): torch.ones(2) for n in range(3)},
        {n: {"a": torch.ones(1), "b": torch.ones(3)} for n in range(3)},
    )
    if isinstance(odd, torch.Tensor):
        flat["1"] = nested[1]["a"] = odd
    elif odd:
        flat["2"], nested[2] = flat["0"], nested[0] if odd == "twice" else {"a": flat["1"]}
    members, images = Members({"value": [flat, nested, nested[1]], "model": nn.BatchNorm1d(2)}, True, [0]), []
    for many in (1, 100):
        monkeypatch.setattr("compmodel.checkpoints.encoding.MANY", many)
        images.append(Drafter().replicated(capture := members.capture()).image("values"))
        assert ("model.weight" in capture.encoder.addresses) == (many == 1)
    assert images[0] == images[1]


def test_without_a_folder_a_value_needs_no_stored_form():
    value = [torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), shared := [], shared, Meter(1).__init__, cycle]
    state = cm.State({"value": [*value, lambda: 7]})
    state["value"] = None
    state.restore()
    assert labels_by_path(state["value"][:-1]) == labels_by_path(value)
    assert state["value"][1] is state["value"][2] and state["value"][-1]() == 7


def test_a_value_may_be_200_levels_deep(tmp_path):
    deep = functools.reduce(lambda inner, _: {"inner": inner}, range(200), 0)
    assert resumed(tmp_path, {"value": deep}, {"value": None})["value"] == deep


def test_sharing_and_memory_order_are_kept(tmp_path):
    image = GRID.contiguous(memory_format=torch.channels_last)
    state = resumed(tmp_path, {"value": [cycle(), image, image]}, {"value": None})
    loop, first, second = state["value"]
    assert loop["itself"] is loop and loop["shared"] is loop["again"]
    assert first.stride() == image.stride() and first.data_ptr() == second.data_ptr()


def test_the_objects_given_are_the_ones_that_are_loaded(tmp_path):
    def members(n):
        arrays = {"tensor": torch.full((2,), n), "array": np.full(2, n), "weights": linear(n).state_dict()}
        containers = {"list": [n] * n, "dict": {n: n}, "set": {n}, "deque": collections.deque([n], 3)}
        objects = {"progress": Progress(n, [n]), "meter": Meter(n), "tagged": torch.full((1,), n).as_subclass(Tagged)}
        return {
            **arrays,
            **containers,
            **objects,
            "nested": {"models": [linear(n)], "rate": nn.Parameter(torch.tensor(n / 1))},
        }

    fresh = members(1)
    weight, model, rate = fresh["weights"]["weight"], fresh["nested"]["models"][0], fresh["nested"]["rate"]
    state = resumed(tmp_path, members(2), fresh)
    assert all(state[name] is member for name, member in fresh.items())
    assert labels_by_path(fresh) == labels_by_path(members(2))
    assert (weight == 2).all() and (model.weight == 2).all() and rate == 2 and fresh["nested"]["rate"] is rate


def test_one_object_given_twice_can_come_back_as_two(tmp_path):
    zero, empty = torch.zeros(1), []
    saved = {"a": torch.ones(1), "b": torch.full((1,), 2.0), "c": [1], "d": [2]}
    state = resumed(tmp_path, saved, {"a": zero, "b": zero, "c": empty, "d": empty})
    assert [state[name][0] for name in "abcd"] == [1, 2, 1, 2]


def test_a_tensor_that_was_set_later_is_never_written_to():
    model, state = linear(1), cm.State({"best": torch.zeros(2, 2)})
    state["best"] = model.weight.detach()
    state.restore()
    assert (model.weight == 1).all() and (state["best"] == 0).all()


def test_generators_go_on_with_their_streams(tmp_path):
    def generators(seed):
        of_numpy = [
            np.random.default_rng(seed),
            np.random.RandomState(seed),
            np.random.Generator(np.random.Philox(seed)),
        ]
        return {"torch": torch.Generator().manual_seed(seed), "others": [random.Random(seed), *of_numpy]}

    def draws(members):
        return [torch.rand(1, generator=members["torch"]).item(), *(one.random() for one in members["others"])]

    saved, fresh = generators(1), generators(2)
    draws(saved)
    resumed(tmp_path, saved, fresh)
    assert draws(fresh) == draws(saved)


SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    lambda o: lr_scheduler.LambdaLR(o, functools.partial(pow, 0.9)),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.MultiStepLR(o, [1])], [2]),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
]


@pytest.mark.parametrize("make", SCHEDULERS)
def test_torchs_schedulers_go_on(tmp_path, make):
    def members():
        optimizer = torch.optim.SGD(linear().parameters(), 0.1, 0.9)
        return {"optimizer": optimizer, "scheduler": make(optimizer)}

    def rates(optimizer, scheduler):
        return [(optimizer.step(), scheduler.step(), optimizer.param_groups[0]["lr"])[2] for _ in range(3)]

    saved, fresh = members(), members()
    rates(**saved)
    resumed(tmp_path, saved, fresh)
    assert rates(**fresh) == rates(**saved)


def test_float32_state_of_half_precision_weights_is_not_rounded(tmp_path):
    def optimizer():
        return torch.optim.NAdam([nn.Parameter(torch.ones(3, dtype=torch.bfloat16))])

    saved, fresh = optimizer(), optimizer()
    saved.param_groups[0]["params"][0].grad = torch.ones(3, dtype=torch.bfloat16)
    saved.step()
    resumed(tmp_path, {"optimizer": saved}, {"optimizer": fresh})
    assert labels_by_path(fresh.state_dict()) == labels_by_path(saved.state_dict())


def test_a_module_that_keeps_what_it_is_loaded_with_does_not_share_the_kept_copy():
    class Adopting(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state, assign=True)

    state = cm.State({"model": (model := Adopting(2, 2))})
    kept = model.weight.detach().clone()
    for _ in range(2):
        state.restore()
        assert model.weight.equal(kept)
        model.weight.data.add_(1)


def test_a_workspace_is_a_member_with_all_that_it_tracks(tmp_path):
    def workspace(n):
        with Workspace().as_default() as made:
            made.track("model", model := linear(n))
            return made, model, EagerTensor(n, name="step")

    (saved, *_), (fresh, model, step) = workspace(7), workspace(0)
    saved.feed_tensor("extra", [1, 2])
    resumed(tmp_path, {"workspace": saved}, {"workspace": fresh})
    assert int(step) == 7 and (model.weight == 7).all() and fresh.fetch_tensor("extra").tolist() == [1, 2]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (lambda: 0, "not found by its name"),
        (threading.Lock(), "cannot pickle"),
        (Meter(1).__init__, "holds a method"),
        (Progress(history=[linear()]), "a member of its own"),
        (torch.ones(1, device="meta"), "meta device"),
        (nn.LazyLinear(2), "uninitialized"),
        (functools.reduce(lambda inner, _: [inner], range(5000), []), "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_stored_is_refused_with_its_path_and_the_kept_copy_stays(tmp_path, value, reason):
    with cm.State({"value": 1}, tmp_path) as state:
        state["value"] = {"inner": value}
        with pytest.raises(cm.UnsupportedValueError, match=rf"cannot store value.*{reason}"):
            state.commit(force=True)
        state["value"] = None if isinstance(value, nn.Module) else state["value"]
        state.restore()
        assert state["value"] == 1


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"members": [1]}, TypeError, "members must be a dict"),
        ({"members": {1: 1}}, TypeError, "must be a string"),
        ({"own": {"step": 1}}, ValueError, "both among the members and in own"),
        ({"keep": 0}, ValueError, "keep=0"),
        ({"save_every": -1}, ValueError, "save_every=-1"),
        ({"save_every": "10m"}, ValueError, "not a number of seconds"),
        ({"folder": "s3://bucket/run"}, ValueError, "must be mounted"),
        ({"folder": ""}, ValueError, "not the path of a folder"),
        ({"folder": __file__}, FileExistsError, "test_members"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, error, text):
    with pytest.raises(error, match=text):
        cm.State(**{"members": {"step": 0}, **arguments})


def test_misuse_names_its_cause():
    with cm.State({"step": 0}) as state:
        with pytest.raises(KeyError, match="no member 'setp'"):
            state["setp"] = 1
        with pytest.raises(ValueError, match="no folder"):
            state.save()
    with pytest.raises(cm.UsageError, match="has been closed"):
        state.commit()
    assert state["step"] == 0 and state.resumed is None
