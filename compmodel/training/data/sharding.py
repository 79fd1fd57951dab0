"""`shard`: this rank's part of a sequence."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import Subset

from compmodel.api import GroupLike
from compmodel.reporting import name_type
from compmodel.tensors.shapes import block
from compmodel.training.data.members import Members

_BUILTIN = (list, tuple, range, str, bytes)
_made_for: dict[int, Sequence[int]] = {}
"""The ranks that each live shard was made for, by its `id`."""
_latest_builtin: dict[tuple[int, ...], tuple[Sequence[int], object]] = {}
"""The same for the latest shard that takes no weak reference, by its outline.

A short one of plain values is held too, since an equal list could well be made at its address.
"""
_SHORT = 1000


def shard(sequence: Any, *, group: GroupLike = None) -> Any:
    """This rank's contiguous part of a sequence, array, tensor, `TensorDict`, data frame or dataset, with no padding.

    Lengths differ by at most one, and `all_gather_cat` of the parts is the whole. A dataset gives a `Subset`.
    With `group`, the whole is divided among its members. This does not communicate.
    """
    kind = type(sequence)
    # Whatever has a number of dimensions is sliced along its first, even if it is a mapping too.
    is_array = hasattr(kind, "ndim")
    if (isinstance(sequence, Mapping) and not is_array) or not (
        hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    ):
        raise TypeError(
            f"shard needs something with a length and an order that all ranks share, which a {name_type(kind)} is not. "
            "Pass a sorted list."
        )
    if is_array and sequence.ndim == 0:
        raise TypeError(f"this {name_type(kind)} has no dimension to divide. Give it a batch dimension.")
    members = Members.of(group)
    span = block(len(sequence), members.rank, members.size)
    if is_array or isinstance(sequence, _BUILTIN):
        part = (sequence.iloc if hasattr(kind, "iloc") else sequence)[span.start : span.stop]
    else:
        part = Subset(sequence, span)
    if members.size > 1 and part is not sequence:
        _remember(part, members)
    return part


def is_shard(dataset: Any, members: Members) -> bool:
    """Whether `shard` made this very object, for the same ranks."""
    made_for = _made_for.get(id(dataset))
    if made_for is None and isinstance(dataset, _BUILTIN):
        made_for, _ = _latest_builtin.get(_outline(dataset), (None, None))
    return made_for is not None and list(made_for) == list(members.ranks)


def _remember(part: Any, members: Members) -> None:
    """Without keeping the shard alive."""
    try:
        weakref.finalize(part, _made_for.pop, id(part), None)
        _made_for[id(part)] = members.ranks
    except TypeError:
        _latest_builtin.clear()
        if isinstance(part, _BUILTIN) and part:
            is_held = len(part) <= _SHORT and {int, float, str}.issuperset(map(type, part))
            _latest_builtin[_outline(part)] = members.ranks, part if is_held else None


def _outline(value: Any) -> tuple[int, ...]:
    """Tells a list from a later one at the same address."""
    return id(value), len(value), *(end if type(end) is int else id(end) for end in (*value[:1], *value[-1:]))
