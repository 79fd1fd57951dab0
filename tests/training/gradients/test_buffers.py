"""Buffers are as under DDP for a program that reads or reduces them, and a saved model has one set."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training.helpers import assert_same_state, noise, on_gloo, own, seeded, start

import compmodel as cm
from compmodel.runtime.session import joined


class Router(nn.Module):
    """Counts the tokens of each expert, and keeps the greatest input. Rank `r` uses expert `r`."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = seeded(nn.Linear(4, 3)), nn.BatchNorm1d(3)
        self.counts, self.peak = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.zeros(()))
        self.table = nn.Buffer(torch.zeros(20_000, dtype=torch.float64))

    def forward(self, x):
        self.counts[cm.get_rank()] += len(x)
        self.peak.copy_(torch.maximum(self.peak, x.max()))
        self.table += 1 + cm.get_rank()
        return (self.norm(self.layer(x)) * self.peak).tanh().square().sum()


def normed():
    return seeded(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))


@pytest.mark.every_backend
def test_a_count_can_be_summed_after_the_backward_pass(two):
    def check():
        model, found = cm.auto_model(Router()), []
        for _ in range(2):
            model(noise(3, 4).to(cm.device())).backward()
            found.append(cm.all_reduce(cm.unwrap(model).counts).tolist())
        return found

    assert two.run(check) == [[[3, 3], [9, 3]]] * 2


def reduce_all(module):
    dist.all_reduce(module.counts)
    dist.all_reduce(module.peak, dist.ReduceOp.MAX)  # It leaves rank 1's as it is.
    dist.all_reduce(module.table)


def replace(module):
    module.counts = cm.all_reduce(module.counts)


USES = {
    "nothing": lambda module: None,
    "torch's reductions": reduce_all,
    "in place": lambda module: cm.all_reduce([module.peak, module.norm.running_var], "max", inplace=True),
    "through data": lambda module: (module.counts.data.fill_(7), module.table.data.zero_()),
    "replaced": replace,
}


@on_gloo
@pytest.mark.parametrize("route", ["shm", "without-ddp"])
def test_whatever_is_done_with_them_they_read_as_under_ddp(rank_pools, route):
    def history(model, use, is_after_step):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
        for step in range(3):
            optimizer.zero_grad()
            model(noise(3, 4, seed=step) + 5 * cm.get_rank() + step).backward()
            seen.append([buffer.clone() for buffer in model.buffers()])
            for is_now in (not is_after_step, is_after_step):
                use(cm.unwrap(model)) if is_now else optimizer.step()
        return seen

    def check():
        if not dist.is_initialized():
            type(model := joined().model).__base__.start_process_group(model)
        for use in USES.values():
            for is_after_step in (False, True):
                ours, theirs = cm.auto_model(Router()), DistributedDataParallel(Router())
                torch.testing.assert_close(history(ours, use, is_after_step), history(theirs, use, is_after_step))
                cm.assert_same(ours.state_dict())

    start(rank_pools, 2, route).run(check)


@pytest.mark.every_backend
@pytest.mark.parametrize("evaluates", [False, True])
def test_a_saved_model_has_rank_0s_and_one_rank_may_evaluate_alone(two, evaluates):
    def check():
        alone, model, x = normed().to(cm.device()), cm.auto_model(normed()), noise(6, 4).to(cm.device())
        for module, batch in ((alone, x[:3]), (model, own(x))):
            (module(batch).sum() + module(batch * 2).sum()).backward()
        if evaluates and cm.get_rank() == 1:
            torch.testing.assert_close(model.eval()(x).cpu(), alone.eval()(x).cpu())
        assert_same_state(model, alone.cpu())

    two.run(check)


def test_a_copy_needs_no_compmodel_and_sharing_can_be_turned_off(two):
    def check():
        model, file = cm.auto_model(normed()), io.BytesIO()
        model(own(noise(6, 4))).sum().backward()
        pickle.dump(cm.unwrap(model), file)
        assert not any("compmodel" in str(argument) for _, argument, _ in pickletools.genops(file.getvalue()))
        other = copy.deepcopy(cm.unwrap(model))
        assert other(own(noise(6, 4))).shape == (3, 3) and len(other.state_dict()) == 7

        model = cm.auto_model(normed(), broadcast_buffers=False)
        model(own(noise(6, 4))).sum().backward()
        assert not torch.equal(*cm.all_gather(cm.unwrap(model).state_dict()["1.running_mean"]))

    two.run(check)
