"""Loading in place, since the program may still refer to the objects that it gave as members."""

import weakref
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from compmodel.checkpoints.errors import CheckpointError
from compmodel.checkpoints.members import ATOMS, Composite, Saved, has_room, is_learned, is_stateful, load_state
from compmodel.wire.buffers.memory import copy_into


class Given:
    """The objects that the program gave as members."""

    def __init__(self, members: Mapping[str, Any]) -> None:
        self._members = dict(members)
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        seen, pending = set(), list(members.values())
        while pending:
            if isinstance(value := pending.pop(), torch.Tensor | np.ndarray):
                self._arrays[id(value)] = value
            elif id(value) not in seen and not is_stateful(value):
                seen.add(id(value))
                pending += (item for item in _children(value).values() if type(item) not in ATOMS)

    def forget(self, name: str, successor: Any) -> None:
        """The program has set a member."""
        if self._members.get(name) is not successor:
            self._members.pop(name, None)

    def put(self, members: dict[str, Any], loaded: Mapping[str, Any]) -> None:
        """Give each of the members its loaded state."""
        used: set[int] = set()
        for name, member in members.items():
            try:
                value = self._put(member, loaded[name], used)
            except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise CheckpointError(f"{name} refuses its state: {type(error).__name__}: {error}") from error
            is_given = name in self._members and id(member) not in used
            members[name] = _become(member, value) if is_given and value is not member else value
            used.add(id(member))

    def _put(self, live: Any, loaded: Any, used: set[int]) -> Any:
        if isinstance(live, Composite):
            self._put(live._members(), loaded, used)
            return live
        if isinstance(loaded, Saved):
            load_state(live, loaded.state)
            return live
        if id(live) in used:  # One object in two places need not have had one value in both.
            return loaded
        if self._arrays.get(id(live)) is live or is_learned(live):
            if live is None or not (has_room(live, loaded) and _is_writable(live)):
                return loaded
            copy_into(live, loaded)
            used.add(id(live))
            return live
        if type(live) is not type(loaded) or id(loaded) in used:
            return loaded
        used.add(id(loaded))
        ours, theirs = _children(live), _children(loaded)
        changes = {
            key: self._put(ours[key], item, used)
            for key, item in theirs.items()
            if key in ours and type(item) not in ATOMS
        }
        if type(loaded) is tuple:
            return tuple((theirs | changes).values())
        for key, item in changes.items():
            (loaded if isinstance(loaded, dict | list) else theirs)[key] = item
        return loaded


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list) or type(value) is tuple:
        return dict(enumerate(value))
    return vars(value) if hasattr(value, "__dataclass_fields__") and hasattr(value, "__dict__") else {}


def _is_writable(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.flags.writeable)
    is_expanded = array.layout is torch.strided and array.numel() > 1 and 0 in array.stride()
    return not is_expanded and (array.is_leaf or not array.requires_grad)


def _become(member: Any, value: Any) -> Any:
    """The given member with the contents of `value` if it can take them, or else `value`."""
    if type(member) is not type(value) or isinstance(member, torch.Tensor | np.ndarray):
        return value
    if isinstance(member, dict | set):
        member.clear()
        member.update(value)  # A Counter adds, which comes to the same.
    elif isinstance(member, list | bytearray) or (isinstance(member, deque) and member.maxlen == value.maxlen):
        member.clear()
        member.extend(value)
    elif hasattr(member, "__dataclass_fields__") and not member.__dataclass_params__.frozen:
        for name in member.__dataclass_fields__:
            setattr(member, name, getattr(value, name))
    elif not _is_plain_object(member):
        return value
    if hasattr(member, "__dict__"):
        vars(member).clear()
        vars(member).update(vars(value))
    return member


def _is_plain_object(value: Any) -> bool:
    """Whether its `__dict__` is all that it is."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    hooks = ("__new__", "__reduce_ex__", "__reduce__", "__getstate__")
    is_default = all(getattr(kind, hook) is getattr(object, hook) for hook in hooks)
    return is_default and hasattr(value, "__dict__") and not getattr(kind, "__slots__", ())
