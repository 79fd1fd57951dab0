"""The collectives that users call.

Every member of the group must make the same calls in the same order. Each call takes these keywords:

- `group`: from `new_group`, or one of torch's, or a mesh's dimension. The default is the whole job.
  `src` and `dst` are always global ranks.
- `tag`: a name that the ranks must agree on, to tell apart calls that look alike.
- `timeout`: how many seconds to wait for a late rank.
- `async_op`: return a `concurrent.futures.Future` at once. The input is copied first, unless `inplace=True`.
- `device`, where something is received: where its tensors should land.

Gradients flow through every collective that moves a tensor, and every rank must then run its backward pass. See `Tape`.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

import torch
import torch.distributed as dist

from compmodel import limits
from compmodel.collectives.foreign_ops import translated
from compmodel.collectives.group import Group
from compmodel.collectives.messages.group_messages import RECV, RECV_ANY
from compmodel.collectives.ops.all_gather import ALL_GATHER
from compmodel.collectives.ops.all_gather_cat import ALL_GATHER_CAT, Into
from compmodel.collectives.ops.all_to_all import ALL_TO_ALL
from compmodel.collectives.ops.assert_same import ASSERT_SAME
from compmodel.collectives.ops.barrier import BARRIER
from compmodel.collectives.ops.broadcast import BROADCAST
from compmodel.collectives.ops.broadcast_inplace import BROADCAST_INPLACE
from compmodel.collectives.ops.gather import GATHER
from compmodel.collectives.ops.reduce import ALL_REDUCE, REDUCE, REDUCE_SCATTER, Operands
from compmodel.collectives.ops.scatter import SCATTER
from compmodel.collectives.signature import FunctionOp, Uncached
from compmodel.reporting import name_type
from compmodel.runtime import getters, standalone
from compmodel.runtime.session import current, joined
from compmodel.torch_private import never_compiled

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Op = str | Callable[[Any, Any], Any] | dist.ReduceOp | dist.ReduceOp.RedOpType
Tag = str | int | None
Timeout = float | timedelta | None
type GroupLike = "Group | dist.ProcessGroup | DeviceMesh | None"
Device = torch.device | str | None


class _Options(TypedDict, total=False):
    group: GroupLike
    tag: Tag
    timeout: Timeout


class _Receiving(_Options, total=False):
    device: Device


class _Combining(_Receiving, total=False):
    missing: str
    weight: float | torch.Tensor | None
    wire_dtype: torch.dtype | str | None


class _Reducing(_Combining, total=False):
    inplace: bool
    out: Any


class _Joining(_Receiving, total=False):
    pad_value: Any
    pad_side: str
    out: torch.Tensor | None


def group_of(group: GroupLike, timeout: Timeout = None) -> Group:
    """The group that `group=` names."""
    if group is None:
        return joined(timeout).world
    if isinstance(group, Group):
        return group
    if (process_group := standalone.process_group_of(group)) is dist.group.WORLD:
        return joined(timeout).world
    seconds = current.session.world.timeout if current.session else limits.DEFAULT_TIMEOUT
    return standalone.twin_of(process_group, seconds)


def ranks_of(group: GroupLike) -> Sequence[int]:
    """The global ranks of a `group=`. This does not communicate."""
    if group is None or isinstance(group, Group):
        return group.ranks if group else range(getters.get_world_size())
    return dist.get_process_group_ranks(standalone.process_group_of(group))


def _operands(value: Any, op: Any, weight: Any, out: Any) -> tuple[Operands, Any]:
    """A reduction's value with what the ranks need not agree on, and its `op` as a signature holds it."""
    if type(op) is not str:
        op = translated(op)
    if not callable(op):
        return Operands(value, weight, out), op
    return Operands(value, weight, out, op), FunctionOp(name_type(op if hasattr(op, "__qualname__") else type(op)))


