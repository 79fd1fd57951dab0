"""A call's signature: the arguments that all ranks must agree on, checked, written out and hashed."""

import contextlib
import hashlib
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmodel.reporting import name_ranks, name_type
from compmodel.tensors.casting import torch_dtype

OPS = ("sum", "mean", "min", "max", "product", "any", "all")

# The arguments that follow the name and the tag in each call's signature.
_ARGUMENTS = {
    "broadcast": ("src", "inplace"),
    "gather": ("dst",),
    "scatter": ("src",),
    "all_reduce": ("op", "inplace", "missing", "wire_dtype", "weighted"),
    "reduce": ("op", "inplace", "missing", "wire_dtype", "weighted", "dst"),
    "all_gather_cat": ("dim", "pad_value"),
    "new_group": ("ranks",),
    "send": ("src", "dst"),
    "recv": ("src", "dst"),
}
_UNSHOWN = {"inplace": False, "missing": "error", "wire_dtype": None, "weighted": False, "pad_value": None, "tag": None}


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """A checked signature."""

    text: str
    key: bytes
    root: int | None = None
    """The position in the group of `src` or `dst`."""
    op: Any = None
    inplace: bool = False
    missing: str = "error"
    wire_dtype: torch.dtype | None = None
    weighted: bool = False
    dim: int = 0
    pad_value: Any = None


def digest(*parts: object) -> bytes:
    """A key of 8 bytes that, unlike `hash`, is the same in every process."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()


def sign(ranks: Sequence[int], name: str, tag: object, *values: object) -> Call:
    """The call `name` in a group of `ranks`. Raises `ValueError` for a bad argument."""
    arguments = {**dict(zip(_ARGUMENTS.get(name, ()), values, strict=True)), "tag": tag}
    for argument, value in arguments.items():
        if argument in ("src", "dst"):
            arguments[argument] = check_member(argument, value, ranks)
        elif argument == "ranks":
            _check_ranks(value, ranks)
        elif argument in _CHECKS:
            arguments[argument] = _CHECKS[argument](value)
    if arguments.get("weighted") and arguments["op"] != "mean":
        raise ValueError("weight= goes with op='mean' only")
    if callable(arguments.get("op")) and (arguments["inplace"] or arguments["wire_dtype"]):
        raise ValueError("a function as op goes with neither inplace= nor wire_dtype=")

    shown = _show({key: value for key, value in arguments.items() if key not in _UNSHOWN or value != _UNSHOWN[key]})
    root = arguments.get("src", arguments.get("dst"))
    options: dict[str, Any] = {key: value for key, value in arguments.items() if key in Call.__slots__}
    key = digest("send" if name == "recv" else name, shown)
    return Call(f"{name}({shown})", key, None if root is None else ranks.index(root), **options)


def unsigned(name: str, tag: object, *values: object) -> Call:
    """A call whose arguments failed their checks, to be shown in an error."""
    given = zip(_ARGUMENTS.get(name, ()), values, strict=True)
    shown = _show({key: value for key, value in given if value is not None and repr(value) != repr(_UNSHOWN.get(key))})
    return Call(f"{name}({shown})", b"")


def writes_in_place(name: str, tag: object, *values: object) -> bool:
    """Whether a signature has `inplace=True`."""
    return bool(dict(zip(_ARGUMENTS.get(name, ()), values, strict=True)).get("inplace"))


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


def check_timeout(timeout: Any) -> float:
    """A positive number of seconds, from a number or a `timedelta`."""
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or math.isnan(seconds) or seconds <= 0:
        raise ValueError(f"timeout={timeout!r} is not a positive number of seconds")
    return float(seconds)


def _show(arguments: dict[str, Any]) -> str:
    def show(key: str, value: Any) -> str:
        if key == "op" and callable(value):
            return name_type(value if hasattr(value, "__qualname__") else type(value))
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


def _check_tag(tag: object) -> object:
    if not (tag is None or isinstance(tag, str) or _is_integer(tag)):
        raise ValueError(f"tag={tag!r} is not a string or an integer")
    return None if tag is None else str(tag)


def _check_dim(dim: Any) -> int:
    if not _is_integer(dim):
        raise ValueError(f"dim={dim!r} is not an integer")
    return int(dim)


def _check_pad_value(value: Any) -> object:
    value = value.item() if hasattr(value, "item") else value
    if not (value is None or isinstance(value, numbers.Number | str)):
        raise ValueError(f"pad_value={value!r} is not a number")
    return value


def check_wire_dtype(value: Any) -> torch.dtype | None:
    """A floating dtype, from any of its spellings."""
    with contextlib.suppress(TypeError, ValueError):
        if value is None or (value := torch_dtype(value)).is_floating_point:
            return value
    raise ValueError(f"wire_dtype={value!r} is not a floating dtype. Pass one such as torch.bfloat16.")


_CHECKS: dict[str, Any] = {
    "op": lambda op: op if callable(op) else _check_choice("op", op, OPS, ", or a function of two arguments"),
    "missing": lambda missing: _check_choice("missing", missing, ("error", "skip")),
    "inplace": bool,
    "tag": _check_tag,
    "dim": _check_dim,
    "pad_value": _check_pad_value,
    "wire_dtype": check_wire_dtype,
}
