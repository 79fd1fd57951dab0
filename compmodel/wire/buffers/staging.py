"""Moves many small tensors between a device and the host together.

Each copy of its own would wait for a GPU once, and on XLA would run a graph. The host's side is not pinned, because
CUDA may wait for the whole device to pin memory, and the device may be in a collective that waits for this rank.
"""

from typing import Any

import torch

from compmodel import limits, torch_private
from compmodel.wire.buffers.memory import address_of, device_bytes_of


class Batch:
    """Tensors of one device, which are to be read or, if `writing`, written."""

    def __init__(self, writing: bool) -> None:
        self.parts: list[torch.Tensor] = []
        self._writing, self._nbytes, self._staged = writing, 0, list[torch.Tensor]()

    def add(self, buffer: Any) -> bool:
        """Take a buffer, if it is a device's tensor that can go with those so far."""
        if not isinstance(buffer, torch.Tensor) or buffer.is_cpu or self._nbytes + buffer.nbytes > limits.STAGE_BYTES:
            return False
        if not buffer.nbytes or (self.parts and buffer.device != self.parts[0].device):
            return False
        if (part := self._part_of(buffer)) is None:
            return False
        self.parts.append(part)
        self._nbytes += buffer.nbytes
        return True

    def _part_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if address_of(tensor):
            return device_bytes_of(tensor)
        # XLA's tensors have no bytes to view. They are read whole, and writing one runs no graph.
        return tensor if tensor.device.type == "xla" and not self._writing else None

    def on_host(self) -> list[torch.Tensor]:
        """Host memory for the tensors' bytes, in order. Unless they are to be written, it holds them."""
        if self._writing:
            self._staged = [torch.empty(self._nbytes, dtype=torch.uint8, device="cpu")]
        elif self.parts[0].device.type == "xla":
            self._staged = torch_private.xla_to_cpu(self.parts)
        else:
            self._staged = [(torch.cat(self.parts) if self.parts[1:] else self.parts[0]).cpu()]
        return self._staged

    def write(self) -> None:
        """Copy the host's memory to the tensors."""
        sources = self._staged
        if self.parts[1:]:
            sources = list(sources[0].to(self.parts[0].device).split(list(map(len, self.parts))))
        with torch.inference_mode():  # Which may write to any tensor.
            torch_private.copy_each(self.parts, sources)
