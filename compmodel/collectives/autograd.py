"""Puts the results of a collective into the autograd graph.

A collective is a linear map. Its backward pass is the transposed map, whose own backward pass is the first again, so
derivatives of every order come from the two.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Tensors = Sequence[torch.Tensor]


class LinearMap(NamedTuple):
    """A collective on lists of tensors, and its transpose. Each takes the tag for its call too."""

    apply: Callable[[Tensors, str], Tensors]
    transpose: Callable[[Tensors, str], Tensors]
    name: str


class _Collective(torch.autograd.Function):
    """Beside its tensors it takes an anchor and gives a token, both zero.

    Those chain the nodes of successive passes, so that every rank runs the same collectives in each, even one whose
    own gradients are constants.
    """

    @staticmethod
    def forward(ctx: Any, linear: LinearMap, outputs: Tensors, anchor: torch.Tensor, *inputs: torch.Tensor) -> Any:
        ctx.linear, ctx.devices, ctx.is_first = linear, [tensor.device for tensor in inputs], anchor.is_leaf
        ctx.save_for_backward(token := torch.zeros((), device="cpu"))
        return token, *(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, of_token: torch.Tensor, *gradients: torch.Tensor) -> Any:
        transposed = LinearMap(ctx.linear.transpose, ctx.linear.apply, f"backward of {ctx.linear.name}")
        with torch.no_grad():
            results = transposed.apply([gradient.detach() for gradient in gradients], transposed.name)
            results = list(map(torch.Tensor.to, results, ctx.devices))
        of_anchor = None
        if torch.is_grad_enabled():
            of_anchor, *results = _Collective.apply(transposed, results, ctx.saved_tensors[0] + of_token, *gradients)
        return None, None, None if ctx.is_first else of_anchor, *results


def link(inputs: Tensors, outputs: Tensors, linear: LinearMap) -> list[torch.Tensor]:
    """`outputs`, as one function of `inputs`, so that using any of them runs the transpose exactly once."""
    # A rank that gave nothing differentiable must still take part in the backward pass of those that did.
    anchor = torch.zeros((), device="cpu", requires_grad=True)
    return list(_Collective.apply(linear, outputs, anchor, *inputs)[1:])
