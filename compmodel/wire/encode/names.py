"""How classes and functions are written into a message."""

import io
import pickle
import types
from typing import Any

from compmodel.reporting import name_type
from compmodel.wire import guard
from compmodel.wire.definitions import DefinitionPickler

_SINGLETON_TYPES = (types.NoneType, types.EllipsisType, types.NotImplementedType)
_METHOD_TYPES = (types.MethodType, types.BuiltinMethodType)
NAMED_TYPES = (type, types.FunctionType, types.MethodDescriptorType, *_METHOD_TYPES)


def owner_of(named: Any) -> Any:
    """The object or class that a method belongs to, or `None` for a class or a function."""
    if isinstance(named, types.MethodDescriptorType):
        return named.__objclass__
    owner = named.__self__ if isinstance(named, _METHOD_TYPES) else None
    return None if isinstance(owner, types.ModuleType) else owner


def reduce_named(named: Any) -> Any:
    """Pickle's recipe for a class, function or method, or `NotImplemented` where its own will do."""
    if named is getattr or named in _SINGLETON_TYPES:  # The receiver guards each use of `getattr`.
        return NotImplemented
    if (owner := owner_of(named)) is not None:
        guard.check_member(owner, named.__name__)
        return NotImplemented
    guard.check(named)
    name = guard.name_of(named)
    is_importable, is_known = guard.is_importable(named), guard.policy.known.get(name) is named
    if guard.policy.anything and (name[0] == "__main__" or not is_importable):
        # A wrapper has the name of the function that it wraps, so a name counts only if it leads to `named` here.
        if not (is_importable or is_known):
            return pickle.loads, (_by_value(named),)
        return own_or_copy, (guard.resolve if is_importable else guard.resolve_known, name, _by_value(named))
    if is_importable:
        return NotImplemented if name[1] == named.__qualname__ else (guard.resolve, name)
    if is_known:
        return guard.resolve_known, name
    raise guard.Refusal(
        f"{name_type(named)} cannot be found by its name, since it is not at the top of a module", allowable=named
    )


def own_or_copy(resolve: Any, name: guard.Name, pickled: bytes) -> Any:
    """This rank's own class or function of that name, so that `isinstance` holds, or else the sender's.

    Only `allow_pickle` lets a message call this.
    """
    try:
        return resolve(*name)
    except guard.Refusal:
        return pickle.loads(pickled)


class _CodePickler(DefinitionPickler):
    """Pickles a function's code. Its closure and globals may hold objects that are bound to this rank."""

    def reducer_override(self, value: Any) -> Any:
        guard.check_not_rank_bound(type(value))
        return super().reducer_override(value)


def _by_value(named: Any) -> bytes:
    file = io.BytesIO()
    _CodePickler(file).dump(named)
    return file.getvalue()
