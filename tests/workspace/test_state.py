"""Handles, names, DLPack, `commit`, `restore` and `sync`."""

import copy
import gc
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import compmodel as cm
from compmodel.workspace import EagerTensor, Placeholder, Workspace, from_dlpack, get_workspace, name_scope, to_dlpack

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def ws():
    with Workspace().as_default() as workspace:
        yield workspace


@pytest.mark.parametrize(
    ("shape", "size", "ndim"), [(None, 0, 0), ((), 1, 0), ((2, 3), 6, 2), ((2, None), math.inf, 2), ((0,), 0, 1)]
)
def test_a_placeholders_size(shape, size, ndim):
    x = Placeholder(shape and list(shape))
    assert (x.shape, x.size, x.ndim, x.dtype) == (shape, size, ndim, "float32")


def test_a_placeholder_holds_values_of_its_declared_kind():
    x = Placeholder((2, None), torch.int16, name="x")
    assert x.set_value([[1.0], [2.0]]) is x
    np.testing.assert_array_equal(x.get_value(), np.array([[1], [2]], np.int16), strict=True)
    for value, error in [([1, 2], ValueError), ([[1.5], [2]], ValueError), ([[2**15], [0]], ValueError)]:
        with pytest.raises(error, match="'x' is"):
            x.set_value(value)
    for value in ("12", None, [[1], [1, 2]]):
        with pytest.raises(TypeError, match="'x' cannot hold"):
            x.set_value(value)
    with pytest.raises(ValueError, match="declared with shape"):
        x.shape = (3,)
    assert x.shape == (2, None) and x.get_value().tolist() == [[1], [2]]


def test_values_keep_their_bits():
    assert float(Placeholder((), "float64").set_value(0.1)) == 0.1
    assert Placeholder((1,), "float64").set_value([0.1]).get_value()[0] == 0.1
    assert int(Placeholder(None, None).set_value(2**62 + 1)) == 2**62 + 1
    assert EagerTensor(np.arange(3, dtype=">i4")[::-1]).numpy().tolist() == [2, 1, 0]
    assert EagerTensor([1.5], dtype="bfloat16").get_value().tolist() == [1.5]
    with pytest.raises(ValueError, match="uint8"):
        EagerTensor(-1, dtype="uint8")


@pytest.mark.parametrize("kind", [Placeholder, EagerTensor])
def test_both_kinds_have_the_same_accessors(kind):
    source = torch.ones(1, dtype=torch.int32)
    x = kind.from_value(source)
    source += 1
    assert (type(x), x.shape, x.dtype, x.size, x.ndim, int(x), float(x)) == (kind, (1,), "int32", 1, 1, 1, 1.0)
    x.get_value()[0] = 9
    assert int(x) == 1 and int(x.set_value(EagerTensor([4]))) == 4 and int(x.constant()) == 0
    assert kind(shape=(2,)).constant(3).get_value().tolist() == [3, 3]
    assert len({x, kind.from_value(source)}) == 2 and kind.__name__ in repr(x)
    with pytest.raises(TypeError, match="not one number"):
        float(kind.from_value([1, 2]))


def test_python_values_get_torchs_dtypes():
    values = [0.5, [0.5], 1, True, np.float64(0.5)]
    assert [EagerTensor(value).dtype for value in values] == ["float32", "float32", "int64", "bool", "float64"]
    assert Placeholder(None, None).dtype is None


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: Placeholder(1), TypeError),
        (lambda: Placeholder("2"), TypeError),
        (lambda: Placeholder((1.5,)), TypeError),
        (lambda: Placeholder((-1,)), ValueError),
        (lambda: Placeholder((), "flaot"), ValueError),
        (lambda: Placeholder((), name=3), TypeError),
        (lambda: Placeholder((None,)).constant(), ValueError),
        (lambda: Placeholder(()).get_value(), KeyError),
        (lambda: setattr(Placeholder(()), "shape", 1), TypeError),
        (lambda: setattr(EagerTensor(0), "shape", (2,)), RuntimeError),
        (lambda: setattr(EagerTensor(0), "dtype", "float64"), RuntimeError),
        (lambda: EagerTensor(0, 0), ValueError),
        (lambda: EagerTensor(0, shape=(1,)), ValueError),
        (lambda: EagerTensor(shape=(None,)), ValueError),
        (lambda: EagerTensor(shape=(2**40, 2**40)), ValueError),
        (lambda: to_dlpack(Placeholder(())), TypeError),
        (lambda: from_dlpack(np.arange(3)[::-1]), ValueError),
        (lambda: get_workspace().restore(), RuntimeError),
        (lambda: get_workspace().track("x", torch.ones(1)), TypeError),
    ],
)
def test_misuse_is_refused(call, error):
    with pytest.raises(error):
        call()


