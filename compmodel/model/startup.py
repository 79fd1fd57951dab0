"""How a backend is chosen, spawned and ended."""

from collections.abc import Callable

from compmodel.topology import Launch, Topology


class Startup:
    """The defaults suit a backend that can always start, in processes like torchrun's."""

    ranks_are_threads: bool = False
    """Whether several ranks live in this process, one on each thread."""

    @classmethod
    def obstacle(cls, launch: Launch | None = None) -> str | None:
        """Why the backend cannot start here (for `launch`, if given), with the remedy. `None` if it can."""
        return None

    @classmethod
    def ask_topology(cls) -> Topology | None:
        """This rank's place by the backend's own library, for a launcher that gives a rank and no size."""
        return None

    @classmethod
    def spawn_command(cls, worker: list[str], nproc: int) -> list[str] | None:
        """The command by which `cm.spawn` starts `nproc` ranks of `worker`. `None` starts them as torchrun would."""
        return None

    @classmethod
    def run_ranks(cls, rank_main: Callable[[], None]) -> None:
        """Inside a worker of `cm.spawn`: call `rank_main`, which can be pickled, once for each rank that it holds."""
        rank_main()

    def start_process_group(self) -> bool:
        """Create torch's default process group if this backend has one, and say whether it has."""
        return False

    def offer_process_group(self) -> bool:
        """The same, for a program that has not asked for one. Without this, compmodel makes one on gloo or NCCL."""
        return False

    def withdraw_process_group(self) -> None:
        """Destroy the group that was offered, unless `start_process_group` has been called since."""

    @classmethod
    def at_exit(cls, failed: bool) -> None:
        """Release what outlives a job. Called as the process ends, after `close`, if the backend was ever started."""
