"""The transport of ranks that do not share memory: a merged frame for the round, and the model's lane for the rest."""

import contextlib
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from compmodel import limits
from compmodel.errors import Error, PeerError
from compmodel.model import ComputationModel, PeerLost
from compmodel.threads import attempt
from compmodel.transport import watchdog
from compmodel.transport.base import Transport
from compmodel.transport.model_lane import ModelLane
from compmodel.transport.roll import Note, Roll
from compmodel.wire.frames import Frame
from compmodel.wire.messages import Message

_LENGTH = struct.Struct("<Q")
# How long a failure may wait for its explanation.
_INQUEST_SECONDS = 1.0


class BackendTransport(ModelLane, Transport):
    """Rounds and bulk steps through a model, with the watchdog beside every wait."""

    name = "backend"

    def __init__(self, model: ComputationModel, roll: Roll, timeout: float, channel: str) -> None:
        Transport.__init__(self, roll, timeout)
        ModelLane.__init__(self, model, self._call, None)
        self.part_bytes = limits.CHUNK_BYTES // 2
        self.notes_are_cheap = model.notes_are_cheap
        self._channel = channel
        self._askers: list[threading.Thread] = []
        self._asking = threading.Lock()
        self._frame = Frame(self.size)
        self._wait: tuple[float, int] | None = None
        # The waits that the watchdog last saw, left a note of, and saw Ctrl-C during.
        self._seen: object = None
        self._noted: object = None
        self._met_ctrl_c: object = None
        watchdog.watch(self._look)

    def agree(self, key: bytes, payload: bytes, speaker: int | None = None) -> Sequence[Message] | None:
        frame = self._frame
        frame.write(key, payload, self.rank, speaker)
        self._call(self._model.merge_frame, frame.tensor)
        agreed, overflowed = frame.verdict()
        if not agreed:
            return None
        if not overflowed:
            return frame.payloads(speaker) or [b""] * self.size
        lengths = frame.lengths(speaker)
        if not lengths:
            packed = self._share_payloads(_LENGTH.pack(len(payload)), [_LENGTH.size] * self.size, None)
            lengths = [_LENGTH.unpack(length)[0] for length in packed]
        return self._share_payloads(payload, lengths, speaker)

    def capacity(self, speaker: int | None) -> int:
        return self._frame.capacity(speaker)

    def open_device_lane(self) -> None:
        """Not before the ranks have met: a rank's device may follow from its place among those on its host."""
        if (device := self._model.direct_device) is not None:
            self.device_lane = ModelLane(self._model, self._call, device)

    def retire(self) -> None:
        """Another transport has taken over the host's traffic."""
        if self.device_lane is None:
            watchdog.unwatch(self._look)

    def abandon(self, error: BaseException) -> None:
        super().abandon(error)
        # This also ends the waits of peers that are waiting for this rank.
        self._model.interrupt()

    def close(self, traceback: str | None = None) -> None:
        super().close(traceback)
        watchdog.unwatch(self._look)

    def _call(self, primitive: Callable[..., None], *arguments: Any) -> None:
        self.step += 1
        self._model.set_timeout(self.timeout)
        self._wait = time.monotonic(), threading.get_ident()
        try:
            primitive(*arguments)
        except (RuntimeError, OSError) as error:
            self._wait = None
            if isinstance(error, Error):
                raise
            raise self.failure or self._inquest(error) from None
        finally:
            self._wait = None

    def _look(self, ctrl_c: bool) -> None:
        """On the watchdog's thread."""
        wait, seen, self._seen = self._wait, self._seen, self._wait
        if self.failure:
            return
        if wait is None:
            if self.notes_are_cheap:  # Notes that are messages would pile up at a rank that never has to wait.
                self._notes()
            return
        if ctrl_c and wait[1] == threading.main_thread().ident:
            self._met_ctrl_c = wait
        elif wait is self._met_ctrl_c:  # Had Python been able to raise, this wait would be over.
            self.abandon(KeyboardInterrupt())
        elif wait is seen:
            if wait is not self._noted:
                self._noted = wait
                self._leave(Note(self.step))
            if (error := self._check_wait(*wait)) and wait is self._wait:
                self.abandon(error)

    def _inquest(self, error: Exception) -> Error:
        """Whom to blame for a primitive that failed. A process closes its sockets a moment before it is seen dead."""
        deadline = time.monotonic() + _INQUEST_SECONDS / 2
        while True:
            is_last = time.monotonic() > deadline
            dead = self.roll.dead(grace=0)
            if is_last and not dead and isinstance(error, PeerLost):
                dead = [error.rank]
            if verdict := self.roll.verdict(self.step, self._notes() or {}, dead):
                return verdict
            if is_last:
                return PeerError(f"the backend lost {self.roll.late(self.step, None)}: {error}")
            time.sleep(limits.CHECK_SECONDS / 2)

    def _leave(self, note: Note) -> None:
        self._ask_model(self._model.post_note, note._replace(channel=self._channel).pack())

    def _ask_model(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The answer, or `None` if whoever keeps the notes is gone, or lies beyond a link that has been cut."""
        answers = [None]

        def ask() -> None:
            with contextlib.suppress(RuntimeError, OSError):
                answers.append(function(*arguments))

        if self.notes_are_cheap:
            ask()
            return answers[-1]
        with self._asking:
            if not any(asker.is_alive() for asker in self._askers):  # Otherwise an earlier question is still stuck.
                self._askers = attempt([ask], _INQUEST_SECONDS, "notes")
        return answers[-1]

    def _notes(self) -> dict[int, Note] | None:
        if (found := self._ask_model(self._model.read_notes)) is None:
            return None
        notes = {peer: note for peer, data in found.items() if (note := Note.unpack(data))}
        return {peer: note if note.channel == self._channel else note._replace(step=-1) for peer, note in notes.items()}
