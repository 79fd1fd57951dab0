"""`scatter`: an all-to-all with one sender."""

from typing import Any

from compmodel.collectives.call import Call
from compmodel.collectives.ops.all_to_all import one_for_each, send_each
from compmodel.collectives.ops.broadcast import snapshot_on_root
from compmodel.collectives.signature import Finish, Operation


def scatter(call: Call, values: Any) -> Finish:
    """This rank's item of the root's values."""
    root = call.signature.root
    return send_each(call, one_for_each(call, values) if call.comm.rank == root else [], range(call.comm.size), root)


SCATTER = Operation("scatter", scatter, ("src",), snapshot_on_root)
