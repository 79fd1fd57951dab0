"""Every use of a name that torch does not promise to keep. `tests/test_torch_private.py` says which one has gone.

Most names are looked up when they are used, so that the loss of one breaks only the feature that needs it.
"""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._pytree
from torch import nn

# torch 2.16 has made these public. The private names are only for the torch that torch-xla needs.
if hasattr(torch, "foreach"):
    _queue_callback, _copy_each, _norm_each = (
        torch.autograd.graph.queue_callback,
        torch.foreach.copy_,
        torch.foreach.norm,
    )
else:
    _queue_callback = torch.autograd.Variable._execution_engine.queue_callback
    _copy_each, _norm_each = torch._foreach_copy_, torch._foreach_norm

# Autograd


current_graph_task: Callable[[], int] = torch._C._current_graph_task_id
"""A number for the backward pass that is running, or -1. A pass inside another has its own."""


def current_node() -> Any:
    """The node of the graph whose backward function is running, or `None`."""
    return torch._C._current_autograd_node()


def queue_callback(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the backward pass that is running."""
    _queue_callback(callback)


def will_execute(node: Any) -> bool:
    """Whether a node is part of the backward pass that is running."""
    return bool(torch._C._will_engine_execute_node(node))


# Every call asks these two, so they are no Python functions.
dual_level: Callable[[], int] = functools.partial(getattr, torch.autograd.forward_ad, "_current_level")
"""Negative outside forward-mode differentiation."""
is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Whether this is inside one of `torch.func`'s transforms."""


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made a node, or `None` for a node written in C++."""
    return getattr(node, "_forward_cls", None)


def reinstall_hooks(tensor: torch.Tensor) -> None:
    """After `swap_tensors` a tensor keeps its tables of hooks, but autograd ignores them until they are set again."""
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, table)) is not None:
            setattr(tensor, table, hooks)


# Tensors


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""A number that grows with each write into the tensor."""


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The elements of the tensors in one vector. One contiguous tensor is not copied."""
    return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


def unflatten(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Views of the result of `flatten`, with the shapes of `like`."""
    return torch._utils._unflatten_dense_tensors(flat, like)  # type: ignore[no-any-return]


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair, in a few kernels."""
    if targets:
        _copy_each(tuple(targets), tuple(sources))


def xla_to_cpu(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor on the host, in row-major order. One graph computes them all."""
    resolved = [tensor.detach().resolve_conj().resolve_neg() for tensor in tensors]
    return [tensor.contiguous() for tensor in sys.modules["torch_xla"]._XLAC._xla_get_cpu_tensors(resolved)]


def norm_each(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The Euclidean norm of each tensor."""
    return _norm_each(tuple(tensors)) if tensors else ()


def is_wrapper_class(cls: type[torch.Tensor]) -> bool:
    """Whether a class carries out all operations itself, on other tensors. It may have no memory of its own."""
    return cls.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors, by attribute, that belong to a subclass, such as the scales of a quantized weight."""
    if hasattr(tensor, "__tensor_flatten__"):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    attributes = {} if type(tensor) in (torch.Tensor, nn.Parameter) else vars(tensor)
    return {name: value for name, value in attributes.items() if torch.is_tensor(value) and value is not tensor}


def make_subclass(cls: type[torch.Tensor], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """A leaf of class `cls` on the memory of `data`, without running its constructor."""
    return torch.Tensor._make_subclass(cls, data, requires_grad)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor, even of one that is not coalesced."""
    return tensor._indices(), tensor._values()


def jagged_dim(tensor: Any) -> int:
    """The dimension in which the rows of a jagged tensor differ."""
    return int(tensor._ragged_idx)


def untyped_storage(storage: Any) -> torch.UntypedStorage:
    """What a typed storage wraps. Its public accessor warns."""
    return storage._untyped_storage  # type: ignore[no-any-return]


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    """The inverse of `untyped_storage`."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def pytree_node(cls: type) -> Any:
    """The functions with which a type is registered as a pytree node, or `None`."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)


# Process groups


def backend_obstacle() -> str | None:
    """Why torch cannot have a backend that is written in Python, or `None` if it can."""
    return None if hasattr(dist, "BackendBase") else f"it needs torch 2.16 or later, and this is {torch.__version__}"


def store_of(process_group: Any) -> Any:
    """A process group's own part of the store, or `None` if it has been destroyed.

    `get_group_store` has none for the groups that other libraries write in Python.
    """
    return dist.distributed_c10d._world.pg_map.get(process_group, (None, None))[1]


def wrap_init_process_group(wrapper: Callable[[Callable[[], None]], None]) -> None:
    """Have each `init_process_group` run `wrapper(init)`, where `init()` makes the call.

    It goes inside torch's logging decorator, and so reaches the names that a program has already imported.
    """
    logged = dist.distributed_c10d.init_process_group
    while "func" not in logged.__code__.co_freevars:  # Another library has wrapped it.
        logged = logged.__wrapped__  # type: ignore[attr-defined]
    cell = logged.__closure__[logged.__code__.co_freevars.index("func")]  # type: ignore[index]

    @functools.wraps(original := cell.cell_contents)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        wrapper(functools.partial(original, *args, **kwargs))

    cell.cell_contents = init_process_group


def timeout_of(options: Any) -> Any:
    """The `timedelta` in a backend's options."""
    return options._timeout


def abort_default_group() -> None:
    """`destroy_process_group` that does not wait for the work in progress."""
    dist.distributed_c10d._abort_process_group()


def gloo_options(interface: str | None, timeout: Any) -> Any:
    """For a gloo process group on one network interface."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    create = dist.ProcessGroupGloo.create_device
    options._devices = [create(interface=interface)]
    options._timeout = timeout
    return options


def nccl_options(timeout: Any, name: Any, ranks: Sequence[int]) -> Any:
    """For an NCCL process group. torch's flight recorder tells groups apart by their names and global ranks."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout, options.group_name, options.global_ranks_in_group = timeout, name, list(ranks)
    return options


def gloo_contexts(group: Any) -> int:
    """A gloo group has one set of connections for each network interface, and chooses among them by the tag."""
    return len(group.options._devices)


# The compiler and the profiler

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `torch.compile` break its graph at `function`, and run it and all that it calls as plain Python.

    `torch.compiler.disable` does the same with a wrapper, which costs as much as a barrier, and imports the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def not_compiled_itself[Function: Callable[..., Any]](function: Function) -> Function:
    """As `never_compiled`, but the functions that it calls are compiled."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module that was given to `torch.compile`, if `module` is its result."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    return module._orig_mod if compiler and isinstance(module, compiler.OptimizedModule) else None


# DDP and FSDP


def ddp_ignored_names(module: nn.Module) -> frozenset[str]:
    """The tensors that the program has told DDP to leave alone, because they differ between the ranks."""
    return frozenset(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def inside_ddp_forward(ddp: Any) -> Any:
    """A block in which `torch.compile` cuts its graphs at the DDP's bucket size, so that buckets can leave early."""
    return ddp._inside_ddp_forward()


def is_in_join(joinable: Any) -> bool:
    """Whether it is a member of one of torch's `Join`s that is enabled."""
    return bool(joinable._join_config.enable)


def same_contents(module: nn.Module) -> nn.Module:
    """A module that always has the parameters and the children of `module`, and does not keep that alive."""
    other = nn.Module()
    other._parameters, other._modules = module._parameters, module._modules
    return other


def is_fsdp1_parameter(parameter: torch.Tensor) -> bool:
    """Whether `FullyShardedDataParallel` has taken the parameter."""
    return hasattr(parameter, "_fsdp_flattened")
