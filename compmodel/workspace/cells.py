"""One value of a workspace, with what has been declared of it. Handles and names all lead to a cell."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compmodel.tensors.casting import cast_array, short_name, to_numpy
from compmodel.tensors.shapes import matches
from compmodel.wire.buffers.memory import CPU, copy_into

type Shape = tuple[int | None, ...] | None


class Cell:
    """A tensor, or room for one."""

    def __init__(self, key: str) -> None:
        self.id = key
        self.value: torch.Tensor | None = None
        self.shape: Shape = None
        self.dtype: torch.dtype | None = None
        self.home: torch.device | None = None
        """Set for an eager tensor, whose memory others may share, and which is therefore written in place."""
        self.claimed_at: str | None = None
        """The line that made its handle, if it has had one."""
        self.was_reset = False

    def read(self) -> torch.Tensor:
        """The tensor itself."""
        if self.value is None:
            raise KeyError(f"{self.id!r} has no value. Give it one with set_value() or feed_tensor().")
        return self.value

    def fetch(self) -> np.ndarray[Any, Any]:
        """A copy of the tensor."""
        return to_numpy(self.read().detach().to(CPU, copy=True))

    def convert(self, value: Any) -> torch.Tensor:
        """`value` as a tensor of the declared dtype and shape. It may be `value` itself."""
        if type(value) is not torch.Tensor or value.dtype is not self.dtype:
            value = as_tensor(value, self.dtype, self.id)
        if value.shape != self.shape and not matches(value.shape, self.shape):
            raise ValueError(f"{self.id!r} is declared with shape {self.shape}, but the value has {tuple(value.shape)}")
        return value  # type: ignore[no-any-return]

    def feed(self, value: Any) -> None:
        """Take a copy of a user's value."""
        tensor = self.convert(value)
        self.adopt(tensor if self._has_room_for(tensor) else tensor.detach().to(self.home, copy=True))

    def check_adoptable(self, tensor: torch.Tensor) -> None:
        """A placeholder's declaration also holds for what comes from a commit or from another rank."""
        if self.home is None and not (self.dtype in (None, tensor.dtype) and matches(tensor.shape, self.shape)):
            raise ValueError(
                f"{self.id!r} is declared here as {self.dtype} of shape {self.shape}, but the state to be loaded is "
                f"{tensor.dtype} of shape {tuple(tensor.shape)}. Give state a name, and declare it alike on every rank."
            )

    def adopt(self, tensor: torch.Tensor) -> None:
        """Take a tensor that nothing else will change, as it is."""
        if self._has_room_for(tensor):
            copy_into(self.value, tensor)
            return
        if self.home is not None:
            self.dtype, self.home = tensor.dtype, tensor.device
            if self.value is not None and self.value.requires_grad and tensor.is_floating_point():
                tensor.requires_grad_()
        self.value, self.was_reset = tensor, False

    def reset(self) -> None:
        """Let go of the tensor."""
        self.value, self.was_reset = None, True

    def _has_room_for(self, tensor: torch.Tensor) -> bool:
        held = self.value
        return self.home is not None and held is not None and (held.shape, held.dtype) == (tensor.shape, tensor.dtype)


class Reference:
    """Whatever stands for a cell."""

    _cell: Cell


def as_tensor(value: Any, dtype: torch.dtype | None, name: str) -> torch.Tensor:
    """A handle, tensor, array, number or list as a tensor. Floats may be rounded, and no other value may change."""
    if type(value) is float and dtype is not None and dtype.is_floating_point:
        return torch.tensor(value, dtype=dtype, device=CPU)
    if isinstance(value, Reference):
        value = value._cell.read()
    tensor = value if isinstance(value, torch.Tensor) else _from_host(value, dtype, name)
    if dtype is None or dtype is tensor.dtype:
        return tensor
    drops_a_part = tensor.is_complex() and not dtype.is_complex
    if not drops_a_part:
        converted: torch.Tensor = cast_array(tensor, dtype)
        # A round trip alone would pass -1 as the uint8 255.
        if dtype.is_floating_point or dtype.is_complex or np.array_equal(to_numpy(converted), to_numpy(tensor)):
            return converted
    raise ValueError(
        f"{name!r} is {short_name(dtype)}, which cannot hold {reprlib.repr(value)}. Round it, or use another dtype."
    )


def _from_host(value: Any, dtype: torch.dtype | None, name: str) -> torch.Tensor:
    try:
        # Through numpy, which keeps a Python float's 64 bits. The copy has the strides and byte order that torch needs.
        array = np.asarray(value)
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (RuntimeError, TypeError, ValueError):
        raise TypeError(
            f"{name!r} cannot hold {reprlib.repr(value)}. Pass a tensor, an array, a number, or regular lists of them."
        ) from None
    is_python = isinstance(value, float | Sequence) and not isinstance(value, np.generic)
    if dtype is None and is_python and tensor.dtype is torch.float64:
        return tensor.to(torch.get_default_dtype())
    return tensor
