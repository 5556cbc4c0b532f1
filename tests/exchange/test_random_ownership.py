"""Random sequences of ownership operations, against a model of what each must hold and free."""

import contextlib
import gc
from dataclasses import dataclass, field

import pytest
from fixtures import Producer
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import pybridge
from pybridge import JuliaError, seval

OPERATIONS = """(
    borrow = make -> Ref{Any}(borrow(make())),
    own = () -> Ref{Any}(Float32[0, 1, 2, 3, 4, 5]),
    view = (ref, skip) -> Ref{Any}(skip == 0 ? vec(ref[]) : @view ref[][(skip + 1):end]),
    lend = ref -> ref[],
    read = ref -> Tuple(ref[]),
    write = (ref, value) -> (ref[][1] = value; nothing),
    release = ref -> release!(ref[]),
    fail = make -> @scope((h = borrow(make()); lend(h); error("on purpose"))),
    collect = full -> GC.gc(full),
)"""


@dataclass(eq=False)
class Memory:
    """Six floats: borrowed from `producer`, or else Julia's own."""

    producer: Producer | None
    scope: object = None
    released: bool = False
    values: list = field(default_factory=lambda: list(range(6)))


@dataclass(eq=False)
class Alias:
    memory: Memory
    start: int
    value: object  # a Ref in Julia, or a tensor in Python


picks = st.integers(0, 1000)


class Ownership(RuleBasedStateMachine):
    julia = None

    def __init__(self):
        super().__init__()
        self.memories, self.arrays, self.tensors, self.scopes = [], [], [], []

    def pick(self, aliases, index):
        return aliases[index % len(aliases)]

    def use(self, alias, operation, *args):
        """The operation's result, or None if the model says that it must be refused."""
        if not alias.memory.released:
            return operation(alias.value, *args)
        with pytest.raises(JuliaError, match="ReleasedError"):
            self.julia.read(alias.value)
        return None

    @rule(borrowed=st.sampled_from([True, True, False]))
    def make(self, borrowed):
        memory = Memory(Producer((6,)) if borrowed else None)
        if borrowed and self.scopes:
            memory.scope = self.scopes[-1]
        ref = self.julia.borrow(lambda: memory.producer) if borrowed else self.julia.own()
        self.memories.append(memory)
        self.arrays.append(Alias(memory, 0, ref))

    @precondition(lambda self: self.arrays)
    @rule(index=picks, start=st.integers(0, 2))
    def view(self, index, start):
        alias = self.pick(self.arrays, index)
        if alias.start + start < 6 and (ref := self.use(alias, self.julia.view, start)):
            self.arrays.append(Alias(alias.memory, alias.start + start, ref))

    @precondition(lambda self: self.arrays)
    @rule(index=picks)
    def lend(self, index):
        alias = self.pick(self.arrays, index)
        if (tensor := self.use(alias, self.julia.lend)) is not None:
            self.tensors.append(Alias(alias.memory, alias.start, tensor))

    @precondition(lambda self: self.tensors)
    @rule(index=picks, value=st.integers(-99, 99))
    def slice_and_write_in_torch(self, index, value):
        alias = self.pick(self.tensors, index)
        alias.value[-1] = alias.memory.values[-1] = value
        self.tensors.append(Alias(alias.memory, 5, alias.value[-1:]))

    @precondition(lambda self: self.arrays)
    @rule(index=picks, value=st.integers(-99, 99))
    def write_in_julia(self, index, value):
        alias = self.pick(self.arrays, index)
        self.use(alias, self.julia.write, value)
        if not alias.memory.released:
            alias.memory.values[alias.start] = value

    @precondition(lambda self: self.arrays)
    @rule(index=picks)
    def keep(self, index):
        alias = self.pick(self.arrays, index)
        self.use(alias, pybridge.keep)
        alias.memory.scope = None

    @precondition(lambda self: self.arrays)
    @rule(index=picks)
    def release(self, index):
        alias = self.pick(self.arrays, index)
        self.julia.release(alias.value)
        alias.memory.released = alias.memory.producer is not None

    @rule(index=picks, in_julia=st.booleans())
    def forget(self, index, in_julia):
        if aliases := self.arrays if in_julia else self.tensors:
            aliases.remove(self.pick(aliases, index))

    @rule()
    def open_scope(self):
        self.scopes.append(contextlib.ExitStack())
        self.scopes[-1].enter_context(pybridge.scope())

    @precondition(lambda self: self.scopes)
    @rule(by_error=st.booleans())
    def close_scope(self, by_error):
        scope = self.scopes.pop()
        with contextlib.suppress(KeyError), scope:
            if by_error:
                raise KeyError
        for memory in self.memories:
            memory.released |= memory.scope is scope

    @rule()
    def fail_in_julia(self):
        memory = Memory(Producer((6,)), released=True)
        with pytest.raises(JuliaError, match="on purpose"):
            self.julia.fail(lambda: memory.producer)
        self.memories.append(memory)

    @rule()
    def collect(self):
        self.julia.collect(False)
        gc.collect(0)

    @invariant()
    def values_are_right(self):
        for alias in self.arrays:
            found = self.use(alias, self.julia.read)
            assert found is None or list(found) == alias.memory.values[alias.start :]
        for alias in self.tensors:
            assert alias.value.tolist() == alias.memory.values[alias.start :]

    @invariant()
    def deleters_run_when_they_must_and_only_then(self):
        ledger = pybridge.stats()
        borrowed = [memory for memory in self.memories if memory.producer]
        for memory in borrowed:
            in_torch = any(alias.memory is memory for alias in self.tensors)
            in_julia = not memory.released and any(alias.memory is memory for alias in self.arrays)
            # What is only unreachable goes at some collection.
            allowed = {0} if in_torch or in_julia else {1} if memory.released else {0, 1}
            assert memory.producer.deleted in allowed
        assert ledger["borrowed"] == sum(1 - memory.producer.deleted for memory in borrowed)

    def teardown(self):
        while self.scopes:
            self.scopes.pop().close()
        self.arrays.clear()
        self.tensors.clear()
        pybridge.stats()
        self.julia.collect(True)
        ledger = pybridge.stats()
        assert (ledger["borrowed"], ledger["lent"]) == (0, 0)
        assert all(m.producer is None or m.producer.deleted == 1 for m in self.memories)


def test_random_sequences_match_the_model():
    Ownership.julia = seval(OPERATIONS)
    pybridge.reclaim()
    chosen = settings(
        max_examples=60,
        stateful_step_count=50,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_machine(Ownership, settings=chosen)
