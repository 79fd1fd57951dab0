"""Values arrive with the same types and bits."""

import dataclasses
import gc
import itertools
import os
import sys
import threading
import time
import tracemalloc
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from catalogue import KINDS, Batch
from exact import assert_exact
from support import counting_steps

import compmodel as cm
from compmodel.wire.copies import snapshot


@pytest.mark.parametrize("make", KINDS)
def test_each_value_arrives_exact(job, make):
    def check():
        size = cm.get_world_size()
        for index, (value, expected) in enumerate(zip(make(), make(), strict=True)):
            src = index % size
            assert_exact(cm.broadcast(value if cm.get_rank() == src else None, src), expected, f"item {index}")
            assert_exact(cm.all_gather(value), [expected] * size, f"gathered item {index}")
            assert_exact(value, expected, f"item {index} after it was sent")
        assert_exact(cm.broadcast(make()), make())
        assert_exact(cm.all_to_all([make()] * size), [make()] * size)

    job.run(check)


@pytest.mark.every_backend
def test_every_kind_arrives_exact_on_each_backend(pair):
    def check():
        for make in KINDS:
            assert_exact(cm.all_gather(make()), [make()] * 2)

    pair.run(check)


def test_ranks_may_gather_different_types(pair):
    for gathered in pair.run(lambda: cm.all_gather([1, 1.5][cm.get_rank()])):
        assert_exact(gathered, [1, 1.5])
    assert pair.run(lambda: cm.all_gather([cm.get_rank()])) == [[[0], [1]]] * 2


def test_cycles_and_shared_references_are_kept(job):
    def check():
        shared, tensor, array = [1], torch.ones(2), np.ones(2)
        value = {"a": shared, "b": shared, "tensors": [tensor, tensor], "arrays": [array, array]}
        value["self"] = value
        for got in (cm.broadcast(value), *cm.all_gather(value)):
            assert got["self"] is got
            assert got["a"] is got["b"]
            assert got["tensors"][0] is got["tensors"][1]
            assert got["arrays"][0] is got["arrays"][1]

    job.run(check)


def test_a_long_value_keeps_its_references_across_parts(job):
    def check():
        first = torch.arange(9000.0)
        records = [{"name": f"{i:0200}", "tensor": torch.full((i % 5,), i), "first": first} for i in range(6000)]
        value = [first, *records, b"x" * 300000, first.detach()]
        got = cm.broadcast(value)
        assert_exact([record["tensor"] for record in got[1:-2:97]], [record["tensor"] for record in records[::97]])
        assert_exact([got[0], *got[-3:]], [first, *value[-3:]])
        assert got[-3]["first"] is got[0]
        assert got[-1].data_ptr() == got[0].data_ptr()

    job.run(check)


@pytest.mark.parametrize("odd", ["", "é", "模", "\ud800", "😀"])
def test_long_text_of_each_width(pair, odd):
    def check():
        text = "a" * 9_000_000 + odd + "b" * 99
        assert cm.broadcast(text) == text
        got = cm.broadcast({"first": [text], "again": text, "tensor": torch.ones(9000)})
        assert got["first"][0] is got["again"]
        assert {got["again"]: got["tensor"].sum()} == {text: 9000}

    pair.run(check)


def test_no_call_keeps_a_value_alive_until_the_garbage_is_collected(pair):
    def check():
        calls = [cm.broadcast, cm.all_reduce, cm.all_gather_cat, lambda v: cm.all_to_all([v, v])[0]]
        gc.disable()
        for call, length in itertools.product(calls, (4, 900_000)):
            value = {"view": torch.ones(length)[::2]}
            result = call(value)
            references = [weakref.ref(tree["view"]) for tree in (value, result)]
            del value, result
            assert [reference() for reference in references] == [None, None], call
        gc.enable()

    pair.run(check)


class Slow:
    """Takes a while to pickle, or to rebuild, and so keeps the other rank waiting."""

    def __init__(self, pickling, rebuilding):
        self.delays = pickling, rebuilding

    def __reduce__(self):
        time.sleep(self.delays[0])
        return _rebuild_slowly, (self.delays[1],)


def _rebuild_slowly(delay):
    time.sleep(delay)


@pytest.mark.parametrize("waiting", [0, 1])
def test_the_garbage_collector_runs_while_a_long_broadcast_waits(pair, waiting):
    def check():
        states, done = [], threading.Event()

        def watch():
            while not done.wait(0.01):
                states.append(gc.isenabled())

        value = [b"a" * 2**21, b"b" * 2**21, Slow(waiting, 1 - waiting), b"c" * 2**23, b"d" * 2**23]
        cm.barrier()
        threading.Thread(target=watch).start()
        cm.broadcast(value)
        done.set()
        assert gc.isenabled()
        return states

    states = pair.run(check)[waiting]
    assert sum(states) > len(states) / 2


