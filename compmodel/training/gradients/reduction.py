"""Averages gradients with compmodel's `all_reduce`, although the ranks may have used different parameters."""

from collections.abc import Iterable, Sequence

import torch

from compmodel import torch_private
from compmodel.api import all_reduce
from compmodel.collectives.dtensors import local
from compmodel.collectives.group import Group

# How a rank used a parameter. The greatest over the ranks counts.
UNUSED, SPARSE, DENSE = range(3)

# Up to this many elements, copying a tensor twice costs less than giving it a place of its own in a collective.
FUSED_ELEMENTS = 1 << 14


def usage_of(parameter: torch.Tensor) -> int:
    """How this rank has used a parameter."""
    gradient = parameter.grad
    return UNUSED if gradient is None else SPARSE if gradient.is_sparse else DENSE


def average_gradients(
    used: Sequence[tuple[torch.Tensor, int]],
    group: Group,
    wire_dtype: torch.dtype | None,
    buckets: Sequence[torch.Tensor] = (),
) -> None:
    """Average the gradients of parameters, each given with its usage over all ranks. A missing one counts as zero.

    The `buckets` are averaged in the same call.
    """
    with torch.no_grad():
        large, small = by_size([local(dense_gradient(parameter)) for parameter, usage in used if usage == DENSE])
        flats = list(map(torch_private.flatten, small))
        if tensors := [*buckets, *flats, *large]:
            all_reduce(tensors, "mean", inplace=True, wire_dtype=wire_dtype, group=group, tag="gradients")
        for flat, parts in zip(flats, small, strict=True):
            torch_private.copy_each(parts, torch_private.unflatten(flat, parts))
        if sparse := [parameter for parameter, usage in used if usage == SPARSE]:
            means = all_reduce(list(map(_sparse_gradient, sparse)), "mean", group=group, tag="sparse gradients")
            for parameter, mean in zip(sparse, means, strict=True):
                parameter.grad = mean


def dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """`parameter.grad`, after replacing a missing or sparse one."""
    gradient = parameter.grad
    if gradient is None or gradient.is_sparse:
        dtype = getattr(parameter, "grad_dtype", None)  # Not in torch 2.9.
        gradient = torch.zeros_like(parameter, dtype=dtype) if gradient is None else gradient.to_dense()
        parameter.grad = gradient
    return gradient


def _sparse_gradient(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is not None:
        return parameter.grad.coalesce()
    # Laid out as an embedding's.
    rows = torch.empty(1, 0, dtype=torch.long, device=parameter.device)
    values = parameter.new_empty(0, *parameter.shape[1:])
    return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False).coalesce()


def by_size(tensors: Iterable[torch.Tensor]) -> tuple[list[torch.Tensor], list[list[torch.Tensor]]]:
    """The tensors that should travel alone, and the others in lists that can be flattened."""
    large, small = [], dict[object, list[torch.Tensor]]()
    for tensor in tensors:
        if tensor.numel() > FUSED_ELEMENTS:
            large.append(tensor)
        elif tensor.numel():
            small.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return large, list(small.values())
