"""`send` and `recv`: a broadcast between two ranks."""

from types import NoneType
from typing import Any

from compmodel.collectives.call import Call
from compmodel.collectives.ops.broadcast import broadcast
from compmodel.collectives.signature import Finish, Operation


def send(call: Call, value: Any) -> Finish:
    """The sender's half."""
    broadcast(call, value)
    return NoneType


SEND = Operation("send", send, ("src", "dst"))
RECV = Operation("recv", broadcast, ("src", "dst"), pairs_with="send")
