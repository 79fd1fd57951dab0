"""JSON messages. The files in `samples/messages` stand for those that users have stored: add to them, never edit."""

import json
import math
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import ROOT, run, write_script

from compmodel.tensors import from_message, messages, to_message
from compmodel.wire.buffers.dtypes import TENSOR_TYPE_NAMES

FOLDER = ROOT / "tests" / "samples" / "messages"
SAMPLES = {
    "float_non_finite": torch.tensor([[1.5, -0.0, 0.1], [math.nan, math.inf, -math.inf]]),
    "long_extremes": torch.tensor([-(2**63), 2**53 + 1, 2**63 - 1]),
    "bfloat16_scalar": torch.tensor(3.14, dtype=torch.bfloat16),
    "half_empty": torch.empty(2, 0, 3, dtype=torch.float16),
    "bool_labelled": torch.tensor([True, False]),
    "peer_without_shape": torch.tensor([[1, 2.5], [-300, 0.4]], dtype=torch.float64),
}


def assert_same_bits(actual, expected):
    assert (type(actual), actual.dtype, actual.shape) == (torch.Tensor, expected.dtype, expected.shape)
    assert actual.flatten().view(torch.uint8).tolist() == expected.flatten().view(torch.uint8).tolist()


def strictly(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def message(kind, data, **fields):
    return {"torch_type": f"torch.{kind}Tensor", "data": data, **fields}


@st.composite
def any_tensors(draw):
    dtype, shape = draw(st.sampled_from(list(TENSOR_TYPE_NAMES))), draw(st.lists(st.integers(0, 3), max_size=4))
    size = math.prod(shape) * dtype.itemsize
    raw = torch.tensor(list(draw(st.binary(min_size=size, max_size=size))), dtype=torch.uint8)
    tensor = (raw > 127 if dtype is torch.bool else raw.view(dtype) if size else raw.to(dtype)).reshape(shape)
    return tensor.masked_fill(tensor.isnan(), math.nan) if dtype.is_floating_point else tensor


@settings(max_examples=300)
@given(any_tensors())
def test_every_dtype_round_trips_as_strict_json(tensor):
    text = to_message(tensor)
    for form in (text, text.encode(), strictly(text)):
        assert_same_bits(from_message(form), tensor)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_round_trips(dtype):
    tensor = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_same_bits(from_message(strictly(to_message(tensor))), tensor.masked_fill(tensor.isnan(), math.nan))


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_non_finite_scalars_round_trip(number):
    assert_same_bits(from_message(strictly(to_message(torch.tensor(number)))), torch.tensor(number))


def test_views_parameters_and_sparse_tensors_send_their_values():
    dense = torch.arange(6.0).reshape(2, 3)
    for tensor in (dense.T.contiguous().T, torch.nn.Parameter(dense), dense.to_sparse()):
        assert_same_bits(from_message(to_message(tensor)), dense)


@pytest.mark.parametrize("path", sorted(FOLDER.iterdir()), ids=lambda path: path.stem)
def test_stored_messages_stay_readable_and_are_written_alike(path):
    assert_same_bits(from_message(path.read_bytes()), SAMPLES[path.stem])
    fields = strictly(path.read_text())
    if "shape" in fields:
        assert to_message(SAMPLES[path.stem], id=fields.get("id"), owners=fields.get("owners")) == path.read_text()[:-1]


def test_the_senders_id_is_not_adopted():
    tensor = from_message(message("Float", [1], id=5, owners=[1], is_pointer=False))
    assert not hasattr(tensor, "id") and "id" not in strictly(to_message(tensor))


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16-le", "utf-32-be"])
def test_text_as_windows_saves_it(encoding):
    text = "\ufeff" + (FOLDER / "peer_without_shape.json").read_text().replace("\n", " \r\n\t")
    assert_same_bits(from_message(text.encode(encoding) if encoding else text), SAMPLES["peer_without_shape"])


def test_what_other_writers_produce():
    assert from_message(message("Long", [2.0], shape=[1.0], logged_at="noon")).tolist() == [2]
    assert from_message(message("Bool", [0, 1], shape=None)).tolist() == [False, True]
    lenient = message("Float", [math.inf, math.nan])
    for form in (lenient, json.dumps(lenient)):
        assert_same_bits(from_message(form), torch.tensor([math.inf, math.nan]))


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16"])
def test_a_negative_zero_without_a_point_keeps_its_sign(encoding):
    for kind, expected in (("Float", torch.tensor([-0.0, 0.0, -0.5, -0.0])), ("Long", torch.tensor([0, 0, -5, 0]))):
        text = f'{{"torch_type": "torch.{kind}Tensor", "data": [-0, 0, {expected[2].item()}, -0]}}'
        assert_same_bits(from_message(text.encode(encoding) if encoding else text), expected)


def test_text_that_would_swell_when_parsed_is_refused_under_a_memory_cap(tmp_path):
    script = """
        import resource, psutil, pytest
        from compmodel.tensors import from_message

        cap = psutil.Process().memory_info().vms + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for field, item, count, words in (
            ("data", "[],", 40_000_000, "past the limit of 33554432 values"),
            ("notes", "{},", 40_000_000, "past the limit of 33554432 values"),
            ("data", "[[]],", 10_000_000, "does not fit in this process's memory"),
        ):
            with pytest.raises(ValueError, match=words):
                from_message(f'{{"torch_type": "torch.FloatTensor", "{field}": [{item * count}[]]}}')
        assert from_message('{"torch_type": "torch.LongTensor", "data": [1]}').tolist() == [1]
    """
    run([sys.executable, write_script(tmp_path, script)], timeout=60)


def cyclic():
    data = []
    data.append(data)
    return data


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (message("Float", [[1, 2], [3]]), r"'data': it is ragged: data\[1\]"),
        (message("Float", [[1], 2]), r"'data': it is ragged: data\[1\]"),
        (message("Float", [1, [2]]), r"'data': data\[1\] is \[2\]"),
        (message("Byte", [[1, 2], [300, 4]]), r"'data': data\[1\]\[0\] is 300, .* torch.ByteTensor"),
        (message("Byte", [-1]), "'data'.* -1"),
        (message("Long", [1.5]), "'data'.* 1.5"),
        (message("Long", [2**63]), "'data'"),
        (message("Long", [1e17]), "'data'"),
        (message("Long", ["NaN"]), "'data'"),
        (message("Long", [True]), "'data'"),
        (message("Bool", [2]), "'data'"),
        (message("Half", [70000]), "'data'.* 70000"),
        (message("Double", [10**400]), "'data'"),
        (message("Float", [None]), "'data'"),
        (message("Float", ["1.5"]), "'data'"),
        ('{"torch_type": "torch.DoubleTensor", "data": [1e999]}', "'data'"),
        (message("Float", [1, 2, 3, 4], shape=[2, 2]), r"'shape'.*nested as \[4\]"),
        (message("Float", [1], shape=[10**12]), "'shape'"),
        (message("Float", [], shape=[10**12, 0]), "'shape'"),
        (message("Float", [], shape=[0, 10**30]), "'shape'.*limit"),
        (message("Float", [], shape=[0, -1]), "'shape'.*negative"),
        (message("Float", [], shape=[0] * 65), "'shape'.*dimensions"),
        (message("Float", [1], shape="1"), "'shape'.*list of integers"),
        (message("Float", [], Shape=[0, 3]), "'shape'.*spelt 'Shape'"),
        ({"torchType": "torch.FloatTensor", "data": []}, "'torch_type'.*spelt 'torchType'"),
        ({"torch_type": "torch.FloatTensor", "id": 1, "is_pointer": True}, "'data'.*'is_pointer' is true"),
        (message("Float", [1], is_pointer="no"), "'is_pointer'"),
        ({"torch_type": "torch.FloatTensor"}, "'data'.*missing"),
        ({"data": [1]}, "'torch_type'.*missing"),
        (message("Quantum", [1]), "'torch_type'.*Use one of"),
        ('{"torch_type": "torch.FloatTensor", "data": [1], "data": [2]}', "'data'.*twice"),
        (message("Float", cyclic()), "'data'.*limit of 64"),
        (message("Float", [[[0] * 10**4] * 10**4] * 10**4), "'data'.*limit of 33554432 values"),
        ("[" * 10**6, "limit of 64"),
        ("[1]", "JSON object"),
        ("", "not one strict JSON document.* at its end"),
        ("// saved\n{}", "not one strict JSON document.* at '// saved"),
        (b"\xff\xff\xff", "not text"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else type(value).__name__,
)
def test_a_bad_message_names_its_fault(bad, complaint):
    with pytest.raises(ValueError, match=complaint):
        from_message(bad)


def test_nothing_is_written_that_cannot_be_read(monkeypatch):
    for shape in [(10**6, 10**6), (10**12, 0), (1,) * 65]:
        with pytest.raises(ValueError, match="limit"):
            to_message(torch.zeros(()).expand(shape))
    with pytest.raises(TypeError, match="complex64"):
        to_message(torch.zeros(1, dtype=torch.complex64))
    with pytest.raises(ValueError, match="meta"):
        to_message(torch.zeros(1, device="meta"))
    deepest = torch.full((1,) * 64, math.inf)
    assert_same_bits(from_message(to_message(deepest)), deepest)

    text = to_message(torch.zeros(9))
    monkeypatch.setattr(messages, "MAX_LENGTH", len(text) - 1)
    for call in (lambda: to_message(torch.zeros(9)), lambda: from_message(text)):
        with pytest.raises(ValueError, match="past the limit"):
            call()


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["NaN", "-Infinity", "", "1"])
documents = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner), max_leaves=8
)


def read_or_refuse(candidate):
    try:
        tensor = from_message(candidate)
    except ValueError as error:
        assert "field '" in str(error) or "message" in str(error)
        return False
    assert tensor.numel() <= len(str(candidate))
    assert_same_bits(from_message(to_message(tensor)), tensor)
    return True


@settings(max_examples=400)
@given(
    st.fixed_dictionaries(
        {"torch_type": st.sampled_from([*TENSOR_TYPE_NAMES.values(), 3, []]), "data": documents},
        optional={"shape": st.lists(st.integers(0, 2) | st.integers(), max_size=3) | documents, "is_pointer": scalars},
    )
)
def test_any_fields_are_read_or_refused(fields):
    assert read_or_refuse(fields) == read_or_refuse(json.dumps(fields))


@settings(max_examples=400)
@given(st.sampled_from(list(SAMPLES)), st.integers(0, 130), st.integers(0, 3), st.binary(max_size=3))
@example("long_extremes", 0, 0, b"")
def test_damaged_text_is_read_or_refused(name, start, length, patch):
    text = (FOLDER / f"{name}.json").read_bytes()
    damaged = text[:start] + patch + text[start + length :]
    assert read_or_refuse(damaged) or damaged != text
