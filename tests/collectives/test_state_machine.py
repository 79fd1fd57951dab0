"""Random sequences of calls, groups and mistakes on three ranks, against a model in one process."""

import collections

import pytest
import torch
from exact import assert_exact
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import compmodel as cm

WORLD = (0, 1, 2)


def value(rank, length, shape):
    data = torch.arange(length) * (rank + 1)
    return [data, {"n": rank + length, "t": data[::2].double()}, [float(rank)] * length, (data, {"x": data.int()})][
        shape
    ]


def combined(function, values):
    """The model's own tree walker."""
    first = values[0]
    if isinstance(first, dict):
        return {key: combined(function, [v[key] for v in values]) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and function is not joined):
        return type(first)(combined(function, column) for column in zip(*values, strict=True))
    return function(values)


def joined(leaves):
    if isinstance(leaves[0], torch.Tensor):
        return torch.cat(leaves)
    return [item for leaf in leaves for item in leaf] if isinstance(leaves[0], list) else list(leaves)


def largest(leaves):
    return torch.stack(leaves).amax(0) if isinstance(leaves[0], torch.Tensor) else max(leaves)


# For each call: how a rank makes it, and what the rank at position `me` should get, given the members' values.
CALLS = {
    "broadcast": (lambda v, root, n, **o: cm.broadcast(v, root, **o), lambda vs, root, me: vs[root]),
    "overwrite": (lambda v, root, n, **o: cm.broadcast(v, root, inplace=True, **o), lambda vs, root, me: vs[root]),
    "all_gather": (lambda v, root, n, **o: cm.all_gather(v, **o), lambda vs, root, me: vs),
    "gather": (lambda v, root, n, **o: cm.gather(v, root, **o), lambda vs, root, me: vs if me == root else None),
    "scatter": (lambda v, root, n, **o: cm.scatter([(v, i) for i in range(n)], root, **o), lambda vs, root, me: (vs[root], me)),
    "all_to_all": (lambda v, root, n, **o: cm.all_to_all([(v, i) for i in range(n)], **o), lambda vs, root, me: [(v, me) for v in vs]),
    "sum": (lambda v, root, n, **o: cm.all_reduce(v, inplace=True, **o), lambda vs, root, me: combined(sum, vs)),
    "max": (lambda v, root, n, **o: cm.reduce(v, "max", root, **o), lambda vs, root, me: combined(largest, vs) if me == root else None),
    "cat": (lambda v, root, n, **o: cm.all_gather_cat(v, **o), lambda vs, root, me: combined(joined, vs)),
    "barrier": (lambda v, root, n, **o: cm.barrier(**o), lambda vs, root, me: None),
}  # fmt: skip


def play(members, root, moves, in_background):
    """On a rank: make its move, and return the result or the name of the error."""
    group = cm.new_group(members)
    if not group.is_member:
        return None
    name, length, shape, spoil = moves[cm.get_rank()]
    options = {"group": group, "async_op": in_background, **({"timeout": -1} if spoil == "argument" else {})}
    mine = (lambda: 1) if spoil == "value" else value(cm.get_rank(), length, shape)
    try:
        result = CALLS[name][0](mine, root, len(members), **options)
        return result.result() if in_background else result
    except (cm.Error, ValueError) as error:
        return type(error).__name__


def hand_over(src, dst, length, shape):
    if cm.get_rank() == src:
        cm.send(value(src, length, shape), dst)
    return cm.recv(src) if cm.get_rank() == dst else None


def post(src, dst, tag, length, shape):
    if cm.get_rank() == src:
        cm.send(value(src, length, shape), dst, tag=tag, async_op=True)


def take(src, dst, tag, timeout):
    try:
        if cm.get_rank() == dst:
            return (
                cm.recv_any(tag=tag, timeout=timeout) if src is None else (src, cm.recv(src, tag=tag, timeout=timeout))
            )
    except cm.CollectiveTimeout:
        return "nothing"


names, lengths, shapes = st.sampled_from(list(CALLS)), st.sampled_from([1, 2, 7, 65, 700]), st.integers(0, 3)

tags = st.sampled_from(["a", "b"])


