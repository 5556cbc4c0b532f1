"""Random ownership operations on four threads at once, against a model of values and deleters.

A seed fixes each thread's choices, but not how the threads interleave.
"""

import collections
import contextlib
import ctypes
import faulthandler
import gc
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import fixtures
import torch

import pybridge

THREADS, STEPS = 4, 150
PATIENCE = 300  # seconds for a round
julia = pybridge.include(Path(__file__).with_suffix(".jl"))


class Poisoning(fixtures.Producer):
    """Its deleter overwrites the values, so that a later read shows."""

    def __init__(self):
        super().__init__((6,))

    def _delete(self, managed):
        ctypes.memset(self.values, 255, ctypes.sizeof(self.values))
        super()._delete(managed)


@dataclass(eq=False)
class Memory:
    """Six floats: borrowed from `producer`, or else Julia's own. Each alias has its first index."""

    producer: Poisoning | None
    scope: object = None
    released: bool = False
    values: list = field(default_factory=lambda: list(range(6)))
    refs: list = field(default_factory=list)
    tensors: list = field(default_factory=list)


def soon(condition):
    """Another thread may have taken the release off the queue, and not yet finished it."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "a deleter did not run"
        pybridge.stats()
        time.sleep(0)


def outcome(f, *args):
    try:
        return f(*args)
    except (pybridge.JuliaError, KeyError) as error:
        return str(error)


class Worker:
    def __init__(self, seed, passed, objective):
        self.random, self.passed, self.objective = random.Random(seed), passed, objective
        self.memories, self.scopes, self.counts = [], [], collections.Counter()

    def make(self):
        memory = Memory(Poisoning() if self.random.random() < 0.7 else None)
        memory.scope = self.scopes[-1] if self.scopes and memory.producer else None
        make = self.random.choice([julia.borrow, pybridge.nogil(julia.borrow)])
        memory.refs.append((0, make(lambda: memory.producer) if memory.producer else julia.own()))
        self.memories.append(memory)

    def open_scope(self):
        self.scopes.append(contextlib.ExitStack())
        self.scopes[-1].enter_context(pybridge.scope())

    def close_scope(self):
        if self.scopes:
            with contextlib.suppress(KeyError), (scope := self.scopes.pop()):
                {0: None}[self.random.randrange(2)]
            for memory in self.memories:
                memory.released |= memory.scope is scope

    def fail(self):
        producer, key = Poisoning(), self.random.choice(["there", "missing"])
        fail = self.random.choice([julia.fail, pybridge.nogil(julia.fail)])
        said = outcome(fail, lambda: producer, lambda: {"there": None}[key])
        assert ("on purpose" if key == "there" else "missing") in said
        soon(lambda: producer.deleted == 1)

    def tasks(self):
        producers = [Poisoning() for _ in range(self.random.randint(2, 4))]
        run = self.random.choice([julia.interleaved, pybridge.nogil(julia.interleaved)])
        assert run([lambda p=p: p for p in producers], lambda f: f()) == [30] * len(producers)
        soon(lambda: all(producer.deleted == 1 for producer in producers))

    def train(self):
        a, b = self.random.randrange(9), self.random.randrange(9)
        descend = self.random.choice([julia.descend, pybridge.nogil(julia.descend)])
        assert descend(self.objective, torch.tensor([a, b]).float()) == (a + 2 * b + 3, (a, b, 1))

    def collect(self):
        self.random.choice([julia.collect, pybridge.nogil(julia.collect)])(False)
        gc.collect(0)

    def adopt(self):
        with contextlib.suppress(IndexError):
            self.memories.append(self.passed.popleft())

    # These take a memory that is live in Julia, and one of its aliases there.

    def view(self, memory, start, ref):
        if start + (skip := self.random.randrange(3)) < 6:
            memory.refs.append((start + skip, julia.view(ref, skip)))

    def lend(self, memory, start, ref):
        memory.tensors.append((start, julia.lend(ref)))
        memory.tensors[-1][1][-1] = memory.values[-1] = self.random.randrange(99)

    def write(self, memory, start, ref):
        memory.values[start] = self.random.randrange(99)
        julia.write(ref, memory.values[start])

    def keep(self, memory, _start, ref):
        pybridge.keep(ref)
        memory.scope = None

    def pass_on(self, memory, start, ref):
        self.keep(memory, start, ref)
        self.memories.remove(memory)
        self.passed.append(memory)

    def release(self, memory, _start, ref):
        self.random.choice(julia.releases)(ref)
        memory.released = memory.producer is not None

    def release_while_pinned(self, memory, _start, ref):
        if memory.producer:
            assert julia.release_while_pinned(ref, lambda: memory.producer.deleted) == 0
            memory.released = True

    def forget(self):
        if self.memories:
            memory = self.random.choice(self.memories)
            del self.random.choice([memory.refs, memory.tensors])[-1:]

    def check(self, memory):
        for start, ref in memory.refs:
            found = outcome(self.random.choice(julia.reads), ref)
            assert (
                "ReleasedError" in found if memory.released else [*found] == memory.values[start:]
            )
        for start, tensor in memory.tensors:
            assert tensor.tolist() == memory.values[start:]
        if memory.producer and (memory.tensors or (memory.refs and not memory.released)):
            assert memory.producer.deleted == 0
        elif memory.released:
            soon(lambda: memory.producer.deleted == 1)

    def run(self):
        plain = [self.make] * 4 + [self.open_scope, self.close_scope, self.fail, self.tasks]
        plain += [self.train, self.collect, self.adopt, self.forget, self.forget]
        on_alias = [self.view, self.lend, self.write, self.keep, self.pass_on, self.release]
        on_alias += [self.release_while_pinned, self.lend]
        for _ in range(STEPS):
            step = self.random.choice(plain + on_alias)
            live = [memory for memory in self.memories if memory.refs and not memory.released]
            if step in plain:
                step()
            elif live:
                memory = self.random.choice(live)
                step(memory, *self.random.choice(memory.refs))
            else:
                continue
            self.counts[step.__name__] += 1
            if self.memories:
                self.check(self.random.choice(self.memories))
        while self.scopes:
            self.close_scope()
        for memory in self.memories:
            self.check(memory)
        return self.counts


def one_round(pool, seed, objectives):
    passed, before = collections.deque(), pybridge.stats()
    first, *others = (Worker(f"{seed}.{i}", passed, obj) for i, obj in enumerate(objectives))
    futures = [pool.submit(worker.run) for worker in others]
    counts = sum([first.run(), *(future.result() for future in futures)], collections.Counter())
    for memory in (*passed, *(m for worker in (first, *others) for m in worker.memories)):
        memory.refs.clear()
        memory.tensors.clear()
    julia.replace_last_tasks()
    pybridge.reclaim()
    after = pybridge.stats()
    assert all(after[key] == before[key] for key in ("borrowed", "lent")), pybridge.report()
    assert all((p.exported, p.deleted) == (1, 1) for p in fixtures._producers)
    counts["deleters"] = len(fixtures._producers)
    fixtures._producers.clear()
    return counts


def run(seed, rounds, seconds=0):
    """At least so many rounds, and for at least so long. Every tenth round has new threads."""
    torch.set_num_threads(1)
    loss = pybridge.seval("(model, x) -> (yield(); model(x).sum())")
    objectives = [pybridge.Objective(fixtures.linear_model(), loss) for _ in range(THREADS)]
    pybridge.seval("Returns(nothing)")(objectives)
    gc.freeze()
    counts, sizes, deadline = collections.Counter(), [], time.monotonic() + seconds

    def goes_on():
        return len(sizes) < rounds or time.monotonic() < deadline

    while goes_on():
        with ThreadPoolExecutor(THREADS - 1) as pool:
            for _ in itertools.takewhile(lambda _: goes_on(), range(10)):
                faulthandler.dump_traceback_later(PATIENCE, exit=True)  # so that a hang shows
                counts += one_round(pool, f"{seed}.{len(sizes)}", objectives)
                sizes.append(fixtures.resident_bytes() >> 20)
    faulthandler.cancel_dump_traceback_later()
    print(f"seed {seed}, {len(sizes)} rounds: {dict(counts)}")
    print("resident MiB:", *sizes[:: -(-len(sizes) // 10)], flush=True)
