"""What a message may name, and what a refusal says."""

import functools
import gc
import importlib
import os
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from catalogue import Batch, Config
from support import write_script

import compmodel as cm
from compmodel.wire import guard
from compmodel.wire.copies import snapshot
from compmodel.wire.decode.decoder import decode


class Connection:
    def __del__(self):
        pass


class Command:
    def __init__(self, function, *arguments):
        self.recipe = function, arguments

    def __reduce__(self):
        return self.recipe


def double(number):
    return 2 * number


def halve(number):
    return number / 2


def negated(function):
    @functools.wraps(function)
    def wrapper(number):
        return -function(number)

    return wrapper


class Interval:
    """Rebuilt by a function of its own module."""

    def __init__(self, low, high):
        self.ends = low, high

    def __reduce__(self):
        return _interval, self.ends


def _interval(low, high):
    return Interval(low, high)


class Formula:
    def __reduce__(self):
        return _formula, ("1 + 1",)


def _formula(text):
    return eval(text)


def forget_allowances():
    guard.policy.allowed.clear()
    guard.policy.known.clear()
    cm.allow_pickle(False)


@pytest.fixture
def allowing(pair):
    yield pair
    pair.run(forget_allowances)


def nested(depth, wrap=lambda inner: [inner], value=()):
    for _ in range(depth):
        value = wrap(value)
    return value


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"logs": [1, sys.stdout]}, r"value\['logs'\]\[1\]: _io.TextIOWrapper .*cm.allow\(TextIOWrapper\)"),
        (lambda: Config(lock=threading.Lock()), r"value.lock: _thread.lock"),
        (lambda: [lambda: 1], r"value\[0\]: the function .*<lambda>.*cm.allow_pickle\(\)"),
        (lambda: {"f": double}, r"value\['f'\]: the function test_guard.double.*cm.allow\(double\)"),
        (lambda: Command(os.getpid), r"the function posix.getpid"),
        (Formula, r"the function test_guard._formula uses builtins.eval"),
        (lambda: [freed(torch.ones(9, 9)[2:].T)], r"value\[0\]: .*storage has been freed"),
        (lambda: freed(torch.ones(90000)), "storage has been freed"),
        (lambda: (Connection(),), r"value\[0\]: test_guard.Connection has __del__"),
        (lambda: type("Local", (), {})(), "Local cannot be found by its name"),
        (lambda: [torch.distributed.group.WORLD], "ProcessGroup describes its own rank"),
        (lambda: nested(100000), "nested too deeply"),
        (lambda: [*map(str, range(200000)), sys.stdout], r"value\[200000\]"),
    ],
)
def test_an_unsendable_value_is_refused_on_every_rank(job, make, words):
    def check():
        last = cm.get_world_size() - 1
        value = make() if cm.get_rank() == last else 1
        calls = (lambda: cm.broadcast(value, last), lambda: cm.all_gather(value), lambda: cm.gather(value))
        for call in (*calls, lambda: cm.all_gather(value, async_op=True).result()):
            with pytest.raises(cm.UnsupportedValueError, match=rf"rank {last}, in .* at test_guard.py:\d+.*{words}"):
                call()
            assert cm.all_reduce(1) == last + 1

    job.run(check)


def test_two_hundred_levels_of_nesting_are_fine(pair):
    assert pair.run(lambda: cm.broadcast(nested(200)) == cm.all_reduce(nested(200)) == nested(200)) == [True] * 2


def inside_module(inner):
    module = torch.nn.Module()
    module.inner = inner
    return module