class Job(RuleBasedStateMachine):
    ranks = None

    @initialize()
    def start(self):
        self.members, self.in_background = WORLD, False
        self.waiting = collections.defaultdict(list)

    def teardown(self):
        for (src, dst, tag), values in getattr(self, "waiting", {}).items():
            for expected in values:
                assert_exact(self.ranks.run(take, src, dst, tag, 30)[dst], (src, expected))

    @rule(ends=st.permutations(WORLD), tag=tags, length=lengths, shape=shapes)
    def post_a_message(self, ends, tag, length, shape):
        self.ranks.run(post, *ends[:2], tag, length, shape)
        self.waiting[ends[0], ends[1], tag].append(value(ends[0], length, shape))

    @rule(ends=st.permutations(WORLD), tag=tags, from_any=st.booleans())
    def take_a_message(self, ends, tag, from_any):
        src, dst, _ = ends
        senders = [rank for rank in (WORLD if from_any else [src]) if self.waiting[rank, dst, tag]]
        found = self.ranks.run(take, None if from_any else src, dst, tag, 30 if senders else 0)[dst]
        assert_exact(found, (found[0], self.waiting[found[0], dst, tag].pop(0)) if senders else "nothing")
        assert not senders or found[0] in senders

    def check(self, moves, expected, root=0):
        results = self.ranks.run(play, self.members, self.members[root], moves, self.in_background)
        assert_exact([results[rank] for rank in self.members], expected)

    @rule(members=st.sets(st.sampled_from(WORLD), min_size=1), in_background=st.booleans())
    def switch(self, members, in_background):
        self.members, self.in_background = tuple(sorted(members)), in_background

    @rule(name=names, length=lengths, shape=shapes, root=st.integers(0, 2))
    def call(self, name, length, shape, root):
        root %= len(self.members)
        values = [value(rank, length, shape) for rank in self.members]
        expected = [CALLS[name][1](values, root, me) for me in range(len(values))]
        self.check([(name, length, shape, None)] * 3, expected, root)

    @rule(
        name=st.sampled_from(["all_gather", "gather", "all_to_all", "cat"]),
        sizes=st.tuples(*[lengths] * 3),
        shape=shapes,
    )
    def call_unevenly(self, name, sizes, shape):
        values = [value(rank, sizes[rank], shape) for rank in self.members]
        self.check(
            [(name, size, shape, None) for size in sizes], [CALLS[name][1](values, 0, me) for me in range(len(values))]
        )

    @rule(ends=st.permutations(WORLD), length=lengths, shape=shapes)
    def send(self, ends, length, shape):
        assert_exact(self.ranks.run(hand_over, *ends[:2], length, shape)[ends[1]], value(ends[0], length, shape))

    def with_odd_one(self, usual, odd):
        return [odd if rank == self.members[-1] else usual for rank in WORLD]

    @precondition(lambda self: len(self.members) > 1)
    @rule(two=st.lists(names, min_size=2, max_size=2, unique=True), length=lengths, shape=shapes)
    def disagree_on_the_call(self, two, length, shape):
        self.check(
            self.with_odd_one(*[(name, length, shape, None) for name in two]), ["MismatchError"] * len(self.members)
        )

    @precondition(lambda self: len(self.members) > 1)
    @rule(name=st.sampled_from(["sum", "max", "overwrite"]), length=lengths, shape=shapes)
    def disagree_on_the_layout(self, name, length, shape):
        moves = self.with_odd_one((name, length, shape, None), (name, length + 2, shape, None))
        self.check(moves, ["MismatchError"] * len(self.members))

    @rule(name=names, length=lengths)
    def pass_a_bad_argument(self, name, length):
        moves = self.with_odd_one((name, length, 0, None), (name, length, 0, "argument"))
        self.check(moves, ["MismatchError"] * (len(self.members) - 1) + ["ValueError"])

    @rule(name=st.sampled_from(["all_gather", "gather", "all_to_all", "sum", "cat"]), length=lengths)
    def pass_an_unsendable_value(self, name, length):
        moves = self.with_odd_one((name, length, 0, None), (name, length, 0, "value"))
        self.check(moves, ["UnsupportedValueError"] * len(self.members))


@pytest.mark.parametrize("job", ["3-shm-tiny", "3-backend-tiny", "3-bab-tiny"], indirect=True)
def test_random_sequences_match_the_model(job):
    Job.ranks = job
    run_state_machine_as_test(
        Job,
        settings=settings(max_examples=25, stateful_step_count=25, phases=[Phase.generate], report_multiple_bugs=False),
    )
