"""Jobs deep enough for every level of gloo's trees, on one host and on several."""

import string
import threading
import time
from unittest import mock

import pytest
import torch
from exact import assert_exact
from forked import run_job

import compmodel as cm
from compmodel.backends.native.links import Links
from compmodel.transport.channel.link import Link

pytestmark = pytest.mark.slow


def every_call(group, length):
    ranks = group.ranks if group else tuple(range(cm.get_world_size()))
    rank, size, options = cm.get_rank(), len(ranks), {"group": group}

    def rows(owner, to=0):
        return torch.arange(length + (owner + to) % 3) + 1000 * owner + to

    for root in (ranks[0], ranks[size // 2], ranks[-1]):
        assert_exact(cm.broadcast({"rows": rows(rank)}, root, **options), {"rows": rows(root)})
        assert_exact(cm.gather(rows(rank), root, **options), list(map(rows, ranks)) if rank == root else None)
        assert_exact(cm.scatter([rows(rank, to) for to in ranks], root, **options), rows(root, rank))
        total = sum(rows(other)[:length] for other in ranks)
        assert_exact(cm.reduce(rows(rank)[:length], dst=root, **options), total if rank == root else None)
    assert_exact(cm.all_gather("x" * length * (rank % 2), **options), ["x" * length * (other % 2) for other in ranks])
    assert_exact(cm.all_gather_cat(rows(rank), **options), torch.cat(list(map(rows, ranks))))
    assert_exact(cm.all_to_all([rows(rank, to) for to in ranks], **options), [rows(other, rank) for other in ranks])
    assert_exact(cm.all_reduce(rows(rank)[:length], **options), total)
    assert_exact(cm.reduce_scatter(rows(rank)[:length], **options), total.tensor_split(size)[ranks.index(rank)])
    # Its partial sums overflow half precision, and a host's ranks may all count for nothing.
    half = torch.full((length,), 60000.0 if rank % 2 else torch.nan).half()
    assert_exact(cm.all_reduce(half, "mean", weight=rank % 2 * rank, **options), torch.full((length,), 60000.0).half())
    cm.assert_same(
        cm.all_reduce(torch.randn(length, generator=torch.Generator().manual_seed(rank)), **options), **options
    )
    with pytest.raises(cm.MismatchError) as caught:
        cm.barrier(tag=int(rank == ranks[-2]), **options)
    assert caught.value.ranks == (ranks[-2],)


def on_world_and_subgroup(lengths):
    group = cm.new_group([rank for rank in range(cm.get_world_size()) if rank % 4])
    for length in lengths:
        every_call(None, length)
        if group.is_member:
            every_call(group, length)
    return cm.get_transport()


@pytest.mark.parametrize(
    ("hosts", "lengths", "is_tiny", "transport"),
    [
        (string.ascii_letters[:11], (3, 700, 40_000), False, "direct"),
        ("a" * 9, (3, 40_000), False, "shared memory"),
        ("abcabdaeab", (3, 700, 300_000), False, "two levels (shared memory within 5 hosts"),
        ("baabcbb", (3, 900), True, "two levels (shared memory within 3 hosts"),
        ("aaaaaaaabbbbbbbbccccccccdddddddd", (3, 5000), False, "two levels (shared memory within 4 hosts"),
    ],
)
def test_every_call(tmp_path, hosts, lengths, is_tiny, transport):
    results = run_job(len(hosts), tmp_path, hosts, on_world_and_subgroup, lengths, is_tiny=is_tiny)
    assert all(result.startswith(transport) for result in results)


def sent_by(call):
    """The messages and bytes that this rank hands to gloo or to the channel in a call."""
    sent, start, write = [], Links._start, Link._write

    def counted(links, method, tensor, peer):
        sent.extend([tensor.nbytes] * (method == "send"))
        return start(links, method, tensor, peer)

    def counted_here(link, parts, size):
        sent.extend([size] * (threading.current_thread() is threading.main_thread()))  # The others write only news.
        return write(link, parts, size)

    with mock.patch.object(Links, "_start", counted), mock.patch.object(Link, "_write", counted_here):
        call()
    return len(sent), sum(sent)


def small_messages():
    calls = [cm.barrier, lambda: cm.all_gather("x" * 900), lambda: cm.all_reduce(torch.ones(300))]
    return [sent_by(call)[0] for call in calls]


def test_a_small_call_takes_messages_by_the_logarithm_of_the_hosts(tmp_path):
    hosts = string.ascii_letters[:16] + "abcd"
    counts = run_job(len(hosts), tmp_path, hosts, small_messages)
    assert max(map(max, counts)) <= 2 * 4
    assert counts[16:] == [[0, 0, 0]] * 4


def large_bytes(nbytes):
    data, size = torch.ones(nbytes // 4), cm.get_world_size()
    calls = {
        "broadcast": lambda: cm.broadcast(data, size - 1),
        "all_gather": lambda: cm.all_gather(data[: len(data) // size]),
        "all_reduce": lambda: cm.all_reduce(data),
        "reduce_scatter": lambda: cm.reduce_scatter(data),
        "all_to_all": lambda: cm.all_to_all(data.view(size, -1)),
    }
    return {name: cm.all_reduce(sent_by(call)[1]) for name, call in calls.items()}


def test_a_large_call_puts_the_fewest_bytes_between_the_hosts(tmp_path):
    nbytes, hosts = 3 * 2**21, "abcd" * 3
    least = {"broadcast": 3, "all_gather": 3, "all_reduce": 6, "reduce_scatter": 3, "all_to_all": 9}
    for name, sent in run_job(len(hosts), tmp_path, hosts, large_bytes, nbytes)[0].items():
        assert least[name] * nbytes <= sent <= 1.05 * least[name] * nbytes, name


def with_a_leader_that_cannot_allocate():
    rank, data = cm.get_rank(), torch.arange(300_000)
    with (
        mock.patch("compmodel.collectives.buffers.allocate_buffers", side_effect=MemoryError)
        if rank == 2
        else mock.MagicMock()
    ):
        try:
            return [torch.equal(part, data + other) for other, part in enumerate(cm.all_gather(data + rank))]
        except cm.UnsupportedValueError:
            return "refused"


def test_a_leader_that_cannot_take_a_value_still_passes_it_on(tmp_path):
    assert run_job(4, tmp_path, "aabb", with_a_leader_that_cannot_allocate) == [[True] * 4] * 2 + [
        "refused",
        [True] * 4,
    ]


def with_one_late(late, folder):
    cm.barrier()
    if cm.get_rank() == late:
        while len(list(folder.glob("named*"))) < cm.get_world_size() - 1:
            time.sleep(0.05)
        return (late,)
    with pytest.raises(cm.CollectiveTimeout) as caught:
        cm.all_reduce(1, timeout=1.5)
    (folder / f"named{cm.get_rank()}").touch()
    return caught.value.ranks


@pytest.mark.parametrize("late", [2, 5], ids=["a leader", "another"])
def test_every_rank_names_one_that_is_late_on_any_host(tmp_path, late):
    assert run_job(7, tmp_path, "aabcbbc", with_one_late, late, tmp_path) == [(late,)] * 7
