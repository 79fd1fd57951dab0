"""Finding, replacing and moving the tensors of a module. Nothing here communicates."""

import itertools
import sys
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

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
    compiler = sys.modules.get("torch._dynamo.eval_frame")  # Importing it takes a second.
    if isinstance(model, DistributedDataParallel | DataParallel):
        yield from layers(model.module)
    elif compiler and isinstance(model, compiler.OptimizedModule):
        yield from layers(model._orig_mod)


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer, under each of its names."""
    return dict(
        itertools.chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is a plain block of numbers, which a collective can write into."""
    return tensor.layout is torch.strided and not tensor.is_quantized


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
    # The object keeps its tables of hooks, but autograd would never look at them again unless they are set anew.
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, table)) is not None:
            setattr(tensor, table, hooks)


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
