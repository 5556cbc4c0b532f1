"""The policy, on series of readings and a clock that the test owns."""

import collections

import pytest

from pybridge._governor.budget import parse_budget
from pybridge._governor.call_sites import BRIDGE_CALL, WINDOW, Timing
from pybridge._governor.policy import MIB, Action, Policy, Reading

pytestmark = pytest.mark.no_julia

GIB = 1024 * MIB
SECONDS = {Action.MINOR: 0.001, Action.RENEWAL: 0.001, Action.FULL: 0.25, Action.LADDER: 0.7}


class Process:
    """Memory that is live, young garbage or old garbage, under a policy."""

    def __init__(self, *, budget=None, eager=False, limit=64 * GIB, exact=True):
        self.live = self.young = self.old = self.peak = self.resident = 0
        self.now = self.collecting = 0.0
        self._renewing = 0
        self.seconds, self.seconds_per_byte = dict(SECONDS), 0
        self.counts, self.sites = collections.Counter(), collections.Counter()
        self._limit, self._exact = limit, exact
        budget = budget and parse_budget(budget)
        self._policy = Policy(self._read(), 0, origin=0, budget=budget, eager=eager)

    def _read(self):
        used = self.live + self.young + self.old
        self.peak = max(self.peak, used)
        self.resident = max(self.resident, used)
        return Reading(
            used if self._exact else self.resident, self._limit, self._limit, self._exact
        )

    def check(self, end_of_step, key=BRIDGE_CALL, timing=Timing.UNKNOWN):
        action = self._policy.decide(
            self._read(), self.now, end_of_step=end_of_step, key=key, timing=timing
        )
        while action is not Action.NOTHING:
            self.counts[action] += 1
            self.sites[key] += 1
            self._renewing = 3 if action is Action.RENEWAL else max(self._renewing - 1, 0)
            whole = Action.FULL if self._renewing == 1 else action
            seconds = self.seconds[whole] + self.young * self.seconds_per_byte
            self.young = 0
            self.old *= whole in (Action.MINOR, Action.RENEWAL)
            started = self.now
            self.now += seconds
            self.collecting += seconds
            action = self._policy.after(action, self._read(), started, self.now)

    def run(self, steps, *, working=0, garbage=0, old=0, grows=0, seconds=0.05):
        for _ in range(steps):
            self.live += working + grows
            self.young += garbage
            self.old += old
            self.now += seconds
            self.check(end_of_step=False)
            self.live -= working
            self.check(end_of_step=True)
        return self


@pytest.mark.parametrize(("first", "second"), [(90 * MIB, 20 * MIB), (4 * MIB, 4 * MIB)])
def test_a_loop_that_leaks_nothing_is_never_collected(first, second):
    process = Process().run(1, grows=first).run(1, grows=second).run(5000, working=100 * MIB)
    assert not process.counts


def test_a_large_working_set_joins_the_baseline():
    process = Process().run(5000, working=8 * GIB)
    assert sum(process.counts.values()) <= 3


@pytest.mark.parametrize("eager", [False, True])
def test_a_leak_is_held_close_to_the_working_set(eager):
    process = Process(eager=eager).run(2000, working=90 * MIB, garbage=10 * MIB)
    assert process.peak <= 130 * MIB
    assert process.collecting <= 0.05 * process.now


@pytest.mark.parametrize("kind", ["garbage", "old"])
def test_a_slow_leak_is_bounded_with_no_settings(kind):
    assert Process().run(20_000, **{kind: MIB // 4}).peak <= 600 * MIB


@pytest.mark.parametrize(("budget", "most"), [("100MiB", 104 * MIB), ("1%", 660 * MIB)])
def test_a_budget_holds_however_fast_garbage_comes(budget, most):
    process = Process(budget=budget, eager=True).run(3000, garbage=4 * MIB, seconds=1e-5)
    assert most // 2 < process.peak <= most
    assert process.counts[Action.FULL] + process.counts[Action.LADDER] == 0


def test_live_data_over_the_budget_does_not_thrash_and_goes_when_dropped():
    process = Process(budget="128MiB", eager=True).run(1, grows=4 * GIB)
    process.run(4000, garbage=10 * MIB)
    assert process.collecting <= 0.05 * process.now
    process.live, process.old = 0, process.live
    assert process.run(1000).old == 0


def test_growing_live_data_takes_few_full_collections():
    process = Process().run(2000, grows=10 * MIB)
    assert process.counts[Action.FULL] + process.counts[Action.LADDER] <= 12


def test_the_real_limit_is_kept():
    process = Process(limit=16 * GIB).run(1, grows=15 * GIB)
    assert process.run(3000, garbage=MIB // 2, old=MIB // 4, seconds=1e-4).peak < 16 * GIB


def test_the_baseline_follows_memory_down():
    process = Process().run(1, grows=8 * GIB).run(1, grows=-8 * GIB).run(2 * WINDOW)
    process.peak = 0
    assert process.run(2000, garbage=MIB // 2).peak < 300 * MIB


def test_a_signal_that_never_falls_does_not_ratchet():
    process = Process(eager=True, exact=False).run(200, working=90 * MIB, garbage=10 * MIB)
    early = process.peak
    assert process.run(5000, working=90 * MIB, garbage=10 * MIB).peak == early < 200 * MIB


def test_slow_minor_collections_are_spaced_out():
    process = Process(eager=True)
    process.seconds[Action.MINOR] = 0.02
    process.run(4000, garbage=10 * MIB)
    assert process.collecting <= 0.05 * process.now


def test_collections_that_are_no_cheaper_in_bulk_are_not():
    process = Process(eager=True)
    process.seconds_per_byte = 0.002 / MIB
    assert process.run(20_000, garbage=MIB, seconds=0.03).peak < 40 * MIB


FORWARD, BACKWARD, UPDATE, ITEM = range(2, 6)


def train(process, steps, *, activations, gradients, seconds=0.2):
    """Steps whose calls are seen one by one, and all of whose results end as garbage."""
    calls = {FORWARD: activations, BACKWARD: gradients, UPDATE: 0, ITEM: 0}
    for _ in range(steps):
        for key, takes in calls.items():
            process.check(False, key, Timing.GOOD if takes else Timing.POOR)
            process.live += takes
            process.now += seconds / len(calls)
        process.live -= activations + gradients
        process.young += activations + gradients
    return process


@pytest.mark.parametrize(("activations", "gradients"), [(MIB, 200 * MIB), (200 * MIB, MIB)])
def test_a_step_has_one_collection_where_it_holds_least(activations, gradients):
    process = train(Process(eager=True), 5, activations=activations, gradients=gradients)
    process.sites.clear()
    process.peak = 0
    train(process, 200, activations=activations, gradients=gradients)
    assert process.sites == {FORWARD: 200}
    assert process.peak == activations + gradients
    assert process.counts[Action.FULL] + process.counts[Action.LADDER] == 0


def test_growth_is_collected_even_if_only_poor_sites_see_it():
    process = Process(eager=True)
    for _ in range(2000):
        process.young += MIB
        process.now += 0.01
        process.check(False, ITEM, Timing.POOR)
    assert process.peak <= 16 * MIB


def test_old_garbage_goes_by_renewals_within_their_share_of_time():
    process = Process(eager=True).run(4000, garbage=10 * MIB, old=MIB // 8)
    assert process.peak < 100 * MIB  # of 500 MiB that grew old
    assert process.counts[Action.FULL] + process.counts[Action.LADDER] == 0
    assert process.counts[Action.RENEWAL] * SECONDS[Action.FULL] <= 0.02 * process.now
