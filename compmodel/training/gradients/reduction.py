"""Averages gradients with compmodel's `all_reduce`, although the ranks may have used different parameters."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from compmodel import limits, torch_private
from compmodel.api import all_reduce
from compmodel.collectives.dtensors import local
from compmodel.collectives.group import Group

# How a rank used a parameter. The greatest over the ranks counts.
UNUSED, SPARSE, DENSE = range(3)

# Gradients on the host of up to this size in all take one call, for which nothing is worth overlapping.
SMALL_BYTES = limits.MIB
# Up to this many elements, copying a tensor twice costs less than giving it a place of its own in a collective.
_FUSED_ELEMENTS = 1 << 14


def usage_of(parameter: torch.Tensor) -> int:
    """How this rank has used a parameter."""
    gradient = parameter.grad
    return UNUSED if gradient is None else SPARSE if gradient.is_sparse else DENSE


def average_gradients(used: Sequence[tuple[torch.Tensor, int]], group: Group, wire_dtype: torch.dtype | None) -> None:
    """Average the gradients of parameters, each given with its usage over all ranks. A missing one counts as zero."""
    with torch.no_grad():
        if dense := [local(dense_gradient(parameter)) for parameter, usage in used if usage == DENSE]:
            with fused(dense) as tensors:
                all_reduce(tensors, "mean", inplace=True, wire_dtype=wire_dtype, group=group, tag="gradients")
        if sparse := [parameter for parameter, usage in used if usage == SPARSE]:
            means = all_reduce(list(map(_sparse_gradient, sparse)), "mean", group=group, tag="sparse gradients")
            for parameter, mean in zip(sparse, means, strict=True):
                parameter.grad = mean


def dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """`parameter.grad`, after replacing a missing or sparse one."""
    gradient = parameter.grad
    if gradient is None or gradient.is_sparse:
        gradient = parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
    return gradient


def _sparse_gradient(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is not None:
        return parameter.grad.coalesce()
    # Laid out as an embedding's.
    rows = torch.empty(1, 0, dtype=torch.long, device=parameter.device)
    values = parameter.new_empty(0, *parameter.shape[1:])
    return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False).coalesce()


@contextlib.contextmanager
def fused(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The tensors for a collective to write into, with the small ones joined. The block's end copies those back."""
    large, small = [], dict[object, list[torch.Tensor]]()
    for tensor in tensors:
        if tensor.numel() > _FUSED_ELEMENTS:
            large.append(tensor)
        else:
            small.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    flats = list(map(torch_private.flatten, small.values()))
    yield [*flats, *large]
    for flat, parts in zip(flats, small.values(), strict=True):
        torch_private.copy_each(parts, torch_private.unflatten(flat, parts))
