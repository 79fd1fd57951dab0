"""What the type guard finds out about a class or function: where it comes from, and what its code uses.

Code is read from its bytecode, and never run. A call whose target is only known at run time is not seen. The lazy
imports that it uses are carried out, so that a verdict does not depend on what a rank has run so far.
"""

import builtins
import contextlib
import copyreg
import dis
import functools
import importlib.metadata
import importlib.util
import inspect
import pathlib
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from compmodel.tree.containers import FrozenDict
from compmodel.wire.lazy_imports import LazyImport, load_submodules

_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__")
_CONSTRUCTORS = ("__new__", "__init__")
_READS = ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
# A larger collection is data, and not a table of functions.
_LONGEST_TABLE = 256

_MAPPINGS = (dict, FrozenDict, types.MappingProxyType)

Sentinel: Any = getattr(builtins, "sentinel", None)
"""From Python 3.15."""
Name = tuple[str, str]
_Function = tuple[types.FunctionType, type | None]


def name_of(named: Any) -> Name:
    """The module and qualified name of a class or function, or of a sentinel or a type alias."""
    module, short = str(getattr(named, "__module__", None) or "builtins"), getattr(named, "__name__", "")
    # The qualified name of `torch.add` leads to a private class.
    qualified = getattr(named, "__qualname__", short)
    is_global = short != qualified and getattr(sys.modules.get(module), "__dict__", {}).get(short) is named
    return module, short if is_global else qualified


def is_standard(module: str) -> bool:
    """Whether a module belongs to the standard library."""
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return False
    # A user's own `code.py` or `profile.py` hides the standard one.
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


def is_installed(module: str) -> bool:
    """Whether a module belongs to a package that pip or conda installed."""
    package = module.partition(".")[0]
    return package != "__main__" and not is_standard(package) and _has_distribution(package)


@functools.lru_cache(256)
def _has_distribution(package: str) -> bool:
    try:
        spec = importlib.util.find_spec(package)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        # An editable install lies elsewhere, and is known by its metadata.
        return bool(re.search(r"/(site|dist)-packages/", str(places)) or importlib.metadata.version(package))
    except (ImportError, ValueError):
        return False


def is_named_by_pickle_hook(function: Any) -> bool:
    """Whether a `__reduce__` in the function's own module, or a reducer given to `copyreg`, refers to it."""
    if not isinstance(function, types.FunctionType):
        return False
    namespace = function.__globals__
    members = [m for v in list(namespace.values()) for m in (vars(v).values() if issubclass(type(v), type) else [v])]
    codes = [code for f in _defined_in(namespace, members) for code in _codes(f.__code__)]
    hooks = [code for code in codes if code.co_name in _PICKLE_HOOKS]
    hooks += [reducer.__code__ for reducer in _defined_in(namespace, copyreg.dispatch_table.values())]
    return any(function.__name__ in hook.co_names for hook in hooks)


def _defined_in(namespace: dict[str, Any], values: Iterable[Any]) -> list[types.FunctionType]:
    return [value for value in values if type(value) is types.FunctionType and value.__globals__ is namespace]


def used_names(named: Any, depth: int) -> Iterator[str]:
    """The full names of `named`, and of what it uses within `depth` calls. For a class, what calling it runs.

    The standard library's own code is not read. A module that is yet to be imported is given as `unread.<module>`.
    """
    seen: set[_Function] = set()
    level = list(_expand(named, (*_CONSTRUCTORS, "__call__"), {}))
    for remaining in range(depth, -1, -1):
        found, level = level, []
        for item in found:
            if isinstance(item, str):
                yield item
            elif item not in seen:
                seen.add(item)
                if "." not in item[0].__qualname__:  # A method's name says little, as `Module.eval` shows.
                    yield _full_name(item[0])
                level += _uses(*item) if remaining else ()


