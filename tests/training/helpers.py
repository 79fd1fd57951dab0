"""What the tests of training share: small seeded models, ranks on each route of the gradients, and comparisons."""

import pytest
import torch
from support import BACKEND, restore_limits
from torch import nn

import compmodel as cm
from compmodel.backends.native import GlooModel
from compmodel.runtime.session import joined

on_gloo = pytest.mark.skipif(BACKEND != "gloo", reason="needs torch's process group")


class WithoutDdp(GlooModel):
    def start_process_group(self):
        return False


def restart_without_ddp():
    cm.finalize()
    cm.register_backend("without-ddp", WithoutDdp)
    cm.initialize("without-ddp", timeout=60)


def start(rank_pools, size, route):
    ranks = rank_pools(size, BACKEND)
    ranks.run(restore_limits)
    ranks.restart(shared_memory=route != "backend", timeout=60)
    if route == "without-ddp":
        ranks.run(restart_without_ddp)
    return ranks


SMALL_BUCKETS = {"bucket_cap_mb": 1e-6}
ROUTES = ["shm", "backend", "without-ddp"] if BACKEND == "gloo" else ["shm", "backend"]


def noise(*shape, seed=0):
    """From a generator of its own, since ranks that are threads share torch's."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def seeded(model, seed=0):
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(noise(*parameter.shape or (1,), seed=100 * seed + number).view_as(parameter) / 2)
    return model


def mlp(seed=0):
    return seeded(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), seed)


def own(batch):
    return cm.shard(batch).to(cm.device())


def gradients(model):
    return [None if p.grad is None else p.grad.to_dense().cpu() for p in model.parameters()]


def assert_same_gradients(model, alone, **tolerance):
    assert [g is None for g in gradients(model)] == [g is None for g in gradients(alone)]
    torch.testing.assert_close(gradients(model), gradients(alone), **tolerance)


def assert_same_state(model, alone):
    state = {name: tensor.cpu() for name, tensor in cm.unwrap(model).state_dict().items()}
    torch.testing.assert_close(state, dict(alone.state_dict()), rtol=1e-4, atol=1e-5)
    cm.assert_same(state)


def calls_made():
    return joined().world.comm.call_count


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 1) for _ in range(4))

    def forward(self, x, head):
        return self.heads[head](self.trunk(x)).square().mean()
