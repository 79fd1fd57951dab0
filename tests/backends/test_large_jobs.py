"""What joining costs gloo at 1,000 ranks. One rank is real, and the test writes the others' part of the store."""

import collections
import subprocess
import sys

import pytest
import torch.distributed as dist

import compmodel as cm
from compmodel.backends.native.rendezvous import _Meeting


class Counting:
    """A store in which the other ranks answer as soon as this one signs."""

    def __init__(self, rank, size):
        self.store, self.calls = dist.HashStore(), collections.Counter()
        self.lines = "".join(f"{other} nonce 10.0.0.1\n" for other in range(size) if other != rank)
        self.store.set("token", "first")

    def append(self, key, line):
        self.calls["append"] += 1
        self.store.set(key, self.lines + line)
        self.store.set("first/full", self.lines + line)

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.store, name)


def store_calls(rank, size):
    store = Counting(rank, size)
    assert len(_Meeting(store, cm.Topology(rank, size), 10).hold("10.0.0.2")[1]) == size
    return store.calls


@pytest.mark.parametrize("rank", [0, 5])
def test_a_rank_asks_the_store_no_more_often_in_a_larger_job(rank):
    assert store_calls(rank, 1000) == store_calls(rank, 8)


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is read on Linux")
def test_too_few_descriptors_are_an_error_and_not_an_abort():
    program = """
import resource, compmodel as cm, torch.distributed as dist
from compmodel.backends.native.network import connect
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
try:
    connect(dist.HashStore(), cm.Topology(0, 1000), "lo", 5)
except cm.SetupError as error:
    print(error)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "connecting 1000 ranks takes" in printed
    assert "the limit is 256. Raise `ulimit -n`" in printed
