"""The real round and membership among 1,000 hosts, whose links are queues in memory. Messages and links are counted."""

import collections
import random
import threading
import types
from unittest import mock

import pytest

from compmodel.transport.channel import base
from compmodel.transport.channel.base import Channel, neighbours
from compmodel.transport.channel.link import Link
from compmodel.transport.channel.round import DirectRound
from compmodel.transport.health.membership import Membership
from compmodel.transport.health.monitor import PeerMonitor

SIZE, STAGES = 1000, 10
# One host runs at a time. Otherwise all would keep asking for the interpreter lock.
TURN = threading.Lock()


class Wire(Link):
    is_open = True

    def __init__(self, channel, peer):
        super().__init__(peer, channel.handlers, channel.group_lanes)
        self.channel = channel

    def transmit(self, parts):
        self.channel.messages += 1
        self.channel.hosts[self.peer].inbox.append((self.channel.position, data := b"".join(parts)))
        self.channel.hosts[self.peer].has_mail.set()
        return len(data)

    def pump(self):
        return self.channel.progress()


class Host(Channel):
    def __init__(self, hosts, position):
        with mock.patch.object(base, "Waker"):  # Each would take two descriptors.
            super().__init__(None)
        self.hosts, self.position, self.messages = hosts, position, 0
        self.inbox, self.has_mail = collections.deque(), threading.Event()
        self.membership = Membership(range(SIZE), position, None)
        self.membership.channel = self
        self.monitor = PeerMonitor(self.membership, None, range(SIZE), position, 0)
        self.monitor.follow()

    def link(self, peer):
        return self.links.get(peer) or self.links.setdefault(peer, Wire(self, peer))

    def progress(self):
        if has_mail := bool(self.inbox):
            peer, data = self.inbox.popleft()
            self.link(peer).feed(memoryview(data))
        return has_mail

    def sleep(self, done, seconds):
        while not done():
            self.has_mail.clear()
            if not self.progress():
                TURN.release()
                has_come = self.has_mail.wait(120)
                TURN.acquire()
                assert has_come


@pytest.fixture(scope="module")
def hosts():
    made = []
    made += [Host(made, position) for position in range(SIZE)]
    return made


@pytest.mark.slow
def test_a_round_takes_messages_and_links_by_the_logarithm_of_the_hosts(hosts):
    call, results = types.SimpleNamespace(timeout=120), {}

    def gather_then_disagree(host):
        TURN.acquire()
        over = DirectRound(host, host.monitor, range(SIZE))
        gathered = over.agree(call, b"same key", str(host.position).encode(), None)
        differing = over.agree(call, b"rank 617" if host.position == 617 else b"same key", b"", None)
        results[host.position] = [int(bytes(part)) for part in gathered[::37]] == list(range(0, SIZE, 37)), differing
        TURN.release()

    threads = [threading.Thread(target=gather_then_disagree, args=(host,), daemon=True) for host in hosts]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == dict.fromkeys(range(SIZE), (True, None))
    assert {(host.messages, len(host.links)) for host in hosts} == {(2 * STAGES, 2 * STAGES)}


def test_news_of_a_death_reaches_every_host_in_a_few_hops_though_a_third_of_them_are_stopped(hosts):
    dead, before = 400, sum(host.messages for host in hosts)
    running = set(random.Random(0).sample(range(SIZE), 2 * SIZE // 3)) - {dead}
    for position in neighbours(dead, SIZE) & running:
        (link := hosts[position].link(dead)).has_spoken = True
        hosts[position].tell(link, ConnectionResetError())
    hops = 0
    while any(not hosts[position].membership.lost for position in running):
        hops += 1
        assert hops <= 7
        arrived = {position: len(hosts[position].inbox) for position in running}
        for position, count in arrived.items():
            host = hosts[position]
            for _ in range(count):
                host.progress()
            while host.letters:
                host.membership._hear(*host.letters.popleft())
    assert {hosts[position].monitor.diagnose(grace=0).ranks for position in running} == {(dead,)}
    assert sum(host.messages for host in hosts) - before <= 2 * STAGES * len(running)
