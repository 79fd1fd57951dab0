"""Batch normalization over all ranks, for any device and backend. torch's own needs a GPU and a process group."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from compmodel.api import GroupLike, all_gather, barrier
from compmodel.reporting import name_type
from compmodel.runtime.session import current


class _Members:
    """A module's group, which a copy of the module shares."""

    def __init__(self, group: GroupLike) -> None:
        self.group = group

    def __deepcopy__(self, memo: object) -> "_Members":
        return self


class SyncBatchNorm(_BatchNorm):
    """Normalizes by the statistics of all ranks' batches together, which may differ in size."""

    members = _Members(None)

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # noqa: A002 (torch's name)
        """In training mode this is a collective, and so is its backward pass."""
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, squares, count = _statistics(values, self.members.group)
        if self.track_running_stats:
            self._track(mean.detach(), squares.detach() / (count - 1))
        scale = torch.rsqrt(squares / count + self.eps)
        scale = scale if self.weight is None else scale * self.weight
        output = (values - _by_channel(mean, values)) * _by_channel(scale, values)
        return (output if self.bias is None else output + _by_channel(self.bias, values)).to(input.dtype)

    def _check_input_dim(self, input: torch.Tensor) -> None:  # noqa: A002
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise ValueError(f"expected an input of shape (N, {self.num_features}, ...), got {tuple(input.shape)}")

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        factor = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            running.lerp_(latest.to(running.dtype), factor)


def synchronize_batch_norms(model: nn.Module, group: GroupLike) -> None:
    """Turn each batch norm in `model` into a `SyncBatchNorm`, which keeps its tensors and hooks."""
    norms = {name: part for name, part in model.named_modules() if isinstance(part, _BatchNorm)}
    for name, norm in norms.items():
        if type(norm).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward):
            raise ValueError(
                f"sync_bn=True cannot convert {name or 'the model'}, a {name_type(type(norm))}, which has a forward of "
                "its own. Build it from a plain BatchNorm."
            )
    for norm in norms.values():
        norm.__class__ = SyncBatchNorm
        if group is not None:
            norm.members = _Members(group)  # type: ignore[assignment]


def check_sync_batch_norms(module: nn.Module) -> None:
    """Put a checked call before each collective of torch's `SyncBatchNorm`, which would hang without a rank."""
    for part in module.modules():
        if isinstance(part, nn.SyncBatchNorm) and part.process_group is None and not hasattr(part, "_is_checked"):
            part._is_checked = True  # type: ignore[assignment]
            part.register_forward_pre_hook(_before_batch_norm)
            part.register_forward_hook(_after_batch_norm)


def _before_batch_norm(norm: nn.Module, inputs: object) -> None:
    if norm.training and current.world:
        barrier(tag="SyncBatchNorm")


def _after_batch_norm(norm: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    if norm.training and current.world and output.requires_grad:
        output.register_hook(lambda _: barrier(tag="backward of SyncBatchNorm"))


def _statistics(values: torch.Tensor, group: GroupLike) -> tuple[torch.Tensor, torch.Tensor, int]:
    """For each channel over all ranks: the mean, the sum of squared deviations from it, and the number of values."""
    axes = [0, *range(2, values.ndim)]
    own_count = values.numel() // values.shape[1]
    own_mean = values.sum(axes) / max(own_count, 1)
    # Deviations from each rank's own mean, since plain sums of squares cancel when the mean is large.
    own_squares = (values - _by_channel(own_mean, values)).square().sum(axes)
    gathered = all_gather((own_count, torch.stack([own_mean, own_squares])), group=group, tag="SyncBatchNorm")
    count = sum(size for size, _ in gathered)
    if count < 2:
        raise ValueError(f"batch normalization needs more than 1 value per channel over all ranks, and got {count}")
    counts = torch.tensor([[size] for size, _ in gathered], dtype=values.dtype, device=values.device)
    means, squares = torch.stack([moments for _, moments in gathered]).unbind(1)
    mean = (counts * means).sum(0) / count
    return mean, (squares + counts * (means - mean).square()).sum(0), count


def _by_channel(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return vector.view(-1, *[1] * (like.ndim - 2))
