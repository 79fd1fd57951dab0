"""Builds a container like an old one, around new entries.

A container may have attributes beside its entries. Some are settings, which stay. Others follow from the entries, and
would be stale in a copy. So its own constructor builds the new one, and what that works out is told from a setting by
building the old one again. What its other methods work out cannot be renewed, so that is forgotten or refused.
"""

import builtins
import contextlib
import copy
import dataclasses
import dis
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from compmodel.errors import UnsupportedValueError
from compmodel.reporting import name_type

Entries = dict[Any, Any]
FrozenDict: Any = getattr(builtins, "frozendict", dict)
"""From Python 3.15."""
_ABSENT = object()
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__", "__setstate__")
_SETTERS = frozenset({"__setattr__", "__dict__", "setattr", "vars"})
# Python shares these, so that an attribute is such an entry proves nothing.
_SHARED = (type(None), bool, int, str, bytes)


def build_named_tuple(node: Any, entries: Entries) -> Any:
    """By name, as another rank may have its fields in another order."""
    return build_sequence(node, {index: entries[name] for index, name in enumerate(node._fields)})


def build_sequence(node: Any, entries: Entries) -> Any:
    """A list or a tuple."""
    cls = type(node)
    if cls is list or cls is tuple:
        return cls(entries.values())

    def construct(entries: Entries) -> Any:
        values = list(entries.values())
        make = getattr(cls, "_make", cls)
        built = _first_to_hold(entries, _positions, lambda: make(values), lambda: cls(*values))
        if built is None:
            built = list.__new__(cls) if issubclass(cls, list) else tuple.__new__(cls, values)
            if isinstance(built, list):
                list.extend(built, values)
        return built

    return _with_attributes(node, _positions(node), entries, construct)


def build_mapping(node: Any, entries: Entries) -> Any:
    """Any mapping but a plain dict."""
    cls, old = type(node), _items(node)

    def refilled(built: Any, entries: Entries) -> Any:
        for key, value in entries.items():
            built[key] = value
        return built

    def construct(entries: Entries) -> Any:
        built = _first_to_hold(entries, _items, lambda: cls(entries), lambda: cls(**entries))
        if built is not None:
            return built
        if isinstance(node, FrozenDict) and not isinstance(node, dict):
            return FrozenDict.__new__(cls, entries)
        # A dict holds its entries itself. Any other mapping's shallow copy may share them with the original.
        built = copy.copy(node) if isinstance(node, dict) else copy.deepcopy(node, {id(v): v for v in old.values()})
        if getattr(node, "__dict__", None) is node:
            built.__dict__ = built
        return refilled(built, entries)

    return _with_attributes(node, old, entries, construct)


def build_dataclass(node: Any, entries: Entries) -> Any:
    """Not through `__init__`: fields may be frozen or `init=False`, and `__post_init__` may change them."""
    cls = type(node)
    old = {}
    for field in dataclasses.fields(node):
        own = old[field.name] = getattr(node, field.name)
        has_changed = not field.init and field.default is None and entries.get(field.name, own) is not own
        if has_changed and field.name in _computed_by_methods(node.__class__)[1]:
            raise UnsupportedValueError(
                f"a {name_type(cls)} fills in its field {field.name} on demand, as a cache is, and a combination of "
                "caches would be stale. Make it a property or a cached_property, or else give it init=True."
            )
    post_init = getattr(cls, "__post_init__", None) if attributes_of(node).keys() - old.keys() else None
    if post_init and len(inspect.signature(post_init).parameters) > 1:
        raise UnsupportedValueError(
            f"a {name_type(cls)} has attributes beside its fields, and its __post_init__ cannot be run again to "
            "renew them, since it takes InitVars. Make the attributes fields or properties."
        )

    def filled(built: Any, entries: Entries) -> Any:
        for name, value in entries.items():
            object.__setattr__(built, str(name), value)
        return built

    def construct(entries: Entries) -> Any:
        built = filled(copy.copy(node), entries)
        for name in attributes_of(built).keys() - old.keys():
            object.__delattr__(built, name)
        if post_init:
            post_init(built)
        return filled(built, entries)

    return _with_attributes(node, old, entries, construct)


