"""Bytes inside an integer tensor: the data first, and its length in the last cell."""

from typing import Any

import numpy as np
import torch


class Row:
    """A place for up to `len(body)` bytes, one to each element of `body`, with their count in `tail`."""

    def __init__(self, body: np.ndarray[Any, Any], tail: np.ndarray[Any, Any]) -> None:
        self._body = body
        self._tail = tail
        self.capacity = len(body)

    def write(self, data: bytes) -> bool:
        """Write the length, and the data if it fits. Returns whether it did."""
        size = self._tail[0] = len(data)
        if size <= self.capacity:
            self._body[:size] = np.frombuffer(data, np.uint8)
        return size <= self.capacity

    def length(self) -> int:
        """The length that was written, whether or not the data fitted."""
        size: int = self._tail.item()
        if size < 0:
            raise ValueError(f"a row gives the length {size}")
        return size

    def read(self) -> bytes:
        """The data."""
        size = self.length()
        if size > self.capacity:
            raise ValueError(f"a row of {self.capacity} bytes gives the length {size}")
        return self._body[:size].astype(np.uint8, copy=False).tobytes()


def text_to_row(text: str, size: int) -> torch.Tensor:
    """`text` as a tensor of one row."""
    cells = np.zeros(size + 1, np.int64)
    data = text.encode("utf-8", "surrogatepass")
    if not Row(cells[:-1], cells[-1:]).write(data):
        raise ValueError(f"the text takes {len(data)} bytes, and does not fit in {size}. Pass a larger size.")
    return torch.from_numpy(cells).unsqueeze(0)


def texts_from_rows(tensor: torch.Tensor) -> list[str]:
    """The text in each row."""
    return [Row(cells[:-1], cells[-1:]).read().decode("utf-8", "surrogatepass") for cells in tensor.cpu().numpy()]
