"""Move any Python value between the ranks of a training job: exactly, safely and fast."""

import torch.distributed

from compmodel.api import (
    all_gather,
    all_gather_cat,
    all_reduce,
    all_to_all,
    assert_same,
    barrier,
    broadcast,
    gather,
    new_group,
    recv,
    recv_any,
    reduce,
    reduce_scatter,
    scatter,
    send,
)
from compmodel.checkpoints import CheckpointError, State, load_checkpoint
from compmodel.collectives.group import Group
from compmodel.collectives.tape import Tape
from compmodel.errors import (
    CollectiveTimeout,
    DeadlockError,
    Error,
    MismatchError,
    NotSupportedError,
    PeerError,
    SetupError,
    UnsupportedValueError,
    UsageError,
)
from compmodel.mapping import map  # noqa: A004
from compmodel.model import ComputationModel
from compmodel.runtime.getters import (
    backend,
    device,
    get_local_rank,
    get_nnodes,
    get_node_rank,
    get_nproc_per_node,
    get_rank,
    get_transport,
    get_world_size,
    hostname,
    show_config,
)
from compmodel.runtime.registry import available_backends, register_backend
from compmodel.runtime.session import finalize, initialize
from compmodel.runtime.spawn import Parallel, spawn
from compmodel.statistics import Stats, stats
from compmodel.topology import Launch, Topology
from compmodel.training.control.one_rank import one_rank_first, one_rank_only
from compmodel.training.control.stop import StopSignal
from compmodel.training.data import Loader, auto_dataloader, shard
from compmodel.training.gradients import accumulate, auto_model, auto_optim, loss_weight, no_sync
from compmodel.training.modules import unwrap
from compmodel.training.randomness import seed
from compmodel.training.state import broadcast_optimizer_state, broadcast_parameters
from compmodel.wire.guard import allow, allow_pickle

if torch.distributed.is_available():
    from compmodel.c10d.registration import register

    register()
    del register

__version__ = "0.3.0"

__all__ = [
    "CheckpointError",
    "CollectiveTimeout",
    "ComputationModel",
    "DeadlockError",
    "Error",
    "Group",
    "Launch",
    "Loader",
    "MismatchError",
    "NotSupportedError",
    "Parallel",
    "PeerError",
    "SetupError",
    "State",
    "Stats",
    "StopSignal",
    "Tape",
    "Topology",
    "UnsupportedValueError",
    "UsageError",
    "accumulate",
    "all_gather",
    "all_gather_cat",
    "all_reduce",
    "all_to_all",
    "allow",
    "allow_pickle",
    "assert_same",
    "auto_dataloader",
    "auto_model",
    "auto_optim",
    "available_backends",
    "backend",
    "barrier",
    "broadcast",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "device",
    "finalize",
    "gather",
    "get_local_rank",
    "get_nnodes",
    "get_node_rank",
    "get_nproc_per_node",
    "get_rank",
    "get_transport",
    "get_world_size",
    "hostname",
    "initialize",
    "load_checkpoint",
    "loss_weight",
    "map",
    "new_group",
    "no_sync",
    "one_rank_first",
    "one_rank_only",
    "recv",
    "recv_any",
    "reduce",
    "reduce_scatter",
    "register_backend",
    "scatter",
    "seed",
    "send",
    "shard",
    "show_config",
    "spawn",
    "stats",
    "unwrap",
]


def __getattr__(name: str) -> object:
    """`cm.ignite` is imported at its first use, because Ignite is optional."""
    if name == "ignite":
        import importlib

        return importlib.import_module("compmodel.ignite")
    raise AttributeError(f"module 'compmodel' has no attribute {name!r}")
