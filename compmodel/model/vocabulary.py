"""Strings and descriptions of values as integer tensors, for a backend's own use."""

from collections.abc import Sequence
from typing import Any

import torch

from compmodel.wire import rows
from compmodel.wire.buffers import placeholders

_HEADER_CELLS = 512


class Vocabulary:
    """Frames are written by the same code as the strings, and manifests by the same code as the descriptions."""

    @staticmethod
    def _encode_str(text: str, device: torch.device | str, size: int = 1024) -> torch.Tensor:
        """`text` as an integer tensor of shape `(1, size + 1)`, whose last cell is its length in bytes."""
        return rows.text_to_row(text, size).to(device)

    @staticmethod
    def _decode_str(tensor: torch.Tensor) -> list[str]:
        """The string in each row of a tensor made of `_encode_str`'s rows."""
        return rows.texts_from_rows(tensor)

    @staticmethod
    def _encode_input_data(value: Any, is_src: bool) -> list[int]:
        """The description of `value` in 512 cells, padded with -1."""
        cells = placeholders.describe(value) if is_src else []
        return cells + [-1] * (_HEADER_CELLS - len(cells))

    @staticmethod
    def _decode_as_placeholder(header: Sequence[int], device: torch.device | str) -> Any:
        """An empty value of the kind that `header` describes."""
        return placeholders.placeholder(header, torch.device(device))
