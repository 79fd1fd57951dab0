"""What passes between the parent of spawned ranks and the ranks: jobs one way, and outcomes the other."""

import contextlib
import io
import marshal
import pickle
import sys
import time
import traceback
import types
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from compmodel.errors import CollectiveTimeout, PeerError
from compmodel.wire import guard


class _Collector(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the classes and functions that go by value, which no import in the child would find."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file's name, which errors must give.
            return marshal.loads, (marshal.dumps(value),)
        recipe = super().reducer_override(value)
        if (
            recipe is not NotImplemented
            and isinstance(value, type | types.FunctionType)
            and value.__name__ != "<lambda>"
        ):
            self.by_value.append(value)
        return recipe


def pack_job(job: Any) -> bytes:
    """`job`, closures included, with this process's import path and what its type guard allows."""
    file = io.BytesIO()
    cloudpickle.dump(sys.path, file)
    pickler = _Collector(file)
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
            failure.pickled = cloudpickle.dumps(error)
        return failure

    def error(self) -> BaseException | None:
        """The exception itself, if it survives the trip."""
        with contextlib.suppress(Exception):
            return cloudpickle.loads(self.pickled) if self.pickled else None
        return None