# fmt: off
@overload
def broadcast(value: None = None, src: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> Any: ...
@overload
def broadcast[T](value: T | None, src: int | None = None, *, inplace: bool = False, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> T: ...
@overload
def broadcast[T](value: T | None = None, src: int | None = None, *, inplace: bool = False, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[T]: ...
# fmt: on
@never_compiled
def broadcast(
    value: Any = None,
    src: int | None = None,
    *,
    inplace: bool = False,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """The value of rank `src`, on every rank. `src` defaults to the group's first member, and all must agree on it.

    With `inplace=True`, the tensors and arrays in each rank's own `value` are overwritten, and must have the
    source's structure, shapes and dtypes. Otherwise only the source's `value` is looked at.
    """
    members = (group is None and current.world) or group_of(group, timeout)
    if inplace:
        return members.run(BROADCAST_INPLACE, (tag, src, inplace), value, device, timeout, async_op)
    return members.run(BROADCAST, (tag, src), value, device, timeout, async_op)


# fmt: off
@overload
def all_gather[T](value: T, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> list[T]: ...
@overload
def all_gather[T](value: T, *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[list[T]]: ...
# fmt: on
@never_compiled
def all_gather(
    value: Any,
    *,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """A list with each rank's value, in rank order. The values need have nothing in common."""
    members = (group is None and current.world) or group_of(group, timeout)
    return members.run(ALL_GATHER, (tag,), value, device, timeout, async_op)


# fmt: off
@overload
def gather[T](value: T, dst: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> list[T] | None: ...
@overload
def gather[T](value: T, dst: int | None = None, *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[list[T] | None]: ...
# fmt: on
@never_compiled
def gather(
    value: Any,
    dst: int | None = None,
    *,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """On rank `dst`, a list with each rank's value, and `None` elsewhere. `dst` defaults to the group's first member.

    Gradients need a `Tape`.
    """
    members = (group is None and current.world) or group_of(group, timeout)
    return members.run(GATHER, (tag, dst), value, device, timeout, async_op)


# fmt: off
@overload
def scatter(values: None = None, src: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> Any: ...
@overload
def scatter[T](values: Sequence[T] | None, src: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> T: ...
@overload
def scatter[T](values: Sequence[T] | None = None, src: int | None = None, *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[T]: ...
# fmt: on
@never_compiled
def scatter(
    values: Any = None,
    src: int | None = None,
    *,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """This rank's item of the `values` of rank `src`, which has one for each member."""
    members = (group is None and current.world) or group_of(group, timeout)
    return members.run(SCATTER, (tag, src), values, device, timeout, async_op)


# fmt: off
@overload
def all_to_all[T](values: Sequence[T], *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> list[T]: ...
@overload
def all_to_all[T](values: Sequence[T], *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[list[T]]: ...
# fmt: on
@never_compiled
def all_to_all(
    values: Any,
    *,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """Send `values[i]` to the group's `i`-th member, and return what each member sent to this rank."""
    members = (group is None and current.world) or group_of(group, timeout)
    return members.run(ALL_TO_ALL, (tag,), values, device, timeout, async_op)


# fmt: off
@overload
def all_reduce[T](value: T, op: Op = "sum", *, async_op: Literal[False] = False, **options: Unpack[_Reducing]) -> T: ...
@overload
def all_reduce[T](value: T, op: Op = "sum", *, async_op: Literal[True], **options: Unpack[_Reducing]) -> Future[T]: ...
# fmt: on
@never_compiled
def all_reduce(
    value: Any,
    op: Op = "sum",
    *,
    inplace: bool = False,
    missing: str = "error",
    weight: float | torch.Tensor | None = None,
    wire_dtype: torch.dtype | str | None = None,
    out: Any = None,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """Combine the ranks' values leaf by leaf, through mappings, lists, tuples and dataclasses. All get the same bits.

    `op` is `sum`, `mean`, `min`, `max`, `product`, `any`, `all`, or a function of two leaves. The ranks must agree on
    the structure, and on each tensor's shape and dtype; with `missing="skip"`, an entry that some ranks lack is
    reduced over the others. `weight` is this rank's weight in a `mean`. `wire_dtype` casts floating tensors for the
    trip. `out` takes the result of one tensor or array.
    """
    members = (group is None and current.world) or group_of(group, timeout)
    if weight is not None or out is not None or type(op) is not str:
        value, op = _operands(value, op, weight, out)
    arguments = tag, op, inplace, missing, wire_dtype, weight is not None
    return members.run(ALL_REDUCE, arguments, value, device, timeout, async_op)


# fmt: off
@overload
def reduce[T](value: T, op: Op = "sum", dst: int | None = None, *, async_op: Literal[False] = False, **options: Unpack[_Reducing]) -> T | None: ...
@overload
def reduce[T](value: T, op: Op = "sum", dst: int | None = None, *, async_op: Literal[True], **options: Unpack[_Reducing]) -> Future[T | None]: ...
# fmt: on
@never_compiled
def reduce(
    value: Any,
    op: Op = "sum",
    dst: int | None = None,
    *,
    inplace: bool = False,
    missing: str = "error",
    weight: float | torch.Tensor | None = None,
    wire_dtype: torch.dtype | str | None = None,
    out: Any = None,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """As `all_reduce`, with the result on rank `dst` and `None` elsewhere. Gradients need a `Tape`."""
    members = (group is None and current.world) or group_of(group, timeout)
    if weight is not None or out is not None or type(op) is not str:
        value, op = _operands(value, op, weight, out)
    arguments = tag, op, inplace, missing, wire_dtype, weight is not None, dst
    return members.run(REDUCE, arguments, value, device, timeout, async_op)


# fmt: off
@overload
def reduce_scatter[T](value: T, op: Op = "sum", dim: int = 0, *, async_op: Literal[False] = False, **options: Unpack[_Combining]) -> T: ...
@overload
def reduce_scatter[T](value: T, op: Op = "sum", dim: int = 0, *, async_op: Literal[True], **options: Unpack[_Combining]) -> Future[T]: ...
# fmt: on
@never_compiled
def reduce_scatter(
    value: Any,
    op: Op = "sum",
    dim: int = 0,
    *,
    missing: str = "error",
    weight: float | torch.Tensor | None = None,
    wire_dtype: torch.dtype | str | None = None,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """This rank's shard of what `all_reduce` gives. Each tensor and array is split along `dim`, as `shard` splits.

    Numbers, and tensors with no dimensions, come whole.
    """
    members = (group is None and current.world) or group_of(group, timeout)
    if weight is not None or type(op) is not str:
        value, op = _operands(value, op, weight, None)
    arguments = tag, op, False, missing, wire_dtype, weight is not None, dim
    return members.run(REDUCE_SCATTER, arguments, value, device, timeout, async_op)


# fmt: off
@overload
def all_gather_cat(value: Any, dim: int = 0, *, async_op: Literal[False] = False, **options: Unpack[_Joining]) -> Any: ...
@overload
def all_gather_cat(value: Any, dim: int = 0, *, async_op: Literal[True], **options: Unpack[_Joining]) -> Future[Any]: ...
# fmt: on
@never_compiled
def all_gather_cat(
    value: Any,
    dim: int = 0,
    *,
    pad_value: Any = None,
    pad_side: str = "right",
    out: torch.Tensor | None = None,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """Join the ranks' values leaf by leaf, in rank order. Lengths may differ, and a rank with nothing passes `None`.

    Tensors and arrays are joined along `dim`, lists are extended, and other leaves are collected into lists.
    Other dimensions must agree unless `pad_value` is given: a number, or a mapping from keys to numbers. `pad_side` is
    `right` or `left`. `out` takes a result that is one tensor.
    """
    members = (group is None and current.world) or group_of(group, timeout)
    if pad_value is not None and type(pad_value) is not int:
        pad_value = Uncached(pad_value)  # A tensor may change, and the cache would take -0.0 for 0.0.
    value = value if out is None else Into(value, out)
    return members.run(ALL_GATHER_CAT, (tag, dim, pad_value, pad_side), value, device, timeout, async_op)


# fmt: off
@overload
def assert_same(value: Any, *, async_op: Literal[False] = False, **options: Unpack[_Options]) -> None: ...
@overload
def assert_same(value: Any, *, async_op: Literal[True], **options: Unpack[_Options]) -> Future[None]: ...
# fmt: on
@never_compiled
def assert_same(
    value: Any, *, group: GroupLike = None, tag: Tag = None, timeout: Timeout = None, async_op: bool = False
) -> Any:
    """Raise `MismatchError` on every rank, naming the first path that differs, unless all hold the same types and bits."""
    return group_of(group, timeout).run(ASSERT_SAME, (tag,), value, None, timeout, async_op)


# fmt: off
@overload
def barrier(*, async_op: Literal[False] = False, **options: Unpack[_Options]) -> None: ...
@overload
def barrier(*, async_op: Literal[True], **options: Unpack[_Options]) -> Future[None]: ...
# fmt: on
@never_compiled
def barrier(*, group: GroupLike = None, tag: Tag = None, timeout: Timeout = None, async_op: bool = False) -> Any:
    """Wait until every member has arrived. It does not wait for a GPU's queued work."""
    members = (group is None and current.world) or group_of(group, timeout)
    return members.run(BARRIER, (tag,), None, None, timeout, async_op)


# fmt: off
@overload
def send(value: Any, dst: int, *, async_op: Literal[False] = False, **options: Unpack[_Options]) -> None: ...
@overload
def send(value: Any, dst: int, *, async_op: Literal[True], **options: Unpack[_Options]) -> Future[None]: ...
# fmt: on
@never_compiled
def send(
    value: Any,
    dst: int,
    *,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
) -> Any:
    """Send a value to rank `dst`, and wait until a `recv` with the same `tag` has taken it. Any thread may send.

    If it raises, the message is not delivered.
    """
    members = (group is None and current.world) or group_of(group, timeout)
    return (members.messages or members.refuse()).send(members, value, dst, tag, timeout, async_op)


# fmt: off
@overload
def recv(src: int, *, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> Any: ...
@overload
def recv(src: int, *, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[Any]: ...
# fmt: on
@never_compiled
def recv(
    src: int,
    *,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """The next value that rank `src` sends with this `tag`. A timeout loses no message, and `timeout=0` polls."""
    members = (group is None and current.world) or group_of(group, timeout)
    return (members.messages or members.refuse()).recv(members, RECV, src, tag, timeout, async_op, device)


# fmt: off
@overload
def recv_any(*, async_op: Literal[False] = False, **options: Unpack[_Receiving]) -> tuple[int, Any]: ...
@overload
def recv_any(*, async_op: Literal[True], **options: Unpack[_Receiving]) -> Future[tuple[int, Any]]: ...
# fmt: on
@never_compiled
def recv_any(
    *,
    group: GroupLike = None,
    tag: Tag = None,
    timeout: Timeout = None,
    async_op: bool = False,
    device: Device = None,
) -> Any:
    """As `recv`, from whichever member sent first. Returns that rank and its value."""
    members = (group is None and current.world) or group_of(group, timeout)
    return (members.messages or members.refuse()).recv(members, RECV_ANY, None, tag, timeout, async_op, device)


@never_compiled
def new_group(ranks: Iterable[int], *, timeout: Timeout = None) -> Group:
    """A new group of the given global ranks. Every rank of the job calls this, members or not.

    It is independent of every other group, and holds little until its first call. Closing or dropping it frees that.
    """
    return joined(timeout).world.subgroup(ranks, timeout)