def _with_attributes(node: Any, old: Entries, entries: Entries, construct: Callable[[Entries], Any]) -> Any:
    """`construct(entries)`, with the settings of `node` and nothing that follows from its `old` entries."""
    built = construct(entries)
    attributes = attributes_of(node)
    if not attributes:
        return built
    aliases = {id(value): entries[key] for key, value in old.items() if key in entries and type(value) not in _SHARED}
    again = functools.cache(lambda: attributes_of(construct(old)))
    for name, value in attributes.items():
        if isinstance(getattr(type(node), name, None), functools.cached_property):
            vars(built).pop(name, None)
        elif name in old and value is old[name]:
            object.__setattr__(built, name, entries[name])
        elif id(value) in aliases:
            object.__setattr__(built, name, aliases[id(value)])
        elif _is_data(value) and name in again():
            continue
        elif _is_data(value, opaque_counts=False):
            with contextlib.suppress(AttributeError):
                object.__delattr__(built, name)
        elif _is_equal(value, fresh := again().get(name, _ABSENT)):
            continue
        elif not _may_be_stale(node, name, old, entries):
            object.__setattr__(built, name, value)
        elif fresh is _ABSENT:
            with contextlib.suppress(AttributeError):
                object.__delattr__(built, name)
        elif not (fresh is None or (type(fresh) in (dict, list, set) and not fresh)):  # Those are empty caches.
            raise UnsupportedValueError(
                f"a {name_type(type(node))} has changed its attribute {name} since it was made. That may follow from "
                "its entries, and would be stale in the result. Make it a property, a cached_property or an entry."
            )
    return built


def _may_be_stale(node: Any, name: str, old: Entries, entries: Entries) -> bool:
    """Whether an attribute is the class's own work, and not a setting, and the entries have changed."""
    is_private = name.startswith("_") and dataclasses.is_dataclass(node) and not isinstance(node, dict)
    has_changed = any(old.get(key, _ABSENT) is not value for key, value in entries.items())
    return has_changed and (is_private or name in _computed_by_methods(node.__class__)[0])


@functools.lru_cache(256)
def _computed_by_methods(cls: Any) -> tuple[set[str], set[str]]:
    """The attributes that a class sets outside its constructors, in methods that do more than store arguments.

    And of those, the ones that are set on demand: by a method that takes no arguments, and tests for `None`.
    """
    computed, on_demand = set(), set()
    for name, member in (item for base in cls.__mro__ for item in vars(base).items()):
        method = member.fget if isinstance(member, property) else member
        if isinstance(method, types.FunctionType) and name not in _CONSTRUCTORS:
            code = getattr(inspect.unwrap(method), "__code__", method.__code__)
            steps = list(dis.get_instructions(code))
            if any(step.opname.startswith(("BINARY_", "CALL")) for step in steps):
                names = {step.argval for step in steps if step.opname == "STORE_ATTR"}
                if _SETTERS.intersection(code.co_names):  # As a frozen class must.
                    names |= {constant for constant in code.co_consts if type(constant) is str}
                computed |= names
                if code.co_argcount == 1 and any(step.opname.endswith("_NONE") for step in steps):
                    on_demand |= names
    return computed, on_demand


def attributes_of(node: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    held = getattr(node, "__dict__", None)
    slots = {
        name: value for name in _slots_of(node.__class__) if (value := getattr(node, name, _ABSENT)) is not _ABSENT
    }
    return slots if held is None or held is node else {**held, **slots}


@functools.lru_cache(256)
def _slots_of(cls: type) -> list[str]:
    """Those of C classes too, such as `default_factory`. A tuple's are its entries."""
    members = (item for base in cls.__mro__ for item in vars(base).items()) if not issubclass(cls, tuple) else ()
    return [name for name, member in members if inspect.ismemberdescriptor(member) and not name.startswith("__")]


def _is_data(value: Any, opaque_counts: bool = True, depth: int = 4) -> bool:
    """Whether an attribute is a tensor or array, or a collection of those or of other objects, and so no setting."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return True
    if not (depth and isinstance(value, dict | list | tuple)):
        return False
    items = list(value.values() if isinstance(value, dict) else value)
    is_opaque = opaque_counts and not all(callable(item) or type(item).__module__ == "builtins" for item in items)
    return is_opaque or any(_is_data(item, opaque_counts, depth - 1) for item in items)


def _is_equal(first: Any, second: Any) -> bool:
    """NaN equals NaN here."""
    return type(first) is type(second) and (first is second or repr(first) == repr(second) or (first == second) is True)


def _positions(sequence: Any) -> Entries:
    return dict(enumerate(sequence))


def _items(mapping: Any) -> Entries:
    return {key: mapping[key] for key in mapping}


def _first_to_hold(entries: Entries, read: Callable[[Any], Entries], *constructors: Callable[[], Any]) -> Any:
    """The first container that has exactly these entries. A constructor may mean something else by its arguments."""
    for constructor in constructors:
        with contextlib.suppress(Exception):
            found = read(built := constructor())
            if found.keys() == entries.keys() and all(found[key] is value for key, value in entries.items()):
                return built
    return None
