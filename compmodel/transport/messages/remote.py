"""Packets between hosts, over the control channel. A message that is not eager has a lane of its own."""

from compmodel import limits
from compmodel.transport.channel.base import FIRST_MESSAGE, PACKETS
from compmodel.transport.channel.link import Lane, Link
from compmodel.transport.messages.packets import Connection


class RemoteConnection(Connection):
    """It has no slots: chunks go from the sender's tensors straight to the receiver's."""

    is_local = False

    def __init__(self, link: Link) -> None:
        super().__init__(link.peer)
        self.link = link
        self.chunk_bytes = self.inline_bytes = limits.CHUNK_BYTES // 8

    def post(self, packet: bytes) -> None:
        self.link.post(PACKETS, packet)

    def await_chunks(self, number: int) -> Lane:
        lane = self.link.lanes[FIRST_MESSAGE + number] = Lane()
        return lane

    def drop_chunks(self, number: int) -> None:
        self.link.close_lane(FIRST_MESSAGE + number)
