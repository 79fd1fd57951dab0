"""The wrapper keeps DDP's interface, and sharded models are never silently mistreated."""

import copy
import io
import os
import sys

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from training.helpers import (
    SMALL_BUCKETS,
    Branches,
    assert_same_gradients,
    assert_same_state,
    calls_made,
    mlp,
    noise,
    on_gloo,
    own,
    start,
)

import compmodel as cm

pytestmark = on_gloo


def train(model, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad()
        model(noise(3, 4, seed=10 * step + cm.get_rank())).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("options", [{}, SMALL_BUCKETS])
@pytest.mark.parametrize("divide_by_initial_world_size", [True, False])
@pytest.mark.parametrize("enter", [lambda model, **options: model.join(**options), lambda m, **o: Join([m], **o)])
def test_join_trains_as_one_process_also_in_a_second_epoch(rank_pools, options, divide_by_initial_world_size, enter):
    def check():
        alone, model = mlp(), cm.auto_model(mlp(), **options)
        theirs, ours = (torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9) for module in (alone, model))
        for counts in ([1, 4, 3], [3, 0, 2]):
            for step in range(max(counts)):
                theirs.zero_grad()
                losses = [alone(noise(3, 4, seed=10 * step + r)).square().mean() for r in range(3) if step < counts[r]]
                (sum(losses) / (3 if divide_by_initial_world_size else len(losses))).backward()
                theirs.step()
            with enter(model, divide_by_initial_world_size=divide_by_initial_world_size):
                train(model, ours, counts[cm.get_rank()])
            assert_same_state(model, alone)

    start(rank_pools, 3, "backend").run(check)


def test_a_collective_inside_join_is_an_error_once_a_rank_has_joined(pair):
    def check():
        model, logged = cm.auto_model(mlp()), []
        with pytest.raises(cm.MismatchError, match="all_reduce"), model.join():
            for _ in range(2 + cm.get_rank()):
                model(own(noise(4, 4))).sum().backward()
                logged.append(cm.all_reduce(1))
        assert logged == [2, 2]
        with pytest.raises(RuntimeError, match="rank 0 exhausted"), model.join(throw_on_early_termination=True):
            train(model, torch.optim.SGD(model.parameters()), 1 + cm.get_rank())
        model.zero_grad()
        model(own(noise(4, 4))).sum().backward()
        cm.assert_same([parameter.grad for parameter in model.parameters()])

    pair.run(check, timeout=20)


@pytest.mark.parametrize("place", ["before the forward pass", "before the backward pass", "after it"])
def test_a_collective_inside_torchs_own_join_is_an_error_too(pair, place):
    def check():
        model, logged = cm.auto_model(mlp()), []

        def log(here):
            if here == place:
                logged.append(cm.all_reduce(1))

        with pytest.raises(cm.MismatchError, match="all_reduce"), Join([model]):
            for _ in range(2 + cm.get_rank()):
                log("before the forward pass")
                loss = model(own(noise(4, 4))).sum()
                log("before the backward pass")
                loss.backward()
                log("after it")
        return logged

    assert pair.run(check, timeout=20) == [[2, 2]] * 2


def test_join_with_a_sharded_optimizer(rank_pools):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def check():
        model = cm.auto_model(mlp())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        with Join([model, optimizer]):
            train(model, optimizer, 2 + 2 * cm.get_rank())
        cm.assert_same(model.state_dict())

    start(rank_pools, 2, "shm").run(check)


@pytest.mark.parametrize("hook", ["fp16", "power", "local"])
def test_torchs_communication_hooks_give_what_they_give_in_plain_ddp(rank_pools, hook):
    def check():
        models = DistributedDataParallel(mlp()), cm.auto_model(mlp())
        for model in models:
            if hook == "fp16":
                model.register_comm_hook(None, default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook))
            elif hook == "power":
                state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
                model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
            else:
                state = post_localSGD_hook.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False)
                model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
            train(model, torch.optim.SGD(model.parameters(), lr=0.1), 6)
        torch.testing.assert_close(*(model.state_dict() for model in models))
        with pytest.raises(RuntimeError, match="only be called once"):
            models[1].register_comm_hook(None, default_hooks.allreduce_hook)

    start(rank_pools, 2, "shm").run(check)