def test_short_waits_between_the_parts_of_a_value_set_off_no_collection(pair):
    def check():
        records, collections = [{"id": [index]} for index in range(200_000)], []
        cm.barrier()
        gc.callbacks.append(lambda phase, info: collections.append(phase))
        with mock.patch("compmodel.transport.health.monitor.end_pause"):  # A loaded host makes any wait long.
            cm.broadcast(records)
        gc.callbacks.pop()
        return collections.count("start")

    assert pair.run(check)[1] <= 6


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_that_is_forked_while_another_thread_encodes_collects_garbage():
    is_encoding, has_forked = threading.Event(), threading.Event()

    def reduce_slowly(batch, protocol):
        is_encoding.set()
        has_forked.wait()
        return int, ()

    with mock.patch.object(Batch, "__reduce_ex__", reduce_slowly):
        (thread := threading.Thread(target=snapshot, args=([Batch(1)],))).start()
        is_encoding.wait()
        was_collecting = gc.isenabled()
        if (child := os.fork()) == 0:
            os._exit(0 if gc.isenabled() else 1)
        has_forked.set()
        thread.join()
    assert (was_collecting, os.waitpid(child, 0)[1], gc.isenabled()) == (False, 0, True)


def test_ever_new_shapes_leave_little_in_the_caches():
    tracemalloc.start()
    for length in range(150):
        snapshot([np.empty((length, width, 0)) for width in range(100)])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5 * 2**20


def test_tied_tensors_stay_tied_and_others_own_their_storage(job):
    def check():
        weight = torch.nn.Parameter(torch.arange(12.0).reshape(3, 4))
        value = [weight, weight.detach(), weight.detach()[:2], weight.detach().T, torch.empty(0), torch.empty(0)]
        got = cm.broadcast(value)
        assert_exact(got, value)
        if cm.get_rank():
            assert got[0].data_ptr() == got[1].data_ptr()
            assert len({tensor.data_ptr() for tensor in got[1:4]}) == 3
            assert [tensor.untyped_storage().nbytes() for tensor in got] == [48, 48, 32, 48, 0, 0]
            got[2].resize_(1000)
        value[1].untyped_storage().resize_(64)  # Sending must not have pinned it, as `numpy()` would.

    job.run(check)


def test_a_view_sends_only_its_own_elements(pair):
    def check():
        big = torch.empty(2**18, 2**10)
        big[:2] = 7
        with counting_steps() as steps:
            got = cm.broadcast(big[:2])
        assert steps() <= 2
        assert_exact(got, torch.full((2, 2**10), 7.0))
        return got.untyped_storage().nbytes()

    assert pair.run(check)[1] == 2 * 2**10 * 4


def test_memory_format_and_attributes_are_kept(pair):
    def check():
        image = torch.zeros(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        image.note = {"id": 3}
        got = cm.broadcast(image)
        assert got.stride() == image.stride()
        assert got.note == {"id": 3}
        assert cm.broadcast(np.ones((3, 4), order="F")).flags.f_contiguous

    pair.run(check)


def test_unusual_tensor_layouts(pair):
    def check():
        warnings.simplefilter("ignore")
        rows = [torch.ones(2, 3), torch.zeros(1, 3)]
        for layout in (torch.strided, torch.jagged):
            got = cm.broadcast(torch.nested.nested_tensor(rows, layout=layout))
            assert got.layout is layout
            assert_exact([row.clone() for row in got.unbind()], rows)
        quantized = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, torch.quint8)
        assert torch.equal(cm.broadcast(quantized), quantized)
        assert cm.broadcast(torch.arange(3, dtype=torch.uint8).untyped_storage()).tolist() == [0, 1, 2]

    pair.run(check)


def test_a_result_is_never_a_view_of_the_transport(job):
    def check():
        first = cm.broadcast(Batch(torch.ones(4), np.ones(4)))
        for number in range(4):
            cm.broadcast(Batch(torch.full((4,), -1.0 - number), np.zeros(4)))
        assert_exact(first, Batch(torch.ones(4), np.ones(4)))
        assert first.label.flags.writeable

    job.run(check)


def test_a_ranks_own_contribution_is_the_object_it_passed(job):
    def check():
        rank, size, value = cm.get_rank(), cm.get_world_size(), {"x": torch.ones(2)}
        assert cm.all_gather(value)[rank] is value
        assert cm.all_to_all([value] * size)[rank] is value
        assert (cm.broadcast(value) is value) == (cm.scatter([value] * size) is value) == (rank == 0)

    job.run(check)


