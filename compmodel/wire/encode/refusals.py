"""Says why a value cannot travel, where in it the trouble sits, and what to do."""

import contextlib
from collections.abc import Iterable
from typing import Any

from compmodel import limits
from compmodel.errors import UnsupportedValueError
from compmodel.reporting import name_path, name_type
from compmodel.tree import children
from compmodel.wire.encode.names import NAMED_TYPES
from compmodel.wire.encode.pickler import Pickler
from compmodel.wire.encode.recipes import recipe_of
from compmodel.wire.guard import Refusal, remedy_of_allowing

_DEEPEST_PATH = 32
_SKIPPED: Any = tuple, ()


def too_deep() -> UnsupportedValueError:
    """The error for a value that ran out of stack."""
    return UnsupportedValueError(
        f"the value is nested too deeply (the limit is {limits.MAX_NESTING} levels), or holds itself where "
        "that cannot be followed. Flatten it."
    )


def refusal_to_send(value: Any, error: BaseException) -> UnsupportedValueError:
    """The error for a value that `error` kept from being encoded."""
    if isinstance(error, RecursionError):
        return too_deep()
    path, culprit = _locate(value)
    if not isinstance(error, Refusal):
        error = Refusal(
            f"a {name_type(type(culprit))} could not be pickled ({type(error).__name__}: {error})",
            "Leave it out, or send the data that it is made from.",
        )
    survey = _Survey(error)
    with contextlib.suppress(Exception):  # What it has found by then is still worth saying.
        survey.dump(value)
    first, *others = refusals = survey.refusals.values()
    sentences = [f"cannot send {name_path(path)}: {first.reason}.", *(f"Also, {other.reason}." for other in others)]
    sentences += dict.fromkeys(refusal.remedy for refusal in refusals if refusal.remedy)
    if allowables := [refusal.allowable for refusal in refusals if not refusal.remedy]:
        sentences.append(remedy_of_allowing(allowables))
    return UnsupportedValueError(" ".join(sentences))


class _Survey(Pickler):
    """Goes on past each refusal, as if it had been allowed, so that one error can list them all."""

    def __init__(self, first: Refusal) -> None:
        super().__init__(lambda chunk: None)
        self.refusals = {first.reason: first}

    def reducer_override(self, value: Any) -> Any:
        try:
            recipe = super().reducer_override(value)
        except Refusal as refusal:
            self.refusals.setdefault(refusal.reason, refusal)
            if refusal.remedy or refusal.allowable is value:
                return _SKIPPED
            recipe = NotImplemented
        except Exception:
            return _SKIPPED
        if recipe is not NotImplemented or isinstance(value, NAMED_TYPES):
            return recipe
        try:
            return recipe_of(value)
        except Exception:
            return _SKIPPED


def refusal_to_rebuild(sender: int, error: BaseException) -> UnsupportedValueError:
    """The error for a message that `error` kept from being decoded."""
    reason = error if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
    return UnsupportedValueError(f"cannot rebuild the value from rank {sender}: {reason}")


def _locate(value: Any) -> tuple[list[object], Any]:
    """Follow the parts that cannot be pickled alone, down to the innermost."""
    path: list[object] = []
    seen = {id(value)}
    while len(path) < _DEEPEST_PATH:
        failing = next(((step, part) for step, part in _parts(value) if id(part) not in seen and _fails(part)), None)
        if failing is None:
            break
        step, value = failing
        path.append(step)
        seen.add(id(value))
    return path, value


def _parts(value: Any) -> Iterable[tuple[object, Any]]:
    return () if isinstance(value, type) or _is_refused_itself(value) else children(value)


def _is_refused_itself(value: Any) -> bool:
    try:
        Pickler(len).reducer_override(value)
    except Exception:
        return True
    return False


def _fails(value: Any) -> bool:
    try:
        Pickler(lambda chunk: None).dump(value)
    except Exception:
        return True
    return False
