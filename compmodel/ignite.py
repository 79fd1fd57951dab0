"""The Ignite plugin: after `install()`, `ignite.distributed` runs on compmodel.

Ignite's functions hand their work to a private `_model`, which the plugin replaces. The few that do not are given new
code in place, so that names imported earlier change too. Ignite's conventions, and all use of its private names, are
in this module alone.
"""

import contextlib
import functools
import operator
import os
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from compmodel import api
from compmodel.collectives.group import Group
from compmodel.errors import SetupError
from compmodel.model import SerialModel
from compmodel.runtime import getters, registry, session
from compmodel.runtime.spawn import spawn
from compmodel.topology import Origin
from compmodel.training.data import auto_dataloader
from compmodel.training.gradients import auto_model, auto_optim
from compmodel.training.state import broadcast_optimizer_state

try:
    from ignite.distributed import auto, utils
    from ignite.distributed.comp_models.base import ComputationModel, _SerialModel
    from ignite.exceptions import NotComputableError
    from ignite.handlers import DiskSaver
    from ignite.metrics import EpochMetric, PrecisionRecallCurve, RocCurve
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"the plugin needs Ignite ({error}). Install it with: pip install 'compmodel[ignite]'", name=error.name
    ) from None

__all__ = ["install", "uninstall"]


# Ignite's names for backends and models, where they are not compmodel's name, and that name with `-dist`.
_BACKEND_NAMES = {"xla": "xla-tpu"}
_MODEL_NAMES = {"gloo": "native-dist", "nccl": "native-dist"}
# For each of Ignite's ops: compmodel's, compmodel's for a bool tensor, and the same as a function of two tensors.
_OPS: dict[str, tuple[Any, Any, Callable[[Any, Any], Any]]] = {
    "SUM": ("sum", "any", operator.add),
    "PRODUCT": ("product", "all", operator.mul),
    "MIN": ("min", "all", lambda a, b: torch.minimum(a, b) if torch.is_tensor(a) else min(a, b)),
    "MAX": ("max", "any", lambda a, b: torch.maximum(a, b) if torch.is_tensor(a) else max(a, b)),
    "AND": (None, "all", operator.and_),
    "OR": (None, "any", operator.or_),
    "AVERAGE": ("mean", None, operator.add),
}
# Options of `torch.multiprocessing` and of Horovod, which compmodel's `spawn` has no use for.
_START_OPTIONS = ("start_method", "daemon", "join", "use_gloo")
# On these backends Ignite's collectives leave their input as it is, and gradients flow through them.
_FUNCTIONAL = ("horovod",)

_undo: list[Callable[[], None]] = []
_installing = threading.Lock()  # Ranks may be threads.


def install() -> None:
    """Make `ignite.distributed` run on compmodel, in this process and in those that it spawns.

    Call it on every rank, before or after `idist.initialize`, and before or after importing Ignite's names.
    """
    with _installing:
        if _undo:
            return
        model = _Switch()
        _replace(utils, "_model", model)
        _replace(utils, "_need_to_sync", False)
        _replace(utils, "_set_model", lambda model, temporary=False: None)
        _replace(utils, "registered_computation_models", (model,))
        _redirect(auto.auto_model, _auto_model)
        _redirect(auto.auto_optim, _auto_optim)
        _redirect(auto.auto_dataloader, _auto_dataloader)
        _replace(DiskSaver, "_save_func", _saving_on_one_rank(DiskSaver._save_func))
        for metric in (EpochMetric, PrecisionRecallCurve, RocCurve):
            _replace(metric, "compute", _allowing_empty_ranks(metric.compute))


def uninstall() -> None:
    """Give Ignite its own code back. It finds a live process group by itself."""
    with _installing:
        if _undo:
            while _undo:
                _undo.pop()()
            utils._set_model(_SerialModel())


