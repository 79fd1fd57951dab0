"""Taking the state of the program's objects, and giving it back to those very objects."""

import abc
import contextlib
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from compmodel.checkpoints.errors import CheckpointError
from compmodel.reporting import name_type
from compmodel.training.data import Loader
from compmodel.training.modules import unwrap

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
ATOMS = frozenset({type(None), bool, int, float, str})


@dataclass
class Saved:
    """The state of an object that is loaded in place."""

    state: Any
    owner: Any = None
    """That object, unless the state was read back."""

    @property
    def is_module(self) -> bool:
        """Whether the state holds a module's own parameters."""
        return isinstance(self.owner, nn.Module)


@dataclass
class Spread:
    """A dict of which each of the `ranks` has some entries."""

    entries: dict[int, Any]
    ranks: Sequence[int]


class Composite(abc.ABC):
    """An object that counts as a dict of members."""

    @abc.abstractmethod
    def _members(self) -> dict[str, Any]:
        """They are loaded in this order."""


def is_stateful(value: Any) -> bool:
    """Whether an object is loaded in place, by its own methods."""
    # A mapping may take any attribute for a key. Other objects may pass it on to one that they wrap.
    holder = type(value) if isinstance(value, Mapping | type) else value
    return isinstance(value, _GENERATORS) or callable(getattr(holder, "load_state_dict", None))


def take(member: Any, _inside: tuple[int, ...] = ()) -> Any:
    """The member, with the state of each stateful object in that object's place. Nothing is copied."""
    if isinstance(member, Composite):
        return take(member._members())
    if type(member) in (dict, list, tuple):
        items = list(member.values()) if type(member) is dict else member
        if id(member) in _inside or ATOMS.issuperset(map(type, items)):
            return member
        taken = [take(item, (*_inside, id(member))) for item in items]
        if all(new is old for new, old in zip(taken, items, strict=True)):
            return member
        return dict(zip(member, taken, strict=True)) if type(member) is dict else type(member)(taken)
    return Saved(state_of(member, keep_vars=True), member) if is_stateful(member) else member


def state_of(member: Any, keep_vars: bool = False) -> Any:
    """The state of a stateful object."""
    match member:
        case nn.Module():
            module = unwrap(member)
            if keep_vars and type(module).state_dict is nn.Module.state_dict:
                return module.state_dict(keep_vars=True)
            return module.state_dict()
        case Optimizer() if _is_zero(member):
            state = member.optim.state  # type: ignore[attr-defined]
            entries = {number: state[one] for number, one in enumerate(parameters_of(member)) if one in state}
            ranks = dist.get_process_group_ranks(member.process_group)  # type: ignore[attr-defined]
            return {"state": Spread(entries, ranks), "param_groups": Optimizer.state_dict(member)["param_groups"]}
        case Loader():  # After an epoch's last batch, the code that follows the loop has yet to run.
            return member.state_dict(keep_pass=True)
        case torch.Generator():
            return member.get_state()
        case random.Random():
            return member.getstate()
        case np.random.RandomState():
            return member.get_state(legacy=False)
        case np.random.Generator():
            return member.bit_generator.state
        case np.random.BitGenerator():
            return member.state
    return member.state_dict()


