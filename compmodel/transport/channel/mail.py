"""The control channel over a model's own mail, for a backend whose network may be better than TCP, or the only one."""

from collections.abc import Sequence

from compmodel.model import Mail
from compmodel.transport.channel.base import Channel
from compmodel.transport.channel.link import Link
from compmodel.transport.shm.load import LoadMeter
from compmodel.wire.messages import Message

_EAGER_SECONDS, _LONGEST_PAUSE = 5e-3, 0.02


class MailChannel(Channel):
    """Mail has no descriptor to wait on, so it is polled, ever more rarely."""

    def __init__(self, mail: Mail, meter: LoadMeter | None) -> None:
        super().__init__(meter)
        self.mail = mail

    def link(self, peer: int) -> Link:
        if peer not in self.links:
            self.links[peer] = _MailLink(self, peer)
            self.tell(self.links[peer], None)
        return self.links[peer]

    def progress(self) -> bool:
        if self.is_closed or (found := self.mail.collect()) is None:
            return False
        self.link(found[0]).feed(found[1])
        return True

    def longest_sleep(self, waited: float) -> float:
        return 0.0 if waited < _EAGER_SECONDS and self.spins else min(waited / 50, _LONGEST_PAUSE)


class _MailLink(Link):
    is_open = True

    def __init__(self, channel: MailChannel, peer: int) -> None:
        super().__init__(peer, channel.handlers, channel.group_lanes)
        self._channel = channel

    def transmit(self, parts: Sequence[Message]) -> int:
        self._channel.mail.post(data := b"".join(parts), self.peer)
        return len(data)

    def on_backlog(self) -> None:
        self.flush()

    def flush(self) -> bool:
        while super().flush():
            pass
        return False

    def pump(self) -> bool:
        return self._channel.progress()
