"""What a message may name, and what a refusal says."""

import os
import pickle
import sys
import threading

import pytest
import torch
from catalogue import Config
from support import write_script

import compmodel as cm
from compmodel.wire import guard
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


def forget_allowances():
    guard.policy.allowed.clear()
    cm.allow_pickle(False)


@pytest.fixture
def allowing(pair):
    yield pair
    pair.run(forget_allowances)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"logs": [1, sys.stdout]}, r"value\['logs'\]\[1\]: _io.TextIOWrapper .*cm.allow\(TextIOWrapper\)"),
        (lambda: Config(lock=threading.Lock()), r"value.lock: _thread.lock"),
        (lambda: [lambda: 1], r"value\[0\]: the function .*<lambda>.*cm.allow_pickle\(\)"),
        (lambda: {"f": double}, r"value\['f'\]: the function test_guard.double.*cm.allow\(double\)"),
        (lambda: Command(os.getpid), r"the function posix.getpid"),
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


def test_a_message_cannot_reach_a_function_through_getattr(tmp_path):
    victim = tmp_path / "kept"
    victim.touch()
    for owner, name in ((victim, "unlink"), (Config, "__init__"), (Config(), "__class__"), (int, "__subclasses__")):
        with pytest.raises(guard.Refusal):
            decode(pickle.dumps(Command(getattr, owner, name), 5))