class _Switch:
    """Stands for Ignite's model, and for the class that makes it. With no job, Ignite's own serial model answers."""

    def __init__(self) -> None:
        self._serial, self._distributed = _SerialModel(), _Distributed()
        self._has_finalized = False
        self._exported: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._serial if self.is_alone() else self._distributed, name)

    def is_alone(self) -> bool:
        if (world := session.current.world) and world.size > 1:
            return False
        # After `idist.finalize()` a program expects to be alone, though the launcher's variables are still set.
        if self._has_finalized and not (session.active() or _has_process_group()):
            return True
        return registry.load(getters.backend()) is SerialModel

    @property
    def available_backends(self) -> tuple[str, ...]:
        names = [name for name in registry.available_backends() if registry.load(name) is not SerialModel]
        return tuple(_BACKEND_NAMES.get(name, name) for name in names)

    def __call__(self, backend: str, **options: Any) -> "_Switch":
        """`idist.initialize`."""
        session.initialize(backend, **{name: value for name, value in options.items() if value is not None})
        if _has_process_group():  # Programs read these, whatever their launcher.
            place = {"RANK": self.get_rank(), "LOCAL_RANK": self.get_local_rank(), "WORLD_SIZE": self.get_world_size()}
            self._exported += place.keys() - os.environ.keys()
            os.environ.update({name: str(place[name]) for name in self._exported})
        return self

    def create_from_context(self) -> "_Switch":
        """`idist.sync`, which a program calls after it has made or destroyed a process group of its own."""
        running = session.active()
        if running and not running.is_explicit and self._distributed.has_adopted and not _has_process_group():
            self.finalize()
        return self

    def finalize(self) -> None:
        """Unlike compmodel's, Ignite's also ends a process group that the program made."""
        self._has_finalized = True
        session.finalize()
        while self._exported:
            os.environ.pop(self._exported.pop(), None)
        if _has_process_group():
            dist.destroy_process_group()

    def spawn(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs_dict: Mapping[str, Any],
        nproc_per_node: int,
        backend: str,
        **options: Any,
    ) -> None:
        if options.get("init_method") not in (None, "env://"):
            for name in ("master_addr", "master_port"):
                if options.get(name) is not None:
                    raise ValueError(f"{name} should be None if init_method is provided other then 'env://'")
        options = {name: value for name, value in options.items() if value is not None and name not in _START_OPTIONS}
        spawn(backend, _run_spawned, (fn, args, kwargs_dict), nproc_per_node, **options)


