"""`State`, and the checkpoints that it writes."""

from compmodel.checkpoints.errors import CheckpointError
from compmodel.checkpoints.reading import load_checkpoint
from compmodel.checkpoints.state import State

__all__ = ["CheckpointError", "State", "load_checkpoint"]
