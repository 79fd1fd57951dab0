"""What the ranks of the native backend leave for each other in the job's store."""

import contextlib
import socket
from typing import Any

import torch.distributed as dist

from .network import tcp_store_under


class StoreGuard:
    """Tells whether the store's server is still there. torch logs a C++ stack trace for each request once it is not.

    The server often lives in rank 0, which may exit first. An idle connection shows that, and costs the server nothing.
    """

    def __init__(self, store: dist.Store) -> None:
        self.is_lost = False
        self._connection: socket.socket | None = None
        if server := tcp_store_under(store):
            self._connection = socket.create_connection((server.host, server.port))
            self._connection.setblocking(False)

    def call(self, request: Any, *arguments: Any) -> Any:
        """The result of one of the store's methods. Raises `ConnectionError` if the store is gone."""
        try:
            if self._connection and not self.is_lost:
                with contextlib.suppress(BlockingIOError):
                    self.is_lost = not self._connection.recv(1)
            if not self.is_lost:
                return request(*arguments)
        except (OSError, RuntimeError):
            self.is_lost = True
        raise ConnectionError("the job's store is gone")

    def close(self) -> None:
        """Make no more requests."""
        self.is_lost = True
        if self._connection:
            self._connection.close()


class Notes:
    """One model's notes. Each member's key exists from the start, so that one request reads them all."""

    def __init__(self, store: dist.Store, guard: StoreGuard, rank: int, size: int) -> None:
        self._store, self._guard, self._own = store, guard, f"note/{rank}"
        self._keys = [f"note/{member}" for member in range(size)]
        store.set(self._own, "")

    def post(self, note: bytes) -> None:
        """Replace this rank's note."""
        self._guard.call(self._store.set, self._own, note)

    def read(self) -> dict[int, bytes]:
        """Every member's note."""
        return dict(enumerate(self._guard.call(self._store.multi_get, self._keys)))

    def release(self) -> None:
        """This rank has no more use for the notes. The last member to say so deletes them."""
        if self._store.add("released", 1) == len(self._keys):
            for key in (*self._keys, "released"):
                self._store.delete_key(key)


class Inbox:
    """Each rank has a key, to which the others append."""

    def __init__(self, store: Any, guard: StoreGuard, rank: int) -> None:
        self._shared, self._guard, self._own = store, guard, f"inbox/{rank}"
        self._store: Any = None
        store.set(self._own, "")

    def post(self, data: bytes, dst: int) -> None:
        """Add to a rank's inbox."""
        self._guard.call(self._client().append, f"inbox/{dst}", data)

    def collect(self) -> bytes:
        """Empty this rank's inbox."""
        found: bytes = self._guard.call(self._client().get, self._own)
        while found and (more := self._guard.call(self._client().compare_set, self._own, found, b"")):
            found = more
        return found

    def _client(self) -> Any:
        # A client takes one request at a time, and a late rank may be waiting in the program's own.
        if self._store is None:
            can_clone = hasattr(self._shared, "clone") and tcp_store_under(self._shared)  # From torch 2.8.
            self._store = self._guard.call(self._shared.clone) if can_clone else self._shared
        return self._store
