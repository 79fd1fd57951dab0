"""Copies of a value on its own rank, made by the code that would send it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from compmodel.errors import UnsupportedValueError
from compmodel.torch_private import is_transforming
from compmodel.wire.buffers.manifest import LEAF, UNTIED
from compmodel.wire.decode.decoder import assemble, decode
from compmodel.wire.encode.encoder import Encoder
from compmodel.wire.encode.pickler import STATEFUL, Pickler
from compmodel.wire.messages import PARAMETERS, BufferMessage

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})


class Parts(NamedTuple):
    """The tensors of a value to which gradients are to flow back, and what builds the value around others."""

    tensors: list[torch.Tensor]
    build: Callable[[Sequence[torch.Tensor]], Any]


class _Splitter(Pickler):
    """Keeps models and their like whole, since the program has references to them and to their parameters."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.kept: list[Any] = []
        super().__init__(self.chunks.append)

    def persistent_id(self, value: Any) -> int | None:
        if not issubclass(type(value), STATEFUL):
            return None
        self.stateful.append(value)
        self.kept.append(value)
        return len(self.kept) - 1


def take_apart(value: Any) -> Parts:
    """A value that has been encoded, with those tensors that its message says are followed, in the same order."""
    is_bare = type(value) is torch.Tensor and value.layout is torch.strided and not (value.__dict__ or value.is_nested)
    if is_bare and value.requires_grad:
        return Parts([value], lambda tensors: tensors[0])
    (splitter := _Splitter()).dump(value)
    if not (attachments := splitter.attachments) or not attachments.followed:
        return Parts([], lambda _: value)
    skeleton, arrays, kept = b"".join(splitter.chunks), attachments.arrays, splitter.kept
    return around(arrays, attachments.followed, lambda: _rebuilt(assemble, skeleton, arrays, None, kept))


def around(arrays: list[Any], followed: Sequence[int], build: Callable[[], Any]) -> Parts:
    """The value that `build` makes from `arrays`, of which some are `followed`."""

    def rebuild(tensors: Sequence[torch.Tensor]) -> Any:
        for index, tensor in zip(followed, tensors, strict=True):
            arrays[index] = tensor
        return build()

    return Parts([arrays[index] for index in followed], rebuild)


def snapshot(value: Any, with_parameters: Callable[[Any], Any] | None = None) -> Any:
    """A copy that later changes to `value` do not reach. Its tensors stay in the autograd graph.

    A value that has trainable Parameters is first passed through `with_parameters`.
    """
    if type(value) in _IMMUTABLE:
        return value
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.__dict__
    # The encoder refuses a tensor that has no storage, or whose storage was freed.
    if is_plain and not is_transforming() and value.untyped_storage().nbytes():
        return value.clone()
    return _copy(
        value, lambda array: array.copy("K") if isinstance(array, np.ndarray) else array.clone(), True, with_parameters
    )


def to_device(value: Any, device: torch.device) -> Any:
    """`value` itself if its tensors are all on `device`, or else a copy in which they are."""
    return _copy(value, lambda array: array if isinstance(array, np.ndarray) or array.is_meta else array.to(device))


def _copy(value: Any, change: Callable[[Any], Any], always: bool = False, with_parameters: Any = None) -> Any:
    message, attachments = Encoder().encode(value, inline=False, is_sent=False)
    if attachments is None:
        return _rebuilt(decode, message) if always else value
    if with_parameters and attachments.flags & PARAMETERS:
        return _copy(with_parameters(value), change, always)
    header = BufferMessage(message)
    arrays: list[Any] = []
    for entry, array in zip(header.entries, attachments.arrays, strict=True):
        new = arrays[entry.tie].detach() if entry.tie != UNTIED and not entry.grad else change(array)
        arrays.append(new.detach().requires_grad_() if entry.grad == LEAF and new is not array else new)
    untouched = all(
        new is old or e.tie != UNTIED for new, old, e in zip(arrays, attachments.arrays, header.entries, strict=True)
    )
    return value if untouched and not always else _rebuilt(assemble, header.skeleton, arrays)


def _rebuilt(build: Callable[..., Any], *parts: Any) -> Any:
    try:
        return build(*parts)
    except Exception as error:
        raise UnsupportedValueError(f"the value cannot be copied: {type(error).__name__}: {error}") from error