def _run_spawned(local_rank: int, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    install()
    fn(local_rank, *args, **kwargs)


class _Distributed:
    """The methods of Ignite's model, with Ignite's conventions, on compmodel."""

    get_rank = staticmethod(getters.get_rank)
    get_world_size = staticmethod(getters.get_world_size)
    barrier = staticmethod(api.barrier)

    @property
    def name(self) -> str:
        return _MODEL_NAMES.get(name := getters.backend(), f"{name}-dist")

    @property
    def has_adopted(self) -> bool:
        return session.joined().launch.origin is Origin.PROCESS_GROUP

    def backend(self) -> str:
        return _BACKEND_NAMES.get(name := getters.backend(), name)

    def device(self) -> torch.device:
        return _found(getters.device)

    def get_local_rank(self) -> int:
        hint = ComputationModel._ext_local_rank  # From `idist.set_local_rank`.
        return _found(getters.get_local_rank) if hint is None or "LOCAL_RANK" in os.environ else hint

    def get_nproc_per_node(self) -> int:
        return _found(getters.get_nproc_per_node)

    def get_nnodes(self) -> int:
        return _found(getters.get_nnodes)

    def get_node_rank(self) -> int:
        return _found(getters.get_node_rank)

    def all_reduce(self, tensor: Any, op: str = "SUM", group: Any = None) -> Any:
        """A tensor is written in place, where Ignite would do so. A rank outside the group gets its value back."""
        is_tensor = isinstance(tensor, torch.Tensor)
        if not (is_tensor or isinstance(tensor, Number)):
            raise TypeError(f"Unhandled input type {type(tensor)}")
        if op not in _OPS:
            raise ValueError(f"Unsupported reduction operation: '{op}'")
        if group is not None and _is_outsider(group := _resolved(group)):
            return tensor
        for_numbers, for_bools, function = _OPS[op]
        name = for_bools if is_tensor and tensor.dtype is torch.bool else for_numbers
        value = _as_passed(tensor)
        if name:
            # In place for a number too: a metric that saw no batch has 0 where the other ranks have a tensor.
            room = value.clone() if is_tensor and not _is_written(tensor) else value
            result = api.all_reduce(room, name, inplace=True, group=group)
        else:
            values = api.all_gather(value, group=group)
            result = functools.reduce(function, values)
            result = result / len(values) if op == "AVERAGE" else result
            if _is_written(tensor):
                value.copy_(result)
        return tensor if _is_written(tensor) else result

    def all_gather(self, tensor: Any, group: Any = None) -> Any:
        """Tensors are concatenated, and other values listed. A rank outside the group gets its value back."""
        if group is not None and _is_outsider(group := _resolved(group)):
            return [tensor] if isinstance(tensor, str) else tensor
        if not isinstance(tensor, torch.Tensor):
            return api.all_gather(tensor, group=group)
        joined = api.all_gather_cat(_as_passed(tensor), group=group)
        if joined.requires_grad:  # Horovod averages this gradient over the ranks, where compmodel sums it.
            size = group.size if group else getters.get_world_size()
            joined.register_hook(lambda gradient: gradient / size)
        return joined

    def broadcast(self, tensor: Any, src: int = 0, safe_mode: bool = False) -> Any:
        """Without `safe_mode`, a tensor is written into the receiver's own, if that fits it."""
        is_source = getters.get_rank() == src
        if tensor is None and is_source:
            raise ValueError("Source data can not be None")
        if tensor is None and not safe_mode:
            raise ValueError("Argument safe_mode should be True if None is passed for non src rank")
        received = api.broadcast(_detached(tensor) if is_source else None, src)
        if is_source:
            return tensor
        if not (isinstance(tensor, torch.Tensor) and isinstance(received, torch.Tensor)):
            return received
        if safe_mode or not _is_written(tensor) or (tensor.shape, tensor.dtype) != (received.shape, received.dtype):
            return received
        tensor.detach().copy_(received)
        return tensor

    def new_group(self, ranks: list[int], **options: Any) -> Any:
        """Where torch has groups, one of those, since programs pass it on to torch. Its twin here does the work."""
        if not _is_list_of_ranks(ranks):
            raise ValueError("Argument ranks should be list of int")
        group = api.new_group(ranks)
        session.joined().groups.setdefault(group.ranks, group)
        return dist.new_group(ranks, **options) if _has_process_group() else group

    def _rank_not_in_group(self, group: Any) -> bool:
        return group is not None and _is_outsider(_resolved(group))


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _found[T](getter: Callable[[], T]) -> T:
    """What the launcher does not say, Ignite finds by communicating."""
    try:
        return getter()
    except SetupError:
        session.joined()
        return getter()


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _as_passed(value: Any) -> Any:
    """`value`, through which a gradient flows only if it would in Ignite."""
    if not (isinstance(value, torch.Tensor) and value.requires_grad):
        return value
    # A view, since compmodel takes a Parameter itself for data.
    return value.view_as(value) if getters.backend() in _FUNCTIONAL and torch.is_grad_enabled() else value.detach()


def _is_written(value: Any) -> bool:
    """Whether Ignite puts a result into this input. It works on a copy of a tensor from another device."""
    if not isinstance(value, torch.Tensor):
        return False
    running = session.joined()
    return running.name not in _FUNCTIONAL and value.device == running.model.device


def _is_list_of_ranks(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int) for item in value)


def _resolved(group: Any) -> Any:
    """compmodel's group for one of Ignite's, unless this rank is outside it."""
    if isinstance(group, Group) or _is_outsider(group):
        return group
    running = session.joined()
    if _is_list_of_ranks(group):
        ranks = tuple(sorted(group))
        return running.groups.get(ranks) or running.groups.setdefault(ranks, api.new_group(group))
    if isinstance(group, dist.ProcessGroup) and running.model.start_process_group():
        ranks = tuple(dist.get_process_group_ranks(group))
        if ranks != tuple(sorted(ranks)):
            raise ValueError(f"the ranks of a group must be in order, but are {list(ranks)}. Drop sort_ranks=False.")
        # The other ranks may not be making this call. torch's backends need only the members.
        return running.groups.get(ranks) or api.group_of(group)
    raise ValueError(f"Argument group should be list of int or ProcessGroup, got {type(group)}, group={group}")


def _is_outsider(group: Any) -> bool:
    if isinstance(group, Group):
        return not group.is_member
    return isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER


def _auto_model(ignites: Any, model: torch.nn.Module, sync_bn: bool = False, **kwargs: Any) -> Any:
    if utils.get_world_size() == 1:
        return ignites(model, sync_bn, **kwargs)
    if "device_ids" in kwargs and torch.cuda.is_available():
        raise ValueError(f"Argument kwargs should not contain 'device_ids', but got {kwargs}")
    return auto_model(model, sync_bn, **kwargs)


