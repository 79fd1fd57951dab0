"""How classes and functions are written into a message."""

import functools
import importlib
import sys
import types
from typing import Any

import cloudpickle

from compmodel.reporting import name_type
from compmodel.wire import guard
from compmodel.wire.guard import tables

_SINGLETON_TYPES = (types.NoneType, types.EllipsisType, types.NotImplementedType)
_METHOD_TYPES = (types.MethodType, types.BuiltinMethodType)
NAMED_TYPES = (type, types.FunctionType, *_METHOD_TYPES)


def reduce_named(named: Any) -> Any:
    """Pickle's recipe for a class, function or method, or `NotImplemented` where its own will do."""
    if named is getattr or named in _SINGLETON_TYPES:  # The receiver guards each use of `getattr`.
        return NotImplemented
    if (listed := _activations().get(id(named))) is not None:
        return guard.resolve, listed
    owner = named.__self__ if isinstance(named, _METHOD_TYPES) else None
    if owner is not None and not isinstance(owner, types.ModuleType):
        guard.check_member(owner, named.__name__)
        return NotImplemented
    guard.check(named)
    name = guard.name_of(named)
    if guard.policy.anything and (name[0] == "__main__" or not _is_importable(named)):
        return own_or_copy, (*name, cloudpickle.dumps(named))
    if _is_importable(named):
        return NotImplemented
    if guard.policy.known.get(name) is named or guard.policy.allowed.get(name) == named:
        return guard.resolve, name
    raise guard.Refusal(
        f"{name_type(named)} cannot be found by its name. Define it at the top of a module, "
        f"or call cm.allow({named.__name__}) on every rank, or cm.allow_pickle()."
    )


def own_or_copy(module: str, qualname: str, pickled: bytes) -> Any:
    """This rank's own class or function of that name, so that `isinstance` holds, or else the sender's.

    Only `allow_pickle` lets a message call this.
    """
    try:
        return guard.resolve(module, qualname)
    except guard.Refusal:
        return cloudpickle.loads(pickled)


def _is_importable(named: Any) -> bool:
    module, qualname = guard.name_of(named)
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found is named


@functools.cache
def _activations() -> dict[int, guard.Name]:
    # Many are builtins whose own names lead to torch's private modules.
    return {id(getattr(importlib.import_module(module), name)): (module, name) for module, name in tables.ACTIVATIONS}
