"""The classes and functions that a checkpoint may name.

The type guard is for ranks that trust each other, and lets pass what it finds no fault in. A file may come from anyone,
so here nothing passes unless it is known.
"""

import dataclasses
import enum
import importlib
import sys
from collections.abc import Mapping
from typing import Any

from compmodel.checkpoints.errors import CheckpointError
from compmodel.wire import guard
from compmodel.wire.guard.inspection import is_installed, is_standard

_PATHS = "Path PosixPath PurePath PurePosixPath PureWindowsPath WindowsPath"
_VALUE_TYPES = {
    "argparse": "Namespace",
    "builtins": "bool bytearray bytes complex dict float frozendict frozenset int list range set slice str tuple",
    "collections": "ChainMap Counter OrderedDict UserDict UserList defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": _PATHS,
    "re": "_compile",
    "torch": "Size device",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
}
_HOOKS = ("__new__", "__init__", "__post_init__", "__setattr__", "__setstate__", "__del__", "_missing_")
_KNOWN = {f"{module}:{name}" for module, names in _VALUE_TYPES.items() for name in names.split()}


def name_of(named: Any) -> str:
    """`module:qualname`."""
    module, qualname = guard.name_of(named)
    # A script has another name in a process that multiprocessing has started, and so has pathlib in Python 3.13.
    return {"__mp_main__": "__main__", "pathlib._local": "pathlib"}.get(module, module) + f":{qualname}"


def check_findable(named: Any) -> None:
    """Raise `ValueError` unless a later run can be trusted to find a class or function by its name."""
    if named is getattr:
        raise ValueError("it holds a method, or something else that is only found by running code")
    if not (guard.is_importable(named) or guard.policy.allowed.get(guard.name_of(named)) is named):
        raise ValueError(f"{named.__qualname__} is not found by its name. Define it at the top level of a module")


def find(name: str, held: Mapping[str, Any]) -> Any:
    """What a name stands for. `held` has those that the program's own state uses."""
    module, _, qualname = name.partition(":")
    if name in held:
        return held[name]
    if name in _KNOWN and hasattr(home := importlib.import_module(module), qualname):
        return getattr(home, qualname)
    for allowed in guard.policy.allowed.values():
        if name_of(allowed) == name:
            return allowed
    found: Any = sys.modules.get(module)
    for step in qualname.split("."):  # Not `getattr`, which can import.
        found = vars(found).get(step) if hasattr(found, "__dict__") else None
    if _is_record(found):
        return found
    raise CheckpointError(
        f"it names {module}.{qualname}, which loading would call, and which is no part of this program's state. "
        f"If you trust the checkpoint, first call cm.allow({qualname})."
    )


def _is_record(kind: Any) -> bool:
    """Whether it is one of the program's own dataclasses, named tuples or enums, and is made by none of its code."""
    if not isinstance(kind, type) or is_standard(kind.__module__) or is_installed(kind.__module__):
        return False
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    if not (is_named_tuple or dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)):
        return False
    hooks = (getattr(kind, name, None) for name in _HOOKS)
    return all(map(_is_generated, filter(None, hooks)))


def _is_generated(hook: Any) -> bool:
    code = getattr(hook, "__code__", None)
    return code is None or code.co_filename == "<string>" or is_standard(hook.__module__)
