"""The C pickler, taught to ask the type guard and to leave tensors and arrays out of the skeleton."""

import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch

from compmodel.wire import guard
from compmodel.wire.buffers.dtypes import QUANTIZED, Array
from compmodel.wire.buffers.manifest import UNTIED, write_line
from compmodel.wire.buffers.memory import NO_BYTES, address_of, bytes_of, memory_order, permuted
from compmodel.wire.encode import recipes
from compmodel.wire.encode.names import NAMED_TYPES, reduce_named

_SCALARS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
_RECIPES: dict[type, Callable[[Any], Any]] = {
    torch.nn.Parameter: recipes.reduce_special_tensor,
    torch.storage.TypedStorage: recipes.reduce_storage,
    torch.UntypedStorage: recipes.reduce_storage,
    types.MappingProxyType: recipes.reduce_mapping_proxy,
    **dict.fromkeys(_SCALARS, recipes.reduce_scalar),
}
_plain_kinds, _plain_names = guard.policy.plain_kinds, guard.policy.plain_names


@guard.rebuilder
def attached(index: int) -> Array:
    """Stands for a buffer in a skeleton. The unpickler puts its own list of buffers in this function's place."""
    raise pickle.UnpicklingError(f"buffer {index} is named outside its message")


class Attachments:
    """The buffers taken out of one value, with what a message says of them."""

    __slots__ = ("_first_at", "_first_of", "arrays", "lines", "nbytes", "on_host", "requires_grad", "sources")

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.lines: list[bytes] = []
        # What to read for each array: its bytes if they lie in order on the host, or else a view of it.
        self.sources: list[Array | memoryview] = []
        self.nbytes = 0
        self.on_host, self.requires_grad = True, False
        self._first_at: dict[int, int] = {}
        self._first_of: dict[tuple[Any, ...], int] = {}

    def add(self, array: Array, device: str, requires_grad: bool, address: int) -> int:
        """Take a buffer, and return its number."""
        index, tie, order = len(self.arrays), UNTIED, ()
        if address and (first := self._first_at.setdefault(address, index)) != index:
            tie = self._tie(array, first, index)
        source: Array | memoryview | None = bytes_of(array)
        if source is None:
            order = memory_order(array)  # type: ignore[assignment]
            source = permuted(array, order) if order else array
        line, nbytes = write_line(array.dtype, array.shape, device, requires_grad, tie, order)
        self.arrays.append(array)
        self.lines.append(line)
        self.sources.append(source if nbytes else NO_BYTES)
        self.nbytes += nbytes
        self.requires_grad |= requires_grad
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
    """Writes a skeleton to `write`, and gathers its buffers in `attachments`."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        super().__init__(types.SimpleNamespace(write=write), protocol=5)
        self.attachments: Attachments | None = None

    def reducer_override(self, value: Any) -> Any:
        """Pickle calls this for everything but exact builtin containers, numbers and strings."""
        kind: Any = type(value)
        if kind is torch.Tensor:
            if (index := self.attach_tensor(value)) is None:
                return recipes.reduce_special_tensor(value)
            return recipes.with_attributes(value, attached, index) if value.__dict__ else (attached, (index,))
        if value is attached or kind in _plain_kinds or (kind is type and value in _plain_names):
            return NotImplemented
        if kind is np.ndarray and not value.dtype.hasobject and value.itemsize:
            return self._reduce_array(value)
        if recipe := _RECIPES.get(kind):
            return recipe(value)
        if isinstance(value, NAMED_TYPES):
            recipe = reduce_named(value)
            if recipe is NotImplemented and isinstance(value, type):
                guard.policy.remember(_plain_names, value)
            return recipe
        if isinstance(getattr(value, "__qualname__", None), str) and callable(value) and kind.__module__ != "typing":
            guard.check(value)  # A compiled function: a ufunc, or one of Cython's.
        elif kind.__module__ != "typing":  # OmegaConf holds annotations. The names in them are checked one by one.
            guard.check(kind)
        if isinstance(value, torch.Tensor):
            return recipes.reduce_special_tensor(value)
        if isinstance(value, BaseException):
            return recipes.reduce_exception(value)
        if guard.policy.anything and (recipe := cloudpickle.Pickler.dispatch_table.get(kind)):
            return recipe(value)
        if not callable(value) and kind is not np.ndarray:
            guard.policy.remember(_plain_kinds, kind)
        return NotImplemented

    def attach_tensor(self, tensor: torch.Tensor) -> int | None:
        """Take a strided tensor out of band and return its number, or `None` for any other layout."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype in QUANTIZED:
            return None
        attachments = self.attachments = self.attachments or Attachments()
        if tensor.is_cpu:
            return attachments.add(tensor, "cpu", tensor.requires_grad, tensor.data_ptr())
        attachments.on_host = False
        return attachments.add(tensor, tensor.device.type, tensor.requires_grad, address_of(tensor))

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        dtype = array.dtype
        if not dtype.isbuiltin and (dtype.kind == "V" or dtype.metadata) and dtype != (raw := f"V{dtype.itemsize}"):
            return recipes.retyped, (array.view(raw), dtype)
        if dtype.isbuiltin == 2:  # Added by another package, as ml_dtypes adds bfloat16.
            return NotImplemented
        attachments = self.attachments = self.attachments or Attachments()
        return attached, (attachments.add(array, "cpu", False, 0),)
