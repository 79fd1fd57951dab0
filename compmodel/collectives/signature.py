"""A call's signature: the arguments that all ranks must agree on, checked, written out and hashed."""

import contextlib
import hashlib
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmodel.collectives.foreign_ops import RefusedOp
from compmodel.reporting import name_ranks
from compmodel.tensors.casting import torch_dtype
from compmodel.wire.buffers.dtypes import OPAQUE
from compmodel.wire.copies import snapshot

OPS = ("sum", "mean", "min", "max", "product", "any", "all")
# A signature's text leaves out the arguments that have these values.
_DEFAULTS = {"inplace": False, "missing": "error", "weighted": False, "pad_side": "right"}

Finish = Callable[[], Any]
"""The local end of an operation, which makes its result. Whatever it raises, the ranks are in step."""


class FunctionOp(str):
    """The name of a function that is a reduction's `op`. Signatures are cached, so they do not hold the function."""


class BitwiseOp(str):
    """`band`, `bor` or `bxor`, which only torch's own calls take."""


class LeafOps(tuple[str, ...]):
    """An `op` for each leaf of a reduction."""


@dataclass(repr=False)
class Uncached:
    """An argument that must be read anew at each call. It cannot be hashed, which keeps it out of the cache."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, eq=False)
class Operation:
    """One kind of call."""

    name: str
    exchange: Callable[[Any, Any], Finish]
    """From the call and its value: does all the communication, and returns the rest."""
    parameters: tuple[str, ...] = ()
    """The names of the arguments that follow the tag. A call may leave out the last ones."""
    snapshot: Callable[[Any, Any], Any] = lambda call, value: snapshot(value)
    """From the same two: a copy of the value, which an async call can read later."""


@dataclass(frozen=True, eq=False, slots=True)
class Signature:
    """An operation with checked arguments."""

    operation: Operation
    text: str
    key: bytes
    root: int | None = None
    """The position in the group of `src` or `dst`."""
    op: Any = "sum"
    has_function: bool = False
    scatters: bool = False
    """Whether each rank gets only its shard of a reduction, along `dim`."""
    inplace: bool = False
    missing: str = "error"
    wire_dtype: torch.dtype | None = None
    weighted: bool = False
    dim: int = 0
    pad_value: Any = None
    pad_side: str = "right"


def digest(*parts: object) -> bytes:
    """A key of 8 bytes that, unlike `hash`, is the same in every process."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()


def sign(ranks: Sequence[int], operation: Operation, tag: object = None, *values: object) -> Signature:
    """The signature of a call in a group of `ranks`. Raises `ValueError` for a bad argument."""
    arguments = {**dict(zip(operation.parameters, values, strict=False)), "tag": tag}
    for argument, value in arguments.items():
        if argument in ("src", "dst"):
            arguments[argument] = check_member(argument, value, ranks)
        elif argument == "ranks":
            _check_ranks(value, ranks)
        elif argument in _CHECKS:
            arguments[argument] = _CHECKS[argument](value)
    if arguments.get("weighted") and arguments["op"] != "mean":
        raise ValueError("weight= goes with op='mean' only")
    has_function = isinstance(arguments.get("op"), FunctionOp)
    if has_function and (arguments["inplace"] or arguments["wire_dtype"]):
        raise ValueError("a function as op goes with neither inplace= nor wire_dtype=")

    shown = _show({key: value for key, value in arguments.items() if value != _DEFAULTS.get(key)})
    root = arguments.get("src", arguments.get("dst"))
    options: dict[str, Any] = {key: value for key, value in arguments.items() if key in Signature.__slots__}
    key = digest(operation.name, shown)
    return Signature(
        operation,
        f"{operation.name}({shown})",
        key,
        None if root is None else ranks.index(root),
        has_function=has_function,
        scatters="op" in arguments and "dim" in arguments,
        **options,
    )


def unchecked(operation: Operation, tag: object = None, *values: object) -> Signature:
    """The signature of a call whose arguments failed their checks, to be shown in an error."""
    given = zip(operation.parameters, values, strict=False)
    shown = _show({key: value for key, value in given if value is not None and repr(value) != repr(_DEFAULTS.get(key))})
    return Signature(operation, f"{operation.name}({shown})", b"")


