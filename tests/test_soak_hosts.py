"""Hosts that fall silent, split or lose their links for a moment, at random times. `make soak` runs 40 such faults."""

import json
import os
import random
import re
import time

import pytest
from cluster import nodes
from forked import forked, join_on
from test_soak_faults import SIZE, work

import compmodel as cm

pytestmark = pytest.mark.slow
FAULTS = ("partition", "short cut", "silence")
SEEDS = range(40 if os.environ.get("COMPMODEL_SOAK") == "full" else 3)
SILENCE = 2


def plan(seed):
    rng = random.Random(seed)
    hosts = rng.choice(["abcd", "abac"])
    fault = FAULTS[seed % len(FAULTS)]
    return fault, hosts, rng.sample(sorted(set(hosts)), 2 if fault == "partition" else 1), rng.random() / 2


def rank_main(rank, seed, network, folder):
    os.environ["COMPMODEL_DIRECT"] = str(seed % 2)
    join_on(network, rank, plan(seed)[1], silence_timeout=SILENCE)
    (folder / f"in{rank}").touch()
    rng, outcome = random.Random(seed), None
    try:
        while not cm.broadcast((folder / "stop").exists()):
            work(rng, rank, with_messages=True)
    except cm.PeerError as error:
        outcome = time.time(), error.ranks, str(error)
        cm.runtime.session.end(str(error))
    (folder / str(rank)).write_text(json.dumps(outcome))
    cm.finalize()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_network_fault_at_a_random_moment(tmp_path, seed):
    fault, hosts, cut_off, delay = plan(seed)
    nodes_cut_off = [ord(host) - ord("a") for host in cut_off]
    with nodes(tmp_path, 4) as made, forked(SIZE, rank_main, seed, made.network, tmp_path) as ranks:
        while len(list(tmp_path.glob("in?"))) < SIZE:
            assert all(rank.is_alive() for rank in ranks)
            time.sleep(0.02)
        time.sleep(delay)
        made.split_off(nodes_cut_off)
        cut_at = time.time()
        if fault == "short cut":
            time.sleep(SILENCE / 2)
            made.plug(nodes_cut_off[0])
            (tmp_path / "stop").touch()
        assert [rank.join(40) or rank.exitcode for rank in ranks] == [0] * SIZE
    for rank, host in enumerate(hosts):
        outcome = json.loads((tmp_path / str(rank)).read_text())
        if fault == "short cut":
            assert outcome is None
        else:
            when, _, text = outcome
            assert "went silent" in text and when - cut_at < SILENCE + 5
            named = set(map(int, re.findall(r"\d+", re.search(r"ranks? ([-\d, ]+) went silent", text)[1])))
            assert all((hosts[other] in cut_off) != (host in cut_off) for other in named), text
