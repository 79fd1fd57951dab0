"""Rounds and bytes for one rank, among 8, 64 and 512. The ranks are simulated: each other rank does as this one does."""

import pytest
import torch

import compmodel as cm
from compmodel import limits
from compmodel.collectives.group import Group
from compmodel.transport.backend.path import BackendPath
from compmodel.transport.backend.round import FrameRound
from compmodel.transport.connect import Transport
from compmodel.wire.frames import Frame

LARGE = 32 * limits.MIB


class Mirror(cm.ComputationModel):
    """Rank 0 of `size`. It counts what its primitives are asked to move, and answers with its own data."""

    def __init__(self, size):
        self.topology = cm.Topology(0, size)
        self.rounds = self.nbytes = 0
        self.root = None

    def count(self, *tensors):
        self.rounds += 1
        self.nbytes += sum(tensor.nbytes for tensor in tensors)

    def merge_frame(self, frame):
        self.count(frame)
        if self.root is None:
            size = self.topology.world_size
            width = (Frame(size).capacity(None) + 8) // 4
            stripes = frame[6 : 6 + size * width].view(size, width)
            stripes[1:] = stripes[0]

    def all_reduce(self, tensor, op):
        raise AssertionError("nothing is summable")

    def broadcast(self, tensor, src):
        self.count(tensor)

    def all_gather(self, tensors):
        self.count(*tensors[1:])
        for tensor in tensors[1:]:
            tensor.copy_(tensors[0][: len(tensor)])

    def all_to_all(self, outputs, inputs, width):
        self.count(*inputs)
        for tensor in outputs:
            tensor.zero_()


def cost(size, call, root=None):
    model = Mirror(size)
    model.root = root
    group = Group(range(size), 0, model, 60)
    comm = group.comm
    path = BackendPath(comm.link, None)
    comm.use(Transport("backend", "", FrameRound(path), path, None, limits.CHUNK_BYTES // 2))
    call(group)
    group.close()
    return model.rounds, model.nbytes


@pytest.mark.parametrize("size", [8, 64, 512])
def test_cost_grows_no_faster_than_the_job(size):
    frame, large = limits.FRAME_BYTES, torch.ones(LARGE // 4)
    costs = {
        "barrier": cost(size, lambda group: cm.barrier(group=group)),
        "small broadcast": cost(size, lambda group: cm.broadcast({"a": "b" * 999}, group=group), 0),
        "all_reduce of a number": cost(size, lambda group: cm.all_reduce(0.5, group=group)),
        "all_gather of 100 bytes": cost(size, lambda group: cm.all_gather("x" * 99, group=group)),
        "large broadcast": cost(size, lambda group: cm.broadcast(large, group=group), 0),
        "large scatter": cost(size, lambda group: cm.scatter(large.view(size, -1), group=group), 0),
        "large all_reduce": cost(size, lambda group: cm.all_reduce(large, group=group)),
    }
    print(size, costs)
    assert costs["barrier"] == costs["small broadcast"] == (1, frame)
    for name, (rounds, nbytes) in costs.items():
        job = LARGE if "large" in name else 100 * size
        assert rounds <= 2 + 2 * job // limits.CHUNK_BYTES, name
        assert nbytes <= frame + job * (2 if "all_reduce" in name else 1.01), name