def check_member(argument: str, rank: Any, ranks: Sequence[int]) -> int:
    """`rank` as a global rank in the group. `None` is the first member."""
    if rank is None:
        return ranks[0]
    if not _is_integer(rank):
        raise ValueError(f"{argument}={rank!r} is not an integer. Pass a global rank, such as int({argument}).")
    if rank not in ranks:
        raise ValueError(
            f"{argument}={rank!r} is not in this group. Pass one of its global ranks: {name_ranks(ranks)}."
        )
    return int(rank)


def check_timeout(timeout: Any, may_poll: bool = False) -> float:
    """A positive number of seconds, or with `may_poll` also 0, from a number or a `timedelta`."""
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    is_number = type(seconds) in (float, int) or (isinstance(seconds, numbers.Real) and not isinstance(seconds, bool))
    if not (is_number and (seconds > 0 or (may_poll and seconds == 0))):
        raise ValueError(f"timeout={timeout!r} is not a positive number of seconds")
    return float(seconds)


def _show(arguments: dict[str, Any]) -> str:
    def show(key: str, value: Any) -> str:
        return value if key == "op" and isinstance(value, str) else repr(value)

    return ", ".join(f"{key}={show(key, value)}" for key, value in arguments.items())


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_choice(argument: str, value: object, choices: Sequence[str], otherwise: str = "") -> str:
    if isinstance(value, str) and (choice := value.strip().lower()) in choices:
        return choice
    raise ValueError(f"{argument}={value!r} is unknown. Pass one of {', '.join(map(repr, choices))}{otherwise}.")


def _check_ranks(members: object, ranks: Sequence[int]) -> None:
    if not (isinstance(members, tuple) and members and len(set(members) & set(ranks)) == len(members)):
        raise ValueError(f"ranks={members} must be a list of different integers among {name_ranks(ranks)}")


def check_tag(tag: object) -> str | None:
    """A tag as text."""
    if not (tag is None or isinstance(tag, str) or _is_integer(tag)):
        raise ValueError(f"tag={tag!r} is not a string or an integer")
    return None if tag is None else str(tag)


def _check_dim(dim: Any) -> int:
    if not _is_integer(dim):
        raise ValueError(f"dim={dim!r} is not an integer")
    return int(dim)


def _check_op(op: object) -> object:
    if isinstance(op, BitwiseOp | FunctionOp | LeafOps):
        return op
    if isinstance(op, RefusedOp):
        raise ValueError(f"op={op!r} is not supported. {op.remedy}")
    return _check_choice("op", op, OPS, ", or a function of two arguments")


def _check_pad_value(value: Any) -> object:
    value = value.value if isinstance(value, Uncached) else value
    if isinstance(value, Mapping):
        return {key: _check_pad_value(value[key]) for key in sorted(value, key=repr)}
    if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
        raise ValueError("no gradient flows to pad_value=. Pass its detach(), or pad the tensors yourself.")
    value = value.tolist() if hasattr(value, "tolist") else value
    if not (value is None or isinstance(value, numbers.Number | str)):
        raise ValueError(f"pad_value={value!r} is neither a number nor a mapping from keys to numbers")
    return value


def check_wire_dtype(value: Any) -> torch.dtype | None:
    """A floating dtype, from any of its spellings."""
    with contextlib.suppress(TypeError, ValueError):
        if value is None or ((value := torch_dtype(value)).is_floating_point and value not in OPAQUE):
            return value
    raise ValueError(
        f"wire_dtype={value!r} is not a floating dtype that torch can cast to. Pass one such as torch.bfloat16."
    )


_CHECKS: dict[str, Any] = {
    "op": _check_op,
    "missing": lambda missing: _check_choice("missing", missing, ("error", "skip")),
    "inplace": bool,
    "tag": check_tag,
    "dim": _check_dim,
    "pad_value": _check_pad_value,
    "pad_side": lambda side: _check_choice("pad_side", side, ("right", "left")),
    "wire_dtype": check_wire_dtype,
}
