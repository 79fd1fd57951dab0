"""The means of gradients over the ranks, which may have used different parameters."""

from collections.abc import Sequence

import torch

from compmodel.api import all_reduce
from compmodel.collectives.group import Group
from compmodel.training.gradients.autograd import zero_gradient

# How a rank used a parameter. The greatest over the ranks counts.
UNUSED, SPARSE, DENSE = range(3)


def usage_of(parameter: torch.Tensor) -> int:
    """How this rank has used a parameter."""
    return UNUSED if parameter.grad is None else SPARSE if parameter.grad.is_sparse else DENSE


def average_gradients(used: Sequence[tuple[torch.Tensor, int]], group: Group, wire_dtype: torch.dtype | None) -> None:
    """Average the gradients of parameters, each given with its usage over all ranks. A missing one counts as zero."""
    gradients = []
    for parameter, usage in used:
        own = zero_gradient(parameter, usage == SPARSE) if parameter.grad is None else parameter.grad
        gradients.append(own.to_dense() if own.is_sparse and usage == DENSE else own)
    for (parameter, _), mean in zip(used, average(gradients, group, wire_dtype), strict=True):
        if parameter.grad is not mean:
            parameter.grad = mean


def average(
    gradients: Sequence[torch.Tensor], group: Group, wire_dtype: torch.dtype | None, tag: str = "gradients"
) -> list[torch.Tensor]:
    """The means over the ranks. Dense gradients are fused into buckets and written in place. Sparse ones are new."""
    dense = [gradient for gradient in gradients if not gradient.is_sparse]
    sparse = [gradient.coalesce() for gradient in gradients if gradient.is_sparse]
    with torch.no_grad():
        if dense:
            all_reduce(dense, "mean", inplace=True, wire_dtype=wire_dtype, group=group, tag=tag)
        means = iter(all_reduce(sparse, "mean", group=group, tag=f"sparse {tag}") if sparse else ())
    return [next(means) if gradient.is_sparse else gradient for gradient in gradients]
