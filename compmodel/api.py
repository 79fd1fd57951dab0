"""The collectives that users call.

Every member of the group must make the same calls in the same order. Each call takes these keywords:

- `group`: from `new_group`. The default is the whole job. `src` and `dst` are always global ranks.
- `tag`: a name that the ranks must agree on, to tell apart calls that look alike.
- `timeout`: how many seconds to wait for a late rank.
- `async_op`: return a `concurrent.futures.Future` at once. The input is copied first, unless `inplace=True`.
- `device`, where something is received: where its tensors should land.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Literal, TypedDict, TypeVar, overload

import torch
from typing_extensions import Unpack

from compmodel.collectives import broadcast as _broadcast
from compmodel.collectives import concat, deal, overwrite
from compmodel.collectives import gather as _gather
from compmodel.collectives import reduce as _reduce
from compmodel.collectives.channel import Channel
from compmodel.collectives.group import Group
from compmodel.collectives.ops import assert_same as same
from compmodel.errors import NotSupportedError
from compmodel.model import ComputationModel
from compmodel.runtime.session import current, joined

T = TypeVar("T")
Op = str | Callable[[Any, Any], Any]
Tag = str | int | None
Timeout = float | timedelta | None
Device = torch.device | str | None


class _Options(TypedDict, total=False):
    group: Group | None
    tag: Tag
    timeout: Timeout


class _Receiving(_Options, total=False):
    device: Device


class _Reducing(_Receiving, total=False):
    inplace: bool
    missing: str
    weight: float | torch.Tensor | None
    wire_dtype: torch.dtype | str | None


def _group(group: Group | None, timeout: Timeout) -> Group:
    if group is None:
        return joined(timeout).world
    if not isinstance(group, Group):
        raise ValueError(f"group={group!r} is not a compmodel group. Make one with cm.new_group(ranks).")
    return group


# fmt: off
@overload
def broadcast(value: None = None, src: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> Any: ...
@overload
def broadcast(value: T | None, src: int | None = None, *, inplace: bool = False, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> T: ...
@overload
def broadcast(value: T | None = None, src: int | None = None, *, inplace: bool = False, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[T]: ...
# fmt: on
def broadcast(
    value: Any = None,
    src: int | None = None,
    *,
    inplace: bool = False,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """The value of rank `src`, on every rank. `src` defaults to the group's first member, and all must agree on it.

    With `inplace=True`, the tensors and arrays in each rank's own `value` are overwritten, and must have the
    source's structure, shapes and dtypes. Otherwise only the source's `value` is looked at.
    """
    members = (group is None and current.world) or _group(group, timeout)
    operation = overwrite.overwrite if inplace else _broadcast.broadcast
    return members.run(operation, ("broadcast", tag, src, inplace), value, device, timeout, async_op)


# fmt: off
@overload
def all_gather(value: T, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> list[T]: ...
@overload
def all_gather(value: T, *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[list[T]]: ...
# fmt: on
def all_gather(
    value: Any,
    *,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """A list with each rank's value, in rank order. The values need have nothing in common. Gradients flow."""
    members = (group is None and current.world) or _group(group, timeout)
    return members.run(_gather.all_gather, ("all_gather", tag), value, device, timeout, async_op)