def test_an_eager_tensor_holds_the_tensor_it_is_given():
    parameter = torch.nn.Parameter(torch.ones(2))
    x = EagerTensor(parameter)
    x.set_value([2, 3])
    assert x.tensor is parameter and parameter.tolist() == [2, 3] and x.requires_grad and x.device.type == "cpu"
    x.requires_grad = False
    assert not parameter.requires_grad
    assert x.set_value([1, 2, 3]).shape == (3,) and parameter.tolist() == [2, 3]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_cuda])])
def test_dlpack_shares_memory(device):
    x = EagerTensor([0.0, 1.0], device=device, requires_grad=True)
    views = [from_dlpack(to_dlpack(x)).tensor, from_dlpack(x).tensor, torch.from_dlpack(to_dlpack(x))]
    x.set_value([5, 6])
    assert [(view.tolist(), view.device.type) for view in views] == [([5, 6], device)] * 3


def test_numpy_shares_memory_both_ways():
    array = np.zeros(2)
    x = from_dlpack(array).set_value([1, 2])
    x.numpy()[0] = 7
    np.from_dlpack(x)
    assert array.tolist() == np.asarray(x).tolist() == [7, 2]


def test_scopes_prefix_names_made_or_set_inside():
    late = EagerTensor(0)
    key = late.id
    with name_scope("a"), name_scope(""), name_scope("b"):
        x = Placeholder((), name="x")
        late.name = "late"
    assert (x.name, x.id, late.name, late.id, Placeholder((), name="x").name) == (
        "a/b/x",
        "a/b/x",
        "a/b/late",
        key,
        "x",
    )


def test_two_handles_of_one_name_keep_their_own_values():
    first, second = EagerTensor(1, name="x"), EagerTensor(2, name="x")
    assert (first.id, second.id, int(first), int(second)) == ("x", "x#1", 1, 2)


def test_a_target_is_a_handle_an_id_or_an_alias(ws):
    x = Placeholder((), "int32")
    ws.register_alias(x.id, "train/steps")
    for value, target in enumerate([x, x.id, "train/steps"]):
        ws.feed_tensor(target, value)
        np.testing.assert_array_equal(ws.fetch_tensor(x), np.array(value, np.int32), strict=True)
    with pytest.raises(KeyError, match="Did you mean 'train/steps'"):
        ws.fetch_tensor("steps")
    with pytest.raises(KeyError, match="another workspace"):
        Workspace().fetch_tensor(x)
    with pytest.raises(ValueError, match="would hide"):
        ws.register_alias(EagerTensor(0), x.id)


def test_a_placeholder_finds_what_was_fed_under_its_name(ws):
    array = np.ones(2)
    ws.feed_tensor("x", array)
    array[0] = 9
    with pytest.raises(ValueError, match="shape"):
        Placeholder((3,), name="x")
    assert Placeholder((2,), name="x").get_value().tolist() == [1, 1] and ws.keys() == ["x"]


def test_handles_survive_a_reset(ws):
    eager, symbol, other = EagerTensor([1, 2]), Placeholder.from_value([1, 2]), EagerTensor(3)
    ws.reset_tensor(eager)
    assert (eager.size, other.size, eager in ws, other in ws) == (0, 1, False, True)
    ws.clear()
    assert (symbol.size, other.size, ws.keys()) == (0, 0, [])
    with pytest.raises(KeyError, match="no value"):
        ws.fetch_tensor(eager)
    assert (eager.set_value([4.0]).size, eager.dtype, symbol.set_value([5, 6]).size) == (1, "int64", 2)


