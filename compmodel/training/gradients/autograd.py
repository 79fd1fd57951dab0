"""What gradient averaging needs of the autograd engine. torch has no public names for most of it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch


def current_pass() -> int:
    """A number for the backward pass that is running."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` as the last thing that the program's `backward()` does, after DDP has finished."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def at_end_of_pass() -> None:
        # Reentrant checkpointing runs a pass of its own inside a node of the program's.
        if (outer := torch._C._current_autograd_node()) is None:
            queue(callback)
            return

        def in_outer_pass(*gradients: object) -> None:
            handle.remove()
            queue(at_end_of_pass)

        handle = outer.register_hook(in_outer_pass)

    queue(at_end_of_pass)


@contextlib.contextmanager
def unfrozen(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Let frozen parameters take hooks and gradients for a moment."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def zero_gradient(parameter: torch.Tensor, is_sparse: bool) -> torch.Tensor:
    """What a rank that did not use `parameter` adds to the average. A sparse one is laid out as an embedding's."""
    if not is_sparse:
        return torch.zeros_like(parameter)
    rows = torch.empty(1, 0, dtype=torch.long, device=parameter.device)
    values = parameter.new_empty(0, *parameter.shape[1:])
    return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)
