"""Data loaders whose ranks together read what one process would."""

from compmodel.training.data.loader import Loader, auto_dataloader
from compmodel.training.data.sharding import shard

__all__ = ["Loader", "auto_dataloader", "shard"]
