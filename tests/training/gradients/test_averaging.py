"""Many ranks train to the numbers of one process: through DDP, and through the averaging that other backends get."""

import contextlib
import copy
import gc
import io
import weakref

import pytest
import torch
from support import BACKEND
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from training.helpers import (
    ROUTES,
    Branches,
    assert_same_gradients,
    assert_same_state,
    calls_made,
    gradients,
    mlp,
    noise,
    on_gloo,
    own,
    restart_without_ddp,
    seeded,
    start,
)

import compmodel as cm


@pytest.mark.every_backend
def test_training_with_clipping_and_uneven_batches_matches_one_process(two):
    def train(model, loader, device):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        optimizer = cm.auto_optim(optimizer) if isinstance(loader, cm.Loader) else optimizer
        for x in loader:
            optimizer.zero_grad()
            (model(x.to(device)).square().mean() * getattr(loader, "loss_weight", 1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return model

    def check():
        data = noise(13, 4)
        order = torch.randperm(13, generator=torch.Generator().manual_seed(7))
        alone = train(mlp(), data[order].split(5), "cpu")
        loader = cm.auto_dataloader(data, 5, shuffle=True, seed=7)
        assert_same_state(train(cm.auto_model(mlp(seed=cm.get_rank())), loader, cm.device()), alone)

    two.run(check)


@pytest.mark.every_backend
def test_ranks_may_leave_different_parameters_unused(two):
    def check():
        alone, model, x = seeded(Branches()), cm.auto_model(seeded(Branches())), noise(4, 4)
        for heads in ([0, 1], [2, 2], [1, 0]):
            for module in (alone, model):
                module.zero_grad()
            (sum(alone(part, head) for part, head in zip(x.chunk(2), heads, strict=True)) / 2).backward()
            model(own(x), heads[cm.get_rank()]).backward()
            assert_same_gradients(model, alone)

    two.run(check)


@pytest.mark.every_backend
def test_sync_bn_has_the_statistics_and_gradients_of_one_process(two):
    def make():
        return seeded(nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3, momentum=None)))

    def check():
        alone, model = make(), cm.auto_model(make(), sync_bn=True)
        for step in range(2):
            x, target = noise(5, 2, 4, seed=step) + 3, noise(5, 3, 4, seed=9)
            (alone(x) * target).sum().backward()
            (2 * (model(own(x)) * own(target)).sum()).backward()
        assert_same_gradients(model, alone, rtol=1e-3, atol=1e-3)
        assert_same_state(model, alone)
        torch.testing.assert_close(model.eval()(x.to(cm.device())).cpu(), alone.eval()(x), rtol=1e-3, atol=1e-3)

    two.run(check)


@pytest.mark.parametrize("route", ROUTES)
def test_accumulation_communicates_only_in_the_last_pass(rank_pools, route):
    def check():
        alone, model = seeded(Branches()), cm.auto_model(seeded(Branches()))
        cm.auto_optim(torch.optim.SGD(model.parameters()))
        before = calls_made()
        for head, context in enumerate([cm.no_sync(model), cm.no_sync(model), contextlib.nullcontext()]):
            assert calls_made() == before
            alone(noise(6, 4, seed=head), head).backward()
            with context:
                model(own(noise(6, 4, seed=head)), head).backward()
        assert_same_gradients(model, alone)
        assert calls_made() - before <= 2  # Which parameters were used, and their gradients.

    start(rank_pools, 3, route).run(check)


def test_accumulation_without_no_sync_and_two_passes_through_one_graph(two):
    def check():
        alone, model, x = mlp(), cm.auto_model(mlp()), noise(4, 4)
        for module, batch in ((alone, x), (model, own(x))):
            output = module(batch)
            output.mean().backward(retain_graph=True)
            output.square().mean().backward()
            module(batch).abs().mean().backward()
            cm.unwrap(module)[0](batch).mean().backward()
        assert_same_gradients(model, alone)

    two.run(check)


@pytest.mark.parametrize("route", ROUTES)
def test_contrastive_loss_over_all_gather_cat(rank_pools, route):
    def loss(features):
        return nn.functional.cross_entropy(features @ features.T, torch.arange(7, device=features.device).flip(0))

    def check():
        alone, model, x = mlp(), cm.auto_model(mlp()), noise(7, 4)
        loss(alone(x)).backward()
        loss(cm.all_gather_cat(model(own(x)))).backward()
        assert_same_gradients(model, alone)

    start(rank_pools, 3, route).run(check)


