"""Finding, replacing and moving the tensors of a module. Nothing here communicates."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from compmodel import torch_private
from compmodel.reporting import name_type


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP, `DataParallel` and `torch.compile`. Its `state_dict()` is the same on every backend."""
    *_, innermost = layers(model)
    return innermost


def layers(model: nn.Module) -> Iterator[nn.Module]:
    """`model`, and each module that it wraps, from the outside in."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {name_type(type(model))}")
    yield model
    if isinstance(model, DistributedDataParallel | DataParallel):
        yield from layers(model.module)
    elif (inner := torch_private.compiled_module(model)) is not None:
        yield from layers(inner)


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer, under each of its names."""
    return dict(
        itertools.chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is a plain block of numbers, which a collective can write into."""
    return (
        tensor.layout is torch.strided and not tensor.is_quantized and not torch_private.is_wrapper_class(type(tensor))
    )


def plain_parts(name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors, by name, that hold the data of `tensor`. A subclass such as a quantized weight may have several."""
    parts: dict[str, torch.Tensor] = {}
    for attribute, inner in torch_private.inner_tensors(tensor).items() if tensor.layout is torch.strided else ():
        parts |= plain_parts(f"{name}.{attribute}", inner)
    return parts if parts and torch_private.is_wrapper_class(type(tensor)) else {name: tensor, **parts}


def place_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The submodule that holds a tensor, and the attribute under which it does."""
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


def put_tensor(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Make `tensor` the parameter or buffer called `name`."""
    setattr(*place_of(module, name), tensor)


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `tensor` the insides of `other`. It stays the same object, for the sake of an optimizer that holds it."""
    vars(other).update(vars(tensor))
    torch.utils.swap_tensors(tensor, other)
    torch_private.reinstall_hooks(tensor)


def move(module: nn.Module, device: torch.device) -> None:
    """`module.to(device)`, keeping each parameter the same object.

    On the way to some devices torch makes new ones, which unties them and leaves an optimizer with the old.
    """
    parameters = dict(module.named_parameters(remove_duplicate=False))
    module.to(device)
    for name, parameter in parameters.items():
        if (moved := module.get_parameter(name)) is not parameter:
            if parameter.device != moved.device:
                become(parameter, moved)
            put_tensor(module, name, parameter)