def test_bucket_views_share_one_buffer_and_wire_dtype_rounds_buckets(rank_pools):
    def check():
        alone, model = mlp(), cm.auto_model(mlp(), gradient_as_bucket_view=True, bucket_cap_mb=1e-4)
        cm.auto_optim(torch.optim.SGD(model.parameters()), wire_dtype=torch.bfloat16)
        alone(noise(4, 4)).mean().backward()
        model(own(noise(4, 4))).mean().backward()
        assert_same_gradients(model, alone, rtol=0.02, atol=0.02)
        assert all(torch.equal(p.grad, p.grad.bfloat16().float()) for p in model.parameters())
        assert len({p.grad.untyped_storage().data_ptr() for p in model.parameters()}) < 4

    start(rank_pools, 2, "backend").run(check)


def test_a_copy_of_the_wrapper_is_an_ordinary_ddp(rank_pools):
    def check():
        model, file = cm.auto_model(mlp()), io.BytesIO()
        torch.save(model, file)
        file.seek(0)
        for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
            with other.join():
                train(other, torch.optim.SGD(other.parameters()), 1 + cm.get_rank())
            cm.assert_same(other.state_dict())
        assert all(parameter.grad is None for parameter in model.parameters())

    start(rank_pools, 2, "shm").run(check)


def test_a_compiled_model_and_step_with_a_hook(rank_pools):
    def check():
        ours = cm.auto_model(mlp())
        ours.register_comm_hook(None, default_hooks.allreduce_hook)
        models = DistributedDataParallel(mlp()), torch.compile(ours, backend="eager")
        for model in models:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            optimizer.step = torch.compile(optimizer.step, backend="eager")
            train(model, optimizer, 3)
        assert_same_state(models[1], models[0].module)

    start(rank_pools, 2, "backend").run(check)


def test_compiling_the_wrapper_compiles_the_module_inside_ddps_block(rank_pools):
    def backend(graph, inputs):
        wrappers.append(DistributedDataParallel._get_active_ddp_module())
        return graph

    wrappers = []

    def check():
        model = cm.auto_model(Branches())
        torch.compile(model, backend=backend)(noise(2, 4), 0).backward()
        assert wrappers == [model]

    start(rank_pools, 2, "shm").run(check)


def test_the_switches_that_frameworks_set(rank_pools):
    def check():
        model = cm.auto_model(mlp())
        model._set_static_graph()
        for is_averaged in (False, True):
            model.require_backward_grad_sync = is_averaged
            model(own(noise(4, 4))).sum().backward()
            assert torch.equal(*cm.all_gather(model.module[0].weight.grad)) == is_averaged
        with pytest.raises(cm.NotSupportedError, match="nothing to finalize"):
            model.require_manual_backward_finalization = True

    start(rank_pools, 2, "shm").run(check)


def test_a_step_makes_one_python_call_for_each_parameter_and_two_collectives(pair):
    def calls(layers):
        model, made = cm.auto_model(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        train(model, optimizer, 4)
        before, folder = calls_made(), os.path.dirname(cm.training.gradients.__file__)
        sys.setprofile(lambda frame, event, _: event == "call" and made.append(frame.f_code.co_filename))
        train(model, optimizer, 1)
        sys.setprofile(None)
        assert calls_made() - before == 2
        return sum(name.startswith(folder) for name in made)

    assert pair.run(lambda: calls(30) - calls(5)) == [50, 50]


def test_no_sync_on_fsdp2(rank_pools):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def check():
        alone, model, mesh = mlp(), mlp(), init_device_mesh("cpu", (2,))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
        optimizer = cm.auto_optim(torch.optim.SGD(model.parameters()))
        with cm.no_sync(model):
            with cm.no_sync(model):
                pass
            model(own(noise(4, 4))).mean().backward()
        assert all(parameter.grad is None for parameter in optimizer.param_groups[0]["params"])
        model(own(noise(4, 4))).mean().backward()
        (2 * alone(noise(4, 4)).mean()).backward()
        torch.testing.assert_close(
            [p.grad.full_tensor() for p in model.parameters()], [p.grad for p in alone.parameters()]
        )
        with pytest.raises(ValueError, match="fully_shard needs no cm.auto_model"):
            cm.auto_model(model)

    start(rank_pools, 2, "shm").run(check)