@pytest.mark.skipif(BACKEND == "xla", reason="torch's checkpoint does not take XLA tensors")
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_is_averaged_once(two, use_reentrant):
    class Checkpointed(Branches):
        def forward(self, x):
            hidden = checkpoint(self.heads[0], self.trunk(x), use_reentrant=use_reentrant)
            return checkpoint(self.heads[1], hidden.expand(-1, 4), use_reentrant=use_reentrant).square().mean()

    def check():
        alone, model, x = seeded(Checkpointed()), cm.auto_model(seeded(Checkpointed())), noise(4, 4)
        for _ in range(3):
            before = calls_made()
            alone(x).backward()
            model(own(x)).backward()
            assert_same_gradients(model, alone)
            assert calls_made() - before <= 2

    two.run(check)


def test_auto_optim_alone_averages_and_follows_new_groups(two):
    def check():
        alone, model, x = mlp(), mlp(seed=cm.get_rank()).to(cm.device()), noise(4, 4)
        optimizer = torch.optim.SGD(model[0].parameters())
        assert cm.auto_optim(optimizer) is optimizer
        optimizer.add_param_group({"params": model[2].parameters()})
        if cm.get_rank() == 0:
            with cm.no_sync(model):
                model(own(x)).sum().backward()
            model.zero_grad()
        alone(x).square().mean().backward()
        model(own(x)).square().mean().backward()
        assert_same_gradients(model, alone)
        assert len(copy.deepcopy(optimizer).param_groups) == 2

    two.run(check)


def test_a_parameter_beside_the_model_is_averaged(two):
    def check():
        model, scale = cm.auto_model(mlp()), nn.Parameter(torch.tensor(2.0 + cm.get_rank(), device=cm.device()))
        cm.auto_optim(torch.optim.SGD([*model.parameters(), scale]))
        (model(own(noise(4, 4))) * scale).mean().backward()
        assert scale.item() == 2
        torch.testing.assert_close(scale.grad.cpu(), mlp()(noise(4, 4)).mean().detach())

    two.run(check)


def test_freezing_and_thawing_after_auto_model(two):
    def check():
        alone, inner, x = mlp(), mlp(), noise(4, 4)
        inner[0].requires_grad_(False)
        model = cm.auto_model(inner)
        for frozen in (0, 2, None):
            for module in (alone, inner):
                module.zero_grad()
                module.requires_grad_(True)
                if frozen is not None:
                    module[frozen].weight.requires_grad_(False)
            alone(x).square().mean().backward()
            model(own(x)).square().mean().backward()
            assert_same_gradients(model, alone)

    two.run(check)


def test_a_parameter_put_in_after_auto_model_is_never_silently_left_out(two):
    def check():
        model, batch = cm.auto_model(mlp()), own(noise(4, 4))
        model(batch).sum().backward()
        cm.unwrap(model)[2].weight = nn.Parameter(noise(2, 6))
        with pytest.raises(cm.UsageError, match=r"2\.weight was put into the model after cm\.auto_model"):
            model(batch).sum().backward()
        cm.auto_optim(torch.optim.SGD(model.parameters())).zero_grad()
        model(batch).sum().backward()
        cm.assert_same(gradients(model))
        with pytest.raises(ValueError, match="weight belongs to a lazy module"):
            cm.auto_model(nn.LazyLinear(2))

    two.run(check)


@on_gloo
def test_a_wrapped_model_whose_parameters_were_all_replaced_says_so_before_its_backward_pass(rank_pools):
    def check():
        model = cm.auto_model(mlp())
        cm.unwrap(model).load_state_dict(mlp().state_dict(), assign=True)
        with pytest.raises(cm.UsageError, match=r"0\.weight was put into the model after"):
            model(own(noise(4, 4)))
        model = cm.auto_model(cm.unwrap(model))
        model(own(noise(4, 4))).sum().backward()
        cm.assert_same(gradients(model))

    start(rank_pools, 2, "shm").run(check)


def test_parameters_that_ddp_is_told_to_ignore_stay_each_ranks_own(two):
    def check():
        model, rank = mlp(seed=cm.get_rank()), cm.get_rank()
        model._ddp_params_and_buffers_to_ignore = ["0.weight"]
        model = cm.auto_model(model)
        cm.auto_optim(torch.optim.SGD(model.parameters()))
        model(own(noise(4, 4))).sum().backward()
        expert = cm.unwrap(model)[0].weight
        assert torch.equal(expert, mlp(seed=rank)[0].weight)
        assert not torch.equal(*cm.all_gather(expert.grad))

    two.run(check)


def test_two_models_in_one_pass_and_in_turns(two):
    def make():
        return mlp(), seeded(nn.Linear(2, 1), 1)

    def check():
        alone, together, x = make(), [cm.auto_model(model) for model in make()], noise(4, 4)
        for _ in range(2):
            for (generator, critic), batch in ((alone, x), (together, own(x))):
                critic(generator(batch).detach()).square().mean().backward()
                critic(generator(batch)).mean().backward()
            for model, reference in zip(together, alone, strict=True):
                assert_same_gradients(model, reference)

    two.run(check)


