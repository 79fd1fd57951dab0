"""The framing, on links in memory that take and give bytes in pieces of any size."""

import contextlib
import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compmodel.transport.channel.addresses import choose_address
from compmodel.transport.channel.link import Link

LANES = {2, 3}


class Loop(Link):
    """What it writes lies in `wire`."""

    is_open = True

    def __init__(self, room=()):
        self.wire, self.room, self.handled = bytearray(), list(room), []
        super().__init__(0, {1: lambda _, packet: self.handled.append(bytes(packet))}, LANES)

    def transmit(self, parts):
        data = b"".join(parts)[: self.room.pop() if self.room else None]
        self.wire += data
        return len(data)

    def pump(self):
        return self.flush()


payloads = st.binary(max_size=40) | st.builds(bytes.__mul__, st.binary(min_size=1, max_size=3), st.just(17_000))
pieces = st.lists(st.integers(0, 60) | st.integers(0, 60_000), max_size=30)


@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 9]), payloads), max_size=12), pieces, pieces, st.integers(0, 30))
def test_frames_arrive_whole_and_in_order_however_the_bytes_are_cut(frames, written, read, reads_before_sinks):
    sender, receiver = Loop(written), Loop()
    for lane, data in frames:
        source = bytearray(data)
        if lane == 3:
            sender.stream(lane, [memoryview(source)[:5], memoryview(source)[5:]])
            sender.detach()
            source[:] = bytes(len(source))
        else:
            sender.post(lane, data[:3], data[3:])
    while sender.backlog:
        sender.flush()
    assert sender.written == sender.queued

    streamed = b"".join(data for lane, data in frames if lane == 3)
    sink, wire = memoryview(bytearray(len(streamed))), memoryview(sender.wire)
    for index, size in enumerate([*read, len(wire)]):
        if index == min(reads_before_sinks, len(read)):
            end = receiver.lane(3).expect([sink[:7], sink[7:]])
        receiver.feed(wire[:size])
        wire = wire[size:]
    assert (sink, receiver.lane(3).filled) == (streamed, end)
    assert receiver.handled == [data for lane, data in frames if lane == 1]
    assert list(map(bytes, receiver.lane(2).pieces)) == [data for lane, data in frames if lane == 2]
    assert set(receiver.lanes) <= LANES


headers = st.builds(
    struct.pack, st.just("<QQB"), st.integers(0, 4), st.integers(0, 2**64 - 1) | st.integers(0, 99), st.integers(0, 2)
)


@given(st.lists(headers | st.binary(max_size=50), max_size=20))
def test_garbage_is_refused_or_kept_at_its_own_size(chunks):
    link = Loop()
    with contextlib.suppress(ValueError, MemoryError):
        for chunk in chunks:
            link.feed(memoryview(chunk))
    kept = [*link.handled, *(piece for lane in link.lanes.values() for piece in lane.pieces)]
    assert sum(map(len, kept)) <= sum(map(len, chunks))


def test_a_closed_lane_writes_no_more_to_its_readers_memory_and_keeps_nothing():
    sender, receiver, sink = Loop(), Loop(), bytearray(4_000_000)
    sender.stream(3, [b"x" * len(sink)])
    sender.post(1, b"next")
    receiver.lane(3).expect([memoryview(sink)])
    receiver.feed(memoryview(sender.wire)[:117])
    receiver.close_lane(3)
    tracemalloc.start()
    receiver.feed(memoryview(sender.wire)[117:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sink.count(b"x"), receiver.handled, peak < 10_000) == (100, [b"next"], True)


LOOPBACK, DOCKER = "127.0.0.1/8", "172.17.0.1/16"


@pytest.mark.parametrize(
    ("mine", "other", "chosen"),
    [
        (["10.0.0.1/24", LOOPBACK], ["10.0.0.1/24", LOOPBACK], "127.0.0.1"),
        ([DOCKER, "10.0.0.1/24", LOOPBACK], [DOCKER, "10.0.0.2/24", LOOPBACK], "10.0.0.1"),
        (["192.168.5.1/24", "10.0.0.1/24", LOOPBACK], ["192.168.6.1/24", "10.0.0.2/24", LOOPBACK], "10.0.0.1"),
        (["2001:db8::1/64", LOOPBACK], ["2001:db8::2/64", LOOPBACK], "2001:db8::1"),
        (["10.1.0.1/24"], ["10.2.0.1/24"], "10.1.0.1"),
    ],
)
def test_a_rank_listens_only_where_the_other_hosts_reach_it(mine, other, chosen):
    assert choose_address(mine, [mine, other]) == chosen
