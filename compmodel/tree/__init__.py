"""Values as trees: walking one, rebuilding its containers, and pairing the trees of several ranks."""

from compmodel.tree.walker import branch_of, children, flatten, map_leaves, nodes, rebuild

__all__ = ["branch_of", "children", "flatten", "map_leaves", "nodes", "rebuild"]
