"""What would let the ranks' parameters drift apart is refused, with the parameter's name."""

import copy
import gc

import pytest
import torch
from support import BACKEND, gpu_ranks, needs_gpu
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from training.helpers import ROUTES, assert_same_gradients, calls_made, mlp, noise, on_gloo, own, start

import compmodel as cm


def prepared():
    """The optimizer has not been through `auto_optim`, which a program need not call."""
    model = cm.auto_model(mlp())
    return model, torch.optim.SGD(model.parameters(), lr=0.1), lambda: model(own(noise(4, 4))).square().mean()


def assign(model, loss):
    for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss(), model.parameters()), strict=True):
        parameter.grad = gradient


def only_accumulate(model, loss):
    with cm.no_sync(model):
        loss().backward()


def accumulate_after_the_average(model, loss):
    loss().backward()
    only_accumulate(model, loss)


def permute(model, loss):
    loss().backward()
    weight = next(model.parameters())
    weight.grad = weight.grad.roll(cm.get_rank(), 0)


def drop(model, loss):
    loss().backward()
    weight = next(model.parameters())
    weight.grad = None if cm.get_rank() else weight.grad.clone()
    cm.unwrap(model)[0].bias.grad = cm.unwrap(model)[0].bias.grad.clone()


def add_in_place(model, loss):
    loss().backward()
    next(model.parameters()).grad.add_(cm.get_rank())


def refuse(spoilers):
    model, optimizer, loss = prepared()
    for spoil in spoilers:
        for with_closure in (False, True):
            optimizer.zero_grad()
            with pytest.raises(
                cm.MismatchError, match=r"gradient of 0\.weight differs on rank 1.*all_reduce"
            ) as caught:
                if with_closure:
                    optimizer.step(lambda spoil=spoil: spoil(model, loss))
                else:
                    spoil(model, loss)
                    optimizer.step()
            assert caught.value.ranks == (1,)
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            cm.assert_same(model.state_dict())


UNAVERAGED = [assign, only_accumulate, accumulate_after_the_average, permute, drop]


@pytest.mark.every_backend
def test_a_gradient_that_was_not_averaged_never_reaches_the_parameters(two):
    two.run(refuse, UNAVERAGED + [add_in_place] * (BACKEND != "xla"))


def test_a_gradient_that_one_rank_alone_sets(two):
    def check():
        model, optimizer, loss = prepared()
        with pytest.raises(cm.MismatchError, match="optimizer.step" if cm.get_rank() else r"gradient of 0\.weight"):
            if cm.get_rank() == 0:
                assign(model, loss)
            optimizer.step()
            cm.barrier()
        cm.assert_same(model.state_dict())

    two.run(check)


def test_the_usual_step_does_not_communicate_and_rounding_is_no_error(pair):
    def check():
        model, optimizer, loss = prepared()
        for _ in range(5):
            loss().backward()
            before = calls_made()
            optimizer.step()
            assert calls_made() == before
        for _ in range(5):
            loss().backward()
            next(model.parameters()).grad.mul_(1 + 2e-7 * cm.get_rank())
            optimizer.step()

    pair.run(check)


@on_gloo
def test_a_program_may_reduce_with_torch_or_step_its_own_share_of_the_parameters(pair):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def check():
        model, optimizer, loss = prepared()
        only_accumulate(model, loss)
        for parameter in model.parameters():
            torch.distributed.all_reduce(parameter.grad)
        optimizer.step()
        sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        for _ in range(5):
            loss().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            sharded.step()
        cm.assert_same(model.state_dict())

    pair.run(check)


def drift(cause, dtype=torch.float32, hook=None, at=40):
    """Returns how many steps after the cause it is found."""
    model = cm.auto_model(mlp().to(dtype))
    if hook:
        model.register_comm_hook(None, hook)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), own(noise(4, 4)).to(dtype)
    with pytest.raises(cm.MismatchError, match=r"0\.weight differs on rank 1.*(broadcast_parameters|all_reduce)"):
        for step in range(at + 300):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            if step == at and cm.get_rank() == 1:
                if cause == "a step left out":
                    continue
                CAUSES[cause](optimizer, next(model.parameters()))
            optimizer.step()
    cm.broadcast_parameters(model)
    cm.broadcast_optimizer_state(optimizer)
    for _ in range(10):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return step - at


CAUSES = {
    "a step left out": None,
    "another learning rate": lambda optimizer, weight: optimizer.param_groups[0].update(lr=0.02),
    "a gradient left out": lambda optimizer, weight: setattr(weight, "grad", None),
    "a changed gradient": lambda optimizer, weight: weight.grad.mul_(2),
    "a write that autograd cannot see": lambda optimizer, weight: weight.grad.data.add_(1),
}
*SEEN, CHANGED, UNSEEN = CAUSES