# fmt: off
@overload
def gather(value: T, dst: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> list[T] | None: ...
@overload
def gather(value: T, dst: int | None = None, *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[list[T] | None]: ...
# fmt: on
def gather(
    value: Any,
    dst: int | None = None,
    *,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """On rank `dst`, a list with each rank's value, and `None` elsewhere. `dst` defaults to the group's first member."""
    members = (group is None and current.world) or _group(group, timeout)
    return members.run(deal.gather, ("gather", tag, dst), value, device, timeout, async_op)


# fmt: off
@overload
def scatter(values: None = None, src: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> Any: ...
@overload
def scatter(values: Sequence[T] | None, src: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> T: ...
@overload
def scatter(values: Sequence[T] | None = None, src: int | None = None, *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[T]: ...
# fmt: on
def scatter(
    values: Any = None,
    src: int | None = None,
    *,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """This rank's item of the `values` of rank `src`, which has one for each member."""
    members = (group is None and current.world) or _group(group, timeout)
    return members.run(deal.scatter, ("scatter", tag, src), values, device, timeout, async_op)


# fmt: off
@overload
def all_to_all(values: Sequence[T], *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> list[T]: ...
@overload
def all_to_all(values: Sequence[T], *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[list[T]]: ...
# fmt: on
def all_to_all(
    values: Any,
    *,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """Send `values[i]` to the group's `i`-th member, and return what each member sent to this rank."""
    members = (group is None and current.world) or _group(group, timeout)
    return members.run(deal.all_to_all, ("all_to_all", tag), values, device, timeout, async_op)


# fmt: off
@overload
def all_reduce(value: T, op: Op = "sum", *, async_op: Literal[False] = False, **options: Unpack[_Reducing]) -> T: ...
@overload
def all_reduce(value: T, op: Op = "sum", *, async_op: Literal[True], **options: Unpack[_Reducing]) -> Future[T]: ...
# fmt: on
def all_reduce(
    value: Any,
    op: Op = "sum",
    *,
    inplace: bool = False,
    missing: str = "error",
    weight: float | torch.Tensor | None = None,
    wire_dtype: torch.dtype | str | None = None,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """Combine the ranks' values leaf by leaf, through mappings, lists, tuples and dataclasses. All get the same bits.

    `op` is `sum`, `mean`, `min`, `max`, `product`, `any`, `all`, or a function of two leaves. The ranks must agree on
    the structure, and on each tensor's shape and dtype; with `missing="skip"`, an entry that some ranks lack is
    reduced over the others. `weight` is this rank's weight in a `mean`. `wire_dtype` casts floating tensors for the
    trip. Gradients flow through `sum` and `mean`.
    """
    members = (group is None and current.world) or _group(group, timeout)
    signature = "all_reduce", tag, op, inplace, missing, wire_dtype, weight is not None
    return members.run(
        _reduce.reduce, signature, value if weight is None else (value, weight), device, timeout, async_op
    )


# fmt: off
@overload
def reduce(value: T, op: Op = "sum", dst: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Reducing]) -> T | None: ...
@overload
def reduce(value: T, op: Op = "sum", dst: int | None = None, *, async_op: Literal[True], **options: Unpack[_Reducing]) -> Future[T | None]: ...
# fmt: on
def reduce(
    value: Any,
    op: Op = "sum",
    dst: int | None = None,
    *,
    inplace: bool = False,
    missing: str = "error",
    weight: float | torch.Tensor | None = None,
    wire_dtype: torch.dtype | str | None = None,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """As `all_reduce`, with the result on rank `dst` and `None` elsewhere. No gradient flows."""
    members = (group is None and current.world) or _group(group, timeout)
    signature = "reduce", tag, op, inplace, missing, wire_dtype, weight is not None, dst
    return members.run(
        _reduce.reduce, signature, value if weight is None else (value, weight), device, timeout, async_op
    )


# fmt: off
@overload
def all_gather_cat(value: Any, dim: int = 0, *, pad_value: Any = None, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> Any: ...
@overload
def all_gather_cat(value: Any, dim: int = 0, *, pad_value: Any = None, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[Any]: ...
# fmt: on
def all_gather_cat(
    value: Any,
    dim: int = 0,
    *,
    pad_value: Any = None,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """Join the ranks' values leaf by leaf, in rank order. Lengths may differ, and a rank with nothing passes `None`.

    Tensors and arrays are joined along `dim`, lists are extended, and other leaves are collected into lists.
    Other dimensions must agree unless `pad_value` is given. Gradients flow.
    """
    members = (group is None and current.world) or _group(group, timeout)
    if isinstance(pad_value, torch.Tensor):  # Signatures are cached, and a tensor may have changed since.
        pad_value = pad_value.tolist()
    return members.run(concat.all_gather_cat, ("all_gather_cat", tag, dim, pad_value), value, device, timeout, async_op)


# fmt: off
@overload
def assert_same(value: Any, *, async_op: Literal[False] = False, **options: Unpack[_Options]) -> None: ...
@overload
def assert_same(value: Any, *, async_op: Literal[True], **options: Unpack[_Options]) -> Future[None]: ...
# fmt: on
def assert_same(
    value: Any, *, group: Group | None = None, tag: Tag = None, timeout: Timeout = None, async_op: bool = False
) -> Any:
    """Raise `MismatchError` on every rank, naming the first path that differs, unless all hold the same types and bits."""
    return _group(group, timeout).run(same.assert_same, ("assert_same", tag), value, None, timeout, async_op)


# fmt: off
@overload
def barrier(*, async_op: Literal[False] = False, **options: Unpack[_Options]) -> None: ...
@overload
def barrier(*, async_op: Literal[True], **options: Unpack[_Options]) -> Future[None]: ...
# fmt: on
def barrier(*, group: Group | None = None, tag: Tag = None, timeout: Timeout = None, async_op: bool = False) -> Any:
    """Wait until every member has arrived. It does not wait for a GPU's queued work."""
    members = (group is None and current.world) or _group(group, timeout)
    return members.run(_gather.barrier, ("barrier", tag), None, None, timeout, async_op)


# fmt: off
@overload
def send(value: Any, dst: int, *, async_op: Literal[False] = False, **options: Unpack[_Options]) -> None: ...
@overload
def send(value: Any, dst: int, *, async_op: Literal[True], **options: Unpack[_Options]) -> Future[None]: ...
# fmt: on
def send(
    value: Any,
    dst: int,
    *,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
) -> Any:
    """Send a value to rank `dst`, and wait for its `recv`. The value may be changed as soon as this returns."""
    members = (group is None and current.world) or _group(group, timeout)
    peer = members.check_peer("dst", dst)
    return members.run(_broadcast.send, ("send", tag, members.global_rank, peer), value, None, timeout, async_op, peer)


# fmt: off
@overload
def recv(src: int, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> Any: ...
@overload
def recv(src: int, *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[Any]: ...
# fmt: on
def recv(
    src: int,
    *,
    group: Group | None = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """The value that rank `src` sends to this rank."""
    members = (group is None and current.world) or _group(group, timeout)
    peer = members.check_peer("src", src)
    return members.run(
        _broadcast.broadcast, ("recv", tag, peer, members.global_rank), None, device, timeout, async_op, peer
    )


def new_group(ranks: Iterable[int], *, timeout: Timeout = None) -> Group:
    """A group of the given global ranks. Every rank of the job calls this, members or not.

    The same ranks, in any order, give the same group.
    """
    session = joined(timeout)
    if type(session.model).subgroup is ComputationModel.subgroup:
        raise NotSupportedError(f"the {session.name} backend has no subgroups. Make the call on all ranks.")
    try:
        members: Any = tuple(sorted(map(operator.index, ranks)))
    except TypeError:
        members = repr(ranks)

    def make(channel: Channel, value: None, device: None) -> Group:
        channel.agree(b"")
        if members not in session.groups:
            try:
                session.add_group(members, channel.transport.timeout)
            except NotSupportedError:  # Raised on every rank alike.
                channel.settled = True
                raise
        channel.agree(b"")  # No rank leaves, perhaps with the store, while the members are still connecting.
        return session.groups[members]

    group: Group = session.world.run(make, ("new_group", None, members), None, None, timeout)
    return group