def _auto_optim(ignites: Any, optimizer: Any, **kwargs: Any) -> Any:
    """Ignite's does nothing beside DDP. Elsewhere it averages, and takes the options of Horovod's optimizer."""
    wire_dtype = kwargs.get("wire_dtype")
    if utils.get_world_size() == 1 or (_has_process_group() and not wire_dtype):
        return optimizer
    if compression := kwargs.get("compression"):
        wire_dtype = compression.compress(torch.zeros(1, dtype=torch.float64))[0].dtype
    if "op" in kwargs:
        raise ValueError("auto_optim always averages the gradients. Leave op= out, and scale the learning rate.")
    broadcast_optimizer_state(optimizer)
    # Programs for Horovod call these around clipping. The gradients are averaged by then.
    optimizer.synchronize, optimizer.skip_synchronize = lambda: None, contextlib.nullcontext
    return auto_optim(optimizer, None if wire_dtype is torch.float64 else wire_dtype)


def _auto_dataloader(ignites: Any, dataset: Any, **kwargs: Any) -> Any:
    """Ignite's own loader, unless it would pad an evaluation with repeated samples, and so change its metrics."""
    made = ignites(dataset, **kwargs)
    loader = getattr(made, "_loader", made)  # On XLA it is inside one that moves the batches to the device.
    ranks = utils.get_world_size()
    is_evaluation = not (kwargs.get("shuffle", True) or kwargs.get("drop_last")) and kwargs.get("sampler") is None
    is_split = isinstance(loader.sampler, DistributedSampler)
    # Ignite's engine refuses an empty loader, so with fewer samples than ranks the padding stays.
    if not (is_evaluation and is_split and loader.batch_size and len(dataset) % ranks and len(dataset) > ranks):
        return made
    adapted = {"batch_size": loader.batch_size * ranks, "num_workers": loader.num_workers}
    options = {**kwargs, **adapted, "pin_memory": loader.pin_memory}
    # As Ignite's, it must not communicate: one rank may evaluate alone, and XLA reads ahead on a thread.
    unpadded = auto_dataloader(dataset, **options, even_batches=False, check=False)
    if made is loader:
        return unpadded
    made._loader, made.sampler = unpadded, unpadded.sampler
    return made


def _saving_on_one_rank(save: Callable[..., None]) -> Callable[..., None]:
    """With torch-xla installed, every rank replaces Ignite's checkpoint, and all but one with an empty file."""

    def save_on_one_rank(saver: Any, checkpoint: Any, path: Any, func: Callable[..., None]) -> None:
        if utils.get_rank() == saver.save_on_rank:
            save(saver, checkpoint, path, functools.partial(func, master_only=False) if utils.has_xla_support else func)

    return save_on_one_rank


def _allowing_empty_ranks(compute: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Ignite's `compute` raises on a rank that saw no batch, and leaves the others waiting for it."""

    @functools.wraps(compute)
    def compute_over_all_ranks(metric: Any) -> Any:
        if metric._result is not None or utils.get_world_size() == 1:
            return compute(metric)
        if not api.all_reduce(bool(metric._predictions), "any", tag="EpochMetric"):
            raise NotComputableError(
                f"{type(metric).__name__} must have at least one example before it can be computed."
            )
        if metric._predictions:
            return compute(metric)
        metric._predictions, metric._targets = [torch.empty(0)], [torch.empty(0)]
        try:
            return compute(metric)
        finally:
            metric._predictions, metric._targets = [], []

    return compute_over_all_ranks


def _replace(owner: Any, name: str, value: Any) -> None:
    _undo.append(functools.partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, value)


def _redirect(function: Any, replacement: Callable[..., Any]) -> None:
    """Make every reference to `function` call `replacement`, whose first argument is the function as it was."""
    original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    _replace(function, "__code__", _trampoline.__code__)
    _replace(function, "__defaults__", None)
    _replace(function, "__kwdefaults__", {"_target": functools.partial(replacement, original)})
    _replace(function, "__dict__", {"__wrapped__": original})  # For `inspect.signature`.


def _trampoline(*args: Any, _target: Callable[..., Any], **kwargs: Any) -> Any:
    return _target(*args, **kwargs)