@pytest.mark.every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cause_that_can_be_seen_is_an_error_in_the_next_step(pair, dtype):
    assert pair.run(lambda: [drift(cause, dtype, at=11) for cause in SEEN]) == [[1] * len(SEEN)] * 2


@on_gloo
def test_the_same_under_a_hook_that_only_compresses(rank_pools):
    def check():
        return [drift(cause, hook=default_hooks.fp16_compress_hook, at=11) for cause in (*SEEN, CHANGED)]

    assert start(rank_pools, 2, "shm").run(check) == [[1] * 4] * 2


def test_any_other_cause_is_found_when_its_parameter_has_had_its_turn(pair):
    assert max(pair.run(drift, UNSEEN)) <= 5


def test_a_plateau_scheduler_that_is_fed_each_ranks_own_loss(pair):
    def check():
        _, optimizer, loss = prepared()
        scheduler, rates = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.999, patience=20), []
        with pytest.raises(cm.MismatchError, match="same settings"):
            for step in range(100):
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
                rates.append(optimizer.param_groups[0]["lr"])
                scheduler.step(1 if cm.get_rank() else 1 / (1 + step))
        return rates[-2:]

    assert pair.run(check) == [[0.1, 0.1], [0.1, 0.1 * 0.999]]


@pytest.mark.every_backend
def test_weights_that_a_hook_updates_with_no_optimizer(pair):
    def update(parameter):
        parameter.data.sub_(0.1 * parameter.grad)
        parameter.grad = None

    def check():
        model, _, loss = prepared()
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        loss().backward()
        with pytest.raises(cm.MismatchError, match=r"in backward\(\).*0\.weight differs on rank 1"):
            loss().backward()

    pair.run(check)


@pytest.mark.cuda
@needs_gpu
def test_drift_on_nccl(rank_pools):
    gpu_ranks(rank_pools, 2, "nccl").run(refuse, UNAVERAGED)
    for cause in (*SEEN, UNSEEN):
        gpu_ranks(rank_pools, 2, "nccl").run(drift, cause)


def test_a_gradient_that_one_rank_alone_changes_in_place(pair):
    def check():
        model, optimizer, loss = prepared()
        with pytest.raises(cm.MismatchError, match="optimizer.step"):
            for _ in range(2):
                loss().backward()
                if cm.get_rank():
                    next(model.parameters()).grad.mul_(2)
                optimizer.step()
        cm.broadcast_parameters(model)

    pair.run(check)


def test_a_model_whose_parameters_were_all_replaced(rank_pools):
    def check():
        model = cm.auto_model(mlp())
        model.load_state_dict(mlp().state_dict(), assign=True)
        gc.collect()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(own(noise(4, 4))).sum().backward()
        for _ in range(2):
            with pytest.raises(cm.UsageError, match=r"0\.weight was put into the model after cm\.auto_model"):
                optimizer.step()

    start(rank_pools, 2, ROUTES[-1]).run(check)


def test_an_embedding_that_rescales_its_rows(pair):
    def check():
        with pytest.raises(ValueError, match=r"0\.weight has max_norm=1.*renorm_"):
            cm.auto_model(nn.Sequential(nn.Embedding(4, 3, max_norm=1)))
        cm.auto_model(nn.EmbeddingBag(4, 3, max_norm=1).requires_grad_(False))

        table = nn.Parameter(3 * noise(4, 3).to(cm.device()))
        optimizer = cm.auto_optim(torch.optim.SGD([table], lr=0.1))
        with pytest.raises(cm.MismatchError, match=r"param_groups\[0\]\['params'\]\[0\] differs on rank 1"):
            for _ in range(2):
                nn.functional.embedding(torch.tensor([cm.get_rank()]), table, max_norm=1).sum().backward()
                optimizer.step()

    pair.run(check)


def test_an_optimizer_of_other_parameters_is_left_alone(pair):
    def check():
        model, _, _ = prepared()
        local = copy.deepcopy(cm.unwrap(model))
        if cm.get_rank() == 0:
            local(own(noise(4, 4))).sum().backward()
            torch.optim.SGD(local.parameters(), lr=0.1).step()
        cm.barrier()

    pair.run(check)


@on_gloo
def test_a_discarded_ddp_of_the_programs_own_does_not_stop_the_averaging(pair):
    def check():
        alone, model = mlp(), mlp()
        cycle = [DistributedDataParallel(model)]
        cycle.append(cycle)
        del cycle
        cm.auto_optim(torch.optim.SGD(model.parameters()))
        alone(noise(4, 4)).mean().backward()
        model(own(noise(4, 4))).mean().backward()
        assert_same_gradients(model, alone)

    pair.run(check)
