"""Puts the results of a collective into the autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

Backward = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
"""From the gradients of the outputs, those of the inputs. It is a collective."""


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backward: Backward, outputs: list[torch.Tensor], _: torch.Tensor, *inputs: torch.Tensor
    ) -> Any:
        ctx.collective, ctx.devices = backward, [tensor.device for tensor in inputs]
        return tuple(output.detach() for output in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, None, None, *map(torch.Tensor.to, ctx.collective(list(gradients)), ctx.devices)


def link(inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor], backward: Backward) -> Sequence[torch.Tensor]:
    """`outputs`, as one function of `inputs`, so that using any of them runs `backward` exactly once."""
    # A rank that gave nothing differentiable must still take part in the backward pass of those that did.
    anchor = torch.zeros((), device="cpu", requires_grad=True)
    linked: Sequence[torch.Tensor] = _Collective.apply(backward, outputs, anchor, *inputs)
    return linked
