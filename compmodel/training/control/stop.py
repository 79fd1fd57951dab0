"""`StopSignal`: ending a loop on the same step on every rank."""

import signal
import weakref
from collections.abc import Iterable

from compmodel.api import GroupLike, all_reduce, ranks_of
from compmodel.training.control import signals as _signals

_CATCHABLE = signal.valid_signals() - {getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP")}


class StopSignal:
    """Turns a signal or a request on any rank into a decision that all ranks, or the members of `group`, share.

    It handles `signals` until `close`, the end of its `with` block, or its own end. They then act as they did before.
    """

    def __init__(self, signals: Iterable[int] | int = (signal.SIGTERM,), *, group: GroupLike = None) -> None:
        self._group = group
        ranks_of(group)  # It raises for what is no group.
        numbers = [_check_signal(number) for number in (signals if isinstance(signals, Iterable) else [signals])]
        self._is_requested = self._is_agreed = False
        self._counts = {tally: tally.count for tally in map(_signals.listen, set(numbers))}
        self._releases = [weakref.finalize(self, _signals.release, tally) for tally in self._counts]

    def __enter__(self) -> "StopSignal":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def requested(self) -> bool:
        """Whether this rank has had a signal or a request. A loop that leaves on this leaves the others waiting."""
        return self._is_requested or any(tally.count > count for tally, count in self._counts.items())

    def request(self) -> None:
        """Ask for a stop. This does not communicate, so any thread or signal handler may call it."""
        self._is_requested = True

    def agreed(self) -> bool:
        """Whether any rank has asked for a stop. Every rank calls this at the same steps, and gets the same answer."""
        self._is_agreed = self._is_agreed or all_reduce(
            self.requested, "any", group=self._group, tag="StopSignal.agreed"
        )
        return self._is_agreed

    def close(self) -> None:
        """Stop handling the signals."""
        self._is_requested, self._counts = self.requested, {}
        for release in self._releases:
            release()


def _check_signal(number: int) -> int:
    if number not in _CATCHABLE:
        raise ValueError(f"{number!r} is not a signal that a program can handle. Pass one such as signal.SIGTERM.")
    return number
