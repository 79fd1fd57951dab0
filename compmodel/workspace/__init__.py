"""Named state that ranks keep in step, and formulas over it."""

from compmodel.workspace.formulas import Formula, all_reduce
from compmodel.workspace.functions import create_function
from compmodel.workspace.handles import EagerTensor, Placeholder, from_dlpack, to_dlpack
from compmodel.workspace.scopes import name_scope
from compmodel.workspace.store import Workspace, get_workspace

__all__ = [
    "EagerTensor",
    "Formula",
    "Placeholder",
    "Workspace",
    "all_reduce",
    "create_function",
    "from_dlpack",
    "get_workspace",
    "name_scope",
    "to_dlpack",
]
