"""`auto_dataloader`: a `DataLoader` whose ranks together read what one process would."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from compmodel.runtime.getters import device, get_world_size
from compmodel.training.data import samplers
from compmodel.training.data.progress import Progress
from compmodel.training.data.streams import DealtStream

_SEEDS = 1 << 62


class Loader(DataLoader[Any]):
    """What `auto_dataloader` returns: a `DataLoader` that can be resumed."""

    def __init__(self, *args: Any, progress: Progress | None = None, **options: Any) -> None:
        """Takes `DataLoader`'s own arguments, because frameworks rebuild loaders from them."""
        super().__init__(*args, **options)
        self._progress = progress or Progress(0)
        if isinstance(batches := self.batch_sampler, samplers.RankBatches):
            # `DataLoader` leaves these blank beside a batch sampler, and forbids setting them. Programs read them.
            vars(self).update(sampler=batches.sampler, batch_size=batches.batch_size, drop_last=batches.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch in super().__iter__():
            self._progress.deliver()
            yield batch

    def __len__(self) -> int:
        return self.dataset.count_batches() if isinstance(self.dataset, DealtStream) else super().__len__()

    @property
    def loss_weight(self) -> float:
        """The size of this rank's latest batch, over the mean size on all ranks.

        A mean loss times this has the gradient of one process, even in a step that the ranks cannot share equally.
        """
        return self._progress.loss_weight

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. Without this, epochs count by themselves."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch, in plain values. Rank 0's serves for every rank."""
        return self._progress.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place. Call it on every rank."""
        self._progress.load_state_dict(state)


def auto_dataloader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    shuffle: bool | None = None,
    sampler: Any = None,
    batch_sampler: Any = None,
    drop_last: bool = False,
    seed: int | None = None,
    **options: Any,
) -> Loader:
    """A loader of this rank's part of each batch. `batch_size` is the global one, and no sample is ever repeated.

    Unshuffled, each rank reads a contiguous block, so `all_gather_cat` returns dataset order. Shuffled, the order
    changes each epoch, and follows from rank 0's `seed`, which is drawn from torch's generator if not given.

    The last batches are evened out so that all ranks get equally many. Where the samples are too few for that, a
    shuffled loader leaves the remainder out for the epoch, and an unshuffled one gives some ranks one batch fewer.

    A `sampler` or `batch_sampler` is written as for one process, and so is an iterable dataset, which rank 0 reads.
    Other options go to `DataLoader`. Making a loader does not communicate. Iterating does, unless its order is fixed.
    """
    is_stream = isinstance(dataset, IterableDataset)
    given = {"shuffle": shuffle or None, "sampler": sampler, "batch_sampler": batch_sampler}
    orders = [name for name, value in given.items() if value is not None]
    if is_stream and orders:
        raise ValueError(f"{orders[0]}= does not go with an iterable dataset, which chooses its own order")
    if len(orders) > 1:
        raise ValueError(f"{orders[0]}= and {orders[1]}= both choose the order. Pass one of them.")
    if batch_sampler is not None and (batch_size is not None or drop_last):
        raise ValueError("batch_sampler= makes the batches, so it goes with neither batch_size= nor drop_last=")
    if samplers.is_presplit(batch_sampler) or samplers.is_presplit(getattr(batch_sampler, "sampler", None)):
        raise ValueError("this batch_sampler makes one rank's batches already. Pass it to a plain DataLoader.")
    size = get_world_size() if batch_sampler is not None else _check_batch_size(batch_size)
    if seed is None:
        seed = int(torch.randint(_SEEDS, (), generator=options.get("generator"), device="cpu")) if orders else 0
    elif not isinstance(seed, numbers.Integral) or not 0 <= seed < 2 * _SEEDS:
        raise ValueError(f"seed={seed!r} is not an integer from 0 to 2**63 - 1")
    progress = Progress(int(seed))
    options.setdefault("pin_memory", torch.cuda.is_available() and device().type == "cuda")

    if is_stream:
        finishing = {
            "collate_fn": options.pop("collate_fn", None) or default_collate,
            "pin_memory": options.pop("pin_memory"),
        }
        stream = DealtStream(DataLoader(dataset, size, collate_fn=list, **options), size, drop_last, progress)
        return Loader(stream, batch_size=None, progress=progress, **finishing)
    kind: type[samplers.RankSampler]
    if batch_sampler is not None:
        kind, source = samplers.DrawnBatchSampler, batch_sampler
    elif sampler is not None:
        kind, source = samplers.kind_for(sampler), sampler
    else:
        kind, source = samplers.ShuffledSampler if shuffle else samplers.RankSampler, _indices_of(dataset)
    batches = samplers.RankBatches(kind(source, size, drop_last, progress))
    return Loader(dataset, batch_sampler=batches, progress=progress, **options)


def _indices_of(dataset: Any) -> Any:
    if not hasattr(dataset, "__len__"):
        raise TypeError("the dataset has no length. Give it __len__, or make it a torch.utils.data.IterableDataset.")
    return torch.utils.data.SequentialSampler(dataset)


def _check_batch_size(batch_size: Any) -> int:
    if isinstance(batch_size, bool) or not isinstance(batch_size, numbers.Integral) or batch_size < 1:
        raise ValueError(f"batch_size={batch_size!r} is not a positive integer. Pass the size over all ranks together.")
    if batch_size < (ranks := get_world_size()):
        raise ValueError(
            f"batch_size={batch_size} is the size over all ranks together, and too small to give each of {ranks} a "
            f"sample. For {batch_size} on each rank, pass {batch_size} * cm.get_world_size()."
        )
    return int(batch_size)