WRAPPERS = {
    "list": (lambda inner: [inner], lambda outer: outer[0]),
    "dict": (lambda inner: {"a": inner}, lambda outer: outer["a"]),
    "slots": (Batch, lambda outer: outer.inputs),
    "module": (inside_module, lambda outer: outer.inner),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_thousand_levels_of_nesting_move(pair, kind):
    def check():
        (wrap, unwrap), limit = WRAPPERS[kind], sys.getrecursionlimit()
        deep = nested(1000, wrap, torch.tensor(cm.get_rank()))
        for got in (cm.broadcast(deep, 1), cm.all_gather(deep, async_op=True).result()[1]):
            assert nested(1000, unwrap, got).item() == 1
        cm.assert_same(nested(1000, wrap, torch.ones(9000)))
        with pytest.raises(cm.MismatchError, match="int64"):
            cm.assert_same(deep)
        assert sys.getrecursionlimit() == limit

    pair.run(check)


def test_deep_nesting_that_comes_after_the_first_parts_have_left(pair):
    def check():
        names, tensor = [f"{index:0200}" for index in range(6000)], torch.arange(9000.0)
        # A long string at every level, so that parts also leave when the stack is nearly full.
        deep = nested(1000, lambda inner: [os.urandom(1000).hex(), inner], [names, tensor])
        got = cm.broadcast([tensor, names, deep])
        innermost = nested(1000, lambda outer: outer[1], got[2])
        assert got[1] == names and torch.equal(got[0], tensor)
        assert innermost[0] is got[1] and innermost[1] is got[0]

    pair.run(check)


@pytest.mark.parametrize("pair", ["shm"], indirect=True)
def test_the_stack_never_runs_out_while_a_part_is_leaving(pair):
    def check():
        text = "x" * 300_000
        # The search ends at the last level that the pickler reaches, with a long part to send from there.
        low, high = 1000, 200_000
        while high - low > 1:
            try:
                cm.broadcast(nested(middle := (low + high) // 2, value=[text]))
                low = middle
            except cm.UnsupportedValueError:
                high = middle
        return low > 1000 and cm.all_reduce(1)

    assert pair.run(check) == [2, 2]


def test_a_thread_takes_a_thousand_levels_too():
    with ThreadPoolExecutor(1) as threads:
        copy = threads.submit(snapshot, nested(1000, inside_module, 7)).result()
    assert nested(1000, WRAPPERS["module"][1], copy) == 7


def test_one_refusal_lists_all_that_must_be_allowed(allowing):
    def check():
        connection = Connection()
        connection.callback = halve
        value = [double, {"a": connection}, double]
        with pytest.raises(cm.UnsupportedValueError, match=r"value\[0\].*cm.allow\(double, Connection, halve\) on"):
            cm.broadcast(value)
        with pytest.raises(cm.UnsupportedValueError, match=r"_thread.lock.*<lambda>.*cm.allow\(lock, double\)"):
            cm.broadcast([threading.Lock(), lambda: 1, double])
        cm.allow(double, Connection, halve)
        assert cm.broadcast(value)[1]["a"].callback is halve

    allowing.run(check)


def test_library_functions_and_rebuilders_need_no_allowing(pair):
    def check():
        importlib.import_module("tensordict")  # It adds its own functions to those of `default_collate`.
        functional = torch.nn.functional
        functions = [torch.add, torch.Tensor.add, functional.gelu, functional.cross_entropy, np.log1p, np.mean, max]
        functions += [torch.nn.init.xavier_uniform_, torch.utils.data.default_collate, functional.max_pool2d]
        assert cm.broadcast(functions) == functions
        assert cm.broadcast(Interval(1, cm.get_rank())).ends == (1, 0)

    pair.run(check)


def test_a_wrapper_is_not_taken_for_the_function_whose_name_it_has(allowing):
    def check():
        wrapper = negated(double)
        cm.allow(double)
        cm.allow_pickle()
        assert [function(3) for function in cm.broadcast([wrapper, double])] == [-6, 6]
        cm.allow(wrapper)
        assert cm.broadcast([wrapper, double]) == [wrapper, double]

    allowing.run(check)


def test_objects_bound_to_their_rank_are_refused_even_under_allow_pickle(allowing):
    def check():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        cm.allow_pickle()
        mesh = init_device_mesh("cpu", (2,))
        model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
        shard, ddp = model.weight, torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        sampler = torch.utils.data.DistributedSampler(range(4))
        for value in (model, mesh, ddp, sampler, torch.distributed.group.WORLD, cm.new_group([0, 1])):
            with pytest.raises(cm.UnsupportedValueError, match=r"value\[0\]: \S+ describes its own rank"):
                cm.all_gather([value])
        optimizer = torch.optim.Adam(model.parameters())
        shard.grad = torch.ones_like(shard)
        optimizer.step()
        for call, value in ((cm.broadcast, shard), (cm.broadcast, lambda: shard)):
            with pytest.raises(cm.UnsupportedValueError, match=r"DTensor describes its own rank.*full_tensor\(\)"):
                call(value)
        with pytest.raises(cm.UnsupportedValueError, match=r"full_tensor\(\)"):
            cm.broadcast(optimizer.state_dict())
        assert cm.broadcast(shard.full_tensor()).shape == (4, 4)
        assert cm.broadcast(type(ddp)) is type(ddp)

    allowing.run(check)


def test_the_guard_keeps_no_class_alive_and_sees_one_that_is_defined_anew(allowing):
    def check():
        cm.allow_pickle()
        value = type("Local", (), {})()
        references = [weakref.ref(type(item)) for item in cm.all_gather(value)]
        del value
        gc.collect()
        assert [reference() for reference in references] == [None, None]
        cm.allow_pickle(False)
        module = sys.modules[__name__]
        for _ in range(2):
            module.Cell = type("Cell", (), {"__module__": __name__})
            assert type(cm.broadcast(module.Cell())) is module.Cell

    allowing.run(check)


def test_training_arguments_are_refused_with_the_reason(pair, tmp_path):
    def check():
        from accelerate.state import PartialState
        from transformers import TrainingArguments

        with pytest.raises(cm.UnsupportedValueError, match=r"value.distributed_state: .* describes its own rank"):
            cm.broadcast(TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
        PartialState._reset_state()

    pair.run(check)


def test_allow_admits_functions_and_local_classes(allowing):
    def check():
        class Local:
            size = 3

        cm.allow(double, Connection, Local)
        function, connection, local = cm.broadcast((double, Connection(), Local()))
        assert function is double
        assert (type(connection), type(local)) == (Connection, Local)
        with pytest.raises(TypeError, match="allow_pickle"):
            cm.allow(lambda: 1)

    allowing.run(check)


def test_allow_pickle_moves_closures_but_only_to_ranks_that_allow_it(allowing):
    def check():
        scale = torch.tensor(3 + cm.get_rank())
        value = {"f": lambda x: x * scale, "module": os, "tensor": torch.ones(2)}
        cm.allow_pickle(cm.get_rank() == 0)
        if cm.get_rank():
            with pytest.raises(cm.UnsupportedValueError, match="cannot rebuild the value from rank 0"):
                cm.broadcast(value)
        else:
            cm.broadcast(value)
        cm.allow_pickle()
        got = cm.broadcast(value)
        assert got["f"](2) == 6
        assert got["module"] is os

    allowing.run(check)


@pytest.mark.parametrize("padding", [0, 200000])
def test_a_package_that_the_receiver_has_not_imported_fails_there_alone(trio, tmp_path, padding):
    write_script(tmp_path, "class Thing: pass", "only_here.py")

    def check():
        sys.path.append(str(tmp_path))
        sys.modules.pop("only_here", None)
        guard.policy.changed()
        if cm.get_rank() == 1:
            with pytest.raises(cm.UnsupportedValueError, match=r"rank 1, in .*only_here.Thing .* Import only_here"):
                cm.broadcast()
            assert "only_here" not in sys.modules
        else:
            thing = __import__("only_here").Thing()
            assert type(cm.broadcast([thing, list(map(str, range(padding))), torch.ones(padding)])[0]) is type(thing)
        assert cm.all_reduce(1) == 3

    trio.run(check)


def naming(module, name):
    """A message that is just a name."""
    text = b"".join(pickle.SHORT_BINUNICODE + bytes([len(part)]) + part.encode() for part in (module, name))
    return b"\x80\x05" + text + pickle.STACK_GLOBAL + pickle.STOP


@pytest.mark.parametrize(
    "name",
    [
        *(
            "os system",
            "builtins eval",
            "builtins open",
            "subprocess Popen",
            "pickle loads",
            "torch load",
            "sys modules",
        ),
        *("test_guard os.system", "torch os.environ", "torch sys.modules", "torch.storage _load_from_bytes"),
        *("antigravity x", "pytest.__main__ x", "compmodel.wire.encode.names own_or_copy", "operator attrgetter"),
    ],
)
def test_the_receiver_does_not_take_the_senders_word(name):
    with pytest.raises(guard.Refusal):
        decode(naming(*name.split()))
    assert "antigravity" not in sys.modules


@pytest.mark.parametrize(
    "name",
    [
        *("torch.export load", "torch.hub load", "torch from_file", "torch ops.load_library", "numpy load"),
        *("torch._utils _import_dotted_name", "torch.utils.collect_env run", "numpy.testing._private.utils runstring"),
        *("torch.fx.graph_module reduce_graph_module", "sympy sympify", "psutil Popen", "pytest main"),
        *("cloudpickle.cloudpickle _make_function", "cloudpickle.cloudpickle subimport", "dill Unpickler"),
        *("dill._dill _eval_repr", "dill._dill _load_type", "joblib load", "yaml unsafe_load", "pandas eval"),
        *("pandas read_pickle", "pandas DataFrame.query", "compmodel allow_pickle", "compmodel.wire.guard policy"),
    ],
)
def test_a_message_cannot_name_what_would_run_or_load_its_arguments(name):
    module, qualname = name.split()
    functools.reduce(getattr, qualname.split("."), pytest.importorskip(module))
    with pytest.raises(guard.Refusal, match="a message may"):
        decode(naming(module, qualname))


def test_a_message_cannot_reach_a_method_that_evaluates():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1]})
    for name in ("eval", "query"):
        with pytest.raises(guard.Refusal, match=f"DataFrame.{name} is not a method"):
            decode(pickle.dumps(Command(getattr, frame, name), 5))
    assert decode(pickle.dumps(Command(getattr, frame, "head"), 5))().equals(frame)


def test_a_message_cannot_reach_a_function_through_getattr(tmp_path):
    victim = tmp_path / "kept"
    victim.touch()
    for owner, name in ((victim, "unlink"), (Config, "__init__"), (Config(), "__class__"), (int, "__subclasses__")):
        with pytest.raises(guard.Refusal):
            decode(pickle.dumps(Command(getattr, owner, name), 5))
