"""Averages a model's gradients in buckets over one of torch's process groups, while its backward pass is still running.

This does the job of DDP's own reducer, which cannot wait for the ranks' agreement or go on after an error.
Nothing here starts a transfer on its own: the averager calls `launch_next` and `launch_rest` once all ranks agree.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from compmodel import limits, torch_private
from compmodel.api import all_reduce, broadcast
from compmodel.collectives.group import Group
from compmodel.training.gradients.autograd import accumulator_of
from compmodel.training.gradients.parameters import ParameterState
from compmodel.training.gradients.reduction import dense_gradient

CommHook = Callable[["GradBucket"], "torch.futures.Future[Any]"]

# The first bucket is small, so that the transfers start early.
_FIRST_BUCKET_BYTES = limits.MIB
# How long a rank waits for a hook before it looks whether its peers are alive.
_POLL_SECONDS = 0.5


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
        return list(torch_private.unflatten(self._buffer, self._parameters))


class Bucket:
    """One buffer for the gradients of several parameters of one kind."""

    def __init__(self, members: Sequence[tuple[ParameterState, torch.Tensor, Sequence[int]]]) -> None:
        """`members` has each parameter's state, the parameter, and its strides in the buffer."""
        first_state, first, _ = members[0]
        self.kind = _kind(first_state, first)
        self._buffer = first.new_zeros(sum(parameter.numel() for _, parameter, _ in members))
        self.views: dict[ParameterState, torch.Tensor] = {}
        offset = 0
        for state, parameter, strides in members:
            # Through `data`, so that each view counts only the writes that are made through it.
            self.views[state] = self._buffer.as_strided(parameter.shape, strides, offset).data
            state.bucket = self
            offset += parameter.numel()
        self.future: Any = None
        """A hook's future, or else torch's `Work`."""
        self._carried = self._buffer
        self._sent: dict[ParameterState, tuple[torch.Tensor, int]] = {}

    def _members(self) -> Iterator[tuple[ParameterState, torch.Tensor, torch.Tensor]]:
        for state, view in self.views.items():
            if state.bucket is self and (parameter := state.parameter()) is not None:
                yield state, parameter, view

    def fill(self, scale: float, uses_views: bool) -> None:
        """Put the gradients, times `scale`, into the buffer. With `uses_views`, those become the gradients."""
        gradients = {
            state: gradient
            for state, parameter, _ in self._members()
            if (gradient := parameter.grad) is not None and not gradient.is_sparse
        }
        if self._buffer.is_cpu:  # The fewest passes over the memory.
            for state, gradient in gradients.items():
                torch.mul(gradient, scale, out=self.views[state])
        else:  # The fewest kernels.
            torch_private.copy_each([self.views[state] for state in gradients], list(gradients.values()))
            if scale != 1:
                self._buffer.mul_(scale)
        for state in self.views.keys() - gradients.keys():
            self.views[state].zero_()
        for state, parameter, view in self._members() if uses_views else ():
            if state in gradients and _can_replace(view, gradients[state]):
                parameter.grad = gradients[state] = view
        self._sent = {state: (gradient, torch_private.version(gradient)) for state, gradient in gradients.items()}

    def launch(self, hook: CommHook | None, process_group: Any, index: int, is_last: bool) -> None:
        """Start averaging the buffer."""
        if hook:
            parameters = [view if (p := state.parameter()) is None else p for state, view in self.views.items()]
            self.future = hook(GradBucket(index, is_last, self._buffer, parameters))
            return
        carried = self._buffer
        if (wire_dtype := self.kind[2]) and carried.is_floating_point():
            carried = carried.to(wire_dtype)
        self.future, self._carried = dist.all_reduce(carried, group=process_group, async_op=True), carried

    def report(self, stale: bytearray, in_flight: bytearray) -> None:
        """Flag, by number, the gradients that have changed since they were sent, and those that lie in the buffer."""
        for state, parameter, view in self._members():
            sent, version = self._sent.get(state, (None, 0))
            gradient = parameter.grad
            stale[state.number] = gradient is not sent or (sent is not None and torch_private.version(sent) != version)
            in_flight[state.number] = gradient is view and self.future is not None

    def wait(self) -> None:
        """Have the means in the buffer. On a GPU only the current stream waits."""
        if self.future:
            result, self.future = self.future.wait(), None
            result = self._carried if result is True else result if isinstance(result, torch.Tensor) else result[0]
            self._carried = self._buffer
            if result.data_ptr() != self._buffer.data_ptr():
                self._buffer.copy_(result)

    def deliver(self, wanted: Mapping[ParameterState, object]) -> None:
        """Write the means to the gradients of the `wanted` parameters."""
        pairs = [(dense_gradient(parameter), view) for state, parameter, view in self._members() if state in wanted]
        copies = [pair for pair in pairs if pair[0] is not pair[1]]
        torch_private.copy_each([gradient for gradient, _ in copies], [view for _, view in copies])
        self._sent = {}


