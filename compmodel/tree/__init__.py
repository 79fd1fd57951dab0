"""Values as trees: walking one, and pairing those of several ranks."""

from compmodel.tree.walker import flatten, map_leaves, nodes, rebuild

__all__ = ["flatten", "map_leaves", "nodes", "rebuild"]
