"""Holds SIGTERM back until the state is saved."""

import contextlib
import logging
import signal
import sys
import weakref

from compmodel.training.control import signals


class Termination:
    """Listens from its making until `close`, or its own end."""

    def __init__(self) -> None:
        self._is_agreed = False
        self._listen()

    @property
    def is_requested(self) -> bool:
        """Whether this rank has had the signal, or has heard that another has."""
        return self._is_agreed or (self._release.alive and self._tally.count > self._count)

    def request(self) -> None:
        """Another rank has had the signal."""
        self._is_agreed = True

    def proceed(self) -> None:
        """Let the signal take its course. The process goes on if the program has a handler, or another listener."""
        self.close(None)
        # Two listeners would otherwise pass the signal to each other for ever.
        if not self._tally.listeners:
            self._listen()

    def close(self, error: BaseException | None) -> None:
        """Stop listening, and deliver the signal if it came. `error` is on its way up, and may never get there."""
        is_requested, self._is_agreed = self.is_requested, False
        self._release()
        if is_requested:
            if isinstance(error, Exception):
                logging.getLogger("compmodel").error("compmodel: SIGTERM came beside this error", exc_info=error)
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with contextlib.suppress(OSError, ValueError):  # Its reader may have had the signal too.
                    stream.flush()
            signal.raise_signal(signal.SIGTERM)

    def _listen(self) -> None:
        self._tally = signals.listen(signal.SIGTERM)
        self._count, self._release = self._tally.count, weakref.finalize(self, signals.release, self._tally)
