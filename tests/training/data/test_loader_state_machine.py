"""Whatever a program does with a loader on real ranks, each sample of an epoch is delivered once."""

import json

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from loader_kinds import PRESPLIT, SHARED, epoch, flat, make

import compmodel as cm


class Program:
    """One rank's side. The job is resized by using a group of fewer ranks."""

    def __init__(self):
        self.groups = {size: cm.new_group(range(3 - size, 3)) for size in (1, 2, 3)}

    def start(self, kind, length, size, batch_size, state):
        self.group, self.iterator, self.fails = self.groups[size], None, False
        if self.group.is_member:
            self.loader = make(kind, length, batch_size, group=self.group, collate_fn=self.collate)
            if state:
                self.loader.load_state_dict(state)

    def collate(self, samples):
        if self.fails:
            raise KeyError(samples)
        return torch.tensor(samples)

    def step(self, fails):
        """This rank's samples, and their weight."""
        self.iterator, self.fails = iter(self.loader) if self.iterator is None else self.iterator, fails
        try:
            return next(self.iterator).tolist(), self.loader.loss_weight
        except KeyError as error:
            return error.args[0], None
        except StopIteration:
            self.iterator = None
            return None
        finally:
            self.fails = False

    def look(self, batches):
        """A peek, or a whole pass. Returns what it read, and whether the place is as it was."""
        before = self.loader.state_dict(), self.loader.loss_weight, self.loader.epoch
        seen = flat(epoch(self.loader, batches))
        return seen, before == (self.loader.state_dict(), self.loader.loss_weight, self.loader.epoch)

    def save(self):
        return json.dumps(self.loader.state_dict())


PROGRAMS = []


def call(name, *arguments):
    if not PROGRAMS:  # Also in the new processes that follow a failure.
        PROGRAMS.append(Program())
    program = PROGRAMS[0]
    return getattr(program, name)(*arguments) if name == "start" or program.group.is_member else None


class Machine(RuleBasedStateMachine):
    ranks = None

    @initialize(kind=st.sampled_from(SHARED + PRESPLIT), length=st.integers(8, 30), size=st.integers(1, 3))
    def start(self, kind, length, size):
        self.kind, self.length, self.size = kind, length, size
        self.saved = None, 0, frozenset(range(length))
        self.restore(size, 4)

    def run(self, *arguments):
        return self.ranks.run(call, *arguments)[3 - self.size :]

    @rule(size=st.integers(1, 3), batch_size=st.integers(3, 8))
    def restore(self, size, batch_size):
        state, self.epoch, self.unread = self.saved
        self.size = self.size if self.kind in PRESPLIT else min(size, len(self.unread) or size)
        self.run("start", self.kind, self.length, self.size, batch_size, state and json.loads(state, parse_int=float))
        self.taken, self.peeks, self.looks, self.can_save = 0, 0, 0, True

    @rule(count=st.integers(1, 5), fails=st.booleans())
    def iterate(self, count, fails):
        for number in range(count):
            results = self.run("step", fails and number == 1)
            self.peeks = self.looks = 0
            if not self.unread:
                assert results == [None] * self.size
                self.epoch, self.unread, self.taken = self.epoch + 1, frozenset(range(self.length)), 0
                self.can_save = True
                return
            batches, weights = zip(*results, strict=True)
            samples = flat(batches)
            assert all(batches) and len(set(samples)) == len(samples) and self.unread >= set(samples)
            self.unread -= set(samples)
            # A batch that raised stays ahead of the place until the loop goes past it.
            self.can_save = weights[0] is not None
            if self.can_save:
                self.taken += 1
                assert weights == pytest.approx([len(batch) * self.size / len(samples) for batch in batches])

    @precondition(lambda self: not self.peeks and not self.taken and self.can_save)
    @rule()
    def peek(self):
        assert self.unread >= set(flat(seen for seen, _ in self.run("look", 1)))
        self.peeks, self.can_save = 1, False

    @precondition(lambda self: self.taken > 1 and not self.looks)
    @rule(batches=st.sampled_from([1, None]))
    def nest(self, batches):
        seen, is_unmoved = zip(*self.run("look", batches), strict=True)
        # A stream that keeps its place in itself gives the inner pass only what is left, as it does in torch.
        assert batches or "seekable" in self.kind or sorted(flat(seen)) == list(range(self.length))
        assert all(is_unmoved)
        self.looks = 1

    @precondition(lambda self: self.can_save)
    @rule(member=st.integers(0, 2))
    def save(self, member):
        state = self.run("save")[member % self.size]
        epoch, unread = (self.epoch, self.unread) if self.unread else (self.epoch + 1, frozenset(range(self.length)))
        assert json.loads(state)["epoch"] == epoch
        self.saved = state, epoch, unread


def test_every_sample_is_delivered_once(rank_pools):
    Machine.ranks = rank_pools(3, "gloo")
    Machine.ranks.restart(timeout=60)
    try:
        run_state_machine_as_test(
            Machine, settings=settings(max_examples=100, phases=[Phase.generate], stateful_step_count=25)
        )
    finally:
        Machine.ranks.run(lambda: PROGRAMS.clear())
