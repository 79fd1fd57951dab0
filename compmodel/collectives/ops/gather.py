"""`gather`: an all-to-all with one receiver."""

from typing import Any

from compmodel.collectives.call import Call
from compmodel.collectives.ops.all_to_all import send_each
from compmodel.collectives.signature import Finish, Operation


def gather(call: Call, value: Any) -> Finish:
    """Each rank's value on the root."""
    assert call.signature.root is not None
    return send_each(call, [value], [call.signature.root], None)


GATHER = Operation("gather", gather, ("dst",))
