"""Damaged messages, manifests and frames get a clear error, never a crash or a giant allocation."""

import sys

import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import run, write_script

from compmodel import ComputationModel, limits
from compmodel.wire.buffers.manifest import read_line
from compmodel.wire.decode.allocation import allocate_buffers
from compmodel.wire.encode.encoder import Encoder
from compmodel.wire.frames import Frame
from compmodel.wire.messages import BUFFER_HEADER, BufferMessage

VALUE = [torch.ones(2, 3).T, torch.ones(2, requires_grad=True), np.zeros(3, "M8[s]")]
MESSAGE, _ = Encoder().encode([*VALUE, VALUE[0].detach()])
MANIFEST_END = MESSAGE.index(b"\x80\x05", BUFFER_HEADER.size)
edits = st.lists(
    st.tuples(st.integers(0, 400), st.integers(0, 3), st.binary(max_size=3) | st.from_regex(rb"\A[-, 0-9]{1,14}\Z")),
    max_size=3,
)


def edited(data, changes):
    for place, length, replacement in changes:
        start = place % (len(data) + 1)
        data = data[:start] + replacement + data[start + length :]
    return data


@settings(max_examples=400)
@given(edits)
@example([])
def test_a_damaged_message_allocates_no_more_than_it_holds(changes):
    message = edited(MESSAGE, changes)
    try:
        parcel, arrays = BufferMessage(message), []
        if parcel.data is not None:
            allocate_buffers(parcel.entries, arrays, lambda kind: torch.device("meta"), None)
    except ValueError:
        # Nothing checks the skeleton or the data here, so only an earlier change, or a new length, can be refused.
        assert len(message) != len(MESSAGE) or message[:MANIFEST_END] != MESSAGE[:MANIFEST_END]
        return
    untied = [array for array, entry in zip(arrays, parcel.entries, strict=False) if entry.nbytes]
    assert sum(array.nbytes for array in untied) <= len(message)
    if message[:MANIFEST_END] == MESSAGE[:MANIFEST_END]:
        assert [array.shape for array in arrays] == [(3, 2), (2,), (3,), (3, 2)]


@settings(max_examples=400)
@given(st.integers(0, 2**12), st.integers(0, 2**12), edits)
@example(3, 4, [])
def test_a_damaged_manifest_line_is_refused_or_within_the_limits(rows, columns, changes):
    intact = f"cpu 1 -1 1,0 0,2,{rows},{columns},13,{','.join(map(str, b'torch.float32'))}".encode()
    line = edited(intact, changes)
    try:
        entry = read_line(line)
    except ValueError:
        assert line != intact
        return
    assert 0 <= entry.nbytes <= limits.MAX_BUFFER_BYTES
    assert line != intact or (entry.shape, entry.nbytes) == ((rows, columns), 4 * rows * columns)


@given(
    st.lists(st.integers(-2, 6) | st.integers(), max_size=8),
    st.sampled_from([b"torch.int8", b"|O8", b"<f3", b"torch.qint8", b"\xff"]),
)
@example([0, 2, 3, 5], b"torch.int8")
def test_any_header_gives_a_placeholder_or_a_clear_error(cells, name):
    is_valid = name == b"torch.int8" and cells[:2] == [0, len(cells) - 2] and set(cells) <= set(range(7))
    try:
        placeholder = ComputationModel._decode_as_placeholder([*cells, len(name), *name], "meta")
    except (RuntimeError, ValueError) as error:
        assert not is_valid
        assert isinstance(error, ValueError) or "unhandled dtype" in str(error)
    else:
        assert getattr(placeholder, "nbytes", 0) <= limits.MAX_BUFFER_BYTES
        assert not is_valid or list(placeholder.shape) == cells[2:]


@given(st.integers(0, 2**31), st.integers(1, 2000), st.sampled_from([None, 0]))
@example(4, 2, None)
def test_any_frame_gives_payloads_that_fit_or_a_clear_error(seed, size, speaker):
    frame = Frame(size)
    frame.tensor.random_(-2 * (seed % 4 > 0), 2 + seed % 900, generator=torch.Generator().manual_seed(seed))
    frame.tensor[1::2] *= seed % 2
    try:
        payloads = frame.payloads(speaker)
    except ValueError:
        # The cells come in pairs, each of which would be read as a length.
        assert not all(0 <= length <= frame.capacity(speaker) for length in frame.tensor.view(torch.int64).tolist())
        return
    assert list(map(len, payloads)) == frame.lengths(speaker)
    assert sum(map(len, payloads)) <= limits.FRAME_BYTES


def test_input_past_the_limits_is_refused_under_a_memory_cap(tmp_path):
    script = """
        import resource, psutil, pytest, torch, compmodel as cm

        cm.barrier()
        cap = psutil.Process().memory_info().vms + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        deep, endless = [], [1]
        for _ in range(100_000):
            deep = [deep]
        endless.append(endless)
        for call in (cm.broadcast, cm.all_gather, cm.all_reduce, cm.assert_same):
            with pytest.raises(cm.UnsupportedValueError, match="nested too deeply"):
                call(deep)
        with pytest.raises(cm.UnsupportedValueError, match="holds itself"):
            cm.all_reduce(endless)
        for call in (cm.broadcast, cm.all_gather, cm.all_reduce, cm.assert_same):
            with pytest.raises((cm.UnsupportedValueError, ValueError), match="past the limit"):
                call(torch.ones(1).expand(2**21, 2**21))
        with pytest.raises(ValueError, match="past the limit"):
            cm.ComputationModel._decode_as_placeholder([0, 1, 2**60, 10, *b"torch.int8"], "cpu")
        assert cm.all_reduce(1) == 1
    """
    run([sys.executable, write_script(tmp_path, script)], timeout=60)
