"""One replica's gradients in buckets, which may leave while its backward pass is still running.

Nothing here starts a transfer on its own: the averager calls `launch_next` and `average` once all ranks agree.
Work for each parameter is done in comprehensions and torch's calls on lists, since a GPU waits for it.
"""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from compmodel import limits
from compmodel.api import all_reduce, broadcast
from compmodel.collectives.group import Group
from compmodel.torch_private import copy_each, unflatten, version
from compmodel.training.gradients.checksums import word_sum
from compmodel.training.gradients.parameters import Watched, gradients_of
from compmodel.training.gradients.reduction import DENSE, FUSED_ELEMENTS, SPARSE, UNUSED, average_gradients
from compmodel.wire.buffers.memory import address_of

# DDP's. The first bucket is small, so that the transfers start early.
CAPACITIES = [limits.MIB, 25 * limits.MIB]
# How long a rank waits for a hook before it looks whether its peers are alive.
_POLL_SECONDS = 0.5
_ASPECTS = [operator.attrgetter(name) for name in ("dtype", "device", "nbytes")]
_kind_of = operator.attrgetter("dtype", "device", "nbytes")


@dataclass
class GradBucket:
    """What a communication hook gets. It has the methods of torch's class, which Python cannot instantiate."""

    _index: int
    _is_last: bool
    _buffer: torch.Tensor
    _parameters: list[torch.Tensor]

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[torch.Tensor]:
        return self._parameters

    def gradients(self) -> list[torch.Tensor]:
        return list(unflatten(self._buffer, self._parameters))


class Bucket:
    """One buffer for several gradients of one dtype and device."""

    def __init__(self, members: Sequence[tuple[Watched, torch.Tensor, Sequence[int]]]) -> None:
        """`members` has each parameter's record, its gradient, and its strides in the buffer."""
        self.members, self.wire_dtype = [watched for watched, _, _ in members], members[0][0].wire_dtype
        self.buffer = members[0][1].new_zeros(sum(gradient.numel() for _, gradient, _ in members))
        self.views, offset = list[torch.Tensor](), 0
        for _, gradient, strides in members:
            # Through `data`, so that each view counts only the writes that are made through it.
            self.views.append(self.buffer.as_strided(gradient.shape, strides, offset).data)
            offset += gradient.numel()
        self.indices = [watched.index for watched in self.members]
        self.pending: Callable[[], Any] | None = None
        """Waits for the transfer, and returns the tensor with the means."""
        self._sent: list[Any] = []
        self._versions: list[int] = []

    def fill(self, gradients: list[Any], uses_views: bool) -> None:
        """Copy the members' gradients into the buffer. With `uses_views`, the copies become the gradients."""
        views, sources = [], []
        for watched, view, gradient in zip(self.members, self.views, gradients, strict=True):
            if gradient is None or gradient.is_sparse:
                view.zero_()
            elif gradient is not view:
                views.append(view)
                sources.append(gradient)
                if uses_views and _kind_of(view) == _kind_of(gradient) and not gradient.requires_grad:
                    watched.parameter().grad = view  # type: ignore[union-attr]
        copy_each(views, sources)

    def remember(self) -> None:
        """Note which gradients have left while their pass goes on."""
        self._sent = gradients_of(self.members)
        self._versions = [0 if gradient is None else version(gradient) for gradient in self._sent]

    def report(self, gradients: list[Any], stale: bytearray, in_flight: bytearray) -> None:
        """Flag, by index, the gradients that have changed since they left, and those that lie in the buffer."""
        for index, view, sent, then in zip(self.indices, self.views, self._sent, self._versions, strict=True):
            if (now := gradients[index]) is not sent or (sent is not None and version(sent) != then):
                stale[index] = True
            if now is view and self.pending:
                in_flight[index] = True

    def wait(self) -> None:
        """Have the means in the buffer. On a GPU only the current stream waits."""
        pending, self.pending = self.pending, None
        if pending and (means := pending()).data_ptr() != self.buffer.data_ptr():
            self.buffer.copy_(means)

    def deliver(self, gradients: list[Any], is_wanted: Sequence[bool], uses_views: bool) -> None:
        """Write the means to those of the members' gradients that are wanted."""
        if uses_views:
            now = gradients_of(self.members)
            is_wanted = [
                wanted and own is not view for wanted, own, view in zip(is_wanted, now, self.views, strict=True)
            ]
        copy_each(list(compress(gradients, is_wanted)), list(compress(self.views, is_wanted)))
        self._sent = []


