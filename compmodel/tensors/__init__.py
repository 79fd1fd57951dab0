"""Tools for tensors: ragged batches, casts and JSON messages."""

from compmodel.tensors.casting import cast
from compmodel.tensors.messages import from_message, to_message
from compmodel.tensors.ragged import (
    get_first_idx,
    get_shape_per_tensor,
    list_to_packed,
    list_to_padded,
    packed_to_list,
    packed_to_padded,
    padded_to_list,
    padded_to_packed,
    tile_to_packed,
)
from compmodel.wire.buffers.dtypes import types_guard

__all__ = [
    "cast",
    "from_message",
    "get_first_idx",
    "get_shape_per_tensor",
    "list_to_packed",
    "list_to_padded",
    "packed_to_list",
    "packed_to_padded",
    "padded_to_list",
    "padded_to_packed",
    "tile_to_packed",
    "to_message",
    "types_guard",
]
