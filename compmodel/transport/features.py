"""What a system can deny, and a job can do without. Nothing is off in silence: `show_config` and `doctor` name it."""

import contextlib
import os
from collections.abc import Iterator

from compmodel.errors import SetupError
from compmodel.transport.procfs import Handle, memory_file

_ON_MEMORY_FILES = ("compmodel status", "wide slots", "messages in shared memory")
_failures: dict[str, str] = {}


@contextlib.contextmanager
def noting_failure(feature: str) -> Iterator[None]:
    """If the system refuses what the block asks of it, record why `feature` is missing, and go on."""
    try:
        yield
    except OSError as error:
        note_failure(feature, str(error))


def note_failure(feature: str, reason: str) -> None:
    """Record why `feature` is missing."""
    _failures[feature] = reason


def missing() -> dict[str, str]:
    """Each feature that has failed in this process, or would, with the reason."""
    try:
        with memory_file("compmodel", 1) as file, Handle.of(file).open():
            return dict(_failures)
    except OSError as error:
        return dict.fromkeys(_ON_MEMORY_FILES, str(error)) | _failures


def switched_off(variable: str) -> str | None:
    """`NAME=value`, if that variable of the environment turns a feature off."""
    setting = os.environ.get(variable, "").strip().lower()
    if setting in ("0", "false", "no", "off"):
        return f"{variable}={setting}"
    if setting not in ("", "1", "true", "yes", "on"):
        raise SetupError(f"{variable}={setting!r} is neither 0 nor 1")
    return None
