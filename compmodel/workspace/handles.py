"""Handles on a workspace's values: symbolic placeholders, and eager tensors."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils import dlpack

from compmodel.tensors.casting import short_name, to_numpy, torch_dtype
from compmodel.wire.buffers.memory import CPU
from compmodel.wire.buffers.placeholders import describe_buffer, placeholder, read_buffer
from compmodel.workspace.cells import Cell, Reference, Shape, as_tensor
from compmodel.workspace.formulas import Formula
from compmodel.workspace.scopes import scoped
from compmodel.workspace.store import get_workspace


class Handle(Reference):
    """What both kinds share. A handle belongs to the workspace that was the default when it was made."""

    def __init__(self, name: str | None, shape: Shape, dtype: torch.dtype | None, held: torch.Tensor | None) -> None:
        self._workspace = get_workspace()
        self._name = None if name is None else scoped(name)
        self._cell = cell = self._workspace._claim(self._name)
        if held is None:
            self._declare(shape, dtype)
        else:
            cell.value, cell.dtype, cell.home = held, held.dtype, held.device
        self._workspace._enter(cell, is_named=name is not None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype!r}, name={self.name!r})"

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    @property
    def id(self) -> str:
        """Its key in the workspace, which never changes: the name it was made with, numbered if that was taken."""
        return self._cell.id

    @property
    def name(self) -> str:
        """Its name, with the scope in which that was given, or else its `id`. Setting it changes only this label."""
        return self._name or self.id

    @name.setter
    def name(self, name: str) -> None:
        self._name = scoped(name)

    @property
    def shape(self) -> Shape:
        """A tuple of sizes. A placeholder's may have `None` for a size that varies, or be `None` altogether."""
        return self._cell.shape

    @shape.setter
    def shape(self, shape: Sequence[int | None] | None) -> None:
        self._declare(_checked_shape(shape), self._cell.dtype)

    @property
    def dtype(self) -> str | None:
        """A name such as `float32`. A placeholder's is `None` if it takes any."""
        return None if self._cell.dtype is None else short_name(self._cell.dtype)

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        self._declare(self._cell.shape, None if dtype is None else torch_dtype(dtype))

    @property
    def ndim(self) -> int:
        """The number of dimensions, or 0 if that is not known."""
        return len(self.shape or ())

    @property
    def size(self) -> int | float:
        """The number of elements: infinity if a size varies, and 0 with no shape or after a reset."""
        if self.shape is None or self._cell.was_reset:
            return 0
        return math.prod(self.shape) if None not in self.shape else math.inf  # type: ignore[arg-type]

    def get_value(self) -> np.ndarray[Any, Any]:
        """A copy of the value, or `KeyError` if there is none."""
        return self._cell.fetch()

    def set_value(self, value: Any) -> Self:
        """Store a copy of `value`, in this handle's dtype."""
        self._cell.feed(value)
        return self

    def constant(self, value: complex = 0) -> Self:
        """Fill the whole shape with one number. Without a shape, the value is that number."""
        if None in (shape := self.shape or ()):
            raise ValueError(f"{self.id!r} has shape {shape}, so there is no size to fill. Use set_value().")
        return self.set_value(as_tensor(value, self._cell.dtype, self.id).expand(shape))  # type: ignore[arg-type]

    def _declare(self, shape: Shape, dtype: torch.dtype | None) -> None:
        """Nothing changes unless the value that is already there fits."""
        cell, trial = self._cell, Cell(self.id)
        if cell.home is not None:
            raise RuntimeError("an eager tensor's shape and dtype are those of its value. Make a new EagerTensor.")
        trial.shape, trial.dtype = shape, dtype
        cell.value = None if cell.value is None else trial.convert(cell.value)
        cell.shape, cell.dtype = shape, dtype

    def _scalar(self) -> Any:
        if (tensor := self._cell.read()).numel() != 1:
            raise TypeError(f"{self.id!r} has shape {tuple(tensor.shape)}, so it is not one number. Use get_value().")
        return tensor.item()


