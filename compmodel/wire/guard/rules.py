"""The type guard: what a message may name.

The sender asks before it writes a name, so that every rank hears of a refusal. The receiver asks again.
"""

import enum
import functools
import importlib
import re
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from compmodel.reporting import name_type
from compmodel.wire.guard import tables
from compmodel.wire.guard.inspection import (
    Name,
    Sentinel,
    is_installed,
    is_named_by_pickle_hook,
    is_standard,
    name_of,
    used_names,
)
from compmodel.wire.lazy_imports import pending_modules

_CACHED_NAMES = 1024
# How many calls deep the guard reads. Look-ups are common far down in a library, where no argument reaches them.
_RUNS_CODE_DEPTH, _METHOD_DEPTH, _LOOKS_UP_DEPTH = 5, 3, 2
_NOT_CALLABLE = "is not one that a message may call"
_COPY_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


class Refusal(Exception):
    """The guard's reason, and either the class or function that `allow` would have to be given, or another remedy."""

    def __init__(self, reason: str, remedy: str = "", allowable: Any = None) -> None:
        super().__init__(f"{reason}. {remedy or remedy_of_allowing([allowable])}")
        self.reason, self.remedy, self.allowable = reason, remedy, allowable


def remedy_of_allowing(allowables: list[Any]) -> str:
    """The sentence that tells the user to allow these classes and functions."""
    return f"Call cm.allow({', '.join(item.__name__ for item in allowables)}) on every rank, or cm.allow_pickle()."


class Policy:
    """What this process has allowed beyond the rules, and the verdicts that it has reached."""

    def __init__(self) -> None:
        self.anything = False
        self.allowed: dict[Name, Any] = {}
        # Classes and functions that an import would not find: local ones, or a notebook's inside `spawn`.
        self.known: dict[Name, Any] = {}
        # The caches hold only what a module holds too, so that they keep nothing else alive.
        self.reducers: dict[type, Any] = {}
        """The classes whose instances have passed, each with our reducer, or `None` where pickle's will do."""
        self.named: dict[int, Any] = {}
        """The classes and functions that have passed and that pickle can name, by id."""
        self.resolved: dict[Name, Any] = {}
        """What this rank has found under the names in messages, and passed."""

    def remember(self, cache: dict[Any, Any], key: Any, entry: Any, named: Any) -> None:
        """Add an entry about a class or function to `reducers` or `named`."""
        if len(cache) > _CACHED_NAMES:  # The program keeps defining them anew.
            cache.clear()
        if is_importable(named):
            cache[key] = entry

    def changed(self) -> None:
        """Forget the verdicts reached so far."""
        self.reducers.clear()
        self.named.clear()
        self.resolved.clear()


policy = Policy()
_OWN_REBUILDERS: set[Any] = set()
# Reading code takes milliseconds, and its outcome does not depend on the policy.
_objections: "weakref.WeakKeyDictionary[Any, dict[Any, str | None]]" = weakref.WeakKeyDictionary()


def rebuilder[Function: Callable[..., Any]](function: Function) -> Function:
    """Let messages call one of the wire's own functions."""
    _OWN_REBUILDERS.add(function)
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

    Call it on every rank. A message can then run any code on this rank. Objects bound to their rank stay refused.
    """
    policy.anything = enabled
    policy.changed()


def is_importable(named: Any) -> bool:
    """Whether the name of a class or function leads to it."""
    module, qualname = name_of(named)
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found is named


def check(named: Any) -> None:
    """Raise `Refusal` unless a message may name this class or function."""
    name = name_of(named)
    if policy.anything or name in tables.STANDARD or policy.allowed.get(name) is named:
        return
    if _is_marker(named):
        return
    if isinstance(named, type):
        check_not_rank_bound(named)
        if objection := _cached(_objection_to_class, named):
            raise Refusal(f"{name_type(named)} {objection}", allowable=named)
    elif named not in _OWN_REBUILDERS and (objection := _cached(_objection_to_function, named)):
        remedy = "Call cm.allow_pickle() on every rank." if name[1].endswith("<lambda>") else ""
        raise Refusal(f"the function {name_type(named)} {objection}", remedy, named)


def _is_marker(named: Any) -> bool:
    """Whether it is a sentinel or a part of an annotation, such as `Literal` or a `type` alias. They run nothing."""
    return type(named) is Sentinel or (type(named).__module__ == "typing" and not isinstance(named, type))


def check_not_rank_bound(kind: type) -> None:
    """Raise `Refusal` if an instance would be wrong on another rank. `allow_pickle` does not lift this."""
    for base in kind.__mro__:
        if (remedy := tables.RANK_BOUND.get((base.__module__, base.__name__))) and kind not in policy.allowed.values():
            raise Refusal(f"{name_type(kind)} describes its own rank, and would be wrong on another", remedy)


def check_member(owner: Any, name: str) -> None:
    """Raise `Refusal` unless `owner.name` is an enum's member, or a method that may be part of a value."""
    if policy.anything:
        return
    member, kind = getattr(owner, name), owner if isinstance(owner, type) else type(owner)
    if isinstance(member, enum.Enum):
        return
    if getattr(member, "__self__", getattr(member, "__objclass__", None)) is owner and not name.startswith("__"):
        definer = next((base for base in kind.__mro__ if name in vars(base)), kind)
        # ZoneInfo's pickle calls a classmethod. Other standard methods could touch files, as `Path.unlink` does.
        if policy.allowed.get(name_of(kind)) is kind or name == "_unpickle":
            return
        if not is_standard(definer.__module__) and not _cached(
            _objection_to_method, getattr(member, "__func__", member)
        ):
            return
    raise Refusal(f"{name_type(kind)}.{name} is not a method that a message may call", "Call cm.allow_pickle().")


