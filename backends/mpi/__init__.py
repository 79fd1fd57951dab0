"""MPI, through mpi4py."""

from .model import MpiModel

__all__ = ["MpiModel"]
