"""A frozen base of quantized tensor subclasses, with an adapter that learns."""

import pytest
import torch
from torch import nn
from training.helpers import assert_same_gradients, noise, own, seeded

import compmodel as cm


def quantized(weight, kind):
    class Wrapped(torch.Tensor):
        """As torchao's: it claims a floating dtype, and has no memory of its own."""

        def __new__(cls, levels, scale):
            tensor = torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=scale.dtype, device=levels.device)
            tensor.levels, tensor.scale = levels, scale
            return tensor

        @classmethod
        def __torch_dispatch__(cls, function, types, args, kwargs=None):
            if function is torch.ops.aten.detach.default:
                return cls(args[0].levels, args[0].scale)
            raise NotImplementedError(function)

    class Traceable(Wrapped):
        def __tensor_flatten__(self):
            return ["levels", "scale"], None

        @staticmethod
        def __tensor_unflatten__(inner, context, size, stride):
            return Traceable(inner["levels"], inner["scale"])

    class Tagged(nn.Parameter):
        """As bitsandbytes': plain int8, with its scale as an attribute."""

        levels = property(lambda self: self.data)

    scale = weight.abs().amax(1, keepdim=True) / 127
    levels = (weight / scale).to(torch.int8)
    if kind == "tagged":
        parameter = Tagged(levels, requires_grad=False)
        parameter.scale = scale
        return parameter
    return nn.Parameter({"wrapped": Wrapped, "traceable": Traceable}[kind](levels, scale), requires_grad=False)


class Adapted(nn.Module):
    def __init__(self, kind, seed):
        super().__init__()
        self.base, self.adapter = quantized(noise(3, 4, seed=seed), kind), seeded(nn.Linear(4, 3), seed)

    def forward(self, x):
        return (x @ (self.base.levels * self.base.scale).T + self.adapter(x)).square().mean()


@pytest.mark.parametrize("kind", ["wrapped", "traceable", "tagged"])
def test_every_rank_gets_rank_0s_base_and_trains_the_adapter(two, kind):
    def check():
        alone, model = Adapted(kind, 0), cm.auto_model(Adapted(kind, cm.get_rank()))
        optimizer = cm.auto_optim(torch.optim.SGD(model.parameters(), lr=0))
        for _ in range(3):
            alone(noise(4, 4)).backward()
            model(own(noise(4, 4))).backward()
            optimizer.step()
        assert_same_gradients(model, alone)

    two.run(check)
