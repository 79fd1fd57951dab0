"""Copies of a value on its own rank, made by the code that would send it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from compmodel.errors import UnsupportedValueError
from compmodel.wire.buffers.manifest import UNTIED
from compmodel.wire.decode.decoder import assemble, decode
from compmodel.wire.encode.encoder import Encoder
from compmodel.wire.messages import BufferMessage

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})


def snapshot(value: Any) -> Any:
    """A copy that later changes to `value` do not reach. Its tensors stay in the autograd graph."""
    if type(value) in _IMMUTABLE:
        return value
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.__dict__
    if is_plain and value.untyped_storage().nbytes():  # The encoder refuses a tensor whose storage was freed.
        return value.clone()
    return _copy(value, lambda array: array.copy("K") if isinstance(array, np.ndarray) else array.clone(), True)


def to_device(value: Any, device: torch.device) -> Any:
    """`value` itself if its tensors are all on `device`, or else a copy in which they are."""
    return _copy(value, lambda array: array if isinstance(array, np.ndarray) or array.is_meta else array.to(device))


def _copy(value: Any, change: Callable[[Any], Any], always: bool = False) -> Any:
    message, attachments = Encoder().encode(value, inline=False)
    if attachments is None:
        return _rebuilt(decode, message) if always else value
    header = BufferMessage(message)
    arrays: list[Any] = []
    for entry, array in zip(header.entries, attachments.arrays, strict=True):
        stays_tied = entry.tie != UNTIED and not entry.requires_grad
        arrays.append(arrays[entry.tie].detach() if stays_tied else change(array))
    untouched = all(
        new is old or e.tie != UNTIED for new, old, e in zip(arrays, attachments.arrays, header.entries, strict=True)
    )
    return value if untouched and not always else _rebuilt(assemble, header.skeleton, arrays)


def _rebuilt(build: Callable[..., Any], *parts: Any) -> Any:
    try:
        return build(*parts)
    except Exception as error:
        raise UnsupportedValueError(f"the value cannot be copied: {type(error).__name__}: {error}") from error
