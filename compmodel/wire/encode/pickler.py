"""Picklers that ask the type guard, and that leave tensors and arrays out of the skeleton."""

import pickle
import types
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from compmodel import limits
from compmodel.reporting import name_type
from compmodel.tree.containers import FrozenDict
from compmodel.wire import guard
from compmodel.wire.buffers.dtypes import QUANTIZED, Array, dtype_name
from compmodel.wire.buffers.manifest import IN_GRAPH, LEAF, UNTIED, write_line
from compmodel.wire.buffers.memory import (
    NO_BYTES,
    NULL_PAGES,
    address_of,
    bytes_of,
    check_not_freed,
    memory_order,
    permuted,
)
from compmodel.wire.encode import recipes
from compmodel.wire.encode.names import NAMED_TYPES, reduce_named
from compmodel.wire.encode.scan import TensorScan
from compmodel.wire.messages import FOLLOWED, PARAMETERS

_SEARCHED_FOR_TEXT = 256
# Up to this size, two more copies of an array cost less than its line in a manifest.
_IN_SKELETON_BYTES = 512
_NAMES = {np.dtype(code): dtype_name(np.dtype(code)) for code in np.typecodes["All"]}
_SEQUENCES = (list, tuple)
_ATOMS = frozenset({int, float, bool, type(None)})
_reducers, _named = guard.policy.reducers, guard.policy.named

STATEFUL = (torch.nn.Module, torch.optim.Optimizer, Parameter)
"""Their tensors are state, which travels as a copy. Gradients flow back to any other tensor that requires them."""
_HOLDS_STATE = object()

Write = Callable[[Any], object]


@guard.rebuilder
def attached(index: int) -> Array:
    """Stands for a buffer in a skeleton. The unpickler puts its own list of buffers in this function's place."""
    raise pickle.UnpicklingError(f"buffer {index} is named outside its message")


class Attachments:
    """The buffers taken out of one value, with what a message says of them."""

    __slots__ = ("_first_at", "_first_of", "arrays", "flags", "followed", "lines", "nbytes", "on_host", "sources")

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.lines: list[bytes] = []
        # What to read for each array: its bytes if they lie in order on the host, or else a view of it.
        self.sources: list[Array | memoryview] = []
        self.nbytes = 0
        self.on_host, self.flags = True, 0
        self.followed: list[int] = []
        """The numbers of the tensors to which gradients are to flow back."""
        self._first_at: dict[int, int] = {}
        self._first_of: dict[tuple[Any, ...], int] = {}

    def add(self, array: Array, device: str, grad: int, address: int) -> int:
        """Take a buffer, and return its number."""
        index, tie, order = len(self.arrays), UNTIED, ()
        if address and (first := self._first_at.setdefault(address, index)) != index:
            tie = self._tie(array, first, index)
        source: Array | memoryview | None = bytes_of(array)
        if source is None:
            order = memory_order(array)  # type: ignore[assignment]
            source = permuted(array, order) if order else array
        line, nbytes = write_line(array.dtype, array.shape, device, grad, tie, order)
        self.arrays.append(array)
        self.lines.append(line)
        self.sources.append(source if nbytes else NO_BYTES)
        self.nbytes += nbytes
        if grad == IN_GRAPH:
            self.followed.append(index)
            self.flags |= FOLLOWED
        return index

    def _tie(self, tensor: Any, first: int, index: int) -> int:
        """The earlier tensor that is the same view of the same memory. Only tensors that share an address get here."""
        self._first_of.setdefault(view_identity(self.arrays[first]), first)
        twin = self._first_of.setdefault(view_identity(tensor), index)
        return twin if twin != index and tensor.numel() else UNTIED