class _Route(NamedTuple):
    """How the gradients travel, as long as the ranks use the same parameters."""

    key: object
    alone: list[int]
    """The indices of those that no bucket carries."""
    buckets: list[tuple[Bucket, list[bool]]]
    """Those that travel, each with the members whose means it is to bring."""


class Reducer:
    """The buckets of one replica, in the order in which its gradients arrived when they were first used."""

    def __init__(self, group: Group, watched: Sequence[Watched]) -> None:
        self.capacities, self.uses_views, self.may_use_views = CAPACITIES, False, True
        self.hook: Callable[[GradBucket], Any] | None = None
        self.hook_total: Any = 0
        """A checksum of all that the hook has returned. If it differs, the hook lets the ranks differ on purpose."""
        self.nccl: Any = None
        """The process group for buckets on a GPU. Its transfers run on a stream of their own."""
        self.may_overlap = False
        """Whether the backward pass makes no collective, which ranks could reach at unlike points."""
        self.buckets: list[Bucket] = []
        self.early = self.launched = 0
        """How many buckets may leave during a pass, and how many have. All ranks agree, also after a failed pass."""
        self.is_outdated = False
        """Whether a setting has changed on which the buckets depend."""
        self._group, self._watched = group, watched
        self._kinds: dict[int, object] = {}
        """By index, for the gradients that have been given a place."""
        self._unbucketed: list[int] = []
        self._route = _Route(None, [], [])
        self._futures: list[Any] = []

    def launch_next(self) -> None:
        """Start the next bucket, during the pass."""
        bucket = self.buckets[self.launched]
        with torch.no_grad():
            bucket.fill(gradients_of(bucket.members), self.uses_views and self.may_use_views)
            self._launch(bucket)
        bucket.remember()
        self.launched += 1

    def average(self, gradients: list[Any], usage: bytes, stale: bytes, arrived: Iterable[Watched], src: int) -> None:
        """Average what is left of the `gradients`, which are dense where the `usage` of all ranks says so."""
        dense = list(compress(gradients, usage.replace(bytes([SPARSE]), bytes([UNUSED]))))
        key = usage, stale, [list(map(aspect, dense)) for aspect in _ASPECTS]
        if self.is_outdated or key != self._route.key:
            kinds = {index: _kind_of(gradients[index]) for index, how in enumerate(usage) if how == DENSE}
            if self.is_outdated or not kinds.items() <= self._kinds.items():
                self._place(kinds, gradients, arrived, src)
            self._route = self._find_route(key, usage, stale)
        launched, self.launched = self.buckets[: self.launched], 0

        # What no bucket carries is reduced where it lies, in one call with the buckets that need no other carrier.
        rest = defaultdict[torch.dtype | None, tuple[list[Any], list[torch.Tensor]]](lambda: ([], []))
        for index in self._route.alone:
            rest[self._watched[index].wire_dtype][0].append((self._watched[index].parameter(), usage[index]))
        sent = []
        for bucket, is_wanted in self._route.buckets:
            sent.append((bucket, members := list(map(gradients.__getitem__, bucket.indices)), is_wanted))
            if bucket in launched:
                continue
            if all(is_wanted) and not self.uses_views:
                copy_each(bucket.views, members)
            else:
                bucket.fill(members, self.uses_views and self.may_use_views)
            if self.hook or (self.nccl and bucket.buffer.is_cuda):
                self._launch(bucket)
            else:
                rest[bucket.wire_dtype][1].append(bucket.buffer)
        if self._futures:
            self._wait_for_hooks()
        for wire_dtype, (parameters, buffers) in rest.items():
            average_gradients(parameters, self._group, wire_dtype, buffers)
        for bucket in launched:
            bucket.wait()
        for bucket, members, is_wanted in sent:
            bucket.wait()
            bucket.deliver(members, is_wanted, self.uses_views)

    def _find_route(self, key: object, usage: bytes, stale: bytes) -> _Route:
        is_carried = [how == DENSE and not is_stale for how, is_stale in zip(usage, stale, strict=True)]
        for index in self._unbucketed:
            is_carried[index] = False
        buckets = [(bucket, [is_carried[index] for index in bucket.indices]) for bucket in self.buckets]
        return _Route(
            key,
            [index for index, how in enumerate(usage) if how and not is_carried[index]],
            [(bucket, is_wanted) for bucket, is_wanted in buckets if any(is_wanted) or (self.hook and DENSE in usage)],
        )

    def _launch(self, bucket: Bucket) -> None:
        buffer, wire_dtype = bucket.buffer, bucket.wire_dtype
        if self.hook:
            pairs = zip(bucket.members, bucket.views, strict=True)
            parameters = [view if (parameter := watched.parameter()) is None else parameter for watched, view in pairs]
            future = self.hook(GradBucket(self.buckets.index(bucket), bucket is self.buckets[-1], buffer, parameters))
            bucket.pending = lambda: self._from_hook(future.wait())
            self._futures += [] if self.nccl else [future]
        elif self.nccl and buffer.is_cuda:
            buffer.div_(self._group.size)  # Before the sum, which may overflow in half precision.
            carried = buffer.to(wire_dtype) if wire_dtype and buffer.is_floating_point() else buffer
            work = dist.all_reduce(carried, group=self.nccl, async_op=True)
            bucket.pending = lambda: (work.wait(), carried)[1]
        else:
            options: Any = {"wire_dtype": wire_dtype, "group": self._group, "tag": "gradients"}
            bucket.pending = all_reduce(buffer, "mean", inplace=True, async_op=True, **options).result

    def _from_hook(self, result: Any) -> torch.Tensor:
        means: torch.Tensor = result if isinstance(result, torch.Tensor) else result[0]
        self.hook_total = word_sum(means) + self.hook_total
        return means

    def _wait_for_hooks(self) -> None:
        """A hook may use gloo, which tells only the neighbours of a rank that dies. A checked call tells every rank."""
        futures, self._futures = self._futures, []
        events = [threading.Event() for _ in futures]
        for future, event in zip(futures, events, strict=True):
            future.add_done_callback(lambda _, event=event: event.set())
        while not all_reduce(
            all(event.wait(_POLL_SECONDS) for event in events), "all", group=self._group, tag="gradients"
        ):
            pass

    def _place(self, kinds: dict[int, Any], dense: list[Any], arrived: Iterable[Watched], src: int) -> None:
        """Find places for the gradients that have none, in the order of rank `src`."""
        if self.is_outdated or any(self._kinds.get(index, kind) != kind for index, kind in kinds.items()):
            for bucket in self.buckets:
                bucket.wait()
            self.buckets, self._kinds, self._unbucketed = [], {}, []
            self.early, self.launched, self.is_outdated = 0, 0, False
        new = [index for index in kinds if index not in self._kinds]
        # A DTensor, or a tensor on a device such as XLA, has no views of memory.
        plain = [index for index in new if type(dense[index]) is torch.Tensor and address_of(dense[index])]
        self._kinds |= kinds
        self._unbucketed += sorted(set(new).difference(plain))
        # Shared memory keeps a core busy, so there a transfer beside the pass would gain nothing.
        is_at_once = self._group.uses_shared_memory or sum(dense[i].nbytes for i in plain) < self.capacities[0]
        if is_at_once and all(dense[index].is_cpu for index in plain) and not (self.hook or self.uses_views):
            layout, overlaps = [(index, _strides(dense[index], torch.contiguous_format)) for index in plain], False
        else:
            places = {watched.index: place for place, watched in enumerate(arrived)}
            plain.sort(key=lambda index: (places.get(index, len(places)), -index))
            layout = [(index, _strides(self._watched[index].parameter(), torch.preserve_format)) for index in plain]
            layout, overlaps = broadcast((layout, self.may_overlap), src, group=self._group, tag="buckets")
        members = [(self._watched[index], dense[index], strides) for index, strides in layout]
        parts = self._cut(members)
        early = parts[:-1] if overlaps else []
        late = parts[len(early) :]
        if not (self.hook or self.uses_views or self.nccl):  # A large gradient that leaves at the end needs no copy.
            members = [member for part in late for member in part]
            self._unbucketed += [watched.index for watched, large, _ in members if large.numel() > FUSED_ELEMENTS]
            late = self._cut([member for member in members if member[1].numel() <= FUSED_ELEMENTS])
        self.early = len(self.buckets) + len(early) if overlaps else self.early
        self.buckets += map(Bucket, early + late)

    def _cut(self, members: Sequence[tuple[Watched, torch.Tensor, Any]]) -> list[list[Any]]:
        full, filling, sizes = list[Any](), dict[object, list[Any]](), dict[object, int]()
        for member in members:
            watched, gradient, _ = member
            kind = gradient.dtype, gradient.device, watched.wire_dtype
            filling.setdefault(kind, []).append(member)
            sizes[kind] = sizes.get(kind, 0) + gradient.nbytes
            if sizes[kind] >= self.capacities[min(len(self.buckets) + len(full), len(self.capacities) - 1)]:
                full.append(filling.pop(kind))
                sizes[kind] = 0
        return [*full, *filling.values()]


def _strides(tensor: Any, memory_format: torch.memory_format) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta", memory_format=memory_format).stride()
