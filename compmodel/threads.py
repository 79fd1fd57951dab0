"""Runs what may never return, for a limited time."""

import threading
import time
from collections.abc import Callable, Iterable


def attempt(tasks: Iterable[Callable[[], object]], seconds: float, name: str) -> list[threading.Thread]:
    """Run the tasks side by side, and wait up to `seconds` for them. Returns the threads of those still running."""
    deadline, threads = time.monotonic() + seconds, []
    for task in tasks:
        thread = threading.Thread(target=task, name=f"compmodel-{name}", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread during `atexit`.
            task()
        else:
            threads.append(thread)
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return [thread for thread in threads if thread.is_alive()]