class Placeholder(Handle, Formula):
    """A symbol for formulas. It stands for a function's argument, or else for the value stored under it.

    Values are checked against `shape`, in which `None` is any size, and cast to `dtype`. Either may be `None`.
    """

    def __init__(
        self, shape: Sequence[int | None] | None = None, dtype: Any = "float32", name: str | None = None
    ) -> None:
        super().__init__(name, _checked_shape(shape), None if dtype is None else torch_dtype(dtype), None)

    def __bool__(self) -> bool:
        raise TypeError("a placeholder is not true or false. Test its get_value(), or use torch.where in a formula.")

    @classmethod
    def from_value(cls, value: Any, dtype: Any = None, name: str | None = None) -> Self:
        """A placeholder with the shape and dtype of `value`, and a copy of it."""
        tensor = _converted(value, dtype, name)
        return cls(tensor.shape, tensor.dtype, name).set_value(tensor)


class EagerTensor(Handle):
    """A torch tensor in the workspace: the very one that is passed, a copy of any other value, or zeros of `shape`.

    `set_value`, `sync` and `restore` write into it while its shape stays, so whatever shares its memory follows.
    """

    def __init__(
        self,
        *value: Any,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
        name: str | None = None,
    ) -> None:
        if len(value) + (shape is not None) > 1:
            raise ValueError("an EagerTensor takes one value, or shape=. For several numbers, pass a list.")
        if not value:
            description = describe_buffer(torch_dtype("float32" if dtype is None else dtype), _known_shape(shape))
            tensor = placeholder(description, torch.device(device or CPU)).zero_()  # type: ignore[attr-defined]
        else:
            tensor = _converted(value[0], dtype, name).to(device)
            if isinstance(value[0], Reference):
                tensor = tensor.detach().clone()
        super().__init__(name, None, None, tensor.requires_grad_() if requires_grad else tensor)

    def __bool__(self) -> bool:
        return bool(self._scalar())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.detach().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()

    @classmethod
    def from_value(cls, value: Any, dtype: Any = None, name: str | None = None) -> Self:
        """An eager tensor with a copy of `value`, even if that is a torch tensor."""
        return cls(_converted(value, dtype, name).detach().clone(), name=name)

    @property
    def tensor(self) -> torch.Tensor:
        """The torch tensor itself, to compute with. After a reset it is an empty one."""
        cell = self._cell
        return torch.empty(0, dtype=cell.dtype, device=cell.home) if cell.value is None else cell.value

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's sizes."""
        return tuple(self.tensor.shape)

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._declare(None, None)

    @property
    def device(self) -> torch.device:
        """Where the tensor is."""
        return self.tensor.device

    @property
    def requires_grad(self) -> bool:
        """Whether autograd records what is computed from `tensor`."""
        return self.tensor.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._cell.read().requires_grad_(requires_grad)

    def numpy(self) -> np.ndarray[Any, Any]:
        """The value as an array, which shares its memory if it is on the CPU in a dtype that numpy has."""
        return to_numpy(self.tensor)


def to_dlpack(tensor: EagerTensor) -> Any:
    """A DLPack capsule over the tensor's memory, for one other library to take."""
    if not isinstance(tensor, EagerTensor):
        raise TypeError(f"only an EagerTensor has memory to share, not {type(tensor).__name__}")
    return dlpack.to_dlpack(tensor.tensor.detach())


def from_dlpack(source: Any, name: str | None = None) -> EagerTensor:
    """An eager tensor over the memory of a DLPack capsule, or of an object with `__dlpack__`."""
    if isinstance(source, np.ndarray) and min(source.strides, default=0) < 0:
        raise ValueError("a tensor cannot share memory that runs backwards. Pass a copy of the array.")
    return EagerTensor(dlpack.from_dlpack(source.detach() if isinstance(source, torch.Tensor) else source), name=name)


def _converted(value: Any, dtype: Any, name: str | None) -> torch.Tensor:
    return as_tensor(value, None if dtype is None else torch_dtype(dtype), name or "the new tensor")


def _checked_shape(shape: Any) -> Shape:
    if shape is None:
        return None
    is_sequence = isinstance(shape, Sequence) and not isinstance(shape, str | bytes)
    if not is_sequence or not all(isinstance(size, numbers.Integral | None) for size in shape):
        raise TypeError(f"shape={shape!r} is not a sequence of integers and None. Pass one such as (2, None), or ().")
    sizes = tuple(None if size is None else int(size) for size in shape)
    # What could not be sent cannot be synced.
    read_buffer(describe_buffer(torch.uint8, [1 if size is None else size for size in sizes]))
    return sizes


def _known_shape(shape: Any) -> Any:
    sizes = _checked_shape(shape) or ()
    if None in sizes:
        raise ValueError(f"an EagerTensor needs every size, but shape is {sizes}. Use a Placeholder.")
    return sizes
