"""torch's own backends: gloo, and NCCL with gloo beside it for everything on the host.

The process groups here are not registered with `torch.distributed`. Their traffic never interleaves with DDP's,
and `destroy_process_group` does not end them.
"""

from .gloo import GlooModel
from .nccl import NcclModel

__all__ = ["GlooModel", "NcclModel"]
