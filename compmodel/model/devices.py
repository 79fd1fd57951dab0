"""Which device is a rank's own."""

import threading
from typing import Any

import torch

from compmodel.errors import SetupError
from compmodel.topology import Topology
from compmodel.wire.buffers.memory import CPU

# torch has other accelerators, such as XLA, which come with a backend of their own.
_KINDS = ("cuda", "xpu", "mps")


def _kind() -> str | None:
    return next((kind for kind in _KINDS if getattr(torch, kind).is_available()), None)


def selected_index() -> int | None:
    """The current device, if torch has started on one. Asking before that would create a context on device 0."""
    modules: list[Any] = [torch.cuda, torch.xpu]
    return next((module.current_device() for module in modules if module.is_initialized()), None)


class Devices:
    """torch cannot say whether device 0 was selected, or is only the default. That is settled when the ranks meet."""

    topology: Topology
    _selected: list[int] | None = None
    """Once the selection counts: as the main thread last had it. Subgroups share the list."""

    @property
    def device(self) -> torch.device:
        """The device on which this rank computes."""
        if self._selected is None:
            return self.device_for(self.topology)
        if threading.current_thread() is threading.main_thread():  # Every other thread starts on device 0.
            self._selected[0] = selected_index() or 0
        return torch.device(str(_kind()), self._selected[0])

    @classmethod
    def device_for(cls, topology: Topology) -> torch.device:
        """The device of a rank: the one that the program has selected, or else one by its local rank, or the CPU."""
        if (kind := _kind()) is None:
            return CPU
        count = getattr(torch, kind).device_count()
        if (selected := selected_index() or 0) or count == 1:
            return torch.device(kind, selected)
        if topology.local_rank is None:
            raise SetupError("this rank's GPU is not known yet. Set LOCAL_RANK, or call cm.initialize() first.")
        return torch.device(kind, topology.local_rank % count)

    def follow_selection(self) -> None:
        """From now on the rank's device is torch's current one, even if that is device 0."""
        index = selected_index()
        if index is not None and self.device.type == _kind() and threading.current_thread() is threading.main_thread():
            self._selected = self._selected or [index]

    def select_device(self) -> None:
        """Make the rank's device torch's current one."""
        if (device := self.device).type in ("cuda", "xpu"):
            module = getattr(torch, device.type)
            module.set_device(device)
            module.init()
            self.follow_selection()
