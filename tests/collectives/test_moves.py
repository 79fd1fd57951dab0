"""Who gets what from each way of moving values."""

import collections
import time

import numpy as np
import pytest
import torch
from catalogue import Batch
from exact import assert_exact

import compmodel as cm


def item(sender, receiver, scale):
    return {"from": sender, "text": "t" * scale * receiver, "data": torch.arange(scale * (sender + 2 * receiver))}


@pytest.mark.parametrize("scale", [1, 30, 9000])
def test_gather_scatter_and_all_to_all(job, scale):
    def check():
        rank, ranks = cm.get_rank(), range(cm.get_world_size())
        outgoing, incoming = [item(rank, to, scale) for to in ranks], [item(by, rank, scale) for by in ranks]
        assert_exact(cm.all_to_all(outgoing), incoming)
        for root in ranks:
            assert_exact(cm.gather(outgoing[root], dst=root), incoming if rank == root else None)
            assert_exact(cm.scatter(outgoing if rank == root else None, src=root), incoming[root])
        assert cm.scatter(torch.arange(len(ranks))) == rank

    job.run(check)


def test_send_and_recv_round_a_ring(trio):
    def check():
        rank = cm.get_rank()
        for scale in (1, 90000):
            if rank == 0:
                cm.send(item(0, 1, scale), 1)
            assert_exact(cm.recv((rank - 1) % 3), item((rank - 1) % 3, rank, scale))
            if rank:
                cm.send(item(rank, (rank + 1) % 3, scale), dst=(rank + 1) % 3)
        return cm.all_reduce(1)

    assert trio.run(check) == [3] * 3


@pytest.mark.parametrize("length", [3, 2_000_000])
def test_a_tensor_may_be_overwritten_as_soon_as_send_returns(pair, length):
    def check():
        if cm.get_rank():
            return [cm.recv(0).sum().item() for _ in range(2)]
        tensor = torch.ones(length)
        cm.send(tensor, 1)
        future = cm.send(tensor.fill_(2), 1, async_op=True)
        tensor.zero_()
        return future.result()

    assert pair.run(check) == [None, [length, 2 * length]]


def test_send_waits_for_its_recv(pair, tmp_path):
    def check():
        if cm.get_rank() == 0:
            cm.send(1, 1)
            cm.send(2, 1)
            return (tmp_path / "receiving").exists()
        cm.recv(0)
        time.sleep(0.3)
        (tmp_path / "receiving").touch()
        return cm.recv(0)

    assert pair.run(check) == [True, 2]


def test_device_says_where_tensors_land(job):
    def check():
        size, value = cm.get_world_size(), {"small": torch.ones(2), "large": torch.ones(50000), "array": np.ones(2)}
        results = [cm.broadcast(value, device="meta"), cm.scatter([value] * size, device="meta")]
        results += [*cm.all_gather(value, device="meta"), cm.all_reduce(value, device="meta")]
        for result in results:
            assert result["small"].is_meta
            assert result["large"].is_meta
            assert result["array"].sum() >= 2
        assert value["small"].is_cpu
        assert cm.all_gather(value, device="cpu")[cm.get_rank()] is value

    job.run(check)


def state(rank, length):
    weight = torch.full((length, 2), float(rank))
    tensors = {"weight": weight, "tied": weight.detach(), "view": torch.full((4, length), rank)[::2].T}
    entries = {**tensors, "batch": Batch(np.full(length, rank), f"rank {rank}"), "none": None}
    return collections.OrderedDict(entries)


@pytest.mark.parametrize("length", [1, 9000])
def test_broadcast_in_place_writes_into_the_callers_tensors(job, length):
    def check():
        rank, last = cm.get_rank(), cm.get_world_size() - 1
        mine = state(rank, length)
        version = mine["weight"]._version
        got = cm.broadcast(mine, last, inplace=True)
        assert_exact(got, state(last, length))
        assert all(got[key] is mine[key] for key in ("weight", "tied", "view"))
        assert got["batch"].inputs is mine["batch"].inputs
        assert (mine["weight"]._version > version) == (rank != last)

    job.run(check)


def test_broadcast_in_place_pairs_by_key_and_updates_a_model(trio):
    def check():
        torch.manual_seed(cm.get_rank())
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        named = dict(model.named_parameters())
        # The same keys, in another order and of another type.
        cm.broadcast({np.str_(key): named[key] for key in reversed(named)} if cm.get_rank() else named, inplace=True)
        cm.assert_same(model.state_dict())
        return model[0].weight.tolist()

    torch.manual_seed(0)
    assert trio.run(check) == [torch.nn.Linear(3, 3).weight.tolist()] * 3


def test_autograd_notices_a_write_in_place(pair):
    def check():
        for write in (lambda t: cm.all_reduce(t, inplace=True), lambda t: cm.broadcast(t, 1, inplace=True)):
            weight, scale = torch.ones(2, requires_grad=True), torch.ones(2)
            loss = (weight * scale).sum()
            write(scale)
            if cm.get_rank() == 0:
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()

    pair.run(check)


def test_broadcast_in_place_refuses_what_it_cannot_write(pair):
    def check():
        rank, tensor = cm.get_rank(), torch.full((2,), float(cm.get_rank()))
        with pytest.raises(cm.MismatchError, match=r"(?s)value\['a'\].*shape \(1,\).*shape \(2,\)"):
            cm.broadcast({"a": torch.ones(rank + 1), "b": tensor}, inplace=True)
        with pytest.raises(cm.MismatchError, match="is tied to another tensor"):
            cm.broadcast([tensor, tensor if rank else torch.ones(2)], inplace=True)
        assert tensor[0] == rank
        for value in (torch.nn.Linear(1, 1), tensor[:1].expand(3), torch.empty(1, device="meta"), tensor.to_sparse()):
            with pytest.raises(ValueError, match="inplace=True cannot write into value"):
                cm.broadcast(value, inplace=True)
        untied = cm.broadcast([tensor, torch.ones(2) if rank else tensor], inplace=True)
        assert_exact(untied, [torch.zeros(2)] * 2)

    pair.run(check)
