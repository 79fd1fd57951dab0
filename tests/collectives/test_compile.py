"""Calls inside `torch.compile` and `torch.jit.trace`."""

import pytest
import torch
from exact import assert_exact

import compmodel as cm

pytestmark = pytest.mark.parametrize("pair", ["shm"], indirect=True)


def every_call(x):
    rank, y = cm.get_rank(), x.sin()
    cm.barrier()
    cm.assert_same(cm.get_world_size())
    with cm.new_group([0, 1]) as group:
        in_group = cm.all_reduce(y, "max", group=group)
    passed = cm.recv(0) if rank else cm.send(y.detach(), 1)
    moved = [cm.broadcast(y.detach()), cm.gather(rank), cm.scatter([1, 2]), cm.all_to_all([rank, 5]), cm.reduce(y)]
    written = cm.all_reduce(y.detach() + 1, inplace=True) * cm.all_reduce(2, async_op=True).result()
    flowing = cm.all_reduce({"y": y})["y"].cos() + cm.all_gather_cat(y).sum() + cm.all_gather(y)[1]
    return flowing, [in_group, passed, moved, written]


def test_every_call_gives_the_eager_result_and_gradient(pair):
    def results(function, length):
        x = (torch.arange(length) + cm.get_rank()).double().requires_grad_()
        flowing, others = function(x)
        return [flowing.detach(), *torch.autograd.grad(flowing.square().sum(), x), others]

    def check():
        graphs = []
        compiled = torch.compile(every_call, backend=lambda graph, _: graphs.append(graph) or graph.forward)
        for length in (3, 3, 20_000):
            assert_exact(results(compiled, length), results(every_call, length))
        assert graphs

    pair.run(check)


def test_sync_bn_compiles(pair):
    def step(compile_model):
        torch.manual_seed(0)
        model = cm.auto_model(
            torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).double(), sync_bn=True
        )
        output = compile_model(model)(torch.randn(3 + cm.get_rank(), 4, dtype=torch.float64) + cm.get_rank())
        output.tanh().sum().backward()
        return output, [parameter.grad for parameter in model.parameters()], list(model.buffers())

    pair.run(
        lambda: torch.testing.assert_close(step(lambda m: torch.compile(m, backend="aot_eager")), step(lambda m: m))
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has no tracer on this Python")
def test_a_trace_is_refused_and_the_group_goes_on(pair):
    def check():
        with pytest.raises(ValueError, match="torch.jit.trace cannot record"):
            torch.jit.trace(lambda x: cm.all_reduce(x), torch.ones(2))
        return cm.all_reduce(1)

    assert pair.run(check) == [2, 2]
