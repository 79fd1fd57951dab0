"""`barrier`: the round alone."""

from types import NoneType

from compmodel.collectives.call import Call
from compmodel.collectives.signature import Finish, Operation


def barrier(call: Call, value: None) -> Finish:
    """Wait for every rank."""
    call.agree(b"")
    return NoneType


BARRIER = Operation("barrier", barrier)
