"""Pickles the classes and functions that no import would find by value: for `spawn`, and under `allow_pickle`.

cloudpickle does most of it. This adds what it loses or fails on: slots, file names, deferred annotations, lazy imports,
and the objects that pickle only knows by name.
"""

import contextlib
import marshal
import sys
import types
import typing
from typing import Any

import cloudpickle

from compmodel.wire.encode.recipes import recipe_of
from compmodel.wire.guard import Sentinel, is_importable
from compmodel.wire.lazy_imports import LazyImport, load_submodules

if sys.version_info >= (3, 14):
    import annotationlib


class DefinitionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What it writes, plain `pickle` reads."""

    def reducer_override(self, value: Any) -> Any:
        """The recipe for a definition that goes by value, or for one of its parts."""
        kind = type(value)
        if kind is types.FunctionType:
            return NotImplemented if _is_found_by_import(value) else super().reducer_override(_stand_in(value))
        if issubclass(kind, type):
            recipe = super().reducer_override(value)
            return _completed(value, *recipe) if recipe is not NotImplemented and len(recipe) > 2 else recipe
        if kind in _PARTS:
            return _PARTS[kind](value)
        if kind in _KNOWN_BY_NAME and not _is_found_by_import(value):
            return _KNOWN_BY_NAME[kind](value)
        return NotImplemented


def _is_found_by_import(value: Any) -> bool:
    module = f"{value.__module__}."
    is_excepted = any(module.startswith(f"{name}.") for name in cloudpickle.list_registry_pickle_by_value())
    return module != "__main__." and not is_excepted and is_importable(value)


def _annotations(owner: Any) -> dict[str, Any]:
    """A name that is not defined, as under `TYPE_CHECKING`, stays a forward reference."""
    if sys.version_info >= (3, 14):
        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return dict(vars(owner).get("__annotations__", {}) if isinstance(owner, type) else owner.__annotations__)


def _stand_in(function: types.FunctionType) -> types.FunctionType:
    """The same function, with annotations that can be read, and with the lazy imports that it uses carried out."""
    namespace, names = function.__globals__, _names_in(function.__code__)
    for name in names & namespace.keys():
        if type(namespace[name]) is LazyImport:
            with contextlib.suppress(ImportError):  # It stays lazy, and fails where it is used.
                namespace[name] = namespace[name].resolve()
        if type(namespace[name]) is types.ModuleType:
            load_submodules(namespace[name], names)
    copy = types.FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__
    )
    for name in ("__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = _annotations(function)
    return copy


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if type(inner) is types.CodeType))


def _completed(cls: type, make: Any, arguments: Any, state: Any, *rest: Any) -> Any:
    """cloudpickle's recipe for a class, with what must be in its body when it is made, and with its annotations."""
    if arguments[0] is type(cls):  # An enum has a recipe of another form.
        arguments[3]["__qualname__"] = cls.__qualname__
        if "__slots__" in vars(cls) and typing.NamedTuple not in arguments[2]:  # That base sets its own.
            arguments[3]["__slots__"] = vars(cls)["__slots__"]
    state[0].pop("__annotations_cache__", None)
    if annotations := _annotations(cls):
        state[0]["__annotations__"] = annotations
    return make, arguments, state, *rest


def _reduce_alias(alias: Any) -> Any:
    """Its value follows as its state, since that may refer to the alias."""
    prefixes = {typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
    parameters = [prefixes.get(type(each), "") + each.__name__ for each in alias.__type_params__]
    holder: list[Any] = []
    try:
        value = alias.__value__
    except NameError:  # It names something under `TYPE_CHECKING`.
        value = Any
    return _alias, (alias.__module__, alias.__name__, parameters, holder), (holder, value), None, None, _fill_alias


def _alias(module: str, name: str, parameters: list[str], holder: list[Any]) -> Any:
    """Only the statement makes an alias whose value is read later."""
    namespace = {"__name__": module, "__holder__": holder}
    exec(f"type {name}{f'[{", ".join(parameters)}]' if parameters else ''} = __holder__[0]", namespace)
    return namespace[name]


def _fill_alias(alias: Any, state: tuple[list[Any], Any]) -> None:
    state[0].append(state[1])


def _sentinel(module: str, name: str, text: str) -> Any:
    """This process's own, if it has one, so that `is` holds."""
    if type(own := getattr(sys.modules.get(module), name, None)) is Sentinel:
        return own
    made = Sentinel(name, repr=text)
    made.__module__ = module
    return made


def _new_type(module: str, name: str, base: Any) -> Any:
    made: Any = typing.NewType(name, base)  # type: ignore[misc, valid-newtype, unused-ignore]
    made.__module__ = module
    return made


def _failing_import(name: str) -> Any:
    namespace: dict[str, Any] = {}
    exec(f"lazy import {name}", namespace)
    return namespace[name.partition(".")[0]]


_PARTS: dict[Any, Any] = {
    # cloudpickle would drop the file's name, which errors must give.
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    typing.ForwardRef: recipe_of,
    LazyImport: lambda lazy: (_failing_import, (repr(lazy).split("'")[1],)),
}
_KNOWN_BY_NAME: dict[Any, Any] = {
    typing.TypeAliasType: _reduce_alias,
    typing.NewType: lambda made: (_new_type, (made.__module__, made.__name__, made.__supertype__)),
    typing.ParamSpec: lambda variable: (typing.ParamSpec, (variable.__name__,)),
    typing.TypeVarTuple: lambda variable: (typing.TypeVarTuple, (variable.__name__,)),
    Sentinel: lambda made: (_sentinel, (made.__module__, made.__name__, repr(made))),
}
