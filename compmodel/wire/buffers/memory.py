"""The memory of tensors and arrays: allocating it, and seeing it as bytes without a copy."""

import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence
from pickle import PickleBuffer
from typing import Any

import numpy as np
import torch

from compmodel import limits
from compmodel.wire.buffers.cuda import keep_for_consumer
from compmodel.wire.buffers.dtypes import Array, DType

CPU = torch.device("cpu")
NO_BYTES = memoryview(bytearray())  # Writable, as an empty tensor is also received into it.

# `Tensor.numpy()` costs ten times a slice of this view, refuses bfloat16, and leaves the tensor's storage
# unresizable for good. The view starts at address 1, because a buffer cannot start at NULL.
_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * (sys.maxsize - 1)).from_address(1)).cast("B")

# A tensor whose storage was freed has its offset for an address. Few others lie this low, so only these are checked.
NULL_PAGES = limits.MAX_BUFFER_BYTES

_HUGE_PAGE_WORTH = 4 * limits.MIB
if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def bytes_at(address: int, size: int) -> memoryview:
    """Host memory, which the caller keeps alive."""
    return _ADDRESS_SPACE[address - 1 : address - 1 + size] if size else NO_BYTES


def bytes_of(array: Any) -> memoryview | None:
    """An array's or tensor's elements, if they lie in row-major order in host memory. The caller keeps it alive."""
    if type(array) is not torch.Tensor and isinstance(array, np.ndarray):
        if not array.size:
            return NO_BYTES
        if not array.flags.c_contiguous:
            return None
        # Dates are the one dtype that the buffer protocol has no code for.
        numbers: Any = array.view(np.int64) if array.dtype.kind in "mM" else array
        return PickleBuffer(numbers).raw()
    if array.is_cpu and array.is_contiguous() and not array.is_neg() and not array.is_conj():
        start, size = array.data_ptr() - 1, array.nbytes
        if start > 0 or not size:
            return _ADDRESS_SPACE[start : start + size]
    return None


def device_bytes_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A tensor's elements as uint8 on its own device, if they lie in row-major order."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    # Through `data`, which has its own version: NCCL's all_gather also copies a rank's own part onto itself.
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def tensor_over(span: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor on the memory of `span`, which the caller keeps alive, and does not write to if it is read-only."""
    if span.readonly:  # torch has no read-only tensors, and would warn.
        span = bytes_at(np.frombuffer(span, np.uint8).ctypes.data, len(span))
    return torch.frombuffer(span, dtype=dtype)


def address_of(tensor: torch.Tensor) -> int:
    """Where a tensor's data starts, or 0 on a device such as XLA, whose tensors are computed on demand."""
    return tensor.data_ptr() if tensor.is_cpu or tensor.device.type not in ("xla", "lazy") else 0


def check_not_freed(tensor: torch.Tensor) -> None:
    """Raise `ValueError` for a tensor that has elements but no memory. Reading it would crash the process."""
    has_storage = tensor.device.type not in ("meta", "xla", "lazy") and tensor.layout is torch.strided
    if has_storage and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError("its storage has been freed, as FSDP frees a parameter's between its uses")


def allocate(dtype: DType, shape: Sequence[int], device: torch.device, order: Sequence[int] = ()) -> Array:
    """An uninitialised array or tensor, as `dtype` says. `order` lists its dimensions from the outermost in memory."""
    if not isinstance(dtype, torch.dtype):
        return np.empty(shape, dtype, "F" if order else "C")
    if order:
        tensor = torch.empty_permuted(shape, tuple(order), dtype=dtype, device=device)
    else:  # torch parses separate sizes faster than a tuple.
        tensor = torch.empty(*shape or ((),), dtype=dtype, device=device)
    if sys.platform == "linux" and tensor.nbytes >= _HUGE_PAGE_WORTH and tensor.is_cpu:
        # Filling a fresh tensor is mostly page faults, and torch's allocator does not ask for huge pages.
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skip, tensor.nbytes - skip, mmap.MADV_HUGEPAGE)
    elif tensor.is_cuda:
        keep_for_consumer(tensor)
    return tensor


def staging_for(block: Any, device: torch.device) -> Array:
    """Memory for a temporary copy of `block`."""
    if isinstance(block, np.ndarray) or device.type != "cpu" or block.nbytes < limits.MIB:
        return allocate(block.dtype, block.shape, device)
    # numpy's, because glibc does not reuse a freed block for an aligned one of the same size, which torch asks for.
    return tensor_over(np.empty(block.nbytes, np.uint8).data, block.dtype).view(block.shape)


def memory_order(array: Array) -> tuple[int, ...]:
    """The order of dimensions in which a transposed or channels-last array is contiguous, or `()`."""
    if isinstance(array, np.ndarray):
        return tuple(reversed(range(array.ndim))) if array.flags.fnc else ()
    if array.is_contiguous():
        return ()
    order = tuple(sorted(range(array.ndim), key=array.stride, reverse=True))
    return order if array.permute(order).is_contiguous() else ()


def permuted(array: Array, order: Sequence[int]) -> Array:
    """A view of `array` with its dimensions in `order`."""
    return array.transpose(order) if isinstance(array, np.ndarray) else array.detach().permute(*order)


def blocks(array: Any) -> Iterator[Any]:
    """Views that cover `array` in row-major order, each small enough to copy."""
    # On a device that computes on demand, each slice would be a compilation.
    if array.nbytes <= limits.STAGE_BYTES or not array.ndim or not (isinstance(array, np.ndarray) or address_of(array)):
        yield array
        return
    rows = limits.STAGE_BYTES // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from blocks(array[start : start + rows] if rows else array[start, ...])


def copy_into(destination: Any, source: Any) -> None:
    """Copy between two arrays or two tensors, outside autograd."""
    if isinstance(destination, np.ndarray):
        destination[...] = source
    else:
        with torch.inference_mode(destination.is_inference()), torch.no_grad():
            destination.copy_(source)