def load_state(member: Any, state: Any) -> None:
    """The inverse of `state_of`. The member may keep the tensors of `state`."""
    match member:
        case nn.Module():
            unwrap(member).load_state_dict(state)
        case Optimizer() if _is_zero(member):
            _load_zero(member, state)
        case Optimizer():
            _load_optimizer(member, state)
        case torch.Generator():
            member.set_state(state)
        case random.Random():
            member.setstate(state)
        case np.random.RandomState():
            member.set_state(state)
        case np.random.Generator():
            member.bit_generator.state = state
        case np.random.BitGenerator():
            member.state = state
        case _:
            member.load_state_dict(state)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    """In the order in which its state numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def entries_needed(optimizer: Any) -> set[int]:
    """The numbers of the parameters whose state this rank holds."""
    held = set(parameters_of(optimizer.optim if _is_zero(optimizer) else optimizer))
    return {number for number, parameter in enumerate(parameters_of(optimizer)) if parameter in held}


def _is_zero(optimizer: Any) -> bool:
    package = sys.modules.get("torch.distributed.optim")
    return package is not None and isinstance(optimizer, package.ZeroRedundancyOptimizer)


def _load_optimizer(optimizer: Optimizer, state: Any) -> None:
    """torch would round the float32 state of half-precision parameters. Before 2.16 that can only be undone."""
    saved = {number: dict(entries) for number, entries in state.get("state", {}).items() if type(entries) is dict}
    with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)():
        optimizer.load_state_dict(state)
    for number, parameter in enumerate(parameters_of(optimizer)):
        for key, loaded in (entries := optimizer.state.get(parameter, {})).items():
            exact = saved.get(number, {}).get(key)
            if isinstance(loaded, torch.Tensor) and isinstance(exact, torch.Tensor) and loaded.dtype != exact.dtype:
                entries[key] = exact.to(loaded.device)


def _load_zero(optimizer: Any, state: Any) -> None:
    """Its own `load_state_dict` wants the state of all ranks on each."""
    numbers = {parameter: number for number, parameter in enumerate(parameters_of(optimizer))}
    groups = []
    for saved, exposed, held in zip(
        state["param_groups"], optimizer.param_groups, optimizer.optim.param_groups, strict=True
    ):
        settings = {key: value for key, value in saved.items() if key != "params"}
        exposed.update(settings)
        groups.append(settings | {"params": [numbers[parameter] for parameter in held["params"]]})
    needed = entries_needed(optimizer)
    entries = {number: item for number, item in state["state"].items() if number in needed}
    _load_optimizer(optimizer.optim, {"state": entries, "param_groups": groups})


def check_fit(live: Any, loaded: Any, path: str) -> None:
    """Raise unless a member can take this state. `live` is what `take` gives for the member now."""
    if isinstance(live, Saved) != isinstance(loaded, Saved):
        if isinstance(loaded, Saved):
            raise CheckpointError(f"{path} was an object with load_state_dict or a generator, and is {_describe(live)}")
        raise CheckpointError(f"{path} was {_describe(loaded)}, and is a {name_type(type(live.owner))} here")
    if isinstance(live, Saved):
        if live.is_module:
            _check_parameters(live.state, loaded.state, path)
        elif isinstance(live.owner, Optimizer) and not isinstance(loaded.state, Mapping):
            raise CheckpointError(f"{path} was no optimizer")
    elif holds_saved(live) or holds_saved(loaded):
        if type(live) is not type(loaded):
            raise CheckpointError(f"{path} was {_describe(loaded)}, and is {_describe(live)} here")
        ours, theirs = _entries(live), _entries(loaded)
        check_keys(ours, theirs, path)
        for key, item in ours.items():
            check_fit(item, theirs[key], f"{path}.{key}")
    elif is_learned(live) and not has_room(live, loaded):
        raise CheckpointError(f"{path} was {_describe(loaded)}, and is {_describe(live)} here")


def check_keys(ours: Any, theirs: Any, path: str) -> None:
    """Raise unless the program and the state have the same keys at `path`."""
    sides = {
        "it lacks": [k for k in ours if k not in theirs],
        "the program lacks": [k for k in theirs if k not in ours],
    }
    texts = [
        f"{side} {', '.join(map(repr, keys[:3]))}" + f" and {len(keys) - 3} more" * (len(keys) > 3)
        for side, keys in sides.items()
        if keys
    ]
    if texts:
        raise CheckpointError(f"in {path}, {', and '.join(texts)}")


def _check_parameters(live: Mapping[str, Any], loaded: Any, path: str) -> None:
    """The module judges the rest of its state, since some resize their buffers as they load."""
    if not isinstance(loaded, Mapping):
        raise CheckpointError(f"{path} was no module")
    parameters = {name: tensor for name, tensor in live.items() if isinstance(tensor, nn.Parameter)}
    if not parameters.keys() <= loaded.keys():
        check_keys(live, loaded, path)
    for name, parameter in parameters.items():
        if not has_room(parameter, loaded[name]):
            raise CheckpointError(f"{path}.{name} was {_describe(loaded[name])}, and is {_describe(parameter)} here")


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {name_type(type(value))}"


def _entries(container: Any) -> Mapping[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def holds_saved(value: Any, _inside: tuple[int, ...] = ()) -> bool:
    """Whether there is a stateful object's state in it."""
    if type(value) not in (dict, list, tuple) or id(value) in _inside:
        return isinstance(value, Saved)
    items = value.values() if type(value) is dict else value
    return any(holds_saved(item, (*_inside, id(value))) for item in items if type(item) not in ATOMS)


def is_learned(value: Any) -> bool:
    """Whether an optimizer may hold it."""
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def has_room(live: Any, loaded: Any) -> bool:
    """Whether a tensor or an array can be copied into."""
    kind = torch.Tensor if isinstance(live, torch.Tensor) else np.ndarray
    return isinstance(loaded, kind) and (live.shape, live.dtype) == (loaded.shape, loaded.dtype)