def test_only_unnamed_values_are_freed_with_their_handles(ws):
    unnamed = weakref.ref(EagerTensor(1).tensor)
    EagerTensor(2, name="named")
    ws.register_alias(EagerTensor(3), "alias")
    gc.collect(0)
    assert unnamed() is None and (ws.fetch_tensor("named"), ws.fetch_tensor("alias")) == (2, 3)


def test_defaults_nest_and_belong_to_a_thread(ws):
    both_inside = threading.Barrier(2, timeout=30)

    def rank(name):
        own = get_workspace()
        with Workspace().as_default() as inner, name_scope(name):
            both_inside.wait()
            EagerTensor(0, name="x")
            both_inside.wait()
        assert get_workspace() is own
        return own, inner.keys()

    with ThreadPoolExecutor(2) as threads, name_scope("main"):
        (first, first_keys), (second, second_keys) = threads.map(rank, "ab")
    assert len({first, second, ws}) == 3 and (first_keys, second_keys) == (["a/x"], ["b/x"])
    with pytest.raises(ZeroDivisionError), Workspace().as_default():
        raise ZeroDivisionError
    assert get_workspace() is ws


def test_restore_returns_to_the_commit_as_often_as_asked(ws):
    weights, best = EagerTensor([1.0, 2.0]), Placeholder.from_value(5)
    shared = weights.numpy()
    ws.register_alias(best, "best")
    ws.commit()
    for _ in range(2):
        weights.tensor.mul_(math.nan)
        ws.reset_tensor(best)
        ws.register_alias(later := EagerTensor(1), "best")
        ws.restore()
        assert (shared.tolist(), int(best), ws.fetch_tensor("best"), later.size) == ([1, 2], 5, 5, 0)
    ws.clear()
    ws.restore()
    assert weights.get_value().tolist() == [1, 2]


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(torch.randn(4, 2)).pow(3).sum().backward()
        optimizer.step()
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

    return model, optimizer, step


def test_restore_rolls_back_a_model_and_its_optimizer(ws):
    model, optimizer, step = trained(0)
    ws.track("model", model)
    ws.track("optimizer", optimizer)
    committed = step()
    ws.commit()
    for _ in range(2):
        step()
        ws.restore()
        torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], committed, rtol=0, atol=0)
    ws.track("late", torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="Commit again"):
        ws.restore()


def test_sync_makes_every_workspace_the_sources_in_one_broadcast(pair):
    def body():
        rank, comm = cm.get_rank(), cm.runtime.session.joined().world.comm
        with Workspace().as_default() as ws:
            shared, grown = EagerTensor([rank, rank]), EagerTensor([0.5] * (rank + 1), name="grown")
            view = shared.numpy()
            ws.feed_tensor(f"only/{rank}", rank)
            ws.register_alias(shared, f"alias/{rank}")
            ws.track("model", model := torch.nn.Linear(2, 2))
            calls = comm.call_count
            ws.sync(src=1)
            calls = comm.call_count - calls
            cm.assert_same(model.state_dict())
            late = Placeholder((), "int64", name="only/1") if rank == 0 else 1
            return calls, view.tolist(), grown.shape, ws.keys(), "alias/0" in ws, "alias/1" in ws, int(late)

    assert pair.run(body) == [(1, [1, 1], (2,), ["#0", "grown", "only/1"], False, True, 1)] * 2


def test_sync_refuses_to_pair_the_wrong_handles(pair):
    def body():
        outcomes = []
        for fault in ("an extra handle", "another shape"):
            with Workspace().as_default() as ws:
                handles = [EagerTensor(7)] if fault == "an extra handle" and cm.get_rank() == 0 else []
                handles.append(EagerTensor(cm.get_rank()))
                Placeholder.from_value([0] * (1 + cm.get_rank() * (fault == "another shape")), name="x")
                try:
                    ws.sync()
                except ValueError as error:
                    outcomes.append((str(error), int(handles[-1])))
        return outcomes

    source, ((extra, first), (shape, second)) = pair.run(body)
    assert source == [] and "Give name=" in extra and "'x' is declared here" in shape and first == second == 1


def test_sync_within_a_group(ranks):
    def body():
        groups = [cm.new_group([rank]) for rank in range(2)]
        with Workspace().as_default() as ws:
            x = EagerTensor(cm.get_rank())
            ws.sync(group=groups[cm.get_rank()])
            return int(x)

    assert ranks.run(body) == [0, 1]