def _uses(function: types.FunctionType, owner: type | None) -> Iterator[str | _Function]:
    """What one function refers to. `owner` is the class whose other methods it may call."""
    bodies = [
        [s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG"] for code in _codes(function.__code__)
    ]
    attributes = sorted({s.argval for steps in bodies for s in steps if s.opname in _READS}.union(_CONSTRUCTORS))
    owner = owner or function.__globals__.get(function.__qualname__.partition(".")[0])
    values = [owner, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            values.append(cell.cell_contents)
    for steps in bodies:
        for index, step in enumerate(steps):
            if step.opname == "LOAD_GLOBAL" and not (step.argval == "getattr" and _has_fixed_name(steps, index)):
                values.append(function.__globals__.get(step.argval, vars(builtins).get(step.argval)))
            elif step.opname == "IMPORT_NAME":
                module = "." * steps[index - 2].argval + step.argval
                with contextlib.suppress(ImportError):
                    module = importlib.util.resolve_name(module, function.__globals__.get("__package__"))
                members = steps[index - 1].argval
                if is_standard(module):  # A member may be a module that is yet to be imported.
                    yield from (f"{module}.{name}" for name in members or () if _is_unimported(module, name))
                # `import os.path` binds `os`.
                for bound in {module, module if members else module.partition(".")[0]}:
                    if bound in sys.modules:
                        values.append(sys.modules[bound])
                    elif is_standard(bound):
                        yield from (f"{bound}.{name}" for name in attributes)
                    else:
                        yield f"unread.{bound}"
    seen: dict[int, Any] = {}
    for value in values:
        yield from _expand(value, attributes, seen)


def _is_unimported(module: str, name: str) -> bool:
    return name not in getattr(sys.modules.get(module), "__dict__", ())


def _has_fixed_name(steps: list[dis.Instruction], start: int) -> bool:
    """Whether the `getattr` at `start` is called as `getattr(a.b, "constant")`."""
    owner, *rest = (step.opname for step in steps[start + 1 : start + 8])
    return owner.count("LOAD") == 1 and next((op for op in rest if op != "LOAD_ATTR"), None) == "LOAD_CONST"


def _expand(
    value: Any, attributes: Sequence[str], seen: dict[int, Any], owner: type | None = None
) -> Iterator[str | _Function]:
    """What code may call if it holds `value`, and reads any of `attributes` from it."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    # By `type`, since `isinstance` and `getattr` would run the code of lazy modules and proxies.
    kind, parts = type(value), []
    if value is sys.modules:
        yield "sys.modules"
    elif kind is LazyImport:
        with contextlib.suppress(ImportError):  # Then the code cannot use it either.
            parts = [value.resolve()]
    elif issubclass(kind, types.ModuleType):
        load_submodules(value, attributes)
        namespace = vars(value)
        parts = [namespace.get(name) for name in attributes]
        if is_standard(module := str(namespace.get("__name__"))):  # What its `__getattr__` would import.
            yield from (f"{module}.{n}" for n in namespace.get("__all__", ()) if n in attributes and n not in namespace)
    elif kind in _MAPPINGS or kind in (list, tuple, set, frozenset):
        parts = list(value.values() if kind in _MAPPINGS else value) if len(value) <= _LONGEST_TABLE else []
    elif issubclass(kind, pathlib.PurePath):
        parts = [kind]
    elif kind in (types.MethodType, classmethod, staticmethod, functools.partial):
        parts = [value.func if kind is functools.partial else value.__func__]
    elif kind is types.FunctionType:  # `functools.wraps` changes `__module__`, but not the globals.
        yield _full_name(value) if is_standard(str(value.__globals__.get("__name__"))) else (value, owner)
        parts = [vars(value).get("__wrapped__")]
    elif kind is types.BuiltinFunctionType:
        yield _full_name(value)
    elif issubclass(kind, type):
        owner = value
        for base in () if issubclass(value, BaseException) else value.__mro__:
            if is_standard(name_of(base)[0]):
                yield _full_name(base)
                yield from (f"{_full_name(base)}.{name}" for name in attributes if name in vars(base))
            else:
                parts += [vars(base).get(name) for name in attributes]
    elif callable(value) and not kind.__module__.startswith("numpy"):  # numpy's wrappers are operations on arrays.
        parts = [inspect.getattr_static(value, name, None) for name in ("__wrapped__", "__call__")]
    for part in parts:
        yield from _expand(part, attributes, seen, owner)


def _full_name(named: Any) -> str:
    return ".".join(name_of(named))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions and classes defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
