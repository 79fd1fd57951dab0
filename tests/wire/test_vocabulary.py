"""The static methods that backend authors see, and the frame that is built on the same code."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compmodel import ComputationModel as Model
from compmodel.wire.buffers.manifest import UNTIED, write_line
from compmodel.wire.frames import Frame


@given(st.lists(st.text(st.characters(), max_size=20), min_size=1, max_size=3))
def test_strings_round_trip(texts):
    rows = [Model._encode_str(text, "cpu", 80) for text in texts]
    assert all(row.shape == (1, 81) and not row.is_floating_point() for row in rows)
    assert Model._decode_str(torch.cat(rows)) == texts


def test_a_strings_length_is_in_bytes():
    assert Model._encode_str("né", torch.device("cpu")).shape == (1, 1025)
    assert Model._encode_str("né", "cpu", 3).tolist() == [[110, 195, 169, 3]]
    with pytest.raises(ValueError, match="3 bytes, and does not fit in 2"):
        Model._encode_str("né", "cpu", 2)


@pytest.mark.parametrize(
    ("value", "cells", "placeholder"),
    [(12.5, [1], 0.0), (3, [1], 0.0), ("text", [2], ""), (Path("a"), [3], Path(""))],
)
def test_placeholders_of_plain_values(value, cells, placeholder):
    header = Model._encode_input_data(value, is_src=True)
    assert header == cells + [-1] * 511
    assert repr(Model._decode_as_placeholder(header, "cpu")) == repr(placeholder)
    assert Model._encode_input_data(value, is_src=False) == Model._encode_input_data(None, True) == [-1] * 512


@pytest.mark.parametrize("shape", [(), (0,), (2, 3, 4)])
def test_a_tensors_placeholder_is_what_a_manifest_holds(shape):
    header = Model._encode_input_data(torch.zeros(shape, dtype=torch.bfloat16), is_src=True)
    cells = [0, len(shape), *shape, 14, *b"torch.bfloat16"]
    assert header == cells + [-1] * (512 - len(cells))
    placeholder = Model._decode_as_placeholder(header, "meta")
    assert (placeholder.shape, placeholder.dtype, placeholder.device.type) == (shape, torch.bfloat16, "meta")
    assert write_line(torch.bfloat16, shape, "cpu", False, UNTIED, ())[0].endswith(",".join(map(str, cells)).encode())


def test_unknown_headers_are_refused():
    with pytest.raises(RuntimeError, match="Internal error: unhandled dtype -1"):
        Model._decode_as_placeholder([-1] * 512, "cpu")
    with pytest.raises(ValueError, match="unknown dtype"):
        Model._decode_as_placeholder([0, 0, 6, *b"exit()"], "cpu")


def merged(keys, payloads, speaker=None):
    frames = [Frame(len(keys)) for _ in keys]
    for rank, frame in enumerate(frames):
        frame.write(keys[rank], payloads[rank], rank, speaker)
    frames[0].tensor.copy_(torch.stack([frame.tensor for frame in frames]).amax(0))
    return frames[0]


@given(st.lists(st.tuples(st.sampled_from([bytes(8), b"\xff" * 8, b"\0\0\0\x80" * 2]), st.binary()), min_size=1))
def test_merging_frames_keeps_every_byte_and_shows_any_disagreement(parts):
    keys, payloads = zip(*parts, strict=True)
    frame = merged(keys, payloads)
    assert frame.verdict() == (len(set(keys)) == 1, False, 0)
    assert frame.payloads(None) == list(payloads)


def test_a_payload_too_long_for_its_stripe_raises_the_flag_for_all():
    frame = merged([bytes(8)] * 3, [b"", b"x" * 5000, b"y"])
    assert frame.verdict() == (True, True, 0)
    assert frame.lengths(None) == [0, 5000, 1]
    assert merged([bytes(8)] * 3, [b"", b"x" * 5000, b""], speaker=1).payloads(1) == [b"x" * 5000]
