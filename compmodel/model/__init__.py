"""`ComputationModel`: what a backend gives, which is a topology and a few primitives on flat tensors."""

from compmodel.model.base import ComputationModel, SerialModel
from compmodel.model.health import PeerLost
from compmodel.model.primitives import Mail, PointToPoint, Subgroups, Subsets, Wait, complete

__all__ = [
    "ComputationModel",
    "Mail",
    "PeerLost",
    "PointToPoint",
    "SerialModel",
    "Subgroups",
    "Subsets",
    "Wait",
    "complete",
]
