"""A rank that skips a backward pass, raises or dies is an error on the others at once, whatever carries the gradients."""

import contextlib
import gc
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support import gpu_ranks, needs_gpu
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from training.helpers import ROUTES, SMALL_BUCKETS, assert_same_gradients, mlp, noise, on_gloo, own, seeded, start

import compmodel as cm
from compmodel.training.gradients import buckets

# The jobs' timeout is 60 s.
AT_ONCE = 20
WRAPPERS = {
    "default": {},
    "buckets": SMALL_BUCKETS,
    "bucket-views": {**SMALL_BUCKETS, "gradient_as_bucket_view": True},
    "static-graph": {**SMALL_BUCKETS, "static_graph": True},
    "find-unused": {**SMALL_BUCKETS, "find_unused_parameters": True},
    "hook": SMALL_BUCKETS,
}


def wrap(module, wrapper):
    model = cm.auto_model(module, **WRAPPERS[wrapper])
    if wrapper == "hook":
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    return model


def good_pass(model, set_to_none=True):
    alone, x = mlp(), noise(6, 4)
    model.zero_grad(set_to_none)
    alone(x).square().mean().backward()
    model(own(x)).square().mean().backward()
    assert_same_gradients(model, alone)


@contextlib.contextmanager
def in_mid_pass(model, action):
    """Call `action` when the last layer has its gradients, and the first has not."""

    def hook(module, inputs, output):
        output.register_hook(lambda gradient: action())

    with cm.unwrap(model)[0].register_forward_hook(hook):
        yield


def overflow():
    raise OverflowError


def survive_faults(wrapper):
    is_faulty, batch = cm.get_rank() == 1, own(noise(6, 4, seed=5))
    for fault in ("no backward", "no batch", "raises"):
        model = wrap(mlp(), wrapper)
        # The first pass of a model differs from later ones.
        for attempt in range(4):
            model.zero_grad()
            with pytest.raises(cm.MismatchError, match=r"(?s)(?=.*barrier)(?=.*tag='backward')"):
                if not is_faulty:
                    model(batch).sum().backward()
                elif fault == "no backward":
                    model(batch)
                elif fault == "raises":
                    with in_mid_pass(model, overflow), pytest.raises(OverflowError):
                        model(batch).sum().backward()
                cm.barrier()
            if attempt == 2:
                model = wrap(cm.unwrap(model), wrapper)
            good_pass(model, set_to_none=attempt != 1 or fault == "raises")


@pytest.mark.every_backend
def test_a_missing_pass_is_a_mismatch_and_the_next_step_works(two):
    two.run(survive_faults, "default", timeout=2 * AT_ONCE)


@on_gloo
@pytest.mark.parametrize("wrapper", list(WRAPPERS)[1:])
def test_the_same_while_buckets_are_on_their_way(rank_pools, wrapper):
    start(rank_pools, 3, "backend").run(survive_faults, wrapper, timeout=2 * AT_ONCE)


def test_a_model_whose_pass_failed_may_be_freed_on_some_ranks_only(pair):
    def check():
        failed = wrap(mlp(), "buckets")
        good_pass(failed)
        with in_mid_pass(failed, overflow), pytest.raises(OverflowError):
            failed(own(noise(6, 4))).sum().backward()
        if cm.get_rank():
            del failed
            gc.collect()
        good_pass(wrap(mlp(), "buckets"))

    pair.run(check)


def retry_alone(wrapper):
    model = wrap(mlp(), wrapper)
    for _ in range(3):
        if cm.get_rank() == 1:
            with in_mid_pass(model, overflow), pytest.raises(OverflowError):
                model(own(noise(6, 4, seed=5))).sum().backward()
        good_pass(model)


@pytest.mark.parametrize("wrapper", ["default", "buckets"])
def test_a_rank_may_catch_its_own_error_and_try_the_pass_again(rank_pools, wrapper):
    start(rank_pools, 3, "backend").run(retry_alone, wrapper)


@on_gloo
def test_bucket_views_cannot_take_back_a_gradient_and_say_so(rank_pools):
    def check():
        with pytest.raises(cm.UsageError, match=r"gradient of 2\.\w+ changed.*gradient_as_bucket_view"):
            retry_alone("bucket-views")

    start(rank_pools, 3, "backend").run(check)


def outlive_a_rank(wrapper, moment, folder):
    def die():
        if cm.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def hook(state, bucket):
        if bucket.is_last() and armed:
            die()
        return default_hooks.allreduce_hook(state, bucket)

    model, armed = wrap(mlp(), wrapper), False
    if moment == "transfer":
        model.register_comm_hook(None, hook)
    good_pass(model)
    armed = True
    if moment == "bucket" and cm.get_rank() == 1:
        buckets.all_reduce = lambda *_, **__: die()
    # The pool ends the survivors soon after a death, so they answer in files.
    with pytest.raises(cm.PeerError, match="rank 1"), in_mid_pass(model, die if moment == "pass" else lambda: None):
        model(own(noise(6, 4))).sum().backward()
    (folder / str(cm.get_rank())).touch()


