"""DTensors: which ranks hold the same shard of one."""

import sys
from typing import Any, NamedTuple

import torch


class Shard(NamedTuple):
    """What a rank holds of a DTensor."""

    layout: str
    """Equal for the DTensors that ranks can hold parts or copies of."""
    part: tuple[int, ...]
    """Its coordinates along the mesh's dimensions that split the tensor. Equal parts should hold equal values."""
    copy: tuple[int, ...]
    """Its coordinates along the others."""
    mesh: tuple[int, ...]
    """The mesh's global ranks."""


def is_dtensor_class(cls: type) -> bool:
    """It imports nothing: the package is slow to import, and not in every build."""
    package = sys.modules.get("torch.distributed.tensor")
    return bool(package) and issubclass(cls, getattr(package, "DTensor", ()))


def is_dtensor(value: object) -> bool:
    """Whether it is one."""
    return type(value) is not torch.Tensor and is_dtensor_class(type(value))


def is_replicated(tensor: Any) -> bool:
    """Whether each rank of a DTensor's mesh holds all of it."""
    return all(placement.is_replicate() for placement in tensor.placements)


def local(tensor: Any) -> Any:
    """This rank's shard of a DTensor, which can be written to. Anything else is returned as it is."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return completed(tensor.to_local())


def completed(tensor: Any) -> Any:
    """The plain tensor behind the result of one of torch's functional collectives."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def shard_of(tensor: Any) -> Shard:
    """Of a DTensor."""
    mesh, placements = tensor.device_mesh, tensor.placements
    along = list(zip(mesh.get_coordinate() or [-1] * mesh.ndim, placements, strict=True))
    return Shard(
        f"a DTensor of {tensor.dtype}, shape {tuple(tensor.shape)}, as {placements} on a mesh of {tuple(mesh.shape)}",
        tuple(index for index, placement in along if not placement.is_replicate()),
        tuple(index for index, placement in along if placement.is_replicate()),
        tuple(mesh.mesh.flatten().tolist()),
    )
