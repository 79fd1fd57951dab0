"""`broadcast_parameters` and `broadcast_optimizer_state`."""

import pytest
import torch
from torch import nn

import compmodel as cm


class Tied(nn.Module):
    def __init__(self, fill, tie=True):
        super().__init__()
        self.embed, self.head, self.norm = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False), nn.BatchNorm1d(3)
        if tie:
            self.head.weight = self.embed.weight
        self.register_buffer("rotary", torch.arange(4.0) + fill, persistent=False)
        self.embed.weight.is_marked = True
        self.note = f"made with {fill}"
        for parameter in self.parameters():
            nn.init.constant_(parameter, fill)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def assert_is(model, fill, dtype=torch.float32):
    assert model.head.weight is model.embed.weight
    assert model.note == f"made with {fill}"
    assert all(isinstance(p, nn.Parameter) and p.requires_grad and (p == fill).all() for p in model.parameters())
    torch.testing.assert_close(model.rotary.cpu(), torch.arange(4, dtype=dtype) + fill)
    assert "rotary" not in model.state_dict()


@pytest.mark.every_backend
def test_a_module_is_overwritten_in_place(pair):
    def check():
        model = Tied(cm.get_rank())
        weight = model.embed.weight
        cm.broadcast_parameters(model, src=1)
        assert model.embed.weight is weight
        assert_is(model, 1)

    pair.run(check)


@pytest.mark.every_backend
@pytest.mark.parametrize("tie", [True, False], ids=["tied", "ties lost"])
def test_a_model_on_the_meta_device_is_materialised(pair, tie):
    def check():
        if cm.get_rank() == 0:
            model = Tied(3).bfloat16()
        else:
            with torch.device("meta"):
                model = Tied(0, tie)
        optimizer = torch.optim.SGD([model.embed.weight])
        cm.broadcast_parameters(model)
        assert_is(model, 3, torch.bfloat16)
        assert optimizer.param_groups[0]["params"][0] is model.embed.weight
        assert model.embed.weight.is_marked

    pair.run(check)


@pytest.mark.every_backend
def test_auto_model_keeps_ties_and_fills_meta_models(pair):
    def check():
        with torch.device("meta" if cm.get_rank() else "cpu"):
            model = Tied(2)
        weight = model.embed.weight
        assert cm.unwrap(cm.auto_model(model)) is model
        assert_is(model, 2)
        assert model.embed.weight is weight and weight.device == cm.device()

    pair.run(check)


def test_a_sparse_buffer(pair):
    def check():
        model = nn.Linear(2, 2)
        model.register_buffer("edges", torch.eye(2).to_sparse() * (1 + cm.get_rank()))
        cm.broadcast_parameters(model, src=1)
        return model.edges.to_dense().tolist()

    assert pair.run(check) == [[[2, 0], [0, 2]]] * 2


def test_the_forms_that_horovod_takes(pair):
    def check():
        for form in (nn.Module.state_dict, nn.Module.named_parameters, nn.Module.parameters):
            model = Tied(cm.get_rank() + 1)
            cm.broadcast_parameters(state := form(model))
            assert all((parameter == 1).all() for parameter in model.parameters())
            assert not isinstance(state, dict) or state["_extra_state"] == "made with 1"

    pair.run(check)


def test_what_cannot_be_copied_is_refused_on_every_rank(pair):
    def check():
        with pytest.raises(ValueError, match="weight is on the meta device on rank 0"):
            cm.broadcast_parameters(nn.Linear(2, 2, device="cpu" if cm.get_rank() else "meta"))
        with pytest.raises(cm.MismatchError, match="bias"):
            cm.broadcast_parameters(nn.Linear(2, 2, bias=bool(cm.get_rank())))
        with pytest.raises(cm.MismatchError, match=r"\(3, 2\)"):
            cm.broadcast_parameters(nn.Linear(2, 2 + cm.get_rank(), False, "meta" if cm.get_rank() else "cpu"))
        with pytest.raises(ValueError, match="Pass the module"):
            cm.broadcast_parameters(nn.Linear(2, 2, device="meta" if cm.get_rank() else "cpu").state_dict())
        with pytest.raises(TypeError, match="not a str"):
            cm.broadcast_parameters("model.pt")
        with pytest.raises(ValueError, match="src=2"):
            cm.broadcast_parameters(nn.Linear(2, 2), src=2)
        with pytest.raises(cm.MismatchError, match="shapes"):
            cm.broadcast_optimizer_state(torch.optim.SGD(nn.Linear(2, 2 + cm.get_rank()).parameters()))
        cm.barrier()

    pair.run(check)


@pytest.mark.every_backend
def test_a_fresh_optimizer_goes_on_as_the_sources_does(pair):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(1, 2)).square().sum().backward()
        optimizer.step()

    def check():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}])
        if cm.get_rank() == 1:
            optimizer.param_groups[1].update(lr=0.25, betas=(0.5, 0.75), name="biases")
            step(model, optimizer)
        cm.broadcast_parameters(model, src=1)
        cm.broadcast_optimizer_state(optimizer, src=1)
        step(model, optimizer)
        cm.assert_same((model.state_dict(), optimizer.state_dict()))
        return optimizer.state[model.bias]["step"].item(), optimizer.param_groups[1]["betas"]

    assert pair.run(check) == [(2, (0.5, 0.75))] * 2