class Reducer:
    """The buckets of one model, in the order in which its gradients arrived when they were first used."""

    def __init__(self, world: Group, number: int, capacities: Sequence[int], uses_views: bool) -> None:
        self.number = number
        """The same on every rank."""
        self.hook: CommHook | None = None
        self.process_group: Any = None
        """It carries the buckets, unless a hook does."""
        self.may_overlap: bool | None = None
        """Whether the model's backward pass makes no collective, which ranks could reach at unlike points."""
        self.accumulators: Callable[[], dict[ParameterState, Any] | None] = lambda: None
        """Held weakly, since each node holds its parameter."""
        self.buckets: list[Bucket] = []
        self.launched = 0
        """How many buckets are on their way. It is the same on every rank, also after a pass that failed."""
        self._world, self._capacities, self._uses_views = world, capacities, uses_views
        self._arrived: dict[ParameterState, None] = {}
        self._awaited: list[ParameterState] | None = None
        self._graph_tasks: set[int] = set()
        self._is_reentrant = False

    def on_gradient(self, state: ParameterState, graph_task: int) -> None:
        """Count a gradient as ready."""
        self._graph_tasks.add(graph_task)
        if not self.buckets and state in self._arrived:  # The second gradient would be added to a buffer in flight.
            self._uses_views = False
        self._arrived[state] = None

    def is_next_ready(self) -> bool:
        """Whether the next bucket has all the gradients that it will get. The last waits for the pass's end."""
        if not self.may_overlap or self.launched + 1 >= len(self.buckets):
            return False
        if self._awaited is None:
            self._awaited = list(self.buckets[self.launched].views)
        while self._awaited and (self._awaited[-1] in self._arrived or not self._is_expected(self._awaited[-1])):
            self._awaited.pop()
        return not self._awaited

    def _is_expected(self, state: ParameterState) -> bool:
        """A wrong answer costs only time: a gradient that comes after its bucket has left is averaged at the end."""
        if (parameter := state.parameter()) is None or not parameter.requires_grad:
            return False
        # The parts of a graph that reentrant checkpointing builds later cannot be seen.
        if self._is_reentrant or (accumulators := self.accumulators()) is None:
            return True
        if state not in accumulators:
            accumulators[state] = accumulator_of(parameter)
        return torch_private.will_execute(accumulators[state])

    def launch_next(self) -> None:
        """Start the next bucket."""
        bucket = self.buckets[self.launched]
        with torch.no_grad():
            # Divided before the sum, which may overflow in half precision. A hook does that itself.
            bucket.fill(1 if self.hook else 1 / self._world.size, self._uses_views)
            bucket.launch(self.hook, self.process_group, self.launched, bucket is self.buckets[-1])
        self.launched, self._awaited = self.launched + 1, None

    def launch_rest(self, used: Mapping[ParameterState, torch.Tensor], src: int) -> None:
        """Start the remaining buckets. Parameters that have none get new ones, in the order of rank `src`."""
        new = {s.number: (s, p) for s, p in used.items() if s.bucket is None or s.bucket.kind != _kind(s, p)}
        if new:
            order = dict.fromkeys([*(state.number for state in self._arrived if state.number in new), *reversed(new)])
            layout = [(number, torch.empty_like(new[number][1], device="meta").stride()) for number in order]
            layout, self.may_overlap = broadcast((layout, self.may_overlap), src, group=self._world, tag="buckets")
            self._add_buckets([(*new[number], strides) for number, strides in layout])
        waiting = self.buckets[self.launched :]
        for state, parameter in used.items():
            if state.bucket in waiting:
                dense_gradient(parameter)
        for _ in waiting if used else ():
            self.launch_next()

    def _add_buckets(self, members: Sequence[tuple[ParameterState, torch.Tensor, Sequence[int]]]) -> None:
        filling, sizes = dict[object, list[Any]](), dict[object, int]()
        for member in members:
            kind = _kind(*member[:2])
            filling.setdefault(kind, []).append(member)
            sizes[kind] = sizes.get(kind, 0) + member[1].nbytes
            if sizes[kind] >= self._capacities[min(len(self.buckets), len(self._capacities) - 1)]:
                self.buckets.append(Bucket(filling.pop(kind)))
                sizes[kind] = 0
        self.buckets += map(Bucket, filling.values())

    def finish(self, wanted: Mapping[ParameterState, object]) -> None:
        """Wait for the launched buckets, write their means to the `wanted` gradients, and prepare for the next pass."""
        launched = self.buckets[: self.launched]
        if self.hook and launched and not (launched[0].kind[1].type == "cuda" and "nccl" in dist.get_backend_config()):
            self._wait_for_hooks([bucket.future for bucket in launched if bucket.future])
        self._is_reentrant = len(self._graph_tasks) > 1
        self.restart()
        self.launched = 0
        for bucket in launched:
            bucket.wait()
            bucket.deliver(wanted)
        self.buckets = [bucket for bucket in self.buckets if any(state.bucket is bucket for state in bucket.views)]

    def restart(self) -> None:
        """Forget which gradients have arrived, and make it safe for the program to write to them."""
        self._arrived, self._awaited, self._graph_tasks = {}, None, set()
        for bucket in self.buckets if self._uses_views else ():
            bucket.wait()

    def _wait_for_hooks(self, futures: Sequence["torch.futures.Future[Any]"]) -> None:
        """A hook may use gloo, which tells only the neighbours of a rank that dies. A checked call tells every rank."""
        events = [threading.Event() for _ in futures]
        for future, event in zip(futures, events, strict=True):
            future.add_done_callback(lambda _, event=event: event.set())  # type: ignore[misc]
        while not all_reduce(all(e.wait(_POLL_SECONDS) for e in events), "all", group=self._world, tag="buckets"):
            pass


def capacities_of(ddp: Any) -> list[int]:
    """The sizes in bytes that DDP's options give its buckets. The last one repeats."""
    # On a CPU the computation stands still during a meeting, which costs more than an early start saves.
    first = [] if ddp.device_type == "cpu" else [min(_FIRST_BUCKET_BYTES, ddp.bucket_bytes_cap)]
    return getattr(ddp, "bucket_bytes_cap_list", None) or [*first, ddp.bucket_bytes_cap]


def _kind(state: ParameterState, parameter: torch.Tensor) -> tuple[torch.dtype, torch.device, torch.dtype | None]:
    return parameter.dtype, parameter.device, state.wire_dtype


def _can_replace(view: torch.Tensor, gradient: torch.Tensor) -> bool:
    same_layout = (view.dtype, view.device, view.stride()) == (gradient.dtype, gradient.device, gradient.stride())
    return same_layout and not gradient.requires_grad