@pytest.mark.skipif(BACKEND == "xla", reason="XLA has no sparse tensors")
def test_sparse_gradients_stay_sparse(two):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.bias = nn.Embedding(5, 2, sparse=True), nn.Parameter(torch.zeros(2))

        def forward(self, rows):
            return (self.bias + (self.table(torch.tensor(rows)) if rows else 0)).square().sum()

    def check():
        alone, model = seeded(Lookup()), cm.auto_model(seeded(Lookup()))
        for rows in ([[0, 1, 1], [1, 4]], [[3], []]):
            for module in (alone, model):
                module.zero_grad()
            (sum(map(alone, rows)) / 2).backward()
            model(rows[cm.get_rank()]).backward()
            assert cm.unwrap(model).table.weight.grad.is_sparse
            assert_same_gradients(model, alone)

    two.run(check)


@pytest.mark.every_backend
@pytest.mark.parametrize("wire_dtype", [torch.bfloat16, "float16"])
def test_wire_dtype_rounds_the_gradients_and_nothing_else(two, wire_dtype):
    def check():
        alone, model, x = mlp(), mlp(), noise(4, 4)
        if wire_dtype == "float16":  # The two calls may come in either order.
            model = cm.auto_model(model)
        cm.auto_optim(torch.optim.SGD(model.parameters()), wire_dtype=wire_dtype)
        if wire_dtype != "float16":
            model = cm.auto_model(model)
        alone(x).square().mean().backward()
        model(own(x)).square().mean().backward()
        assert_same_gradients(model, alone, rtol=0.02, atol=0.02)
        narrow = torch.float16 if wire_dtype == "float16" else wire_dtype
        assert all(g.dtype == torch.float32 and torch.equal(g, g.to(narrow).float()) for g in gradients(model))

    two.run(check)