def view_identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tied tensors: the same view of the same memory."""
    place = tensor.device, tensor.data_ptr()
    return *place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


class Pickler(pickle.Pickler):
    """Writes a skeleton to `write`, and collects its buffers in `attachments`."""

    def __init__(self, write: Write) -> None:
        super().__init__(types.SimpleNamespace(write=write), protocol=5)
        self.attachments: Attachments | None = None
        self.is_sent = True
        """Otherwise the value stays on this rank, to be copied or compared."""
        self.stateful: list[Any] = []
        self.state: TensorScan | None = None
        """The tensors of the `stateful` objects met so far. They are only looked for once one requires grad."""

    def reducer_override(self, value: Any) -> Any:
        """Pickle calls this for everything but exact builtin containers, numbers and strings."""
        kind: Any = type(value)
        if kind is torch.Tensor:
            if (index := self.attach_tensor(value)) is None:
                return self._apply(recipes.reduce_special_tensor, value)
            return recipes.with_attributes(value, attached, index) if value.__dict__ else (attached, (index,))
        if value is attached:
            return NotImplemented
        if kind in _reducers:
            if (reducer := _reducers[kind]) is _HOLDS_STATE:
                self.stateful.append(value)
            elif reducer is not None:
                return self._apply(reducer, value)
            return NotImplemented
        if kind is np.ndarray:
            return self._reduce_array(value) if value.itemsize and not value.dtype.hasobject else NotImplemented
        if id(value) in _named:
            return NotImplemented
        # A compiled function, such as a ufunc or one of Cython's, is pickled by name as any other function is.
        has_name = callable(value) and isinstance(getattr(value, "__qualname__", None), str)
        if isinstance(value, NAMED_TYPES) or (has_name and guard.is_importable(value)):
            if (recipe := reduce_named(value)) is NotImplemented:
                guard.policy.remember(_named, id(value), value, value)
            return recipe
        guard.check_not_rank_bound(kind)
        # The names in an annotation are checked one by one.
        if kind.__module__ != "typing" and kind not in recipes.NEVER_NAMED:
            guard.check(kind)
        reducer = recipes.reducer_for(kind)
        if holds_state := reducer is None and issubclass(kind, STATEFUL):
            self.stateful.append(value)
        if not has_name:
            guard.policy.remember(_reducers, kind, _HOLDS_STATE if holds_state else reducer, kind)
        return NotImplemented if reducer is None else self._apply(reducer, value)

    def _apply(self, reducer: Callable[[Any], Any], value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return reducer(value)
        if issubclass(type(value), Parameter):
            self.stateful.append(value)
            if value.requires_grad and torch.is_grad_enabled():
                self.attachments = self.attachments or Attachments()
                self.attachments.flags |= PARAMETERS
            return reducer(value)
        if not (value.requires_grad and recipes.is_in_graph(value)):
            return reducer(value)
        if self._is_state(value):
            with torch.no_grad():
                recipe = reducer(value)
            if recipe is not NotImplemented:  # Its parts are state too.
                self.stateful.append(recipe[1])
        elif (recipe := reducer(value)) is NotImplemented and self.is_sent:
            raise guard.Refusal(
                f"a {name_type(type(value))} requires grad and has its own dispatch or pickle hooks, so no gradient "
                "could flow back to it",
                "Pass its detach(), or a plain tensor.",
            )
        return recipe

    def _is_state(self, tensor: torch.Tensor) -> bool:
        if self.stateful:
            self.state = self.state or TensorScan()
            self.state.dump(self.stateful.copy())
            self.stateful.clear()
        return self.state is not None and id(tensor) in self.state.found

    def attach_tensor(self, tensor: torch.Tensor) -> int | None:
        """Take a strided tensor out of band and return its number, or `None` for any other layout."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype in QUANTIZED:
            return None
        attachments = self.attachments = self.attachments or Attachments()
        is_cpu = tensor.is_cpu
        if (address := tensor.data_ptr() if is_cpu else address_of(tensor)) < NULL_PAGES:
            check_not_freed(tensor)
        grad = tensor.requires_grad and (IN_GRAPH if torch.is_grad_enabled() and not self._is_state(tensor) else LEAF)
        if is_cpu:
            return attachments.add(tensor, "cpu", grad, address)
        attachments.on_host = False
        return attachments.add(tensor, tensor.device.type, grad, address)

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        dtype = array.dtype
        if array.nbytes <= _IN_SKELETON_BYTES and dtype.isbuiltin == 1 and array.flags.c_contiguous:
            return recipes.small_array, (array.tobytes(), _NAMES[dtype], array.shape)
        if not dtype.isbuiltin and (dtype.kind == "V" or dtype.metadata) and dtype != (raw := f"V{dtype.itemsize}"):
            return recipes.retyped, (array.view(raw), dtype)
        if dtype.isbuiltin == 2:  # Added by another package, as ml_dtypes adds bfloat16.
            return NotImplemented
        attachments = self.attachments = self.attachments or Attachments()
        return attached, (attachments.add(array, "cpu", False, 0),)


class TextPickler(Pickler):
    """Hands each very long string to `send`, and writes its number. Pickle would hold a second copy on both sides.

    Its hook runs for every object and halves the speed, so it is used only where `holds_long_text`.
    """

    def __init__(self, write: Write, send: Callable[[str], object]) -> None:
        super().__init__(write)
        self._send = send
        self._sent: dict[int, tuple[int, str]] = {}

    def persistent_id(self, value: Any) -> int | None:
        """The number of a long string, and `None` for anything else."""
        if type(value) is not str or len(value) <= limits.LONG_TEXT:
            return None
        if id(value) not in self._sent:
            self._send(value)
            self._sent[id(value)] = len(self._sent), value
        return self._sent[id(value)][0]


def holds_long_text(value: Any) -> bool:
    """Whether one of the first objects in `value`, breadth first, is a very long string."""
    nodes = [value]
    for node in nodes:
        kind = type(node)
        if kind is str:
            if len(node) > limits.LONG_TEXT:
                return True
        elif kind not in _ATOMS and len(nodes) < _SEARCHED_FOR_TEXT:
            if not isinstance(node, _SEQUENCES):
                node = _values(node)  # noqa: PLW2901
            nodes += node if len(node) < _SEARCHED_FOR_TEXT else islice(node, _SEARCHED_FOR_TEXT)
    return False


def _values(node: Any) -> Any:
    """Of a dict's entries, or of any other object's attributes."""
    if type(node) is FrozenDict:
        return node.values()
    entries = node if isinstance(node, dict) else getattr(node, "__dict__", None)
    return dict.values(entries) if isinstance(entries, dict) else ()
