"""Python 3.15's `lazy import`. On earlier versions there is never one to find."""

import contextlib
import importlib
import sys
import types
from collections.abc import Collection
from typing import Any

LazyImport: Any = getattr(types, "LazyImportType", None)


def pending_modules() -> list[str]:
    """The names that the program has imported lazily, and not used yet."""
    return list(getattr(sys, "lazy_modules", ()))


def load_submodules(package: types.ModuleType, attributes: Collection[str]) -> None:
    """Carry out the lazy imports that code would set off by reading `attributes` below `package`."""
    prefix = f"{vars(package).get('__name__')}."
    for name in pending_modules():
        if name.startswith(prefix) and all(part in attributes for part in name.removeprefix(prefix).split(".")):
            with contextlib.suppress(ImportError):  # `lazy from package import function` is listed in the same way.
                importlib.import_module(name)
