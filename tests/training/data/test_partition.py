"""The arithmetic of an epoch, on more ranks than a test can start."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st
from loader_kinds import flat

import compmodel as cm
from compmodel.training.data import partition
from compmodel.training.data.partition import block, borrow_from, fixed_steps, strided

some_ranks = st.integers(1, 9)
some_batches = st.lists(st.integers(1, 12), max_size=30)


def spans(layout):
    return [[list(layout.span(rank, step)) for step in range(layout.steps)] for rank in range(layout.ranks)]


def assert_covers(layout, length):
    """Every sample once, a batch for every rank in every step, and the right rest at every step."""
    read = spans(layout)
    assert length < layout.ranks or all(map(all, read))
    for step in range(layout.steps):
        before = flat(flat(own[:step] for own in read))
        assert len(before) == layout.done(step)
        assert sorted(before + flat(layout.unread(step, [length])[0])) == list(range(length))
    assert sorted(flat(flat(read))) == list(range(length))


@given(length=st.integers(0, 200), ranks=some_ranks, spare=st.integers(0, 12), merge=st.booleans())
def test_the_plan_of_an_epoch(length, ranks, spare, merge):
    batch_size = ranks + spare
    count = -(-length // batch_size)
    offsets = fixed_steps(length, batch_size, ranks, drop_last=False, merge=merge)
    sizes = [offsets[step + 1] - offsets[step] for step in range(len(offsets))]
    if length >= ranks * count:
        assert (sum(sizes), len(sizes)) == (length, count)
        assert all(ranks <= size <= batch_size for size in sizes)
        assert sum(size != batch_size for size in sizes) <= 1 + borrow_from(batch_size, ranks)
    elif merge and count > 1:
        assert sizes == [batch_size] * (count - 2) + [batch_size + length % batch_size]
    else:
        assert sizes == [batch_size] * (count - 1) + [length % batch_size]
    assert flat(block(length, rank, ranks) for rank in range(ranks)) == list(range(length))
    assert all(len(strided(0, length, rank, ranks)) == len(block(length, rank, ranks)) for rank in range(ranks))


@given(length=st.integers(0, 120), ranks=some_ranks, spare=st.integers(0, 12), phase=st.integers(0, 9))
def test_batches_of_one_size(length, ranks, spare, phase):
    offsets = fixed_steps(length, ranks + spare, ranks, drop_last=False, merge=True)
    assert_covers(partition.Strided(offsets, ranks, phase), length)
    assert_covers(partition.Blocks(offsets, ranks, phase), length)
    offsets = partition.fixed_batches(length, spare + 1, ranks, drop_last=False, merge=True)
    assert_covers(partition.WholeBatches(offsets, ranks), length)


@given(sizes=some_batches, ranks=some_ranks)
def test_batches_of_any_sizes(sizes, ranks):
    assert_covers(partition.Strided(partition.varying_steps(sizes, ranks, merge=True), ranks, 0), sum(sizes))
    whole = partition.fill_last_step(sizes, ranks, drop_last=False, merge=True)
    assert_covers(partition.WholeBatches(partition.Offsets(whole), ranks), sum(sizes))
    if len(whole) >= len(sizes):  # No batch is over its budget, since each is part of one that the sampler made.
        assert {sum(sizes[:n]) for n in range(len(sizes))} <= {sum(whole[:n]) for n in range(len(whole))}


@given(sizes=st.lists(some_batches.filter(bool), min_size=1, max_size=9), spare=st.integers(0, 12))
def test_ranks_with_their_own_data(sizes, spare):
    lengths, batch_size = list(map(sum, sizes)), len(sizes) + spare
    for merge in (True, False):
        samples = partition.LocalSamples(lengths, batch_size, spare, drop_last=False, merge=merge)
        for layout in (samples, partition.LocalBatches(sizes, drop_last=False, merge=merge)):
            assert [flat(own) for own in spans(layout)] == [list(range(length)) for length in lengths]
            assert not merge or all(map(all, spans(layout)))
        if not merge or min(lengths) * batch_size >= max(lengths) * len(sizes):
            assert max(map(len, flat(spans(samples)))) <= -(-batch_size // len(sizes)) + merge


def test_a_long_epoch_in_order_takes_no_memory():
    loader = cm.auto_dataloader(range(10**12), 2)
    next(iter(loader))
    tracemalloc.start()
    try:
        loader.load_state_dict({"seed": 0, "epoch": 0, "step": 10**11, "order": None})
        assert next(iter(loader)).tolist() == [2 * 10**11, 2 * 10**11 + 1] and len(loader) == 5 * 10**11
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
