"""Keeps the notes of the native backend in the job's store."""

import torch.distributed as dist


class Notes:
    """One model's notes. Each member's key exists from the start, so that one request reads them all."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._own = store, f"note/{rank}"
        self._keys = [f"note/{member}" for member in range(size)]
        self._is_lost = False
        store.set(self._own, "")

    def post(self, note: bytes) -> None:
        """Replace this rank's note."""
        self._store.set(self._own, note)  # type: ignore[arg-type]

    def read(self) -> dict[int, bytes] | None:
        """Every member's note, or `None` once the store is gone: torch logs a stack trace for each try."""
        if not self._is_lost:
            try:
                return dict(enumerate(self._store.multi_get(self._keys)))
            except dist.DistError:
                self._is_lost = True
        return None

    def release(self) -> None:
        """This rank has no more use for the notes. The last member to say so deletes them."""
        if self._store.add("released", 1) == len(self._keys):
            for key in (*self._keys, "released"):
                self._store.delete_key(key)
