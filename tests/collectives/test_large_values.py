"""A broadcast of any size takes under 128 MiB beyond the value, on either side."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import BACKEND

import compmodel as cm

pytestmark = pytest.mark.slow


MIB = 2**20
LARGE = 300 * MIB


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def overhead_of_broadcast(make, fingerprint):
    value = make() if cm.get_rank() == 0 else None
    ctypes.CDLL(None).malloc_trim(0)
    cm.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory("VmRSS")
    value = cm.broadcast(value)
    grown = memory("VmHWM") - before
    cm.assert_same(fingerprint(value))
    return grown


def marked(length):
    tensor = torch.ones(length, dtype=torch.uint8)
    tensor[:: 2**20 - 1] = 7
    return tensor


def check(pair, make, fingerprint, size):
    at_source, at_receiver = pair.run(overhead_of_broadcast, make, fingerprint, timeout=200)
    assert at_source < 128 * MIB
    assert size * 0.9 < at_receiver < size + 128 * MIB


@pytest.mark.every_backend
@pytest.mark.skipif(BACKEND == "xla", reason="its ranks are threads, whose memory cannot be told apart")
def test_a_value_past_two_gigabytes(pair):
    size = 2_500_000_000
    check(
        pair,
        lambda: {"data": marked(size)},
        lambda v: (len(v["data"]), v["data"][:: 2**20 - 1].sum(), v["data"][-9:]),
        size,
    )


@pytest.mark.parametrize(
    ("make", "fingerprint"),
    [
        (lambda: marked(2 * LARGE).view(-1, 1024)[:, ::2], lambda v: v[::999]),
        (lambda: np.ones((LARGE // 8192, 2048))[:, ::2], lambda v: v[::999]),
        (lambda: [marked(LARGE // 3000) for _ in range(3000)], lambda v: v[::999]),
        (lambda: "x" * (LARGE - 1) + "é", lambda v: (len(v), v[-2:])),
        (lambda: {"text": ["x" * LARGE]}, lambda v: len(v["text"][0])),
        (lambda: {"blob": b"x" * LARGE}, lambda v: len(v["blob"])),
        (lambda: [f"{i:03000}" for i in range(LARGE // 3060)], lambda v: v[::999]),
    ],
    ids=["strided tensor", "strided array", "many tensors", "text", "nested text", "bytes", "many strings"],
)
def test_other_kinds_of_large_value(pair, make, fingerprint):
    check(pair, make, fingerprint, LARGE)
