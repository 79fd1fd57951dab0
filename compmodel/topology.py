"""Where a rank stands in its job, and who started it."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from compmodel.errors import SetupError


@dataclass(frozen=True)
class Topology:
    """A rank's place in the job. A field is `None` where the launcher does not say."""

    rank: int
    world_size: int
    local_rank: int | None = None
    nproc_per_node: int | None = None
    nnodes: int | None = None
    node_rank: int | None = None

    @classmethod
    def of_hosts(cls, rank: int, hosts: Sequence[object]) -> "Topology":
        """The topology that follows from each rank's host."""
        host, nodes = hosts[rank], list(dict.fromkeys(hosts))
        return cls(rank, len(hosts), hosts[:rank].count(host), hosts.count(host), len(nodes), nodes.index(host))

    def completed_by(self, other: "Topology") -> "Topology":
        """This topology, with its unknown fields taken from `other`."""
        return replace(self, **{f.name: getattr(other, f.name) for f in fields(self) if getattr(self, f.name) is None})


ALONE = Topology.of_hosts(0, ["this host"])


class Origin(enum.Enum):
    """The sources of a launch that something depends on. `Launch.launcher` is only for people to read."""

    TORCHRUN, SPAWN, ARGUMENTS, PROCESS_GROUP, XLA_LAUNCH, OTHER = range(6)


@dataclass(frozen=True)
class Launch:
    """What the launcher told this rank."""

    launcher: str
    topology: Topology
    backends: tuple[str, ...]
    """The backends that `auto` tries under this launcher, best first."""
    address: str | None = None
    """Where the ranks meet, as a `tcp://` or `file://` URL, if that is known."""
    missing: str = "MASTER_ADDR"
    """The variable that would have given the address."""
    store: Any = None
    """One of torch's key-value stores, in which the ranks meet instead."""
    origin: Origin = Origin.OTHER
    obstacle: str | None = None
    """Why the ranks cannot meet yet, though each knows its place."""

    def confirmed(self, library: str, rank: int, size: int, its_launcher: str) -> Topology:
        """The topology of a backend whose library numbers the ranks itself. It may not leave a launched rank alone."""
        if (rank, size) == (self.topology.rank, self.topology.world_size):
            return self.topology
        if size < self.topology.world_size:
            raise SetupError(
                f"{self.launcher} started {self.topology.world_size} ranks, but {library} sees {size}. "
                f"Start the job with {its_launcher}, or use another backend."
            )
        return Topology(rank, size)