@pytest.mark.every_backend
def test_calls_work_inside_inference_mode_and_then_outside(pair):
    def calls():
        for length in (3, 50000):
            assert cm.all_reduce(torch.ones(length))[0] == 2
            assert cm.all_reduce(torch.ones(length, 2)[:, 0], inplace=True)[0] == 2
            assert cm.broadcast(torch.ones(length), inplace=True)[0] == 1
            assert len(cm.all_gather_cat(torch.ones(length))) == 2 * length
            assert [part.sum() for part in cm.all_to_all([torch.ones(length)] * 2)] == [length] * 2

    def check():
        cm.finalize()
        with torch.inference_mode():
            calls()
        calls()

    pair.run(check)


@pytest.mark.every_backend
def test_a_default_device_does_not_move_what_arrives(pair):
    def check():
        small, large = torch.ones(3), torch.ones(50000)
        with torch.device("meta"):
            got = [cm.broadcast(small), cm.all_gather(large)[0], cm.all_reduce(small), cm.all_reduce(large.half())]
        assert [tensor[0].item() for tensor in got] == [1, 1, 2, 2]

    pair.run(check)


def test_random_generators_go_on_where_they_were(pair):
    def check():
        made = np.random.default_rng(cm.get_rank()), np.random.RandomState(cm.get_rank()), torch.Generator()
        made[2].manual_seed(cm.get_rank())
        new, legacy, of_torch = cm.broadcast(made)
        return new.random(), legacy.rand(), torch.rand(1, generator=of_torch).item()

    first, second = pair.run(check)
    assert first == second


def test_whole_models(pair):
    def check():
        torch.manual_seed(cm.get_rank())
        nn = torch.nn
        layers = (
            nn.Linear(4, 4),
            nn.BatchNorm1d(4),
            nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"),
            nn.LSTM(4, 4),
        )
        model = nn.Sequential(nn.Linear(4, 4), *layers).eval()
        model[0].weight = model[1].weight
        model.squash = torch.tanh
        got = cm.broadcast(model)
        assert got[0].weight is got[1].weight
        assert got.squash is torch.tanh
        return got(torch.ones(2, 4))[0].tolist()

    first, second = pair.run(check)
    assert first == second


@dataclasses.dataclass
class Schedule:
    steps: list[int] = dataclasses.field(default_factory=lambda: [1])
    name: str | None = None


def test_third_party_classes(pair):
    def check():
        import pandas as pd
        import pydantic
        import pytz
        from dateutil import tz
        from omegaconf import OmegaConf
        from PIL import Image
        from transformers import BatchEncoding

        columns = {"n": pd.array([1, None], "Int64"), "s": ["a", None], "c": pd.Categorical(["x", "y"]), "f": [0.1, 2]}
        frame = pd.DataFrame(columns, index=pd.date_range("2020", periods=2, tz="Europe/Paris"))
        others = (
            frame.set_index(["s", "c"]),
            pd.DataFrame({"bin": pd.cut([1, 5], 2), "p": pd.period_range("2020", periods=2)}),
            *(frame.set_axis(index) for index in (frame.index - frame.index, pd.period_range("2020", periods=2))),
        )
        for table in (frame, *others):
            pd.testing.assert_frame_equal(cm.broadcast(table), table)
        scalars = [pd.Timestamp("2020"), pd.Timedelta(1), pd.Period("2020"), pd.Interval(0, 1)]
        assert_exact(cm.broadcast(scalars), scalars)
        zones = [pytz.UTC, pytz.timezone("Europe/Paris"), pytz.FixedOffset(60), tz.gettz("Europe/Paris")]
        assert_exact(cm.broadcast(zones), zones)
        assert cm.broadcast([pd.NA, pd.NaT]) == [pd.NA, pd.NaT]

        Settings = pydantic.create_model("Settings", rate=(float, 0.1))
        cm.allow(Settings)
        config = OmegaConf.create({"a": {"b": [1, "${c}"]}, "c": 2})
        for value in (Settings(rate=0.5), config, OmegaConf.structured(Schedule), Image.new("RGB", (3, 2), "red")):
            assert_exact(cm.broadcast(value), value)
        assert_exact(cm.broadcast(BatchEncoding({"ids": torch.ones(2)})), BatchEncoding({"ids": torch.ones(2)}))

    pair.run(check)


def test_a_config_whose_module_only_the_source_has_imported(pair):
    def check():
        import transformers

        module = "transformers.models.gpt2.configuration_gpt2"
        if cm.get_rank():
            sys.modules.pop(module, None)
        config = cm.broadcast(None if cm.get_rank() else transformers.GPT2Config(n_layer=3))
        return type(config).__module__ == module, config.n_layer

    assert pair.run(check) == [(True, 3)] * 2
