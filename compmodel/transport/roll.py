"""The roll call of a waiting rank: who has died, who has left, and who is only late."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from compmodel.errors import CollectiveTimeout, Error, PeerError
from compmodel.reporting import name_ranks

# A rank may exit just after its last call, while another is still completing that call.
_DEATH_GRACE_SECONDS = 0.5
_LONGEST_REASON = 2500


class Note(NamedTuple):
    """What a rank tells the others about itself."""

    step: int
    """The step that it waits in or, once it has left, the last that it completed."""
    state: str = "waiting"
    """`waiting`, `finished`, `failed` or `timed out`."""
    reason: str = ""
    channel: str = ""
    """Whose steps are counted, where several transports leave their notes in one place."""

    def pack(self) -> bytes:
        """The note as bytes. A long reason keeps its end, where a traceback says most."""
        return json.dumps(self._replace(reason=self.reason[-_LONGEST_REASON:])).encode()

    @classmethod
    def unpack(cls, data: bytes) -> "Note | None":
        """`None` for a note that is empty, or still being written."""
        try:
            return cls(*json.loads(data))
        except (ValueError, TypeError):
            return None


def process_space() -> str | None:
    """Equal for two processes exactly when each one's pid means the same to the other. `None` if that is unknown."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def is_alive(process: psutil.Process) -> bool:
    """Whether a process still runs. A zombie does not, nor does a stranger that was given its pid."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


class Roll:
    """The members of a group. Methods take and give positions in the group; messages give global ranks."""

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        self.ranks = ranks
        self.rank = rank
        self.peers = [peer for peer in range(len(ranks)) if peer != rank]
        self._processes: dict[int, psutil.Process] = {}
        self._dead_since: dict[int, float] = {}

    def watch(self, peer: int, pid: int) -> None:
        """Keep an eye on a peer that is a process on this host."""
        try:
            self._processes[peer] = psutil.Process(pid)
        except psutil.NoSuchProcess:
            self._dead_since[peer] = time.monotonic()

    def dead(self, grace: float = _DEATH_GRACE_SECONDS) -> list[int]:
        """The peers that have been seen gone for `grace` seconds."""
        now = time.monotonic()
        for peer, process in self._processes.items():
            if not is_alive(process):
                self._dead_since.setdefault(peer, now)
        return [peer for peer, since in self._dead_since.items() if now - since >= grace]

    def verdict(self, step: int, notes: Mapping[int, Note], dead: Sequence[int]) -> Error | None:
        """Why `step` can never complete, if it cannot. A death comes first, as it may be what made others leave."""
        left = {peer: note for peer, note in notes.items() if note.state != "waiting" and peer != self.rank}
        if died := [peer for peer in dead if peer not in left]:
            return PeerError(f"{self.name(died)} died, or has exited. Its own output may say why.")
        missing = {peer: note for peer, note in left.items() if note.step < step}
        if finished := [peer for peer, note in missing.items() if note.state == "finished"]:
            return PeerError(
                f"{self.name(finished)} had already finished. Every rank must make the same number of calls. "
                "Does one have fewer batches?"
            )
        # A rank that raised is the cause. Those that gave up only followed it.
        for peer, note in sorted(missing.items(), key=lambda item: "gave up" in item[1].reason):
            kind = CollectiveTimeout if note.state == "timed out" else PeerError
            return kind(f"{self.name([peer])} {note.reason}")
        return None

    def late(self, step: int, notes: Mapping[int, Note] | None) -> str:
        """The name of whoever has not reached `step`, as nearly as the notes tell."""
        known = notes or {}
        late = [p for p in self.peers if p not in known or (known[p].step < step and known[p].state == "waiting")]
        if notes is not None and late:
            return self.name(late)
        return self.name(self.peers) if len(self.peers) == 1 else f"one of {self.name(self.peers)}"

    def name(self, peers: Sequence[int]) -> str:
        """`rank 3`, by global ranks."""
        return name_ranks(self.ranks[peer] for peer in peers)