@pytest.mark.skipif(BACKEND == "xla", reason="torch-xla has a scaler of its own")
def test_an_overflow_on_one_rank_skips_the_step_on_all(two):
    def check():
        model, scaler = cm.auto_model(mlp()), torch.amp.GradScaler("cpu", init_scale=8.0)
        optimizer = cm.auto_optim(torch.optim.SGD(model.parameters(), lr=1))
        scaler.scale(model(own(noise(4, 4))).sum() * (torch.inf if cm.get_rank() else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_same_state(model, mlp())
        return scaler.get_scale()

    assert two.run(check) == [4, 4]


def test_a_pass_that_raises_does_not_stop_later_ones_from_being_averaged(rank_pools):
    def fail(gradient):
        raise OverflowError

    def check():
        alone, model, x = mlp(), cm.auto_model(mlp()), noise(4, 4)
        hidden = model[0](own(x))
        hidden.register_hook(fail)
        with pytest.raises(OverflowError):
            model[2](hidden).sum().backward()
        model.zero_grad()
        alone(x).mean().backward()
        model(own(x)).mean().backward()
        assert_same_gradients(model, alone)

    start(rank_pools, 2, ROUTES[-1]).run(check)


def test_a_model_can_be_copied_saved_and_freed(two):
    def check():
        model = cm.auto_model(mlp())
        optimizer = cm.auto_optim(torch.optim.SGD(model.parameters()))
        model(own(noise(4, 4))).sum().backward()
        torch.save(cm.unwrap(model), io.BytesIO())
        if cm.get_rank() == 0:
            copy.deepcopy(cm.unwrap(model))(own(noise(4, 4))).sum().backward()
        weight = weakref.ref(next(model.parameters()))
        del model, optimizer
        gc.collect()
        assert weight() is None
        cm.barrier()

    two.run(check)


@on_gloo
def test_the_wrapper_is_a_ddp_and_takes_its_options_and_hooks(rank_pools):
    def check():
        x, seen = noise(4, 4), []

        def hook(state, bucket):
            seen.append(bucket.index())
            return default_hooks.allreduce_hook(state, bucket)

        for options in (
            {"find_unused_parameters": True},
            {"static_graph": True},
            {"gradient_as_bucket_view": True},
            {},
        ):
            alone, model = seeded(Branches()), cm.auto_model(seeded(Branches()), bucket_cap_mb=1e-5, **options)
            assert isinstance(model, DistributedDataParallel) and model.static_graph == ("static_graph" in options)
            if not options:
                model.register_comm_hook(None, hook)
            for _ in range(3):
                alone.zero_grad()
                model.zero_grad()
                alone(x, 1).backward()
                model(own(x), 1).backward()
                assert_same_gradients(model, alone)
        assert max(seen) > 0

    start(rank_pools, 2, "shm").run(check)


@on_gloo
def test_ddps_join_and_torch_compile_still_work(rank_pools):
    def check():
        model = cm.auto_model(mlp())
        optimizer = cm.auto_optim(torch.optim.SGD(model.parameters(), lr=0.1))
        with model.join():
            for _ in range(2 + cm.get_rank()):
                optimizer.zero_grad()
                model(own(noise(4, 4))).sum().backward()
                optimizer.step()
        cm.assert_same(model.state_dict())

        alone, inner = seeded(Branches()), seeded(Branches())
        compiled = torch.compile(cm.auto_model(inner), backend="eager")
        assert cm.unwrap(compiled) is inner
        for _ in range(2):
            alone(noise(4, 4), 0).backward()
            compiled(own(noise(4, 4)), 0).backward()
        assert_same_gradients(inner, alone)

    start(rank_pools, 2, "shm").run(check)


@on_gloo
def test_auto_optim_leaves_the_programs_own_ddp_alone(rank_pools):
    def check():
        alone, model = mlp(), DistributedDataParallel(mlp())
        cm.auto_optim(torch.optim.SGD(model.parameters()))
        before = calls_made()
        alone(noise(4, 4)).mean().backward()
        model(own(noise(4, 4))).mean().backward()
        assert_same_gradients(model, alone)
        assert calls_made() == before

    start(rank_pools, 2, "shm").run(check)


@on_gloo
@pytest.mark.parametrize("route", ["shm", "backend"])
def test_what_ddp_would_silently_mix_up_is_right_or_an_error(rank_pools, route):
    class Optional(nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.sometimes = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x, is_deep=True):
            return self.sometimes(self.always(x)) if is_deep else self.always(x)

    def check():
        with pytest.raises(cm.MismatchError, match="requires_grad"):
            cm.auto_model(nn.Sequential(nn.Linear(2, 2).requires_grad_(cm.get_rank() == 0), nn.Linear(2, 2)))

        x, alone = noise(4, 4), [seeded(Optional(), seed) for seed in (0, 1)]
        (sum(alone[1](alone[0](part), rank == 0).mean() for rank, part in enumerate(x.chunk(2))) / 2).backward()
        for options in ({"find_unused_parameters": True}, {}):
            first, second = (cm.auto_model(seeded(Optional(), seed), **options) for seed in (0, 1))
            second(first(own(x)), cm.get_rank() == 0).mean().backward()
            assert_same_gradients(first, alone[0])
            assert_same_gradients(second, alone[1])

    start(rank_pools, 2, route).run(check)


@on_gloo
def test_a_model_outlives_its_job(rank_pools):
    def check():
        alone, model, x = mlp(), cm.auto_model(mlp()), noise(4, 4)
        cm.finalize()
        model(x).mean().backward()
        alone(x).mean().backward()
        assert_same_gradients(model, alone)
        restart_without_ddp()
        with pytest.raises(cm.UsageError, match=r"Call cm\.auto_model again"):
            model(own(x)).mean().backward()
        model = cm.auto_model(model)
        model.zero_grad()
        model(own(x)).mean().backward()
        assert_same_gradients(model, alone)

    start(rank_pools, 2, "without-ddp").run(check)


def test_bad_arguments(two):
    class Fused(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    def check():
        with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, not a dict"):
            cm.auto_model({})
        with pytest.raises(TypeError, match="find_unused= is not an option of DDP"):
            cm.auto_model(mlp(), find_unused=True)
        with pytest.raises(cm.MismatchError, match="weight"):
            cm.auto_model(nn.Linear(2, 2 + cm.get_rank(), bias=False))
        with pytest.raises(ValueError, match="forward of its own"):
            cm.auto_model(Fused(2), sync_bn=True)
        with pytest.raises(TypeError, match=r"expected a torch\.optim\.Optimizer"):
            cm.auto_optim(mlp())
        with pytest.raises(ValueError, match="not a floating dtype"):
            cm.auto_optim(torch.optim.SGD(mlp().parameters()), wire_dtype=torch.int8)

    two.run(check)


def test_one_process_needs_no_set_up():
    inner = mlp()
    model = cm.auto_model(inner, sync_bn=True, find_unused_parameters=True)
    cm.auto_optim(torch.optim.SGD(model.parameters()), wire_dtype="bfloat16")
    with cm.no_sync(model):
        model(noise(4, 4).to(cm.device())).mean().backward()
    alone = mlp()
    alone(noise(4, 4)).mean().backward()
    assert cm.unwrap(model) is model is inner
    assert_same_gradients(model, alone)
