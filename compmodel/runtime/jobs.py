"""What passes between the parent of spawned ranks and the ranks: jobs one way, and outcomes the other.

The main script is never run again. Its definitions go to a new process by value, and take their names in that one's
`__main__`. They come back by name, as the parent's own.
"""

import contextlib
import io
import os
import pickle
import sys
import time
import traceback
import types
import typing
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any

from compmodel.errors import CollectiveTimeout, PeerError
from compmodel.wire import guard
from compmodel.wire.definitions import DefinitionPickler

_DEFINITIONS = (type, types.FunctionType, typing.TypeAliasType, typing.NewType, *filter(None, [guard.Sentinel]))


def _is_of_main(value: Any) -> bool:
    return issubclass(type(value), _DEFINITIONS) and value.__module__ == "__main__" and guard.is_importable(value)


class _ToChild(DefinitionPickler):
    """Notes the classes and functions that go by value, which no import in the child would find."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        recipe = super().reducer_override(value)
        if recipe is NotImplemented:
            return recipe
        if isinstance(value, type | types.FunctionType) and value.__name__ != "<lambda>":
            self.by_value.append(value)
        if _is_of_main(value) and "." not in (name := guard.name_of(value)[1]):
            make, arguments, state, _, _, set_state = (*recipe, None, None, None, None)[:6]
            return make, arguments, (name, set_state, state), None, None, _define_in_main
        return recipe


def _define_in_main(value: Any, definition: tuple[str, Any, Any]) -> None:
    name, set_state, state = definition
    if set_state:
        set_state(value, state)
    setattr(sys.modules["__main__"], name, value)


class _ToParent(DefinitionPickler):
    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if _is_of_main(value) else super().reducer_override(value)


def share_definitions_with_children() -> None:
    """Have `multiprocessing` pass on what this rank got by value, such as a dataset's class to a loader's worker."""
    pid = os.getpid()

    def reducer_override(pickler: Any, value: Any) -> Any:
        if os.getpid() != pid:  # A forked child talks to its parent, which has the names.
            return NotImplemented
        # One for each message, so that its functions share their globals.
        by_value = vars(pickler).get("by_value") or vars(pickler).setdefault("by_value", _ToChild(io.BytesIO()))
        recipe, kind = by_value.reducer_override(value), type(value)
        is_begun = by_value.by_value or by_value.globals_ref
        if recipe is NotImplemented and is_begun and kind not in pickler.dispatch_table:
            return by_value.dispatch_table.get(kind, lambda _: NotImplemented)(value)  # Cells, modules, properties.
        return recipe

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign, assignment, unused-ignore]


def pack_outcome(outcome: Any) -> bytes:
    """A rank's result or exception, which its parent reads with `pickle.loads`."""
    file = io.BytesIO()
    _ToParent(file).dump(outcome)
    return file.getvalue()


def pack_job(job: Any) -> bytes:
    """`job`, closures included, with this process's import path and what its type guard allows."""
    file = io.BytesIO()
    pickle.dump(sys.path, file)
    pickler = _ToChild(file)
    pickler.dump((job, guard.policy.allowed, guard.policy.anything))
    pickler.dump(list(pickler.by_value))
    return file.getvalue()


def unpack_job(data: bytes) -> Any:
    """The job. Its classes can then travel between the ranks by name, as they could have in the parent."""
    file = io.BytesIO(data)
    sys.path += [entry for entry in pickle.load(file) if entry not in sys.path]
    unpickler = pickle.Unpickler(file)
    job, allowed, anything = unpickler.load()
    guard.policy.known.update({guard.name_of(named): named for named in unpickler.load()})
    guard.allow(*allowed.values())
    guard.allow_pickle(anything or guard.policy.anything)
    return job


@dataclass(order=True)
class Failure:
    """How a rank failed. The least of several is the one to blame."""

    follows_another: bool
    at: float
    text: str = field(compare=False)
    pickled: bytes | None = field(default=None, compare=False)

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """The failure of a rank that raised `error`."""
        failure = cls(
            isinstance(error, PeerError | CollectiveTimeout),
            time.monotonic(),
            "".join(traceback.format_exception(error)),
        )
        with contextlib.suppress(Exception):  # The traceback says enough.
            failure.pickled = pack_outcome(error)
        return failure

    def error(self) -> BaseException | None:
        """The exception itself, if it survives the trip."""
        with contextlib.suppress(Exception):
            return pickle.loads(self.pickled) if self.pickled else None
        return None
