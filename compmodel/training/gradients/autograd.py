"""What gradient averaging needs to know of a backward pass and of its graph."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from compmodel import torch_private

_COMMUNICATING_PACKAGES = ("compmodel", "torch.distributed")


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` as the last thing that the program's `backward()` does."""

    def at_end_of_pass() -> None:
        # Reentrant checkpointing runs a pass of its own inside a node of the program's.
        if torch_private.current_node() is None:
            torch_private.queue_callback(callback)
        else:
            after_node(lambda: after_backward(callback))

    torch_private.queue_callback(at_end_of_pass)


def after_node(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` once, when the running node and the rest of its hooks are done."""

    def hook(*gradients: object) -> None:
        handle.remove()
        callback()

    handle = torch_private.current_node().register_hook(hook)


def will_get_gradient(parameter: torch.Tensor) -> bool:
    """From a hook: whether the parameter is in the graph of the pass that is running."""
    with torch.enable_grad():
        return torch_private.will_execute(get_gradient_edge(parameter).node)


def backward_communicates(outputs: Iterable[object]) -> bool:
    """Whether the backward pass from these tensors runs a function that uses compmodel or `torch.distributed`."""
    stack = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    nodes = set()
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack += [following for following, _ in node.next_functions]
    return any(map(_communicates, set(map(torch_private.function_of, nodes)) - {None}))


def _communicates(function: Any) -> bool:
    backward = inspect.unwrap(function.backward)
    names = backward.__code__.co_names if inspect.isfunction(backward) else ()
    used = [function, *(backward.__globals__.get(name) for name in names)]
    origins = [item.__name__ if inspect.ismodule(item) else getattr(item, "__module__", None) for item in used]
    return "distributed" in names or any(str(origin).startswith(_COMMUNICATING_PACKAGES) for origin in origins)