def _cached(judge: Callable[[Any], str | None], named: Any) -> str | None:
    try:
        verdicts = _objections.setdefault(named, {})
    except TypeError:  # Some compiled functions have no weak references. They have no code to read either.
        return judge(named)
    if judge not in verdicts:
        verdicts[judge] = judge(named)
    return verdicts[judge]


def _objection_to_class(kind: type) -> str | None:
    module = name_of(kind)[0]
    if is_standard(module):
        return None if issubclass(kind, BaseException) else "is not a value type, and is best left out"
    # A class that has a pickle hook beside its `__del__`, or below it, was written to be copied.
    for base in kind.__mro__ if hasattr(kind, "__del__") else ():
        if not vars(base).keys().isdisjoint(_COPY_HOOKS):
            break
        if "__del__" in vars(base):
            return "has __del__, so a copy could release what the original owns"
    # A message can call any class that it names. Of the program's own classes, only the bases are looked at.
    return _objection_to_use(kind, tables.RUNS_CODE, int(is_installed(module)))


def _objection_to_function(function: Any) -> str | None:
    module = name_of(function)[0]
    if is_standard(module) or _is_compmodel(module):
        return _NOT_CALLABLE
    # A rebuilder is trusted as far as a `__setstate__` is. Some find their class by its name.
    if is_named_by_pickle_hook(function):
        return _objection_to_use(function, tables.RUNS_CODE, _RUNS_CODE_DEPTH)
    if not is_installed(module):
        return _NOT_CALLABLE
    if word := tables.SUSPECT_WORDS.search(function.__name__.lower()):
        return f"has {word[0]!r} in its name, so a message may not call it"
    objection = _objection_to_use(function, tables.RUNS_CODE, _RUNS_CODE_DEPTH)
    return objection or _objection_to_use(function, tables.LOOKS_UP, _LOOKS_UP_DEPTH)


def _objection_to_method(method: Any) -> str | None:
    if not isinstance(method, types.FunctionType):
        return _NOT_CALLABLE if tables.SUSPECT_WORDS.search(method.__name__) else None
    module = name_of(method)[0]
    if _is_compmodel(module):
        return _NOT_CALLABLE
    return _objection_to_use(method, tables.RUNS_CODE, _METHOD_DEPTH) if is_installed(module) else None


def _objection_to_use(named: Any, pattern: re.Pattern[str], depth: int) -> str | None:
    used = next(filter(pattern.fullmatch, used_names(named, depth)), None)
    return used and f"uses {used}, so a message may not call it"


def _is_compmodel(module: str) -> bool:
    """A message that could name the guard's own parts could turn it off."""
    return module.partition(".")[0] == "compmodel"


@rebuilder
def member(owner: Any, name: str) -> Any:
    """What a message gets when it names `getattr`."""
    check_member(owner, name)
    return getattr(owner, name)


@rebuilder
def resolve(module: str, qualname: str) -> Any:
    """The object that a message names. Raises `Refusal` if this rank may not, or cannot, have it."""
    name = module, qualname
    if name == ("builtins", "getattr"):
        return member
    try:
        found = _import(module, qualname)
    except Refusal:
        if name not in policy.known:
            raise
        return resolve_known(module, qualname)
    if not (policy.anything or name in tables.STANDARD):
        # The verdict is on what was found: a name such as `mypackage.os.system` can lead anywhere.
        _check_found(found, name)
    policy.resolved[name] = found
    return found


@rebuilder
def resolve_known(module: str, qualname: str) -> Any:
    """As `resolve`, for what the sender could not import. It may be a wrapper that has an importable name."""
    if (module, qualname) not in policy.known:
        raise Refusal(f"this rank has not allowed {module}.{qualname}", "Call cm.allow on every rank.")
    check(found := policy.known[module, qualname])
    return found


def _check_found(found: Any, name: Name) -> None:
    if hasattr(found, "__qualname__") or _is_marker(found):
        check(found)
        return
    # An instance that is pickled by its name, such as `pandas.NA`.
    home = type(found).__module__
    may_be_called = is_installed(home) and not _objection_to_use(found, tables.RUNS_CODE, _RUNS_CODE_DEPTH)
    if is_standard(home) or _is_compmodel(home) or (callable(found) and not may_be_called):
        raise Refusal(f"{'.'.join(name)} is not something that a message may name", "Call cm.allow_pickle().")


def _import(module: str, qualname: str) -> Any:
    package = module.partition(".")[0]
    if not (module in sys.modules or policy.anything):
        pending = pending_modules()
        if is_standard(module):
            may_import = module in tables.STANDARD_MODULES or module in pending
        else:
            is_imported = package in sys.modules or any(name.partition(".")[0] == package for name in pending)
            may_import = (is_imported or is_installed(package)) and not module.endswith(".__main__")
        if not may_import:
            reason = f"{module}.{qualname} belongs to a package that this rank has not imported"
            raise Refusal(reason, f"Import {package}.")
    try:
        return functools.reduce(
            getattr, qualname.split("."), sys.modules.get(module) or importlib.import_module(module)
        )
    except (ImportError, AttributeError) as error:
        raise Refusal(f"this rank has no {module}.{qualname} ({error})", "Define it on every rank.") from None
