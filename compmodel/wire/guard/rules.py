"""The type guard: what a message may name.

The sender asks before it writes a name, so that every rank hears of a refusal. The receiver asks again.
"""

import enum
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from compmodel.reporting import name_type
from compmodel.wire.guard import tables

_REMEMBERED = 4096

Name = tuple[str, str]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Refusal(Exception):
    """The guard's reason and remedy, before the place in the value is known."""


class Policy:
    """What this process has allowed beyond the tables."""

    def __init__(self) -> None:
        self.anything = False
        self.allowed: dict[Name, Any] = {}
        # Classes and functions that an import would not find: local ones, or a notebook's inside `spawn`.
        self.known: dict[Name, Any] = {}
        # The types whose instances, and the classes that themselves, have passed and need no recipe of ours.
        self.plain_kinds: set[type] = set()
        self.plain_names: set[type] = set()

    def remember(self, passed: set[type], kind: type) -> None:
        """Add to one of those sets, which a program that keeps making classes must not fill."""
        if len(passed) > _REMEMBERED:
            passed.clear()
        passed.add(kind)

    def changed(self) -> None:
        """Forget the verdicts reached so far."""
        self.plain_kinds.clear()
        self.plain_names.clear()
        resolve.cache_clear()


policy = Policy()
_OWN_REBUILDERS: set[Name] = set()


def name_of(named: Any) -> Name:
    """The module and qualified name of a class or function."""
    return getattr(named, "__module__", None) or "builtins", named.__qualname__


def rebuilder(function: _Function) -> _Function:
    """Let messages call one of the wire's own functions."""
    _OWN_REBUILDERS.add(name_of(function))
    return function


def allow(*classes_or_functions: Callable[..., Any]) -> None:
    """Let values name these classes and functions, which the type guard would refuse. Call it on every rank.

    They travel by name, so they may be local to a function, but not lambdas.
    """
    for item in classes_or_functions:
        if not callable(item) or getattr(item, "__qualname__", "<lambda>").endswith("<lambda>"):
            raise TypeError(f"cm.allow takes classes and named functions, not {item!r}. For lambdas, cm.allow_pickle()")
    names = {name_of(item): item for item in classes_or_functions}
    policy.allowed.update(names)
    policy.known.update(names)
    policy.changed()


def allow_pickle(enabled: bool = True) -> None:
    """Turn the type guard off, and move all that cloudpickle can: lambdas, closures, local classes.

    Call it on every rank. A message can then run any code on this rank.
    """
    policy.anything = enabled
    policy.changed()


def check(named: Any) -> None:
    """Raise `Refusal` unless a message may name this class or function."""
    name = name_of(named)
    if policy.anything or name in tables.LISTED or name in _OWN_REBUILDERS or policy.allowed.get(name) is named:
        return
    remedy = f"Call cm.allow({named.__name__}) on every rank, or cm.allow_pickle()."
    if named.__name__ == "<lambda>":
        remedy = "Call cm.allow_pickle() on every rank."
    if not isinstance(named, type):
        raise Refusal(f"the function {name_type(named)} is not one that a message may call. {remedy}")
    if any(name_of(base) in tables.RANK_BOUND for base in named.__mro__):
        raise Refusal(
            f"{name_type(named)} describes its own rank, and would be wrong on another. Build it on each rank."
        )
    if _is_standard(name[0]) and not issubclass(named, BaseException):
        raise Refusal(
            f"{name_type(named)} is not one of the standard library's value types. Leave it out. Or: {remedy}"
        )
    if hasattr(named, "__del__"):
        raise Refusal(f"{name_type(named)} has __del__, so a copy could release what the original owns. {remedy}")


def check_member(owner: Any, name: str) -> None:
    """Raise `Refusal` unless `owner.name` is an enum's member, or a method that may be part of a value."""
    if policy.anything:
        return
    member, kind = getattr(owner, name), owner if isinstance(owner, type) else type(owner)
    is_own_method = getattr(member, "__self__", None) is owner and not name.startswith("__")
    # ZoneInfo's pickle calls a classmethod. Other standard methods could touch files, as `Path.unlink` does.
    is_harmless = not _is_standard(kind.__module__) or name == "_unpickle" or policy.allowed.get(name_of(kind)) is kind
    if not (isinstance(member, enum.Enum) or (is_own_method and is_harmless)):
        raise Refusal(f"{name_type(kind)}.{name} is not a method that a message may call. Call cm.allow_pickle().")


@rebuilder
def member(owner: Any, name: str) -> Any:
    """What a message gets when it names `getattr`."""
    check_member(owner, name)
    return getattr(owner, name)


@rebuilder
@functools.lru_cache(_REMEMBERED)
def resolve(module: str, qualname: str) -> Any:
    """The object that a message names. Raises `Refusal` if this rank may not, or cannot, have it."""
    name = module, qualname
    if name == ("builtins", "getattr"):
        return member
    found = policy.known.get(name) or _import(module, qualname)
    if policy.anything or name in tables.LISTED:
        return found
    # The verdict is on what was found: a name such as `mypackage.os.system` can lead anywhere.
    if hasattr(found, "__qualname__"):
        check(found)
    elif callable(found) or _is_standard(type(found).__module__):
        raise Refusal(f"{module}.{qualname} is not something that a message may name. Call cm.allow_pickle().")
    return found


def _import(module: str, qualname: str) -> Any:
    package = module.partition(".")[0]
    may_import = module in tables.LISTED_MODULES and _is_standard(module)
    may_import |= package in sys.modules and not _is_standard(module) and not module.endswith(".__main__")
    if not (module in sys.modules or may_import or policy.anything):
        raise Refusal(f"{module}.{qualname} belongs to a package that this rank has not imported. Import {package}.")
    try:
        return functools.reduce(
            getattr, qualname.split("."), sys.modules.get(module) or importlib.import_module(module)
        )
    except (ImportError, AttributeError) as error:
        raise Refusal(f"this rank has no {module}.{qualname} ({error}). Define it on every rank.") from None


def _is_standard(module: str) -> bool:
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return False
    # A user's own `code.py` or `profile.py` hides the standard one.
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))
