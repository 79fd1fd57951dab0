"""torch's and MPI's own names for reductions, as an `op`."""

import operator
import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist


@dataclass(frozen=True, repr=False)
class RefusedOp:
    """One that has no counterpart here, and the way to get its result."""

    name: str
    remedy: str

    def __repr__(self) -> str:
        return self.name


_SHARED = {"SUM": "sum", "MIN": "min", "MAX": "max", "BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}
_TORCH = _SHARED | {
    "AVG": "mean",
    "PRODUCT": "product",
    "PREMUL_SUM": RefusedOp("ReduceOp.PREMUL_SUM", "Multiply the value yourself, and pass 'sum'."),
}
_MPI = _SHARED | {
    "PROD": "product",
    "LAND": "all",
    "LOR": "any",
    "MINLOC": RefusedOp("MPI.MINLOC", "Use min(cm.all_gather((value, rank)))."),
    "MAXLOC": RefusedOp("MPI.MAXLOC", "Use max(cm.all_gather((value, rank)), key=lambda pair: pair[0])."),
}


def translated(op: Any) -> Any:
    """compmodel's form of an `op`. They are callable, but not as a function of two leaves is."""
    if isinstance(op, dist.ReduceOp):  # So are the members of its enum.
        member: Any = getattr(op, "op", op)
        return _TORCH.get(member.name, repr(op))
    if (mpi := sys.modules.get("mpi4py.MPI")) and isinstance(op, mpi.Op):
        return next((ours for name, ours in _MPI.items() if op == getattr(mpi, name)), op)
    return op