@on_gloo
@pytest.mark.parametrize(("moment", "size"), [("pass", 3), ("bucket", 3), ("transfer", 3), ("transfer", 2)])
def test_a_rank_that_is_killed_is_named(rank_pools, tmp_path, monkeypatch, moment, size):
    monkeypatch.setattr("compmodel.runtime.pool._FAILURE_SECONDS", AT_ONCE)
    with pytest.raises(cm.PeerError, match="rank 1"):
        start(rank_pools, size, "backend").run(outlive_a_rank, "buckets", moment, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "2"][: size - 1]


@pytest.mark.every_backend
@pytest.mark.parametrize("route", ROUTES)
def test_a_rank_that_has_finished_is_named(rank_pools, route):
    def check():
        model = wrap(mlp(), "buckets")
        good_pass(model)
        if cm.get_rank() == 1:
            return cm.finalize()
        with pytest.raises(cm.PeerError, match="rank 1"):
            model(own(noise(6, 4))).sum().backward()

    start(rank_pools, 2, route).run(check, timeout=AT_ONCE)


def buckets_leave_during_the_pass(device):
    """With a layer that no rank uses any more, and one that only rank 0 does."""

    class Model(nn.Sequential):
        def forward(self, x, layers):
            for number in layers:
                x = self[number](x)
            return x

    def hook(state, bucket):
        events.append("bucket")
        return default_hooks.allreduce_hook(state, bucket)

    model, events = cm.auto_model(seeded(Model(*(nn.Linear(4, 4) for _ in range(4)))), **SMALL_BUCKETS), []
    model.register_comm_hook(None, hook)
    for layers in ([0, 1, 2, 3], [0, 1, 2, 3], [0, 1] if cm.get_rank() else [0, 1, 2]):
        events.clear()
        with in_mid_pass(model, lambda: events.append("first layer")):
            model(noise(2, 4).to(device), layers).sum().backward()
        yield events.index("first layer"), len(events) - 1


@on_gloo
def test_buckets_leave_during_the_pass(rank_pools):
    found = start(rank_pools, 2, "backend").run(lambda: list(buckets_leave_during_the_pass("cpu")))
    assert found == [[(0, 8), (6, 8), (6, 8)]] * 2


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("shared_memory", [True, False])
def test_faults_on_nccl(rank_pools, shared_memory):
    ranks = gpu_ranks(rank_pools, 2, "nccl", shared_memory)
    for wrapper in WRAPPERS:
        ranks.run(survive_faults, wrapper, timeout=2 * AT_ONCE)
    ranks.run(retry_alone, "buckets")
    assert ranks.run(lambda: list(buckets_leave_during_the_pass(cm.device()))) == [[(0, 8), (6, 8), (6, 8)]] * 2


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_step_never_waits_for_the_gpu(rank_pools, wrapper):
    def check():
        model = wrap(nn.Sequential(*mlp(), nn.BatchNorm1d(2)), wrapper)
        wire_dtype = torch.bfloat16 if wrapper == "buckets" else None
        optimizer, batch = cm.auto_optim(torch.optim.AdamW(model.parameters()), wire_dtype), own(noise(6, 4))
        for step in range(10):
            # After the fifth step the GPU is kept busy for about a second, and the host must get ahead of it.
            if step == 5:
                torch.cuda.synchronize()
                torch.cuda._sleep(2_000_000_000)
                began = time.monotonic()
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            torch.cuda.set_sync_debug_mode("default")
            if step == 6:
                assert not torch.cuda.current_stream().query(), time.monotonic() - began
        cm.assert_same(model.state_dict())

    gpu_ranks(rank_pools, 2, "nccl").run(check)


@pytest.mark.cuda
@needs_gpu
def test_torchs_sync_bn_is_checked(rank_pools):
    def check():
        model, batch = cm.auto_model(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), sync_bn=True), own(noise(6, 4))
        assert isinstance(model.module[1], nn.SyncBatchNorm) and dist.get_backend() == "nccl"
        with pytest.raises(cm.MismatchError, match="SyncBatchNorm"):
            cm.all_reduce(1) if cm.get_rank() else model(batch)
        loss = model(batch).square().sum()
        with pytest.raises(cm.MismatchError, match="backward of SyncBatchNorm"):
            cm.all_reduce(1) if cm.get_rank() else loss.backward()
        model(batch).square().sum().backward()
        cm.assert_same([parameter.grad for parameter in model.parameters()])

    gpu_ranks(rank_pools, 2, "nccl").run(check)


@pytest.mark.cuda
@needs_gpu
def test_a_rank_that_is_killed_on_nccl(rank_pools, tmp_path, monkeypatch):
    monkeypatch.setattr("compmodel.runtime.pool._FAILURE_SECONDS", AT_ONCE)
    with pytest.raises(cm.PeerError, match="rank 1"):
        gpu_ranks(rank_pools, 2, "nccl").run(outlive_a_rank, "buckets", "pass", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
