"""Helpers for tests: live ranks, a backend's conformance check, seeds, random tensors and checks on tensors.

The `ranks` fixture comes from the pytest plugin, which this module does not import.
"""

from compmodel.testing.checks import check_packed_tensor, check_tensor
from compmodel.testing.conformance import check_backend
from compmodel.testing.generators import manual_seed, random_shape_per_tensor, random_tensor
from compmodel.testing.ranks import Ranks

__all__ = [
    "Ranks",
    "check_backend",
    "check_packed_tensor",
    "check_tensor",
    "manual_seed",
    "random_shape_per_tensor",
    "random_tensor",
]
